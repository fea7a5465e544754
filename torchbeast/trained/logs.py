"""Reads columns of a logs.csv: as a run wrote it, now or in 2019, or as a spreadsheet saved it."""

import contextlib
import csv
import itertools
import math
import os
import re
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchbeast.config import Config
from torchbeast.errors import UsageError
from torchbeast.runs.directory import CHECKPOINT, RECENT, places_of

Columns = dict[str, NDArray[Any]]

PLOT_FORMATS = (".png", ".svg", ".pdf")
_LOG = "logs.csv"
_NUMBER = re.compile(r"[-+]?\d[\d\s.,']*")
# The line that names the columns, and its separator.
_HEADER = re.compile(r'(?i)(?:^|[,;\t|])[#" ]*(?:_time|step)[" ]*([,;\t|])')
_MISSING = ("", "none", "null", "na", "n/a", "#n/a", "#num!")


class NoValues(UsageError):
    """A run has no log, or has logged no value of a column."""


def read_logs(run: str | os.PathLike[str]) -> dict[str, NDArray[Any]]:
    """Returns each column of a run's logs.csv by name, as an array of shape [rows].

    `run` is a run directory, its xpid, one of its checkpoints, or the log itself. Numbers are
    float64, with NaN where a row has none. `episode_returns` holds a tuple for each row.
    `pandas.DataFrame(read_logs(run))` makes a table of it.
    """
    return read_log(find_log(os.fspath(run)))[0]


def find_log(run: str) -> Path:
    savedir = Config().savedir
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
    rows = _read_rows(path)
    _, separator, header = next(rows, (0, "", []))
    if not header:
        raise UsageError(
            f"{path} has no line that names the columns, such as step. "
            "If a spreadsheet saved it, save it as CSV in UTF-8."
        )
    names = _with_later_names(_as_names(header), path.with_name("fields.csv"))
    # Logs that were joined repeat the header.
    data = ((line, row) for line, _, row in rows if row != header and row[0][:1] != "#")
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
    numbers = []
    for line, text in cells.items():
        try:
            numbers.append(_as_number(text, separator, is_count=name == "step"))
        except ValueError:
            raise UsageError(
                f"{path}, line {line}: {name} is {text[:40]!r}. Use a column of plain numbers, "
                "with no units and no separators of thousands."
            ) from None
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


def _read_rows(path: Path) -> Iterator[tuple[int, str, list[str]]]:
    """From the header on: the line's number, the separator and the cells."""
    try:
        with path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
            for skipped, line in enumerate(file):
                if found := _HEADER.search(line):
                    lines = itertools.chain([line], file)
                    reader = csv.reader(lines, delimiter=found[1], skipinitialspace=True)
                    yield from ((skipped + reader.line_num, found[1], r) for r in reader if r)
    except (OSError, csv.Error) as error:
        raise UsageError(f"{path} cannot be read ({error}). Restore it from a copy.") from None


def _as_names(cells: list[str]) -> list[str]:
    names = [cell.lstrip("#").strip(' "\xa0') for cell in cells]
    # A spreadsheet pads the header to the longest row.
    while names and not names[-1]:
        names.pop()
    # A user's columns may have capitals. If the log's own do, something changed the whole line.
    return names if "step" in names else [name.lower() for name in names]


def _with_later_names(names: list[str], fields: Path) -> list[str]:
    """Columns that a run added after its first row are named only in fields.csv."""
    rows = _read_rows(fields) if fields.exists() else ()
    every_name = max((_as_names(cells) for *_, cells in rows), key=len, default=[])
    return every_name if every_name[: len(names)] == names else names


def _as_number(text: str, separator: str, is_count: bool) -> float:
    if text.lower() in _MISSING:
        return math.nan
    # A count such as 1.000 or 1,000 has been grouped, and other columns may have been too.
    if is_count and re.fullmatch(r"\d+[.,]\d{3}", text):
        raise ValueError
    # Spreadsheets that write decimal commas part cells with something else.
    return float(text if separator == "," else text.replace(",", "."))
