"""Reads columns of a logs.csv: as a run wrote it, now or in 2019, or as a spreadsheet saved it."""

import contextlib
import os
import re
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchbeast.config import Config
from torchbeast.errors import UsageError
from torchbeast.runs.directory import CHECKPOINT, RECENT, places_of
from torchbeast.runs.log_table import as_number, read_table

Columns = dict[str, NDArray[Any]]

PLOT_FORMATS = (".png", ".svg", ".pdf")
_LOG = "logs.csv"
_NUMBER = re.compile(r"[-+]?\d[\d\s.,']*")


class NoValues(UsageError):
    """A run has no log, or has logged no value of a column."""


def read_logs(run: str | os.PathLike[str]) -> dict[str, NDArray[Any]]:
    """Returns each column of a run's logs.csv by name, as an array of shape [rows].

    `run` is a run directory, its xpid, one of its checkpoints, or the log itself. Numbers are
    float64, with NaN where a row has none. `episode_returns` holds a tuple for each row.
    `pandas.DataFrame(read_logs(run))` makes a table of it.
    """
    return read_log(find_log(os.fspath(run), Config().savedir))[0]


def find_log(run: str, savedir: str) -> Path:
    places = places_of(run, savedir)
    for log in map(_log_of, places):
        if os.path.isfile(log) and log.suffix.lower() not in PLOT_FORMATS:  # noqa: PTH113
            return log.parent.resolve() / log.name
    # SAVEDIR/* also names runs that died as they started, and earlier plots.
    error = NoValues if any(map(os.path.exists, places)) else UsageError
    raise error(f"There is no {_LOG} in {run}. Give run directories, as in {savedir}/*.")


def _log_of(path: Path) -> Path:
    if os.path.isdir(path):  # noqa: PTH112
        return path / _LOG
    if path.suffix == Path(CHECKPOINT).suffix:
        return (path.parent if path.parent.name == RECENT else path).with_name(_LOG)
    return path


def read_log(path: Path, wanted: Collection[str] | None = None) -> tuple[Columns, list[str]]:
    """Returns columns, each [rows] in the order that they were written, and all the log's names.

    Those of `wanted` must hold numbers. With None, it returns every column, whatever it holds.
    """
    names, separator, data = read_table(path)
    places = {name: at for at, name in enumerate(names)}
    places = {name.lower(): at for name, at in places.items()} | places
    chosen = filter(None, names) if wanted is None else {"_tick", *wanted} & places.keys()
    texts: dict[str, dict[int, str]] = {name: {} for name in chosen}
    for line, row in data:
        for name, cells in texts.items():
            cells[line] = row[places[name]].strip() if places[name] < len(row) else ""
    columns = {}
    for name, cells in texts.items():
        try:
            columns[name] = _as_numbers(cells, name, separator, path)
        except UsageError:
            # A column of text is the user's own, but one wrong cell among numbers is a mistake.
            if (
                wanted is not None
                or name in ("step", "_tick")
                or any(map(_NUMBER.fullmatch, cells.values()))
            ):
                raise
            columns[name] = np.fromiter(map(_as_object, cells.values()), object)
    return _in_order(columns, path) if "step" in columns else columns, names


def _as_numbers(cells: dict[int, str], name: str, separator: str, path: Path) -> NDArray[Any]:
    """`cells` are by the number of their line."""
    numbers = [as_number(text, name, line, separator, path) for line, text in cells.items()]
    return np.array(numbers, np.float64)


def _as_object(text: str) -> Any:
    """A tuple, if `text` lists numbers as `episode_returns` does."""
    if text[:1] + text[-1:] in ("()", "[]"):
        with contextlib.suppress(ValueError):
            return tuple(float(part) for part in text[1:-1].split(",") if part.strip())
    return text


def _in_order(columns: Columns, log: Path) -> Columns:
    """As they were written, however a spreadsheet sorted them, and only the run's last start."""
    order = np.argsort(columns.get("_tick", columns["step"]), kind="stable")
    order = order[np.isfinite(columns["step"][order])]
    # The 2019 monobeast began again at step 0 when it was given an xpid twice.
    if (falls := np.flatnonzero(np.diff(steps := columns["step"][order]) < 0)).size:
        print(
            f"{log} goes back to step {steps[falls[-1] + 1]:.0f}. The later rows count.",
            file=sys.stderr,
        )
        limits = np.full_like(steps, np.inf)
        limits[falls] = steps[falls + 1]
        order = order[steps < np.minimum.accumulate(limits[::-1])[::-1]]
    return {name: values[order] for name, values in columns.items()}
