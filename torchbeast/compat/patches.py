"""In 2019, assigning to a name in a command's module changed what the command ran."""

from collections.abc import Mapping
from typing import Any

from torchbeast.errors import UsageError

_FIXES = {
    **dict.fromkeys(
        (
            *("Net", "AtariNet", "inference", "learn", "act", "get_batch", "create_buffers"),
            *("compute_baseline_loss", "compute_entropy_loss", "compute_policy_gradient_loss"),
        ),
        "Put the change in a torchbeast.Agent, and give --agent module:Class",
    ),
    **dict.fromkeys(("create_env", "Env", "serve"), "Give --env module:callable"),
}


def refuse_patches(namespace: Mapping[str, Any]) -> None:
    """`namespace` is the `globals()` of a command. Running on would ignore the user's code."""
    for name, fix in _FIXES.items():
        if name in namespace and namespace[name] is not _original(namespace, name):
            raise UsageError(
                f"{namespace['__name__']}.{name} was replaced, but the command does not call it. "
                f"{fix}."
            )


def _original(namespace: Mapping[str, Any], name: str) -> Any:
    try:
        return namespace["__getattr__"](name)
    except AttributeError:
        return None
