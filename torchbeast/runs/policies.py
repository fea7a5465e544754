"""The policies that a run trains: whose rollout comes next, and their part of a checkpoint."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torchbeast.agents.data import Rollout
from torchbeast.collective.group import Group
from torchbeast.errors import UsageError
from torchbeast.fleet.handshake import EnvSpaces
from torchbeast.learning.update import Updater
from torchbeast.settings.policies import Teams, agents_by_policy, describe_teams


@dataclasses.dataclass(eq=False)
class Policy:
    """An agent as it learns. That of a single-agent env has no name and no players."""

    name: str
    players: Sequence[int]
    spaces: EnvSpaces
    updater: Updater
    batch_size: int  # Of a whole rollout on this learner.
    rollouts: int = 0  # So far, which is the version of its weights.
    skips_in_a_row: int = 0
    last_rollout: Rollout | None = None

    def identity(self) -> dict[str, Any]:
        """What opens its weights with no env at hand."""
        return {"players": list(self.players), "spaces": self.spaces.to_saved()}


def choose_next(is_whole: Sequence[bool], last: int, learners: Group) -> int:
    """The next policy after the `last` of which any learner has a whole rollout. A collective.

    They take turns, because one that waited for ever would stop that learner's envs.
    """
    if len(is_whole) > 1 and learners.size > 1:
        is_whole = learners.all_reduce(torch.tensor(is_whole, dtype=torch.int64)).tolist()
    turns = [(last + 1 + ahead) % len(is_whole) for ahead in range(len(is_whole))]
    return next((policy for policy in turns if is_whole[policy]), 0)


def state_of(policies: Sequence[Policy], vector_size: int) -> dict[str, Any]:
    """Their part of a checkpoint."""
    if not (first := policies[0]).players:
        spaces = first.spaces.to_saved() | {"vector_size": vector_size}
        return first.updater.state_dict() | {"spaces": spaces}
    return {
        "policies": {
            it.name: it.updater.state_dict() | it.identity() | {"rollouts": it.rollouts}
            for it in policies
        }
    }


def saved_policies(saved: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Each policy of a checkpoint, in the form of a single-agent env's checkpoint."""
    if "policies" not in saved:
        rollouts = saved.get("counters", {}).get("rollouts", 0)
        return {"": {**saved, "players": [], "rollouts": rollouts}}
    agents = agents_by_policy(saved["flags"].get("agent"), *teams_in(saved))
    return {
        name: {**saved, **own, "flags": saved["flags"] | {"agent": agents[name]}}
        for name, own in saved["policies"].items()
    }


def teams_in(saved: Mapping[str, Any]) -> tuple[Teams, list[str]]:
    """The players of each policy of a checkpoint, and the names of all players."""
    if not (policies := saved.get("policies")):
        return {"": []}, []
    names = next(iter(policies.values()))["spaces"]["players"]
    return {name: own["players"] for name, own in policies.items()}, names


def check_same_teams(saved: Mapping[str, Any], teams: Teams, players: Sequence[str]) -> None:
    """Refuses to resume on an env whose players the saved policies were not trained for."""
    if (before := teams_in(saved)) != (teams, list(players)):
        had = describe_teams(*before) if before[1] else "It had no players."
        raise UsageError(
            f"This env's players are not those of the saved run. {had} Use the run's own env, or "
            "start a new run with --init_from."
        )
