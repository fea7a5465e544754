"""Tells whether a process still lives, even if another has taken its id."""

import contextlib
import os
from pathlib import Path


def system() -> str:
    """Equal for processes that can see each other's ids: one user, boot and container."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot} {Path('/proc/self/ns/pid').readlink()} {os.getuid()}"


def start_of(pid: int) -> str | None:
    """When a live process started, which tells it from a later one with its id."""
    with contextlib.suppress(OSError):
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return None if state == "Z" else fields[18]
    return None
