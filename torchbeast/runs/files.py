"""What the files of a run share: atomic writes, and a format version."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from torchbeast.errors import UsageError


@contextlib.contextmanager
def replace_atomically(path: Path) -> Iterator[BinaryIO]:
    """A crash leaves either the old file or the whole new one."""
    # The run's lock makes a fixed name safe, and the next write cleans up after a kill.
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def check_format_version(path: Path, contents: Any, newest: int) -> None:
    version = contents.get("format_version") if isinstance(contents, dict) else None
    if not isinstance(version, int):
        raise UsageError(
            f"{path} has no format_version, so this torchbeast did not write it. "
            "Start a new run with another --xpid."
        )
    if version > newest:
        raise UsageError(
            f"{path} has format version {version}, and this torchbeast reads up to {newest}. "
            "Upgrade torchbeast."
        )
