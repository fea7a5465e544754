"""Runs a command as the ranks of this host, and ends them together."""

import contextlib
import math
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from torchbeast.errors import UsageError
from torchbeast.signals import STOP_SIGNALS, WARNING_SIGNALS

POLL_SECONDS = 0.02

_CAUGHT = (*STOP_SIGNALS, signal.SIGHUP, signal.SIGQUIT, *WARNING_SIGNALS)


@contextlib.contextmanager
def caught_signals() -> Iterator[list[signal.Signals]]:
    """Yields a list that gains each signal which should end the ranks."""
    caught: list[signal.Signals] = []
    with contextlib.ExitStack() as undo:
        for number in _CAUGHT if threading.current_thread() is threading.main_thread() else ():
            # As nohup ignores SIGHUP.
            if signal.getsignal(number) != signal.SIG_IGN:
                earlier = signal.signal(number, lambda n, _: caught.append(signal.Signals(n)))
                undo.callback(signal.signal, number, earlier)
        yield caught


def run_ranks(
    command: Sequence[str],
    ranks: range,
    variables: Mapping[str, str],
    stop_seconds: float,
    signals_so_far: Callable[[], Sequence[signal.Signals]],
) -> dict[int, int | None]:
    """Returns the exit status of each rank, in the order in which they ended.

    They get each of `signals_so_far` once, and SIGTERM when one of them fails. A rank that then
    takes over `stop_seconds` to end is killed, and has the status None.
    """
    running: dict[int, subprocess.Popen[bytes]] = {}
    statuses: dict[int, int | None] = {}
    deadline, num_sent = math.inf, 0
    try:
        for local_rank, rank in enumerate(ranks):
            own = {"RANK": rank, "LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": len(ranks)}
            running[rank] = _start(command, {**variables, **{k: str(n) for k, n in own.items()}})
        while running and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            for rank in [rank for rank, it in running.items() if it.poll() is not None]:
                statuses[rank] = running.pop(rank).returncode
            has_just_failed = any(statuses.values()) and deadline == math.inf
            num_sent += len(new := signals_so_far()[num_sent:])
            for number in new or [signal.SIGTERM] * has_just_failed:
                deadline = min(deadline, time.monotonic() + stop_seconds)
                for process in running.values():
                    os.killpg(process.pid, number)
    finally:
        for process in running.values():
            os.killpg(process.pid, signal.SIGKILL)
            # One that waits on a dead device outlasts even that.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(stop_seconds)
    return statuses | dict.fromkeys(running)


def describe_status(rank: int, status: int | None) -> str:
    if status is None:
        return f"Rank {rank} was killed, as it took too long to stop."
    names = {number.value: number.name for number in signal.Signals}
    killer = names.get(-status, f"signal {-status}")
    return f"Rank {rank} {f'was killed by {killer}' if status < 0 else f'exited with {status}'}."


def _start(command: Sequence[str], variables: Mapping[str, str]) -> "subprocess.Popen[bytes]":
    try:
        # A session of its own, so that Ctrl-C reaches it once, through this process.
        return subprocess.Popen(command, env=variables, start_new_session=True)
    except OSError as error:
        raise UsageError(f"Cannot run {command[0]}: {error.strerror}. Fix the command.") from None
