"""Starts and stops a server's process, and what that process needs to know of its parent."""

import asyncio
import contextlib
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from typing import Any

from torchbeast.errors import EnvError, UsageError
from torchbeast.files import create_memory_file
from torchbeast.signals import STOP_SIGNALS, WARNING_SIGNALS

# How long a process waits with no env finishing its close.
CLOSE_SECONDS = 20.0
# How long a stopping child may be silent. It has its own deadline, which comes first.
_SILENCE_SECONDS = CLOSE_SECONDS + 5
_MAX_REPORT_BYTES = 2**16


class ChildProcess:
    """Runs `python -m module`, which makes a `Parent`, until `close` or this process's death."""

    def __init__(self, module: str, orders: Any) -> None:
        self.control, theirs = socket_pair(keeps_messages_apart=True)
        self.control.setblocking(False)
        with contextlib.ExitStack() as undo:
            undo.enter_context(theirs)
            file = undo.enter_context(os.fdopen(create_memory_file("orders"), "wb"))
            pickle.dump((os.getpid(), sys.path, theirs.fileno(), orders), file)
            file.seek(0)
            # The child inherits the mask, so these wait until it has its handlers.
            earlier = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS + WARNING_SIGNALS)
            undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, earlier)
            self._process = subprocess.Popen(
                # -P: a folder named torchbeast in the current one must not hide the package.
                [sys.executable, "-P", "-m", module, str(file.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[file.fileno(), theirs.fileno()],
                # Workers already fill the cores, and pools of BLAS threads would fight for them.
                # A set of strings must have one order in all, or no run could be repeated.
                env={"OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0", **os.environ},
                # Ctrl-C must reach only the parent, which saves and then stops its servers.
                start_new_session=True,
            )
        self.pid = self._process.pid

    async def wait_until_ready(self) -> dict[str, Any]:
        """Returns what it passed to `Parent.report`. Raises if it dies first."""
        data = await asyncio.get_running_loop().sock_recv(self.control, _MAX_REPORT_BYTES)
        if not data:
            raise EnvError("it exited as it started; its output is above")
        if error := (report := json.loads(data)).get("error"):
            raise UsageError(error)
        return report

    @property
    def exit_status(self) -> int | None:
        try:
            return exit_status_of(self.pid)
        except ChildProcessError:  # This process ignores SIGCHLD.
            return 0

    async def wait_for_exit(self, interval: float = 0.5) -> str:
        """Returns how it ended."""
        while (status := self.exit_status) is None:
            await asyncio.sleep(interval)
        return describe_exit(status)

    async def close(self, patience: float | None = None) -> None:
        """Waits while the child closes its envs, or for `patience`. Then kills all that is left."""
        try:
            self.control.shutdown(socket.SHUT_WR)
            deadline = time.monotonic() + (patience or _SILENCE_SECONDS)
            while self.exit_status is None and time.monotonic() < deadline:
                await asyncio.sleep(0.01)
                with contextlib.suppress(OSError):
                    if self.control.recv(_MAX_REPORT_BYTES) and patience is None:
                        deadline = time.monotonic() + _SILENCE_SECONDS
        finally:
            kill_process_group(self.pid)
            # A process that waits on a dead disk outlasts even that.
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(CLOSE_SECONDS)
            self.control.close()


class Parent:
    """The child's side. The parent shuts `control` down to ask for a stop."""

    def __init__(self) -> None:
        with os.fdopen(int(sys.argv.pop()), "rb") as file:
            self._pid, sys.path[:], control, self.orders = pickle.load(file)
        self.control = socket.socket(fileno=control)
        self.control.set_inheritable(False)

    @property
    def is_alive(self) -> bool:
        """A fork of a dead parent may hold `control` open."""
        return os.getppid() == self._pid

    def report(self, **fields: str) -> None:
        """First that it is ready, or its `error`. Later, that it is still closing envs."""
        with contextlib.suppress(OSError):
            self.control.send(json.dumps(fields).encode(), socket.MSG_DONTWAIT)


def socket_pair(keeps_messages_apart: bool) -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair(
        type=socket.SOCK_SEQPACKET if keeps_messages_apart else socket.SOCK_STREAM
    )
    # Whatever a user's `socket.setdefaulttimeout` says.
    for each in pair:
        each.setblocking(True)
    return pair


def exit_status_of(pid: int) -> int | None:
    """As `Popen.poll`, but it reaps nothing: so the child's process group stays its own."""
    end = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    return end and (end.si_status if end.si_code == os.CLD_EXITED else -end.si_status)


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"it exited with status {status}"
    return f"it was killed by signal {-status} ({signal.strsignal(-status)})"


def kill_process_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)
