"""What an agent is shown, what it returns, and what it learns from."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import optree
import torch
from torch import Tensor

from torchbeast.agents.distributions import Policy
from torchbeast.errors import UsageError
from torchbeast.learning.ppo import Anchor

# A tensor, or tuples, lists and dicts of tensors to any depth. None and () have no leaves.
Nest = Any
# As the oldest `policy_version` that may be learned from, it sets no limit on the policy lag.
ANY_VERSION = -1


class Step(NamedTuple):
    """Rows of env results. Leaves are [T, B, ...]; T is 1 when acting."""

    observation: Nest  # Nested as the observation space is.
    last_action: Nest  # The action that led here; zero after an invalid step.
    reward: Tensor  # Its result; zero after an invalid step.
    first: Tensor  # Whether the row opens an episode.
    info: dict[str, Tensor]  # For each of --info_keys: `key`, zero unless `_key` is true.
    player: Tensor | None = None  # Its place in `config.players`, if the env has players.
    env_id: Tensor | None = None  # From 0 to --num_actors - 1. Outside training, the last of those.


class Output(NamedTuple):
    """An agent's answer to T rows of B envs."""

    policy: Policy  # Of batch shape [T, B], with `sample`, `mode`, `log_prob` and `entropy`.
    value: Tensor  # [T, B]
    extras: Nest = ()  # Optional, [T, B, ...]. Those computed while acting are in the rollout.


class Rollout(NamedTuple):
    """T steps of B envs. `action[t]` answers row t of `steps`, and row t + 1 is its result."""

    steps: Step  # [T + 1, B, ...]
    extras: Nest  # [T + 1, B, ...]
    action: Nest  # [T, B, ...], as sampled.
    log_prob: Tensor  # [T, B], under the policy that acted.
    terminated: Tensor  # [T, B]; the step ended its episode, and nothing follows it.
    valid: Tensor  # [T, B]; false between an episode's final row and the next one's first.
    policy_version: Tensor  # [T, B]; the rollouts that the acting weights had learned from.
    state: Nest  # [B, ...], before row 0.
    env_id: Tensor  # [B]
    anchor: Anchor | None = None  # Private. An update sets it for --loss ppo.
    policy: str | None = None  # Whose columns these are, if the run has several policies.

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Rollout":
        """The same rollout, with every leaf on `device`."""
        return _map_columns(lambda _, leaf: leaf.to(device, non_blocking=non_blocking), self)

    def columns(self, index: slice | Sequence[int] | Tensor) -> "Rollout":
        """The rollout of some columns, chosen by a slice, positions or a mask."""
        return _map_columns(lambda dim, leaf: leaf[:, index] if dim else leaf[index], self)

    @staticmethod
    def cat(rollouts: Sequence["Rollout"]) -> "Rollout":
        """Joins rollouts of one length, and of one policy, along B."""
        if len({rollout.policy for rollout in rollouts}) > 1:
            raise UsageError("These rollouts are of different policies, so they cannot be joined.")
        return _map_columns(lambda dim, *leaves: torch.cat(leaves, dim), *rollouts)


class Summary(Protocol):
    """What the log needs of a rollout, which its source has counted."""

    @property
    def valid_steps(self) -> int: ...
    @property
    def episode_step_sum(self) -> int: ...
    @property
    def lost_episodes(self) -> int: ...
    @property
    def episode_returns(self) -> list[float]: ...
    @property
    def episode_columns(self) -> list[int]: ...
    @property
    def episode_length_sum(self) -> int: ...
    @property
    def oldest_version(self) -> int: ...
    @property
    def mean_version(self) -> float: ...
    @property
    def queued_columns(self) -> int: ...
    @property
    def dropped_columns(self) -> int: ...


def _map_columns(function: Any, *rollouts: Rollout) -> Rollout:
    """Calls `function(dim, *leaves)` on matching leaves, where `dim` is the dimension of B."""
    fields = {
        name: optree.tree_map(
            functools.partial(function, 0 if name in ("state", "env_id") else 1), *nests
        )
        for name, *nests in zip(Rollout._fields, *rollouts, strict=True)
        if name != "policy"
    }
    return Rollout(**fields, policy=rollouts[0].policy)
