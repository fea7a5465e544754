"""The copy of the agent that acts, and how it follows what is done to the learner's."""

import copy
import math
import operator
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor, nn

from torchbeast.agents.agent import Agent
from torchbeast.errors import UsageError
from torchbeast.learning.compute import weights_of
from torchbeast.settings.config import Config

_SCALARS = bool, int, float, str, np.generic, Config
# More would be a store of data, such as a replay buffer, and no setting.
_MOST_VALUES = 2**16


class ActingCopy:
    """`agent` is in eval mode and has no gradients."""

    def __init__(self, source: Agent, device: torch.device) -> None:
        self._source, self._device = source, device
        self._tensor_names = _tensor_names(source)
        self._has_extra_state = not source.state_dict().keys() <= self._tensor_names
        self._renew()

    def follow(self) -> None:
        """Brings it up to date. After a change of layers, `agent` is a new copy."""
        if not self._follow_attributes():
            self._check_same_parameters()
            if getattr(self._source, "_is_fsdp_managed_module", False):
                raise UsageError(
                    "The agent's layers, hooks or methods have changed, and acting cannot follow "
                    "that under --shard. Make the change in the constructor of an agent of your "
                    "own."
                )
            self._renew()
        self.copy_state_to(self.agent)

    def _renew(self) -> None:
        """Copies the learner's agent anew, with its layers and hooks."""
        try:
            with torch.no_grad():  # Otherwise the copy of a script's weight would be no leaf.
                agent = copy.deepcopy(self._source)
        except (TypeError, RuntimeError) as error:
            raise UsageError(
                f"Acting needs a copy of the agent, which cannot be made ({error}). Keep that "
                "object out of the agent's attributes, or leave it out in __getstate__."
            ) from error
        # `to` lays the copied weights of an LSTM out as cuDNN needs them.
        self.agent = agent.to(self._device).eval().requires_grad_(False)
        # Walking the modules at every publish would cost more than the copy.
        self._modules = list(self.agent.modules())
        self._source_modules = list(self._source.modules())
        self._attributes = [dict(vars(module)) for module in self._source_modules]
        self.watch_layers()

    def watch_layers(self) -> None:
        """Takes the learner's, as they are now, for unchanged."""
        self._parameters = list(map(id, self._source.parameters()))
        self._layers = self._describe_layers()

    def _follow_attributes(self) -> bool:
        """Copies the simple ones that have changed. Returns False if only `_renew` will do."""
        is_enough = self._layers == self._describe_layers()
        for at, module in enumerate(self._source_modules):
            now, before = vars(module), self._attributes[at]
            if len(now) == len(before) and all(map(operator.is_, now.values(), before.values())):
                continue
            changed = {k: it for k, it in now.items() if before.get(k, now) is not it}
            simple = {k: it for k, it in changed.items() if _is_simple(it)}
            # A new method or function, or the end of one.
            were = (
                before.get(k, getattr(type(module), k, None))
                for k in {*changed, *before.keys() - now}
            )
            is_enough &= not any(map(callable, were)) and "greedy" not in changed
            # Beside a layer's new large tensor, a number is likely the key of a cache.
            if module is self._source or len(simple) == len(changed):
                copies = optree.tree_map(self._copy_leaf, simple)
                vars(self._modules[at]).update(copies, training=False)
            self._attributes[at] = dict(now)
        return is_enough

    def _check_same_parameters(self) -> None:
        has_same = self._parameters == list(map(id, self._source.parameters()))
        if not has_same or self._tensor_names != _tensor_names(self._source):
            raise UsageError(
                "A parameter or a buffer of the agent was added, removed or replaced once its "
                "Learner existed, so the optimiser and a resume would miss it. Build every layer "
                "in the agent's constructor, and change weights in place, as with copy_."
            )

    def copy_state_to(self, agent: Agent) -> None:
        """Gives `agent`, which is ours or a copy of it, all of the learner's `state_dict`."""
        modules = self._modules if agent is self.agent else list(agent.modules())
        with torch.inference_mode():
            if weights := weights_of(modules):
                torch._foreach_copy_(weights, weights_of(self._source_modules))
        if self._has_extra_state:
            state, ours = self._source.state_dict(), agent.state_dict()
            for name in state:
                is_copied = name in self._tensor_names
                state[name] = ours[name] if is_copied else copy.deepcopy(state[name])
            with torch.inference_mode():
                agent.load_state_dict(state)

    def _copy_leaf(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.to(self._device, copy=True)
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

    def _describe_layers(self) -> list[Any]:
        return [
            (
                getattr(type(module), "forward", None),  # The class of a script has none.
                len(module._buffers),
                *map(id, module._modules.values()),
                *map(id, module._parameters.values()),
                *module._forward_hooks,
                *module._forward_pre_hooks,
            )
            for module in self._source_modules
        ] + [type(self._source).act, nn.modules.module._has_any_global_hook()]


def _is_simple(value: Any) -> bool:
    """Whether it is a few numbers or words, in any nest."""
    count = 0
    for leaf in optree.tree_iter(value):
        is_array = type(leaf) is np.ndarray or (type(leaf) is Tensor and not leaf.requires_grad)
        count += math.prod(leaf.shape) if is_array else 1
        if count > _MOST_VALUES or not (is_array or isinstance(leaf, _SCALARS)):
            return False
    return True


def _tensor_names(agent: Agent) -> set[str]:
    kinds = agent.named_parameters, agent.named_buffers
    return {name for named in kinds for name, _ in named(remove_duplicate=False)}
