"""Reads the columns of a run's log, and one of them against its steps or its time."""

import contextlib
import os
import re
import sys
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from torchbeast.errors import UsageError, did_you_mean
from torchbeast.runs.directory import CHECKPOINT, RECENT, places_of
from torchbeast.runs.log_files import as_number, read_table
from torchbeast.settings.config import Config

Columns = dict[str, NDArray[Any]]

PLOT_FORMATS = (".png", ".svg", ".pdf")
_LOG = "logs.csv"
_NUMBER = re.compile(r"[-+]?\d[\d\s.,']*")

Values = np.typing.NDArray[np.float64]
T = TypeVar("T")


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


class Rows(NamedTuple):
    """The rows of a log that have a value of one column. Each field is [rows]."""

    step: Values
    seconds: Values  # Of training.
    value: Values
    weight: Values
    total_episodes: Values  # NaN if the log does not say.


class Series(NamedTuple):
    """One column of a run, against its steps and its time."""

    x: Values  # [points], rising.
    y: Values  # [points]


def read_each(runs: Sequence[str], savedir: str, read: Callable[[Path], T]) -> dict[Path, T]:
    """By log. It names the runs that have no values and leaves them out, unless all are such."""
    found, gaps = {}, []
    for run in runs:
        try:
            # SAVEDIR/* names one run twice, through `latest`.
            if (log := find_log(run, savedir)) not in found:
                found[log] = read(log)
        except NoValues as error:
            gaps.append(error)
    if not found:
        raise gaps[0]
    for gap in gaps:
        print(f"Left out: {gap}", file=sys.stderr)
    return found


def read_rows(log: Path, column: str, needs_time: bool = True) -> Rows:
    # A mean over episodes counts as often as its row has episodes.
    stem, slash, task = column.partition("/")
    weight = (
        f"episodes{slash}{task}" if stem in ("mean_episode_return", "mean_episode_length") else ""
    )
    # A spreadsheet may have made dates of the times, which must not spoil a plot by steps.
    timing = ["_time", "steps_per_second", "total_episodes"] * needs_time
    wanted = {"step", *timing, column, weight} - {""}
    columns, names = read_log(log, wanted)
    for name in ("step", *timing[:1], column):
        if name not in columns:
            hint = did_you_mean(name, names) or f" It has {', '.join(names)}."
            raise NoValues(f"{log} has no column {name}.{hint}")
    if not (is_known := np.isfinite(columns[column])).any():
        raise NoValues(f"{log} has no value of {column} yet. Choose another --column.")
    unknown = np.full(len(is_known), np.nan)
    fields = (
        columns["step"],
        _seconds_of_training(columns) if "_time" in columns else unknown,
        columns[column],
        np.fmax(columns.get(weight, unknown), 1),
        columns.get("total_episodes", unknown),
    )
    return Rows._make(field[is_known] for field in fields)


def read_series(log: Path, column: str, by_time: bool, points: int) -> Series:
    rows = read_rows(log, column, by_time)
    return _binned(rows.seconds if by_time else rows.step, rows.value, rows.weight, points)


def _seconds_of_training(columns: Columns) -> Values:
    """Each row's own rate says how long it took, which leaves out the wait for a resume."""
    by_clock = np.diff(columns["_time"], prepend=np.nan)
    rate = columns.get("steps_per_second", np.zeros_like(by_clock))
    by_rate = np.diff(columns["step"], prepend=0) / np.where(rate > 0, rate, np.nan)
    return np.nancumsum(np.fmin(by_clock, by_rate).clip(0))


def _binned(x: Values, y: Values, weights: Values, points: int) -> Series:
    """The means over each of `points` equal spans of x that has any rows."""
    spans = np.digitize(x, np.linspace(x[0], x[-1], points + 1)[1:-1])
    totals = np.bincount(spans, weights)
    return Series(
        *(np.bincount(spans, weights * v)[totals > 0] / totals[totals > 0] for v in (x, y))
    )
