"""What the files of a run share: atomic writes, and a format version."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from torchbeast.errors import SaveError, UsageError


@contextlib.contextmanager
def replace_atomically(path: Path) -> Iterator[BinaryIO]:
    """A crash leaves either the old file or the whole new one. Raises SaveError."""
    # The run's lock makes a fixed name safe.
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    # torch.save wraps what a file raises.
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise SaveError(
            f"Cannot write {path}: {cause.strerror}. What was saved before is intact. Make room."
        ) from None
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_files(folder: Path) -> None:
    """Those that a kill left."""
    for partial in folder.glob(".*.partial"):
        partial.unlink()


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
