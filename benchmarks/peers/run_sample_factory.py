"""Sample Factory's APPO on a job. Each of its processes imports this file."""

from typing import Any

import gymnasium
import torch
from sample_factory.algo.utils.context import global_model_factory  # type: ignore[import-not-found]
from sample_factory.cfg import arguments  # type: ignore[import-not-found]
from sample_factory.envs.env_utils import register_env  # type: ignore[import-not-found]
from sample_factory.model import actor_critic  # type: ignore[import-not-found]
from sample_factory.model.encoder import Encoder  # type: ignore[import-not-found]
from sample_factory.train import run_rl  # type: ignore[import-not-found]
from torch import Tensor, nn

from benchmarks.peers.envs import Array, make_batch
from benchmarks.peers.job import Job, count_updates
from benchmarks.plain import NormedRelu, PlainNetwork
from benchmarks.side import end_with_launcher

JOB = Job.from_command_line()

_NETWORKS = {
    "mlp": ["--encoder_mlp_layers", "64", "64", "--nonlinearity=tanh"],
    "conv": [],
    "normed": ["--adaptive_stddev=False"],
    "nature": [
        "--encoder_conv_architecture=convnet_atari",
        "--nonlinearity=relu",
        "--obs_scale=255",
    ],
}


class AsAgents(gymnasium.Env[Any, Any]):
    """Its fastest sampler takes many envs as the agents of one."""

    def __init__(self, name: str, config: Any, place: Any, render_mode: Any = None) -> None:
        threads = JOB.choice.threads if config.serial_mode else 1
        self._batch, self.num_agents = make_batch(JOB, threads), JOB.choice.envs
        self.observation_space = self._batch.observation_space
        self.action_space = self._batch.action_space
        self._seed = (
            JOB.seed * JOB.choice.workers + (place.env_id if place else 0)
        ) * self.num_agents

    def reset(self, **_: Any) -> tuple[Array, dict[str, Any]]:
        return self._batch.reset(self._seed), {}

    def step(self, action: Array) -> Any:
        return *self._batch.step(action), {}


class MinAtarEncoder(Encoder):  # type: ignore[misc]
    def __init__(self, config: Any, space: Any) -> None:
        super().__init__(config)
        network = PlainNetwork("conv", space["obs"].shape, num_actions=1)
        self.torso, self._size = network.torso, network.value.in_features

    def forward(self, observation: dict[str, Tensor]) -> Tensor:
        return self.torso(observation["obs"].permute(0, 3, 1, 2))

    def get_out_size(self) -> int:
        return self._size


class NormedEncoder(Encoder):  # type: ignore[misc]
    """The layers before a core, or else those of the policy and of the value, side by side."""

    def __init__(self, config: Any, space: Any) -> None:
        super().__init__(config)
        self._choices = int(getattr(space["obs"], "n", 0))
        self._widths = [[128]] if config.use_rnn else [[64, 64], [128, 128]]
        self.torsos = nn.ModuleList()
        for widths in self._widths:
            linears = map(nn.Linear, [self._choices or space["obs"].shape[0], *widths], widths)
            self.torsos.append(nn.Sequential(*(it for x in linears for it in (x, NormedRelu()))))

    def forward(self, observation: dict[str, Tensor]) -> Tensor:
        rows = observation["obs"]
        if self._choices:
            rows = nn.functional.one_hot(rows.long().flatten(), self._choices)
        first, *others = (torso(rows.float()) for torso in self.torsos)
        return torch.cat([first, *others], 1) if others else first

    def get_out_size(self) -> int:
        return sum(widths[-1] for widths in self._widths)


class Features(nn.Module):
    def __init__(self, start: int, stop: int) -> None:
        super().__init__()
        self._own = slice(start, stop)

    def forward(self, joined: Tensor) -> Tensor:
        return joined[:, self._own]


def with_separate_heads(*arguments: Any) -> Any:
    """Its own model with separate layers needs the policy's and the value's to be equally wide."""
    model = actor_critic.default_make_actor_critic_func(*arguments)
    policy = model.get_action_parameterization(64)
    model.action_parameterization = nn.Sequential(Features(0, 64), policy)
    model.critic_linear = nn.Sequential(Features(64, 192), nn.Linear(128, 1))
    return model


def main() -> None:
    workload, choice = JOB.workload, JOB.choice
    # The name is the key of its cache of spaces, which spares later starts a process.
    name = f"torchbeast_{JOB.name}_{choice.envs}"
    register_env(name, AsAgents)
    if encoder := {"conv": MinAtarEncoder, "normed": NormedEncoder}.get(workload.network):
        global_model_factory().register_encoder_factory(encoder)
    has_core = workload.core != "none"
    if workload.network == "normed" and not has_core:
        global_model_factory().register_actor_critic_factory(with_separate_heads)
    options = {
        "env": name,
        "seed": JOB.seed,
        "device": "cpu",
        "use_env_info_cache": True,
        "rollout": workload.unroll_length,
        "batch_size": workload.samples_per_update // workload.minibatches,
        "num_epochs": workload.epochs,
        "use_rnn": has_core,
        **({"rnn_type": workload.core, "rnn_size": 128} if has_core else {}),
        "normalize_input": False,
        "normalize_returns": False,
        # Else CartPole's losses are large enough that it logs a warning at every update.
        "reward_scale": 0.05,
        "batched_sampling": True,
        "num_workers": choice.workers,
        "num_envs_per_worker": 1,
        "worker_num_splits": 1,
        "decorrelate_envs_on_one_worker": False,
    } | choice.options
    flags = [f"--{key}={value}" for key, value in options.items()] + _NETWORKS[workload.network]
    parser, _ = arguments.parse_sf_args(flags)
    if JOB.seconds is None:
        torch.set_num_threads(choice.threads)
    raise SystemExit(run_rl(arguments.parse_full_cfg(parser, flags)))


if JOB.seconds is not None:
    batches = JOB.choice.options.get("num_batches_per_epoch", 1)
    count_updates(JOB, JOB.seconds, batches // JOB.workload.minibatches)
if __name__ == "__main__":
    end_with_launcher()
    main()
