"""`torchbeast plot`: learning curves, with the mean and the range of runs that differ in seed."""

import math
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from torchbeast.files import replace_atomically
from torchbeast.settings.commands import PlotCommand
from torchbeast.trained.curves import group_runs
from torchbeast.trained.logs import PLOT_FORMATS, Series, Values, read_each, read_series
from torchbeast.trained.outputs import check_output, require

_SECONDS_IN = {"hours": 3600, "minutes": 60, "seconds": 1}
_LABEL_WIDTH = 90
# Labels are the user's text, in which $ opens no formula. It stays text in the file, too.
_STYLE: Any = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}


class Curve(NamedTuple):
    """One line of a plot."""

    label: str
    x: Values  # [points]
    y: Values  # [runs, points]


def plot_runs(runs: Sequence[str], command: PlotCommand) -> Path:
    require("matplotlib", "A plot")
    output = check_output(command.output, "--output", PLOT_FORMATS)
    _draw({name: read_curves(runs, name, command) for name in command.column}, command, output)
    return output


def read_curves(runs: Sequence[str], column: str, command: PlotCommand) -> list[Curve]:
    by_time = command.x == "time"
    series = read_each(
        runs, command.savedir, lambda log: read_series(log, column, by_time, command.points)
    )
    return [
        _join(label, {log: series[log] for log in logs}, command.points)
        for label, logs in group_runs(list(series))
    ]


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


def _draw(panels: dict[str, list[Curve]], command: PlotCommand, output: Path) -> None:
    """A panel for each column, on one sheet with one legend."""
    import matplotlib  # An extra.
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    curves = [curve for panel in panels.values() for curve in panel]
    unit, size = "steps", 1
    if command.x == "time":
        longest = max(curve.x[-1] for curve in curves)
        unit = next((name for name, size in _SECONDS_IN.items() if longest > 3 * size), "seconds")
        size = _SECONDS_IN[unit]
    lines: dict[str, Any] = dict.fromkeys(curve.label for curve in curves)
    labels = [textwrap.fill(label, _LABEL_WIDTH) for label in lines]
    across = math.ceil(math.sqrt(len(panels)))
    down = math.ceil(len(panels) / across)
    with matplotlib.rc_context(_STYLE):
        legend_inches = 0.22 * sum(label.count("\n") + 1 for label in labels)
        inches = max(8, 4 * across), max(4.5, 3 * down) + legend_inches
        figure = Figure(inches, dpi=150, layout="constrained")
        for place, (column, panel) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(down, across, place)
            for label, x, y in panel:
                lines[label] = _draw_curve(axes, x / size, y, list(lines).index(label))
            axes.set(xlabel=unit, ylabel=column)
            axes.grid(alpha=0.3)
            if command.x == "steps":
                axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            # It has no lower bound, and one wild row would flatten the rest.
            if column == "explained_variance" and axes.get_ylim()[0] < -1:
                axes.set_ylim(-1.05, 1.05)
        figure.legend(list(lines.values()), labels, loc="outside lower left", frameon=False)
        with replace_atomically(output) as file:
            figure.savefig(file, format=output.suffix[1:].lower())


def _draw_curve(axes: Any, x: Values, y: Values, number: int) -> Any:
    # There are ten colours.
    dashes = ("-", "--", ":", "-.")[number // 10 % 4]
    marker = "o" if len(x) == 1 else ""
    axes.fill_between(x, y.min(0), y.max(0), color=f"C{number}", alpha=0.2, lw=0)
    return axes.plot(x, y.mean(0), dashes + marker, color=f"C{number}")[0]
