"""A dense layer and its tanh on the CPU, which are most of what a small network costs."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchbeast import _core
from torchbeast.learning.compute import HAS_WIDE_VECTORS, suits_kernels

# Up to here the weights stay in a core's own cache.
_MAX_KERNEL_WEIGHTS = 2**14
_OUR_PACKAGES = "torchbeast.", "torch."


def tanh_layer(layer: nn.Module, x: Tensor) -> Tensor:
    """`layer(x).tanh()`, for `x` [..., inputs]."""
    if not (HAS_WIDE_VECTORS and suits_kernels(x) and _suits_dense_kernel(layer, x)):
        return fast_tanh(layer(x))
    arguments: Any = x, layer.weight, layer.bias
    return _DenseTanh.apply(*arguments) if torch.is_grad_enabled() else _dense_tanh(*arguments)


def fast_tanh(x: Tensor) -> Tensor:
    """On AMD processors torch's own tanh costs more than the layer before."""
    if not suits_kernels(x):
        return x.tanh()
    return _Tanh.apply(x) if x.requires_grad else _tanh(x)


def fits_dense_kernel(layer: Any) -> bool:
    return (
        layer.in_features * layer.out_features <= _MAX_KERNEL_WEIGHTS
        and layer.out_features % _core.DENSE_WIDTH == 0
        and layer.bias is not None
    )


def _suits_dense_kernel(layer: nn.Module, x: Tensor) -> bool:
    # A layer that a user has replaced or hooked must really be called.
    if type(layer) is not nn.Linear or is_hooked(layer):
        return False
    # Once NumPy has seen the weights, sharding can no longer free them.
    if getattr(layer, "_is_fsdp_managed_module", False):
        return False
    return (
        fits_dense_kernel(layer)
        and x.shape[-1] == layer.in_features  # torch's error gives the shapes.
        and (layer.in_features % _core.DENSE_WIDTH == 0 or not x.requires_grad)
        and not torch.is_autocast_enabled("cpu")
    )


def is_hooked(layer: nn.Module) -> bool:
    return bool(
        layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
        or is_replaced(layer, "forward")
        or nn.modules.module._has_any_global_hook()
    )


def is_replaced(owner: object, name: str) -> bool:
    """Whether a user has assigned to a method of one of our classes, or of torch's."""
    return name in vars(owner) or not _is_as_written(getattr(type(owner), name))


@functools.lru_cache(maxsize=256)
def _is_as_written(function: Any) -> bool:
    is_ours = getattr(function, "__globals__", {}).get("__name__", "").startswith(_OUR_PACKAGES)
    return is_ours and (
        not hasattr(function, "__wrapped__") or _is_as_written(function.__wrapped__)
    )


def _tanh(x: Tensor) -> Tensor:
    y = x.new_empty(x.shape)
    _core.write_tanh(x.numpy(), y.numpy())
    return y


def _dense_tanh(*tensors: Tensor) -> Tensor:
    return torch.from_numpy(_core.dense_tanh(*[tensor.numpy(force=True) for tensor in tensors]))


class _DenseTanh(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        y = _dense_tanh(x, weight, bias)
        context.save_for_backward(x, weight, y)
        return y

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
        x, weight, y = context.saved_tensors
        is_batched = torch._C._functorch.is_legacy_batchedtensor(gradient)  # As for a Jacobian.
        if torch.is_grad_enabled() or is_batched or not suits_kernels(gradient):
            before = torch.ops.aten.tanh_backward(gradient, y)
            rows = before.reshape(-1, len(weight))
            of_weight = rows.T @ x.reshape(len(rows), -1)
            return functional.linear(before, weight.T), of_weight, rows.sum(0)
        needs_x = context.needs_input_grad[0]
        arrays = [tensor.numpy(force=True) for tensor in (x, weight, y, gradient)]
        of_x, of_weight, of_bias = map(
            torch.from_numpy, _core.dense_tanh_gradients(*arrays, needs_input=needs_x)
        )
        return of_x if needs_x else None, of_weight, of_bias


class _Tanh(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        y = _tanh(x)
        context.save_for_backward(y)
        return y

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return torch.ops.aten.tanh_backward(gradient, *context.saved_tensors)
