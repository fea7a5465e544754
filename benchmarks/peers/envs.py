"""A workload's envs as one batch, in the fastest form that we know.

An env is reset within the step that ends its episode, so every step is one that we would count.
"""

from collections import deque
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from benchmarks.peers.job import Job
from benchmarks.side import tell
from benchmarks.workloads import SOLVED_EPISODES, SOLVED_RETURN

Array = NDArray[Any]
Steps = tuple[Array, Array, Array, Array]  # Observations, rewards, terminated and truncated.


class Batch:
    observation_space: Any  # Of one env.
    action_space: Any

    def reset(self, seed: int) -> Array:
        raise NotImplementedError

    def step(self, actions: Array) -> Steps:
        raise NotImplementedError


def make_batch(job: Job, threads: int) -> Batch:
    workload, count = job.workload, job.choice.envs
    batch: Batch
    if not workload.is_vector_env:
        batch = PlainEnvs(workload.env, count)
    elif workload.env == "ALE/Pong-v5":
        batch = Pong(count, threads)
    else:
        batch = VectorCartPole(count)
    return WatchedForSolving(batch, count) if job.seconds is None else batch


def _make(name: str) -> Any:
    if name.endswith(":repeat_previous"):
        from popgym.envs.repeat_previous import RepeatPreviousEasy

        return RepeatPreviousEasy()
    if name.startswith("MinAtar/") and name not in gymnasium.registry:
        import minatar.gym

        minatar.gym.register_envs()
    # Gymnasium 0.29 has the same physics under the version before.
    name = name if name in gymnasium.registry else name.replace("-v5", "-v4")
    return gymnasium.make(name, disable_env_checker=True)


class PlainEnvs(Batch):
    def __init__(self, name: str, count: int) -> None:
        envs = [_make(name) for _ in range(count)]
        self.observation_space, self.action_space = envs[0].observation_space, envs[0].action_space
        # Without the wrappers, as on our servers.
        self._envs = [env.unwrapped for env in envs]
        self._limit = (envs[0].spec and envs[0].spec.max_episode_steps) or np.inf
        self._elapsed = np.zeros(count)

    def reset(self, seed: int) -> Array:
        return np.stack([env.reset(seed=seed + at)[0] for at, env in enumerate(self._envs)])

    def step(self, actions: Array) -> Steps:
        rows = actions if actions.ndim > 1 else actions.tolist()
        results = [env.step(action) for env, action in zip(self._envs, rows, strict=True)]
        observations, rewards, has_ended, _, _ = zip(*results, strict=True)
        seen, terminated = np.array(observations), np.array(has_ended)
        self._elapsed += 1
        truncated = self._elapsed >= self._limit
        ended = np.flatnonzero(terminated | truncated)
        self._elapsed[ended] = 0
        for at in ended.tolist():
            seen[at] = self._envs[at].reset()[0]
        return seen, np.array(rewards, np.float32), terminated, truncated


class VectorCartPole(Batch):
    def __init__(self, count: int) -> None:
        from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv

        self._env: Any = CartPoleVectorEnv(count)
        self.observation_space = self._env.single_observation_space
        self.action_space = self._env.single_action_space

    def reset(self, seed: int) -> Array:
        return self._env.reset(seed=seed)[0].astype(np.float32)

    def step(self, actions: Array) -> Steps:
        env = self._env
        _, rewards, terminated, truncated, _ = env.step(actions)
        # From 1.0 on, Gymnasium would spend the next step on the reset.
        if (ended := getattr(env, "prev_done", None)) is not None and ended.any():
            env.state[:, ended] = env.np_random.uniform(env.low, env.high, (4, ended.sum()))
            env.steps[ended] = 0
            ended[:] = False
        return env.state.T.astype(np.float32), rewards, terminated, truncated


class Pong(Batch):
    """The core of ale-py's vector env, whose Python class needs a newer Gymnasium than a peer's."""

    def __init__(self, count: int, threads: int) -> None:
        from ale_py import roms
        from ale_py._ale_py import ALEVectorInterface  # type: ignore[import-not-found]

        self._ale = ALEVectorInterface(
            rom_path=roms.get_rom_path("pong"),
            num_envs=count,
            frame_skip=4,
            stack_num=4,
            img_height=84,
            img_width=84,
            grayscale=True,
            maxpool=True,
            noop_max=30,
            use_fire_reset=True,
            repeat_action_probability=0.25,
            num_threads=threads,
            autoreset_mode="SameStep",
        )
        self.observation_space = spaces.Box(0, 255, (4, 84, 84), np.uint8)
        self.action_space = spaces.Discrete(len(self._ale.get_action_set()))
        self._ids, self._paddle_strengths = np.arange(count), np.ones(count, np.float32)

    def reset(self, seed: int) -> Array:
        return self._ale.reset(self._ids, self._ids + seed)[0]

    def step(self, actions: Array) -> Steps:
        self._ale.send(actions, self._paddle_strengths)
        seen, rewards, terminated, truncated, _ = self._ale.recv()
        return seen, rewards.astype(np.float32), terminated, truncated


class WatchedForSolving(Batch):
    """It must hold all the envs of the run."""

    def __init__(self, batch: Batch, count: int) -> None:
        self._batch, self._so_far = batch, np.zeros(count)
        self._returns: deque[float] = deque(maxlen=SOLVED_EPISODES)
        self._has_told = False
        self.observation_space, self.action_space = batch.observation_space, batch.action_space

    def reset(self, seed: int) -> Array:
        return self._batch.reset(seed)

    def step(self, actions: Array) -> Steps:
        _, rewards, terminated, truncated = steps = self._batch.step(actions)
        self._so_far += rewards
        if (ended := terminated | truncated).any() and not self._has_told:
            self._returns += self._so_far[ended].tolist()
            self._so_far[ended] = 0
            is_full = len(self._returns) == SOLVED_EPISODES
            if is_full and sum(self._returns) / SOLVED_EPISODES >= SOLVED_RETURN:
                tell("solved")
                self._has_told = True
        return steps
