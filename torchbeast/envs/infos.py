"""Copies the chosen keys of `info` into a reply: for each, a value and whether it was there."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from torchbeast.envs.protocol import Array
from torchbeast.envs.spaces import Leaf
from torchbeast.errors import UsageError

Info = Mapping[str, Any]
Shapes = Sequence[tuple[str, tuple[int, ...]]]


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
