"""The rate of a free framework: cores / (env + inference + learning seconds a step)."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.vector import VectorEnv

from benchmarks import plain
from benchmarks.bare import workload_envs
from benchmarks.workloads import Workload
from torchbeast.learning.compute import keep_freed_memory
from torchbeast.settings.sizes import count_cores


class Ceiling(NamedTuple):
    """CPU seconds a step, each part timed alone on one thread."""

    env: float
    inference: float
    learning: float

    @property
    def steps_per_second(self) -> float:
        return count_cores() / sum(self)


def measure_ceiling(workload: Workload, seconds: float) -> Ceiling:
    torch.set_num_threads(1)
    # As in our runs. Without it, page faults would lower the ceiling and flatter us.
    keep_freed_memory()
    step_envs, env = workload_envs(workload)
    is_vector = isinstance(env, VectorEnv)
    space: Any = env.single_observation_space if is_vector else env.observation_space
    num_actions = int((env.single_action_space if is_vector else env.action_space).n)
    env_seconds = seconds_a_step(step_envs, seconds / 3)
    env.close()

    network = plain.PlainNetwork(workload.network, space.shape, num_actions)
    length, width = workload.unroll_length, workload.batch_size
    rows = torch.from_numpy(np.stack([space.sample() for _ in range((length + 1) * width)]))
    batch = rows[: workload.ceiling_inference_batch]
    optimizer = torch.optim.RMSprop(network.parameters(), 1e-6, eps=0.01)
    rollout = (
        rows.unflatten(0, (length + 1, width)),
        torch.randint(num_actions, (length, width)),
        torch.full((length, width), 1 / num_actions).log(),
        torch.rand(length, width),
        torch.full((length, width), 0.99),
    )

    def infer() -> int:
        plain.infer(network, batch)
        return len(batch)

    def update() -> int:
        plain.update(network, optimizer, *rollout)
        return workload.samples_per_update

    return Ceiling(env_seconds, *(seconds_a_step(part, seconds / 3) for part in (infer, update)))


def seconds_a_step(work: Callable[[], int], seconds: float) -> float:
    work()
    steps, start = 0, time.process_time()
    while (spent := time.process_time() - start) < seconds:
        steps += work()
    return spent / steps
