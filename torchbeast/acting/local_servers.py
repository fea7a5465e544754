"""Starts and stops a server process. envs/local_server.py is the child's side."""

import contextlib
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import cloudpickle

from torchbeast.envs.factory import EnvFactory
from torchbeast.envs.local_server import FROM_LEARNER, Orders
from torchbeast.envs.server import CLOSE_SECONDS
from torchbeast.errors import EnvError, UsageError

_MAX_SOCKET_PATH_BYTES = 107
_EXIT_SECONDS = CLOSE_SECONDS + 5


def pickle_factory(factory: EnvFactory) -> bytes:
    try:
        return cloudpickle.dumps(factory.for_other_process())
    except (TypeError, pickle.PicklingError) as error:
        raise UsageError(
            f"The env {factory.name} cannot be sent to a server process ({error}). "
            "Create that object inside the factory, or set num_servers=0."
        ) from None


class LocalServer:
    """A child that serves until `ask_to_stop`, or until this process dies."""

    def __init__(self, pickled_factory: bytes, num_slots: int) -> None:
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
            socket_path = _private_socket_path(ours)
            self.address = f"unix:{socket_path}"
            # Each slot is a memory file and our end of a wake-up socket. Memory files have no
            # name to leave behind, and do not count against a small /dev/shm.
            self.slots: list[tuple[int, socket.socket]] = []
            their_slots = []
            for _ in range(num_slots):
                memory = os.memfd_create("torchbeast")
                ours.callback(os.close, memory)
                our_end, their_end = socket.socketpair()
                self.slots.append((memory, ours.enter_context(our_end)))
                their_slots.append((memory, theirs.enter_context(their_end).fileno()))
            self._listening, their_listening = os.pipe()
            ours.callback(os.close, self._listening)
            theirs.callback(os.close, their_listening)
            their_pipe, our_pipe = os.pipe()
            theirs.callback(os.close, their_pipe)
            self._pipe = ours.enter_context(os.fdopen(our_pipe, "wb"))

            inherited = [their_listening, *(fd for slot in their_slots for fd in slot)]
            self._process = _spawn(their_pipe, inherited)
            theirs.close()
            orders = Orders(
                os.getpid(), sys.path, pickled_factory, socket_path, their_slots, their_listening
            )
            # If the orders overflow the pipe, this waits until the child reads them or dies.
            pickle.dump(orders, self._pipe)
            self._pipe.flush()
            self._resources = ours.pop_all()

    @property
    def name(self) -> str:
        return f"local server {self._process.pid}"

    def wait_until_listening(self) -> None:
        """Blocks until the child listens or dies. `close` sees to one or the other."""
        os.read(self._listening, 1)
        if not Path(self.address.removeprefix("unix:")).exists():
            raise EnvError("the server exited as it started; its output is above")

    def ask_to_stop(self) -> None:
        # Closing is not enough: a fork of this process would keep the pipe open.
        with contextlib.suppress(BrokenPipeError, ValueError), self._pipe:
            self._pipe.write(b"\0")

    def close(self) -> None:
        """Waits for the child to close its envs and exit, and kills it if it does not."""
        self.ask_to_stop()
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_SECONDS)
        finally:
            if self._process.poll() is None:
                os.killpg(self._process.pid, signal.SIGKILL)
                self._process.wait()
            self._resources.close()


def _private_socket_path(cleanup: contextlib.ExitStack) -> Path:
    folder = tempfile.mkdtemp(prefix="torchbeast-")
    cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
    path = Path(folder, "env")
    if len(bytes(path)) > _MAX_SOCKET_PATH_BYTES:
        raise UsageError(f"{path} is too long for a socket. Set TMPDIR to a shorter folder.")
    return path


def _spawn(pipe: int, inherited: list[int]) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        # -P: a folder named torchbeast in the current one must not hide the installed package.
        [sys.executable, "-P", "-m", "torchbeast.polybeast_env", FROM_LEARNER, str(pipe)],
        stdin=subprocess.DEVNULL,
        pass_fds=[pipe, *inherited],
        # Servers already fill the cores; a pool of BLAS threads in each would fight for them.
        env={"OMP_NUM_THREADS": "1", **os.environ},
        # Ctrl-C must reach only the learner, which saves and then stops its servers.
        start_new_session=True,
    )
