"""The process-wide settings of a run: device, threads, seed and allocator."""

import contextlib
import ctypes
import platform
from collections.abc import Iterator

import numpy as np
import torch

from torchbeast.config import Config

# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 2**30


def choose_device(config: Config) -> torch.device:
    if config.disable_cuda or not torch.cuda.is_available():
        return torch.device("cpu")
    # With its index, because the acting thread does not inherit the current device.
    return torch.device("cuda", torch.cuda.current_device())


@contextlib.contextmanager
def threads(count: int) -> Iterator[None]:
    earlier = torch.get_num_threads()
    torch.set_num_threads(max(1, count))
    try:
        yield
    finally:
        torch.set_num_threads(earlier)


def seed(run_seed: int | None, resumes: int) -> None:
    """A resumed run must not draw the random numbers of its first start again."""
    sequence = np.random.SeedSequence(run_seed, spawn_key=(resumes,))
    torch.manual_seed(int(sequence.generate_state(1)[0]))


def keep_freed_memory() -> None:
    """Stops glibc from unmapping each update's tensors, only to fault them in again for the next.

    Those faults can take a third of a CPU learner's time. glibc offers no way to undo this.
    """
    if platform.libc_ver()[0] == "glibc":
        for threshold in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(threshold, _KEPT_BYTES)
