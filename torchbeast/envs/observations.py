"""Copies observations into a reply, and refuses those that do not fit their space."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from torchbeast.envs.protocol import Array
from torchbeast.envs.spaces import AnySpace, Leaf, choices_of, flatten_space

Complaints = list[tuple[int, str]]  # Positions, each with the field and what is wrong with it.


class ObservationFormat:
    def __init__(self, space: AnySpace) -> None:
        self.leaves, self._structure = flatten_space(space, "observation")
        self._bounds = [_bounds_of(leaf) if leaf.is_choice else None for leaf in self.leaves]
        self.is_one_array = self._structure.is_leaf()
        self._plain = space.shape, space.dtype  # What needs no check or cast.

    def write(self, observation: Any, arrays: Sequence[Array], position: int) -> None:
        """Writes one env's observation at `position` of `arrays`, [N, ...] for each leaf."""
        is_ready = self.is_one_array and type(observation) is np.ndarray
        if is_ready and (observation.shape, observation.dtype) == self._plain:
            arrays[0][position] = observation
            return
        values = self._structure.flatten_up_to(observation)
        for leaf, value, array in zip(self.leaves, values, arrays, strict=True):
            _check_fit(leaf, value, leaf.shape)
            array[position] = value

    def write_batch(self, observations: Any, arrays: Sequence[Array]) -> None:
        """Writes a vector env's observations into `arrays`, [N, ...] for each leaf."""
        values = self._structure.flatten_up_to(observations)
        for leaf, value, array in zip(self.leaves, values, arrays, strict=True):
            _check_fit(leaf, value, array.shape)
            array[...] = value

    def read(self, arrays: Sequence[Array], position: int) -> Any:
        """A copy of one env's observation."""
        return self._structure.unflatten([array[position].copy() for array in arrays])

    def find_bad(self, arrays: Sequence[Array]) -> Complaints:
        """The values that would poison the loss. `arrays` are [N, ...] for each leaf."""
        found = []
        for leaf, bounds, array in zip(self.leaves, self._bounds, arrays, strict=True):
            if leaf.dtype.kind == "f":
                found += find_non_finite(leaf.name, array)
            elif bounds and not (inside := (array >= bounds[0]) & (array < bounds[1])).all():
                found += _complaints(inside, f"{leaf.name} that is outside {leaf.space}")
        return found


def find_non_finite(name: str, array: Array) -> Complaints:
    is_finite = np.isfinite(array)
    # On a small array, `all` takes three times as long.
    if np.count_nonzero(is_finite) == is_finite.size:
        return []
    return _complaints(is_finite, f"{name} that is NaN or infinite")


def _complaints(is_good: Array, words: str) -> Complaints:
    return [
        (at, words) for at in np.flatnonzero(~is_good.reshape(len(is_good), -1).all(1)).tolist()
    ]


def _bounds_of(leaf: Leaf) -> tuple[Array, Array]:
    start, counts = choices_of(leaf.space)
    return start, start + counts


def _check_fit(leaf: Leaf, value: Any, shape: tuple[int, ...]) -> None:
    """NumPy would broadcast some wrong shapes, and make an integer of NaN, in silence."""
    array = np.asarray(value)
    if value is None or array.shape != shape:
        found = "None" if value is None else f"of shape {array.shape}"
        raise ValueError(f"{leaf.name} is {found}, but its space says shape {shape}")
    if array.dtype.kind == "f" and leaf.dtype.kind != "f" and not np.isfinite(array).all():
        raise ValueError(f"{leaf.name} has a value that is NaN or infinite")
