"""Looks inside an env for what a run cannot keep true: shared objects and running statistics."""

from typing import Any

from gymnasium import Env
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from torchbeast.errors import UsageError

_SCALED_RETURNS = (
    "The env's NormalizeReward wrapper scales its rewards, so the log and evaluation show the "
    "wrapper's returns and not the env's own. For those, drop it and use --normalize_returns."
)
# By id. Training and evaluation may have envs in one process.
_layers_in_use: dict[int, Any] = {}


def claim(env: Any, name: str) -> list[int]:
    """Refuses an env that is, or wraps, one in use. Returns what `release` takes."""
    layers = _layers_of(env)
    own = {id(layer): layer for layer in layers}
    if len(own) < len(layers) or not own.keys().isdisjoint(_layers_in_use):
        raise UsageError(
            f"--env {name} gave the same {type(layers[-1]).__name__} object twice, so those envs "
            "would step each other's episodes. Make it build a new env at each call."
        )
    _layers_in_use.update(own)
    return list(own)


def release(claimed: list[int]) -> None:
    for key in claimed:
        del _layers_in_use[key]


def check_statistics(env: Any, name: str) -> list[str]:
    """Refuses statistics that the policy depends on. Returns notes on any others."""
    layers = _layers_of(env)
    for layer in layers:
        if _values_of(layer, "obs_rms") and any(_values_of(layer, "_update_running_mean") or [1]):
            raise UsageError(
                f"--env {name} has a NormalizeObservation wrapper, whose statistics no checkpoint "
                "could hold. Drop it and use --normalize_observations, or give it fixed "
                "statistics and set its update_running_mean to False."
            )
    return [_SCALED_RETURNS] * any(_values_of(layer, "return_rms") for layer in layers)


def _layers_of(env: Any) -> list[Any]:
    """It and the envs that it holds. One is listed twice only if two of a vector env hold it."""
    layers, seen = [env], {id(env)}
    members = []
    for layer in layers:
        if isinstance(layer, SyncVectorEnv):
            members += [each for member in layer.envs for each in _layers_of(member)]
        for name, part in getattr(layer, "__dict__", {}).items():
            is_env = isinstance(part, Env | VectorEnv) or (name == "env" and hasattr(part, "step"))
            if is_env and id(part) not in seen:
                seen.add(id(part))
                layers.append(part)
    return layers + members


def _values_of(layer: Any, name: str) -> list[Any]:
    """Of its own attribute, or of that of each env in its subprocesses."""
    if isinstance(layer, AsyncVectorEnv):
        return list(layer.get_attr(name)) if all(layer.call("has_wrapper_attr", name)) else []
    attributes = getattr(layer, "__dict__", {})
    return [attributes[name]] if name in attributes else []
