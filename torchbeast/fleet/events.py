"""Carries what happens in the fleet, from its thread, to the run's log."""

import collections
import logging
import re
import threading
import time
from collections.abc import Iterable
from typing import NamedTuple

LOG_FORMAT = "[%(levelname)s:%(process)d %(module)s:%(lineno)d %(asctime)s] %(message)s"
MAX_MESSAGES = 1000
_MAX_NOTES = 100
# An env's fault is told at most once in this long for each cause, and for so many causes.
_QUIET_SECONDS, _MAX_CAUSES = 60.0, 20
# A server's text must not steer a terminal.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

Message = tuple[int, str]  # With its logging level.


class Events(NamedTuple):
    """What has happened in the fleet since the run last asked."""

    env_faults: int  # This and the next are since the last events.
    server_faults: int
    servers_up: list[str]  # By names that are equal where learners share a server.
    last_fault: str  # Of the whole run.
    messages: list[Message]


def printable(text: str) -> str:
    return _CONTROL_CHARACTERS.sub("\ufffd", text.replace("\r\n", "\n"))


def last_line(fault: str) -> str:
    """Of a traceback, that is the exception."""
    return fault.rstrip().rpartition("\n")[2][:200].rstrip(".")


class EventLog:
    """The fleet's thread writes to it, and the learner's thread takes what is new."""

    def __init__(self) -> None:
        self.servers_up: list[str] = []
        self.last_fault = ""
        self._lock = threading.Lock()  # Guards the next three.
        self._messages: collections.deque[Message] = collections.deque(maxlen=MAX_MESSAGES)
        self._env_faults = self._server_faults = 0
        self._told_causes: set[str] = set()
        self._quiet_until = 0.0
        self._notes: set[str] = set()

    def say(self, level: int, text: str) -> None:
        with self._lock:
            self._messages.append((level, printable(text)))

    def note(self, notes: Iterable[str]) -> None:
        """Warns once of each, though every group sends it."""
        for text in notes:
            if text not in self._notes and len(self._notes) < _MAX_NOTES:
                self._notes.add(text)
                self.say(logging.WARNING, text)

    def count_server_fault(self, cause: str) -> None:
        with self._lock:
            self._server_faults, self.last_fault = self._server_faults + 1, printable(cause)

    def count_env_fault(self, cause: str) -> bool:
        """Returns whether it is worth a message."""
        with self._lock:
            self._env_faults, self.last_fault = self._env_faults + 1, printable(cause)
        if (now := time.monotonic()) >= self._quiet_until:
            self._told_causes, self._quiet_until = set(), now + _QUIET_SECONDS
        cause = re.sub(r"\d+", "", cause)
        if is_new := cause not in self._told_causes and len(self._told_causes) < _MAX_CAUSES:
            self._told_causes.add(cause)
        return is_new

    def take(self) -> Events:
        with self._lock:
            counts = self._env_faults, self._server_faults
            events = Events(*counts, self.servers_up, self.last_fault, [*self._messages])
            self._env_faults = self._server_faults = 0
            self._messages.clear()
        return events
