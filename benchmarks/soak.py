"""A long run, watched for losses that are not finite and for memory that grows."""

import tempfile
from typing import NamedTuple

import psutil

import torchbeast


class Soak(NamedTuple):
    losses: list[float]
    megabytes: list[float]  # After each update: the PSS of the learner and its servers.


def measure_soak(env: str, steps: int) -> Soak:
    soak = Soak([], [])
    with tempfile.TemporaryDirectory() as savedir:
        config = torchbeast.Config(savedir=savedir, total_steps=steps)
        with torchbeast.Learner(env, config=config) as learner:
            processes = [psutil.Process(), *psutil.Process().children()]
            for rollout in learner.rollouts():
                soak.losses.append(learner.update(rollout)["total_loss"])
                soak.megabytes.append(sum(p.memory_full_info().pss for p in processes) / 1e6)
    return soak
