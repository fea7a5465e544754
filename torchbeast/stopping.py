"""The signals that end a run or a server, and how each is passed on once the run has saved."""

import contextlib
import os
import signal
from collections.abc import Callable, Iterator

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# A scheduler sends one to a whole job, some time before it ends the job.
WARNING_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
# 75: the run is saved but not finished, so start it again.
REQUEUE_STATUS = os.EX_TEMPFAIL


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
