"""An env of any spaces, and spaces of every kind."""

import copy

import gymnasium
import numpy as np
from gymnasium import spaces

LEAVES = {
    "discrete": spaces.Discrete(3, start=-1),
    "multi_discrete": spaces.MultiDiscrete([[2, 3], [4, 1]], np.int32, start=[[1, -5], [0, 7]]),
    "multi_binary": spaces.MultiBinary([2, 2]),
    "box": spaces.Box(np.float32([-0.1, 2, -np.inf]), np.float32([0.1, 3, 0])),
    "scalar": spaces.Box(0.1, 0.3, (), np.float64),
    "integers": spaces.Box(0, 3, (2,), np.uint8),
}
NEST = spaces.Dict(z=spaces.Tuple([spaces.Dict(LEAVES), spaces.Discrete(2)]), a=LEAVES["box"])
WITH_IMAGES = spaces.Dict(
    image=spaces.Box(0, 255, (40, 38, 3), np.uint8), planes=spaces.Box(0, 1, (2, 5, 5)), rest=NEST
)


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
