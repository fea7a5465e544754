"""The life of a server that another process started. server_process.py is the parent's side."""

import contextlib
import faulthandler
import json
import logging
import os
import pickle
import select
import shutil
import signal
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from torchbeast.envs.access import Access
from torchbeast.envs.closing import CLOSE_SECONDS
from torchbeast.envs.server import EnvServer
from torchbeast.envs.shared_memory import SharedMemorySlot
from torchbeast.errors import UsageError
from torchbeast.stopping import STOP_SIGNALS, WARNING_SIGNALS

# The hidden argument of polybeast_env, followed by the descriptor of a file of `Orders`.
FROM_PARENT = "--from_parent"
LOG_FORMAT = "%(asctime)s %(message)s"


class Service(NamedTuple):
    pickled_factory: bytes  # Unpickled once the module path is in place.
    access: Access = Access()
    keepalive: float | None = None
    logs_faults: bool = False
    # It exits if an env holds the GIL for this long, since it could not notice its parent's death.
    stall_seconds: float | None = None


class Orders(NamedTuple):
    parent: int
    module_path: list[str]
    service: Service
    address: str
    private_folder: Path | None  # That of its socket, which the server removes.
    slots: list[tuple[int, int]]  # Inherited descriptors: memory, wake-up socket.
    # An inherited socket. The server sends a JSON line once it listens or cannot, and a byte
    # a second while its envs close. The parent shuts it down to ask for a stop.
    control: int


def serve_parent(orders_descriptor: int) -> None:
    """Serves until a signal, or until the parent asks for a stop or dies."""
    with os.fdopen(orders_descriptor, "rb") as file:
        orders: Orders = pickle.load(file)
    control = socket.socket(fileno=orders.control)
    control.set_inheritable(False)

    def tell_parent(message: bytes = b".") -> None:
        with contextlib.suppress(OSError):
            control.send(message, socket.MSG_DONTWAIT)

    handle_signals(lambda: control.shutdown(socket.SHUT_RD))
    try:
        server = _start(orders)
        tell_parent(json.dumps({"address": server.address}).encode() + b"\n")
        waits = select.poll()
        waits.register(control, select.POLLIN)
        _exit_if_stalled(orders.service.stall_seconds)
        # A fork of a dead parent may hold the socket open.
        while os.getppid() == orders.parent and not waits.poll(1000):
            _exit_if_stalled(orders.service.stall_seconds)
    except UsageError as error:
        tell_parent(json.dumps({"error": str(error)}).encode() + b"\n")
        return
    finally:
        if orders.private_folder:
            shutil.rmtree(orders.private_folder, ignore_errors=True)

    def while_closing() -> None:
        _exit_if_stalled(2 * CLOSE_SECONDS)
        tell_parent()

    while_closing()
    if not server.stop(while_closing) or os.getppid() != orders.parent:
        # With the envs' own subprocesses, which no parent may be left to end.
        sys.stdout.flush()
        os.killpg(0, signal.SIGKILL)


def _exit_if_stalled(seconds: float | None) -> None:
    """Unless it is called again in time. This timer needs no GIL."""
    if seconds:
        faulthandler.dump_traceback_later(seconds, exit=True)


def handle_signals(stop: Callable[[], object]) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: stop())
    for number in WARNING_SIGNALS:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS + WARNING_SIGNALS)


def _start(orders: Orders) -> EnvServer:
    sys.path[:] = orders.module_path
    pickled_factory, access, keepalive, logs_faults, _ = orders.service
    if logs_faults:
        logging.basicConfig(level=logging.INFO, format=LOG_FORMAT)
    slots = {index: SharedMemorySlot(*slot) for index, slot in enumerate(orders.slots)}
    return EnvServer(pickle.loads(pickled_factory), orders.address, access, keepalive, slots)
