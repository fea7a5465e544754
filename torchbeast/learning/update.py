"""One update: the optimiser steps on a rollout's minibatches."""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor

from torchbeast.collective.buckets import Buckets
from torchbeast.collective.channel import Channel
from torchbeast.collective.reducers import AveragedWeights, Reducer, SummedGradients, Tally
from torchbeast.learning import diagnostics
from torchbeast.learning.losses import errors_of, log_prob_of
from torchbeast.learning.ppo import AdvantageSize, Anchor
from torchbeast.learning.schedule import LearningRates, rate_factor
from torchbeast.learning.step import Readings, optimize, read
from torchbeast.settings.config import Config

if TYPE_CHECKING:
    from torchbeast.agents.agent import Agent
    from torchbeast.agents.data import Output, Rollout


class Progress(Tally, Protocol):
    """How far the run is, which all learners agree on."""

    def share_done(self) -> float:
        """From 0 to 1, as of the last sync."""


class Updater:
    """A policy as it learns: an agent, its optimiser, the sync of its gradients, and its rate."""

    path = "eager torch"  # How it computes, for the run's first line.

    def __init__(
        self,
        agent: "Agent",
        config: Config,
        channel: Channel,
        hosts: Sequence[str],
        progress: Progress,
    ) -> None:
        self.agent = agent
        self._config, self._progress = config, progress
        self._is_alone = channel.size == 1
        self.metric_names: set[str] = set()  # Of all that the loss has returned.
        self.advantage_size = None
        if config.loss == "ppo":
            self.advantage_size = AdvantageSize(next(agent.parameters()).device)
        self.reducer = self._make_reducer(channel, hosts)
        self._rates, self._num_steps = LearningRates(self.optimizer), 0
        self._follow_schedule()

    def configure(self, config: Config, has_new_rate: bool) -> None:
        """Takes the settings that a user's loop has changed."""
        self._config = config
        if has_new_rate:
            self._rates.restart_from(config.learning_rate)
        self._follow_schedule()

    def warnings(self) -> list[str]:
        if not isinstance(self.reducer, SummedGradients):
            return []
        synced = set(self.reducer.parameters)
        names = [n for n, p in self.agent.named_parameters() if p.requires_grad and p not in synced]
        return [
            f"make_optimizer leaves out {name}, so its gradient is not synced. If you train it "
            "yourself, sum the gradient with torchbeast.collective.world().all_reduce."
            for name in names[:1]
        ]

    def update(self, rollout: "Rollout") -> list[tuple[dict[str, float], bool]]:
        """For each minibatch: this learner's metrics, and whether its step changed the weights."""
        rates, steps, config = [], [], self._config
        self._follow_schedule()
        if self.advantage_size:
            rollout = rollout._replace(anchor=self._anchor(rollout, self.advantage_size))
        for part in minibatches(rollout, config.epochs, config.minibatches, self._is_alone):
            steps.append(self.step(part))
            rates.append(self._rates.take_rate_in_use())
            self._num_steps += steps[-1].may_have_stepped
        self._follow_schedule()
        return [
            (
                values | {"learning_rate": rate},
                step.may_have_stepped and math.isfinite(values["grad_norm"]),
            )
            for values, rate, step in zip(read(steps), rates, steps, strict=True)
        ]

    def state_dict(self) -> dict[str, Any]:
        """The same under any reducer. Unless that one `is_replicated`, all ranks must call it."""
        return {
            "model_state_dict": self.agent.state_dict(),
            "optimizer_state_dict": self.reducer.gather(self.optimizer.state_dict()),
            "scheduler_state_dict": self._rates.state_dict(self._num_steps),
        } | ({"advantage_sums": self.advantage_size.sums} if self.advantage_size else {})

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Restores all but the agent. Hyperparameters stay those of this run's settings."""
        parameters = dict(enumerate(self.reducer.parameters))
        state = {
            at: {name: self.reducer.divide(it, parameters.get(at)) for name, it in own.items()}
            for at, own in saved["optimizer_state_dict"]["state"].items()
        }
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
        if self.advantage_size and "advantage_sums" in saved:
            self.advantage_size.sums.copy_(saved["advantage_sums"])
        for group in self.optimizer.param_groups:
            # RMSprop makes this only at its first step, and only if it has momentum then.
            for state in (self.optimizer.state.get(p, {}) for p in group["params"]):
                if group.get("momentum") and "square_avg" in state:
                    state.setdefault("momentum_buffer", torch.zeros_like(state["square_avg"]))
        self._num_steps = saved["scheduler_state_dict"]["last_epoch"]

    def _follow_schedule(self) -> None:
        self._rates.scale(rate_factor(self._config, self._progress.share_done()))

    def step(self, rollout: "Rollout") -> Readings:
        """One optimiser step on a minibatch."""
        compute_loss = functools.partial(self._loss_with_diagnostics, rollout)
        return optimize(compute_loss, self.optimizer, self.reducer, self._config.grad_norm_clipping)

    def loss(self, rollout: "Rollout") -> tuple[Tensor, Mapping[str, Any]]:
        """Returns `agent.loss`. A subclass may use a kernel that has no second derivative."""
        return self.agent.loss(rollout)

    def output(self, rollout: "Rollout") -> "Output":
        """Runs the agent, [T + 1, B]. A subclass may use a kernel that has no gradient."""
        return self.agent(rollout.steps, rollout.state)[0]

    def _loss_with_diagnostics(self, rollout: "Rollout") -> tuple[Tensor, Mapping[str, Any]]:
        with _as_learning(), diagnostics.collecting() as figures:
            loss, metrics = self.loss(rollout)
        self.metric_names.update(metrics)
        return loss, {**figures, **metrics}

    @torch.no_grad()
    def _anchor(self, rollout: "Rollout", size: AdvantageSize) -> Anchor:
        with _as_learning():
            output = self.output(rollout)
            log_prob, reward = log_prob_of(output, rollout), self.agent.reward(rollout)
            _, advantage, _ = errors_of(log_prob, output, rollout, self._config, reward)
        size.add(advantage, rollout.valid)
        share_left = torch.full_like(log_prob, max(0.0, 1.0 - self._progress.share_done()))
        return Anchor(log_prob, size.value.expand_as(log_prob), share_left)

    def _make_optimizer(self) -> list[Tensor]:
        """Returns its parameters."""
        self.optimizer = self.agent.make_optimizer()
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def _make_reducer(self, channel: Channel, hosts: Sequence[str]) -> Reducer:
        agent, config, tally = self.agent, self._config, self._progress
        if channel.process_group is None:
            return Reducer(self._make_optimizer(), tally)
        in_bfloat16 = config.sync_dtype == "bfloat16"
        if config.shard:
            from torchbeast.collective.sharded import Sharded  # A second of imports.

            return Sharded(agent, self._make_optimizer, tally, channel, hosts, in_bfloat16)
        bucket_bytes = int(config.bucket_megabytes * 2**20)
        buckets = functools.partial(
            Buckets, channel, bucket_bytes=bucket_bytes, in_bfloat16=in_bfloat16
        )
        if config.sync_every == 1:
            return SummedGradients(self._make_optimizer(), tally, buckets)
        weights: list[Tensor] = [p for p in agent.parameters() if p.is_floating_point()]
        return AveragedWeights(
            self._make_optimizer(), tally, buckets, weights, channel.size, config.sync_every
        )


@contextlib.contextmanager
def _as_learning() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note("This was raised in the learner, by the agent's loss.")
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
