"""What a user may do to a static agent that a replay of it would miss."""

import functools
import itertools
import operator
from typing import Any

from torch import nn

from torchbeast.agents.agent import NEVER_RECORDED, Agent, promiser_of
from torchbeast.agents.distributions import Categorical
from torchbeast.fast import guards
from torchbeast.settings.config import Config


class Watch:
    """Remembers all objects that `forward` may depend on, other than the values in tensors."""

    def __init__(self, agent: Agent) -> None:
        self._agent, self._modules = agent, list(agent.modules())
        self._parts = self._list_parts()

    def has_changed(self, heeds_settings: bool = True) -> bool:
        """Whether any has been replaced, added or removed since this was made."""
        parts = self._list_parts()
        if len(parts) != len(self._parts):
            return True
        changed = itertools.compress(parts, map(operator.is_not, parts, self._parts))
        return any(heeds_settings or not isinstance(part, Config) for part in changed)

    def _list_parts(self) -> list[Any]:
        classes = type(self._agent).__mro__
        tables: list[Any] = [vars(it) for it in (*classes[: classes.index(nn.Module)], Categorical)]
        tables.append(nn.modules.module._global_forward_hooks)
        tables.append(nn.modules.module._global_forward_pre_hooks)
        tables.append(nn.modules.module._global_backward_hooks)
        for it in self._modules:
            tables += vars(it), it._modules, it._parameters, it._buffers
            tables += it._forward_hooks, it._forward_pre_hooks
            tables += it._backward_hooks, it._backward_pre_hooks
        methods = [getattr(type(module), "forward", None) for module in self._modules]
        return [*methods, *itertools.chain.from_iterable([it.values() for it in tables if it])]


def why_not_static(agent: Agent) -> str | None:
    """Why the Python of its `forward` must run at every call, if it must."""
    if agent.static is not True:
        return f"{type(agent).__name__} is not static"
    if nn.modules.module._has_any_global_hook():
        return "every module has a hook"
    changes = (change_to(it, name or "the agent", agent) for name, it in agent.named_modules())
    return next(filter(None, changes), None)


def change_to(module: nn.Module, name: str, agent: Agent) -> str | None:
    """What a user has done to `module` that the agent's promise does not cover, if anything."""
    kind = type(module)
    if guards.has_hooks(module):
        return f"{name} has a hook"
    promiser = promiser_of(type(agent))
    covers_layers = type(agent).__init__ is promiser.__init__ and not guards.is_from_library(
        promiser
    )
    if (
        not (covers_layers or "static" in vars(agent))
        and module is not agent
        and not guards.is_from_library(kind)
    ):
        return f"{name} is a {kind.__name__}, and {type(agent).__name__} does not itself set static"
    replaced = [
        key
        for key, it in vars(module).items()
        if callable(getattr(kind, key, None)) and not _is_our_wrapper(it, module)
    ]
    classes = filter(guards.is_from_library, kind.__mro__)
    if not all(guards.is_from_library(vars(it).get("forward", it)) for it in classes):
        replaced.append("forward")
    replaced = [key for key in replaced if key not in NEVER_RECORDED]
    return f"the {replaced[0]} of {name} was replaced" if replaced else None


def _is_our_wrapper(method: Any, module: nn.Module) -> bool:
    """As the normalisers, --precision and --compile put around a method of `module`."""
    if type(method) is not functools.partial:
        return False
    if not getattr(method.func, "__module__", "").startswith("torchbeast."):
        return False
    inner = method.args[0] if method.args else None
    is_own = inner is module or getattr(inner, "__func__", None) is type(module).forward
    return is_own or _is_our_wrapper(inner, module)
