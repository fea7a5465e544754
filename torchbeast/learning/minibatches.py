"""The parts of a rollout on which one update takes its optimiser steps."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from torchbeast.agents.data import Rollout


def minibatches(rollout: "Rollout", epochs: int, count: int, is_alone: bool) -> Iterator["Rollout"]:
    """Whole columns, so that traces and recurrent state stay intact, dealt anew in each epoch.

    With fewer columns than `count`, each is a minibatch. One of several learners then repeats
    them, because all must take equally many steps.
    """
    width = len(rollout.env_id)
    for _ in range(epochs):
        parts = [rollout]
        if min(width, count) > 1:
            order = torch.randperm(width, device=rollout.env_id.device)
            parts = list(map(rollout.columns, order.tensor_split(min(width, count))))
        yield from (parts[at % len(parts)] for at in range(len(parts) if is_alone else count))
