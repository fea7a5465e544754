"""Copies observations and infos out of envs, and actions into them.

A value arrives unchanged, or is refused if it does not fit its space.
"""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from torchbeast.envs.spaces import (
    AnySpace,
    Array,
    Leaf,
    choices_of,
    flatten_actions,
    flatten_space,
    padded,
    size_of,
)
from torchbeast.errors import UsageError

Complaints = list[tuple[int, str]]  # Positions, each with the field and what is wrong with it.
# What float32 arithmetic may leave of a whole number, such as a pixel's 255.00002.
_ROUNDING = 1e-6

Info = Mapping[str, Any]
Shapes = Sequence[tuple[str, tuple[int, ...]]]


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
            array[position] = _fitted(leaf, part_of(observation, path, leaf), leaf.shape)

    def write_batch(self, observations: Any, arrays: Sequence[Array]) -> None:
        """Writes a vector env's observations into `arrays`, [N, ...] for each leaf."""
        for leaf, path, array in zip(self.leaves, self._paths, arrays, strict=True):
            array[...] = _fitted(leaf, part_of(observations, path, leaf), array.shape)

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


def part_of(nest: Any, path: Sequence[str | int], leaf: Leaf) -> Any:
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


def info_leaves(shapes: Shapes) -> list[Leaf]:
    """In wire order. As in Gymnasium's vector envs, `_key` says whether `key` was there."""
    unbounded = spaces.Box(-np.inf, np.inf)
    return [
        leaf
        for key, shape in shapes
        for leaf in (
            Leaf(key, unbounded, shape, np.dtype(np.float32)),
            Leaf(f"_{key}", unbounded, (), np.dtype(np.bool_)),
        )
    ]


def info_of_one(info: Info, position: int, keys: Sequence[str]) -> Info:
    """One env's part of a vector env's `info`."""
    return {
        key: info[key][position]
        for key in keys
        if key in info and (f"_{key}" not in info or info[f"_{key}"][position])
    }


class InfoFormat:
    """Its `arrays` are [N, ...] for each of `leaves`."""

    def __init__(self, keys: Sequence[str], at_reset: Sequence[Info]) -> None:
        """A key is a number, unless some env's first `reset` shows it as an array."""
        self.keys = list(keys)
        self.shapes = [
            (key, next((_shape_of(info[key]) for info in at_reset if key in info), ()))
            for key in keys
        ]
        self.leaves = info_leaves(self.shapes)

    def write(self, info: Info, arrays: Sequence[Array], position: int) -> None:
        for (key, shape), values, present in zip(
            self.shapes, arrays[::2], arrays[1::2], strict=True
        ):
            if (value := info.get(key)) is not None:
                value = _as_numbers(key, value, shape)
            values[position], present[position] = (0, False) if value is None else (value, True)

    def write_batch(self, info: Info, arrays: Sequence[Array]) -> None:
        for (key, shape), values, present in zip(
            self.shapes, arrays[::2], arrays[1::2], strict=True
        ):
            present[:] = info.get(f"_{key}", key in info)
            values[:] = 0
            if count := int(np.count_nonzero(present)):
                values[present] = _as_numbers(key, np.asarray(info[key])[present], (count, *shape))

    @staticmethod
    def drop_non_finite(arrays: Sequence[Array]) -> None:
        """Envs use NaN to say that they have no value."""
        for values, present in zip(arrays[::2], arrays[1::2], strict=True):
            if not (is_finite := np.isfinite(values)).all():
                present &= is_finite.reshape(len(values), -1).all(1)
                values[~present] = 0


def _shape_of(value: Any) -> tuple[int, ...]:
    """A ragged value has one too, so that `write` can refuse it by name."""
    return np.array(value, object).shape


def _as_numbers(key: str, value: Any, shape: tuple[int, ...]) -> Array:
    try:
        numbers = np.asarray(value, np.float32)
    except (TypeError, ValueError):
        raise UsageError(
            f"info[{key!r}] is no number or array. Join it into one array in the env, "
            "or drop it from --info_keys."
        ) from None
    if numbers.shape != shape:
        raise UsageError(
            f"info[{key!r}] has shape {numbers.shape}, not {shape}. An array must keep its shape, "
            "and be in the info of the first reset too."
        )
    return numbers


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
