"""Finds the spec of a Gymnasium id, loading the packages that register well-known ids."""

import importlib.util
import re

import gymnasium
from gymnasium.envs.registration import EnvSpec

from torchbeast.errors import UsageError, did_you_mean
from torchbeast.importing import import_module

_ATARI_ID = re.compile(r"ALE/.*|.*NoFrameskip-v\d+")


def find_spec(env_id: str) -> EnvSpec:
    if env_id not in gymnasium.registry:
        _register_family_of(env_id)
    if env_id not in gymnasium.registry:
        hint = did_you_mean(env_id, gymnasium.registry) or (
            " Write module:id to import the module that registers it, or module:callable."
        )
        raise UsageError(f"--env {env_id} is not a registered Gymnasium id.{hint}")
    return gymnasium.registry[env_id]


def _register_family_of(env_id: str) -> None:
    if env_id.lower().startswith("minatar"):
        minatar = import_module("minatar.gym", f"--env {env_id}")
        if "MinAtar/Breakout-v0" not in gymnasium.registry:
            minatar.register_envs()
    # Also for any other id, so that a mistyped Atari id finds its near one.
    elif _ATARI_ID.fullmatch(env_id) or importlib.util.find_spec("ale_py"):
        import_module("ale_py", f"--env {env_id}")
