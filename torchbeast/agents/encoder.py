"""The torso of a network, for any observation space."""

from collections.abc import Sequence
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from torchbeast.agents.data import Nest
from torchbeast.agents.inputs import FlatInput, ImageInput
from torchbeast.agents.tanh_layers import tanh_layer
from torchbeast.envs.images import SMALLEST_NATURE_SIDE, SMALLEST_SIDE, image_side
from torchbeast.envs.spaces import Leaf, flatten_space
from torchbeast.errors import UsageError


class Encoder(nn.Module):
    """Encodes each leaf, joins them, and applies tanh layers. `size` is the number of features.

    Choices become one-hot, images go through convolutions if `convolve`, and all else is flattened.
    """

    def __init__(
        self, space: Space[Any], hidden_sizes: Sequence[int] = (64, 64), *, convolve: bool = True
    ) -> None:
        super().__init__()
        check_hidden_sizes(hidden_sizes)
        leaves, self._structure = flatten_space(space, "observation")
        parts = [leaf_encoder(leaf) if convolve else FlatInput(leaf) for leaf in leaves]
        self.leaves = nn.ModuleList(parts)
        sizes = [sum(part.size for part in parts), *hidden_sizes]
        self.layers = nn.ModuleList(map(nn.Linear, sizes, hidden_sizes))
        self.size = sizes[-1]

    def forward(self, observation: Nest) -> Tensor:
        """Maps leaves [T, B, ...] to [T, B, size]."""
        values = self._structure.flatten_up_to(observation)
        parts = [encode(value) for encode, value in zip(self.leaves, values, strict=True)]
        hidden = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
        for layer in self.layers:
            hidden = tanh_layer(layer, hidden)
        return hidden


def check_hidden_sizes(hidden_sizes: Any) -> None:
    is_list = isinstance(hidden_sizes, Sequence)
    if not is_list or not all(isinstance(size, int) and size > 0 for size in hidden_sizes):
        raise UsageError("--agent_kwargs: hidden_sizes must be a list such as [64, 64].")


def leaf_encoder(leaf: Leaf) -> "_ImageEncoder | FlatInput":
    """A module that maps the leaf's values [T, B, ...] to [T, B, its `size`]."""
    return _ImageEncoder(leaf.space) if image_side(leaf.space) >= SMALLEST_SIDE else FlatInput(leaf)


class _ImageEncoder(nn.Module):
    """The layers of the `nature` network, or of `conv` for a small image."""

    def __init__(self, space: Space[Any]) -> None:
        super().__init__()
        self._images = images = ImageInput(space)
        is_large = images.side >= SMALLEST_NATURE_SIDE
        self.size = 512 if is_large else 128
        self.convs = nn.Sequential()
        channels, height, width = images.channels, images.height, images.width
        for filters, side, stride in (
            [(32, 8, 4), (64, 4, 2), (64, 3, 1)] if is_large else [(16, 3, 1)]
        ):
            self.convs.extend([nn.Conv2d(channels, filters, side, stride), nn.ReLU(inplace=True)])
            channels = filters
            height, width = ((extent - side) // stride + 1 for extent in (height, width))
        self.convs.append(nn.Flatten())
        self.fc = nn.Linear(channels * height * width, self.size)

    def forward(self, images: Tensor) -> Tensor:
        """Maps [T, B, ...] to [T, B, size]."""
        maps = self._images.through(self.convs, images)
        return self.fc(maps).relu_().unflatten(0, images.shape[:2])
