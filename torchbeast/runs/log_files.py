"""Writes and reads logs.csv and fields.csv, in the layout of the 2019 TorchBeast.

A log that a spreadsheet has saved can be read too.
"""

import csv
import io
import itertools
import math
import re
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torchbeast.errors import UsageError
from torchbeast.files import replace_atomically, save_error

# The line that names the columns, and its separator.
_HEADER = re.compile(r'(?i)(?:^|[,;\t|])[#" ]*(?:_time|step)[" ]*([,;\t|])')
# As a spreadsheet's formats show one.
_NEGATIVE = re.compile(r"^(?:\N{MINUS SIGN}(.+)|\(([\d.]+)\)|([\d.,]+)-)$")
_MISSING = ("", "none", "null", "na", "n/a", "#n/a", "#num!")

ROLLED_BACK = "logs.rolled_back.csv"
_MAX_UNWRITTEN_BYTES = 2**26
_FIRST_COLUMNS = ["_tick", "_time", "step"]
_ROW_START = re.compile(rb'(\d+),(?:"[^"]*"|[^,"]*),(\d+)[,\r\n]')
_DECIMAL_COMMA = re.compile(r"(?i)[-+]?\d+,\d+(e[-+]?\d+)?")


class Table(NamedTuple):
    """The names and cells of a logs.csv."""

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


class LogFiles:
    """Appends rows. The first line of logs.csv names every column."""

    def __init__(self, directory: Path, step: int | None) -> None:
        """Goes on from `step`. With None it is as in 2019: all rows and the first line stay."""
        self._logs = directory / "logs.csv"
        self._fields = directory / "fields.csv"
        self._unwritten = {self._fields: bytearray(), self._logs: bytearray()}
        self.error: OSError | None = None  # Why they are unwritten.
        self.columns = read_fields(self._fields)
        self._tick = self._num_named = 0
        self._renews_header = step is not None
        if self._logs.exists() and self._logs.stat().st_size:
            self._take_over(step)

    def write(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the row as it was written."""
        row = {"_tick": self._tick, "_time": time.time()}
        row |= {name: value for name, value in values.items() if name not in row}
        if new_columns := [name for name in row if name not in self.columns]:
            self.columns += new_columns
            self._unwritten[self._fields] += _csv_line(self.columns)
        if len(self._unwritten[self._logs]) < _MAX_UNWRITTEN_BYTES:
            self._unwritten[self._logs] += _csv_line(row.get(name, "") for name in self.columns)
        self._tick += 1
        self.error = None
        try:
            self._flush()
        except OSError as error:
            self.error = error
        return row

    def _flush(self) -> None:
        # First, because a reader who finds logs.csv goes on to look for its columns here.
        self._append_unwritten(self._fields)
        if self._num_named < len(self.columns) and (self._renews_header or not self._num_named):
            with replace_atomically(self._logs) as new:
                new.write(_header(self.columns))
                if self._num_named:
                    with self._logs.open("rb") as old:
                        old.readline()
                        shutil.copyfileobj(old, new)
            self._num_named = len(self.columns)
        self._append_unwritten(self._logs)

    def _append_unwritten(self, path: Path) -> None:
        _append(path, self._unwritten[path])
        self._unwritten[path].clear()

    def _take_over(self, step: int | None) -> None:
        if step == 0:
            # No checkpoint stands behind any of it, so it need not even be a log.
            self._set_aside(self._logs.read_bytes(), 0)
            return
        if step is None:
            self._go_on_after_any_rows()
        elif not self._roll_back_to(step):
            self._rewrite_as_ours()
            self._roll_back_to(step)
        # A 2019 run that was killed left fields.csv empty, and a spreadsheet may have saved it.
        lines = self._fields.read_bytes().splitlines() if self._fields.exists() else []
        if lines[-1:] != [_csv_line(self.columns, "")]:
            with replace_atomically(self._fields) as file:
                file.write(_csv_line(self.columns))

    def _go_on_after_any_rows(self) -> None:
        """A cell may hold line breaks, so nothing is cut. Half a row is only ended."""
        with self._logs.open("r+b") as file:
            line = file.readline()
            if not self.columns:
                self._read_header(line)
            self._num_named = len(self.columns)
            for line in file:
                if found := re.match(rb"(\d+),", line):
                    self._tick = int(found[1]) + 1
            file.write(b"" if line.endswith(b"\n") else b"\r\n")

    def _roll_back_to(self, step: int) -> bool:
        """Moves aside what a killed run logged after its checkpoint.

        Returns False, having changed nothing, if the file is not as we write it.
        """
        tick, kept_bytes = 0, None
        with self._logs.open("rb") as file:
            if not self._read_header(file.readline()) or self.columns[:3] != _FIRST_COLUMNS:
                return False
            position, last_tick = file.tell(), -1
            for line in file:
                found = _ROW_START.match(line)
                # A kill may leave half of the last row.
                is_half = not line.endswith(b"\n") and (not found or int(found[2]) > step)
                if not is_half and not (found and line[-1:] == b"\n" and int(found[1]) > last_tick):
                    return False
                if kept_bytes is None and (not found or int(found[2]) > step):
                    tick, kept_bytes = last_tick + 1, position
                position, last_tick = position + len(line), int(found[1]) if found else last_tick
            self._tick = last_tick + 1 if kept_bytes is None else tick
            if kept_bytes is not None:
                file.seek(kept_bytes)
                self._set_aside(file.read(), kept_bytes)
        return True

    def _read_header(self, line: bytes) -> bool:
        first = line.decode(errors="replace").removeprefix("# ").splitlines()[:1]
        names = next(csv.reader(first), [])
        if self.columns[: len(names)] != names:
            self.columns = names
        self._num_named = len(names)
        is_tidy = all(name and name == name.strip() for name in names)
        return is_tidy and line.rstrip(b"\r\n") == _header(names).rstrip(b"\n")

    def _rewrite_as_ours(self) -> None:
        names, separator, rows = read_table(self._logs)
        if "step" not in names:
            raise UsageError(f"{self._logs} has no column step. Restore it from a copy.")
        self.columns = list(dict.fromkeys([*_FIRST_COLUMNS, *filter(None, names)]))
        found = []
        for line, cells in rows:
            row = {name: cell.strip() for name, cell in zip(names, cells, strict=False)}
            step, tick = (
                as_number(row.get(name, ""), name, line, separator, self._logs)
                for name in ("step", "_tick")
            )
            is_row = 0 <= step < math.inf
            if any(map(str.strip, cells[len(names) :])) or (any(row.values()) and not is_row):
                raise UsageError(
                    f"{self._logs}, line {line}, is no row of a log: it lacks a step, or has "
                    "more cells than there are columns. Delete it, or restore the file from a copy."
                )
            if is_row:
                row = {name: _with_decimal_point(cell) for name, cell in row.items()}
                row["step"] = f"{step:.0f}"
                found.append((step if math.isnan(tick) else tick, row))
        with replace_atomically(self._logs) as file:
            file.write(_header(self.columns))
            # A spreadsheet may have sorted them.
            for tick, (_, row) in enumerate(sorted(found, key=lambda pair: pair[0])):
                file.write(_csv_line([tick, *(row.get(name, "") for name in self.columns[1:])]))

    def _set_aside(self, rows: bytes, kept_bytes: int) -> None:
        _append(self._logs.with_name(ROLLED_BACK), rows.rstrip() + b"\r\n")
        with self._logs.open("r+b") as file:
            file.truncate(kept_bytes)


def _with_decimal_point(cell: str) -> str:
    """And on one line, as a row must be."""
    return cell.replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell) else " ".join(cell.splitlines())


def _header(columns: Iterable[str]) -> bytes:
    return b"# " + _csv_line(columns, "\n")


def _csv_line(cells: Iterable[Any], ending: str = "\r\n") -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator=ending).writerow(cells)
    return text.getvalue().encode()


def _append(path: Path, data: bytes | bytearray) -> None:
    """All of `data` or none: a full disk must not leave half a row."""
    if not data:
        return
    try:
        with path.open("ab", buffering=0) as file:
            start, written = file.tell(), 0
            try:
                while written < len(data):
                    written += file.write(data[written:])
            except OSError:
                file.truncate(start)
                raise
    except OSError as error:
        raise save_error(path, error) from None
