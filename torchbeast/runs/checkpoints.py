"""Writes, reads and keeps checkpoints, and gives their weights to an agent.

A checkpoint holds only tensors and plain Python values, so that loading it runs no code.
"""

import io
import math
import pickle
import re
import shutil
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor, nn

from torchbeast.collective.group import Group
from torchbeast.errors import UsageError
from torchbeast.files import remove_partial_files, replace_atomically
from torchbeast.runs import formats
from torchbeast.runs.directory import BEST, CHECKPOINT, RECENT, SNAPSHOTS
from torchbeast.runs.formats import check_format_version, with_later_settings
from torchbeast.settings.config import Config
from torchbeast.settings.saved_values import comparable

# Version 2 holds `policies` in place of one agent, or named `optimizers` in place of one.
FORMAT_VERSION = 2

# It measures the rewards of the other task.
_NEVER_COPIED = "normalizers.returns."
_MOST_NAMED = 20

EARLIER = "earlier"


def save_checkpoint(path: Path, contents: Mapping[str, Any]) -> None:
    version = FORMAT_VERSION if contents.keys() & {"policies", "optimizers"} else 1
    with replace_atomically(path) as file:
        torch.save({"format_version": version, **_without_numpy_scalars(contents)}, file)


def check_loadable(state: Mapping[str, Any]) -> None:
    """Refuses, before training, an agent's `state_dict` that a resume would refuse."""
    for name, value in state.items():
        if isinstance(value, Tensor):
            continue
        file = io.BytesIO()
        torch.save(_without_numpy_scalars(value), file)
        try:
            torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        except pickle.UnpicklingError as error:
            raise UsageError(
                f"The agent's {name} cannot go in a checkpoint ({_cause_of(error)}). "
                "Make it of tensors, numbers, strings, lists and dicts."
            ) from None


def share_checkpoint(path: Path, learners: Group) -> dict[str, Any] | None:
    """What rank 0 finds at `path`, if anything. The other ranks need not see its disk."""
    if learners.rank == 0:
        contents = load_checkpoint(path) if path.exists() else None
        if learners.size > 1:
            learners.broadcast(torch.tensor(path.stat().st_size if contents else 0))
            if contents:
                learners.broadcast(torch.from_numpy(np.fromfile(path, np.uint8)))
        return contents
    if size := int(learners.broadcast(torch.tensor(0))):
        data = learners.broadcast(torch.empty(size, dtype=torch.uint8))
        return _load(io.BytesIO(data.numpy()))
    return None


def load_checkpoint(path: Path) -> dict[str, Any]:
    try:
        contents = _load(path)
    except Exception as error:  # What a damaged file raises depends on where the damage is.
        raise UsageError(
            f"{path} cannot be read ({_cause_of(error)}). "
            "Restore it from a copy, such as one in checkpoints/, or start a new run."
        ) from error
    check_format_version(path, contents, FORMAT_VERSION)
    return contents


def _load(source: Path | io.BytesIO) -> Any:
    with torch.serialization.safe_globals(formats.allowed_globals()):
        contents = torch.load(source, map_location="cpu", weights_only=True)
    if formats.is_checkpoint(contents):
        contents = formats.upgrade_checkpoint(contents)
    if isinstance(contents, dict) and "flags" in contents:
        contents["flags"] = with_later_settings(contents["flags"])
    return contents


def restore_weights(agent: nn.Module, saved: Mapping[str, Any], path: Path, config: Config) -> None:
    try:
        agent.load_state_dict(saved["model_state_dict"])
    except RuntimeError as error:
        names = ("env", "env_kwargs", "agent", "agent_kwargs", "num_actions")
        before = Config().model_dump() | saved["flags"]
        now = config.model_dump(mode="json")
        changed = [f"--{name}" for name in names if now[name] != before[name]]
        raise UsageError(
            f"{path} does not fit this agent. Use the run's own {' and '.join(changed) or 'code'}, "
            f"or start a new run with --init_from. {' '.join(str(error).split())}"
        ) from None


def _without_numpy_scalars(nest: Any) -> Any:
    """A learning rate that was divided by np.sqrt(n) is one, and no checkpoint may hold it."""

    def plain(leaf: Any) -> Any:
        return leaf.item() if isinstance(leaf, np.generic) else leaf

    def holds_none(part: Any) -> bool:
        # Such parts stay as they are, so that a state_dict keeps its layers' versions.
        return not any(isinstance(leaf, np.generic) for leaf in optree.tree_leaves(part))

    return optree.tree_map(plain, nest, is_leaf=holds_none)


def _cause_of(error: Exception) -> str:
    refused = re.search(r"GLOBAL (\S+)", str(error))
    return f"it needs {refused[1]}" if refused else type(error).__name__


def copy_fitting_weights(agent: nn.Module, saved: Mapping[str, Any], path: Path) -> str:
    """Copies each layer that has the same name and shapes. Returns words for the log."""
    ours, theirs = agent.state_dict(), saved["model_state_dict"]

    def fits(name: str) -> bool:
        shapes = (getattr(state.get(name), "shape", None) for state in (ours, theirs))
        return name in theirs and len(set(shapes)) == 1 and not name.startswith(_NEVER_COPIED)

    def layer_of(name: str) -> str:
        return name.rpartition(".")[0] or name

    # A bias is of no use without its weight.
    new = dict.fromkeys(layer_of(name) for name in ours if not fits(name))
    copied = {name: theirs[name] for name in ours if layer_of(name) not in new}
    if not any(name in copied for name, _ in agent.named_parameters()):
        raise UsageError(
            f"--init_from: no layer of {path} fits this agent. Use that run's --network, --agent "
            "and --agent_kwargs."
        )
    agent.load_state_dict(copied, strict=False)
    unused = dict.fromkeys(
        layer_of(name) for name, it in theirs.items() if name not in ours and isinstance(it, Tensor)
    )
    words = f"Starting from the weights of {path}, at its step {saved['counters']['steps']}."
    for title, names in (("New layers", list(new)), ("Its layers that are left out", list(unused))):
        if names:
            more = f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
            words += f" {title}: {', '.join(names[:_MOST_NAMED])}{more}."
    return words


def set_aside(folder: Path, names: Sequence[str]) -> Path:
    """Moves any of these files of a run to a new folder in its directory, and returns that."""
    (aside := folder / EARLIER / f"{time.time():.3f}").mkdir(parents=True)
    for name in names:
        if (folder / name).exists():
            (folder / name).rename(aside / name)
    return aside


class Archive:
    """The checkpoints beside model.tar: the last few, and the best."""

    def __init__(self, folder: Path, keep: int) -> None:
        self._folder, self._keep = folder, keep
        remove_partial_files(folder / RECENT)
        remove_partial_files(folder / SNAPSHOTS)
        # Read from the file itself: after a kill, it may be newer than model.tar.
        best = load_checkpoint(folder / BEST) if (folder / BEST).exists() else {}
        self._best: dict[str, float] = best.get("score", {})
        self._best_flags: dict[str, Any] = best.get("flags", {})

    def set_aside_stale(self, flags: Mapping[str, Any]) -> str | None:
        """Moves what a run with these settings must not take for its own. Returns words for it."""
        if not (self._folder / CHECKPOINT).exists():
            names, why = [BEST, RECENT, SNAPSHOTS], "this run starts anew"
        elif _scoring(self._best_flags) != _scoring(flags):
            names, why = [BEST], "this run is now scored in another way"
        else:
            return None
        self._best = {}
        if not (names := [name for name in names if (self._folder / name).exists()]):
            return None
        return f"Moved {' and '.join(names)} to {set_aside(self._folder, names)}, as {why}."

    def keep_latest(self, step: int) -> None:
        """A copy, so that writing over model.tar by hand cannot change it."""
        if not self._keep:
            return
        (recent := self._folder / RECENT).mkdir(exist_ok=True)
        path = recent / f"step-{step}.tar"
        with (self._folder / CHECKPOINT).open("rb") as latest, replace_atomically(path) as copy:
            shutil.copyfileobj(latest, copy)
        steps = (found.stem.removeprefix("step-") for found in recent.glob("step-*.tar"))
        # Later ones are of a history that a restored model.tar has left, and stay.
        earlier = sorted(int(text) for text in steps if text.isdecimal() and int(text) <= step)
        for old in earlier[: -self._keep]:
            (recent / f"step-{old}.tar").unlink(missing_ok=True)

    def keep_if_best(self, column: str, score: float, contents: Mapping[str, Any]) -> None:
        if score > self._best.get(column, -math.inf):
            save_checkpoint(self._folder / BEST, {**contents, "score": {column: score}})
            self._best = {column: score}


def _scoring(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that two scores must share to be compared."""
    evaluation = ["eval_env_options", "eval_greedy", "eval_max_episode_steps"]
    own = evaluation if flags.get("eval_interval") else ["env_options"]
    names = "env", "env_kwargs", "self_play", "opponents", *own
    return {name: comparable(flags.get(name) or None) for name in names}
