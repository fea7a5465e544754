"""The deadline for envs to close. It starts again with each env, so any number have time."""

import time

# How long a process waits with no env finishing its close.
CLOSE_SECONDS = 20.0


class CloseDeadline:
    _last_close = 0.0  # Of any env of this process.

    def __init__(self) -> None:
        self._start = time.monotonic()

    @classmethod
    def note_close(cls) -> None:
        cls._last_close = time.monotonic()

    @property
    def has_passed(self) -> bool:
        return time.monotonic() - max(self._start, self._last_close) > CLOSE_SECONDS
