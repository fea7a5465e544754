"""A backend on the CPU that blocks and fails as NCCL's documents say. gloo carries its data.

- An operation whose peer has gone never raises. It blocks until the group is aborted, and then
  returns as if it had succeeded, with rubbish in its buffers.
- A timeout only shows in `get_error`. Unless TORCH_NCCL_ASYNC_ERROR_HANDLING is 0, it ends the
  process.
- Operations run one after the other, so a send and a receive that cross must start as a batch.
- `shutdown` waits for the other ranks.
"""

import concurrent.futures
import contextlib
import os
import queue
import threading
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ErrorType

NAME = "like_nccl"


class Work(dist.Work):
    def __init__(self, group, outputs):
        super().__init__()
        self.group, self.outputs, self.future = group, outputs, concurrent.futures.Future()

    def wait(self, timeout=None):
        group, waited = self.group, 0
        while not concurrent.futures.wait([self.future], 0.01).done:
            if group.is_aborted.is_set():
                for tensor in self.outputs:
                    tensor.fill_(77)
                break
            if (waited := waited + 0.01) > group.seconds:
                if os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") != "0":
                    os.abort()
                group.error = ErrorType.TIMEOUT
        return True


class LikeNccl(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.seconds, self.error = timeout.total_seconds(), ErrorType.SUCCESS
        self.is_aborted = threading.Event()
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timedelta(hours=1))
        self._stream, self._batch = queue.SimpleQueue(), None
        threading.Thread(target=self._run, daemon=True).start()

    def getBackendName(self):
        return NAME

    def get_error(self):
        return self.error

    def abort(self):
        self.is_aborted.set()
        with contextlib.suppress(RuntimeError):  # So that no thread stays in gloo.
            self._gloo.recv_anysource([torch.zeros(1)], 99).wait(timedelta(milliseconds=1))

    def shutdown(self):
        self.allreduce([torch.zeros(1)], dist.AllreduceOptions()).wait()

    def allreduce(self, tensors, options):
        return self._enqueue(tensors, lambda: [self._gloo.allreduce(tensors, options)])

    def broadcast(self, tensors, options):
        return self._enqueue(tensors, lambda: [self._gloo.broadcast(tensors, options)])

    def allgather(self, outputs, tensors, options):
        return self._enqueue(outputs[0], lambda: [self._gloo.allgather(outputs, tensors)])

    def send(self, tensors, peer, tag):
        return self._transfer([], lambda: self._gloo.send(tensors, peer, tag))

    def recv(self, tensors, peer, tag):
        return self._transfer(tensors, lambda: self._gloo.recv(tensors, peer, tag))

    def start_batch(self, transfers):
        self._batch = starts = []
        for it in transfers:
            (self.send if it.op is dist.isend else self.recv)([it.tensor], it.group_peer, it.tag)
        self._batch = None
        return [self._enqueue([], lambda: [start() for start in starts])]

    def _transfer(self, outputs, start):
        if self._batch is not None:
            return self._batch.append(start)
        return self._enqueue(outputs, lambda: [start()])

    def _enqueue(self, outputs, start):
        self._stream.put((work := Work(self, outputs), start))
        return work

    def _run(self):
        with contextlib.suppress(RuntimeError):
            while True:
                work, start = self._stream.get()
                for part in start():
                    part.wait()
                work.future.set_result(None)


def register():
    dist.Backend.register_backend(NAME, LikeNccl, devices=["cpu"])
    # torch batches only for backends in C++.
    dist.batch_isend_irecv = lambda transfers: transfers[0].group.start_batch(transfers)
