"""Every step sums the ranks' gradients, so their weights never differ."""

import functools

import torch
from torch import Tensor

from torchbeast.collective.buckets import MakeBuckets
from torchbeast.collective.strategies.strategy import ComputeLoss, Outcome, Strategy, Tally
from torchbeast.errors import UsageError


class SummedGradients(Strategy):
    """A NaN on any rank reaches all of them in the sum, so all skip that step."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, tally: Tally, make_buckets: MakeBuckets
    ) -> None:
        super().__init__(optimizer, tally)
        self._make_buckets = make_buckets
        self._lay_out()

    def step(self, compute_loss: ComputeLoss, max_norm: float) -> Outcome:
        loss, extra = compute_loss()
        self.optimizer.zero_grad()
        if self.backward(loss):
            return Outcome(loss, extra, self._clip_and_step(max_norm))
        return Outcome(loss, extra, 0.0, is_attempted=False)

    def sync(self) -> None:
        # The same operations as a step's, so that a rank which leaves early is understood.
        self.optimizer.zero_grad()
        self.backward(None)

    def backward(self, loss: Tensor | None) -> bool:
        """Leaves the summed gradients in `grad`. Returns whether every rank had a loss."""
        if self._trains != [parameter.requires_grad for parameter in self._parameters]:
            self._lay_out()
        self._copied = 0
        self._is_ready = [False] * len(self._order)
        if loss is not None and loss.requires_grad:
            self._differentiate(loss)
        self._copy_up_to(len(self._order))
        counts = self._tally.local()
        is_used = [parameter.grad is not None for parameter in self._order]
        absent, *totals = self._buckets.finish([loss is None, *counts, *is_used])
        self._tally.settle(totals[: len(counts)])
        sums = zip(self._order, self._buckets.views, totals[len(counts) :], strict=True)
        for parameter, view, users in sums:
            # With a zero in place of None, momentum would move a parameter that nobody used.
            if users:
                parameter.grad = view.to(parameter)
        return not absent

    def _lay_out(self) -> None:
        self._trains = [parameter.requires_grad for parameter in self._parameters]
        # Backward tends to reach the last layers first.
        self._order = [p for p in reversed(self._parameters) if p.requires_grad]
        num_integers = 1 + len(self._tally.local()) + len(self._order)
        self._buckets = self._make_buckets(self._order, num_integers)

    def _differentiate(self, loss: Tensor) -> None:
        hooks = [
            parameter.register_post_accumulate_grad_hook(functools.partial(self._on_gradient, at))
            for at, parameter in enumerate(self._order if self._buckets.can_send_early else ())
        ]
        try:
            loss.backward()
        finally:
            for hook in hooks:
                hook.remove()

    def _on_gradient(self, position: int, parameter: Tensor) -> None:
        if position < self._copied:
            raise UsageError(
                "A gradient grew after it was sent, as reentrant checkpointing makes it do. "
                "Give torch.utils.checkpoint use_reentrant=False, or raise --bucket_megabytes."
            )
        self._is_ready[position] = True
        # Strictly in order: all ranks must start the same buckets, whatever each has used.
        end = self._copied
        while end < len(self._order) and self._is_ready[end]:
            end += 1
        self._copy_up_to(end)
        self._buckets.send_first(end)

    def _copy_up_to(self, end: int) -> None:
        views, gradients = [], []
        for position in range(self._copied, end):
            view, gradient = self._buckets.views[position], self._order[position].grad
            if gradient is None:
                view.zero_()
            elif gradient.is_sparse:
                raise UsageError("Sparse gradients cannot be synced. Set sparse=False.")
            else:
                views.append(view)
                gradients.append(gradient)
        if views:
            torch._foreach_copy_(views, gradients)
        self._copied = end
