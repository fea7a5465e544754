"""Gymnasium spaces as nests of fixed-size arrays, and on the wire."""

import math
from typing import Any, NamedTuple

import numpy as np
import optree
from gymnasium import Space, spaces

from torchbeast.envs import batched_env_pb2 as wire
from torchbeast.errors import UsageError

AnySpace = Space[Any]


class Leaf(NamedTuple):
    """One array of a nest, for one env."""

    name: str
    space: AnySpace
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def size_in_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def flatten_space(space: AnySpace, name: str) -> tuple[list[Leaf], optree.PyTreeSpec]:
    """Returns the leaves in wire order (dicts by sorted key), and how they nest."""
    paths, leaf_spaces, structure = optree.tree_flatten_with_path(_as_nest(space))
    names = [name + "".join(f"[{key!r}]" for key in path) for path in paths]
    return list(map(_leaf, names, leaf_spaces)), structure


def _as_nest(space: AnySpace) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _as_nest(part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_as_nest, space))
    return space


def _leaf(name: str, space: AnySpace) -> Leaf:
    if isinstance(space, spaces.Discrete):
        return Leaf(name, space, (), np.dtype(np.int64))
    if isinstance(space, spaces.Box):
        return Leaf(name, space, space.shape, np.dtype(space.dtype))
    raise UsageError(
        f"The env's {name} is a {type(space).__name__} space, which is not supported. "
        "Wrap the env to make it a Box or Discrete, as gymnasium.wrappers.FlattenObservation does."
    )


def space_to_wire(space: AnySpace) -> wire.Space:
    if isinstance(space, spaces.Dict):
        parts = {key: space_to_wire(part) for key, part in space.items()}
        return wire.Space(dict=wire.Space.Dict(spaces=parts))
    if isinstance(space, spaces.Tuple):
        return wire.Space(tuple=wire.Space.Tuple(spaces=map(space_to_wire, space)))
    if isinstance(space, spaces.Discrete):
        return wire.Space(discrete=wire.Space.Discrete(n=int(space.n), start=int(space.start)))
    assert isinstance(space, spaces.Box)
    low, high = space.low.tobytes(), space.high.tobytes()
    return wire.Space(
        box=wire.Space.Box(dtype=space.low.dtype.name, shape=space.shape, low=low, high=high)
    )


def space_from_wire(message: wire.Space) -> AnySpace:
    """Raises ValueError or TypeError if the message describes no space."""
    kind = message.WhichOneof("kind")
    if kind == "dict":
        parts = message.dict.spaces
        return spaces.Dict({key: space_from_wire(parts[key]) for key in sorted(parts)})
    if kind == "tuple":
        return spaces.Tuple(map(space_from_wire, message.tuple.spaces))
    if kind == "discrete":
        return spaces.Discrete(message.discrete.n, start=message.discrete.start)
    if kind == "box":
        box = message.box
        low, high = (np.frombuffer(b, box.dtype).reshape(box.shape) for b in (box.low, box.high))
        return spaces.Box(low, high, dtype=low.dtype.type)
    raise ValueError("a space of unknown kind")
