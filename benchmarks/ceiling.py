"""The rate of a free framework: cores / (env + inference + learning seconds a step)."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from gymnasium.vector import VectorEnv

from benchmarks import plain
from benchmarks.workloads import Workload
from torchbeast.envs.factory import EnvFactory
from torchbeast.learners.quotas import count_cores
from torchbeast.learning.compute import keep_freed_memory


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
    step_envs, env = _bare_envs(workload)
    is_vector = isinstance(env, VectorEnv)
    space: Any = env.single_observation_space if is_vector else env.observation_space
    num_actions = int((env.single_action_space if is_vector else env.action_space).n)
    env_seconds = _seconds_a_step(step_envs, seconds / 3)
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

    return Ceiling(env_seconds, *(_seconds_a_step(part, seconds / 3) for part in (infer, update)))


def _bare_envs(workload: Workload) -> tuple[Callable[[], int], Any]:
    """Returns a function that steps envs and counts the steps, and the env."""
    # As many as one of our groups, so that a vector env spreads its overhead as thinly.
    count = workload.num_actors // (2 * workload.num_servers)
    kwargs = {"num_threads": 1} if workload.env.startswith("ALE/") else {}
    env: Any = EnvFactory(workload.env, kwargs, workload.is_vector_env).make(0, 0, count)
    if isinstance(env, gymnasium.Env) == workload.is_vector_env:
        raise RuntimeError(f"{workload.env} gave the wrong kind of env: {env}")
    env.reset(seed=0)
    space = env.single_action_space if workload.is_vector_env else env.action_space
    actions = np.random.default_rng(0).integers(space.n, size=(64, count))
    action_list = list(actions.ravel())

    def step_vector_env() -> int:
        for row in actions[:8]:
            env.step(row)
        return 8 * count

    def step_single_env() -> int:
        for action in action_list:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()
        return len(action_list)

    return step_vector_env if workload.is_vector_env else step_single_env, env


def _seconds_a_step(work: Callable[[], int], seconds: float) -> float:
    work()
    steps, start = 0, time.process_time()
    while (spent := time.process_time() - start) < seconds:
        steps += work()
    return spent / steps
