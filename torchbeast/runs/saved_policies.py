"""The policies in a checkpoint, and their players."""

from collections.abc import Mapping, Sequence
from typing import Any

from torchbeast.errors import UsageError
from torchbeast.settings.policies import ALONE, Teams, agents_by_policy, describe_teams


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
        return ALONE, []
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
