"""Envs for tests. Servers import this file, so it must not import torch."""

import os
import sys
import threading
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv


class Counter(gymnasium.Env):
    """Observes (env index, episode, t, last action), so every transition can be checked.

    Even episodes terminate and odd ones are truncated. `length` 0 makes lengths vary.
    """

    observation_space = spaces.Box(-1e6, 1e6, (4,), np.float32)
    action_space = spaces.Discrete(3)

    def __init__(self, env_index=0, length=7, reward_every=1, delay=0.0):
        self.env_index, self.length = env_index, length
        self.reward_every, self.delay = reward_every, delay
        self.episode, self.t = -1, 0

    def observe(self, action):
        return np.array([self.env_index, self.episode, self.t, action], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t = self.episode + 1, 0
        return self.observe(0), {}

    def step(self, action):
        assert self.action_space.contains(action)
        if self.delay:
            time.sleep(self.delay)
        self.t += 1
        ends = self.t == episode_length(self.length, self.env_index, self.episode)
        is_even = self.episode % 2 == 0
        reward = float(self.t % self.reward_every == 0)
        return self.observe(action), reward, ends and is_even, ends and not is_even, {}


def episode_length(length, env_index, episode):
    return length or 1 + (3 * episode + env_index) % 7


class Overwriting(Counter):
    """Every env of the process returns the same array."""

    shared = threading.local()

    def observe(self, action):
        array = self.shared.__dict__.setdefault("array", np.zeros(4, np.float32))
        array[:] = super().observe(action)
        return array


class Seeded(Counter):
    """Its rewards come from its random stream."""

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.np_random.random(), *rest


class Nested(Counter):
    observation_space = spaces.Dict(
        [
            ("z", Counter.observation_space),
            (
                "a",
                spaces.Tuple([spaces.Discrete(9, start=-1), spaces.Box(0, 255, (3, 1), np.uint8)]),
            ),
        ]
    )
    action_space = spaces.Discrete(3, start=-1)

    def observe(self, action):
        return {"z": super().observe(action), "a": (self.t - 1, np.full((3, 1), self.t, np.uint8))}


class Faulty(Counter):
    def __init__(self, env_index=0, where="step"):
        super().__init__(env_index)
        self.where = where
        self.fail_in("constructor")

    def fail_in(self, place):
        if self.where == place:
            raise ZeroDivisionError(f"boom in {place} ☃")

    def reset(self, **arguments):
        self.fail_in("reset")
        return super().reset(**arguments)

    def step(self, action):
        self.fail_in("step")
        observation, reward, *rest = super().step(action)
        if self.t == 3 and self.env_index == 1:
            if self.where == "exit":
                os._exit(1)
            if self.where == "nan_reward":
                reward = float("nan")
            if self.where == "nan_observation":
                observation[2] = np.inf
            if self.where == "shape":
                observation = observation[:1]
        return observation, reward, *rest


class Witness(Counter):
    """Appends what happens to it, and where, to a file named by its index."""

    def __init__(self, folder, env_index, length=7):
        super().__init__(env_index, length)
        self.path = Path(folder, str(env_index))
        self.note("built")

    def note(self, event):
        with self.path.open("a") as file:
            has_torch = "torch" in sys.modules
            print(event, os.getpid(), threading.get_ident(), self.length, has_torch, file=file)

    def step(self, action):
        if self.episode == self.t == 0:
            self.note("stepped")
        return super().step(action)

    def close(self):
        self.note("closed")


class SlowToClose(Witness):
    def __init__(self, folder, env_index, seconds=2):
        super().__init__(folder, env_index)
        self.seconds = seconds

    def close(self):
        time.sleep(self.seconds)
        super().close()


class Frames(gymnasium.Env):
    """Random bytes that the test can draw again from the env's index."""

    action_space = spaces.Discrete(2)

    def __init__(self, env_index=0, shape=(4, 84, 84)):
        self.observation_space = spaces.Box(0, 255, tuple(shape), np.uint8)
        self.observation_space.seed(env_index)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {}


class Cue(gymnasium.Env):
    """Shows 0 or 1, then 2 for `wait` steps. The last action pays 1 if it repeats the cue."""

    observation_space = spaces.Discrete(3)
    action_space = spaces.Discrete(2)

    def __init__(self, wait=0):
        self.wait = wait

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.t = int(self.np_random.integers(2)), 0
        return self.cue, {}

    def step(self, action):
        self.t += 1
        ends = self.t > self.wait
        return 2, float(ends and action == self.cue), ends, False, {}


def in_mode(mode, env_class=Counter, **kwargs):
    """A factory of single envs, or of a vector env in the named autoreset mode."""

    def single(env_index):
        return env_class(env_index, **kwargs)

    def vector(env_index, num_envs):
        makers = [lambda i=i: single(env_index + i) for i in range(num_envs)]
        return SyncVectorEnv(makers, copy=False, autoreset_mode=AutoresetMode[mode.upper()])

    return single if mode == "single" else vector


MODES = ["single", "next_step", "same_step", "disabled"]


class Paying(Counter):
    """One step, which pays its action."""

    def step(self, action):
        return self.observe(action), float(action), True, False, {}


class Wide(Counter):
    def __init__(self, actions):
        super().__init__()
        self.action_space = spaces.Discrete(actions)


class Bulky(Counter):
    """Its observation overfills a socket's buffer."""

    observation_space = spaces.Box(0, 1, (2**20,), np.float32)

    def observe(self, action):
        return np.zeros(2**20, np.float32)


class Task(Counter):
    """An episode of `length` steps pays `total`, and shows that in place of its last action."""

    def __init__(self, env_index, total, length):
        super().__init__(env_index, length)
        self.total = total

    def observe(self, action):
        return super().observe(self.total)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.total * (self.t == self.length), *rest


def small_task(env_index):
    return Task(env_index, 1, 5)


def large_task(env_index, num_envs):
    return in_mode("same_step", Task, total=100, length=50)(env_index, num_envs)


class Obedient(Counter):
    """Shows the `level` of its episode's options in place of its last action."""

    def reset(self, *, seed=None, options=None):
        self.level = options.pop("level") if options else -1
        return super().reset(seed=seed)

    def observe(self, action):
        return super().observe(self.level)


def uneven(env_index, num_envs, mode, long):
    """Even envs have episodes of one step."""
    make = in_mode(mode, lambda index: Counter(index, long if index % 2 else 1))
    return make(env_index) if mode == "single" else make(env_index, num_envs)


class Fragile(Counter):
    """Env 1 fails at the 15th step of every episode."""

    def __init__(self, env_index):
        super().__init__(env_index, length=20)

    def step(self, action):
        assert (self.env_index, self.t) != (1, 14)
        return super().step(action)
