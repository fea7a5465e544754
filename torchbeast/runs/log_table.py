"""The names and cells of a logs.csv: as a run wrote it, now or in 2019, or as a spreadsheet did."""

import csv
import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from torchbeast.errors import UsageError

# The line that names the columns, and its separator.
_HEADER = re.compile(r'(?i)(?:^|[,;\t|])[#" ]*(?:_time|step)[" ]*([,;\t|])')
# As a spreadsheet's formats show one.
_NEGATIVE = re.compile(r"^(?:\N{MINUS SIGN}(.+)|\(([\d.]+)\)|([\d.,]+)-)$")
_MISSING = ("", "none", "null", "na", "n/a", "#n/a", "#num!")


class Table(NamedTuple):
    names: list[str]
    separator: str
    rows: Iterator[tuple[int, list[str]]]  # The number of each line, and its cells.


def read_table(path: Path) -> Table:
    rows = _read_rows(path)
    _, separator, header = next(rows, (0, "", []))
    if not header:
        raise UsageError(
            f"{path} has no line that names the columns, such as step. "
            "If a spreadsheet saved it, save it as CSV in UTF-8."
        )
    # Columns that a 1.0 or a 2019 run added after its first row are named only in fields.csv.
    names, every_name = _as_names(header), read_fields(path.with_name("fields.csv"))
    # Logs that were joined repeat the header.
    data = ((line, row) for line, _, row in rows if row != header and row[0][:1] != "#")
    is_same = list(map(_letters_of, every_name[: len(names)])) == list(map(_letters_of, names))
    return Table(every_name if is_same else names, separator, data)


def read_fields(path: Path) -> list[str]:
    rows = _read_rows(path) if path.exists() else ()
    return max((_as_names(cells) for *_, cells in rows), key=len, default=[])


def as_number(text: str, name: str, line: int, separator: str, path: Path) -> float:
    """NaN for a cell that is empty."""
    try:
        if text.lower() in _MISSING:
            return math.nan
        # A count such as 1.000 or 1,000 has been grouped, and other columns may have been too.
        if name == "step" and re.fullmatch(r"\d+[.,]\d{3}", text):
            raise ValueError
        signed = _NEGATIVE.sub(lambda found: f"-{found[found.lastindex or 0]}", text)
        # Spreadsheets that write decimal commas part cells with something else.
        return float(signed if separator == "," else signed.replace(",", "."))
    except ValueError:
        raise UsageError(
            f"{path}, line {line}: {name} is {text[:40]!r}. Use a column of plain numbers, "
            "with no units and no separators of thousands."
        ) from None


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


def _letters_of(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _as_names(cells: list[str]) -> list[str]:
    names = [cell.lstrip("#").strip(' "\xa0') for cell in cells]
    # A spreadsheet pads the header to the longest row.
    while names and not names[-1]:
        names.pop()
    # A user's columns may have capitals. If the log's own do, something changed the whole line.
    return names if "step" in names else [name.lower() for name in names]
