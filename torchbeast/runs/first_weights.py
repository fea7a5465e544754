"""The weights that a run starts from."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torchbeast.agents.agent import Agent
from torchbeast.collective.joining import copy_from_first, world
from torchbeast.errors import UsageError
from torchbeast.runs.checkpoints import copy_fitting_weights, load_checkpoint, restore_weights
from torchbeast.runs.directory import CHECKPOINT, find_checkpoint
from torchbeast.runs.saved_policies import saved_policies, teams_in
from torchbeast.settings.config import Config
from torchbeast.settings.policies import Teams, describe_teams


def give_weights(
    agents: Mapping[str, Agent],
    states: Mapping[str, Any],
    path: Path,
    config: Config,
    teams: Teams,
    players: Sequence[str],
) -> list[str]:
    """Those of the saved `states`, or else of --init_from, or else rank 0's. Returns news."""
    news = []
    if config.init_from and not states and world().rank == 0:
        news = _copy_weights(config, agents, teams, players)
    for name, agent in agents.items():
        if states:
            restore_weights(agent, states[name], path / CHECKPOINT, config)
        else:
            copy_from_first(agent, world())
    return news


def _copy_weights(
    config: Config, agents: Mapping[str, Agent], teams: Teams, players: Sequence[str]
) -> list[str]:
    """For --init_from. A policy takes the weights of that which had one of its players."""
    assert config.init_from
    path = find_checkpoint(config.init_from, config.savedir)
    saved, news = load_checkpoint(path), []
    sources, names = list(saved_policies(saved).values()), teams_in(saved)[1]
    by_player = {names[player]: source for source in sources for player in source["players"]}
    for name, agent in agents.items():
        known = [by_player[players[at]] for at in teams[name] if players[at] in by_player]
        if known or len(sources) == 1:
            words = copy_fitting_weights(agent, [*known, *sources][0], path)
            news.append(f"{name}: " * (len(agents) > 1) + words)
        elif by_player.keys() & players:
            news.append(f"{name}: {path} has none of its players, so it starts anew.")
        else:
            raise UsageError(
                f"--init_from: this env has none of the players of {path}. "
                + describe_teams(*teams_in(saved))
            )
    return news
