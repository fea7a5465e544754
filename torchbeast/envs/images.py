"""Which observations are images, and how they are laid out."""

from gymnasium import spaces

from torchbeast.envs.spaces import AnySpace

# The least that a 3x3 convolution takes, and the least that the Nature CNN does.
SMALLEST_SIDE, SMALLEST_NATURE_SIDE = 3, 36


def has_channels_last(shape: tuple[int, ...]) -> bool:
    """Channels come last if they follow a square, or are the smaller end."""
    return shape[0] == shape[1] or shape[2] < shape[0]


def image_side(space: AnySpace) -> int:
    """The shorter of an image's height and width, or 0 if `space` is no image."""
    if not isinstance(space, spaces.Box) or len(space.shape) != 3:
        return 0
    return min(space.shape[:2] if has_channels_last(space.shape) else space.shape[1:])
