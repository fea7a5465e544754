"""The stock `conv` network, when the kernels can do all of its acting."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from torchbeast import _core
from torchbeast.agents.conv_layers import are_plain_layers
from torchbeast.agents.plain_mlp import PolicyLoader, arrays_of, has_plain_policy
from torchbeast.learning.sparse_conv import conv_kernel

# Up to here, even an image with no zeros takes less time than torch's calls would.
_MAX_IMAGE_VALUES = 2**10


class PlainConv(NamedTuple):
    """A convolution and a dense layer on a small image, then a categorical policy."""

    network: Any

    @staticmethod
    def of(network: Any) -> "PlainConv | None":
        """None if a setting, or what a user has done to it, makes `network` any more than that."""
        space = network.observation_space
        is_plain = (
            has_plain_policy(network)
            and space.dtype in (np.bool_, np.uint8, np.float32)
            and len(space.shape) == 3
            and math.prod(space.shape) <= _MAX_IMAGE_VALUES
            and are_plain_layers(network.conv, network.fc)
        )
        return PlainConv(network) if is_plain else None

    def loader(self, policy: _core.StockPolicy, observation: Tensor) -> PolicyLoader:
        """`observation` [T, B, ...] is laid out as those that `policy` will see."""
        network, images = self.network, self.network._images
        layers = [arrays_of(network.fc), arrays_of(network.policy)]
        options = images.channels_first(observation.flatten(0, 1)), images.divisor
        kernel = functools.partial(conv_kernel, network.conv, *options, network._activation)
        return lambda version: policy.load(layers, network._activation, kernel(), version)
