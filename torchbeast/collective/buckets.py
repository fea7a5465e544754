"""Sums tensors over the ranks in flat buckets, with some exact integers riding along."""

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from torchbeast.collective.channel import Channel

# An integer travels as its eight bytes, each a float32: their sums are exact up to 65,793 ranks.
_BYTE_WEIGHTS = 256 ** np.arange(8, dtype=np.int64)


class Buckets:
    """One buffer with a place for each of `like`, cut into buckets wherever the bound falls.

    Write `views` in order, telling `send_first` how far you have come if you wish; then `finish`.
    """

    def __init__(
        self,
        channel: Channel,
        like: Sequence[Tensor],
        num_integers: int,
        bucket_bytes: int,
        in_bfloat16: bool,
        name: str = "an update",
    ) -> None:
        """The check of collectives compares the ranks' `name`."""
        self._channel, self._name = channel, name
        self._ends = list(itertools.accumulate((tensor.numel() for tensor in like), initial=0))
        size, tail_size = self._ends[-1], num_integers * len(_BYTE_WEIGHTS)
        device = like[0].device if like else channel.device
        exact = functools.reduce(torch.promote_types, (t.dtype for t in like), torch.float32)
        if in_bfloat16:
            buffer = torch.zeros(size, dtype=torch.bfloat16, device=device)
            self._tail = torch.zeros(tail_size, device=device)
        else:
            buffer = torch.zeros(size + tail_size, dtype=exact, device=device)
            self._tail = buffer[size:]
        self._bucket_size = max(1, bucket_bytes // buffer.element_size())
        self._buckets = [*buffer.split(self._bucket_size), *[self._tail] * in_bfloat16]
        self._works: list[object] = []
        # With each tensor's own strides, which a fused optimiser expects of its gradient.
        self.views = [
            buffer.as_strided(tensor.shape, torch.empty_like(tensor, device="meta").stride(), start)
            for tensor, start in zip(like, self._ends, strict=False)
        ]
        self.can_send_early = size > self._bucket_size

    def send_first(self, count: int) -> None:
        """Starts the buckets that lie within the first `count` views."""
        self._send(self._ends[count] // self._bucket_size)

    def finish(self, integers: Sequence[int]) -> list[int]:
        """Leaves the sums in `views`, and returns those of `integers`."""
        self._tail.copy_(torch.from_numpy(np.array(integers, "<i8").view(np.uint8)))
        self._send(len(self._buckets))
        works, self._works = self._works, []
        self._channel.wait(works)
        sums = self._tail.cpu().numpy().real.astype(np.int64)
        return (sums.reshape(-1, len(_BYTE_WEIGHTS)) @ _BYTE_WEIGHTS).tolist()

    def _send(self, num_buckets: int) -> None:
        for index in range(len(self._works), num_buckets):
            self._channel.check(functools.partial(self._describe, index))
            work = self._channel.start(dist.all_reduce, self._buckets[index], async_op=True)
            self._works.append(work)

    def _describe(self, index: int) -> str:
        return f"{self._name}'s sync (bucket {index}, of {len(self._buckets[index])} values)"


# Takes `like` and `num_integers`.
MakeBuckets = Callable[[Sequence[Tensor], int], Buckets]
