"""Acts on a batch with one CUDA graph, which holds the copies to the GPU and back too."""

import bisect
from collections.abc import Callable

import torch

from torchbeast.learning.cuda import captured, on_stream

# A GPU takes no longer for this many than for one.
_SMALLEST_BATCH = 16
# torch.compile settles at the second call.
_EAGER_CALLS = 2


class GraphedBatches:
    """Stands in for `act`, which answers the first so many rows of fixed, pinned buffers.

    A batch is padded to the next size that has a graph, so every row must hold a valid step.
    """

    def __init__(
        self, act: Callable[[int], None], capacity: int, stream: torch.cuda.Stream
    ) -> None:
        powers = (_SMALLEST_BATCH << shift for shift in range(capacity.bit_length()))
        self._sizes = [*(size for size in powers if size < capacity), capacity]
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        # No result outlives its replay, so the smaller graphs reuse the memory of the largest.
        pool = torch.cuda.graph_pool_handle()
        for size in reversed(self._sizes):
            with on_stream(stream):
                for _ in range(_EAGER_CALLS):
                    act(size)
            with captured("act", stream, pool) as self._graphs[size]:
                act(size)

    def __call__(self, count: int) -> None:
        self._graphs[self._sizes[bisect.bisect_left(self._sizes, count)]].replay()
