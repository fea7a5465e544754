"""An env of any spaces."""

import copy

import gymnasium
import numpy as np
from gymnasium import spaces


class Echo(gymnasium.Env):
    """Observes its last action, or else samples of `observation_space`."""

    def __init__(self, env_index, space, observation_space=None):
        self.action_space = space
        self.echoes = observation_space is None
        self.observation_space = copy.deepcopy(space if self.echoes else observation_space)
        self.observation_space.seed(env_index)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.t += 1
        observation = action if self.echoes else self.observation_space.sample()
        return observation, 1.0, self.t == 3, False, {}


def echo_of(space, sampled):
    """What an env should get for a batch of `sampled` actions."""
    if isinstance(space, spaces.Dict):
        return {key: echo_of(part, sampled[key]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(echo_of, space, sampled))
    if isinstance(space, spaces.Box):
        whole = sampled if space.dtype.kind == "f" else np.rint(sampled)
        return np.minimum(np.maximum(whole, space.low), space.high)
    return sampled + getattr(space, "start", 0)
