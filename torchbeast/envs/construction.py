"""Lets one thread build an env at a time: many simulators' constructors are not thread-safe."""

import contextlib
import threading
import time
from collections.abc import Iterator

from torchbeast.envs.closing import CLOSE_SECONDS
from torchbeast.errors import EnvError

_changed = threading.Condition()
_holders: list[threading.Event] = []  # At most one: the `is_abandoned` of the group that builds.


@contextlib.contextmanager
def turn_to_build(is_abandoned: threading.Event) -> Iterator[None]:
    """Waits until the turn is free, or its holder has had no learner for CLOSE_SECONDS.

    So a constructor that hangs cannot hold up the server for good.
    """
    with _changed:
        wanted_at = time.monotonic()
        while _holders and time.monotonic() - wanted_at < CLOSE_SECONDS:
            if not _holders[0].is_set():
                wanted_at = time.monotonic()
            if is_abandoned.is_set():
                break
            _changed.wait(0.5)
        if is_abandoned.is_set():
            raise EnvError("its learner has left")
        _holders[:] = [is_abandoned]
    try:
        yield
    finally:
        with _changed:
            _holders[:] = (holder for holder in _holders if holder is not is_abandoned)
            _changed.notify()
