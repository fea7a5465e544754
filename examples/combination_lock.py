"""The sparse task of the exploration examples."""

import gymnasium
import numpy as np
from gymnasium import spaces


class CombinationLock(gymnasium.Env):
    """Pays 1 for `length` right digits in a row. A wrong one ends the episode.

    Random play opens it once in 3 ** length episodes.
    """

    def __init__(self, length=15):
        self.observation_space = spaces.Discrete(length + 1)
        self.action_space = spaces.Discrete(3)
        self.digits = np.random.default_rng(0).integers(3, size=length)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0
        return self.position, {}

    def step(self, action):
        if action != self.digits[self.position]:
            return 0, 0.0, True, False, {}
        self.position += 1
        is_open = self.position == len(self.digits)
        return self.position, float(is_open), is_open, False, {}
