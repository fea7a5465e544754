"""Starts and stops a server process, from an event loop. child_server.py is the child's side."""

import asyncio
import contextlib
import json
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cloudpickle

from torchbeast.envs import child_server
from torchbeast.envs.closing import CLOSE_SECONDS
from torchbeast.envs.factory import EnvFactory
from torchbeast.envs.memory_files import create_memory_file
from torchbeast.errors import EnvError, UsageError
from torchbeast.stopping import STOP_SIGNALS, WARNING_SIGNALS

_MAX_SOCKET_PATH_BYTES = 107
# How long a stopping child may be silent. It has its own deadline, which comes first.
_SILENCE_SECONDS = CLOSE_SECONDS + 5


def pickle_factory(factory: EnvFactory) -> bytes:
    try:
        return cloudpickle.dumps(factory.for_other_process())
    except (TypeError, pickle.PicklingError) as error:
        raise UsageError(
            f"The env {factory.name} cannot be sent to a server process ({error}). "
            "Create that object inside the factory, or set num_servers=0."
        ) from None


class ServerProcess:
    """A child that serves until `close`, or until this process dies."""

    def __init__(
        self, service: child_server.Service, address: str | None = None, num_slots: int = 0
    ) -> None:
        """With no `address`, it listens on a socket that only this user can reach."""
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:

            def socket_pair() -> tuple[socket.socket, int]:
                our_end, their_end = socket.socketpair()
                return ours.enter_context(our_end), theirs.enter_context(their_end).fileno()

            path = None if address else _private_socket_path(ours)
            self.address = address or f"unix:{path}"
            # Each slot is a memory file and our end of a wake-up socket. Memory files have no
            # name to leave behind, and do not count against a small /dev/shm.
            self.slots: list[tuple[int, socket.socket]] = []
            their_slots = []
            for _ in range(num_slots):
                ours.callback(os.close, memory := create_memory_file("torchbeast"))
                our_end, their_end = socket_pair()
                self.slots.append((memory, our_end))
                their_slots.append((memory, their_end))
            self._control, control = socket_pair()
            self._control.setblocking(False)
            folder = path and path.parent
            self._process = _spawn(
                child_server.Orders(
                    os.getpid(), sys.path, service, self.address, folder, their_slots, control
                )
            )
            self.pid = self._process.pid
            self._resources = ours.pop_all()

    async def wait_until_listening(self) -> None:
        """Returns once it does, with `address` up to date. Raises if it dies first."""
        line = b""
        while not line.endswith(b"\n"):
            if not (more := await asyncio.get_running_loop().sock_recv(self._control, 1)):
                raise EnvError("it exited as it started; its output is above")
            line += more
        if error := (report := json.loads(line)).get("error"):
            raise UsageError(error)
        self.address = report["address"]

    @property
    def exit_status(self) -> int | None:
        """As `Popen.poll`, but it reaps nothing: so the child's process group stays its own."""
        try:
            end = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:  # This process ignores SIGCHLD.
            return 0
        return end and (end.si_status if end.si_code == os.CLD_EXITED else -end.si_status)

    async def wait_for_exit(self, interval: float = 0.5) -> str:
        """Returns how it ended."""
        while (status := self.exit_status) is None:
            await asyncio.sleep(interval)
        if status >= 0:
            return f"it exited with status {status}"
        return f"it was killed by signal {-status} ({signal.strsignal(-status)})"

    async def close(self, patience: float | None = None) -> None:
        """Waits while the child closes its envs, or for `patience`. Then kills all that is left."""
        try:
            self._control.shutdown(socket.SHUT_WR)
            deadline = time.monotonic() + (patience or _SILENCE_SECONDS)
            while self.exit_status is None and time.monotonic() < deadline:
                await asyncio.sleep(0.01)
                with contextlib.suppress(OSError):
                    if self._control.recv(4096) and patience is None:
                        deadline = time.monotonic() + _SILENCE_SECONDS
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            # A process that waits on a dead disk outlasts even that.
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(CLOSE_SECONDS)
            self._resources.close()


def _private_socket_path(cleanup: contextlib.ExitStack) -> Path:
    folder = tempfile.mkdtemp(prefix="torchbeast-")
    cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
    path = Path(folder, "env")
    if len(bytes(path)) > _MAX_SOCKET_PATH_BYTES:
        raise UsageError(f"{path} is too long for a socket. Set TMPDIR to a shorter folder.")
    return path


def _spawn(orders: child_server.Orders) -> subprocess.Popen[bytes]:
    with contextlib.ExitStack() as undo:
        file = undo.enter_context(os.fdopen(create_memory_file("orders"), "wb"))
        pickle.dump(orders, file)
        file.seek(0)
        # The child inherits the mask, so these wait until it has its handlers.
        held = STOP_SIGNALS + WARNING_SIGNALS
        earlier = signal.pthread_sigmask(signal.SIG_BLOCK, held)
        undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, earlier)
        # -P: a folder named torchbeast in the current one must not hide the installed package.
        command = [sys.executable, "-P", "-m", "torchbeast.polybeast_env"]
        return subprocess.Popen(
            [*command, child_server.FROM_PARENT, str(file.fileno())],
            stdin=subprocess.DEVNULL,
            pass_fds=[file.fileno(), orders.control, *(fd for slot in orders.slots for fd in slot)],
            # Servers already fill the cores; a pool of BLAS threads in each would fight for them.
            env={"OMP_NUM_THREADS": "1", **os.environ},
            # Ctrl-C must reach only the parent, which saves and then stops its servers.
            start_new_session=True,
        )
