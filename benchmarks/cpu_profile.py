"""Where the cores' time goes in a run of ours."""

import time
from typing import NamedTuple

import psutil

from torchbeast.settings.sizes import count_cores


class CpuSeconds(NamedTuple):
    """The parts add up to the time of all cores."""

    learning: float  # The thread that calls `update`.
    acting: float  # The learner's other threads: inference, the pool, gRPC and torch's helpers.
    envs: float  # The servers.
    idle: float


def read_clocks() -> CpuSeconds:
    """Call it on the learner's thread. Only differences mean anything."""
    thread, process = time.thread_time(), time.process_time()
    servers = sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))
    idle = count_cores() * time.monotonic() - process - servers
    return CpuSeconds(thread, process - thread, servers, idle)


def shares_since(start: CpuSeconds) -> list[float]:
    spent = [now - then for now, then in zip(read_clocks(), start, strict=True)]
    return [seconds / sum(spent) for seconds in spent]
