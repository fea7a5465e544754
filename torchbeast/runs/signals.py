"""Turns Ctrl-C and SIGTERM into a request to stop between two updates."""

import signal
import threading
from types import FrameType
from typing import Any


class StopSignals:
    """Holds back the first signal until `release`. A second one acts at once, as it would have."""

    def __init__(self, is_launched: bool) -> None:
        # A launcher passes on the SIGTERM that a whole job gets, so a rank may get it twice.
        self._holds_every_sigterm = is_launched
        self.received: signal.Signals | None = None
        self._earlier: dict[signal.Signals, Any] = {}

    def hold(self) -> None:
        # Python delivers signals to the main thread only.
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                # A shell ignores SIGINT for what it starts in the background.
                if signal.getsignal(number) != signal.SIG_IGN:
                    self._earlier[number] = signal.signal(number, self._note)

    def adopt(self, number: signal.Signals) -> None:
        """Holds a signal that another learner got, so that all end alike."""
        self.received = self.received or number

    def release(self, is_failing: bool) -> None:
        """Puts the earlier handlers back, and hands them the signal that was held."""
        self._restore()
        # When one learner fails, torchrun sends all SIGTERM, which must not hide the error.
        if self.received and not is_failing:
            signal.raise_signal(self.received)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.adopt(signal.Signals(number))
        for held, handler in self._earlier.items():
            if not (held == signal.SIGTERM and self._holds_every_sigterm):
                signal.signal(held, handler)

    def _restore(self) -> None:
        while self._earlier:
            signal.signal(*self._earlier.popitem())
