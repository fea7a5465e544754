"""One optimiser step: loss, backward, allreduce, clip, step."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchbeast.collective.strategies.strategy import Outcome
from torchbeast.learning.compute import sleep_until_done


class Readings(NamedTuple):
    values: Mapping[str, float | None]  # None stands for the next element of `unread`.
    unread: Tensor | None
    may_have_stepped: bool  # Then it has, if its grad_norm turns out finite.


@torch.no_grad()
def readings_of(outcome: Outcome) -> Readings:
    metrics = {"total_loss": outcome.loss, **outcome.extra, "grad_norm": outcome.grad_norm}
    metrics = {name: _as_scalar(value) for name, value in metrics.items()}
    far = [value.double() for value in metrics.values() if _is_far(value)]
    values = {name: None if _is_far(value) else float(value) for name, value in metrics.items()}
    may_have_stepped = outcome.is_attempted and math.isfinite(values["grad_norm"] or 0)
    return Readings(values, torch.stack(far) if far else None, may_have_stepped)


def read(steps: Sequence[Readings]) -> list[dict[str, float]]:
    """In one transfer."""
    numbers = iter(_fetch([step.unread for step in steps if step.unread is not None]))
    return [
        {name: next(numbers) if value is None else value for name, value in step.values.items()}
        for step in steps
    ]


def _fetch(parts: list[Tensor]) -> list[float]:
    if not parts:
        return []
    joined = torch.cat(parts)
    if joined.is_cuda:
        sleep_until_done(joined.device)
    return joined.tolist()


def _as_scalar(value: Any) -> Any:
    return value.double().mean() if isinstance(value, Tensor) and value.dim() else value


def _is_far(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_cpu
