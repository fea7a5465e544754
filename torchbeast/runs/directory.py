"""SAVEDIR/XPID: finding it, making it and holding it."""

import contextlib
import fcntl
import itertools
import os
import time
from pathlib import Path
from typing import Any

from torchbeast.errors import UsageError
from torchbeast.runs.metadata import read_metadata

CHECKPOINT = "model.tar"
METADATA = "meta.json"
MESSAGES = "out.log"


def expand(savedir: str) -> Path:
    return Path(os.path.expandvars(savedir)).expanduser()


def resumed_metadata(savedir: str, xpid: str | None, names_env: bool) -> dict[str, Any]:
    """The metadata of the run that `xpid` resumes, or {}.

    A run that ended with no checkpoint keeps its settings only for a command that names no env.
    """
    needed = CHECKPOINT if names_env else METADATA
    if xpid is None or not any(
        os.path.exists(expand(savedir) / xpid / name)  # noqa: PTH110
        for name in (CHECKPOINT, needed)
    ):
        return {}
    return read_metadata(expand(savedir) / xpid / METADATA)


class RunDirectory:
    """Makes the directory if need be, and keeps other runs out of it until `close`."""

    def __init__(self, savedir: str, xpid: str | None) -> None:
        self._savedir = expand(savedir)
        try:
            self._savedir.mkdir(parents=True, exist_ok=True)
            self.xpid = xpid or self._claim_new_name()
            self.path = (self._savedir / self.xpid).resolve()
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = (self.path / MESSAGES).open("a")
        except OSError as error:
            raise UsageError(
                f"Cannot write to {error.filename}: {error.strerror}. Change --savedir or --xpid."
            ) from None
        if self.xpid == "latest":
            self.xpid = self.path.name
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise UsageError(
                f"Another run is writing to {self.path}. Stop it, or choose another --xpid."
            ) from None
        except OSError:
            pass  # Some cluster file systems have no locks.

    def mark_as_latest(self) -> None:
        link = self._savedir / "latest"
        # A convenience: another run may win the race, and some file systems have no links.
        with contextlib.suppress(OSError):
            if link.is_symlink():
                link.unlink()
            link.symlink_to(self.path)

    def close(self) -> None:
        self._lock.close()

    def _claim_new_name(self) -> str:
        stem = time.strftime("torchbeast-%Y%m%d-%H%M%S")
        name = stem
        for attempt in itertools.count(2):
            try:
                (self._savedir / name).mkdir()
                break
            except FileExistsError:
                name = f"{stem}-{attempt}"
        return name
