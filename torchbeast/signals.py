"""The signals that end a run or a server.

A run holds one back until it has saved, and then passes it on.
"""

import contextlib
import os
import signal
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from torchbeast.errors import SaveError

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# A scheduler sends one to a whole job, some time before it ends the job.
WARNING_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
# 75: the run is saved but not finished, so start it again.
REQUEUE_STATUS = os.EX_TEMPFAIL

_all: "weakref.WeakSet[StopSignals]" = weakref.WeakSet()


def handle_signals(stop: Callable[[], object]) -> None:
    """For a server, which outlasts a scheduler's warning."""
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: stop())
    for number in WARNING_SIGNALS:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS + WARNING_SIGNALS)


def pass_on(number: int) -> None:
    if number in WARNING_SIGNALS and not callable(signal.getsignal(number)):
        raise SystemExit(REQUEUE_STATUS)
    signal.raise_signal(number)


@contextlib.contextmanager
def requeue_only_if(saves: bool) -> Iterator[None]:
    """Goes around `pass_on`. A run that writes no checkpoint would be requeued for ever."""
    try:
        yield
    except SystemExit as ending:
        if saves or ending.code != REQUEUE_STATUS:
            raise
        raise SystemExit("Stopped by a signal, and not saved: see --disable_checkpoint.") from None


class StopSignals:
    """Holds back the first signal until `release`. A second Ctrl-C or SIGTERM acts at once."""

    def __init__(self, is_launched: bool, saves: bool) -> None:
        self._is_launched, self._saves = is_launched, saves
        # A launcher passes on the SIGTERM that a whole job gets, so a rank may get it twice.
        self._always_held = {*WARNING_SIGNALS, *[signal.SIGTERM] * is_launched}
        self.received: signal.Signals | None = None
        self._earlier: dict[signal.Signals, Any] = {}

    def hold(self, numbers: tuple[signal.Signals, ...] = STOP_SIGNALS) -> None:
        # Python delivers signals to the main thread only.
        if threading.current_thread() is threading.main_thread():
            _all.add(self)
            for number in numbers:
                # A shell ignores SIGINT for what it starts in the background.
                if signal.getsignal(number) != signal.SIG_IGN:
                    self._earlier[number] = signal.signal(number, self._note)

    def adopt(self, number: signal.Signals) -> None:
        """Holds a signal that another learner got, so that all end alike."""
        self.received = self.received or number

    def release(self, error: BaseException | None) -> None:
        """Puts the earlier handlers back, and hands them the signal that was held."""
        while self._earlier:
            self._step_aside(*self._earlier.popitem())
        # When one learner fails, torchrun sends all SIGTERM, which must not hide the error.
        is_an_echo = error is not None and self._is_launched and self.received == signal.SIGTERM
        # The signal's exit status would say that the run was saved.
        if not self.received or is_an_echo or isinstance(error, SaveError):
            return
        # The signal may end the process before anyone else can show it.
        if isinstance(error, Exception):
            traceback.print_exception(error)
        with requeue_only_if(self._saves):
            pass_on(self.received)

    def _step_aside(self, number: signal.Signals, earlier: Any) -> None:
        """Learners of one process may close in any order, so later ones may be on top."""
        above = [other for other in _all if other._earlier.get(number) == self._note]
        for other in above:
            other._earlier[number] = earlier
        if not above or signal.getsignal(number) == self._note:
            signal.signal(number, earlier)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.adopt(signal.Signals(number))
        # After a warning comes SIGTERM, which must not cut the save short.
        if number in STOP_SIGNALS:
            for held, handler in self._earlier.items():
                if held not in self._always_held:
                    signal.signal(held, handler)
