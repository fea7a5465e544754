"""What the files of a run share: atomic writes, and a format version."""

import contextlib
import errno
import os
from collections.abc import Iterator, Mapping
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
        raise save_error(path, cause) from None
    finally:
        partial.unlink(missing_ok=True)


def save_error(path: Path, cause: OSError) -> SaveError:
    is_full = cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    advice = (
        "Make room" if is_full else "Check that its folder exists, and that you may write there"
    )
    return SaveError(
        f"Cannot write {path}: {cause.strerror}. What was saved before is intact. {advice}."
    )


def remove_partial_files(folder: Path) -> None:
    """Those that a kill left."""
    for partial in folder.glob(".*.partial"):
        partial.unlink()


def with_later_settings(saved: Mapping[str, Any]) -> dict[str, Any]:
    """A run lacks the settings that came after it. For these, the default is not what it did."""
    return {"channels": "legacy", **saved}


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
