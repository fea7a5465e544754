"""SAVEDIR/XPID: finding it, making it and holding it."""

import contextlib
import itertools
import os
import time
from pathlib import Path
from typing import Any

from torchbeast.errors import UsageError, did_you_mean
from torchbeast.runs.lease import Lease
from torchbeast.runs.metadata import read_metadata
from torchbeast.settings.config import OLD_SAVEDIR, Config

CHECKPOINT = "model.tar"
BEST = "best.tar"
RECENT = "checkpoints"
SNAPSHOTS = "snapshots"
METADATA = "meta.json"
DIVERGED = "diverged.tar"
MESSAGES = "out.log"


def expand(savedir: str) -> Path:
    return Path(os.path.expandvars(savedir)).expanduser()


def with_old_savedir(given: Config) -> Config:
    """A run that is only under the 2019 default --savedir goes on there."""
    if given.xpid is None or "savedir" in given.model_fields_set:
        return given
    is_new, is_old = (
        os.access(expand(at) / given.xpid, os.F_OK) for at in (given.savedir, OLD_SAVEDIR)
    )
    return given.model_copy(update={"savedir": OLD_SAVEDIR}) if is_old and not is_new else given


def point_latest_at(run_dir: Path, savedir: Path) -> None:
    link = savedir / "latest"
    # A convenience: another run may win the race, and some file systems have no links.
    with contextlib.suppress(OSError):
        if link.is_symlink():
            link.unlink()
        link.symlink_to(run_dir)


def places_of(run: str, savedir: str) -> list[Path]:
    """Where a path or an xpid may lead, in the order to try."""
    return [expand(run), expand(savedir) / run, expand(OLD_SAVEDIR) / run]


def find_checkpoint(run: str, savedir: str) -> Path:
    """`run` is a checkpoint, a run directory, or the name of one in `savedir`."""
    for path in places_of(run, savedir):
        for candidate in (path, path / CHECKPOINT):
            if os.path.isfile(candidate):  # noqa: PTH113
                return candidate
    raise UsageError(
        f"There is no checkpoint at {run}, here or in {savedir}. Give a run directory that has a "
        f"{CHECKPOINT}."
    )


def settings_of(run: str, savedir: str) -> dict[str, Any]:
    """The checkpoint's own: a meta.json beside it may be of another run, or a later start."""
    # Only --init_from, and a run that has lost its meta.json, need torch before the envs start.
    from torchbeast.runs.checkpoints import load_checkpoint

    return load_checkpoint(find_checkpoint(run, savedir))["flags"]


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
    folder = expand(savedir) / xpid
    if (folder / METADATA).exists():
        return read_metadata(folder / METADATA)
    return {"args": settings_of(str(folder), savedir)}


def refuse_mistyped_xpid(savedir: str, xpid: str, is_alone: bool) -> None:
    """For a name with no run and no env. 2019 scripts start the default env so, with more flags."""
    default = Config().env
    others = []
    for metadata in expand(savedir).glob(f"*/{METADATA}"):
        with contextlib.suppress(UsageError):
            if is_alone or read_metadata(metadata)["args"].get("env", default) != default:
                others.append(metadata.parent.name)
    if (hint := did_you_mean(xpid, others)) or is_alone:
        raise UsageError(
            f"There is no run {xpid} in {savedir} to resume.{hint} To start one, give --env."
        )


class RunDirectory:
    """Makes the directory if need be, and keeps other runs out of it until `close`."""

    def __init__(self, savedir: str, xpid: str | None, has_lost_holder: bool = False) -> None:
        self._savedir = expand(savedir)
        try:
            self._savedir.mkdir(parents=True, exist_ok=True)
            self.xpid = xpid or self._claim_new_name()
            self.path = (self._savedir / self.xpid).resolve()
            self.path.mkdir(parents=True, exist_ok=True)
            self.lease = Lease(self.path, has_lost_holder)
        except OSError as error:
            raise UsageError(
                f"Cannot write to {error.filename}: {error.strerror}. Change --savedir or --xpid."
            ) from None
        if self.xpid == "latest":
            self.xpid = self.path.name

    def mark_as_latest(self) -> None:
        point_latest_at(self.path, self._savedir)

    def close(self) -> None:
        self.lease.release()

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
