"""Gives each of an agent's optimisers its way to sync gradients, its rates and its counts."""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchbeast.collective.buckets import Buckets
from torchbeast.collective.channel import Channel
from torchbeast.collective.reducers import (
    AveragedWeights,
    LocalGradients,
    NoTally,
    Reducer,
    SummedGradients,
    Tally,
)
from torchbeast.errors import UsageError
from torchbeast.learning.schedule import LearningRates
from torchbeast.settings.config import Config

if TYPE_CHECKING:
    from torchbeast.agents.agent import Agent


class SyncedOptimizer:
    """One optimiser of an agent. Its `reducer` sums its gradients over the learners."""

    def __init__(self, optimizer: Optimizer, reducer: Reducer) -> None:
        self.optimizer, self.reducer = optimizer, reducer
        self.rates = LearningRates(optimizer)
        self.num_steps = 0

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer_state_dict": self.reducer.gather(self.optimizer.state_dict()),
            "scheduler_state_dict": self.rates.state_dict(self.num_steps),
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Hyperparameters stay those of this run's settings."""
        parameters = dict(enumerate(self.reducer.parameters))
        state = {
            at: {name: self.reducer.divide(it, parameters.get(at)) for name, it in own.items()}
            for at, own in saved["optimizer_state_dict"]["state"].items()
        }
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
        for group in self.optimizer.param_groups:
            # RMSprop makes this only at its first step, and only if it has momentum then.
            for state in (self.optimizer.state.get(p, {}) for p in group["params"]):
                if group.get("momentum") and "square_avg" in state:
                    state.setdefault("momentum_buffer", torch.zeros_like(state["square_avg"]))
        self.num_steps = saved["scheduler_state_dict"]["last_epoch"]


def sync_optimizers(
    agent: "Agent",
    has_own_update: bool,
    config: Config,
    channel: Channel,
    hosts: Sequence[str],
    tally: Tally,
) -> tuple[Reducer, dict[str, SyncedOptimizer]]:
    """Returns the reducer that settles `tally`, and the optimisers by name.

    Under the stock update that reducer is the one optimiser's, so the tally rides with its
    gradients. An agent's own update takes any steps in any order, which a learner that is leaving
    could not follow. There the reducer has no gradients, and syncs once an update.
    """
    made: dict[str, Optimizer] = {}

    def make_parameters() -> list[Tensor]:
        made.update(_by_name(agent.make_optimizer(), has_own_update))
        return [] if has_own_update else _parameters_of(made[""])

    in_bfloat16, is_joined = config.sync_dtype == "bfloat16", channel.process_group is not None
    bucket_bytes = int(config.bucket_megabytes * 2**20)
    buckets = functools.partial(
        Buckets, channel, bucket_bytes=bucket_bytes, in_bfloat16=in_bfloat16
    )
    if config.shard and has_own_update:
        raise UsageError("--shard cannot follow an agent with its own update. Drop it.")
    if not is_joined:
        reducer = Reducer(make_parameters(), tally)
    elif config.shard:
        from torchbeast.collective.sharded import Sharded  # A second of imports.

        reducer = Sharded(agent, make_parameters, tally, channel, hosts, in_bfloat16)
    elif config.sync_every == 1:
        reducer = SummedGradients(make_parameters(), tally, buckets)
    else:
        weights: list[Tensor] = [p for p in agent.parameters() if p.is_floating_point()]
        reducer = AveragedWeights(
            make_parameters(), tally, buckets, weights, channel.size, config.sync_every
        )

    def reducer_of(name: str, optimizer: Optimizer) -> Reducer:
        if not has_own_update:
            return reducer
        if isinstance(reducer, SummedGradients):
            named = functools.partial(buckets, name=f"the optimiser {name}".strip())
            return SummedGradients(_parameters_of(optimizer), NoTally(), named)
        return LocalGradients(_parameters_of(optimizer), NoTally(), channel.size)

    return reducer, {name: SyncedOptimizer(it, reducer_of(name, it)) for name, it in made.items()}


def _by_name(made: Any, has_own_update: bool) -> dict[str, Optimizer]:
    if hasattr(made, "param_groups"):
        return {"": made}
    is_named = isinstance(made, Mapping) and all(
        name and isinstance(name, str) and hasattr(it, "param_groups") for name, it in made.items()
    )
    if not (is_named and made):
        raise UsageError(
            f"make_optimizer must return an optimiser, or a dict of them by name, not {made!r:.80}."
        )
    if not has_own_update:
        raise UsageError(
            f"make_optimizer names its optimisers ({', '.join(made)}), so the agent needs an "
            "update(rollout, optimize) that calls optimize(loss_fn, name) for each."
        )
    return dict(made)


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
