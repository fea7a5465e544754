"""Turns the actions that an agent sampled into ones that lie in the env's space."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from torchbeast.envs.protocol import Array, padded, size_of
from torchbeast.envs.spaces import AnySpace, Leaf, choices_of, flatten_actions
from torchbeast.errors import UsageError


class ActionFormat:
    """For a group of `count` envs."""

    def __init__(self, space: AnySpace, count: int) -> None:
        self._leaves, self._structure = flatten_actions(space)
        self._count = count
        self._converters = [
            functools.partial(_offset, leaf, *choices_of(leaf.space))
            if leaf.is_choice
            else functools.partial(_clip, leaf)
            for leaf in self._leaves
        ]
        self.size = size_of(self._leaves, count)

    def read(self, data: bytes | memoryview) -> list[Array]:
        """Returns a new array, [N, ...], for each leaf."""
        if len(data) != self.size:
            raise UsageError(f"got {len(data)} bytes of actions, not {self.size}")
        arrays, offset = [], 0
        for leaf, convert in zip(self._leaves, self._converters, strict=True):
            sampled: Array = np.ndarray((self._count, *leaf.shape), leaf.dtype, data, offset)
            arrays.append(convert(sampled))
            offset += padded(sampled.nbytes)
        return arrays

    def for_vector_env(self, arrays: Sequence[Array]) -> Any:
        return self._structure.unflatten(arrays)

    def for_each_env(self, arrays: Sequence[Array]) -> Iterable[Any]:
        # Iterating over [N] gives scalars, which a Discrete wants and a Box does not.
        columns = [
            array if leaf.shape or leaf.is_choice else map(np.asarray, array)
            for leaf, array in zip(self._leaves, arrays, strict=True)
        ]
        if self._structure.is_leaf():
            return columns[0]
        return map(self._structure.unflatten, zip(*columns, strict=True))


def _offset(leaf: Leaf, start: Array, counts: Array, indices: Array) -> Array:
    # Read as unsigned, a negative index is too large as well.
    if np.count_nonzero(outside := indices.view(np.uint64) >= counts.view(np.uint64)):
        raise UsageError(
            f"the agent chose {leaf.name} {indices[outside][0]}, but {leaf.space} takes "
            f"0 to {counts - 1}, counted from its start"
        )
    return (indices + start).astype(leaf.space.dtype, copy=False)


def _clip(leaf: Leaf, values: Array) -> Array:
    if not np.isfinite(values).all():
        raise UsageError(f"the agent chose a value for {leaf.name} that is NaN or infinite")
    space = leaf.space
    low, high = (space.low, space.high) if isinstance(space, spaces.Box) else (0, 1)
    if np.dtype(space.dtype).kind != "f":
        # As a float, the largest int64 rounds up to a value that would wrap round.
        values = values.round().clip(-(2.0**62), 2.0**62)
    return np.clip(values, low, high).astype(space.dtype)
