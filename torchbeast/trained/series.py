"""One column of one run, against its steps or its time."""

import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

from torchbeast.command_settings import PlotCommand
from torchbeast.errors import UsageError, did_you_mean
from torchbeast.trained.logs import Columns, read_log

Values = np.typing.NDArray[np.float64]


class Series(NamedTuple):
    x: Values  # [points], rising.
    y: Values  # [points]


class NoValues(UsageError):
    """The run has logged no value of the column."""


def read_series(log: Path, command: PlotCommand) -> Series:
    column = command.column
    # A mean over episodes counts as often as its row has episodes.
    stem, slash, task = column.partition("/")
    weight = (
        f"episodes{slash}{task}" if stem in ("mean_episode_return", "mean_episode_length") else ""
    )
    axis = ["step", "_time", "steps_per_second"] if command.x == "time" else ["step"]
    columns, names = read_log(log, {"_tick", *axis, column, weight} - {""})
    for name in (*axis[:2], column):
        if name not in columns:
            hint = did_you_mean(name, names) or f" It has {', '.join(names)}."
            raise NoValues(f"{log} has no column {name}.{hint}")
    columns = _in_order(columns, log)
    x = columns["step"] if command.x == "steps" else _seconds_of_training(columns)
    y = columns[column]
    weights = np.fmax(columns.get(weight, np.ones_like(x)), 1)
    if not (is_known := np.isfinite(x) & np.isfinite(y)).any():
        raise NoValues(f"{log} has no value of {column} yet. Choose another --column.")
    return _binned(x[is_known], y[is_known], weights[is_known], command.points)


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
