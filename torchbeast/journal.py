"""Carries what happens in the fleet, from its thread, to the run's log."""

import collections
import re
import threading
import time
from typing import NamedTuple

LOG_FORMAT = "[%(levelname)s:%(process)d %(module)s:%(lineno)d %(asctime)s] %(message)s"
MAX_MESSAGES = 1000
# An env's fault is told at most once in this long for each cause, and for so many causes.
_QUIET_SECONDS, _MAX_CAUSES = 60.0, 20
# A server's text must not steer a terminal.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

Message = tuple[int, str]  # With its logging level.


class News(NamedTuple):
    env_faults: int  # This and the next are since the last news.
    server_faults: int
    servers_up: int
    messages: list[Message]


def printable(text: str) -> str:
    return _CONTROL_CHARACTERS.sub("\ufffd", text.replace("\r\n", "\n"))


class Journal:
    def __init__(self) -> None:
        self.servers_up = 0
        self._lock = threading.Lock()  # Guards the next three.
        self._messages: collections.deque[Message] = collections.deque(maxlen=MAX_MESSAGES)
        self._env_faults = self._server_faults = 0
        self._told_causes: set[str] = set()
        self._quiet_until = 0.0

    def say(self, level: int, text: str) -> None:
        with self._lock:
            self._messages.append((level, printable(text)))

    def count_server_fault(self) -> None:
        with self._lock:
            self._server_faults += 1

    def count_env_fault(self, cause: str) -> bool:
        """Returns whether it is worth a message."""
        with self._lock:
            self._env_faults += 1
        if (now := time.monotonic()) >= self._quiet_until:
            self._told_causes, self._quiet_until = set(), now + _QUIET_SECONDS
        cause = re.sub(r"\d+", "", cause)
        if is_new := cause not in self._told_causes and len(self._told_causes) < _MAX_CAUSES:
            self._told_causes.add(cause)
        return is_new

    def take(self) -> News:
        with self._lock:
            news = News(self._env_faults, self._server_faults, self.servers_up, [*self._messages])
            self._env_faults = self._server_faults = 0
            self._messages.clear()
        return news
