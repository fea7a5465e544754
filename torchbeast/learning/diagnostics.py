"""Four figures that say how an update went. The stock losses report them here.

They do not travel with a loss's terms, which a user's `loss` may sum, rename or drop.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

COLUMNS = ("entropy", "approx_kl", "clip_fraction", "explained_variance")
# The losses and these figures cap a ratio, so that one step cannot outweigh all the others.
MAX_LOG_RATIO = 3.0

_collected: ContextVar[dict[str, Any] | None] = ContextVar("diagnostics", default=None)


@contextlib.contextmanager
def collecting() -> Iterator[dict[str, Any]]:
    """Yields a dict, which gets the figures of the first stock loss inside the block."""
    figures: dict[str, Any] = {}
    token = _collected.set(figures)
    try:
        yield figures
    finally:
        _collected.reset(token)


def is_collecting() -> bool:
    return _collected.get() is not None


def report(*figures: Any) -> None:
    """`figures` are in the order of `COLUMNS`."""
    if (collected := _collected.get()) == {}:
        collected.update(zip(COLUMNS, figures, strict=True))


@torch.no_grad()
def report_steps(
    entropy: Tensor, log_ratio: Tensor, target: Tensor, value: Tensor, valid: Tensor, clip: float
) -> None:
    """Reports means over the `valid` steps. All tensors are [T, B]."""
    if _collected.get() != {}:
        return

    def mean(*rows: Tensor) -> Tensor:
        return torch.stack(rows).where(valid, 0.0).sum((1, 2)) / valid.sum().clamp(min=1)

    log_ratio = log_ratio.clamp(max=MAX_LOG_RATIO)
    change, error = log_ratio.expm1(), target - value
    is_clipped = (change.abs() > clip).to(change.dtype)
    *figures, of_error, of_target = mean(entropy, change - log_ratio, is_clipped, error, target)
    left, whole = mean((error - of_error).square(), (target - of_target).square())
    report(*figures, torch.where(whole > 0, 1 - left / whole, 0.0))
