"""What a run says as it starts: what trains where, and what looks wrong."""

import itertools
import logging

import torch

from torchbeast.acting.fleet import Fleet
from torchbeast.agents.agent import Agent
from torchbeast.agents.building import warn_of_modes
from torchbeast.collective.group import gather_json
from torchbeast.collective.joining import world
from torchbeast.envs.images import describe_images
from torchbeast.runs.run import Run
from torchbeast.startup import Plan

_MOST_IMAGES = 8


def announce(run: Run, plan: Plan, agent: Agent, device: torch.device, fleet: Fleet) -> None:
    config, size = run.config, plan.place.size
    what = f"{type(agent).__name__} on {config.env} with preset {config.preset}, seed {config.seed}"
    what = ", ".join([what, *describe_images(agent.observation_space)[:_MOST_IMAGES]])
    here = f"device {device}: {fleet.description}."
    if not plan.place.is_launched:
        run.say(f"Training {what}, {here}")
    else:
        how = "shard" if config.shard else f"sync every {config.sync_every}"
        backend = torch.distributed.get_backend()
        run.say(f"Training {what}, learners {size}, backend {backend}, {how}.")
        for rank, text in enumerate(gather_json(world(), here)):
            run.say(f"Rank {rank}, {text}")
    steps = run.metrics.steps
    run.say(f"{f'Resuming from step {steps} in' if steps else 'Writing to'} {run.path}")
    if plan.earlier_metadata and not steps:
        run.say("This run has no checkpoint, so it starts again with its saved settings.")
    warnings = plan.warnings + warn_of_modes(agent)
    if plan.given.episodic_life and not fleet.offer().has_lives:
        warnings.append('--episodic_life has no effect: the env\'s reset gives no info["lives"].')
    if plan.given.normalize_observations and not (
        agent.normalizers and agent.normalizers.observations
    ):
        warnings.append("--normalize_observations has no effect: no leaf is a Box of floats.")
    for warning in dict.fromkeys(itertools.chain(*gather_json(world(), warnings))):
        run.say(warning, logging.WARNING)
