"""Copies observations into a reply unchanged, and refuses those that do not fit their space."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from torchbeast.envs.protocol import Array
from torchbeast.envs.spaces import AnySpace, Leaf, choices_of, flatten_space

Complaints = list[tuple[int, str]]  # Positions, each with the field and what is wrong with it.
# What float32 arithmetic may leave of a whole number, such as a pixel's 255.00002.
_ROUNDING = 1e-6


class ObservationFormat:
    """As in Gymnasium's vector envs, anything with the space's keys and positions is a nest."""

    def __init__(self, space: AnySpace) -> None:
        self.leaves, self._structure = flatten_space(space, "observation")
        self._paths = self._structure.paths()
        self._bounds = [_bounds_of(leaf) if leaf.is_choice else None for leaf in self.leaves]
        self.is_one_array = self._structure.is_leaf()

    def write(self, observation: Any, arrays: Sequence[Array], position: int) -> None:
        """Writes one env's observation at `position` of `arrays`, [N, ...] for each leaf."""
        for leaf, path, array in zip(self.leaves, self._paths, arrays, strict=True):
            array[position] = _fitted(leaf, _part_of(observation, path, leaf), leaf.shape)

    def write_batch(self, observations: Any, arrays: Sequence[Array]) -> None:
        """Writes a vector env's observations into `arrays`, [N, ...] for each leaf."""
        for leaf, path, array in zip(self.leaves, self._paths, arrays, strict=True):
            array[...] = _fitted(leaf, _part_of(observations, path, leaf), array.shape)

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


def as_scalar(name: str, value: Any) -> Any:
    """A reward or an end's flag, which may come as a list, an array or a tensor of one value."""
    if isinstance(value, float | int | np.generic):
        return value
    if (array := np.asarray(value)).size != 1 or (value is None and name == "reward"):
        raise ValueError(f"{name} must be one number, but it is {value!r:.80}")
    return array.item()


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


def _part_of(nest: Any, path: Sequence[str | int], leaf: Leaf) -> Any:
    try:
        for key in path:
            # On the wire every key is text.
            if isinstance(nest, Mapping) and key not in nest:
                nest = {str(other): part for other, part in nest.items()}
            nest = nest[key]
    except (LookupError, TypeError):
        raise ValueError(f"{leaf.name} is in the space, but not in the observation") from None
    return nest


def _fitted(leaf: Leaf, value: Any, shape: tuple[int, ...]) -> Array:
    """NumPy would broadcast some wrong shapes, and cut values to fit an integer, in silence."""
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(f"{leaf.name} is ragged, but its space says shape {shape}") from None
    if array.shape == shape and array.dtype == leaf.dtype:
        return array
    # One number for each env cannot be misread, whatever axes it comes in.
    is_one_each = math.prod(leaf.shape) == 1 and array.size == math.prod(shape)
    if value is None or not (array.shape == shape or is_one_each):
        found = "None" if value is None else f"of shape {array.shape}"
        raise ValueError(f"{leaf.name} is {found}, but its space says shape {shape}")
    array = np.array(array.tolist()) if array.dtype.kind == "O" else array
    if array.dtype.kind not in "buif":
        raise ValueError(f"{leaf.name} holds {array.dtype}, but its space says {leaf.dtype}")
    return _cast(leaf, array).reshape(shape)


def _cast(leaf: Leaf, array: Array) -> Array:
    # A float that overflows becomes infinite, which is a fault of its own.
    if leaf.dtype.kind == "f" or np.can_cast(array.dtype, leaf.dtype):
        return array
    with np.errstate(invalid="ignore"):
        cast = (np.rint(array) if array.dtype.kind == "f" else array).astype(leaf.dtype)
        is_kept = cast == array
        if array.dtype.kind == "f" and not is_kept.all():
            is_kept = np.isclose(array, cast, _ROUNDING, _ROUNDING)
    if not is_kept.all():
        value = array[~is_kept].flat[0]
        what = "a value that is NaN or infinite" if not np.isfinite(value) else f"the value {value}"
        raise ValueError(
            f"{leaf.name} has {what}, which its space's {leaf.dtype} cannot hold. "
            "Fix the value, or give the space another dtype."
        )
    return cast
