"""model.tar: tensors and plain Python values only, so that loading it runs no code."""

import io
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor, nn

from torchbeast.collective.group import Group
from torchbeast.config import Config
from torchbeast.errors import UsageError
from torchbeast.runs import of_2019
from torchbeast.runs.files import check_format_version, replace_atomically, with_later_settings

FORMAT_VERSION = 1


def save_checkpoint(path: Path, contents: Mapping[str, Any]) -> None:
    with replace_atomically(path) as file:
        torch.save({"format_version": FORMAT_VERSION, **_without_numpy_scalars(contents)}, file)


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
    with torch.serialization.safe_globals(of_2019.allowed_globals()):
        contents = torch.load(source, map_location="cpu", weights_only=True)
    if of_2019.is_checkpoint(contents):
        contents = of_2019.upgrade_checkpoint(contents)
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
