"""Builds the agents of a checkpoint with no env at hand."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from torchbeast.agents.actor_critic import ActorCritic, build_agent
from torchbeast.agents.agent import Agent
from torchbeast.errors import UsageError, did_you_mean
from torchbeast.fleet.handshake import EnvSpaces
from torchbeast.runs import trust
from torchbeast.runs.checkpoints import restore_weights
from torchbeast.runs.saved_policies import saved_policies, teams_in
from torchbeast.settings import presets
from torchbeast.settings.config import Config
from torchbeast.settings.policies import describe_teams

_ATARI_SIDE = 84


def choose_policy(saved: Mapping[str, Any], name: str | None) -> dict[str, Any]:
    """One of `saved_policies`, by its name or a player's. Its `players` are then that one alone."""
    policies, (teams, players) = saved_policies(saved), teams_in(saved)
    if name is None and len(policies) == 1:
        return next(iter(policies.values()))
    if not players:
        raise UsageError("This run's env has no players, so its one policy has no name.")
    if name in policies:
        return policies[name]
    if name in players:
        player = players.index(name)
        own = next(it for it in policies.values() if player in it["players"])
        return own | {"players": [player]}
    problem = "Name a policy or a player."
    if name is not None:
        problem = f"There is no policy or player {name!r}.{did_you_mean(name, [*teams, *players])}"
    raise UsageError(f"{problem} {describe_teams(teams, players)}")


def env_spaces_of(saved: Mapping[str, Any]) -> EnvSpaces:
    if saved.get("spaces"):
        return EnvSpaces.from_saved(saved["spaces"])
    # In 2019 both networks took Atari's frames, and began with a convolution.
    weights = saved["model_state_dict"]
    channels = next(iter(weights.values())).shape[1]
    frames = spaces.Box(0, 255, (channels, _ATARI_SIDE, _ATARI_SIDE), np.uint8)
    return EnvSpaces(frames, spaces.Discrete(len(weights["policy.bias"])), [], has_lives=False)


def settings_of_agent(
    path: Path, saved: Mapping[str, Any], given: Mapping[str, Any], remedy: str
) -> Config:
    """The checkpoint's, beneath the `given` agent and agent_kwargs. `remedy` names an agent."""
    config = Config(**presets.layer(saved["flags"], given))
    check_importable("agent", config.agent or "", remedy)
    presets.require_secrets(config, ["agent_kwargs"])
    trust.check_saved({"agent": config.agent}, given, path)
    return config


def check_importable(kind: str, name: str, remedy: str) -> None:
    if "<" in name or "__main__:" in name:
        raise UsageError(
            f"This run's {kind} is {name}, which only its script could build. "
            f"Put it in a module, and give {remedy}."
        )


def restore_agent(
    path: Path,
    saved: Mapping[str, Any],
    env_spaces: EnvSpaces,
    config: Config,
    make: Callable[..., Agent] | None = None,
) -> Agent:
    """Ready to act, and no more. `make` takes the place of the config's agent."""
    config = config.with_players(env_spaces.players)
    # First weights that are thrown away should not move the caller's random stream.
    with torch.random.fork_rng(devices=[]):
        agent = build_agent(make, env_spaces.observation_space, env_spaces.action_space, config)
    restore_weights(agent, saved, path, config)
    if isinstance(agent, ActorCritic):
        agent._drop_critic()
    return agent.eval().requires_grad_(False)
