"""The cores and the memory that this process may use, which in a container are not the host's."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def count_cores() -> int:
    limits = [*_limits("", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    quotas = (math.ceil(quota / period) for quota, period in limits)
    return min([len(os.sched_getaffinity(0)), *quotas])


def memory_bytes() -> int:
    limits = [*_limits("", "memory.max"), *_limits("memory", "memory.limit_in_bytes")]
    of_host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([of_host, *(limit for (limit,) in limits)])


def _limits(controller: str, *names: str) -> Iterator[list[int]]:
    """The numbers in these files, for our cgroup and each above it. Version 2 has no controller."""
    with contextlib.suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                for folder in (own, *own.parents):
                    yield from _numbers([CGROUPS / controller / folder / name for name in names])


def _numbers(files: list[Path]) -> Iterator[list[int]]:
    # No limit is written as "max" or -1.
    with contextlib.suppress(OSError, ValueError):
        numbers = [int(word) for file in files for word in file.read_text().split()]
        if numbers and min(numbers) > 0:
            yield numbers
