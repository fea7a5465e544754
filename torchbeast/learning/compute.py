"""How a run computes: threads, seeds, the allocator, waits for a GPU, and where its time goes."""

import contextlib
import ctypes
import os
import platform
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.autograd import profiler

# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 2**30
_NO_SPAN = contextlib.nullcontext()

# A whole run's trace would not fit in memory.
_TRACED_ROLLOUTS = 50


def weights_of(modules: list[torch.nn.Module]) -> list[torch.Tensor]:
    """Their own parameters and buffers, far faster than a walk from their root finds them."""
    tables = (table for module in modules for table in (module._parameters, module._buffers))
    return [tensor for table in tables for tensor in table.values() if tensor is not None]


@contextlib.contextmanager
def threads(count: int) -> Iterator[None]:
    earlier = torch.get_num_threads()
    torch.set_num_threads(max(1, count))
    try:
        yield
    finally:
        torch.set_num_threads(earlier)


@contextlib.contextmanager
def deterministic_kernels() -> Iterator[None]:
    """On a GPU, where the fastest kernels sum in any order."""
    if not torch.cuda.is_available() or torch.are_deterministic_algorithms_enabled():
        yield
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def seed(run_seed: int | None, resumes: int, rank: int | None = None) -> None:
    """A resumed run must not draw the random numbers of its first start again."""
    # The key of an env has two parts, so neither of these can equal one.
    key = (resumes,) if rank is None else (resumes, rank, 0)
    sequence = np.random.SeedSequence(run_seed, spawn_key=key)
    torch.manual_seed(int(sequence.generate_state(1)[0]))


def forked_rng(device: torch.device, is_on: bool = True) -> contextlib.AbstractContextManager[None]:
    """After it, the generators of the CPU and of `device` are as they were before."""
    return torch.random.fork_rng([device] * (device.type == "cuda"), is_on)


def keep_freed_memory() -> None:
    """Stops glibc from unmapping each update's tensors, only to fault them in again for the next.

    Those faults can take a third of a CPU learner's time. glibc offers no way to undo this.
    """
    if platform.libc_ver()[0] == "glibc":
        for threshold in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(threshold, _KEPT_BYTES)


class Times(NamedTuple):
    """Seconds. The last two overlap."""

    wall: float
    learning: float  # All but the learner's waits for acting.
    inference: float


def span(name: str) -> contextlib.AbstractContextManager[Any]:
    """Names a block in a profiler's trace, and costs nothing while there is none."""
    return profiler.record_function(name) if profiler._is_profiler_enabled else _NO_SPAN


def sleep_until_done(device: torch.device) -> None:
    """For the work of the current stream. A plain read would spin, on a core that envs need."""
    event = torch.cuda.Event(blocking=True)
    event.record(torch.cuda.current_stream(device))
    event.synchronize()


class Trace:
    """--write_profiler_trace: torch's profile of a run's first rollouts."""

    def __init__(self, suffix: str, say: Callable[[str], None]) -> None:
        self._name = time.strftime(f"chrome-%Y%m%d-%H%M%S{suffix}.trace.gz")
        self._say, self._rollouts = say, 0
        # Acting has a thread of its own.
        every_thread = profiler._ExperimentalConfig(profile_all_threads=True)  # type: ignore[attr-defined]
        self._profile: Any = torch.profiler.profile(experimental_config=every_thread)
        self._profile.start()

    def note_rollout(self) -> None:
        self._rollouts += 1
        if self._rollouts > _TRACED_ROLLOUTS:
            self.close()

    def close(self) -> None:
        if profile := self._profile:
            self._profile = None
            profile.stop()
            profile.export_chrome_trace(self._name)
            self._say(f"Wrote {self._name}, which ui.perfetto.dev opens.")
