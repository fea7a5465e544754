"""A peer learns an env with its defaults, or with the settings that its makers published for it.

Those are from hyperparams/ppo.yml of the RL Baselines3 Zoo, and from sf_examples/ of Sample
Factory. Each process of a peer imports this file, in the peer's own environment.
"""

import sys
import time
from pathlib import Path
from typing import Any, SupportsFloat

import gymnasium

from benchmarks.side import EPISODES_FILE, end_with_launcher

# Sample Factory needs Gymnasium 0.29, which has only the second of each.
_IDS = {
    "cartpole": ["CartPole-v1"],
    "lander": ["LunarLander-v3", "LunarLander-v2"],
    "hopper": ["Hopper-v5", "Hopper-v4"],
}

# Envs, steps over which a schedule falls, and PPO's arguments.
_ZOO: dict[str, tuple[int, int, dict[str, Any]]] = {
    "cartpole": (
        8,
        10**5,
        {"n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 20}
        | {"learning_rate": lambda left: 0.001 * left, "clip_range": lambda left: 0.2 * left},
    ),
    "lander": (
        16,
        10**7,
        {"n_steps": 1024, "gae_lambda": 0.98, "gamma": 0.999, "n_epochs": 4, "ent_coef": 0.01},
    ),
    "hopper": (
        1,
        10**7,
        {"n_steps": 512, "batch_size": 32, "gamma": 0.999, "gae_lambda": 0.99, "n_epochs": 5}
        | {"learning_rate": 9.80828e-5, "ent_coef": 0.00229519}
        | {"max_grad_norm": 0.7, "vf_coef": 0.835671},
    ),
}

# It has none for LunarLander, which gets those of its example for any Gymnasium env.
_FOR_GYMNASIUM = {"num_envs_per_worker": 20, "batch_size": 512, "reward_scale": 0.1}
# With its 64 envs on two workers in place of eight, which would only take turns on two cores.
_FOR_MUJOCO = {
    **{"num_envs_per_worker": 32, "rollout": 64, "batch_size": 1024, "async_rl": False},
    **{"num_epochs": 2, "num_batches_per_epoch": 4, "ppo_clip_ratio": 0.2, "kl_loss_coeff": 0.1},
    **{"value_loss_coeff": 1.3, "exploration_loss_coeff": 0, "max_grad_norm": 3.5},
    **{"learning_rate": 0.00295, "lr_schedule": "linear_decay", "train_for_env_steps": 10**7},
    **{"nonlinearity": "tanh", "adaptive_stddev": False, "policy_initialization": "torch_default"},
    "value_bootstrap": True,
}


class Scored(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Adds a line to a file for each episode, with its time and its return."""

    _so_far = 0.0

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        _, reward, terminated, truncated, _ = result = self.env.step(action)
        self._so_far += float(reward)
        if terminated or truncated:
            with Path(EPISODES_FILE).open("a") as file:
                file.write(f"{time.time()} {self._so_far}\n")
            self._so_far = 0.0
        return result


def make_env(task: str, *_: Any, **__: Any) -> Scored:
    name = next(name for name in _IDS[task] if name in gymnasium.registry)
    return Scored(gymnasium.make(name, disable_env_checker=True))


def stable_baselines3(task: str, seed: int, is_tuned: bool) -> None:
    import torch
    from stable_baselines3 import PPO  # type: ignore[import-not-found]
    from stable_baselines3.common import vec_env  # type: ignore[import-not-found]

    # Both make its small networks faster, and change nothing that it learns.
    torch.set_num_threads(1)
    torch.distributions.Distribution.set_default_validate_args(False)
    count, steps, options = _ZOO[task] if is_tuned else (1, 10**7, {})
    envs = vec_env.DummyVecEnv([lambda: make_env(task)] * count)
    if is_tuned and task == "hopper":
        envs = vec_env.VecNormalize(envs, gamma=options["gamma"])
        network = {"log_std_init": -2, "ortho_init": False, "net_arch": [256, 256]}
        options |= {"policy_kwargs": network | {"activation_fn": torch.nn.ReLU}}
    PPO("MlpPolicy", envs, seed=seed, device="cpu", **options).learn(steps, log_interval=None)


def sample_factory(task: str, seed: int) -> None:
    from sample_factory.cfg import arguments  # type: ignore[import-not-found]
    from sample_factory.envs.env_utils import register_env  # type: ignore[import-not-found]
    from sample_factory.train import run_rl  # type: ignore[import-not-found]

    register_env(task, make_env)
    options = {"env": task, "seed": seed, "device": "cpu", "num_workers": 2, "use_rnn": False}
    options |= _FOR_MUJOCO if task == "hopper" else _FOR_GYMNASIUM
    # Its parser refuses this one as a flag, so its example too makes it a default.
    schedule = options.pop("lr_schedule", "constant")
    flags = [f"--{key}={value}" for key, value in options.items()]
    flags += ["--encoder_mlp_layers", "64", "64"] * (task == "hopper")
    parser, _ = arguments.parse_sf_args(flags)
    parser.set_defaults(lr_schedule=schedule)
    raise SystemExit(run_rl(arguments.parse_full_cfg(parser, flags)))


if __name__ == "__main__":
    end_with_launcher()
    side, task, seed = sys.argv[1:]
    if side == "sample_factory":
        sample_factory(task, int(seed))
    else:
        stable_baselines3(task, int(seed), is_tuned=side == "zoo")
