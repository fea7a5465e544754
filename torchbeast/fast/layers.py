"""For any agent: its known layers run on kernels, as the rest of its Python calls them.

Each gets a subclass whose `forward` gives way to torch's whenever a kernel does not suit the call.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from torchbeast import _core
from torchbeast._core import Activation
from torchbeast.agents import encoder
from torchbeast.fast import guards
from torchbeast.fast.cores import GRUCore, LSTMCore
from torchbeast.fast.guards import Trial, is_on_cpu, is_plain, random_values, with_gradients
from torchbeast.fast.kernels import (
    MOST_DENSE_WEIGHTS,
    ConvKernel,
    Dense,
    DenseKernel,
    is_sparse_enough,
    run_kernel,
)

_ACTIVATIONS = {nn.Tanh: Activation.TANH, nn.ReLU: Activation.RELU}
_TANH = nn.Tanh()
# The dense kernel first lays the weights out, which takes about as long as this many rows do.
_ROWS_OF_PACKING, _WEIGHTS_THAT_PACK_FAST = 64, 2**14
# oneDNN compiles a kernel for each new shape, which a few rows or weights do not repay.
_FEWEST_ONEDNN_ROWS, _FEWEST_ONEDNN_WEIGHTS = 8, 2**15
# The frame kernel uses one thread. Past this many, torch's own passes may win.
_MOST_FRAME_THREADS = 2


@contextlib.contextmanager
def on_kernels(network: nn.Module) -> Iterator[list[str]]:
    """Yields the kinds of layers that passed their check. Copies made meanwhile keep them."""
    chosen = list(_choose_subclasses(network))
    for layer, subclass in chosen:
        layer.__class__ = subclass
    try:
        for layer, _ in chosen:
            if not _passes_check(layer):
                _leave_kernel(layer)
        yield list(dict.fromkeys(it._kind for layer, it in chosen if isinstance(layer, it)))
    finally:
        for layer, _ in chosen:
            _leave_kernel(layer)


def _passes_check(layer: Any) -> bool:
    try:
        return all(map(guards.agrees, layer._trials()))
    # As when a user has given it a weight of another shape, or another dtype.
    except Exception:
        return False


def _leave_kernel(layer: nn.Module) -> nn.Module:
    """TorchScript calls this too, as `__prepare_scriptable__`: it cannot compile a kernel."""
    # A parametrisation may have given it a class of its own since.
    if "_kind" in vars(type(layer)):
        layer.__class__ = type(layer).__bases__[0]
    return layer


def _choose_subclasses(network: nn.Module) -> Iterator[tuple[nn.Module, Any]]:
    # Only the first convolution sees observations, which are what may be sparse.
    first = next((it for it in network.modules() if isinstance(it, nn.Conv2d)), None)
    subclasses: list[Any] = [
        Sequential,
        Encoder,
        Conv2d,
        GRUCore,
        LSTMCore,
    ] * guards.HAS_WIDE_VECTORS
    subclasses += [ImageInput] + [Linear] * _is_onednn_faster()
    for layer in network.modules():
        for subclass in subclasses:
            is_candidate = subclass is not Conv2d or layer is first
            if type(layer) is subclass.__bases__[0] and is_candidate and subclass._suits(layer):
                yield layer, subclass


class Sequential(nn.Sequential):
    """Runs each chain of Linear, LayerNorm, Tanh and ReLU layers as one kernel."""

    _kind, __prepare_scriptable__ = "dense layers", _leave_kernel

    def forward(self, input: Any) -> Any:
        return _through_chains(list(self), input)

    def _suits(self) -> bool:
        return bool(_chain_trials(list(self)))

    def _trials(self) -> list[Trial]:
        return _chain_trials(list(self))


class Encoder(encoder.Encoder):
    """Runs its tanh layers as one kernel."""

    _kind = Sequential._kind

    def _through_layers(self, hidden: Tensor) -> Tensor:
        return _through_chains(_with_tanhs(self.layers), hidden)

    def _suits(self) -> bool:
        return len(self.layers) > 0

    def _trials(self) -> list[Trial]:
        return _chain_trials(_with_tanhs(self.layers))


def _with_tanhs(layers: nn.ModuleList) -> list[nn.Module]:
    return [module for layer in layers for module in (layer, _TANH)]


def _through_chains(modules: Sequence[nn.Module], x: Any) -> Any:
    at = 0
    while at < len(modules):
        chain: list[Dense] = []
        if is_plain(x) and x.dim() and x.numel():
            rows = x.numel() // x.shape[-1]
            most = MOST_DENSE_WEIGHTS if rows >= _ROWS_OF_PACKING else _WEIGHTS_THAT_PACK_FAST
            chain, length = _leading_chain(modules[at:], x.shape[-1], most)
        weights = sum(layer.weight.numel() for layer in chain if layer.weight is not None)
        if chain and guards.suits_one_thread(rows * weights):
            kernel = DenseKernel(chain)
            x, at = run_kernel(kernel, x, *kernel.parameters), at + length
        else:
            x, at = modules[at](x), at + 1
    return x


def _leading_chain(
    modules: Sequence[Any], width: int, most_weights: int
) -> tuple[list[Dense], int]:
    """The layers that one kernel can run on rows of `width`, and how many modules they are."""
    chain: list[Dense] = []
    length = 0
    for module in modules:
        kind, is_open = type(module), bool(chain) and chain[-1].activation is Activation.NONE
        if guards.must_be_called(module):
            break
        if kind in (nn.Linear, Linear) and _fits(module, width, most_weights):
            chain.append(Dense(module.weight, module.bias))
            width = len(module.weight)
        elif kind in _ACTIVATIONS and is_open:
            chain[-1] = chain[-1]._replace(activation=_ACTIVATIONS[kind])
        elif kind is nn.Tanh and not chain:  # On AMD's processors torch's own is slow.
            chain.append(Dense(activation=Activation.TANH))
        elif (
            kind is nn.LayerNorm and is_open and chain[-1].epsilon is None and _fits(module, width)
        ):
            chain[-1] = chain[-1]._replace(
                gain=module.weight, shift=module.bias, epsilon=module.eps
            )
        elif not (kind is nn.Identity and chain):
            break
        length += 1
    # torch runs a lone product as well.
    is_lone = len(chain) == 1 and chain[0].activation is Activation.NONE and not chain[0].epsilon
    return [] if is_lone else chain, length


def _fits(layer: Any, width: int, most_weights: int = 0) -> bool:
    weight, bias = layer.weight, layer.bias
    if not all(it is None or is_on_cpu(it) for it in (weight, bias)):
        return False
    if type(layer) is nn.LayerNorm:
        return layer.normalized_shape == (width,)
    return weight.shape[1] == width and 0 < weight.numel() <= most_weights


def _chain_trials(modules: Sequence[Any]) -> list[Trial]:
    """One for each chain that begins with a Linear."""

    def trial(chain: Sequence[Any], random: np.random.Generator) -> list[Tensor]:
        x = random_values(random, _ROWS_OF_PACKING + 3, chain[0].in_features).requires_grad_()
        parameters = nn.ModuleList(chain).parameters()
        return with_gradients(_through_chains(chain, x), [x, *parameters])

    trials: list[Trial] = []
    at = 0
    while at < len(modules):
        width = getattr(modules[at], "in_features", None)
        chain, length = (
            _leading_chain(modules[at:], width, MOST_DENSE_WEIGHTS) if width else ([], 0)
        )
        trials += [functools.partial(trial, modules[at : at + length])] * bool(chain)
        at += length if chain else 1
    return trials


class Conv2d(nn.Conv2d):
    """Skips zeros, which are most of a board game's planes."""

    _kind, __prepare_scriptable__ = "sparse convolutions", _leave_kernel

    def forward(self, input: Tensor) -> Tensor:
        if not (
            is_plain(input, self.weight, self.bias)
            and self._suits()
            and input.dim() == 4
            and input.shape[1] == self.in_channels
            and min(input.shape[2:]) >= self.kernel_size[0]
            and (input.is_contiguous() or input.is_contiguous(memory_format=torch.channels_last))
            and not input.requires_grad
            and is_sparse_enough(input.numpy())
        ):
            return super().forward(input)
        assert self.bias is not None
        kernel = ConvKernel(int(self.padding[0]))
        maps = run_kernel(kernel, input, self.weight, self.bias).permute(0, 3, 1, 2)
        return maps.contiguous() if input.is_contiguous() else maps

    def _suits(self) -> bool:
        side = self.kernel_size[0]
        return (
            # With one channel, strides would not say in which order torch lays out its result.
            self.in_channels > 1
            and self.stride == self.dilation == (1, 1)
            and (self.groups, self.padding_mode, self.kernel_size) == (1, "zeros", (side, side))
            and self.padding in [(padding, padding) for padding in range(side)]
            and self.out_channels % _core.LANES == 0
            and is_on_cpu(self.bias)
            and self.weight.is_contiguous()
        )

    def _trials(self) -> list[Trial]:
        shape = 4, self.in_channels, self.kernel_size[0] + 4, self.kernel_size[0] + 5
        return [functools.partial(_trial_of, self, shape, density=0.02)]


class Linear(nn.Linear):
    """Runs on oneDNN. torch's choice, MKL, leaves out AMD's AVX-512."""

    _kind, __prepare_scriptable__ = "wide layers", _leave_kernel

    def forward(self, input: Tensor) -> Tensor:
        if (
            not is_plain(input, self.weight)
            or input.shape[-1:] != (self.in_features,)
            or input.numel() < _FEWEST_ONEDNN_ROWS * self.in_features
        ):
            return super().forward(input)
        return _OnednnLinear.apply(input, self.weight, self.bias)

    def _suits(self) -> bool:
        return is_on_cpu(self.weight) and self.weight.numel() >= _FEWEST_ONEDNN_WEIGHTS

    def _trials(self) -> list[Trial]:
        return [functools.partial(_trial_of, self, (_FEWEST_ONEDNN_ROWS, self.in_features))]


def _trial_of(
    layer: nn.Module, shape: Sequence[int], random: np.random.Generator, density: float = 1.0
) -> list[Tensor]:
    # The class's `forward`, so that none of a user's hooks sees a made-up input.
    result = type(layer).forward(layer, random_values(random, *shape, density=density))
    return with_gradients(result, layer.parameters())


@functools.cache
def _is_onednn_faster() -> bool:
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    is_possible = has_avx512 and torch.backends.mkldnn.is_available()
    return is_possible and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if torch.is_grad_enabled() or not is_plain(x):  # As for a second derivative.
        return functional.linear(x, weight, bias)
    bias = bias if bias is None else bias.contiguous()  # oneDNN ignores its stride.
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _OnednnLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(x if weight.requires_grad else None, weight)
        # As a view it could not be changed in place.
        return _onednn_linear(x, weight, bias).detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (needs_x, needs_weight, needs_bias) = (
            context.saved_tensors,
            context.needs_input_grad,
        )
        rows = gradient.reshape(-1, len(weight))
        return (
            _onednn_linear(gradient, weight.T) if needs_x else None,
            _onednn_linear(rows.T, x.reshape(len(rows), -1).contiguous().T)
            if needs_weight
            else None,
            rows.sum(0) if needs_bias else None,
        )


class ImageInput(encoder.ImageInput):
    """Turns planes of bytes into pixels of floats in one pass."""

    _kind = "frames"

    def _as_float(self, images: Tensor) -> Tensor:
        planes = self.channels_first(images)
        if not (
            is_plain(planes, dtype=torch.uint8)
            and planes.is_contiguous()
            and torch.get_default_dtype() is torch.float32
            and torch.get_num_threads() <= _MOST_FRAME_THREADS
        ):
            return super()._as_float(images)
        pixels = torch.empty(planes.permute(0, 2, 3, 1).shape, device="cpu")
        _core.write_frames(planes.numpy(), self.divisor, pixels.numpy())
        return pixels.permute(0, 3, 1, 2)

    def _suits(self) -> bool:
        return self.space.dtype == np.uint8

    def _trials(self) -> list[Trial]:
        def trial(random: np.random.Generator) -> list[Tensor]:
            images = random.integers(256, size=(2, *(self.space.shape or ())), dtype=np.uint8)
            return [self._as_float(torch.from_numpy(images))]

        return [trial]
