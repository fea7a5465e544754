"""tanh in one pass. On AMD processors torch's own is the largest cost of a small network."""

from typing import Any

import torch
from torch import Tensor

from torchbeast import _core
from torchbeast.learning.compute import suits_kernels


def fast_tanh_(x: Tensor) -> Tensor:
    """May overwrite `x`."""
    if not suits_kernels(x):
        return x.tanh()
    if x.requires_grad:
        return _Tanh.apply(x)
    x = x.contiguous()
    _core.write_tanh(values := x.numpy(), values)
    return x


class _Tanh(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        y = x.new_empty(x.shape)
        _core.write_tanh(x.numpy(), y.numpy())
        context.save_for_backward(y)
        return y

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return torch.ops.aten.tanh_backward(gradient, *context.saved_tensors)
