"""Torch's process-wide settings for a run: device, threads and seed."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch

from torchbeast.config import Config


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
