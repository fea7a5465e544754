"""One optimiser step: loss, backward, allreduce, clip, step."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchbeast.collective.reducers import ComputeLoss, Reducer
from torchbeast.learning.compute import sleep_until_done


class Readings(NamedTuple):
    """The metrics of one step. Those on a GPU stay there until `read`, at the end of the update."""

    values: Mapping[str, float | None]  # None stands for the next element of `unread`.
    unread: Tensor | None
    may_have_stepped: bool  # Then it has, if its grad_norm turns out finite.


def optimize(
    compute_loss: ComputeLoss,
    optimizer: torch.optim.Optimizer,
    reducer: Reducer,
    max_norm: float,
    has_others: bool = False,
) -> Readings:
    """Takes one step on the sum of all learners' losses, unless its gradient is not finite.

    Args:
        compute_loss: returns this learner's scalar loss, and metrics to log.
        optimizer: holds the parameters that are synced, clipped and stepped.
        reducer: is how the learners sum their gradients. For one learner it sends nothing.
        max_norm: the largest global norm of the summed gradient.
        has_others: whether the agent has other optimisers, whose parameters then get no gradient.
    """
    objective, (loss, metrics) = reducer.forward(compute_loss)
    optimizer.zero_grad()
    with reducer.during_backward():
        if not has_others:
            objective.backward()
        elif own := [parameter for parameter in reducer.parameters if parameter.requires_grad]:
            objective.backward(inputs=own)
    summed = reducer.allreduce()

    norm: Tensor | float = 0.0
    if summed is not None:  # Otherwise another learner has left, and had no loss.
        gradients, norm = summed
        if not norm.is_cpu and can_skip_on_device(optimizer):
            # Reading the norm here would make the host wait for the GPU.
            torch.nn.utils.clip_grads_with_norm_(reducer.parameters, max_norm, norm)
            _step_unless(optimizer, ~norm.isfinite())
        elif math.isfinite(norm := norm.item()):
            if norm > max_norm:
                torch._foreach_mul_(gradients, max_norm / (norm + 1e-6))
            optimizer.step()
    reducer.after_step()
    return _readings_of({"total_loss": loss, **metrics, "grad_norm": norm}, summed is not None)


def can_skip_on_device(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it heeds a `found_inf` tensor, as torch's fused ones do for its GradScaler."""
    is_fused = all(group.get("fused") for group in optimizer.param_groups)
    return is_fused or getattr(optimizer, "heeds_found_inf", False)


def _step_unless(optimizer: Any, is_skipped: Tensor) -> None:
    optimizer.found_inf = is_skipped.float()
    try:
        optimizer.step()
    finally:
        del optimizer.found_inf


@torch.no_grad()
def _readings_of(metrics: Mapping[str, Any], is_attempted: bool) -> Readings:
    metrics = {name: _as_scalar(value) for name, value in metrics.items()}
    far = [value.double() for value in metrics.values() if _is_far(value)]
    values = {name: None if _is_far(value) else float(value) for name, value in metrics.items()}
    may_have_stepped = is_attempted and math.isfinite(values["grad_norm"] or 0)
    return Readings(values, torch.stack(far) if far else None, may_have_stepped)


def read(steps: Sequence[Readings]) -> list[dict[str, float]]:
    """The metrics of these steps as numbers, fetched from a GPU in one transfer."""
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
