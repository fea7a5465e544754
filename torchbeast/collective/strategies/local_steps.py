"""Local SGD: each rank steps alone, and every so often the ranks average their weights."""

import torch
from torch import Tensor

from torchbeast.collective.buckets import MakeBuckets
from torchbeast.collective.strategies.strategy import ComputeLoss, Outcome, Strategy, Tally


class LocalSteps(Strategy):
    """The optimiser's state stays each rank's own, as does the choice to skip a step."""

    is_replicated = False

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        tally: Tally,
        make_buckets: MakeBuckets,
        weights: list[Tensor],
        num_ranks: int,
        period: int,
    ) -> None:
        """`weights` must be equal on all ranks."""
        super().__init__(optimizer, tally)
        self._weights = weights
        self._num_ranks = num_ranks
        self._period = period
        self._steps_since_sync = 0
        self._last_average = [weight.detach().clone() for weight in weights]
        self._buckets = make_buckets(weights, len(tally.local()))

    def step(self, compute_loss: ComputeLoss, max_norm: float) -> Outcome:
        # Scaled to the size of the sum, for which the clipping and the optimiser were set.
        outcome = self.step_here(compute_loss, max_norm, scale=self._num_ranks)
        self.skip_step()
        return outcome

    def skip_step(self) -> None:
        self._steps_since_sync += 1
        if self._steps_since_sync == self._period:
            self.sync()

    @torch.no_grad()
    def sync(self) -> None:
        # The changes travel, not the weights, which bfloat16 would round for good.
        parts = list(zip(self._weights, self._last_average, self._buckets.views, strict=True))
        for weight, average, change in parts:
            torch.sub(weight, average, out=change)
        self._tally.settle(self._buckets.finish(self._tally.local()))
        for weight, average, change in parts:
            weight.copy_(average.add_(change, alpha=1 / self._num_ranks))
        self._steps_since_sync = 0
