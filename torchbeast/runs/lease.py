"""Keeps a second run out of a directory, with no file locks: network file systems lack them,
confine them to one host, or keep those of a host that died."""

import contextlib
import json
import os
import secrets
import socket
import sys
import threading
import time
from pathlib import Path

from torchbeast.errors import UsageError
from torchbeast.processes import start_of, system

NAME = ".lock"
RENEW_SECONDS = 1.0
# How long a lease from another host may stand unchanged. No two clocks are compared.
STALE_SECONDS = 30.0
# The same, when all the hosts that a job still has are starting again.
LOST_SECONDS = 4.0
_POLL_SECONDS = 0.2
_READ_TRIES = 3


class Lease:
    """Held from construction until `release`. A thread renews it."""

    def __init__(self, folder: Path, has_lost_holder: bool = False) -> None:
        self._path = folder / NAME
        self._stale_seconds = LOST_SECONDS if has_lost_holder else STALE_SECONDS
        self.was_abandoned = False  # By a holder that died.
        holder = {"host": socket.gethostname(), "pid": os.getpid(), "system": system()}
        holder |= {"started": start_of(os.getpid()), "token": secrets.token_hex(8)}
        self._claim = json.dumps(holder).encode() + b"\n"
        self._descriptor = self._acquire()
        self._checked_at = -RENEW_SECONDS
        self._is_released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="torchbeast lease", daemon=True)
        self._renewer.start()

    def check(self) -> None:
        """Call it before a write. A run that was suspended may have lost its lease meanwhile."""
        if time.monotonic() - self._checked_at >= RENEW_SECONDS:
            try:
                is_lost = not self._is_ours()
            except OSError:  # A file system's trouble is no sign of another run.
                is_lost = False
            if is_lost:
                raise UsageError(
                    f"Another run has taken over {self._path.parent}, or its {NAME} was removed. "
                    "This one stops without saving."
                )
            self._checked_at = time.monotonic()

    def release(self) -> None:
        self._is_released.set()
        self._renewer.join(STALE_SECONDS)
        # NFS keeps a file that is removed while open, under another name.
        with contextlib.suppress(OSError):
            os.close(self._descriptor)
        # A lease that stays behind lapses.
        with contextlib.suppress(OSError):
            if self._is_ours():
                self._path.unlink()

    def _is_ours(self) -> bool:
        return (self._read() or b"").startswith(self._claim)

    def _read(self, tries: int = _READ_TRIES) -> bytes | None:
        # Opening makes NFS ask the server, where a stat would be answered from its cache.
        try:
            return self._path.read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:  # Such as ESTALE, when another host has just replaced the file.
            if tries == 1:
                raise OSError(error.errno, error.strerror, str(self._path)) from None
        time.sleep(_POLL_SECONDS)
        return self._read(tries - 1)

    def _acquire(self) -> int:
        while True:
            try:
                descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
            except FileExistsError:
                self._wait_out_holder()
                continue
            try:
                os.write(descriptor, self._claim)
                os.fsync(descriptor)
            except OSError as error:
                os.close(descriptor)
                self._path.unlink()
                raise OSError(error.errno, error.strerror, str(self._path)) from None
            return descriptor

    def _wait_out_holder(self) -> None:
        """Removes the lease of a run that is gone, and refuses if the run is not."""
        if (found := self._read()) is None:
            return
        holder = {}
        with contextlib.suppress(ValueError):
            holder = json.loads(found.partition(b"\n")[0])
        if holder.get("system") == system():
            is_alive = start_of(holder["pid"]) == holder["started"]
        else:
            seconds = self._stale_seconds
            print(f"Waiting up to {seconds:g} s for {self._path} to lapse.", file=sys.stderr)
            deadline = time.monotonic() + seconds
            while (now := self._read()) == found and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
            is_alive = now not in (found, None)
        if is_alive:
            where = f" (process {holder['pid']} on {holder['host']})" if holder else ""
            raise UsageError(
                f"Another run{where} is writing to {self._path.parent}. "
                "Stop it, or choose another --xpid."
            )
        if self._read() == found:
            self.was_abandoned = True
            self._path.unlink(missing_ok=True)

    def _renew(self) -> None:
        while not self._is_released.wait(RENEW_SECONDS):
            with contextlib.suppress(OSError):
                os.pwrite(self._descriptor, secrets.token_hex(8).encode(), len(self._claim))
                os.fsync(self._descriptor)
