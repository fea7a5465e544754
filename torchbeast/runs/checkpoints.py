"""model.tar: tensors and plain Python values only, so that loading it runs no code."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from torchbeast.errors import UsageError
from torchbeast.runs.files import check_format_version, replace_atomically

FORMAT_VERSION = 1


def save_checkpoint(path: Path, contents: Mapping[str, Any]) -> None:
    with replace_atomically(path) as file:
        torch.save({"format_version": FORMAT_VERSION, **contents}, file)


def load_checkpoint(path: Path) -> dict[str, Any]:
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # What a damaged file raises depends on where the damage is.
        raise UsageError(
            f"{path} cannot be read ({type(error).__name__}). "
            "Restore it from a copy, or start a new run with another --xpid."
        ) from error
    check_format_version(path, contents, FORMAT_VERSION)
    return contents
