"""Envs in a bare loop: no policy, no link, and nothing kept."""

import multiprocessing
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import gymnasium
import numpy as np

from benchmarks.workloads import Workload
from torchbeast.envs.factory import EnvFactory

Loop = Callable[[], int]  # Steps envs for a moment, and counts the steps.

_START_SECONDS = 120
_PLAIN_STEPS_A_CALL = 8192


def workload_envs(workload: Workload) -> tuple[Loop, Any]:
    """One env or vector env on one thread, under random actions."""
    count = workload.ceiling_group_size
    kwargs = {"num_threads": 1} if workload.env.startswith("ALE/") else {}
    env: Any = EnvFactory(workload.env, kwargs, workload.is_vector_env).make(0, 0, count)
    if isinstance(env, gymnasium.Env) == workload.is_vector_env:
        raise RuntimeError(f"{workload.env} gave the wrong kind of env: {env}")
    env.reset(seed=0)
    space = env.single_action_space if workload.is_vector_env else env.action_space
    random, num_actions = np.random.default_rng(0), int(space.n)
    rows = random.integers(num_actions, size=(8, count))
    action_list = list(random.integers(num_actions, size=_PLAIN_STEPS_A_CALL))

    def step_vector_env() -> int:
        for row in rows:
            env.step(row)
        return rows.size

    def step_single_env() -> int:
        for action in action_list:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()
        return len(action_list)

    return step_vector_env if workload.is_vector_env else step_single_env, env


def workload_loop(workload: Workload) -> Loop:
    return workload_envs(workload)[0]


def constant_loop(name: str, count: int) -> Loop:
    """`count` plain envs in turn, under action 0."""
    # A server also takes off the wrappers of `gymnasium.make`, and passes NumPy integers.
    factory, action = EnvFactory(name, use_vector_env=False), np.int64(0)
    made: list[Any] = [factory.make(index, index, 1) for index in range(count)]
    envs = [env.unwrapped for env in made]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)

    def step_each() -> int:
        for env in envs:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()
        return count

    return step_each


def measure_bare(make_loop: Callable[[], Loop], processes: int, seconds: float) -> float:
    """Steps a second, summed over that many loops that run at once."""
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(processes, context) as pool:
        all_ready = manager.Barrier(processes, timeout=_START_SECONDS)
        rates = [pool.submit(_time_loop, make_loop, all_ready, seconds) for _ in range(processes)]
        return sum(rate.result(_START_SECONDS + seconds) for rate in rates)


def _time_loop(
    make_loop: Callable[[], Loop], all_ready: threading.Barrier, seconds: float
) -> float:
    loop = make_loop()
    loop()
    all_ready.wait()
    steps, start = 0, time.monotonic()
    while (spent := time.monotonic() - start) < seconds:
        steps += loop()
    return steps / spent
