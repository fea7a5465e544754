"""Keeps one server's groups running: connects again after a fault, or says why it cannot."""

import asyncio
import collections
import logging
import random
from collections.abc import Sequence

from torchbeast._core import STEPS_OF_PROGRESS, Ending
from torchbeast.errors import EnvError, UsageError
from torchbeast.fleet.connection import Connection, FleetContext
from torchbeast.fleet.dialing import ServerFault
from torchbeast.fleet.event_loop import wait_at_most
from torchbeast.fleet.events import printable
from torchbeast.fleet.hosts import Host

MAX_FAULTS_IN_A_ROW = 5
# The wait before another try doubles from the first of these to the second.
_BACK_OFF_SECONDS = 0.05, 5.0
_GIVEN_UP_SECONDS = 30.0
_IN_A_ROW = (
    f"{MAX_FAULTS_IN_A_ROW} times in a row, each within {STEPS_OF_PROGRESS} steps of a start"
)


class ServerSupervisor:
    """Makes one `Connection` after another, on the fleet's event loop, until `stop`."""

    def __init__(
        self, host: Host, groups: Sequence[range], context: FleetContext, is_new: bool
    ) -> None:
        """`is_new` has it announce the server, which a run's start-up line does otherwise."""
        self.host, self.groups, self._context = host, groups, context
        # Set once it has given up. It still tries a remote server now and then.
        self.error: Exception | None = None
        self.last_fault = ""  # Since the server last made progress.
        self._faults = self._tries = 0
        self._env_faults: collections.Counter[int] = collections.Counter()
        self._owes_news, self._has_been_up = is_new, False
        self._is_stopping = asyncio.Event()
        self.connection = Connection(host, groups, context, self)
        self._task = asyncio.create_task(self._keep())

    @property
    def is_alive(self) -> bool:
        """Whether it is stepping envs, or building them."""
        return self.connection.is_reached and not (self.connection.is_over or self.error)

    async def stop(self) -> None:
        self._is_stopping.set()
        self.connection.end()
        await self._task

    def note_up(self) -> None:
        if self._owes_news and not self.error:
            self._tell_of_arrival()
        self._context.review()
        self._has_been_up = True

    def note_progress(self) -> None:
        if self.error:
            self._tell_of_arrival()
        self.error, self.last_fault, self._faults, self._tries = None, "", 0, 0

    def note_replacement(self, env_id: int, had_progressed: bool, cause: str) -> None:
        if self._context.event_log.count_env_fault(cause):
            self._say(logging.WARNING, f"Replaced env {env_id} of {self.host.name}: {cause}")
        self._env_faults[env_id] = 0 if had_progressed else self._env_faults[env_id] + 1
        if self._env_faults[env_id] >= MAX_FAULTS_IN_A_ROW:
            text = f"an env failed {_IN_A_ROW}. The last time, {cause}"
            self.connection.end(ServerFault(text, Ending.FAULT, is_final=True))

    async def _keep(self) -> None:
        while True:
            if fault := await self.connection.run():
                self._judge(fault)
            await self.connection.clean_up()
            is_done = self.error and not self.host.is_remote
            if is_done or await wait_at_most(self._is_stopping, self._back_off()):
                return
            self.connection = Connection(self.host, self.groups, self._context, self)

    def _judge(self, fault: ServerFault) -> None:
        host, connection = self.host, self.connection
        was_there = connection.is_reached or not host.is_remote
        is_fault = was_there and fault.ending not in (Ending.LEFT, Ending.REFUSAL)
        if is_fault:
            self._context.event_log.count_server_fault(fault.text)
            self._faults += 1
        was_given_up, text = self.error is not None, fault.text
        if fault.ending == Ending.REFUSAL:
            self.error = UsageError(printable(f"{host.name}: " * host.is_remote + text))
        # A start that is too slow would be so again, and for as long.
        elif fault.is_final or (connection.is_late and not self._has_been_up):
            self.error = EnvError(printable(f"Gave up on {host.name}: {text}"))
        elif is_fault and self._faults >= MAX_FAULTS_IN_A_ROW:
            words = f"Gave up on {host.name}: it failed {_IN_A_ROW}. The last time, {text}"
            self.error = EnvError(printable(words))

        is_first = not self.last_fault
        self.last_fault = "it shut down." if fault.ending == Ending.LEFT else text
        self._owes_news = True
        goes_on = self._context.review()
        if self.error:
            if goes_on and not was_given_up:
                self._say(logging.WARNING, f"Going on without {host.name}. {self.error}")
        elif fault.ending == Ending.LEFT:
            self._say(logging.INFO, f"Lost {host.name}: {self.last_fault}")
        elif was_there:
            self._say(logging.WARNING, f"Lost {host.name}: {text}")
        elif is_first:
            self._say(logging.WARNING, f"Cannot reach {host.name} yet: {text}")

    def _back_off(self) -> float:
        self._tries = min(self._tries + 1, 30)
        first, longest = _BACK_OFF_SECONDS
        seconds = _GIVEN_UP_SECONDS if self.error else min(first * 2 ** (self._tries - 1), longest)
        # So that learners do not redial in step. The user's own stream stays untouched.
        return seconds * random.SystemRandom().uniform(0.7, 1)

    def _tell_of_arrival(self) -> None:
        count = sum(map(len, self.groups))
        self._say(logging.INFO, f"Using {self.host.name}, with {count} envs.")
        self._owes_news = False

    def _say(self, level: int, text: str) -> None:
        self._context.event_log.say(level, text)
