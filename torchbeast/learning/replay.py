"""`Replay`: a store of columns that an agent samples from, uniformly or by priority."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import optree
import torch
from torch import Tensor, nn

from torchbeast.collective.group import Group
from torchbeast.collective.joining import world
from torchbeast.collective.meeting import share_of
from torchbeast.errors import UsageError
from torchbeast.learning.columns import ColumnStore, Indices
from torchbeast.learning.returns import n_step_returns
from torchbeast.learning.sum_tree import SumTree
from torchbeast.settings.sizes import memory_bytes

if TYPE_CHECKING:
    from torchbeast.agents.data import Nest, Rollout, Step

_USUAL_STEPS, _USUAL_GIGABYTES = 1_000_000, 4.0
# So that a step whose error was once zero is still drawn.
_LEAST_ERROR = 1e-6


class Sample(NamedTuple):
    """B items of a `Replay`. An item is L steps to learn from: one, or a whole column."""

    rollout: "Rollout"  # Those steps, and the n_step - 1 after them. One not held is not `valid`.
    weight: Tensor  # [L, B]. A sum of losses times this is their mean over all learners' steps.
    before: "Rollout | None"  # For a burn-in: the column before each, or else that column again.
    has_before: Tensor | None  # [B]
    items: Indices  # For `Replay.prioritize`.

    @property
    def steps(self) -> "Step":
        """The rows to learn from, [L, B, ...]."""
        return optree.tree_map(lambda leaf: leaf[: len(self.weight)], self.rollout.steps)

    @property
    def action(self) -> "Nest":
        """Their actions, [L, B, ...]."""
        return optree.tree_map(lambda leaf: leaf[: len(self.weight)], self.rollout.action)

    def returns(self, reward: Tensor, discounting: float) -> tuple[Tensor, Tensor, Tensor]:
        """The n-step (reward, discount, row), each [L, B], from the `reward` of all of `rollout`.

        A step's target is that reward, plus the discount times the value of that row.
        """
        rollout, length = self.rollout, len(self.weight)
        return n_step_returns(reward, rollout.terminated, rollout.valid, discounting, length)

    def steps_at(self, row: Tensor) -> "Step":
        """For `row` [L, B], those rows of `rollout`, [L, B, ...]."""
        column = torch.arange(row.shape[1], device=row.device)
        return optree.tree_map(lambda leaf: leaf[row, column], self.rollout.steps)

    @torch.no_grad()
    def burn_in(self, forward: Callable[["Step", "Nest"], tuple[Any, "Nest"]]) -> "Nest":
        """The state before `rollout`, as `forward` now gets to it from that of the column before.

        Without such a column, it is the state that acting had.
        """
        if self.before is None or self.has_before is None:
            return self.rollout.state
        has_before = self.has_before
        # Its last row is the first of `rollout`.
        steps = optree.tree_map(lambda leaf: leaf[:-1], self.before.steps)
        return optree.tree_map(
            lambda new, old: new.where(has_before.view(-1, *[1] * (old.dim() - 1)), old),
            forward(steps, self.before.state)[1],
            self.rollout.state,
        )


class Replay(nn.Module):
    """Keeps the newest columns in host memory, in their own dtypes, and draws items from them.

    As an attribute of an agent, it is saved beside the checkpoint and goes on after a resume. It is
    no part of the `state_dict`, and a copy of it is empty. Sizes are totals over the learners.

    Args:
        steps: the most steps to hold.
        gigabytes: the most memory to take. With neither bound, they are 1,000,000 and 4.
        samples_per_insert: how often `batches` draws each step, on average.
        min_steps: `batches` yields nothing until it has been given this many.
        n_step: how many rewards `Sample.returns` adds up.
        columns: whether an item is a whole column, as an agent with a state needs, or one step.
        burn_in: whether a sample also holds the column before each of its own.
        priority_exponent: an item is drawn in proportion to its error to this power. 0 is uniform.
        importance_exponent: from 0 to 1, how far `Sample.weight` makes up for that.
    """

    def __init__(
        self,
        steps: int | None = None,
        gigabytes: float | None = None,
        *,
        samples_per_insert: float = 8.0,
        min_steps: int = 1000,
        n_step: int = 1,
        columns: bool = False,
        burn_in: bool = False,
        priority_exponent: float = 0.0,
        importance_exponent: float = 0.5,
    ) -> None:
        super().__init__()
        if steps is None and gigabytes is None:
            steps, gigabytes = _USUAL_STEPS, _USUAL_GIGABYTES
        _check_above(0, steps=steps, gigabytes=gigabytes, samples_per_insert=samples_per_insert)
        _check_above(0, int, n_step=n_step)
        _check_above(-1e-300, min_steps=min_steps, priority_exponent=priority_exponent)
        _check_above(-1e-300, importance_exponent=importance_exponent)
        if burn_in and not columns:
            raise UsageError("A Replay's burn_in needs columns=True.")
        self.samples_per_insert, self.min_steps, self.n_step = samples_per_insert, min_steps, n_step
        self.importance_exponent, self._priority_exponent = importance_exponent, priority_exponent
        self._bounds = steps or math.inf, (gigabytes or math.inf) * 1e9
        self._has_columns, self._has_burn_in = columns, burn_in
        # One object, so that acting's copy of the agent does not follow each count.
        self._held = _Held()

    @property
    def num_steps(self) -> int:
        """The steps that this learner holds, valid or not."""
        store = self._held.store
        return 0 if store is None else store.size * store.length

    def add(self, rollout: "Rollout") -> None:
        """Takes in fresh columns, in place of the oldest. They get the highest priority so far."""
        held, valid = self._held, rollout.valid.cpu().numpy()
        if not valid.any():
            return
        if held.store is None:
            self._allocate(rollout)
        assert held.store
        assert held.tree
        held.device, count = rollout.valid.device, int(valid.sum())
        held.inserted, held.seen = held.inserted + count, held.seen + count
        slots = held.store.add(rollout)
        # Of a rollout wider than the store, only the last columns stay.
        valid = valid[:, -len(slots) :].T
        is_item = valid.any(1, keepdims=True) if self._has_columns else valid
        items = slots[:, None] * is_item.shape[1] + np.arange(is_item.shape[1])
        held.tree.set(items.ravel(), np.where(is_item.ravel(), held.highest, 0.0))

    def batches(self, batch_size: int) -> Iterator[Sample]:
        """Yields as many samples as the steps that were added since the last call have earned.

        It is a collective: call it from `Agent.update`. Acting waits while the learner works, so
        the ratio of samples to inserts is the same on any machine.
        """
        _check_above(0, int, batch_size=batch_size)
        held, learners = self._held, self._held.learners or world()
        length = held.store.length if held.store and self._has_columns else 1
        is_filling = held.seen * learners.size < self.min_steps or not (
            held.tree and held.tree.total
        )
        earned, held.inserted = held.inserted * self.samples_per_insert, 0
        if held.agrees and learners.size > 1:
            # Only rank 0's remainder counts: after a resume, the ranks' files may differ.
            own = [earned, held.owed * (learners.rank == 0), is_filling]
            earned, held.owed, is_filling = learners.all_reduce(
                torch.tensor(own, dtype=torch.float64)
            ).tolist()
        else:
            earned *= learners.size
        if not is_filling:
            held.owed += earned
            count, held.owed = divmod(held.owed, batch_size * length)
            yield from (self.sample(batch_size) for _ in range(int(count)))

    def sample(self, batch_size: int) -> Sample:
        """Draws this learner's share of `batch_size` items, with replacement."""
        held, learners = self._held, self._held.learners or world()
        if not (held.store and held.tree and held.tree.total):
            raise UsageError("This Replay is empty. Add a rollout first, or draw with `batches`.")
        if batch_size < learners.size:
            raise UsageError(f"A batch is a total over the learners. Draw {learners.size} or more.")
        store, count = held.store, len(share_of(batch_size, learners.rank, learners.size))
        items, priority = held.tree.find(torch.rand(count, dtype=torch.float64).numpy())
        length = store.length if self._has_columns else 1
        slots, starts = np.divmod(items, store.length // length)
        rollout = store.window(slots, starts, length + self.n_step - 1)
        # The least likely item has weight 1, as in Schaul et al. 2016, but of this sample.
        importance = (priority.min() / priority) ** self.importance_exponent / (batch_size * length)
        weight = rollout.valid[:length] * torch.from_numpy(importance).float()
        before = has_before = None
        if self._has_burn_in:
            earlier = store.preceding[slots]
            before = store.window(np.where(earlier < 0, slots, earlier), starts, length)
            has_before = torch.from_numpy(earlier >= 0)
        parts = rollout, weight, before, has_before
        if held.device.type != "cpu":
            parts = optree.tree_map(lambda leaf: leaf.to(held.device, non_blocking=True), parts)
        return Sample(*parts, items)

    def prioritize(self, sample: Sample, error: Tensor) -> None:
        """Sets the priorities of a sample's items from their `error` [L, B], before the next `add`.

        A column's is 0.9 of its largest error and 0.1 of its mean, as in R2D2.
        """
        if not self._priority_exponent:
            return
        is_valid = (sample.weight > 0).cpu().numpy()
        size = np.where(is_valid, np.abs(error.detach().double().cpu().numpy()), 0)
        size = 0.9 * size.max(0) + 0.1 * size.sum(0) / is_valid.sum(0).clip(1)
        priority, held = (size + _LEAST_ERROR) ** self._priority_exponent, self._held
        # The step on a loss that is not finite is skipped, and so is this.
        if held.tree and np.isfinite(priority).all():
            held.tree.set(sample.items, priority)
            held.highest = max(held.highest, float(priority.max()))

    def _attach(self, like: "Rollout", learners: Group, agrees: bool) -> None:
        """The engine's call at start-up. If `agrees`, the learners take every step together."""
        self._held.learners, self._held.agrees = learners, agrees
        self._held.device = like.valid.device
        if self._held.store is None:
            self._held.like = like

    def _size_for(self, like: "Rollout") -> tuple[int, int]:
        """The columns and the bytes of this learner's share."""
        length, each = len(like.valid), ColumnStore.bytes_per_column(like)
        steps, size = self._bounds
        columns = min(math.ceil(steps / length) if steps < math.inf else steps, size / each)
        columns = max(2, int(columns) // (self._held.learners or world()).size)
        return columns, columns * each

    def _allocate(self, like: "Rollout") -> None:
        columns, size = self._size_for(like)
        refuse_if_too_large(size)
        self._held.store = store = ColumnStore(like, columns)
        self._held.tree = SumTree(columns * (1 if self._has_columns else store.length))

    def _to_saved(self) -> dict[str, Any] | None:
        held = self._held
        if not (held.store and held.tree):
            return None
        counts = {name: getattr(held, name) for name in _Held.COUNTS}
        priorities = held.tree.values.reshape(held.store.capacity, -1)[: held.store.size]
        return {**held.store.state_dict(), **counts, "priorities": torch.from_numpy(priorities)}

    def _restore(self, saved: Mapping[str, Any]) -> bool:
        """Returns False, and stays empty, if what was saved has other shapes or is too much."""
        held = self._held
        assert held.like
        self._allocate(held.like)
        assert held.store
        assert held.tree
        priorities = saved["priorities"].numpy()
        fits = priorities.shape[1] * held.store.capacity == len(held.tree.values)
        if not (fits and held.store.load_state_dict(saved)):
            held.store = held.tree = None
            return False
        if not self._priority_exponent:
            priorities, saved = priorities > 0, {**saved, "highest": 1.0}
        held.tree.set(np.arange(priorities.size), priorities.ravel())
        vars(held).update({name: saved[name] for name in _Held.COUNTS})
        return True


class _Held:
    """What a `Replay` has gathered."""

    COUNTS = "inserted", "seen", "owed", "highest"

    def __init__(self) -> None:
        self.store: ColumnStore | None = None
        self.tree: SumTree | None = None
        self.like: Rollout | None = None
        self.learners: Group | None = None
        self.agrees, self.device = True, torch.device("cpu")
        self.inserted = 0  # Valid steps of this learner, since the last `batches`.
        self.seen = 0  # And since the start.
        self.owed = 0.0  # Steps to draw, which were too few for a batch.
        self.highest = 1.0

    def __reduce__(self) -> tuple[Any, ...]:
        return _Held, ()


def refuse_if_too_large(size: int) -> None:
    """`size` is in bytes, of all replays on this host."""
    if size > (memory := memory_bytes()):
        raise UsageError(
            f"The replay would take {size / 1e9:,.1f} GB of the {memory / 1e9:.1f} there are. "
            "Lower its steps or its gigabytes, which for a stock agent are in --agent_kwargs."
        )


def _check_above(bound: float, kind: Any = int | float, **values: Any) -> None:
    for name, value in values.items():
        if value is not None and not (isinstance(value, kind) and bound < value < math.inf):
            what = "a whole number" if kind is int else "a number"
            limit = "above 0" if bound == 0 else "of 0 or more"
            raise UsageError(f"A Replay's {name} must be {what} {limit}, not {value!r}.")
