"""What a learner needs of whatever steps its envs: actor.py and tensor_actor.py both offer it."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torchbeast.acting.policy import PolicySpec
from torchbeast.agents.agent import Agent
from torchbeast.agents.data import Rollout, Summary
from torchbeast.learning.compute import Times


class RolloutSource(Protocol):
    """Copies of the agents that act on envs. Lists have an entry for each policy."""

    @property
    def specs(self) -> Sequence[PolicySpec]:
        """Those that learn come first."""

    @property
    def path(self) -> str:
        """How acting computes, for the run's first line."""

    def publish(self, versions: Sequence[int]) -> None:
        """Acts with the learner's present weights from now on, and marks those steps `versions`."""

    def wait(
        self, min_versions: Sequence[int], should_stop: Callable[[], bool]
    ) -> list[int] | None:
        """Waits until a policy has a whole rollout, or until `should_stop`.

        Returns the columns that each has finished, with no step older than `min_versions`.
        """

    def take(self, policy: int, waiting: int) -> tuple[Rollout, Summary | None]:
        """A rollout of its `waiting` columns. With none, it is blank and has no summary."""

    def blank_rollout(self, policy: int) -> Rollout:
        """One column of no env, with no valid step."""

    def take_times(self) -> Times:
        """Where the time since the last call went."""

    def set_env_options(self, env_options: bytes) -> None:
        """Gives every later reset this JSON as its `options`."""

    def copy_agent(self, policy: int) -> Agent:
        """With the learner's weights. The learner's own agent cannot be copied under --shard."""

    def watch_layers(self) -> None:
        """Takes the learner's agents, with any hooks that they have now, for unchanged."""

    def close(self) -> None: ...
