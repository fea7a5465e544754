"""Lays a nest of tensors out in flat buffers, so that it costs one operation and not one a leaf."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import optree
import torch
from torch import Tensor

Nest = Any

# A view of bytes as a wider dtype must start at a multiple of that dtype's size.
_ALIGNMENT = 16


def flatten(nest: Nest) -> tuple[list[Tensor], optree.PyTreeSpec]:
    leaves, structure = optree.tree_flatten(nest)
    for leaf in leaves:
        if not isinstance(leaf, Tensor):
            raise TypeError(
                f"A collective takes a nest of tensors, not a {type(leaf).__name__}. "
                "Wrap it in torch.as_tensor."
            )
    return [leaf.detach() for leaf in leaves], structure


def lengths_of(nest: Nest) -> list[int]:
    """The first dimension of each leaf, which may differ between ranks. A scalar's is 1."""
    return [len(leaf) if leaf.dim() else 1 for leaf in flatten(nest)[0]]


def describe(nest: Nest, any_length: bool = False) -> str:
    def describe_leaf(leaf: Tensor) -> str:
        shape = ["*" if any_length and dim == 0 else str(n) for dim, n in enumerate(leaf.shape)]
        return f"{str(leaf.dtype).removeprefix('torch.')}[{', '.join(shape)}]"

    paths = optree.tree_paths(nest)
    leaves = zip(paths, map(describe_leaf, flatten(nest)[0]), strict=True)
    return ", ".join("".join(f"{key}: " for key in path) + text for path, text in leaves)


class Bytes:
    """The bytes of nests like `like`, or like it but for first dimensions of `lengths`."""

    def __init__(self, like: Nest, lengths: Sequence[int] | None = None) -> None:
        self._like, self._structure = flatten(like)
        self._shapes = [
            (length, *leaf.shape[1:]) if leaf.dim() else ()
            for leaf, length in zip(self._like, lengths or lengths_of(like), strict=True)
        ]
        self._sizes = [
            math.prod(shape) * leaf.element_size()
            for leaf, shape in zip(self._like, self._shapes, strict=True)
        ]
        padded = (-(-size // _ALIGNMENT) * _ALIGNMENT for size in self._sizes)
        *self._starts, self.size = itertools.accumulate(padded, initial=0)

    def allocate(self, device: torch.device) -> Tensor:
        return torch.zeros(self.size, dtype=torch.uint8, device=device)

    def write(self, nest: Nest, buffer: Tensor) -> Tensor:
        for view, leaf in zip(self._views(buffer), flatten(nest)[0], strict=True):
            view.copy_(leaf)
        return buffer

    def read(self, buffer: Tensor) -> Nest:
        views = zip(self._views(buffer), self._like, strict=True)
        return self._structure.unflatten(view.to(like.device, copy=True) for view, like in views)

    def _views(self, buffer: Tensor) -> list[Tensor]:
        parts = zip(self._like, self._shapes, self._starts, self._sizes, strict=True)
        return [
            buffer[start : start + size].view(like.dtype).view(shape)
            if size
            else like.new_empty(shape)
            for like, shape, start, size in parts
        ]


class Operands:
    """A copy of a nest, to reduce in place: one flat buffer for each dtype that it travels in."""

    def __init__(self, nest: Nest, op: str, device: torch.device) -> None:
        self._like, self._structure = flatten(nest)
        self._op = op
        self._positions: dict[torch.dtype, list[int]] = defaultdict(list)
        for position, leaf in enumerate(self._like):
            self._positions[_travelling_dtype(leaf)].append(position)
        self.buffers = [
            torch.cat([self._like[at].to(device, dtype).reshape(-1) for at in positions])
            for dtype, positions in self._positions.items()
        ]

    def result(self, num_ranks: int) -> Nest:
        leaves = list(self._like)
        for buffer, positions in zip(self.buffers, self._positions.values(), strict=True):
            if self._op == "mean":
                buffer = (buffer.double() if buffer.dtype == torch.int64 else buffer) / num_ranks
            sizes = [self._like[at].numel() for at in positions]
            for at, part in zip(positions, buffer[: sum(sizes)].split(sizes), strict=True):
                like = self._like[at]
                widens = self._op in ("sum", "mean") and _travelling_dtype(like) == torch.int64
                dtype = buffer.dtype if widens else like.dtype
                leaves[at] = part.view(like.shape).to(like.device, dtype, copy=True)
        return self._structure.unflatten(leaves)


def _travelling_dtype(leaf: Tensor) -> torch.dtype:
    """One that every backend has, and in which a sum neither wraps round nor loses much."""
    is_integer = not (leaf.is_floating_point() or leaf.is_complex())
    return torch.int64 if is_integer else torch.promote_types(leaf.dtype, torch.float32)
