"""The dense and convolution kernels of src/cc/kernels, as operations that autograd can follow."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from torchbeast import _core
from torchbeast._core import Activation
from torchbeast.fast.guards import is_plain

Floats = NDArray[np.float32]

# Up to here a layer's weights, and their gradient, stay in a core's own cache.
MOST_DENSE_WEIGHTS = 2**16
# Past this share of inputs that are not zero, one thread of oneDNN is as fast.
_MAX_DENSITY = 1 / 4 if _core.WIDEST_INSTRUCTION_SET == _core.InstructionSet.AVX512 else 1 / 6
_SAMPLED_IMAGES = 4
_IN_TORCH = {Activation.TANH: torch.tanh, Activation.RELU: torch.relu}


class Kernel(Protocol):
    """One call of a kernel."""

    def forward(self, keeps: bool, *tensors: Tensor) -> Floats:
        """If it `keeps` what it has computed, `gradients` may follow."""

    def gradients(self, gradient: Floats, *tensors: Tensor) -> Sequence[Floats | None]:
        """By each of `tensors`, given the `gradient` of the result."""

    def in_torch(self, *tensors: Tensor) -> Tensor:
        """The same function. It gives the higher derivatives, which the kernel lacks."""


def run_kernel(kernel: Kernel, *tensors: Tensor) -> Tensor:
    """Its result, which autograd follows back to `tensors`."""
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        # torch does not always keep a layer's input, so an agent may go on to change it in place.
        return _KernelCall.apply(kernel, tensors[0].clone(), *tensors[1:])
    return torch.from_numpy(kernel.forward(False, *tensors))


class Dense(NamedTuple):
    """A product, a layer norm if there is an `epsilon`, and an activation."""

    weight: Any = None  # [outputs, inputs]. With none, there is no product.
    bias: Any = None  # [outputs], as are the layer norm's two.
    gain: Any = None
    shift: Any = None
    epsilon: float | None = None
    activation: Activation = Activation.NONE

    @property
    def parameters(self) -> list[Any]:
        return [it for it in self[:4] if it is not None]

    def for_kernel(self, source: int) -> tuple[Any, ...]:
        """With the present values. `source` is the layer that it takes, or 0 for the input."""
        arrays = [None if it is None else it.numpy(force=True) for it in self[:4]]
        return source, arrays, self.epsilon, self.activation


class DenseKernel:
    """Maps [..., inputs] through a chain of layers. Its tensors are that input and `parameters`."""

    def __init__(self, chain: Sequence[Dense]) -> None:
        self._chain = chain
        self.parameters = [parameter for layer in chain for parameter in layer.parameters]

    def forward(self, keeps: bool, *tensors: Tensor) -> Floats:
        x = tensors[0].numpy(force=True)
        layers = [layer.for_kernel(at) for at, layer in enumerate(self._chain)]
        self._network = _core.DenseNetwork(x.shape[-1], layers)
        (result,), self._kept = self._network.apply(x, keeps)
        return result

    def gradients(self, gradient: Floats, *tensors: Tensor) -> Sequence[Floats | None]:
        x = tensors[0]
        of_x, found = self._network.gradients(
            x.numpy(force=True), self._kept, [gradient], x.requires_grad
        )
        return [of_x if x.requires_grad else None, *found]

    def in_torch(self, *tensors: Tensor) -> Tensor:
        x, given = tensors[0], iter(tensors[1:])
        for layer in self._chain:
            weight, bias, gain, shift = (None if it is None else next(given) for it in layer[:4])
            if weight is not None:
                x = functional.linear(x, weight, bias)
            if layer.epsilon is not None:
                x = functional.layer_norm(x, x.shape[-1:], gain, shift, layer.epsilon)
            x = _IN_TORCH.get(layer.activation, torch.clone)(x)
        return x


class ConvKernel:
    """Maps images [N, C, H, W], a weight and a bias to maps [N, H', W', F]."""

    def __init__(self, padding: int) -> None:
        self._padding = padding

    def forward(self, keeps: bool, *tensors: Tensor) -> Floats:
        images, weight, bias = tensors
        self._is_last = not images.is_contiguous()
        height, width = images.shape[2:]
        self._conv = sparse_conv(
            weight, bias, ConvShape(self._padding, height, width, self._is_last)
        )
        return self._conv.apply(self._as_array(images))

    def gradients(self, gradient: Floats, *tensors: Tensor) -> Sequence[Floats | None]:
        return [None, *self._conv.gradients(self._as_array(tensors[0]), gradient)]

    def in_torch(self, *tensors: Tensor) -> Tensor:
        images, weight, bias = tensors
        return functional.conv2d(images, weight, bias, padding=self._padding).permute(0, 2, 3, 1)

    def _as_array(self, images: Tensor) -> Floats:
        """A hook on saved tensors may have changed their memory order since `forward`."""
        array = images.numpy()
        return np.ascontiguousarray(array.transpose(0, 2, 3, 1) if self._is_last else array)


class ConvShape(NamedTuple):
    """How a convolution reads its images."""

    padding: int
    height: int
    width: int
    has_channels_last: bool


def sparse_conv(
    weight: Any,
    bias: Any,
    shape: ConvShape,
    divisor: float = 1.0,
    activation: Activation = Activation.NONE,
) -> _core.SparseConv:
    """With the present `weight` [F, C, S, S] and `bias` [F]."""
    weights = weight.numpy(force=True)
    # A skipped zero would hide a weight that is NaN or infinite.
    biases = np.where(np.isfinite(weights).all((1, 2, 3)), bias.numpy(force=True), np.nan)
    return _core.SparseConv(weights, biases, *shape, divisor, activation)


def is_sparse_enough(images: NDArray[Any]) -> bool:
    """Whether skipping the zeros of `images` [N, ...] is likely to be faster than torch."""
    sample = images[:: max(1, -(-len(images) // _SAMPLED_IMAGES))]
    work = np.count_nonzero(sample) * torch.get_num_threads()
    return bool(sample.size and work <= _MAX_DENSITY * sample.size)


def with_known_gradients(
    loss: float, inputs: Sequence[Tensor], gradients: Sequence[Floats]
) -> Tensor:
    """A scalar whose first derivative by each of `inputs`, which all differ, is as given."""
    scalar = _KnownGradients.apply(loss, gradients, *inputs)
    # Autograd would be a tenth of a small update.
    if scalar.requires_grad and all(type(it) is nn.Parameter for it in inputs):
        scalar.backward = functools.partial(_backward, loss, inputs, gradients)
    return scalar


def _backward(loss: float, weights: Sequence[Tensor], gradients: Sequence[Floats]) -> None:
    if any(
        it.grad is not None
        or it._backward_hooks
        or it._post_accumulate_grad_hooks
        or not it.is_contiguous()
        or (it.shape, it.dtype) != (gradient.shape, torch.float32)
        for it, gradient in zip(weights, gradients, strict=True)
    ):
        _KnownGradients.apply(loss, gradients, *weights).backward()
        return
    for weight, gradient in zip(weights, gradients, strict=True):
        if weight.requires_grad:
            weight.grad = torch.from_numpy(gradient)


class _KnownGradients(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, loss: float, known: Sequence[Floats], *inputs: Tensor) -> Tensor:
        context.known = known
        return inputs[0].new_full((), loss)

    @staticmethod
    def backward(context: Any, scale: Tensor) -> Any:
        factor = scale.item()
        return None, None, *(torch.from_numpy(gradient * factor) for gradient in context.known)


class _KernelCall(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, kernel: Kernel, *tensors: Tensor) -> Tensor:
        context.kernel = kernel
        context.save_for_backward(*tensors)
        return torch.from_numpy(kernel.forward(True, *tensors))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        kernel, tensors = context.kernel, context.saved_tensors
        is_batched = torch._C._functorch.is_legacy_batchedtensor(gradient)  # As for a Jacobian.
        if torch.is_grad_enabled() or is_batched or not is_plain(gradient):
            return None, *torch.func.vjp(kernel.in_torch, *tensors)[1](gradient)
        found = kernel.gradients(gradient.numpy(force=True), *tensors)
        return None, *(None if it is None else torch.from_numpy(it) for it in found)
