"""Finds the spec of a Gymnasium id, and carries a script's ids to other processes."""

import contextlib
import dataclasses
import functools
import importlib.util
import pickle
import re
import sys
import warnings
from typing import Any

import cloudpickle
import gymnasium
from gymnasium.envs import registration
from gymnasium.envs.registration import EnvSpec

from torchbeast.errors import UsageError, did_you_mean
from torchbeast.importing import import_installed

_ATARI_ID = re.compile(r"ALE/.*|.*NoFrameskip-v\d+")


def find_spec(env_id: str) -> EnvSpec:
    """As in `gymnasium.make`, an id with no version means the latest."""
    if not (spec := _look_up(env_id)):
        _register_family_of(env_id)
    if not (spec := spec or _look_up(env_id)):
        hint = did_you_mean(env_id, gymnasium.registry) or (
            " Write module:id to import the module that registers it, or module:callable."
        )
        raise UsageError(f"--env {env_id} is not a registered Gymnasium id.{hint}")
    return spec


class PackedRegistry:
    """The ids that this process has registered by now, less any that cannot be pickled."""

    def __init__(self) -> None:
        self._pickles = []
        for spec in list(gymnasium.registry.values()):
            with contextlib.suppress(Exception):
                self._pickles.append(cloudpickle.dumps(portable(spec)))

    def restore(self) -> None:
        """A module that was imported since may have registered one of them in another way."""
        gymnasium.registry.update(self._specs)

    @functools.cached_property
    def _specs(self) -> dict[str, EnvSpec]:
        warnings.filterwarnings("ignore", ".*Overriding environment .* already in registry")
        specs = {}
        for data in self._pickles:
            # It is most likely an id that no one will ask for.
            with contextlib.suppress(Exception):
                spec = pickle.loads(data)
                specs[spec.id] = spec
        return specs


def portable(spec: EnvSpec) -> EnvSpec:
    """Another process has no `__main__` of ours, and should import no module before its use."""

    def convert(entry: Any) -> Any:
        if isinstance(entry, str):
            is_of_script = entry.startswith("__main__:")
            return registration.load_env_creator(entry) if is_of_script else entry
        module, name = (getattr(entry, key, "") for key in ("__module__", "__qualname__"))
        has_name = (
            entry and module != "__main__" and getattr(sys.modules.get(module), name, 0) is entry
        )
        return f"{module}:{name}" if has_name else entry

    return dataclasses.replace(
        spec,
        entry_point=convert(spec.entry_point),
        vector_entry_point=convert(spec.vector_entry_point),
    )


def _look_up(env_id: str) -> EnvSpec | None:
    if spec := gymnasium.registry.get(env_id):
        return spec
    versions = [it for it in gymnasium.registry.values() if it.id == f"{env_id}-v{it.version}"]
    return max(versions, key=lambda spec: spec.version or 0, default=None)


def _register_family_of(env_id: str) -> None:
    if env_id.lower().startswith("minatar"):
        minatar = import_installed("minatar.gym", f"--env {env_id}")
        if "MinAtar/Breakout-v0" not in gymnasium.registry:
            minatar.register_envs()
    # Also for any other id, so that a mistyped Atari id finds its near one.
    elif _ATARI_ID.fullmatch(env_id) or importlib.util.find_spec("ale_py"):
        import_installed("ale_py", f"--env {env_id}")
