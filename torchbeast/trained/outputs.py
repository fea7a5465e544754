"""What a command checks before it does its work: the file to write, and the package for it."""

import importlib.util
import os
from collections.abc import Collection
from pathlib import Path

from torchbeast.errors import UsageError


def check_output(name: str | Path, flag: str, suffixes: Collection[str]) -> Path:
    """Returns the absolute path, whose folder then exists."""
    path = Path(name).expanduser().absolute()
    if path.suffix.lower() not in suffixes:
        raise UsageError(f"{flag} {name}: end the name in {' or '.join(suffixes)}.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot make {path.parent}: {error.strerror}. Change {flag}.") from None
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise UsageError(f"Cannot write {path}. Give {flag} another path.")
    return path


def require(package: str, needed_by: str) -> None:
    if not importlib.util.find_spec(package.replace("-", "_")):
        raise UsageError(f"{needed_by} needs the package {package}: pip install {package}")
