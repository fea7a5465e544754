"""Envs for the tests of what works on a trained run."""

import ctypes
import os

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

from support.envs import Counter


class Mixed(gymnasium.Env):
    """Every kind of action, and a mask. Its observations do not depend on the actions."""

    observation_space = spaces.Dict(
        [
            ("position", spaces.Box(-np.inf, np.inf, (3,), np.float64)),
            ("action_mask", spaces.MultiBinary(10)),
            ("parts", spaces.Tuple([spaces.Discrete(4, start=-1), spaces.Box(0, 255, (2,), "u1")])),
        ]
    )
    action_space = spaces.Dict(
        [
            ("turn", spaces.Discrete(3, start=-1)),
            ("keys", spaces.MultiDiscrete([3, 4], start=[5, -2])),
            ("push", spaces.Box(-1, 2, (2,), np.float64)),
            ("gear", spaces.Box(-3, 3, (), np.int32)),
            ("lamps", spaces.MultiBinary(2)),
        ]
    )

    def observe(self):
        draw = self.np_random
        observation = {
            "position": draw.normal(50, 20, 3),
            "action_mask": (draw.random(10) < 0.7).astype(np.int8),
            "parts": (int(draw.integers(-1, 3)), draw.integers(256, size=2, dtype=np.uint8)),
        }
        return observation, {"wind": draw.normal()} if self.t % 2 else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe()

    def step(self, action):
        assert self.action_space.contains(action)
        self.t += 1
        observation, info = self.observe()
        return observation, self.np_random.normal(), self.t == 12, False, info


class Painted(Counter):
    """Pays its action. Its frame is as MinAtar's, small and of floats: 20 greys for each step."""

    def __init__(self, length=4, render_mode=None):
        super().__init__(0, length)
        self.render_mode, self.action = render_mode, 0

    def reset(self, *, seed=None, options=None):
        self.action, self.bonus = 0, (options or {}).get("bonus", 0)
        return super().reset(seed=seed)

    def step(self, action):
        observation, _, *rest = super().step(action)
        self.action = action
        return observation, float(action + self.bonus), *rest

    def render(self):
        if self.render_mode == "rgb_array":
            return np.full((5, 7, 3), (20 * self.t, 100 * self.action, 0)) / 255
        return None


class PaintedIn2019:
    def __init__(self):
        self._env = env = Painted(render_mode="rgb_array")
        self.observation_space, self.action_space = env.observation_space, env.action_space

    def reset(self):
        return self._env.reset()[0]

    def step(self, action):
        observation, reward, terminated, truncated, info = self._env.step(action)
        return observation, reward, terminated or truncated, info

    def render(self, mode="human"):
        return self._env.render() if mode == "rgb_array" else None


def painted_vector(num_envs):
    return SyncVectorEnv([lambda: Painted(render_mode="rgb_array")] * num_envs)


class Talkative(Counter):
    def reset(self, **arguments):
        print("from Python")
        os.write(1, b"from the descriptor\n")
        ctypes.CDLL(None).puts(b"from C")
        return super().reset(**arguments)
