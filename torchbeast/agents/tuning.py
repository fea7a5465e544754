"""Makes any agent faster for as long as its run lasts. Its `state_dict` stays the same."""

import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any

import optree
import torch
from torch import Tensor, nn

from torchbeast.agents.agent import Agent
from torchbeast.agents.data import Nest, Output, Step
from torchbeast.agents.policy_head import PolicyHead
from torchbeast.learning.sparse_conv import skipping_zeros
from torchbeast.learning.wide_layers import is_onednn_faster, on_onednn
from torchbeast.settings.config import Config

Forward = Callable[..., tuple[Output, Nest]]

# While it compiles, torch patches what every thread uses.
_compiler_lock = threading.RLock()


@contextlib.contextmanager
def tuned(agent: Agent, config: Config, heads: Collection[nn.Module] = ()) -> Iterator[None]:
    """`heads` stay in float32, as do those that their kind shows to be one."""
    with contextlib.ExitStack() as undo:
        if config.precision == "bfloat16":
            undo.enter_context(_wrapped(agent, _in_bfloat16))
            for layer in (it for it in agent.modules() if it in heads or _is_head(it)):
                undo.enter_context(_wrapped(layer, _in_float32))
        else:
            undo.enter_context(skipping_zeros(agent))
            if is_onednn_faster():
                undo.enter_context(on_onednn(agent))
        if config.compile:
            from torch._functorch import config as autograd_config

            # Otherwise the backward pass is compiled later, outside the lock.
            undo.enter_context(autograd_config.patch(force_non_lazy_backward_lowering=True))
            undo.enter_context(_wrapped(agent, _compiled))
        yield


@contextlib.contextmanager
def _wrapped(module: nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """As a partial, so that a deep copy of `module` calls its own `forward`."""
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


def _compiled(forward: Forward, *arguments: Any, **options: Any) -> tuple[Output, Nest]:
    with _compiler_lock:
        return _compiled_caller()(forward, arguments, options)


@functools.cache
def _compiled_caller() -> Forward:
    return torch.compile(lambda forward, arguments, options: forward(*arguments, **options))
