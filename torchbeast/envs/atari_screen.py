"""One Atari game with the observations of ale-py's vector env, which itself cannot be drawn."""

import collections
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from torchbeast.envs.atari import FRAMES_PER_STEP
from torchbeast.envs.protocol import Array

_SIDE, _STACK, _MOST_NO_OPS = 84, 4, 30


class DrawnAtari(gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self, spec: EnvSpec, **kwargs: Any) -> None:
        settings = kwargs | {"frameskip": 1, "obs_type": "grayscale"}
        super().__init__(gymnasium.make(spec, disable_env_checker=True, **settings))
        self._rows, self._columns = map(_area_weights, self.env.observation_space.shape or ())
        self.observation_space = spaces.Box(0, 255, (_STACK, _SIDE, _SIDE), np.uint8)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        screen, info = self.env.reset(seed=seed)
        game: Any = self.env.unwrapped
        fire = [1] * (game.get_action_meanings()[1] == "FIRE")
        for action in fire + [0] * self.np_random.integers(_MOST_NO_OPS + 1):
            screen, *_, info = self.env.step(action)
        self._frames = collections.deque(np.zeros((_STACK, _SIDE, _SIDE), np.uint8), _STACK)
        return self._observe(screen), info

    def step(self, action: Any) -> Any:
        screens, total = [], 0.0
        for _ in range(FRAMES_PER_STEP):
            screen, reward, terminated, truncated, info = self.env.step(action)
            screens.append(screen)
            total += float(reward)
            if terminated or truncated:
                break
        return self._observe(np.max(screens[-2:], 0)), total, terminated, truncated, info

    def _observe(self, screen: Array) -> Array:
        self._frames.append((self._rows @ screen @ self._columns.T).round().astype(np.uint8))
        return np.stack(self._frames)


def _area_weights(size: int) -> Array:
    """[84, size]: the share that each pixel has in each of the small image."""
    edges, pixels = np.linspace(0, size, _SIDE + 1)[:, None], np.arange(size)
    overlap = np.minimum(edges[1:], pixels + 1) - np.maximum(edges[:-1], pixels)
    return overlap.clip(0) * _SIDE / size
