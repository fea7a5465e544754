"""meta.json: what was run, when, where and with which settings."""

import json
import os
import subprocess
from datetime import datetime
from pathlib import Path
from typing import Any

from torchbeast.errors import UsageError
from torchbeast.files import replace_atomically
from torchbeast.runs import formats
from torchbeast.runs.formats import check_format_version, with_later_settings
from torchbeast.settings.changes import Changes
from torchbeast.settings.config import Config

FORMAT_VERSION = 1

# Any other variable may hold a secret.
_RECORDED_VARIABLES = ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "TORCHBEAST_NATIVE_GRPC")
_GIT_SECONDS = 5


def read_metadata(path: Path) -> dict[str, Any]:
    try:
        metadata = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(
            f"{path} cannot be read ({error}). Repair it, or start a new run with another --xpid."
        ) from None
    if formats.is_metadata(metadata):
        metadata = formats.upgrade_metadata(metadata)
    else:
        check_format_version(path, metadata, FORMAT_VERSION)
    return metadata | {"args": with_later_settings(metadata.get("args", {}))}


def write_metadata(path: Path, metadata: dict[str, Any]) -> None:
    # Not `sort_keys`: an env may depend on the order of a dict among its arguments.
    ordered = dict(sorted((metadata | {"args": dict(sorted(metadata["args"].items()))}).items()))
    with replace_atomically(path) as file:
        file.write(json.dumps(ordered, indent=4).encode())


def starting_metadata(
    config: Config, earlier: dict[str, Any], step: int, changes: Changes, date: str
) -> dict[str, Any]:
    """For a run that starts at `step`. `earlier` is the metadata of the run that it resumes."""
    start, settings = describe_start() | {"date_start": date}, config.model_dump(mode="json")
    if settings["env_options"] != earlier.get("args", {}).get("env_options"):
        start["env_options"] = settings["env_options"]
    # An older checkpoint may have been put back since.
    history = [it | {"step": min(step, it["step"])} for it in earlier.get("changes", ())]
    history += [{"step": step, "date": start["date_start"], "settings": changes}] * bool(changes)
    return (
        earlier
        | start
        | {
            "format_version": FORMAT_VERSION,
            "xpid": config.xpid,
            "args": settings,
            "changes": history if step else [],
            "resumes": count_resumes(earlier),
            "date_start": earlier.get("date_start", start["date_start"]),
        }
    )


def describe_start() -> dict[str, Any]:
    return {
        "date_start": now(),
        "date_end": None,
        "successful": False,
        "env": {name: os.environ[name] for name in _RECORDED_VARIABLES if name in os.environ},
        "git": _git_state(),
        "slurm": _slurm_state(),
    }


def count_resumes(earlier: dict[str, Any]) -> int:
    """Including the resume of the run that `earlier` describes, if it is not {}."""
    return earlier.get("resumes", 0) + 1 if earlier else 0


def now() -> str:
    return datetime.now().strftime("%Y-%m-%d %H:%M:%S.%f")


def _git_state() -> dict[str, Any] | None:
    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", *arguments]
        output = subprocess.check_output(command, stderr=subprocess.DEVNULL, timeout=_GIT_SECONDS)
        return os.fsdecode(output).strip()

    try:
        return {
            "commit": git("rev-parse", "HEAD"),
            "branch": git("branch", "--show-current") or None,
            "is_dirty": bool(git("status", "--porcelain", "--untracked-files=no")),
            "path": git("rev-parse", "--absolute-git-dir"),
        }
    except (OSError, subprocess.SubprocessError):  # No git, or not in a repository.
        return None


def _slurm_state() -> dict[str, str] | None:
    if "SLURM_JOB_ID" not in os.environ:
        return None
    return {
        name.removeprefix("SLURM_").removeprefix("SLURMD_").lower(): value
        for name, value in os.environ.items()
        # The first is a credential, and the second repeats what `sbatch --export` was given.
        if name.startswith("SLURM") and name not in ("SLURM_JWT", "SLURM_EXPORT_ENV")
    }
