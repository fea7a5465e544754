"""A ring of columns in host memory, which knows each one's neighbours in time."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import optree
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchbeast.errors import UsageError

if TYPE_CHECKING:
    from torchbeast.agents.data import Rollout

Indices = NDArray[np.int64]

_OF_ROWS, _OF_COLUMN = ("steps", "extras"), ("state", "env_id")


class ColumnStore:
    """Holds `capacity` columns like those of a rollout. A new one takes the slot of the oldest."""

    def __init__(self, like: "Rollout", capacity: int) -> None:
        self.capacity, self.length = capacity, len(like.valid)
        self.size = self._next_slot = 0
        paths, leaves, self._structure = _by_column(like)
        self._fields = [like._fields[path[0]] for path in paths]
        self._leaves = [torch.empty(capacity, *it.shape[1:], dtype=it.dtype) for it in leaves]
        # The slot of the same env's column before and after each, or -1.
        self.preceding, self._following = np.full((2, capacity), -1)
        self._newest: dict[tuple[int, int], int] = {}  # By env and player.

    @staticmethod
    def bytes_per_column(like: "Rollout") -> int:
        return sum(leaf[0].nbytes for leaf in _by_column(like)[1])

    def add(self, rollout: "Rollout") -> Indices:
        """Returns the slots of its last columns, which are all of them if they fit."""
        _, leaves, structure = _by_column(rollout)
        if structure != self._structure or not _are_alike(leaves, self._leaves):
            raise UsageError("A Replay holds columns of one length and one kind. These differ.")
        leaves = [leaf.detach()[-self.capacity :].cpu() for leaf in leaves]
        count = len(leaves[0])
        slots = (self._next_slot + np.arange(count)) % self.capacity
        for own, other in ((self._following, self.preceding), (self.preceding, self._following)):
            other[own[slots][own[slots] >= 0]] = -1
            own[slots] = -1
        for held, leaf in zip(self._leaves, leaves, strict=True):
            held.index_copy_(0, torch.from_numpy(slots), leaf)
        self._next_slot = int(slots[-1] + 1) % self.capacity
        self.size = min(self.capacity, self.size + count)
        players = rollout.steps.player
        envs = rollout.env_id[-count:].tolist()
        seats = [0] * count if players is None else players[0, -count:].tolist()
        self._link(slots, list(zip(envs, seats, strict=True)))
        return slots

    def window(self, slots: Indices, starts: Indices, length: int) -> "Rollout":
        """`length` steps from row `starts` of each of `slots`, going on into later columns.

        Steps past the last that is held are not valid. The state is that before row 0 of `slots`.
        """
        last, chain = self.length, [slots]
        for _ in range((int(starts.max()) + length - 1) // last):
            chain.append(np.where(chain[-1] < 0, -1, self._following[chain[-1]]))
        hops, row = np.divmod(starts + np.arange(length)[:, None], last)
        slot = np.take_along_axis(np.stack(chain), hops, 0)
        is_held = slot >= 0
        slot = np.where(is_held, slot, slots)
        # A step's result is the next row of its own column.
        rows = np.concatenate([[slots * (last + 1) + starts], slot * (last + 1) + row + 1])
        of_rows, of_steps, of_slots = map(torch.from_numpy, (rows, slot * last + row, slots))

        def gather(field: str, leaf: Tensor) -> Tensor:
            if field in _OF_COLUMN:
                return leaf.index_select(0, of_slots)
            index = of_rows if field in _OF_ROWS else of_steps
            return leaf.flatten(0, 1).index_select(0, index.view(-1)).unflatten(0, index.shape)

        rollout = self._structure.unflatten(map(gather, self._fields, self._leaves))
        for flags in () if is_held.all() else (rollout.valid, rollout.terminated):
            flags &= torch.from_numpy(is_held)
        return rollout

    def state_dict(self) -> dict[str, Any]:
        """Its tensors share the store's memory."""
        links = np.stack([self.preceding, self._following])[:, : self.size]
        return {
            "leaves": [_front_of(leaf, self.size) for leaf in self._leaves],
            "links": torch.from_numpy(links.copy()),
            "next_slot": self._next_slot,
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> bool:
        """Returns False, having changed nothing, if they are of another kind or too many."""
        leaves, size = saved["leaves"], saved["links"].shape[1]
        if size > self.capacity or not _are_alike(leaves, self._leaves):
            return False
        for held, leaf in zip(self._leaves, leaves, strict=True):
            held[:size] = leaf
        self.preceding[:size], self._following[:size] = saved["links"].numpy()
        self.size, self._next_slot = size, saved["next_slot"] if size == self.capacity else size
        return True

    def _link(self, slots: Indices, seats: list[tuple[int, int]]) -> None:
        earlier = np.empty_like(slots)
        for at, (slot, seat) in enumerate(zip(slots.tolist(), seats, strict=True)):
            earlier[at], self._newest[seat] = self._newest.get(seat, -1), slot
        # A column may have been dropped or written over. One that follows starts with the last row.
        age = (self._next_slot - 1 - np.stack([earlier, slots])) % self.capacity
        follows = (earlier >= 0) & (age[0] > age[1])
        before, after = torch.from_numpy(earlier.clip(0)), torch.from_numpy(slots)
        for field, leaf in zip(self._fields, self._leaves, strict=True):
            if field == "steps":
                is_equal = leaf[before, -1] == leaf[after, 0]
                follows &= is_equal[..., None].flatten(1).all(1).numpy()
        self.preceding[slots[follows]] = earlier[follows]
        self._following[earlier[follows]] = slots[follows]


def _by_column(rollout: "Rollout") -> tuple[list[Any], list[Tensor], optree.PyTreeSpec]:
    """Its paths, its leaves as [B, ...], and its structure."""
    paths, leaves, structure = optree.tree_flatten_with_path(
        rollout._replace(anchor=None, policy=None)
    )
    leaves = [
        leaf if rollout._fields[path[0]] in _OF_COLUMN else leaf.transpose(0, 1)
        for path, leaf in zip(paths, leaves, strict=True)
    ]
    return paths, leaves, structure


def _are_alike(ones: list[Tensor], others: list[Tensor]) -> bool:
    kinds = ([(it.shape[1:], it.dtype) for it in leaves] for leaves in (ones, others))
    return next(kinds) == next(kinds)


def _front_of(leaf: Tensor, count: int) -> Tensor:
    """`leaf[:count]`, of which torch.save would write the rest too."""
    part = leaf[:count]
    if not part.numel():
        return part.clone()
    return torch.from_numpy(part.view(-1).view(torch.uint8).numpy()).view(leaf.dtype).view_as(part)
