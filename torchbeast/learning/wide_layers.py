"""Runs large linear layers on oneDNN. torch's choice, MKL, leaves out AMD's AVX-512."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchbeast.learning.compute import is_plain_cpu_float

_MIN_WEIGHTS = 2**15
# oneDNN compiles a kernel for each new shape, which a few rows do not repay.
_MIN_ROWS = 8


def is_onednn_faster() -> bool:
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    is_possible = has_avx512 and torch.backends.mkldnn.is_available()
    return is_possible and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()


def on_onednn(network: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Copies of `network` that are made meanwhile stay so."""
    layers = [
        layer
        for layer in network.modules()
        if type(layer) is nn.Linear and layer.weight.numel() >= _MIN_WEIGHTS and layer.weight.is_cpu
    ]
    return as_class(layers, Linear)


@contextlib.contextmanager
def as_class(layers: Sequence[nn.Module], subclass: type[nn.Module]) -> Iterator[None]:
    for layer in layers:
        layer.__class__ = subclass
    try:
        yield
    finally:
        for layer in layers:
            # A parametrisation may have given it a class of its own since.
            if type(layer) is subclass:
                layer.__class__ = subclass.__bases__[0]


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if (
            not is_plain_cpu_float(input)
            or input.layout is not torch.strided
            or torch.is_autocast_enabled("cpu")
            or input.shape[-1:] != (self.in_features,)
            or input.numel() < _MIN_ROWS * self.in_features
        ):
            return functional.linear(input, self.weight, self.bias)
        return _Linear.apply(input, self.weight, self.bias)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if torch.is_grad_enabled() or not is_plain_cpu_float(x):  # As for a second derivative.
        return functional.linear(x, weight, bias)
    bias = bias if bias is None else bias.contiguous()  # oneDNN ignores its stride.
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(x, weight)
        # As a view it could not be changed in place.
        return _linear(x, weight, bias).detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (needs_x, needs_weight, needs_bias) = (
            context.saved_tensors,
            context.needs_input_grad,
        )
        rows = gradient.reshape(-1, len(weight))
        return (
            _linear(gradient, weight.T) if needs_x else None,
            _linear(rows.T, x.reshape(len(rows), -1).contiguous().T) if needs_weight else None,
            rows.sum(0) if needs_bias else None,
        )
