"""Which observations are images, and which of their axes are the channels."""

import contextlib
import math
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from torchbeast.envs.spaces import AnySpace, flatten_space

# The least that a 3x3 convolution takes, and the least that the Nature CNN does.
SMALLEST_SIDE, SMALLEST_NATURE_SIDE = 3, 36
_MOST_COLOURS = 4
_MOST_ASPECT = 1.25
# The attribute of a Box that holds its run's --channels.
_MARK = "torchbeast_channels"
_of_unmarked_boxes = ContextVar("channels", default="auto")


class ImageLayout(NamedTuple):
    """The height and the width are neighbours, and all other axes are channels."""

    shape: tuple[int, ...]
    height_axis: int

    @property
    def height(self) -> int:
        return self.shape[self.height_axis]

    @property
    def width(self) -> int:
        return self.shape[self.height_axis + 1]

    @property
    def channel_shape(self) -> tuple[int, ...]:
        """`shape`, with 1 for the height and the width."""
        return (*self.shape[: self.height_axis], 1, 1, *self.shape[self.height_axis + 2 :])

    @property
    def channels(self) -> int:
        return math.prod(self.channel_shape)

    def __str__(self) -> str:
        channels = f"{self.channels} channel{'s' * (self.channels != 1)}"
        side = ("last" if self.height_axis == 0 else "first") * (len(self.shape) == 3)
        return f"{self.height}x{self.width} with {channels} {side}".strip()


def layout_of(space: AnySpace) -> ImageLayout | None:
    """None if `space` is no image."""
    if not isinstance(space, spaces.Box) or 0 in (shape := space.shape):
        return None
    channels = getattr(space, _MARK, _of_unmarked_boxes.get())
    if len(shape) == 3:
        return ImageLayout(shape, 0 if _has_channels_last(shape, channels) else 1)
    if channels == "legacy" or len(shape) not in (2, 4):
        return None
    # A grey screen, or a stack of frames in colour. Other such shapes are tables of features.
    layout = ImageLayout(shape, 0 if len(shape) == 2 else 1 if shape[3] <= _MOST_COLOURS else 2)
    is_screen = min(layout.height, layout.width) >= SMALLEST_NATURE_SIDE
    return layout if is_screen and (len(shape) == 4 or space.dtype == np.uint8) else None


def image_side(space: AnySpace) -> int:
    """The shorter of an image's height and width, or 0 if `space` is no image."""
    return min(layout.height, layout.width) if (layout := layout_of(space)) else 0


def mark_images(observation_space: AnySpace, channels: str) -> None:
    """From now on its images, and copies of them, are read as --channels says."""
    for box in _boxes_in(observation_space):
        setattr(box, _MARK, channels)


@contextlib.contextmanager
def reading_images(channels: str) -> Iterator[None]:
    """For the Boxes that an agent's constructor makes itself."""
    token = _of_unmarked_boxes.set(channels)
    try:
        yield
    finally:
        _of_unmarked_boxes.reset(token)


def describe_images(observation_space: AnySpace) -> list[str]:
    """How each is read, for a run's first line."""
    words = []
    for leaf in flatten_space(observation_space, "observation")[0]:
        if (layout := layout_of(leaf.space)) and image_side(leaf.space) >= SMALLEST_SIDE:
            is_unsure = _is_guessed(leaf.shape) and getattr(leaf.space, _MARK, "") == "auto"
            hint = f" (or give --channels {'last' if layout.height_axis else 'first'})"
            words.append(f"{leaf.name} is {layout}{hint * is_unsure}")
    return words


def _has_channels_last(shape: tuple[int, ...], channels: str) -> bool:
    first, middle, last = shape
    if channels in ("first", "last"):
        return channels == "last"
    if channels == "legacy" or first == middle:
        return first == middle or last < first
    if middle == last:
        return False
    # A board is nearly square, as those of Connect Four and xiangqi are.
    if_last, if_first = (max(end / middle, middle / end) for end in (first, last))
    if min(first, last) > _MOST_COLOURS and min(if_last, if_first) <= _MOST_ASPECT:
        return if_last < if_first
    return last < first


def _is_guessed(shape: tuple[int, ...]) -> bool:
    if len(shape) != 3 or shape[1] in shape[::2]:
        return shape == shape[:1] * 3
    return min(shape[::2]) > _MOST_COLOURS


def _boxes_in(space: AnySpace) -> Iterator[spaces.Box]:
    if isinstance(space, spaces.Box):
        yield space
    elif isinstance(space, spaces.Dict | spaces.Tuple):
        for part in space.values() if isinstance(space, spaces.Dict) else space:
            yield from _boxes_in(part)
