"""Fills in the settings that the user left out: from a resumed run, or else from a preset."""

import re
import secrets
from collections.abc import Mapping
from typing import Any

from torchbeast.config import Config
from torchbeast.errors import UsageError

_RMSPROP_ON_CLIPPED_REWARDS = {
    "optimizer": "rmsprop",
    "epsilon": 0.01,
    "reward_clipping": "abs_one",
    "discounting": 0.99,
    "baseline_cost": 0.5,
    "grad_norm_clipping": 40.0,
}

PRESETS: dict[str, dict[str, Any]] = {
    # Config's own defaults: a starting point, tuned to no env.
    "default": {},
    # Tuned on CartPole. Its values reach 100; unscaled, fitting them saturates the shared tanh
    # layers and the policy stalls or collapses.
    "classic": {
        "num_actors": 128,
        "num_servers": 1,
        "total_steps": 1_500_000,
        "reward_scale": 0.05,
        "entropy_cost": 0.0005,
        "learning_rate": 0.003,
    },
    # The Atari values of the IMPALA paper (Espeholt et al. 2018). Not verified by a full run.
    "atari": {
        **_RMSPROP_ON_CLIPPED_REWARDS,
        "num_actors": 32,
        "total_steps": 50_000_000,
        "batch_size": 32,
        "unroll_length": 20,
        "entropy_cost": 0.01,
        "learning_rate": 0.0006,
    },
    # The defaults of the 2019 TorchBeast's polybeast. Not verified by a full run.
    "torchbeast": {
        **_RMSPROP_ON_CLIPPED_REWARDS,
        "network": "resnet",
        "num_actors": 4,
        "total_steps": 100_000,
        "batch_size": 8,
        "unroll_length": 80,
        "entropy_cost": 0.0006,
        "learning_rate": 0.00048,
    },
}

_IDS = {
    "torchbeast": r".*NoFrameskip-v\d+",
    "atari": r"ALE/.*",
    "classic": r"CartPole-v\d+",
}

# A checkpoint is of no use under another value of these.
_FIXED_FOR_A_RUN = ("preset", "network", "use_lstm", "optimizer")
# Giving one of these puts the preset's or the saved value of the other aside.
_RIVALS = {"num_servers": "env_servers", "env_servers": "num_servers"}


def over_saved(given: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    """The `given` settings on top of the `saved` ones of the run that is resumed."""
    for name in _FIXED_FOR_A_RUN:
        if name in saved and given.get(name, "auto") not in ("auto", saved[name]):
            raise UsageError(
                f"--{name} cannot change from {saved[name]} to {given[name]} on a resume. "
                "Leave it out, or start a new run with another --xpid."
            )
    return _layer(saved, given) | {name: saved[name] for name in _FIXED_FOR_A_RUN if name in saved}


def complete(settings: Mapping[str, Any]) -> Config:
    """`settings` on top of their preset, with a seed."""
    partial = Config(**settings)
    preset = _preset_for(partial.env) if partial.preset == "auto" else partial.preset
    seed = secrets.randbits(31) if partial.seed is None else partial.seed
    config = Config(**_layer(PRESETS[preset], {**settings, "preset": preset, "seed": seed}))
    _check_together(config)
    return config


def _layer(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    set_aside = {rival for name, rival in _RIVALS.items() if above.get(name) not in (None, (), [])}
    return {name: value for name, value in below.items() if name not in set_aside} | dict(above)


def _preset_for(env: str) -> str:
    env_id = env.rpartition(":")[2]
    return next((name for name, ids in _IDS.items() if re.fullmatch(ids, env_id)), "default")


def _check_together(config: Config) -> None:
    if (config.max_learner_queue_size or config.batch_size) < config.batch_size:
        raise UsageError(
            f"--max_learner_queue_size must be at least --batch_size ({config.batch_size})."
        )
    if config.env_servers and config.num_servers is not None:
        raise UsageError("--env_servers takes the place of local servers. Drop --num_servers.")
    if config.env_servers and (config.env_kwargs or config.vector_env != "auto"):
        raise UsageError(
            "A server chooses what it runs. Give --env_kwargs and --vector_env to polybeast_env."
        )
    if config.num_actors < len(config.env_servers):
        raise UsageError(f"--num_actors must be at least {len(config.env_servers)}, one a server.")
    if config.num_servers == 0 and config.transport == "grpc":
        raise UsageError("--transport grpc needs a server. Drop it, or drop --num_servers 0.")
