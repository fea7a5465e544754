"""What a peer is asked to do, and how its updates are counted."""

import json
import sys
from typing import Any, NamedTuple

from benchmarks.meter import Meter
from benchmarks.side import tell
from benchmarks.workloads import WORKLOADS, Workload


class Choice(NamedTuple):
    """What a side may choose for itself."""

    envs: int  # On each worker.
    threads: int  # Of the learner.
    workers: int = 1
    options: dict[str, Any] = {}  # noqa: RUF012  # In the peer's own words.


class Job(NamedTuple):
    name: str  # Of a workload.
    choice: Choice
    seconds: float | None  # None to solve the env.
    seed: int = 0

    @property
    def workload(self) -> Workload:
        return WORKLOADS[self.name]

    @staticmethod
    def from_command_line() -> "Job":
        name, choice, seconds, seed = json.loads(sys.argv[1])
        return Job(name, Choice(*choice), seconds, seed)


def count_updates(job: Job, seconds: float, updates_at_once: int) -> None:
    """Counts this process's optimiser steps, so that no peer's own idea of a step matters.

    A peer collects the samples of `updates_at_once` of our updates before it learns.
    """
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    workload, choice = job.workload, job.choice
    num_envs = choice.envs * choice.workers
    meter = Meter(num_envs, workload.batch_size * updates_at_once, seconds)
    steps_at_once = updates_at_once * workload.epochs * workload.minibatches
    updates, has_told = 0, False

    def count(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        nonlocal updates, has_told
        updates += 1
        if updates == 1:
            weights = (weight for group in optimizer.param_groups for weight in group["params"])
            tell("first_update", parameters=sum(weight.numel() for weight in weights))
            # Sample Factory gives its learner one thread, and has no flag for more.
            torch.set_num_threads(choice.threads)
        if updates % steps_at_once or has_told:
            return
        if figures := meter.add_update(workload.samples_per_update * updates_at_once):
            tell("rate", **figures, envs=num_envs, servers=choice.workers)
            has_told = True

    register_optimizer_step_post_hook(count)
