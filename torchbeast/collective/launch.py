"""Runs a function on several ranks of this host."""

import logging
import os
import pickle
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

from torchbeast.collective import launched
from torchbeast.collective.ranks import caught_signals, run_ranks
from torchbeast.errors import CollectiveError, UsageError
from torchbeast.signals import pass_on

T = TypeVar("T")

# Ranks of one host meet at a file and talk over loopback, so no port is open to others.
_ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def launch(function: Callable[[str], T], count: int, stop_seconds: float = 30) -> T:
    """Calls `function(rendezvous)` on each rank, and returns rank 0's result.

    Raises the error that ended the ranks, or passes on the signal that did. A signal to this
    process goes to the ranks, which are killed if they take over `stop_seconds` to end.
    """
    with tempfile.TemporaryDirectory(prefix="torchbeast-") as name, caught_signals() as caught:
        _write_orders(folder := Path(name), function)
        # -P: a folder named torchbeast in the current one must not hide the installed package.
        command = [
            sys.executable,
            "-P",
            "-c",
            f"from {launched.__name__} import main; main()",
            name,
        ]
        variables = {**_ON_LOOPBACK, **os.environ, "WORLD_SIZE": str(count)}
        statuses = run_ranks(command, range(count), variables, stop_seconds, caught.copy)
        if not caught and set(statuses.values()) == {0}:
            return launched.read_ending(folder, 0, 0).value
        # One rank's end brings on the others': they lose it, or get SIGTERM from here.
        endings = [launched.read_ending(folder, *pair) for pair in statuses.items() if pair[1] != 0]
    endings.sort(key=lambda ending: ending.remoteness)
    cause = caught[0] if caught else endings.pop(0).value
    for ending in endings:
        if ending.is_death or (caught and ending.is_own_error):
            logging.getLogger(__name__).warning("%s", ending.value)
    if isinstance(cause, BaseException):
        raise cause
    pass_on(cause)
    raise CollectiveError(f"The ranks were stopped by {signal.Signals(cause).name}.")


def _write_orders(folder: Path, function: Callable[[str], Any]) -> None:
    try:
        orders = launched.Orders(sys.path, os.getpid(), cloudpickle.dumps(function))
    except (TypeError, pickle.PicklingError) as error:
        raise UsageError(
            f"The env or the agent cannot be sent to another process ({error}). "
            "Start this script with torchrun in place of num_learners."
        ) from None
    (folder / launched.ORDERS).write_bytes(pickle.dumps(orders))
