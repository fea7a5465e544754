"""The versions of a run's files, and how older ones are brought up to date.

Those of the 2019 TorchBeast have no format version.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from torchbeast.errors import UsageError

# The rest said where one start ran, or have no job any more.
_LASTING_FLAGS = (
    *("env", "use_lstm", "num_actors", "num_actions", "total_steps", "batch_size", "unroll_length"),
    *("max_learner_queue_size", "entropy_cost", "baseline_cost", "discounting", "reward_clipping"),
    *("learning_rate", "alpha", "momentum", "epsilon", "grad_norm_clipping"),
)


def with_later_settings(saved: Mapping[str, Any]) -> dict[str, Any]:
    """A run lacks the settings that came after it. For these, the default is not what it did."""
    return {"channels": "legacy", "core": "lstm" if saved.get("use_lstm") else "none", **saved}


def check_format_version(path: Path, contents: Any, newest: int) -> None:
    version = contents.get("format_version") if isinstance(contents, dict) else None
    if not isinstance(version, int):
        raise UsageError(
            f"{path} has no format_version, so this torchbeast did not write it. "
            "Start a new run with another --xpid."
        )
    if version > newest:
        raise UsageError(
            f"{path} has format version {version}, and this torchbeast reads up to {newest}. "
            "Upgrade torchbeast."
        )


def allowed_globals() -> list[Any]:
    """What its `stats` need: NumPy scalars, as NumPy 1 and 2 pickle them. None of it runs code."""
    make_scalar = np.float32(0).__reduce__()[0]
    homes = ("numpy.core.multiarray", "numpy._core.multiarray")
    dtypes = (type(np.dtype(code)) for code in "?ilfd")
    return [np.dtype, *dtypes, *((make_scalar, f"{home}.scalar") for home in homes)]


def is_metadata(contents: Any) -> bool:
    return _lacks_version(contents) and isinstance(contents.get("args"), dict)


def is_checkpoint(contents: Any) -> bool:
    return _lacks_version(contents) and isinstance(contents.get("model_state_dict"), dict)


def upgrade_metadata(old: Mapping[str, Any]) -> dict[str, Any]:
    # Only monobeast had this flag.
    return {**old, "args": _settings(old["args"], is_monobeast="num_buffers" in old["args"])}


def upgrade_checkpoint(old: Mapping[str, Any]) -> dict[str, Any]:
    weights = old["model_state_dict"]
    flags = _settings(old.get("flags", {}), is_monobeast="conv1.weight" in weights)
    if "policy.bias" in weights:
        flags["num_actions"] = len(weights["policy.bias"])
    flags["use_lstm"] = "core.weight_ih_l0" in weights
    updates = old.get("scheduler_state_dict", {}).get("last_epoch", 0)
    steps_an_update = flags.get("unroll_length", 80) * flags.get("batch_size", 8)
    steps = int(old.get("stats", {}).get("step", updates * steps_an_update))
    # Before version 1.6, torch named each parameter by its address.
    optimizer = old.get("optimizer_state_dict", {"state": {}, "param_groups": []})
    names = [name for group in optimizer["param_groups"] for name in group["params"]]
    state = {at: optimizer["state"][n] for at, n in enumerate(names) if n in optimizer["state"]}
    return {
        "format_version": 0,
        "model_state_dict": weights,
        "optimizer_state_dict": {"state": state},
        "scheduler_state_dict": {"last_epoch": updates},
        "flags": flags,
        "stats": {"step": steps},
        "counters": {"steps": steps, "rollouts": updates, "updates": updates},
        "env_options": {},
    }


def _lacks_version(contents: Any) -> bool:
    return isinstance(contents, dict) and "format_version" not in contents


def _settings(flags: Mapping[str, Any], is_monobeast: bool) -> dict[str, Any]:
    network = {"network": "auto" if is_monobeast else "resnet", "optimizer": "rmsprop"}
    kept = {name: flags[name] for name in _LASTING_FLAGS if flags.get(name) is not None}
    return kept | network | {"preset": "torchbeast"}
