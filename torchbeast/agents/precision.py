"""--precision bfloat16: runs all but the heads of any agent in it. The weights stay float32."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import optree
import torch
from torch import Tensor, nn

from torchbeast.agents.agent import Agent
from torchbeast.agents.data import Nest, Output, Step
from torchbeast.agents.policy_head import PolicyHead

Forward = Callable[..., tuple[Output, Nest]]


@contextlib.contextmanager
def in_bfloat16(agent: Agent, heads: Collection[nn.Module] = ()) -> Iterator[None]:
    """`heads` stay in float32, as do the layers whose kind shows them to be one."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(wrapped(agent, _in_bfloat16))
        for layer in (it for it in agent.modules() if it in heads or _is_head(it)):
            undo.enter_context(wrapped(layer, _in_float32))
        yield


@contextlib.contextmanager
def wrapped(module: nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Inside the block, `module(...)` is `wrapper(its forward, ...)`, in a deep copy too."""
    earlier = vars(module).get("forward")
    module.forward = functools.partial(wrapper, module.forward)
    try:
        yield
    finally:
        del module.forward
        if earlier:
            module.forward = earlier


def _is_head(layer: nn.Module) -> bool:
    """Advantages and probability ratios are small differences, which bfloat16 would lose."""
    return isinstance(layer, PolicyHead) or (
        isinstance(layer, nn.Linear) and layer.out_features == 1
    )


def _in_bfloat16(forward: Forward, step: Step, *more: Any, **options: Any) -> tuple[Output, Nest]:
    with torch.autocast(step.first.device.type, torch.bfloat16):
        output, state = forward(step, *more, **options)
    value, extras, state = optree.tree_map(_widen, (output.value, output.extras, state))
    # torch 2.11 compiles `_replace` to an empty tuple.
    return Output(output.policy, value, extras), state


def _in_float32(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    features = next(x for x in optree.tree_leaves((arguments, options)) if isinstance(x, Tensor))
    with torch.autocast(features.device.type, enabled=False):
        arguments, options = optree.tree_map(_widen, (arguments, options))
        return forward(*arguments, **options)


def _widen(leaf: Any) -> Any:
    # Autocast may run cuDNN's recurrent layers in float16.
    is_narrow = isinstance(leaf, Tensor) and leaf.dtype in (torch.bfloat16, torch.float16)
    return leaf.float() if is_narrow else leaf
