"""polybeast_env --num_servers N: a process for each address, restarted when it dies."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Sequence

from torchbeast.envs.child_server import ServerProcess, Service
from torchbeast.errors import EnvError, UsageError
from torchbeast.stopping import handle_signals

logger = logging.getLogger(__name__)

_RESTART_SECONDS = 1.0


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
