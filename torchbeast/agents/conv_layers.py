"""A convolution and the dense layer after it in one kernel, for small, sparse images."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from torchbeast import _core
from torchbeast._core import Activation
from torchbeast.agents.tanh_layers import is_hooked
from torchbeast.learning import wide_layers
from torchbeast.learning.sparse_conv import conv_kernel, fits_conv_kernel, through_kernel

# Up to here the dense layer's weights stay in a core's second cache.
_MAX_KERNEL_WEIGHTS = 2**18


def activate(hidden: Tensor, activation: Activation) -> Tensor:
    """Either of the kernels' relus, for `hidden` [N, F]."""
    if activation == Activation.NORMALIZED_RELU:
        hidden = functional.layer_norm(hidden, hidden.shape[-1:])
    return hidden.relu()


def as_rows(maps: Tensor) -> Tensor:
    """Channels last is the order that `maps` [N, C, H, W] already have in memory."""
    return maps.permute(0, 2, 3, 1).flatten(1)


def are_plain_layers(conv: nn.Module, dense: Any) -> bool:
    """A layer that a user has replaced or hooked must really be called."""
    return (
        fits_conv_kernel(conv)
        and type(dense) in (nn.Linear, wide_layers.Linear)
        and dense.out_features % _core.DENSE_WIDTH == 0
        and dense.bias is not None
        and not (is_hooked(conv) or is_hooked(dense))
    )


def fit_one_kernel(conv: nn.Module, dense: Any) -> bool:
    return (
        are_plain_layers(conv, dense)
        and dense.in_features % _core.DENSE_WIDTH == 0
        and dense.in_features * dense.out_features <= _MAX_KERNEL_WEIGHTS
        # Once NumPy has seen the weights, sharding can no longer free them.
        and not getattr(dense, "_is_fsdp_managed_module", False)
    )


def conv_and_dense(
    conv: Any, dense: Any, images: Tensor, divisor: float, activation: Activation
) -> Tensor:
    """Maps `images` [N, C, H, W] to [N, F], with `activation` between the two layers."""

    def plain(*weights: Tensor) -> Tensor:
        maps = functional.conv2d(images / divisor, weights[0], weights[1], padding=conv.padding)
        return functional.linear(activate(as_rows(maps), activation), *weights[2:])

    arrays = dense.weight.numpy(force=True), dense.bias.numpy(force=True)
    kernel = _core.ConvDense(conv_kernel(conv, images, divisor, activation), *arrays)
    return through_kernel(kernel, plain, images, conv.weight, conv.bias, dense.weight, dense.bias)
