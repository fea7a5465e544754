"""gRPC servers as children: of a learner that wants gRPC, of a Ray actor, or of `polybeast_env`.

The last kind is restarted when it dies.
"""

import asyncio
import contextlib
import logging
import os
import select
import shutil
import socket
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from torchbeast.envs.factory import PackedFactory
from torchbeast.errors import EnvError, UsageError
from torchbeast.protocol.access import Access
from torchbeast.server.child_process import ChildProcess, Parent
from torchbeast.server.grpc_server import LOG_FORMAT, EnvServer
from torchbeast.signals import handle_signals

_MAX_SOCKET_PATH_BYTES = 107

logger = logging.getLogger(__name__)

_RESTART_SECONDS = 1.0


class Service(NamedTuple):
    """What a child server serves, and to whom."""

    factory: PackedFactory
    access: Access = Access()
    keepalive: float | None = None
    logs_faults: bool = False


class ServerProcess(ChildProcess):
    """With no `address`, it listens on a socket that only this user can reach."""

    def __init__(
        self, service: Service, address: str | None = None, folder: Path | None = None
    ) -> None:
        """It removes `folder` when it ends, even if this process has been killed."""
        self._folder = folder if address else _make_socket_folder()
        self.address = address or f"unix:{self._folder}/env"
        super().__init__(
            "torchbeast.server.child_server", (tuple(service), self.address, self._folder)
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


async def serve_team(
    service: Service, addresses: Sequence[str], announce: Callable[[Sequence[str]], None]
) -> None:
    """Serves until SIGINT or SIGTERM, and then drains every server. Call it on the main thread."""
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()
    handle_signals(lambda: loop.is_closed() or loop.call_soon_threadsafe(stopping.set))
    team: dict[int, ServerProcess] = {}

    async def keep_alive(place: int) -> None:
        address = team[place].address
        while True:
            ending = await team[place].wait_for_exit()
            logger.warning("Restarting the server on %s: %s", address, ending)
            await team.pop(place).close()
            await asyncio.sleep(_RESTART_SECONDS)
            team[place] = ServerProcess(service, address)
            try:
                await team[place].wait_until_listening()
            except (EnvError, UsageError) as error:
                logger.warning("The server on %s: %s", address, error)

    async def serve() -> None:
        for place, address in enumerate(addresses):
            team[place] = ServerProcess(service, address)
        for server in team.values():
            await server.wait_until_listening()
        announce([server.address for server in team.values()])
        await asyncio.gather(*map(keep_alive, list(team)))

    serving = asyncio.create_task(serve())
    serving.add_done_callback(lambda _: stopping.set())
    await stopping.wait()
    serving.cancel()
    try:
        with contextlib.suppress(asyncio.CancelledError):
            await serving
    finally:
        await asyncio.gather(*(server.close() for server in team.values()))


if __name__ == "__main__":
    main()
