"""Collectives over nests of tensors."""

import json
from collections.abc import Callable, Sequence
from typing import Any, Literal

import optree
import torch
import torch.distributed as dist
from torch.nn import functional

from torchbeast.collective.channel import Channel, Handle
from torchbeast.collective.meeting import share_of
from torchbeast.collective.packing import Bytes, Nest, Operands, describe, flatten, lengths_of

Op = Literal["sum", "mean", "min", "max"]

_OPS = {
    "sum": dist.ReduceOp.SUM,
    "mean": dist.ReduceOp.SUM,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
}


class Group:
    """Processes that make the same calls in the same order. `world()` returns one.

    Each call leaves its argument alone, and returns new tensors, without gradients, on the devices
    of that argument's leaves. With `async_op` it returns a `Handle` for them.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._subgroups: dict[tuple[str, ...], Group] = {}

    @property
    def rank(self) -> int:
        """This process's place in the group, from 0."""
        return self._channel.rank

    @property
    def size(self) -> int:
        """The number of processes."""
        return self._channel.size

    def all_reduce(self, nest: Nest, op: Op = "sum", *, async_op: bool = False) -> Any:
        """Reduces each leaf over the ranks. Integers sum to int64 and average to float64."""
        self._channel.check(lambda: f"all_reduce({describe(nest)}, {op})")
        operands = Operands(nest, op, self._channel.device)
        works = [self._start(dist.all_reduce, buffer, _op(op)) for buffer in operands.buffers]
        return self._finish(works, lambda: operands.result(self.size), async_op)

    def reduce(self, nest: Nest, op: Op = "sum", dst: int = 0, *, async_op: bool = False) -> Any:
        """As `all_reduce` on rank `dst`, and None on the others."""
        self._channel.check(lambda: f"reduce({describe(nest)}, {op}, {dst})")
        operands = Operands(nest, op, self._channel.device)
        options = {"op": _op(op), "group_dst": self._member(dst)}
        works = [self._start(dist.reduce, buffer, **options) for buffer in operands.buffers]
        return self._finish(
            works, lambda: operands.result(self.size) if self.rank == dst else None, async_op
        )

    def reduce_scatter(self, nest: Nest, op: Op = "sum", *, async_op: bool = False) -> Any:
        """Reduces leaves [N, ...] and returns this rank's rows. Low ranks get the remainder."""
        self._channel.check(lambda: f"reduce_scatter({describe(nest)}, {op})")
        if any(leaf.dim() == 0 for leaf in flatten(nest)[0]):
            raise ValueError("reduce_scatter divides the first dimension, which a scalar lacks.")
        shares = [
            Operands(_rows_of(nest, rank, self.size), op, self._channel.device)
            for rank in range(self.size)
        ]
        ours, works = shares[self.rank], []
        for at, parts in enumerate(zip(*(share.buffers for share in shares), strict=True)):
            padded = [functional.pad(part, (0, len(parts[0]) - len(part))) for part in parts]
            ours.buffers[at] = padded[self.rank].clone()
            works.append(self._start(dist.reduce_scatter, ours.buffers[at], padded, _op(op)))
        return self._finish(works, lambda: ours.result(self.size), async_op)

    def broadcast(self, nest: Nest, src: int = 0, *, async_op: bool = False) -> Any:
        """Returns rank `src`'s nest. The others' give only its structure, shapes and dtypes."""
        self._channel.check(lambda: f"broadcast({describe(nest)}, {src})")
        layout = Bytes(nest)
        buffer = layout.allocate(self._channel.device)
        if self.rank == self._member(src):
            layout.write(nest, buffer)
        work = self._start(dist.broadcast, buffer, group_src=src)
        return self._finish([work], lambda: layout.read(buffer), async_op)

    def all_gather(self, nest: Nest, *, async_op: bool = False) -> Any:
        """Returns a list of every rank's nest. A leaf's first dimension may differ among them."""
        self._channel.check(lambda: f"all_gather({describe(nest, any_length=True)})")
        layouts = [Bytes(nest, lengths) for lengths in self._gather_integers(lengths_of(nest))]
        # Padded to the longest, as gloo needs.
        width = max(layout.size for layout in layouts)
        rows = torch.zeros(self.size, width, dtype=torch.uint8, device=self._channel.device)
        layouts[self.rank].write(nest, rows[self.rank])
        handle = self._channel.gather_rows(rows, lambda: list(map(Bytes.read, layouts, rows)))
        return handle if async_op else handle.wait()

    def all_to_all(self, nests: Sequence[Nest], *, async_op: bool = False) -> Any:
        """Sends `nests[r]` to rank r, and lists what each sent here. First dimensions may vary."""
        if len(nests) != self.size or len({describe(nest, any_length=True) for nest in nests}) > 1:
            raise ValueError(
                f"all_to_all needs {self.size} nests that differ only in first dimensions."
            )
        self._channel.check(lambda: f"all_to_all({describe(nests[0], any_length=True)})")
        lengths = self._gather_integers([lengths_of(nest) for nest in nests])
        incoming = [Bytes(nests[0], by_receiver[self.rank]) for by_receiver in lengths]
        device, sizes = self._channel.device, [layout.size for layout in incoming]
        parts = [(layout := Bytes(nest)).write(nest, layout.allocate(device)) for nest in nests]
        received = torch.zeros(sum(sizes), dtype=torch.uint8, device=device)
        received.split(sizes)[self.rank].copy_(parts[self.rank])
        work = self._start(
            dist.all_to_all_single, received, torch.cat(parts), sizes, list(map(len, parts))
        )
        return self._finish(
            [work], lambda: list(map(Bytes.read, incoming, received.split(sizes))), async_op
        )

    def send(self, nest: Nest, dst: int, *, async_op: bool = False) -> Any:
        """Pairs with a `recv` on rank `dst`. For a swap or a ring, start both with `async_op`."""
        layout = Bytes(nest)
        buffer = layout.write(nest, layout.allocate(self._channel.device))
        works = self._channel.transfer(dist.isend, buffer, self._other(dst))
        return self._finish(works, lambda: None, async_op)

    def recv(self, like: Nest, src: int, *, async_op: bool = False) -> Any:
        """Returns what rank `src` sends, which must have the shapes and dtypes of `like`."""
        layout = Bytes(like)
        buffer = layout.allocate(self._channel.device)
        works = self._channel.transfer(dist.irecv, buffer, self._other(src))
        return self._finish(works, lambda: layout.read(buffer), async_op)

    def barrier(self, *, async_op: bool = False) -> Any:
        """Returns once every rank has called it."""
        self._channel.check(lambda: "barrier()")
        token = torch.zeros(1, device=self._channel.device)

        def finish() -> None:
            token.item()  # On a GPU, only a read makes the host wait.

        return self._finish([self._start(dist.all_reduce, token)], finish, async_op)

    def subgroup(self, name: str) -> "Group":
        """The ranks that gave this `name`, in their order. Every rank of the world must call it."""
        if self.size != self._channel.meeting.size:
            raise ValueError("Only the world can be divided. Call subgroup on world().")
        names = tuple(gather_json(self, name))
        if names not in self._subgroups:
            self._subgroups[names] = Group(self._channel.split(ranks_by_name(names)))
        return self._subgroups[names]

    def _start(self, operation: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        return self._channel.start(operation, *arguments, async_op=True, **options)

    def _finish(self, works: list[Any], result: Callable[[], Any], async_op: bool) -> Any:
        handle = Handle(self._channel, works, result)
        return handle if async_op else handle.wait()

    def _gather_integers(self, integers: list[Any]) -> list[Any]:
        ours = torch.tensor(integers, dtype=torch.int64, device=self._channel.device)
        rows = ours.reshape(1, -1).repeat(self.size, 1)
        self._channel.gather_rows(rows).wait()
        return rows.view(self.size, *ours.shape).tolist()

    def _member(self, rank: int) -> int:
        if not 0 <= rank < self.size:
            raise ValueError(f"This group has ranks 0 to {self.size - 1}, not {rank}.")
        return rank

    def _other(self, rank: int) -> int:
        if self._member(rank) == self.rank:
            raise ValueError(f"Rank {rank} cannot send to itself.")
        return rank


def gather_json(group: Group, value: Any) -> list[Any]:
    """Every rank's `value`. As JSON, because loading a peer's pickle would run its code."""
    if group.size == 1:
        return [value]
    text = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
    return [json.loads(part.numpy().tobytes()) for part in group.all_gather(text)]


def ranks_by_name(names: Sequence[str]) -> list[list[int]]:
    return [[r for r, other in enumerate(names) if other == name] for name in dict.fromkeys(names)]


def _op(name: str) -> Any:
    if name not in _OPS:
        raise ValueError(f"op must be one of {', '.join(_OPS)}, not {name!r}.")
    return _OPS[name]


def _rows_of(nest: Nest, rank: int, size: int) -> Nest:
    def rows(leaf: torch.Tensor) -> torch.Tensor:
        share = share_of(len(leaf), rank, size)
        return leaf[share.start : share.stop]

    return optree.tree_map(rows, nest)
