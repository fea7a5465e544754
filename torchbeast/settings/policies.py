"""Which policy plays each of an env's players, and which agent each policy has."""

import collections
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from torchbeast.errors import UsageError, did_you_mean

# The players of each policy, by their places among the env's. A single-agent env has ALONE.
Teams = dict[str, list[int]]
ALONE: Teams = {"": []}

_MOST_NAMED = 40


def assign_players(setting: str, players: Sequence[str], spaces: Sequence[Any]) -> Teams:
    """Follows --policies. `spaces` has an entry for each player; a policy's must be equal."""
    if setting == "separate":
        return {name: [at] for at, name in enumerate(players)}
    if setting == "auto":
        return _by_spaces(players, spaces)
    try:
        teams = _as_typed(setting, players)
        for name, team in teams.items():
            if odd := [at for at in team if spaces[at] != spaces[team[0]]]:
                one, other = players[team[0]], players[odd[0]]
                raise ValueError(f"{one} and {other} differ in spaces, so cannot share {name}")
    except (ValueError, RecursionError) as error:
        raise UsageError(f"--policies: {error}. The players are {listed(players)}.") from None
    return teams


def _by_spaces(players: Sequence[str], spaces: Sequence[Any]) -> Teams:
    teams: list[list[int]] = []
    for at, own in enumerate(spaces):
        if same := next((team for team in teams if spaces[team[0]] == own), None):
            same.append(at)
        else:
            teams.append([at])
    names = []
    for team in teams:
        stems = {re.sub(r"[-_ ]?\d+$", "", players[at]) for at in team}
        names.append((len(stems) == 1 and stems.pop()) or "shared")
    uses = collections.Counter(names)
    is_clear = max(uses.values()) == 1
    return {
        name if is_clear else players[team[0]]: team
        for name, team in zip(names, teams, strict=True)
    }


def _as_typed(setting: str, players: Sequence[str]) -> Teams:
    """Takes a list of players for each policy, or a policy for each player."""
    form = f"""it must be auto, separate or JSON such as '{{"red": ["{players[0]}"]}}'"""
    try:
        # As pairs, because a dict would hide a name that was typed twice.
        pairs = json.loads(setting, object_pairs_hook=tuple)
    except ValueError:
        raise ValueError(form) from None
    if not isinstance(pairs, tuple):
        raise ValueError(form)
    teams: Teams = {}
    seated: set[str] = set()
    for key, value in pairs:
        if not isinstance(value, str | list) or not (key and value):
            raise ValueError(form)
        is_by_player = isinstance(value, str) and key in players
        policy, team = (value, key) if is_by_player else (key, value)
        for player in map(str, [team] if isinstance(team, str) else team):
            if player not in players:
                raise ValueError(f"there is no player {player!r}")
            if player in seated:
                raise ValueError(f"it names {player} twice")
            seated.add(player)
            teams.setdefault(str(policy), []).append(players.index(player))
    if unseated := [player for player in players if player not in seated]:
        raise ValueError(f"{listed(unseated)} {'has' if len(unseated) == 1 else 'have'} no policy")
    return {name: sorted(team) for name, team in teams.items()}


def sides_of(teams: Teams) -> Teams:
    """Who can play against whom: the policies if there are several, or else the players."""
    return teams if len(teams) > 1 else {str(at): [at] for team in teams.values() for at in team}


def agents_by_policy(agent: Any, teams: Teams, players: Sequence[str]) -> dict[str, Any]:
    """Takes one agent for all, a dict of them, or --agent's `policy=module:Class,...`."""
    if isinstance(agent, str) and "=" in agent:
        parts = (part.strip().rpartition("=") for part in agent.split(","))
        agent = {policy.strip(): name.strip() for policy, _, name in parts}
    if not isinstance(agent, Mapping):
        return dict.fromkeys(teams, agent)
    if not players:
        raise UsageError("This env has no players, so it takes one agent and not one by policy.")
    for name in agent.keys() - teams:
        hint = did_you_mean(str(name), teams)
        raise UsageError(
            f"There is no policy {name!r} for an agent.{hint} {describe_teams(teams, players)}"
        )
    return {name: agent.get(name) for name in teams}


def describe_teams(teams: Teams, players: Sequence[str]) -> str:
    """A sentence that names each policy and its players."""
    parts = [f"{name} ({listed([players[at] for at in team])})" for name, team in teams.items()]
    return f"The {'policies are' if len(parts) > 1 else 'policy is'} {listed(parts)}."


def listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + f" and {more} more" * (more > 0)
