"""The policies that a run trains: whose rollout comes next, and what its update counts for."""

import collections
import dataclasses
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from torchbeast.agents.data import ANY_VERSION, Rollout
from torchbeast.collective.group import Group
from torchbeast.collective.reducers import Reducer
from torchbeast.errors import Diverged, UsageError
from torchbeast.fleet.handshake import EnvSpaces
from torchbeast.learning.compute import span
from torchbeast.learning.losses import clip_and_scale
from torchbeast.learning.update import StepResult, Updater
from torchbeast.runs.decision import StopDecision
from torchbeast.runs.loop_settings import LoopSettings
from torchbeast.runs.metrics import Metrics

MAX_SKIPS_IN_A_ROW = 100
# The engine's metrics of each step. A named optimiser has columns of its own for them.
_OF_A_STEP = "total_loss", "grad_norm", "learning_rate"


@dataclasses.dataclass(eq=False)
class Policy:
    """An agent as it learns. That of a single-agent env has no name and no players."""

    name: str
    players: Sequence[int]
    spaces: EnvSpaces
    updater: Updater
    rollouts: int = 0  # So far, which is the version of its weights.
    last_rollout: Rollout | None = None

    def identity(self) -> dict[str, Any]:
        """What opens its weights with no env at hand."""
        return {"players": list(self.players), "spaces": self.spaces.to_saved()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Restores all but the agent, from its entry of `saved_policies`."""
        self.updater.load_state_dict(saved)
        self.rollouts = saved["rollouts"]


class Policies:
    """All of a run's. `current` is that of the last rollout or update, the same on all learners."""

    def __init__(
        self,
        policies: Sequence[Policy],
        batch_size: int,
        settings: LoopSettings,
        metrics: Metrics,
        decision: StopDecision,
        learners: Group,
    ) -> None:
        """`batch_size` is that of a whole rollout on this learner."""
        self._policies, self._batch_size, self._settings = policies, batch_size, settings
        self._metrics, self._decision, self._learners = metrics, decision, learners
        self.current, self.chosen = policies[0], -1  # The place of the last rollout's policy.
        self._skips_in_a_row = collections.Counter[str]()  # By optimiser and policy.

    def __iter__(self) -> Iterator[Policy]:
        return iter(self._policies)

    def __len__(self) -> int:
        return len(self._policies)

    @property
    def reducer(self) -> Reducer:
        """Through which the learners sync between updates."""
        return self.current.updater.reducer

    @property
    def versions(self) -> list[int]:
        """Of each policy's weights."""
        return [policy.rollouts for policy in self]

    @property
    def min_versions(self) -> list[int]:
        """The oldest whose steps --max_policy_lag lets each policy learn from."""
        max_lag = self._settings.current.max_policy_lag
        if max_lag is None:
            return [ANY_VERSION] * len(self.versions)
        return [max(0, version - max_lag) for version in self.versions]

    @property
    def is_skipping(self) -> bool:
        """Whether the last step of any optimiser was skipped."""
        return any(self._skips_in_a_row.values())

    def choose(self, waiting: Sequence[int]) -> int:
        """Whose rollout is next, given each one's finished columns. All learners call it.

        Of those that any learner has a whole rollout for, they take turns, because one that waited
        for ever would stop that learner's envs.
        """
        count, is_whole = len(self), [columns >= self._batch_size for columns in waiting]
        if count > 1 and self._learners.size > 1:
            is_whole = self._learners.all_reduce(torch.tensor(is_whole, dtype=torch.int64)).tolist()
        turns = [(self.chosen + 1 + ahead) % count for ahead in range(count)]
        self.chosen = next((policy for policy in turns if is_whole[policy]), 0)
        self.current = self._policies[self.chosen]
        return self.chosen

    def observe(self, rollout: Rollout, is_blank: bool = False) -> None:
        """Shows the running statistics, and then the agent, a fresh rollout."""
        agent, config = self.current.updater.agent, self._settings.current
        if agent.normalizers is not None and not is_blank:
            reward = clip_and_scale(rollout.steps.reward[1:], config)
            agent.normalizers.add(rollout, reward, config.discounting)
        self.share_statistics()
        agent.observe(rollout)

    def share_statistics(self) -> None:
        """Once after each sync, so that --sync_every makes these collectives as rare."""
        if not self._decision.are_statistics_due:
            return
        self._decision.are_statistics_due = False
        if size := self.current.updater.advantage_size:
            size.share(self._learners)
        if (normalizers := self.current.updater.agent.normalizers) is not None:
            normalizers.share()

    def update(self, rollout: Rollout) -> list[StepResult]:
        """Has the rollout's policy learn from it."""
        if len(self) > 1:
            self.current, rollout = self._named(rollout.policy), rollout._replace(policy=None)
        with span("learning"):
            return self.current.updater.update(rollout)

    def count(self, steps: Sequence[StepResult], unlogged: set[str]) -> dict[str, float]:
        """Logs the steps of an update, but for the `unlogged` metrics. Returns their means."""
        by_name = collections.defaultdict(list)
        for step in steps:
            own = f"/{step.optimizer}" if step.optimizer else ""
            values = {name + own * (name in _OF_A_STEP): x for name, x in step.metrics.items()}
            for name, value in values.items():
                by_name[name].append(value)
            # Otherwise another learner has left, and there was no step.
            if step.is_applied or not math.isfinite(step.metrics["grad_norm"]):
                logged = {name: x for name, x in values.items() if name not in unlogged}
                self._count_step(logged, own, step.is_applied)
        return {
            name: it[0] if len(it) == 1 else statistics.mean(it) for name, it in by_name.items()
        }

    def state_dict(self, vector_size: int) -> dict[str, Any]:
        """Their part of a checkpoint."""
        if not (first := self._policies[0]).players:
            spaces = first.spaces.to_saved() | {"vector_size": vector_size}
            return first.updater.state_dict() | {"spaces": spaces}
        return {
            "policies": {
                it.name: it.updater.state_dict() | it.identity() | {"rollouts": it.rollouts}
                for it in self
            }
        }

    def _named(self, name: str | None) -> Policy:
        for policy in self:
            if policy.name == name:
                return policy
        names = ", ".join(policy.name for policy in self)
        raise UsageError(f"rollout.policy is {name!r}. Set it to one of {names}.")

    def _count_step(self, values: dict[str, float], of_optimizer: str, is_applied: bool) -> None:
        of_policy = f"/{self.current.name}" * (len(self) > 1)
        self._metrics.add_values(values | {name + of_policy: x for name, x in values.items()})
        self._metrics.count_step(is_applied, of_optimizer)
        key = of_optimizer + of_policy
        self._skips_in_a_row[key] = 0 if is_applied else self._skips_in_a_row[key] + 1
        if self._skips_in_a_row[key] >= MAX_SKIPS_IN_A_ROW:
            raise Diverged(
                f"The gradient{f' of {key[1:]}' * bool(key)} was NaN or infinite in "
                f"{MAX_SKIPS_IN_A_ROW} updates in a row. Look for the cause in the agent's loss, "
                "or lower --learning_rate."
            )
