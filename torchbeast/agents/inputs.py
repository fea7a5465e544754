"""Turns observations into the float tensors that the stock networks take."""

from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor


def as_float(observation: Tensor, divisor: float) -> Tensor:
    # Dividing integers gives floats, in one pass over the frames.
    return observation.float() if divisor == 1 else observation / divisor


def divisor_of(space: Space[Any]) -> float:
    """255 for pixels. Other spaces, such as 0-or-1 planes stored as uint8, stay as they are."""
    is_pixels = (
        isinstance(space, spaces.Box) and space.dtype == np.uint8 and space.high.max() == 255
    )
    return 255 if is_pixels else 1


def is_image(space: Space[Any]) -> bool:
    return isinstance(space, spaces.Box) and len(space.shape) == 3


class ImageInput:
    """Reads images whose channels come first or last: the smaller end is the channels."""

    def __init__(self, space: Space[Any]) -> None:
        assert space.shape is not None
        self._channels_last = space.shape[2] < space.shape[0]
        self._divisor = divisor_of(space)
        self.channels, self.height, self.width = (
            (space.shape[2], *space.shape[:2]) if self._channels_last else space.shape
        )

    def __call__(self, observation: Tensor) -> Tensor:
        """Maps [T, B, ...] to float [T * B, C, H, W]."""
        images = observation.flatten(0, 1)
        if self._channels_last:
            images = images.permute(0, 3, 1, 2)
        # Convolutions are faster in this memory order, and it is cheapest to reach in uint8.
        return as_float(images.contiguous(memory_format=torch.channels_last), self._divisor)
