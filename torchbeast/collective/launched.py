"""The life of a rank that launch.py started, and the files that the two trade."""

import os
import pickle
import shutil
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, NoReturn

from torchbeast.collective.ranks import describe_status
from torchbeast.errors import CollectiveError, EnvError, SaveError, UsageError
from torchbeast.signals import STOP_SIGNALS, WARNING_SIGNALS

ORDERS = "orders"

_WATCH_SECONDS = 0.5
_RAISED, _DIED, _LOST_ANOTHER, _WAS_STOPPED, _WAS_KILLED = range(5)


class Orders(NamedTuple):
    """What the launcher gives every rank."""

    module_path: list[str]
    launcher: int
    pickled_function: bytes  # Unpickled once `module_path` is in place.


class Ending(NamedTuple):
    """How a rank ended, which it leaves in a file for the launcher."""

    value: Any  # The function's result, an exception, or the number of a signal.
    remoteness: int = _RAISED  # How unlikely it is to be the cause of the others' endings.

    @property
    def is_own_error(self) -> bool:
        return self.remoteness == _RAISED

    @property
    def is_death(self) -> bool:
        return self.remoteness in (_DIED, _WAS_KILLED)


class _Terminated(BaseException):
    pass


def main() -> NoReturn:
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    orders: Orders = pickle.loads((folder / ORDERS).read_bytes())
    sys.path[:] = orders.module_path
    ending, status = _call(orders, folder, rank)
    (folder / str(rank)).write_bytes(pickle.dumps(ending))
    is_last = all((folder / str(other)).exists() for other in range(int(os.environ["WORLD_SIZE"])))
    if is_last and os.getppid() != orders.launcher:
        shutil.rmtree(folder, ignore_errors=True)
    sys.exit(status)


def read_ending(folder: Path, rank: int, status: int | None) -> Ending:
    """`status` is that of `run_ranks`."""
    if (path := folder / str(rank)).exists():
        return pickle.loads(path.read_bytes())
    if status and -status in (*STOP_SIGNALS, *WARNING_SIGNALS):
        return Ending(signal.Signals(-status), _WAS_STOPPED)
    death = CollectiveError(describe_status(rank, status))
    return Ending(death, _WAS_KILLED if status is None else _DIED)


def _call(orders: Orders, folder: Path, rank: int) -> tuple[Ending, int]:
    try:
        try:
            for number in (signal.SIGTERM, *WARNING_SIGNALS):
                signal.signal(number, _terminate)
            threading.Thread(target=_end_with, args=[orders.launcher], daemon=True).start()
            function = pickle.loads(orders.pickled_function)
            return Ending(function(f"file://{folder / 'store'}")), 0
        finally:
            # The launcher signals all ranks when one ends. This one has only its report left to do.
            for number in STOP_SIGNALS + WARNING_SIGNALS:
                signal.signal(number, signal.SIG_IGN)
    except KeyboardInterrupt:
        return Ending(signal.SIGINT, _WAS_STOPPED), 1
    except _Terminated as stop:
        return Ending(signal.Signals(*stop.args), _WAS_STOPPED), 1
    except CollectiveError as error:
        return Ending(error, _LOST_ANOTHER), 1
    except (UsageError, EnvError, SaveError) as error:
        return Ending(error), 1
    except BaseException:
        report = f"Rank {rank} failed:\n{traceback.format_exc().rstrip()}"
        return Ending(CollectiveError(report)), 1


def _end_with(launcher: int) -> None:
    """Each rank has a session of its own, so nothing else would end an orphan."""
    while os.getppid() == launcher:
        time.sleep(_WATCH_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)


def _terminate(number: int, frame: FrameType | None) -> NoReturn:
    raise _Terminated(number)
