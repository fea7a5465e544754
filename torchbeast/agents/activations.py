"""tanh by way of sigmoid. On AMD processors torch's own is the largest cost of a small network."""

from typing import Any

import torch
from torch import Tensor


def fast_tanh(x: Tensor) -> Tensor:
    if not (x.is_cpu and x.dtype == torch.float32):
        return x.tanh()
    return _Tanh.apply(x) if x.requires_grad else _tanh(x)


def _tanh(x: Tensor) -> Tensor:
    y = (x + x).sigmoid_()
    return y.add_(y).sub_(1)


class _Tanh(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        context.save_for_backward(y := _tanh(x))
        return y

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return torch.ops.aten.tanh_backward(gradient, *context.saved_tensors)
