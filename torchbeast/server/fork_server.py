"""The process that forks workers and sees them out. It runs no thread and none of a user's code.

A fork starts in milliseconds and shares the memory of our imports, so a server can have hundreds.
"""

import contextlib
import dataclasses
import gc
import math
import os
import select
import signal
import socket
import sys
import time

from torchbeast.server import worker, workers
from torchbeast.server.child_process import (
    CLOSE_SECONDS,
    Parent,
    exit_status_of,
    kill_process_group,
)
from torchbeast.signals import handle_signals

_REPORT_SECONDS = 1.0


@dataclasses.dataclass
class _Child:
    pid: int
    link: socket.socket
    control: socket.socket
    closes: socket.socket  # It sends a byte for each env that it has closed.
    deadline: float = math.inf  # Until its link is shut down.

    def close(self) -> None:
        for each in (self.link, self.control, self.closes):
            each.close()


def main() -> None:
    parent = Parent()
    # Otherwise each worker's collector would write to, and so copy, the pages of all our objects.
    gc.freeze()
    if orders := _Supervisor(parent).run():
        worker.main(parent.orders, orders)


class _Supervisor:
    def __init__(self, parent: Parent) -> None:
        self._parent, self._is_stopping = parent, False
        self._children: list[_Child] = []
        self._signals, self._signaller = socket.socketpair()
        self._signaller.setblocking(False)
        signal.set_wakeup_fd(self._signaller.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        handle_signals(lambda: parent.control.shutdown(socket.SHUT_RD))

    def run(self) -> worker.Orders | None:
        """Returns in each new worker, with its orders, and at last here, when all have ended."""
        self._parent.report()
        while self._children or not self._is_stopping:
            ready = self._wait()
            for child in list(self._children):
                self._look_after(child, ready)
            if self._is_stopping:
                self._parent.report()
            elif not self._parent.is_alive:
                self._stop()
            elif self._parent.control.fileno() in ready and (orders := self._take_request()):
                return orders
        return None

    def _wait(self) -> set[int]:
        waits = select.poll()
        waits.register(self._signals, select.POLLIN)
        if not self._is_stopping:
            waits.register(self._parent.control, select.POLLIN)
        for child in self._children:
            if child.deadline == math.inf:
                waits.register(child.link, select.POLLRDHUP)
        ready = {descriptor for descriptor, _ in waits.poll(1000 * _REPORT_SECONDS)}
        _take_bytes(self._signals)
        return ready

    def _look_after(self, child: _Child, ready: set[int]) -> None:
        is_told_to_end = child.link.fileno() in ready or child.deadline < math.inf
        if (status := exit_status_of(child.pid)) is not None:
            kill_process_group(child.pid)  # What its envs started.
            os.waitpid(child.pid, 0)
            with contextlib.suppress(OSError):
                child.control.send(b"%b%d" % (workers.EXIT_STATUS, status), socket.MSG_DONTWAIT)
            # A helper that has left its process group may hold the link open.
            child.link.shutdown(socket.SHUT_RDWR)
            child.close()
            self._children.remove(child)
        elif is_told_to_end and (_take_bytes(child.closes) or child.deadline == math.inf):
            child.deadline = time.monotonic() + CLOSE_SECONDS
        elif time.monotonic() > child.deadline:
            print(f"An env was still busy after {CLOSE_SECONDS:g} s; killing it.", file=sys.stderr)
            kill_process_group(child.pid)
            child.deadline = time.monotonic() + CLOSE_SECONDS

    def _stop(self) -> None:
        self._is_stopping = True
        for child in self._children:
            child.link.shutdown(socket.SHUT_RD)

    def _take_request(self) -> worker.Orders | None:
        workers.allow_descriptors(len(self._children))
        try:
            kind, descriptors, *_ = socket.recv_fds(self._parent.control, 1, 3)
        except ConnectionError:
            kind = b""
        if not kind:
            self._stop()
            return None
        # An env's own programs must not inherit them.
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        link, control = (socket.socket(fileno=descriptor) for descriptor in descriptors[:2])
        memory = descriptors[2] if descriptors[2:] else None
        closes, their_closes = socket.socketpair()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        if (pid := os.fork()) == 0:
            closes.close()
            self._leave_worker_alone()
            return worker.Orders(kind, link, control, their_closes, memory)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.setpgid(pid, pid)
        with contextlib.suppress(OSError):
            control.send(b"%b%d" % (workers.PID, pid))
        their_closes.close()
        if memory is not None:
            os.close(memory)
        self._children.append(_Child(pid, link, control, closes))
        return None

    def _leave_worker_alone(self) -> None:
        os.setpgid(0, 0)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for each in (self._signals, self._signaller, self._parent.control):
            each.close()
        for child in self._children:
            child.close()


def _take_bytes(source: socket.socket) -> bool:
    """Returns whether there were any."""
    try:
        return bool(source.recv(2**20, socket.MSG_DONTWAIT))
    except OSError:
        return False


if __name__ == "__main__":
    main()
