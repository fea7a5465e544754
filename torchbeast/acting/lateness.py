"""Tells a group that hangs from one whose env is slow to reset."""

import asyncio

from torchbeast.acting.hosts import Host
from torchbeast.acting.trouble import Trouble
from torchbeast.config import Config

# The bounds on how long a server may take to say what a late group is doing.
_ANSWER_SECONDS = 2.0, 10.0


class Lateness:
    def __init__(self, host: Host, group: str, config: Config) -> None:
        self._host, self._group, self._config = host, group, config
        self._is_overdue = asyncio.Event()
        self._replies = self._timeouts = 0
        self._was_starting = False

    def note_overdue(self) -> None:
        self._timeouts += 1
        self._is_overdue.set()

    def note_answer(self) -> None:
        self._replies += 1
        self._timeouts, self._was_starting = 0, False
        self._is_overdue.clear()

    async def wait_for_hang(self, envs: str) -> Trouble:
        step_timeout, start_timeout = self._config.step_timeout, self._config.start_timeout
        seconds = min(max(step_timeout, _ANSWER_SECONDS[0]), _ANSWER_SECONDS[1])
        while await self._is_overdue.wait():
            replies = self._replies
            activity = await self._host.inspect(self._group, seconds)
            if replies != self._replies:
                continue
            self._is_overdue.clear()
            is_starting = bool(activity and activity.is_starting)
            # What follows a reset gets a whole timeout of its own.
            if not (is_starting or self._was_starting):
                words = f"gave no reply within {step_timeout:g} s; raise --step_timeout"
                break
            if is_starting and self._timeouts * step_timeout >= start_timeout:
                words = f"did not reset within {start_timeout:g} s; raise --start_timeout"
                break
            self._was_starting = is_starting
        where = f" It was here:\n{activity.stack}" if activity and activity.stack else ""
        return Trouble(f"{envs} {words} if the env is this slow.{where}", is_hung=True)
