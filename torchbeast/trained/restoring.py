"""Builds a checkpoint's agent on the CPU, with no env."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from torchbeast import presets
from torchbeast.acting.offers import Offer
from torchbeast.acting.probes import make_greedy
from torchbeast.agents.agent import Agent
from torchbeast.agents.building import build_agent
from torchbeast.config import Config
from torchbeast.evaluation.saved_run import check_importable
from torchbeast.runs import trust
from torchbeast.runs.checkpoints import restore_weights

_ATARI_SIDE = 84


def offer_of(saved: Mapping[str, Any]) -> Offer:
    if saved.get("spaces"):
        return Offer.from_saved(saved["spaces"])
    # In 2019 both networks took Atari's frames, and began with a convolution.
    weights = saved["model_state_dict"]
    channels = next(iter(weights.values())).shape[1]
    frames = spaces.Box(0, 255, (channels, _ATARI_SIDE, _ATARI_SIDE), np.uint8)
    return Offer(frames, spaces.Discrete(len(weights["policy.bias"])), [], has_lives=False)


def settings_of_agent(
    path: Path, saved: Mapping[str, Any], given: Mapping[str, Any], remedy: str
) -> Config:
    """The checkpoint's, beneath the `given` agent and agent_kwargs. `remedy` names an agent."""
    config = Config(**presets.layer(saved["flags"], given))
    check_importable("agent", config.agent or "", remedy)
    presets.require_secrets(config, ["agent_kwargs"])
    trust.check_saved({"agent": config.agent}, given, path)
    return config


def restore_agent(
    path: Path,
    saved: Mapping[str, Any],
    offer: Offer,
    config: Config,
    greedy: bool,
    make: Callable[..., Agent] | None = None,
) -> Agent:
    """Ready to act. `make` takes the place of the config's agent."""
    # First weights that are thrown away should not move the caller's random stream.
    with torch.random.fork_rng(devices=[]):
        agent = build_agent(make, offer.observation_space, offer.action_space, config)
    restore_weights(agent, saved, path, config)
    if greedy:
        make_greedy(agent, offer, torch.device("cpu"))
    return agent.eval().requires_grad_(False)
