"""Keeps a copy of a run on each disk of its learners, so that any host may be lost.

On each disk one rank holds the directory and writes to it as rank 0 does. At a start, all get the
files of the copy that has come furthest.
"""

import contextlib
import hashlib
import json
import os
import re
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from torchbeast.collective.group import Group, gather_json
from torchbeast.collective.meeting import Meeting, is_restarted, who_has_what
from torchbeast.errors import UsageError
from torchbeast.files import replace_atomically
from torchbeast.runs import lease
from torchbeast.runs.checkpoints import load_checkpoint, set_aside
from torchbeast.runs.directory import (
    BEST,
    CHECKPOINT,
    MESSAGES,
    METADATA,
    RECENT,
    SNAPSHOTS,
    RunDirectory,
    expand,
)
from torchbeast.runs.log_files import ROLLED_BACK
from torchbeast.runs.metadata import read_metadata
from torchbeast.runs.trackers import FOLDER as EVENTS

# model.tar is last, so that a copy which was cut short never counts as the newest.
_FILES = METADATA, "fields.csv", "logs.csv", ROLLED_BACK, MESSAGES, BEST, CHECKPOINT
_SNAPSHOT = re.compile(rf"{SNAPSHOTS}/step-\d+\.tar")
_CHUNK_BYTES = 2**26
_OF_THE_TASK = "env", "env_kwargs", "agent", "agent_kwargs"
# Between the ranks, which all find a dead holder's lease at the same moment.
_STAGGER_SECONDS = 0.05


class Opened(NamedTuple):
    """The run directory on this rank's disk."""

    directory: RunDirectory | None  # Unless another rank holds it, or none can.
    xpid: str
    path: Path
    warnings: list[str]


def find_newest(savedir: str, xpid: str, meeting: Meeting) -> tuple[int, str]:
    """The lowest rank that sees the newest checkpoint, or 0, and the run's own name."""
    if xpid == "latest":
        xpid = meeting.exchange((expand(savedir) / xpid).resolve().name)[0]
    folder, ours = expand(savedir) / xpid, None
    with contextlib.suppress(OSError):
        if (folder / CHECKPOINT).exists():
            saved, about = load_checkpoint(folder / CHECKPOINT), _metadata_in(folder)
            counters = saved["counters"]
            progress = [counters["steps"], counters.get("updates", 0), about.get("resumes", 0)]
            task = json.dumps([saved["flags"].get(name) for name in _OF_THE_TASK])
            ours = {"progress": progress, "began": about.get("date_start"), "task": task}
    held = meeting.exchange(ours)
    beginnings = [it and it["began"] for it in held]
    # A host of the job may have begun the run anew while those that had it were away.
    is_begun_twice = is_restarted() and len({it["task"] for it in held if it}) == 1
    if len(set(beginnings) - {None}) > 1 and not is_begun_twice:
        found = who_has_what([f"one of {it}" if it else "none" for it in beginnings])
        raise UsageError(
            f"The ranks' disks hold different runs named {xpid}: {found}. "
            "Move the wrong one away, or choose another --xpid."
        )
    progress_by_rank: list[list[int]] = [it["progress"] if it else [] for it in held]
    return progress_by_rank.index(max(progress_by_rank)), xpid


def open_on_each_disk(
    savedir: str, given_xpid: str | None, meeting: Meeting, parts: contextlib.ExitStack
) -> Opened:
    """All ranks call it, and hold their directories until `parts` closes."""

    def hold(xpid: str | None) -> RunDirectory:
        directory = RunDirectory(savedir, xpid, has_lost_holder=is_restarted())
        return parts.enter_context(contextlib.closing(directory))

    if meeting.rank == 0:
        directory = hold(given_xpid)
        # Whoever can make this file is the first to see its disk. If it stays, a start removes it.
        marker = directory.path / f".{secrets.token_hex(8)}.partial"
        if meeting.size > 1:
            marker.touch()
            meeting.exchange([directory.xpid, marker.name])
            meeting.exchange(None)
            marker.unlink()
        return Opened(directory, directory.xpid, directory.path, [])
    xpid, name = meeting.exchange(None)[0]
    path = (expand(savedir) / xpid).resolve()
    is_first, warnings = False, []
    try:
        path.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            (path / name).touch(exist_ok=False)
            is_first = True
    except OSError as error:
        warnings.append(f"Rank {meeting.rank} keeps no copy of the run: {error}.")
    meeting.exchange(None)
    if is_first:
        (path / name).unlink()
    # A name that rank 0 has made up may be that of another run here.
    if not is_first or (given_xpid is None and (path / CHECKPOINT).exists()):
        return Opened(None, xpid, path, warnings)
    return Opened(hold(xpid), xpid, path, warnings)


def copy_newest(opened: Opened, source: int, learners: Group) -> list[str]:
    """Each rank that holds a directory gets those files of `source`'s that differ.

    All ranks call it. Returns warnings.
    """
    folder, is_source = opened.path, learners.rank == source
    if sum(gather_json(learners, bool(opened.directory))) == 1 and source == 0:
        return []
    began, warnings = _metadata_in(folder).get("date_start"), []
    if gather_json(learners, began)[source] != began and began and opened.directory:
        aside = set_aside(
            folder,
            [*_FILES[::-1], RECENT, SNAPSHOTS, EVENTS],
        )
        warnings.append(
            f"Rank {learners.rank} had another start of this run. It is now in {aside}."
        )
    ours = {name: _describe(folder / name) for name in _names_in(folder) * is_source}
    for name, about in gather_json(learners, ours)[source].items():
        if name not in _FILES and not _SNAPSHOT.fullmatch(name):
            raise UsageError(f"Rank {source} offers {name!r}. Give all ranks the same torchbeast.")
        path = folder / name
        is_wanted = bool(opened.directory) and (not path.exists() or _describe(path) != about)
        if any(gather_json(learners, is_wanted)):
            chunks = _broadcast(path, about[0], source, learners)
            with contextlib.ExitStack() as stack:
                if is_wanted:
                    path.parent.mkdir(exist_ok=True)
                    file = stack.enter_context(replace_atomically(path))
                for chunk in chunks:
                    if is_wanted:
                        file.write(chunk)
    return warnings


def take_over(opened: Opened, savedir: str, rank: int) -> RunDirectory | None:
    """After a failure: this rank's directory, if the rank that held it died without saving."""
    time.sleep(_STAGGER_SECONDS * rank)
    with contextlib.suppress(OSError, UsageError):  # Such as that the holder is alive.
        if (opened.path / lease.NAME).exists():
            directory = RunDirectory(savedir, opened.xpid)
            if directory.lease.was_abandoned:
                return directory
            directory.close()
    return None


def _metadata_in(folder: Path) -> dict[str, Any]:
    return read_metadata(folder / METADATA) if os.path.exists(folder / METADATA) else {}  # noqa: PTH110


def _names_in(folder: Path) -> list[str]:
    snapshots = (f"{SNAPSHOTS}/{path.name}" for path in (folder / SNAPSHOTS).glob("*"))
    names = [*filter(_SNAPSHOT.fullmatch, snapshots), *_FILES]
    return [name for name in names if (folder / name).exists()]


def _describe(path: Path) -> list[Any]:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        return [file.tell(), digest]


def _broadcast(path: Path, size: int, source: int, learners: Group) -> Iterator[bytes]:
    for start in range(0, size, _CHUNK_BYTES):
        count = min(_CHUNK_BYTES, size - start)
        chunk = torch.empty(count, dtype=torch.uint8)
        if learners.rank == source:
            chunk = torch.from_numpy(np.fromfile(path, np.uint8, count, offset=start))
        yield learners.broadcast(chunk, source).numpy().tobytes()
