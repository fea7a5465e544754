"""One update: what a policy's optimisers do with a rollout."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
from torch import Tensor

from torchbeast.collective.channel import Channel
from torchbeast.collective.reducers import ComputeLoss, SummedGradients, Tally
from torchbeast.errors import UsageError, did_you_mean
from torchbeast.learning import diagnostics
from torchbeast.learning.losses import errors_of, log_prob_of
from torchbeast.learning.ppo import AdvantageSize, Anchor
from torchbeast.learning.schedule import rate_factor
from torchbeast.learning.step import Readings, optimize, read
from torchbeast.learning.synced import SyncedOptimizer, sync_optimizers
from torchbeast.settings.config import Config

if TYPE_CHECKING:
    from torchbeast.agents.agent import Agent
    from torchbeast.agents.data import Output, Rollout


class Progress(Tally, Protocol):
    """How far the run is, which all learners agree on."""

    def share_done(self) -> float:
        """From 0 to 1, as of the last sync."""


class Optimize(Protocol):
    """One optimiser step: backward, allreduce, clip, skip if not finite, and count."""

    def __call__(self, loss_fn: Callable[[], Any], name: str | None = None) -> None:
        """`loss_fn` returns a scalar, or that and metrics. `name` is one of `make_optimizer`'s."""


class StepResult(NamedTuple):
    """What one optimiser step did on this learner."""

    optimizer: str  # Its name, or "" for an agent's only one.
    metrics: dict[str, float]
    is_applied: bool


class Updater:
    """A policy as it learns: an agent, and its optimisers with their syncs and their rates."""

    path = "eager torch"  # How it computes, for the run's first line.

    def __init__(
        self,
        agent: "Agent",
        config: Config,
        channel: Channel,
        hosts: Sequence[str],
        progress: Progress,
        has_own_update: bool = False,
    ) -> None:
        self.agent, self.has_own_update = agent, has_own_update
        self._config, self._progress = config, progress
        self._is_alone = channel.size == 1
        self.metric_names: set[str] = set()  # Of all that the loss has returned.
        self.advantage_size = None
        if config.loss == "ppo":
            self.advantage_size = AdvantageSize(next(agent.parameters()).device)
        # Between updates, the learners sync through `reducer`.
        self.reducer, self.optimizers = sync_optimizers(
            agent, has_own_update, config, channel, hosts, progress
        )
        self._taken: list[tuple[str, Readings, float]] = []  # This update's steps and their rates.
        self._follow_schedule()

    def configure(self, config: Config, has_new_rate: bool) -> None:
        """Takes the settings that a user's loop has changed."""
        if has_new_rate:
            # All groups of all optimisers keep their ratios to the first.
            first = next(iter(self.optimizers.values())).rates
            for it in self.optimizers.values():
                it.rates.restart_from(config.learning_rate, first)
        self._config = config
        self._follow_schedule()

    def warnings(self) -> list[str]:
        if not isinstance(self.reducer, SummedGradients):
            return []
        synced = {p for it in self.optimizers.values() for p in it.reducer.parameters}
        names = [n for n, p in self.agent.named_parameters() if p.requires_grad and p not in synced]
        return [
            f"make_optimizer leaves out {name}, so its gradient is not synced. If you train it "
            "yourself, sum the gradient with torchbeast.collective.world().all_reduce."
            for name in names[:1]
        ]

    def update(self, rollout: "Rollout") -> list[StepResult]:
        """Returns the optimiser steps that it took, in order."""
        config, self._taken = self._config, []
        self._follow_schedule()
        if self.advantage_size:
            rollout = rollout._replace(anchor=self._anchor(rollout, self.advantage_size))
        if not self.has_own_update:
            for part in minibatches(rollout, config.epochs, config.minibatches, self._is_alone):
                self._note("", self.step(part))
        elif self.reducer.are_all_present():
            with _as_learning("update"):
                self.agent.update(rollout, self._optimize)
            self.reducer.after_update()
        self._follow_schedule()
        metrics = read([readings for _, readings, _ in self._taken])
        return [
            StepResult(
                name,
                values | {"learning_rate": rate},
                readings.may_have_stepped and math.isfinite(values["grad_norm"]),
            )
            for (name, readings, rate), values in zip(self._taken, metrics, strict=True)
        ]

    def state_dict(self) -> dict[str, Any]:
        """The same under any reducer. Unless that one `is_replicated`, all ranks must call it."""
        states = {name: it.state_dict() for name, it in self.optimizers.items()}
        return (
            {"model_state_dict": self.agent.state_dict()}
            | states.get("", {"optimizers": states})
            | ({"advantage_sums": self.advantage_size.sums} if self.advantage_size else {})
        )

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Restores all but the agent. Hyperparameters stay those of this run's settings."""
        states = saved.get("optimizers", {"": saved})
        if states.keys() != self.optimizers.keys():
            had, has = (
                ", ".join(names) or "one with no name" for names in (states, self.optimizers)
            )
            raise UsageError(
                f"The saved run's optimisers are {had}, but make_optimizer returns {has}. Use the "
                "run's own code, or start a new run with --init_from."
            )
        for name, it in self.optimizers.items():
            it.load_state_dict(states[name])
        if self.advantage_size and "advantage_sums" in saved:
            self.advantage_size.sums.copy_(saved["advantage_sums"])

    def step(self, rollout: "Rollout") -> Readings:
        """One step of an agent's only optimiser, on its `loss` for a minibatch."""

        def loss_fn() -> tuple[Tensor, Mapping[str, Any]]:
            with _as_learning("loss"):
                return self.loss(rollout)

        return self._step(self.optimizers[""], loss_fn)

    def loss(self, rollout: "Rollout") -> tuple[Tensor, Mapping[str, Any]]:
        """Returns `agent.loss`. A subclass may use a kernel that has no second derivative."""
        return self.agent.loss(rollout)

    def output(self, rollout: "Rollout") -> "Output":
        """Runs the agent, [T + 1, B]. A subclass may use a kernel that has no gradient."""
        return self.agent(rollout.steps, rollout.state)[0]

    def _optimize(self, loss_fn: Callable[[], Any], name: str | None = None) -> None:
        if name is None and len(self.optimizers) == 1:
            [name] = self.optimizers
        if name not in self.optimizers:
            names = ", ".join(self.optimizers)
            raise UsageError(
                f"optimize was given the name {name!r}.{did_you_mean(str(name), self.optimizers)} "
                + (f"Give one of {names}." if names else "Give none: the agent has one optimiser.")
            )
        if not callable(loss_fn):
            raise UsageError("optimize takes a function that returns the loss, as in `lambda: x`.")
        self._note(name, self._step(self.optimizers[name], loss_fn))

    def _step(self, it: SyncedOptimizer, loss_fn: Callable[[], Any]) -> Readings:
        compute_loss: ComputeLoss = functools.partial(self._with_diagnostics, loss_fn)
        max_norm, has_others = self._config.grad_norm_clipping, len(self.optimizers) > 1
        return optimize(compute_loss, it.optimizer, it.reducer, max_norm, has_others)

    def _note(self, name: str, readings: Readings) -> None:
        self.optimizers[name].num_steps += readings.may_have_stepped
        self._taken.append((name, readings, self.optimizers[name].rates.take_rate_in_use()))

    def _follow_schedule(self) -> None:
        factor = rate_factor(self._config, self._progress.share_done())
        for it in self.optimizers.values():
            it.rates.scale(factor)

    def _with_diagnostics(self, loss_fn: Callable[[], Any]) -> tuple[Tensor, Mapping[str, Any]]:
        with diagnostics.collecting() as figures:
            result = loss_fn()
        loss, metrics = (result, {}) if isinstance(result, Tensor) else result
        self.metric_names.update(metrics)
        return loss, {**figures, **metrics}

    @torch.no_grad()
    def _anchor(self, rollout: "Rollout", size: AdvantageSize) -> Anchor:
        with _as_learning("loss"):
            output = self.output(rollout)
            log_prob, reward = log_prob_of(output, rollout), self.agent.reward(rollout)
            _, advantage, _ = errors_of(log_prob, output, rollout, self._config, reward)
        size.add(advantage, rollout.valid)
        share_left = torch.full_like(log_prob, max(0.0, 1.0 - self._progress.share_done()))
        return Anchor(log_prob, size.value.expand_as(log_prob), share_left)


@contextlib.contextmanager
def _as_learning(method: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"This was raised in the learner, by the agent's {method}.")
        raise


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
