"""Reads columns of a logs.csv: as a run wrote it, now or in 2019, or as a spreadsheet saved it."""

import csv
import itertools
import math
import re
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from torchbeast.errors import UsageError

Columns = dict[str, np.typing.NDArray[np.float64]]

# The line that names the columns, and its separator.
_HEADER = re.compile(r'(?i)(?:^|[,;\t|])[#" ]*(?:_time|step)[" ]*([,;\t|])')
_MISSING = ("", "none", "null", "na", "n/a", "#n/a", "#num!")


def read_log(path: Path, wanted: Collection[str]) -> tuple[Columns, list[str]]:
    """Returns those of `wanted` that it has, each [rows] with NaN for gaps, and all its names."""
    rows = _read_rows(path)
    _, separator, header = next(rows, (0, "", []))
    if not header:
        raise UsageError(
            f"{path} has no line that names the columns, such as step. "
            "If a spreadsheet saved it, save it as CSV in UTF-8."
        )
    names = _with_later_names(_as_names(header), path.with_name("fields.csv"))
    by_lower_case = {name.lower(): at for at, name in enumerate(names)}
    places = {name: names.index(name) for name in wanted if name in names}
    places = {name: by_lower_case[name] for name in wanted if name in by_lower_case} | places
    values: dict[str, list[float]] = {name: [] for name in places}
    for line, _, cells in rows:
        # Logs that were joined repeat the header.
        if cells[0].startswith("#") or cells == header:
            continue
        for name, at in places.items():
            text = cells[at].strip() if at < len(cells) else ""
            try:
                values[name].append(_as_number(text, separator, is_count=name == "step"))
            except ValueError:
                raise UsageError(
                    f"{path}, line {line}: {name} is {text[:40]!r}. Plot a column of plain "
                    "numbers, with no units and no separators of thousands."
                ) from None
    return {name: np.array(column) for name, column in values.items()}, names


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
    return names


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
