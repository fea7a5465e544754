"""Runs a function on several ranks of this host, under torchrun's agent."""

import contextlib
import logging
import math
import os
import pickle
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, ProcessFailure
from torch.distributed.launcher import LaunchConfig, elastic_launch

from torchbeast.collective import launched
from torchbeast.errors import CollectiveError, UsageError
from torchbeast.signals import WARNING_SIGNALS, pass_on

T = TypeVar("T")

_ENVIRONMENT = {
    # Ranks of one host meet at a file and talk over loopback, so no port is open to others.
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_CAUGHT_BY_TORCHRUN = (
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGQUIT,
    *WARNING_SIGNALS,
)


def launch(function: Callable[[str], T], count: int, stop_seconds: float = 30) -> T:
    """Calls `function(rendezvous)` on each rank, and returns rank 0's result.

    Raises the error that ended the ranks, or passes on the signal that did. A signal to this
    process goes to the ranks, which are killed if they take over `stop_seconds` to end.
    """
    with tempfile.TemporaryDirectory(prefix="torchbeast-") as name:
        folder = Path(name)
        _write_orders(folder, function)
        try:
            with _borrowed_process(stop_seconds):
                _run_agent(folder, count)
            return launched.read_ending(folder, 0).value
        except SignalException as stop:
            cause: BaseException | int = stop.sigval
            if not all((folder / str(rank)).exists() for rank in range(count)):
                logging.getLogger(__name__).warning("Some ranks were killed before they ended.")
        except ChildFailedError as error:
            cause = _first_cause(folder, error.failures)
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


def _run_agent(folder: Path, count: int) -> None:
    # nohup ignores SIGHUP, and the agent must not undo that.
    caught = [n.name for n in _CAUGHT_BY_TORCHRUN if signal.getsignal(n) != signal.SIG_IGN]
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=count,
        max_restarts=0,
        run_id=folder.name,
        rdzv_backend="c10d",
        rdzv_endpoint=str(folder / "agent"),
        rdzv_configs={"store_type": "file"},
        local_addr="127.0.0.1",
        signals_to_handle=",".join(caught),
        logs_specs=DefaultLogsSpecs(str(folder)),
    )
    # -P: a folder named torchbeast in the current one must not hide the installed package.
    main = f"from {launched.__name__} import main; main()"
    elastic_launch(config, sys.executable)("-P", "-c", main, str(folder))


@contextlib.contextmanager
def _borrowed_process(stop_seconds: float) -> Iterator[None]:
    """The agent takes a process for its own: it sets handlers and variables, and logs at length."""
    with contextlib.ExitStack() as undo:
        undo.callback(os.environ.update, dict(os.environ))
        undo.callback(os.environ.clear)
        patience = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(math.ceil(stop_seconds))}
        os.environ.update(_ENVIRONMENT | patience | dict(os.environ))
        if threading.current_thread() is threading.main_thread():
            for number in _CAUGHT_BY_TORCHRUN:
                undo.callback(signal.signal, number, signal.getsignal(number))
        for name in list(logging.root.manager.loggerDict):
            if name.startswith(("torch.distributed.elastic", "torch.distributed.launcher")):
                logger = logging.getLogger(name)
                undo.callback(logger.setLevel, logger.level)
                logger.setLevel(logging.CRITICAL)
        yield


def _first_cause(folder: Path, failures: Mapping[int, ProcessFailure]) -> BaseException | int:
    """One rank's end brings on the others': they lose it, or the agent sends them SIGTERM."""
    endings = [launched.read_ending(folder, rank, it.exitcode) for rank, it in failures.items()]
    return min(endings, key=lambda ending: (ending.remoteness, ending.time)).value
