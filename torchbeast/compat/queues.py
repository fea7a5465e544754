"""The 2019 BatchingQueue and DynamicBatcher.

The pool's own queue holds rows of one fixed layout, and these take any nest of tensors.
"""

import collections
import concurrent.futures
import operator
import threading
from collections.abc import Sequence
from typing import Any, Generic, Self, TypeVar

import torch

from torchbeast.compat import nest

COMPUTE_SECONDS = 600.0

Item = TypeVar("Item")


class _Queue(Generic[Item]):
    """`close` wakes every wait."""

    def __init__(
        self, batch_dim: int, minimum: int, maximum: int, timeout_ms: int | None, limit: int | None
    ) -> None:
        if minimum < 1:
            raise ValueError("Min batch size must be >= 1")
        if maximum < minimum:
            raise ValueError("Max batch size must be >= min batch size")
        if limit is not None and limit < maximum:
            raise ValueError("Max queue size must be >= max batch size")
        self._batch_dim, self._minimum, self._maximum = batch_dim, minimum, maximum
        self._timeout = None if timeout_ms is None else timeout_ms / 1000
        if timeout_ms is not None and timeout_ms <= 0:
            # The same batches, without spinning while there is no item.
            self._minimum, self._timeout = 1, None
        self._limit = limit
        lock = threading.RLock()  # Guards all that follows.
        self._has_items, self._has_room = threading.Condition(lock), threading.Condition(lock)
        self._items: collections.deque[Item] = collections.deque()
        self._last_batches: list[list[Item]] = []
        self._num_waiting = 0
        self._is_closed = False

    def size(self) -> int:
        return len(self._items)

    def is_closed(self) -> bool:
        return self._is_closed

    def close(self) -> None:
        with self._has_items:
            if self._is_closed:
                raise RuntimeError("Queue was closed already")
            self._is_closed = True
            # A consumer that has been woken, and only waits for the GIL, still gets its batch.
            while len(self._last_batches) < self._num_waiting and self.size() >= self._minimum:
                self._last_batches.append(self._pop_batch())
            self._discard(list(self._items))
            self._items.clear()
            self._has_items.notify_all()
            self._has_room.notify_all()

    def __iter__(self) -> Self:
        return self

    def _discard(self, items: Sequence[Item]) -> None:
        pass

    def _put(self, item: Item) -> None:
        with self._has_room:
            while not self._is_closed and self._limit is not None and self.size() >= self._limit:
                self._has_room.wait()
            if self._is_closed:
                raise ClosedBatchingQueue("Enqueue to closed queue")
            self._items.append(item)
            if self.size() >= self._minimum:
                self._has_items.notify()

    def _take(self) -> list[Item]:
        with self._has_items:
            if self._is_closed:
                raise StopIteration
            self._num_waiting += 1
            try:
                while (
                    not self._has_items.wait_for(self._is_ready, self._timeout) and not self._items
                ):
                    pass
            finally:
                self._num_waiting -= 1
            if not self._is_closed:
                self._has_room.notify_all()
                return self._pop_batch()
            if self._last_batches:
                return self._last_batches.pop(0)
            raise StopIteration

    def _is_ready(self) -> bool:
        return self._is_closed or self.size() >= self._minimum

    def _pop_batch(self) -> list[Item]:
        return [self._items.popleft() for _ in range(min(self.size(), self._maximum))]

    def _checked(self, tensors: Any, checks_ranks: bool) -> Any:
        tensors = _as_tensors(tensors)
        if checks_ranks:
            if not (leaves := nest.flatten(tensors)):
                raise ValueError("Cannot enqueue empty vector of tensors")
            if (rank := min(leaf.dim() for leaf in leaves)) <= self._batch_dim:
                raise ValueError(
                    f"Enqueued tensors must have more than batch_dim == {self._batch_dim} "
                    f"dimensions, but got {rank}"
                )
        return tensors

    def _concatenate(self, nests: Sequence[Any]) -> Any:
        return nest.map_many(lambda leaves: torch.cat(leaves, self._batch_dim), *nests)


class BatchingQueue(_Queue[Any]):
    def __init__(
        self,
        batch_dim: int = 1,
        minimum_batch_size: int = 1,
        maximum_batch_size: int = 1024,
        timeout_ms: int | None = None,
        check_inputs: bool = True,
        maximum_queue_size: int | None = None,
    ) -> None:
        sizes = minimum_batch_size, maximum_batch_size
        super().__init__(batch_dim, *sizes, timeout_ms, maximum_queue_size)
        self._check_inputs = check_inputs

    def enqueue(self, tensors: Any) -> None:
        self._put(self._checked(tensors, self._check_inputs))

    def __next__(self) -> Any:
        return self._concatenate(self._take())


_Call = tuple[Any, "concurrent.futures.Future[Any]"]


class DynamicBatcher(_Queue[_Call]):
    """Each caller waits for its answer, so their number bounds it."""

    def __init__(
        self,
        batch_dim: int = 1,
        minimum_batch_size: int = 1,
        maximum_batch_size: int = 1024,
        timeout_ms: int | None = 100,
        check_outputs: bool = True,
    ) -> None:
        super().__init__(batch_dim, minimum_batch_size, maximum_batch_size, timeout_ms, None)
        self._check_outputs = check_outputs

    def compute(self, tensors: Any) -> Any:
        answer: concurrent.futures.Future[Any] = concurrent.futures.Future()
        self._put((self._checked(tensors, checks_ranks=True), answer))
        try:
            found = answer.result(COMPUTE_SECONDS)
        except TimeoutError:
            raise TimeoutError("Compute timeout reached.") from None
        if found is not None:
            return found
        if self.is_closed():
            raise ClosedBatchingQueue("Batching queue closed during compute")
        raise AsyncError("Broken promise: the batch was dropped before set_outputs")

    def __next__(self) -> "Batch":
        calls = self._take()
        try:
            inputs = self._concatenate([tensors for tensors, _ in calls])
        except BaseException:
            self._discard(calls)
            raise
        return Batch(inputs, [answer for _, answer in calls], self._batch_dim, self._check_outputs)

    def _discard(self, items: Sequence[_Call]) -> None:
        for _, answer in items:
            answer.set_result(None)


class Batch:
    def __init__(
        self, inputs: Any, answers: list["concurrent.futures.Future[Any]"], dim: int, checks: bool
    ) -> None:
        self._inputs, self._answers, self._dim, self._checks = inputs, answers, dim, checks

    def get_inputs(self) -> Any:
        return self._inputs

    def set_outputs(self, outputs: Any) -> None:
        if not self._answers:
            raise RuntimeError("set_outputs called twice")
        outputs, dim = _as_tensors(outputs), self._dim
        for leaf in nest.flatten(outputs) if self._checks else ():
            if leaf.dim() <= dim:
                raise ValueError(
                    f"With batch dimension {dim}, output shape must have at least {dim + 1} "
                    f"dimensions, but got {list(leaf.shape)}"
                )
            if leaf.shape[dim] != len(self._answers):
                raise ValueError(
                    "Output shape must have the same batch dimension as the input batch size. "
                    f"Expected: {len(self._answers)}. Observed: {leaf.shape[dim]}"
                )
        cuts = [(*[slice(None)] * dim, slice(at, at + 1)) for at in range(len(self._answers))]
        parts = [nest.map(operator.itemgetter(cut), outputs) for cut in cuts]
        answers, self._answers = self._answers, []
        for answer, part in zip(answers, parts, strict=True):
            answer.set_result(part)

    def __del__(self) -> None:
        for answer in self._answers:
            answer.set_result(None)


def _as_tensors(tensors: Any) -> Any:
    """The same leaves in plain tuples and dicts."""
    is_nested = isinstance(tensors, tuple | list | dict)

    def check(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            kind = RuntimeError if is_nested else TypeError
            raise kind(f"Expected a nest of tensors, but one leaf is a {type(leaf).__name__}.")
        return leaf

    return nest.map(check, tensors)


class ClosedBatchingQueue(Exception):
    pass


class AsyncError(Exception):
    pass
