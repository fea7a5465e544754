"""One thread for all the waiting that a fleet needs, however many servers it has."""

import asyncio
import contextlib
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


class LoopThread:
    """An asyncio loop on a thread of its own."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._loop.set_exception_handler(_report)
        self._closing = self._loop.create_future()
        self._thread = threading.Thread(target=self._run, name="torchbeast fleet", daemon=True)
        self._thread.start()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Blocks until `work` is done. Its own deadlines, or a signal's handler, end the wait."""
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def close(self) -> None:
        """Cancels what still runs, and waits for that to clean up."""
        self._loop.call_soon_threadsafe(self._closing.set_result, None)
        self._thread.join()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.get_loop().run_until_complete(self._closing)


async def readable(descriptor: int) -> None:
    loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, is_readable.set)
    try:
        await is_readable.wait()
    finally:
        loop.remove_reader(descriptor)


async def wait_at_most(event: asyncio.Event, seconds: float) -> bool:
    """Returns whether `event` is set."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


def _report(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    # All loops that use grpc.aio race for the bytes of one socket, and the losers raise this.
    if not isinstance(context.get("exception"), BlockingIOError):
        loop.default_exception_handler(context)
