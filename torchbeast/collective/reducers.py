"""Ways to sum the ranks' gradients. learning/step.py calls their methods in this order."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from torchbeast.collective.buckets import MakeBuckets
from torchbeast.errors import UsageError

# Returns a scalar, and anything else that its caller wants back.
ComputeLoss = Callable[[], tuple[Tensor, Any]]
# The gradients that this rank holds, and the norm of the whole gradient.
Summed = tuple[list[Tensor], Tensor]


class Tally(Protocol):
    """Integers that a reducer sums exactly over the ranks whenever they sync."""

    def local(self) -> list[int]:
        """This rank's part: always as many, each from 0 to 2**63 - 1."""

    def settle(self, totals: list[int]) -> None:
        """Takes the sums, which are the same on all ranks."""


class NoTally:
    """For a reducer whose ranks settle their tally through another."""

    def local(self) -> list[int]:
        return []

    def settle(self, totals: list[int]) -> None:
        pass


class Reducer:
    """For a process that is alone. In a subclass, all ranks must make the same calls."""

    # Whether one rank holds all that a checkpoint needs, even after another has died.
    is_replicated = True

    def __init__(self, parameters: list[Tensor], tally: Tally) -> None:
        self.parameters, self._tally = parameters, tally

    def forward(self, compute_loss: ComputeLoss) -> tuple[Tensor, tuple[Tensor, Any]]:
        """Returns the scalar to differentiate, and the result of `compute_loss`."""
        result = compute_loss()
        return result[0], result

    def during_backward(self) -> contextlib.AbstractContextManager[None]:
        """Inside it, gradients may start to travel as soon as they are ready."""
        return contextlib.nullcontext()

    def allreduce(self) -> Summed | None:
        """Leaves the sums in each parameter's `grad`. Returns None if a rank had no loss."""
        gradients = [p.grad for p in self.parameters if p.grad is not None]
        # get_total_norm, less its sorting by device, which is a tenth of a small update.
        norms = torch._foreach_norm(gradients) if gradients else [torch.zeros(())]
        device = norms[0].device
        return gradients, torch.linalg.vector_norm(torch.stack([n.to(device) for n in norms]))

    def after_step(self) -> None:
        """Settles the tally, unless `allreduce` has."""
        self.sync()

    def sync(self) -> None:
        """Settles the tally, and the weights if they differ, without a step."""
        self._tally.settle(self._tally.local())

    def skip_step(self) -> None:
        """Syncs if a step would have."""
        self.sync()

    def are_all_present(self) -> bool:
        """Opens an update whose steps use other reducers. False if a rank would not join them."""
        self.sync()
        return True

    def after_update(self) -> None:
        """Closes such an update."""

    def gather(self, nest: Any) -> Any:
        """`nest`, with each tensor that is divided among the ranks made whole."""
        return nest

    def divide(self, value: Any, parameter: Tensor | None) -> Any:
        """This rank's part of `value`, if it has the shape of a `parameter` that is divided."""
        return value


class SummedGradients(Reducer):
    """Every step sums the ranks' gradients, so their weights never differ.

    A NaN on any rank reaches all of them in the sum, so all skip that step.
    """

    def __init__(self, parameters: list[Tensor], tally: Tally, make_buckets: MakeBuckets) -> None:
        super().__init__(parameters, tally)
        self._make_buckets = make_buckets
        self._lay_out()

    def forward(self, compute_loss: ComputeLoss) -> tuple[Tensor, tuple[Tensor, Any]]:
        loss, result = super().forward(compute_loss)
        # A rank may have nothing to learn from while the others do.
        return loss if loss.requires_grad else loss.detach().requires_grad_(), result

    @contextlib.contextmanager
    def during_backward(self) -> Iterator[None]:
        self._begin()
        hooks = [
            parameter.register_post_accumulate_grad_hook(functools.partial(self._on_gradient, at))
            for at, parameter in enumerate(self._order if self._buckets.can_send_early else ())
        ]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

    def allreduce(self) -> Summed | None:
        return super().allreduce() if self._finish(has_loss=True) else None

    def after_step(self) -> None:
        pass

    def sync(self) -> None:
        # The same operations as a step's, so that a rank which leaves early is understood.
        for parameter in self.parameters:
            parameter.grad = None
        self._begin()
        self._finish(has_loss=False)

    def are_all_present(self) -> bool:
        self._begin()
        return self._finish(has_loss=True)

    def _begin(self) -> None:
        if self._trains != [parameter.requires_grad for parameter in self.parameters]:
            self._lay_out()
        self._copied = 0
        self._is_ready = [False] * len(self._order)

    def _finish(self, has_loss: bool) -> bool:
        """Returns whether every rank had a loss."""
        self._copy_up_to(len(self._order))
        counts = self._tally.local()
        is_used = [parameter.grad is not None for parameter in self._order]
        absent, *totals = self._buckets.finish([not has_loss, *counts, *is_used])
        self._tally.settle(totals[: len(counts)])
        sums = zip(self._order, self._buckets.views, totals[len(counts) :], strict=True)
        for parameter, view, users in sums:
            # With a zero in place of None, momentum would move a parameter that nobody used.
            if users:
                parameter.grad = view.to(parameter)
        return not absent

    def _lay_out(self) -> None:
        self._trains = [parameter.requires_grad for parameter in self.parameters]
        # Backward tends to reach the last layers first.
        self._order = [p for p in reversed(self.parameters) if p.requires_grad]
        num_integers = 1 + len(self._tally.local()) + len(self._order)
        self._buckets = self._make_buckets(self._order, num_integers)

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


class LocalGradients(Reducer):
    """Each rank steps alone, on a gradient of the size that the sum would have."""

    def __init__(self, parameters: list[Tensor], tally: Tally, num_ranks: int) -> None:
        super().__init__(parameters, tally)
        self._num_ranks = num_ranks

    def forward(self, compute_loss: ComputeLoss) -> tuple[Tensor, tuple[Tensor, Any]]:
        loss, result = super().forward(compute_loss)
        # The clipping and the optimiser were set for that size.
        return loss * self._num_ranks if self._num_ranks > 1 else loss, result


class AveragedWeights(LocalGradients):
    """Local SGD: each rank steps alone, and every so often the ranks average their weights.

    The optimiser's state stays each rank's own, as does the choice to skip a step.
    """

    is_replicated = False

    def __init__(
        self,
        parameters: list[Tensor],
        tally: Tally,
        make_buckets: MakeBuckets,
        weights: list[Tensor],
        num_ranks: int,
        period: int,
    ) -> None:
        """`weights` are all that is averaged, and must be equal on all ranks."""
        super().__init__(parameters, tally, num_ranks)
        self._weights, self._period = weights, period
        self._steps_since_sync = 0
        self._last_average = [weight.detach().clone() for weight in weights]
        self._buckets = make_buckets(weights, len(tally.local()))

    def after_step(self) -> None:
        self.skip_step()

    def are_all_present(self) -> bool:
        return True  # Its steps need no other rank.

    def after_update(self) -> None:
        self.skip_step()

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
