import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from libtorchbeast import AsyncError, BatchingQueue, ClosedBatchingQueue, DynamicBatcher
from support.commands import wait_until

ONE = torch.ones(1, 1)


@pytest.fixture
def threads():
    with ThreadPoolExecutor(99) as pool:
        yield pool


def closed(queue):
    queue.close()
    assert queue.is_closed()
    return queue


@pytest.mark.parametrize("make", [BatchingQueue, DynamicBatcher])
@pytest.mark.parametrize(
    ("misuse", "kind", "words"),
    [
        (lambda make, put: make(minimum_batch_size=0), ValueError, "Min batch size must be >= 1"),
        (lambda make, put: make(1, 2, 1), ValueError, "Max batch size must be >= min batch size"),
        (lambda make, put: put(make(), [ONE, ONE[0]]), ValueError, "more than batch_dim == 1"),
        (lambda make, put: put(make(), [()]), ValueError, "Cannot enqueue empty vector of tensors"),
        (lambda make, put: put(make(), 1), TypeError, "tensors"),
        (lambda make, put: put(make(), [1]), RuntimeError, "tensors"),
        (
            lambda make, put: put(closed(make()), ONE),
            ClosedBatchingQueue,
            "Enqueue to closed queue",
        ),
        (lambda make, put: closed(make()).close(), RuntimeError, "Queue was closed already"),
        (lambda make, put: next(closed(make())), StopIteration, None),
    ],
)
def test_misuse(make, misuse, kind, words):
    with pytest.raises(kind, match=words):
        misuse(make, make.enqueue if make is BatchingQueue else make.compute)


def test_the_exceptions_are_plain():
    assert AsyncError.__bases__ == ClosedBatchingQueue.__bases__ == (Exception,)


def test_a_queue_joins_items_in_order_and_counts_items_not_rows():
    queue = BatchingQueue(batch_dim=0, minimum_batch_size=2, maximum_batch_size=2, timeout_ms=10)
    for values in ([1, 2], [3.5], [4]):
        queue.enqueue([{"x": torch.tensor(values)}])
    assert (queue.size(), iter(queue)) == (3, queue)
    assert [next(queue)[0]["x"].tolist() for _ in range(2)] == [[1, 2, 3.5], [4]]
    BatchingQueue(check_inputs=False).enqueue(torch.ones(1))


@pytest.mark.parametrize(
    ("other", "kind"), [((ONE,), ValueError), (torch.ones(2, 1), RuntimeError)]
)
def test_items_that_do_not_match_are_lost(other, kind):
    queue = BatchingQueue()
    queue.enqueue(ONE), queue.enqueue(other)
    with pytest.raises(kind):
        next(queue)
    assert queue.size() == 0


def test_a_full_queue_blocks_only_its_producer(threads):
    with pytest.raises(ValueError, match="Max queue size must be >= max batch size"):
        BatchingQueue(maximum_queue_size=1)
    queue = BatchingQueue(maximum_batch_size=1, maximum_queue_size=1)
    queue.enqueue(ONE)
    second = threads.submit(queue.enqueue, ONE)
    time.sleep(0.1)
    assert not second.done()
    next(queue), second.result(60)
    third = threads.submit(queue.enqueue, ONE)
    assert closed(queue).size() == 0
    assert isinstance(third.exception(60), ClosedBatchingQueue)


def test_a_timeout_waits_for_at_least_one_item(threads):
    queue = BatchingQueue(minimum_batch_size=5, timeout_ms=10)
    batch = threads.submit(next, queue)
    time.sleep(0.1)
    queue.enqueue(ONE)
    assert batch.result(60).shape == (1, 1)


def test_a_timeout_of_zero_takes_what_there_is_and_does_not_spin(threads):
    queue = BatchingQueue(minimum_batch_size=5, timeout_ms=0)
    with mock.patch.object(queue, "size", wraps=queue.size) as size:
        batch = threads.submit(next, queue)
        time.sleep(0.1)
        queue.enqueue(ONE)
        assert batch.result(60).shape == (1, 1)
    assert size.call_count < 20


def test_consumers_that_wait_get_what_came_just_before_a_close(threads):
    queue = BatchingQueue(batch_dim=0)
    taken = threads.submit(list, queue)
    wait_until(lambda: queue._num_waiting)
    queue.enqueue(ONE), queue.close()
    assert taken.result(60) == [ONE]


def test_many_producers_and_consumers_lose_nothing(threads):
    queue = BatchingQueue(batch_dim=0, maximum_batch_size=7, maximum_queue_size=50)
    taken = [
        threads.submit(lambda: [x for batch in queue for x in batch.tolist()]) for _ in range(40)
    ]
    list(
        threads.map(
            lambda n: [queue.enqueue(torch.tensor([100 * n + i])) for i in range(100)], range(16)
        )
    )
    wait_until(lambda: queue.size() == 0)
    queue.close()
    assert sorted(x for part in taken for x in part.result(60)) == list(range(1600))


def test_many_callers_each_get_their_own_slice(threads):
    batcher = DynamicBatcher(maximum_batch_size=5, timeout_ms=1)

    def answer():
        for batch in batcher:
            batch.set_outputs([{"twice": 2 * batch.get_inputs()[0]}])

    workers = [threads.submit(answer) for _ in range(8)]
    answers = list(threads.map(lambda n: batcher.compute([n * torch.ones(3, 1)]), range(800)))
    batcher.close()
    assert [answer[0]["twice"].tolist() for answer in answers] == [
        [[2 * n]] * 3 for n in range(800)
    ]
    assert [worker.result(60) for worker in workers] == [None] * 8


def test_a_short_batch_waits_for_the_timeout_and_outputs_are_checked(threads):
    batcher = DynamicBatcher(minimum_batch_size=5, timeout_ms=200)
    answer = threads.submit(batcher.compute, ONE)
    wait_until(batcher.size)
    start, batch = time.monotonic(), next(batcher)
    assert time.monotonic() - start >= 0.2
    with pytest.raises(ValueError, match="output shape must have at least"):
        batch.set_outputs(torch.ones(1))
    with pytest.raises(ValueError, match="same batch dimension as the input batch size"):
        batch.set_outputs(torch.ones(1, 2))
    batch.set_outputs(3 * ONE)
    assert answer.result(60) == 3
    with pytest.raises(RuntimeError, match="set_outputs called twice"):
        batch.set_outputs(ONE)


def test_a_caller_hears_of_a_dropped_batch_a_close_and_a_timeout(threads, monkeypatch):
    batcher = DynamicBatcher()
    dropped = threads.submit(batcher.compute, ONE)
    next(batcher)
    assert isinstance(dropped.exception(60), AsyncError)
    waiting = threads.submit(batcher.compute, ONE)
    wait_until(batcher.size)
    batcher.close()
    with pytest.raises(ClosedBatchingQueue, match="Batching queue closed during compute"):
        waiting.result(60)
    monkeypatch.setattr("torchbeast.compat.queues.COMPUTE_SECONDS", 0.01)
    with pytest.raises(TimeoutError, match="Compute timeout reached"):
        DynamicBatcher().compute(ONE)


def test_nothing_keeps_a_tensor_that_has_passed_through(threads):
    queue, batcher, tensor = BatchingQueue(), DynamicBatcher(), torch.ones(1, 1)
    alive = weakref.ref(tensor)
    gc.disable()
    try:
        queue.enqueue(tensor), next(queue), queue.enqueue(tensor), queue.close()
        answered = threads.submit(lambda: next(batcher).set_outputs(ONE))
        batcher.compute(tensor), answered.result(60)
        del tensor
        assert alive() is None
    finally:
        gc.enable()
