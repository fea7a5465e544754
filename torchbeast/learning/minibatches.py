"""The parts of a rollout on which one update takes its optimiser steps."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from torchbeast.errors import UsageError

if TYPE_CHECKING:
    from torchbeast.agents.data import Rollout


def minibatches(rollout: "Rollout", epochs: int, count: int) -> Iterator["Rollout"]:
    """Whole columns, so that traces and recurrent state stay intact, dealt anew in each epoch."""
    width = len(rollout.env_id)
    if width < count and count > 1:
        raise UsageError(f"A rollout of {width} columns cannot make {count} --minibatches.")
    for _ in range(epochs):
        if count == 1:
            yield rollout
        else:
            order = torch.randperm(width, device=rollout.env_id.device)
            yield from map(rollout.columns, order.tensor_split(count))
