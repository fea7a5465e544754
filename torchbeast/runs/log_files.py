"""logs.csv and fields.csv, in the layout of the 2019 TorchBeast."""

import csv
import io
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

ROLLED_BACK = "logs.rolled_back.csv"
_MAX_UNWRITTEN_BYTES = 2**26


class LogFiles:
    """Appends rows."""

    def __init__(self, directory: Path, step: int | None) -> None:
        """Goes on from `step`, if given, which must be the first column after `_time`."""
        self._logs = directory / "logs.csv"
        self._fields = directory / "fields.csv"
        self._unwritten = {self._fields: bytearray(), self._logs: bytearray()}
        self.columns = self._read_columns()
        self._tick = self._roll_back_to(step)
        self.error: OSError | None = None  # Why they are unwritten.

    def write(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the row as it was written."""
        row = {"_tick": self._tick, "_time": time.time()}
        row |= {name: value for name, value in values.items() if name not in row}
        if new_columns := [name for name in row if name not in self.columns]:
            self.columns += new_columns
            self._unwritten[self._fields] += _csv_line(self.columns)
        header = b"# " + _csv_line(self.columns, "\n") if self._tick == 0 else b""
        if len(self._unwritten[self._logs]) < _MAX_UNWRITTEN_BYTES:
            cells = (row.get(name, "") for name in self.columns)
            self._unwritten[self._logs] += header + _csv_line(cells)
        self._tick += 1
        self._flush()
        return row

    def _flush(self) -> None:
        self.error = None
        for path, data in self._unwritten.items():
            try:
                _append(path, data)
            except OSError as error:
                self.error = OSError(error.errno, error.strerror, str(path))
                return
            data.clear()

    def _read_columns(self) -> list[str]:
        if columns := max(_read_rows(self._fields), key=len, default=[]):
            return columns
        # A 2019 run that was killed left fields.csv empty.
        header = next(_read_rows(self._logs), [""])
        if header[:1] != ["# _tick"]:
            return []
        self._unwritten[self._fields] += _csv_line(columns := ["_tick", *header[1:]])
        return columns

    def _roll_back_to(self, step: int | None) -> int:
        """Moves aside what a killed run logged after its checkpoint. Returns the next tick."""
        if not self._logs.exists():
            return 0
        tick = kept_bytes = 0
        with self._logs.open("r+b") as file:
            for line in file:
                cells = line.split(b",", 3)
                if len(cells) > 1 and cells[0].isdigit():
                    has_step = step is not None and len(cells) == 4 and cells[2].isdigit()
                    if (has_step and int(cells[2]) > (step or 0)) or not line.endswith(b"\n"):
                        break
                    tick, kept_bytes = int(cells[0]) + 1, file.tell()
            if step is None:
                # A cell may hold line breaks, so nothing is cut. Half a row is only ended.
                if file.tell() and not line.endswith(b"\n"):
                    file.write(b"\r\n")
                return tick
            file.seek(kept_bytes)
            if (rest := file.read()).strip():
                _append(self._logs.with_name(ROLLED_BACK), rest.rstrip() + b"\r\n")
            file.truncate(kept_bytes)
        return tick


def _read_rows(path: Path) -> Iterator[list[str]]:
    if path.exists():
        with path.open(newline="", encoding="utf-8-sig") as file:
            yield from csv.reader(file)


def _csv_line(cells: Iterable[Any], ending: str = "\r\n") -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator=ending).writerow(cells)
    return text.getvalue().encode()


def _append(path: Path, data: bytes | bytearray) -> None:
    """All of `data` or none: a full disk must not leave half a row."""
    if not data:
        return
    with path.open("ab", buffering=0) as file:
        start, written = file.tell(), 0
        try:
            while written < len(data):
                written += file.write(data[written:])
        except OSError:
            file.truncate(start)
            raise
