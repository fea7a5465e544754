"""The interface of a strategy, which is also the whole of it for a process that is alone."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

# Returns a scalar, and anything else that its caller wants back.
ComputeLoss = Callable[[], tuple[Tensor, Any]]


class Tally(Protocol):
    """Integers that a strategy sums exactly over the ranks whenever they sync."""

    def local(self) -> list[int]:
        """This rank's part: always as many, each from 0 to 2**63 - 1."""

    def settle(self, totals: list[int]) -> None:
        """Takes the sums, which are the same on all ranks."""


class Outcome(NamedTuple):
    loss: Tensor  # This rank's.
    extra: Any
    grad_norm: Tensor | float  # Before clipping. If it is not finite, nothing was changed.
    is_attempted: bool = True  # False if another rank had no loss.


class Strategy:
    """All ranks call the same methods in the same order."""

    # Whether one rank holds all that a checkpoint needs, even after another has died.
    is_replicated = True

    def __init__(self, optimizer: torch.optim.Optimizer, tally: Tally) -> None:
        self.optimizer = optimizer
        self._tally = tally
        self._parameters: list[Tensor] = [
            parameter for group in optimizer.param_groups for parameter in group["params"]
        ]

    def step(self, compute_loss: ComputeLoss, max_norm: float) -> Outcome:
        """Differentiates the loss, clips the gradient to `max_norm`, and steps the optimiser."""
        outcome = self.step_here(compute_loss, max_norm)
        self.sync()
        return outcome

    def sync(self) -> None:
        """Settles the tally, and the weights if they differ, without a step."""
        self._tally.settle(self._tally.local())

    def skip_step(self) -> None:
        """Syncs if a step would have."""
        self.sync()

    def optimizer_state(self) -> dict[str, Any]:
        """The `state_dict` that the optimiser would have in a process that is alone."""
        return self.optimizer.state_dict()

    def load_optimizer_state(self, state: Mapping[int, Any]) -> None:
        """Takes the "state" of an `optimizer_state`. Hyperparameters stay as they are."""
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})

    def step_here(self, compute_loss: ComputeLoss, max_norm: float, scale: int = 1) -> Outcome:
        """With no sync."""
        loss, extra = compute_loss()
        self.optimizer.zero_grad()
        scaled = loss if scale == 1 else loss * scale
        # A loss may know its gradients. Autograd would then be a tenth of a small update.
        if not ((set_gradients := getattr(scaled, "set_gradients", None)) and set_gradients()):
            scaled.backward()
        return Outcome(loss, extra, self._clip_and_step(max_norm))

    def _clip_and_step(self, max_norm: float) -> Tensor | float:
        gradients = [p.grad for p in self._parameters if p.grad is not None]
        # get_total_norm, less its sorting by device, which is a tenth of a small update.
        norms = torch._foreach_norm(gradients) if gradients else [torch.zeros(())]
        device = norms[0].device
        total = torch.linalg.vector_norm(torch.stack([norm.to(device) for norm in norms]))
        if not total.is_cpu and can_skip_on_device(self.optimizer):
            torch.nn.utils.clip_grads_with_norm_(self._parameters, max_norm, total)
            _step_unless(self.optimizer, ~total.isfinite())
            return total
        if math.isfinite(grad_norm := total.item()):
            if grad_norm > max_norm:
                torch.nn.utils.clip_grads_with_norm_(self._parameters, max_norm, total)
            self.optimizer.step()
        return grad_norm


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
