"""Turns observations of any space into float tensors, and those into features."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from torchbeast.agents.data import Nest
from torchbeast.envs.images import SMALLEST_NATURE_SIDE, SMALLEST_SIDE, image_side, layout_of
from torchbeast.envs.spaces import Leaf, choices_of, flatten_space
from torchbeast.errors import UsageError

# A CPU convolves this many at a time, so that their maps stay in its cache: 37 Atari stacks.
_VALUES_IN_CACHE = 2**20
NATURE_CONVS = (32, 8, 4), (64, 4, 2), (64, 3, 1)  # Of Mnih et al. 2015.


def as_float(observation: Tensor, divisor: float) -> Tensor:
    if observation.dtype is torch.float32 and divisor == 1:
        return observation
    # Dividing integers gives floats, in one pass over the frames.
    return observation.float() if divisor == 1 else observation / divisor


def divisor_of(space: Space[Any]) -> float:
    """255 for pixels. Other spaces, such as 0-or-1 planes stored as uint8, stay as they are."""
    is_pixels = (
        isinstance(space, spaces.Box) and space.dtype == np.uint8 and space.high.max() == 255
    )
    return 255 if is_pixels else 1


class FlatInput(nn.Module):
    """One leaf as a vector of `size`: choices are one-hot, and other values are flattened."""

    offsets: Tensor | None

    def __init__(self, leaf: Leaf, counts_from_zero: bool = False) -> None:
        super().__init__()
        self._divisor = divisor_of(leaf.space)
        self._num_values = self.size = math.prod(leaf.shape)
        offsets = None
        if leaf.is_choice:
            start, counts = (torch.tensor(part).flatten() for part in choices_of(leaf.space))
            offsets = counts.cumsum(0) - counts - (0 if counts_from_zero else start)
            self.size = int(counts.sum())
        self.register_buffer("offsets", offsets, persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        """Maps [T, B, ...] to float [T, B, size]."""
        if values.dim() != 3:
            values = values.reshape(*values.shape[:2], self._num_values)
        if self.offsets is None:
            return as_float(values, self._divisor)
        zeros = torch.zeros(*values.shape[:2], self.size, device=values.device)
        return zeros.scatter_(-1, values + self.offsets, 1.0)


class ImageInput(nn.Module):
    """Reads images of any layout."""

    def __init__(self, space: Space[Any]) -> None:
        super().__init__()
        layout = layout_of(space)
        assert layout
        self._sides = layout.height_axis + 1, layout.height_axis + 2  # After the batch.
        self.space, self.divisor = space, divisor_of(space)
        self.channels, self.height, self.width = layout.channels, layout.height, layout.width
        self.side = min(self.height, self.width)

    def forward(self, torso: Callable[[Tensor], Tensor], observation: Tensor) -> Tensor:
        """Maps [T, B, ...] to [T * B, F], by a `torso` that takes float [N, C, H, W]."""
        images = observation.flatten(0, 1)
        if not images.is_cpu or torch.compiler.is_compiling():
            return torso(self._as_float(images))
        count = min(len(images), -(-images.numel() // (_VALUES_IN_CACHE * torch.get_num_threads())))
        if count <= 1:
            return torso(self._as_float(images))
        return torch.cat([torso(self._as_float(part)) for part in images.tensor_split(count)])

    def channels_first(self, images: Tensor) -> Tensor:
        """Maps [N, ...] to [N, C, H, W]. That is a view, unless a stack has its colours last."""
        images = images.movedim(self._sides, (-2, -1))
        return images.flatten(1, -3) if images.dim() > 3 else images.unsqueeze(1)

    def _as_float(self, images: Tensor) -> Tensor:
        # Convolutions are faster in this memory order, and it is cheapest to reach in uint8.
        images = self.channels_first(images)
        return as_float(images.permute(0, 2, 3, 1).contiguous(), self.divisor).permute(0, 3, 1, 2)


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
        return self._through_layers(parts[0] if len(parts) == 1 else torch.cat(parts, -1))

    def _through_layers(self, hidden: Tensor) -> Tensor:
        for layer in self.layers:
            hidden = layer(hidden).tanh()
        return hidden


def check_hidden_sizes(hidden_sizes: Any) -> None:
    is_list = isinstance(hidden_sizes, Sequence)
    if not is_list or not all(isinstance(size, int) and size > 0 for size in hidden_sizes):
        raise UsageError("--agent_kwargs: hidden_sizes must be a list such as [64, 64].")


def leaf_encoder(leaf: Leaf) -> "_ImageEncoder | FlatInput":
    """A module that maps the leaf's values [T, B, ...] to [T, B, its `size`]."""
    return _ImageEncoder(leaf.space) if image_side(leaf.space) >= SMALLEST_SIDE else FlatInput(leaf)


def convolutions(
    images: ImageInput, shapes: Sequence[tuple[int, int, int]]
) -> tuple[nn.Sequential, int]:
    """A Conv2d and a ReLU for each (filters, side, stride), and the size of their last maps."""
    layers, channels, height, width = nn.Sequential(), images.channels, images.height, images.width
    for filters, side, stride in shapes:
        layers.extend([nn.Conv2d(channels, filters, side, stride), nn.ReLU(inplace=True)])
        channels = filters
        height, width = ((extent - side) // stride + 1 for extent in (height, width))
    return layers, channels * height * width


class _ImageEncoder(nn.Module):
    """The layers of the `nature` network, or of `conv` for a small image."""

    def __init__(self, space: Space[Any]) -> None:
        super().__init__()
        self._images = images = ImageInput(space)
        is_large = images.side >= SMALLEST_NATURE_SIDE
        self.size = 512 if is_large else 128
        self.convs, num_features = convolutions(images, NATURE_CONVS if is_large else [(16, 3, 1)])
        self.convs.append(nn.Flatten())
        self.fc = nn.Linear(num_features, self.size)

    def forward(self, images: Tensor) -> Tensor:
        """Maps [T, B, ...] to [T, B, size]."""
        maps = self._images(self.convs, images)
        return self.fc(maps).relu_().unflatten(0, images.shape[:2])
