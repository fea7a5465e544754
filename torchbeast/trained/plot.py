"""`torchbeast plot`: learning curves, with the mean and the range of runs that differ in seed."""

import os
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from torchbeast.command_settings import PlotCommand
from torchbeast.config import Config
from torchbeast.errors import UsageError
from torchbeast.runs.directory import CHECKPOINT, RECENT, places_of
from torchbeast.runs.files import replace_atomically
from torchbeast.trained.curves import group_runs
from torchbeast.trained.outputs import check_output, require
from torchbeast.trained.series import NoValues, Series, Values, read_series

_LOG = "logs.csv"
_FORMATS = (".png", ".svg", ".pdf")
_SECONDS_IN = {"hours": 3600, "minutes": 60, "seconds": 1}
_LABEL_WIDTH = 90
# Labels are the user's text, in which $ opens no formula. It stays text in the file, too.
_STYLE: Any = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}


class Curve(NamedTuple):
    label: str
    x: Values  # [points]
    y: Values  # [runs, points]


def plot_runs(runs: Sequence[str], command: PlotCommand) -> Path:
    require("matplotlib", "A plot")
    output = check_output(command.output, "--output", _FORMATS)
    _draw(read_curves(runs, command), command, output)
    return output


def read_curves(runs: Sequence[str], command: PlotCommand) -> list[Curve]:
    series, gaps = {}, []
    for run in runs:
        try:
            # SAVEDIR/* names one run twice, through `latest`.
            if (log := _find_log(run)) not in series:
                series[log] = read_series(log, command)
        except NoValues as error:
            gaps.append(error)
    if not series:
        raise gaps[0]
    for gap in gaps:
        print(f"Left out: {gap}", file=sys.stderr)
    return [
        _join(label, {log: series[log] for log in logs}, command.points)
        for label, logs in group_runs(list(series))
    ]


def _find_log(run: str) -> Path:
    savedir = Config().savedir
    places = places_of(run, savedir)
    for log in map(_log_of, places):
        if os.path.isfile(log) and log.suffix.lower() not in _FORMATS:  # noqa: PTH113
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


def _join(label: str, runs: dict[Path, Series], points: int) -> Curve:
    """Only where all runs have values, so that one that ends makes no jump in the mean."""
    if len(runs) == 1:
        [(x, y)] = runs.values()
        return Curve(label, x, y[None])
    ends = {log: run.x[-1] for log, run in runs.items()}
    shortest = min(ends, key=ends.__getitem__)
    if (share := ends[shortest] / (max(ends.values()) or 1)) < 0.8:
        print(
            f"{shortest.parent} has {share:.0%} of its longest peer's length, and their curve "
            "ends there. Leave it out to see the rest.",
            file=sys.stderr,
        )
    start = min(max(run.x[0] for run in runs.values()), ends[shortest])
    x = np.unique(np.linspace(start, ends[shortest], points))
    y = np.stack([np.interp(x, *run) for run in runs.values()])
    return Curve(f"{label} (mean and range of {len(runs)} runs)", x, y)


def _draw(curves: list[Curve], command: PlotCommand, output: Path) -> None:
    import matplotlib  # An extra.
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    unit, size = "steps", 1
    if command.x == "time":
        longest = max(curve.x[-1] for curve in curves)
        unit = next((name for name, size in _SECONDS_IN.items() if longest > 3 * size), "seconds")
        size = _SECONDS_IN[unit]
    labels = [textwrap.fill(curve.label, _LABEL_WIDTH) for curve in curves]
    with matplotlib.rc_context(_STYLE):
        legend_inches = 0.22 * sum(label.count("\n") + 1 for label in labels)
        figure = Figure((8, 4.5 + legend_inches), dpi=150, layout="constrained")
        axes, lines = figure.subplots(), []
        for number, (_, x, y) in enumerate(curves):
            # There are ten colours.
            dashes = ("-", "--", ":", "-.")[number // 10 % 4]
            marker = "o" if len(x) == 1 else ""
            lines += axes.plot(x / size, y.mean(0), dashes + marker, color=f"C{number}")
            axes.fill_between(x / size, y.min(0), y.max(0), color=f"C{number}", alpha=0.2, lw=0)
        axes.set(xlabel=unit, ylabel=command.column)
        axes.grid(alpha=0.3)
        if command.x == "steps":
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        figure.legend(lines, labels, loc="outside lower left", frameon=False)
        with replace_atomically(output) as file:
            figure.savefig(file, format=output.suffix[1:].lower())
