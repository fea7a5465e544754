"""logs.csv and fields.csv, in the layout of the 2019 TorchBeast."""

import csv
import io
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

ROLLED_BACK = "logs.rolled_back.csv"
_MAX_UNWRITTEN_BYTES = 2**26


class LogFiles:
    """Appends rows. Their first column after `_tick` and `_time` must be `step`."""

    def __init__(self, directory: Path, step: int) -> None:
        """Goes on from `step`, so that the log's steps never run backwards."""
        self._logs = directory / "logs.csv"
        self._fields = directory / "fields.csv"
        self._tick = self._roll_back_to(step)
        self._columns = self._read_columns()
        self._unwritten = {self._fields: bytearray(), self._logs: bytearray()}
        self.error: OSError | None = None  # Why they are unwritten.

    def write(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the row as it was written."""
        row = {"_tick": self._tick, "_time": time.time(), **values}
        if new_columns := [name for name in row if name not in self._columns]:
            self._columns += new_columns
            self._unwritten[self._fields] += _csv_line(self._columns)
        header = b"# " + _csv_line(self._columns, "\n") if self._tick == 0 else b""
        if len(self._unwritten[self._logs]) < _MAX_UNWRITTEN_BYTES:
            cells = (row.get(name, "") for name in self._columns)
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
        if not self._fields.exists():
            return []
        with self._fields.open(newline="", encoding="utf-8-sig") as file:
            return max(csv.reader(file), key=len, default=[])

    def _roll_back_to(self, step: int) -> int:
        """Moves aside what a killed run logged after its checkpoint. Returns the next tick."""
        if not self._logs.exists():
            return 0
        tick = kept_bytes = 0
        with self._logs.open("r+b") as file:
            for line in file:
                cells = line.split(b",", 3)
                if len(cells) == 4 and cells[0].isdigit() and cells[2].isdigit():
                    if int(cells[2]) > step or not line.endswith(b"\n"):
                        break
                    tick, kept_bytes = int(cells[0]) + 1, file.tell()
            file.seek(kept_bytes)
            if (rest := file.read()).strip():
                _append(self._logs.with_name(ROLLED_BACK), rest.rstrip() + b"\r\n")
            file.truncate(kept_bytes)
        return tick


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
