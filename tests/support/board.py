"""The env and the agent of tests/released/1/board. That run is stored, so never change them."""

import gymnasium
import numpy as np
from gymnasium import spaces
from torch import nn

import torchbeast


class Board(gymnasium.Env):
    """Four planes of 3x3, which 1.0 took for three channels. It pays for naming the full one."""

    observation_space = spaces.Box(0, 1, (4, 3, 3), np.float32)
    action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.plane = self.np_random.integers(4)
        self.planes = self.np_random.random((4, 3, 3), np.float32) / 2
        self.planes[self.plane] = 1
        return self.planes, {}

    def step(self, action):
        return self.planes, float(action == self.plane), True, False, {}


class OnEncoder(torchbeast.Agent):
    def __init__(self, observation_space, action_space, config):
        super().__init__(observation_space, action_space, config)
        self.torso = torchbeast.Encoder(observation_space, [8])
        self.own = torchbeast.Encoder(spaces.Box(0, 1, (4, 3, 3)), [8])
        self.policy = torchbeast.PolicyHead(8, action_space)
        self.value = nn.Linear(8, 1)

    def forward(self, step, state):
        features = self.torso(step.observation) + self.own(step.observation)
        return torchbeast.Output(self.policy(features), self.value(features).squeeze(-1)), state
