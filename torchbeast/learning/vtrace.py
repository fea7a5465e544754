"""V-trace, from "IMPALA" (Espeholt et al. 2018, arXiv:1802.01561), section 4."""

import torch
from torch import Tensor


def vtrace(
    log_rho: Tensor,
    reward: Tensor,
    discount: Tensor,
    value: Tensor,
    valid: Tensor | None = None,
    *,
    rho_bar: float = 1.0,
    c_bar: float = 1.0,
    trace_lambda: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Returns the value targets and the policy-gradient advantages, each [T, B], without gradients.

    Args:
        log_rho: [T, B], the log of the learner's probability of each action over the actor's.
        reward: [T, B], the result of each action.
        discount: [T, B], zero where the step terminated its episode.
        value: [T + 1, B]; the last row is the bootstrap.
        valid: [T, B] bool. An invalid step's target is its own value, its advantage is zero,
            and the trace stops there.
        rho_bar: where the importance weight of errors and advantages is clipped.
        c_bar: where that of the trace is clipped.
        trace_lambda: shortens the trace of targets and advantages, as in TD(lambda).
    """
    target, error, rho = vtrace_errors(
        log_rho, reward, discount, value, valid, rho_bar, c_bar, trace_lambda
    )
    return target, rho * error


@torch.no_grad()
def vtrace_errors(
    log_rho: Tensor,
    reward: Tensor,
    discount: Tensor,
    value: Tensor,
    valid: Tensor | None,
    rho_bar: float,
    c_bar: float,
    trace_lambda: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """As `vtrace`, but with each advantage apart from its weight: targets, errors and weights."""
    per_step = [log_rho, reward, discount] + ([] if valid is None else [valid])
    if any(tensor.shape != value[1:].shape for tensor in per_step):
        raise ValueError(
            f"vtrace needs value [T + 1, B] and the rest [T, B], but value is {list(value.shape)} "
            f"and the rest are {[list(tensor.shape) for tensor in per_step]}"
        )
    ratio = log_rho.exp()
    if valid is not None:
        ratio = ratio.where(valid, 0.0)
    rho = ratio.clamp(max=rho_bar)
    error = torch.addcmul(reward, discount, value[1:]) - value[:-1]
    discount = discount * trace_lambda
    correction = _sum_backwards(rho * error, discount * ratio.clamp(max=c_bar))
    # The advantage bootstraps from the next target, which is the next value plus its correction.
    error[:-1].addcmul_(discount[:-1], correction[1:])
    return value[:-1] + correction, error, rho


def _sum_backwards(term: Tensor, decay: Tensor) -> Tensor:
    """Solves x[t] = term[t] + decay[t] * x[t + 1], with x[T] = 0, overwriting `term`.

    Each pass doubles the steps that are summed, so this takes log T operations, not T.
    """
    span = 1
    while span < len(term):
        term[:-span].add_(decay[: len(term) - span] * term[span:])
        decay = decay[:-span] * decay[span:]
        span *= 2
    return term
