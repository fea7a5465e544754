"""A gRPC server as a child: of `polybeast_env --num_servers`, or of a learner that wants gRPC."""

import contextlib
import logging
import os
import select
import shutil
import socket
import tempfile
from pathlib import Path
from typing import NamedTuple

from torchbeast.envs.access import Access
from torchbeast.envs.child_process import ChildProcess, Parent
from torchbeast.envs.factory import PackedFactory
from torchbeast.envs.server import LOG_FORMAT, EnvServer
from torchbeast.errors import UsageError
from torchbeast.stopping import handle_signals

_MAX_SOCKET_PATH_BYTES = 107


class Service(NamedTuple):
    factory: PackedFactory
    access: Access = Access()
    keepalive: float | None = None
    logs_faults: bool = False


class ServerProcess(ChildProcess):
    """With no `address`, it listens on a socket that only this user can reach."""

    def __init__(self, service: Service, address: str | None = None) -> None:
        self._folder = None if address else _make_socket_folder()
        self.address = address or f"unix:{self._folder}/env"
        super().__init__(
            "torchbeast.envs.child_server", (tuple(service), self.address, self._folder)
        )

    async def wait_until_listening(self) -> None:
        """Returns once it does, with `address` up to date. Raises if it dies first."""
        self.address = (await self.wait_until_ready())["address"]

    async def close(self, patience: float | None = None) -> None:
        try:
            await super().close(patience)
        finally:
            _remove(self._folder)


def main() -> None:
    """Serves until a signal, or until the parent asks for a stop or dies."""
    parent = Parent()
    (factory, access, keepalive, logs_faults), address, folder = parent.orders
    if logs_faults:
        logging.basicConfig(level=logging.INFO, format=LOG_FORMAT)
    handle_signals(lambda: parent.control.shutdown(socket.SHUT_RD))
    with contextlib.ExitStack() as ends:
        ends.callback(_remove, folder)
        try:
            server = EnvServer(factory, address, access, keepalive)
        except UsageError as error:
            parent.report(error=str(error))
            return
        ends.callback(server.stop, parent.report)
        parent.report(address=server.address)
        (waits := select.poll()).register(parent.control, select.POLLIN)
        while parent.is_alive and not waits.poll(1000):
            pass


def _make_socket_folder() -> Path:
    is_short = len(os.fsencode(tempfile.gettempdir())) + 32 <= _MAX_SOCKET_PATH_BYTES
    return Path(tempfile.mkdtemp(prefix="torchbeast-", dir=None if is_short else "/tmp"))


def _remove(folder: Path | None) -> None:
    if folder:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
