"""Envs that do no work: a step is one Python call that returns the same array, and never ends."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces


class _Free(gymnasium.Env[Any, Any]):
    def __init__(self, observation_space: spaces.Box) -> None:
        self.observation_space, self.action_space = observation_space, spaces.Discrete(2)
        self._observation = observation_space.sample()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return self._observation, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return self._observation, 0.0, False, False, {}


def small() -> _Free:
    return _Free(spaces.Box(-1, 1, (4,), np.float32))


def atari_sized() -> _Free:
    return _Free(spaces.Box(0, 255, (4, 84, 84), np.uint8))
