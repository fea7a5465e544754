"""Gymnasium spaces as nests of fixed-size arrays."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import optree
from gymnasium import Space, spaces
from numpy.typing import NDArray

from torchbeast.errors import UsageError

Array = NDArray[Any]

AnySpace = Space[Any]

MASK_KEY = "action_mask"
# Where a player's observation gets its env's `state()`, and where it goes itself if it is no Dict.
STATE_KEY, OWN_KEY = "state", "observation"

# Protocol Buffers stop at 100 nested messages, and a Dict takes three.
MAX_DEPTH = 30

_FIXED_SIZE = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Leaf(NamedTuple):
    """One array of a nest, for one env."""

    name: str
    space: AnySpace
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def size_in_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_choice(self) -> bool:
        return isinstance(self.space, spaces.Discrete | spaces.MultiDiscrete)


def flatten_space(space: AnySpace, name: str) -> tuple[list[Leaf], optree.PyTreeSpec]:
    """Returns the leaves in wire order (dicts by sorted key), and how they nest."""
    nest = _as_nest(space, name, 0)
    leaves, structure = optree.tree_flatten(nest, is_leaf=lambda part: isinstance(part, Leaf))
    if not leaves:
        raise UsageError(f"The env's {name} space is empty. Give it at least one value.")
    return leaves, structure


def holdable_part(space: AnySpace) -> tuple[AnySpace, list[str]]:
    """An observation space without the leaves that have no fixed size, and their names.

    Keys become text. In a Tuple an empty one keeps the place of a leaf that is left out.
    """
    left_out = []

    def prune(part: AnySpace, name: str, depth: int) -> AnySpace | None:
        if isinstance(part, _FIXED_SIZE) or depth > MAX_DEPTH:
            return part
        if isinstance(part, spaces.Dict):
            if len(set(map(str, part))) < len(part):
                raise UsageError(f"The env's {name} has two keys that read alike. Rename one.")
            items = ((str(k), prune(it, f"{name}[{k!r}]", depth + 1)) for k, it in part.items())
            return spaces.Dict([(key, it) for key, it in items if it is not None])
        if isinstance(part, spaces.Tuple):
            parts = (prune(it, f"{name}[{at}]", depth + 1) for at, it in enumerate(part))
            return spaces.Tuple(spaces.Tuple(()) if it is None else it for it in parts)
        left_out.append(f"{name}, a {type(part).__name__} space")
        return None

    pruned = prune(space, "observation", 0)
    # With nothing left, `flatten_space` says what is wrong with the whole.
    if pruned is None or (left_out and not optree.tree_leaves(_as_nest(pruned, "observation", 0))):
        flatten_space(space, "observation")
    return space if pruned is None else pruned, left_out


def flatten_actions(space: AnySpace) -> tuple[list[Leaf], optree.PyTreeSpec]:
    """As an agent gives them: choices are int64 and counted from 0, and all else is float32."""
    leaves, structure = flatten_space(space, "action")
    float32 = np.dtype(np.float32)
    return [leaf if leaf.is_choice else leaf._replace(dtype=float32) for leaf in leaves], structure


def has_box(action_space: AnySpace) -> bool:
    return any(isinstance(leaf.space, spaces.Box) for leaf in flatten_actions(action_space)[0])


def choices_of(space: AnySpace) -> tuple[Any, Any]:
    """The first value and the number of values, of a Discrete or of each of a MultiDiscrete."""
    assert isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
    counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return np.asarray(space.start, np.int64), np.asarray(counts, np.int64)


def _as_nest(space: AnySpace, name: str, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise UsageError(f"The env's {name} is nested over {MAX_DEPTH} deep. Flatten a part of it.")
    if isinstance(space, spaces.Dict):
        if others := [key for key in space if not isinstance(key, str)]:
            raise UsageError(f"The env's {name} has the key {others[0]!r}. Make it a string.")
        return {key: _as_nest(part, f"{name}[{key!r}]", depth + 1) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_as_nest(part, f"{name}[{at}]", depth + 1) for at, part in enumerate(space))
    if not isinstance(space, _FIXED_SIZE):
        wrapper = "TransformAction" if name.startswith("action") else "TransformObservation"
        raise UsageError(
            f"The env's {name} is a {type(space).__name__} space, which has no fixed size. Drop "
            f"it, or pad it to a Box or a MultiDiscrete, with gymnasium.wrappers.{wrapper}."
        )
    leaf = Leaf(name, space, tuple(space.shape or ()), np.dtype(space.dtype))
    return leaf._replace(dtype=np.dtype(np.int64)) if leaf.is_choice else leaf


def padded(size: int) -> int:
    return (size + 7) // 8 * 8


def size_of(leaves: Sequence[Leaf], count: int) -> int:
    """The bytes that `count` values of each leaf take on the wire."""
    return sum(padded(count * leaf.size_in_bytes) for leaf in leaves)
