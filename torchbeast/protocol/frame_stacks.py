"""Sends each frame of a stack once. src/cc/pool/frame_history.h puts the stacks together again."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from torchbeast.envs.spaces import Array, Leaf
from torchbeast.protocol import messages

_MAX_DEPTH = 16
# Below this, comparing costs more than sending.
_MIN_BYTES = 256


class Stack(NamedTuple):
    """A leaf of the observation, as bytes [outer, depth, inner]."""

    leaf: int
    outer: int
    depth: int
    inner: int


def stack_along(leaves: Sequence[Leaf], position: int, axis: int) -> Stack:
    """Raises ValueError if no stack can lie there."""
    shape = leaves[position].shape if position < len(leaves) else ()
    if axis >= len(shape) or shape[axis] < 2 or 0 in shape:
        raise ValueError(f"leaf {position} has no frames along axis {axis}")
    inner = math.prod(shape[axis + 1 :]) * leaves[position].dtype.itemsize
    return Stack(position, math.prod(shape[:axis]), shape[axis], inner)


def find_axes(leaves: Sequence[Leaf], at_reset: Sequence[Array]) -> dict[int, int]:
    """For each leaf that may be a stack, its axis. A wrong guess costs time, never a wrong bit."""
    axes = {}
    for position, (leaf, values) in enumerate(zip(leaves, at_reset, strict=True)):
        if len(leaf.shape) < 2 or leaf.size_in_bytes < _MIN_BYTES:
            continue
        if 2 <= leaf.shape[0] <= _MAX_DEPTH:
            axes[position] = 0
        # The last axis is slower to compare and is most often colour, so it must look padded.
        elif 2 <= leaf.shape[-1] <= _MAX_DEPTH and _is_padded(values):
            axes[position] = len(leaf.shape) - 1
    return axes


def _is_padded(values: Array) -> bool:
    return not values[..., 0].any() or bool((values[..., 0] == values[..., 1]).all())


class FramePacker:
    """Turns each reply of `writer`, in order, into one with the feature "frame_stacks"."""

    def __init__(
        self, writer: messages.ReplyWriter, leaves: Sequence[Leaf], axes: dict[int, int]
    ) -> None:
        self._writer = writer
        self._stacks = {}
        for position, axis in axes.items():
            flat = writer.leaves[position].reshape(len(writer.reward), -1).view(np.uint8)
            frames = flat.reshape(len(flat), *stack_along(leaves, position, axis)[1:])
            # With the frames that the learner would expect before the newest.
            self._stacks[position] = frames, np.zeros_like(frames[:, :, 1:])

    def pack(self) -> bytes:
        writer = self._writer
        block = [writer.reward, writer.first, writer.terminated, writer.truncated]
        events = []
        for position, values in enumerate(writer.leaves):
            if position not in self._stacks:
                block.append(values)
                continue
            frames, expected = self._stacks[position]
            block.append(frames[:, :, -1])
            envs = (frames[:, :, :-1] != expected).reshape(len(frames), -1).any(1).nonzero()[0]
            header = np.array([messages.OLDER_FRAMES_EVENT, len(envs)], np.uint32)
            events += [header, envs.astype(np.uint32), frames[envs, :, :-1]]
            expected[...] = frames[:, :, 1:]
        return b"".join([*messages.padded_bytes(block + events), writer.events])
