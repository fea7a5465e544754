"""Reads the text files that users name, writes files atomically, and makes files in memory."""

import contextlib
import ctypes
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from torchbeast.errors import SaveError, UsageError

MAX_CHARACTERS = 2**20

_MFD_CLOEXEC = 1


def read_text(name: str, flag: str) -> str:
    try:
        with Path(name).expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except OSError as error:
        raise UsageError(f"{flag} {name}: {error.strerror}. Fix the path.") from None
    except UnicodeError:
        raise UsageError(f"{flag} {name} is not UTF-8 text. Save it as that.") from None
    if len(text) > MAX_CHARACTERS:
        raise UsageError(f"{flag} {name} is over 1 MiB. Fix the path.")
    return text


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


def create_memory_file(label: str) -> int:
    """Returns its descriptor. conda-forge's Python is built without os.memfd_create."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(label.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return descriptor
