"""A convolution on the CPU that skips zeros, which are most of a board game's planes."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from torchbeast import _core
from torchbeast._core import Activation
from torchbeast.learning.compute import HAS_WIDE_VECTORS, is_plain_cpu_float
from torchbeast.learning.wide_layers import as_class

# Past this share of inputs that are not zero, one thread of oneDNN is as fast.
_MAX_DENSITY = 1 / 4 if _core.WIDEST_INSTRUCTION_SET == _core.InstructionSet.AVX512 else 1 / 6
_SAMPLED_IMAGES = 4
_KERNEL_DTYPES = torch.bool, torch.uint8, torch.float32


def skipping_zeros(network: nn.Module) -> contextlib.AbstractContextManager[None]:
    """For its first convolution, which sees the observations. Copies made meanwhile stay so."""
    first = next((layer for layer in network.modules() if isinstance(layer, nn.Conv2d)), None)
    return as_class([first] if first and fits_conv_kernel(first) else [], Conv2d)


class Conv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        # With one channel, the strides would not say in which order torch lays out its result.
        if not (
            self.in_channels > 1
            and is_plain_cpu_float(input)
            and suits_conv_kernel(self, input)
            and self.weight.is_contiguous()
        ):
            return super().forward(input)
        maps = sparse_conv(self, input)
        return maps.contiguous() if input.is_contiguous() else maps


def fits_conv_kernel(layer: Any) -> bool:
    return (
        HAS_WIDE_VECTORS
        and not torch.compiler.is_compiling()
        and type(layer) in (nn.Conv2d, Conv2d)
        and layer.stride == layer.dilation == (1, 1)
        and (layer.groups, layer.padding_mode) == (1, "zeros")
        and layer.kernel_size == ((side := layer.kernel_size[0]), side)
        and layer.padding in [(padding, padding) for padding in range(side)]
        and layer.out_channels % _core.LANES == 0
        and layer.bias is not None
        and is_plain_cpu_float(layer.weight.data)
    )


def suits_conv_kernel(layer: nn.Conv2d, images: Tensor) -> bool:
    """Whether `sparse_conv` can take `images` [N, C, H, W], and is likely to be faster."""
    if not (
        type(images) is Tensor
        and images.is_cpu
        and fits_conv_kernel(layer)
        and images.dtype in _KERNEL_DTYPES
        and images.layout is torch.strided
        and images.dim() == 4
        and images.shape[1] == layer.in_channels
        and len(images) > 0
        and min(images.shape[2:]) >= layer.kernel_size[0]
        and (images.is_contiguous() or images.is_contiguous(memory_format=torch.channels_last))
        and not images.requires_grad
        and not torch.is_autocast_enabled("cpu")
    ):
        return False
    sample = images.numpy()[:: -(-len(images) // _SAMPLED_IMAGES)]
    return bool(np.count_nonzero(sample) * torch.get_num_threads() <= _MAX_DENSITY * sample.size)


def sparse_conv(layer: Any, images: Tensor) -> Tensor:
    """`layer(images)`: [N, F, H', W'], with the channels last in memory."""

    def plain(weight: Tensor, bias: Tensor) -> Tensor:
        return functional.conv2d(images, weight, bias, padding=layer.padding).permute(0, 2, 3, 1)

    kernel = conv_kernel(layer, images, 1, Activation.NONE)
    return through_kernel(kernel, plain, images, layer.weight, layer.bias).permute(0, 3, 1, 2)


def conv_kernel(
    layer: Any, images: Tensor, divisor: float, activation: Activation
) -> _core.SparseConv:
    """With the present weights, for images of the shape and memory order of `images`."""
    # Once NumPy has seen the weights themselves, sharding can no longer free them.
    weight, bias = (tensor.detach().clone().numpy() for tensor in (layer.weight, layer.bias))
    # A skipped zero would hide a weight that is NaN or infinite.
    bias[~np.isfinite(weight).all((1, 2, 3))] = np.nan
    height, width = images.shape[2:]
    is_last = not images.is_contiguous()
    return _core.SparseConv(
        weight, bias, layer.padding[0], height, width, is_last, divisor, activation
    )


def through_kernel(
    kernel: _core.SparseConv | _core.ConvDense,
    plain: Callable[..., Tensor],
    images: Tensor,
    *weights: Tensor,
) -> Tensor:
    """`plain(*weights)` must be the same in torch. It gives the derivatives that `kernel` lacks."""
    return _SparseConv.apply(kernel, plain, images, *weights)


def _as_array(images: Tensor, is_last: bool) -> Any:
    """A hook on saved tensors may have changed their memory order since the kernel was made."""
    return np.ascontiguousarray(images.numpy().transpose(0, 2, 3, 1) if is_last else images.numpy())


class _SparseConv(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, kernel: Any, plain: Any, images: Tensor, *weights: Tensor) -> Tensor:
        context.kernel, context.plain, context.is_last = kernel, plain, not images.is_contiguous()
        context.save_for_backward(images, *weights)
        return torch.from_numpy(kernel.apply(_as_array(images, context.is_last)))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        images, *weights = context.saved_tensors
        is_batched = torch._C._functorch.is_legacy_batchedtensor(gradient)  # As for a Jacobian.
        if torch.is_grad_enabled() or is_batched or not is_plain_cpu_float(gradient):
            found = torch.func.vjp(context.plain, *weights)[1](gradient)
        else:
            arrays = context.kernel.gradients(
                _as_array(images, context.is_last), gradient.numpy(force=True)
            )
            found = map(torch.from_numpy, arrays)
        return None, None, None, *found
