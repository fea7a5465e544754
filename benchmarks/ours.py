"""Our side of a rate: a real run through the public API, in a process that runs.py launches."""

import json
import sys
from typing import Any

import torchbeast
from benchmarks.cpu_profile import read_clocks, shares_since
from benchmarks.meter import Meter
from benchmarks.side import end_with_launcher, tell


def train(
    settings: dict[str, Any], seconds: float, warm_up: float, learns: bool, over_tcp: bool
) -> None:
    """Goes on until it is stopped, so that its memory can be measured."""
    if over_tcp:
        from benchmarks.over_tcp import with_tcp_servers

        settings = with_tcp_servers(settings)
    config = torchbeast.Config(**settings, savedir=".", total_steps=10**12, disable_checkpoint=True)
    with torchbeast.Learner(config=config) as learner:
        num_envs = learner.config.num_actors
        meter = Meter(num_envs, learner.config.batch_size, seconds, warm_up)
        unheard, has_told, clocks = set(range(num_envs)), False, None
        for version, rollout in enumerate(learner.rollouts()):
            if learns:
                learner.update(rollout)
            if version == 0:
                tell("first_update", parameters=sum(p.numel() for p in learner.agent.parameters()))
            if unheard:
                unheard.difference_update(rollout.env_id.tolist())
            lag = version - _sum(rollout.policy_version) / rollout.policy_version.numel()
            figures = meter.add_update(_sum(rollout.valid), lag, may_start=not unheard)
            if meter.is_timing and not clocks:
                clocks = read_clocks()
            if figures and clocks and learner.metrics and not has_told:
                sizes = {"envs": num_envs, "servers": learner.metrics["servers_up"]}
                tell("rate", **figures, **sizes, cpu_shares=shares_since(clocks))
                has_told = True


def _sum(tensor: Any) -> Any:
    """Neither waits for a GPU nor, as a torch call would, hands the GIL to the acting thread."""
    return (tensor.numpy() if tensor.is_cpu else tensor).sum()


if __name__ == "__main__":
    end_with_launcher()
    train(**json.loads(sys.argv[1]))
