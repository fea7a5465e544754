"""Copies observations into a reply, and refuses those that do not fit their space."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from torchbeast.envs.protocol import Array
from torchbeast.envs.spaces import AnySpace, Leaf, choices_of, flatten_space
from torchbeast.errors import EnvError


class ObservationFormat:
    def __init__(self, space: AnySpace) -> None:
        self.leaves, self._structure = flatten_space(space, "observation")
        # The shape and dtype of an observation that is one array and needs no check or cast.
        self.plain = (space.shape, space.dtype) if self._structure.is_leaf() else (None, None)

    def write(self, observation: Any, arrays: Sequence[Array], position: int) -> None:
        """Writes one env's observation at `position` of `arrays`, [N, ...] for each leaf."""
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

    def check_values(self, arrays: Sequence[Array], env_indices: Array) -> None:
        """Refuses values that would poison the loss. `arrays` are [len(env_indices), ...]."""
        for leaf, array in zip(self.leaves, arrays, strict=True):
            if leaf.dtype.kind == "f":
                check_finite(leaf.name, array, env_indices)
            elif leaf.is_choice:
                start, counts = choices_of(leaf.space)
                inside = (array >= start) & (array < start + counts)
                if not inside.all():
                    _check_all(inside, env_indices, f"{leaf.name} that is outside {leaf.space}")


def check_finite(name: str, array: Array, env_indices: Array) -> None:
    _check_all(np.isfinite(array), env_indices, f"{name} that is NaN or infinite")


def _check_all(good: Array, env_indices: Array, complaint: str) -> None:
    if not good.all():
        position = np.argwhere(~good)[0][0]
        raise EnvError(f"env {env_indices[position]} returned a value for {complaint}")


def _check_fit(leaf: Leaf, value: Any, shape: tuple[int, ...]) -> None:
    """NumPy would broadcast some wrong shapes, and make an integer of NaN, in silence."""
    array = np.asarray(value)
    if value is None or array.shape != shape:
        found = "None" if value is None else f"of shape {array.shape}"
        raise ValueError(f"{leaf.name} is {found}, but its space says shape {shape}")
    if array.dtype.kind == "f" and leaf.dtype.kind != "f" and not np.isfinite(array).all():
        raise ValueError(f"{leaf.name} has a value that is NaN or infinite")
