"""When a kernel may stand in for torch, and the check that it gives torch's results."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchbeast import _core

# Without them, the kernels' matrix products are slower than torch's.
HAS_WIDE_VECTORS = _core.WIDEST_INSTRUCTION_SET != _core.InstructionSet.PORTABLE
# Draws its inputs from the generator, and returns its results.
Trial = Callable[[np.random.Generator], Sequence[Tensor]]

# A kernel has one thread. Past this many multiplications, several of torch's are faster.
_MOST_PRODUCTS = 2**27
# Rounding can tip a ReLU or a clip to its other side, but not on each of several inputs.
_TRIALS, _TOLERANCE = 3, 1e-3
_LIBRARIES = "torchbeast.", "torch."


def is_plain(*tensors: Any, dtype: torch.dtype = torch.float32) -> bool:
    """Whether they are ordinary CPU tensors, and no tracer or autocast would miss a kernel."""
    return (
        not torch._C._is_torch_function_mode_enabled()
        and not torch.compiler.is_compiling()
        and not torch._C._is_tracing()
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._len_torch_dispatch_stack()
        and torch.autograd.forward_ad._current_level < 0
        and not torch.is_autocast_enabled("cpu")
        and all(is_on_cpu(tensor, dtype) for tensor in tensors)
    )


def is_on_cpu(tensor: Any, dtype: torch.dtype = torch.float32) -> bool:
    """Whether NumPy can view it, as `dtype`."""
    is_ordinary = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return is_ordinary and tensor.is_cpu and tensor.dtype is dtype


def suits_one_thread(num_products: int) -> bool:
    """Whether a kernel is likely to do so many multiplications faster than torch."""
    return num_products <= _MOST_PRODUCTS or torch.get_num_threads() == 1


def has_hooks(layer: nn.Module) -> bool:
    """Whether it has any of its own."""
    return bool(
        layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
    )


def must_be_called(layer: nn.Module) -> bool:
    """Whether a user has hooked it, or replaced its `forward`."""
    is_hooked = has_hooks(layer) or nn.modules.module._has_any_global_hook()
    return bool(is_hooked) or is_replaced(layer, "forward")


def is_replaced(owner: object, name: str) -> bool:
    """Whether a user has assigned to a method of one of our classes, or of torch's."""
    return name in vars(owner) or not is_from_library(getattr(type(owner), name, None))


def is_from_library(code: Any) -> bool:
    """Whether a class or function is ours or torch's. `functools.wraps` does not fool it."""
    if isinstance(code, type):
        return code.__module__.startswith(_LIBRARIES)
    is_ours = getattr(code, "__globals__", {}).get("__name__", "").startswith(_LIBRARIES)
    return is_ours and (not hasattr(code, "__wrapped__") or is_from_library(code.__wrapped__))


def agrees(ours: Trial, plain: Trial | None = None) -> bool:
    """Whether `ours` gives what `plain` does in eager torch. By default that is `ours` again."""
    for seed in range(_TRIALS):
        with torch.inference_mode(False), torch.enable_grad():
            found = ours(np.random.default_rng(seed))
            with _Eagerly():
                expected = (plain or ours)(np.random.default_rng(seed))
        if all(_is_near(*pair) for pair in zip(found, expected, strict=True)):
            return True
    return False


def with_gradients(result: Tensor, inputs: Iterable[Tensor]) -> list[Tensor]:
    """For a trial: `result`, and its gradient by each input that takes one. No `grad` changes."""
    leaves = [leaf for leaf in inputs if leaf.requires_grad]
    if not (leaves and result.requires_grad):
        return [result]
    # Uneven weights, since a layer norm's plain sum has no gradient.
    total = (result.flatten() * torch.arange(result.numel(), device="cpu").cos()).sum()
    with contextlib.ExitStack() as undo:
        # A user's hooks must not see these gradients.
        for hooks in filter(None, (leaf._backward_hooks for leaf in leaves)):
            undo.callback(hooks.update, dict(hooks))
            hooks.clear()
        return [result, *torch.autograd.grad(total, leaves, materialize_grads=True)]


def random_values(random: np.random.Generator, *shape: int, density: float = 1.0) -> Tensor:
    """Normal float32 values, of which only a share is not zero."""
    return torch.from_numpy(
        random.standard_normal(shape, np.float32) * (random.random(shape) < density)
    )


class _Eagerly(TorchFunctionMode):
    """Changes nothing, but every kernel gives way to it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **kwargs or {})


def _is_near(found: Tensor, expected: Tensor) -> bool:
    error, size = ((x.detach().double().norm().item()) for x in (found - expected, expected))
    return error <= _TOLERANCE * size + 1e-5
