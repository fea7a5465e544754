"""One column of a run, against its steps or its time."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from torchbeast.errors import did_you_mean
from torchbeast.trained.logs import Columns, NoValues, find_log, read_log

Values = np.typing.NDArray[np.float64]
T = TypeVar("T")


class Rows(NamedTuple):
    """The rows of a log that have a value of one column. Each field is [rows]."""

    step: Values
    seconds: Values  # Of training.
    value: Values
    weight: Values
    total_episodes: Values  # NaN if the log does not say.


class Series(NamedTuple):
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
