"""An env and a network of your own: catch a falling ball. The best return is 1."""

import gymnasium
import numpy as np
from gymnasium import spaces
from torch import nn

import torchbeast


class Catch(gymnasium.Env):
    def __init__(self, size=5):
        self.size = size
        self.observation_space = spaces.Dict(
            ball=spaces.Box(0, 1, (size, size)), paddle=spaces.Discrete(size)
        )
        self.action_space = spaces.Discrete(3, start=-1)

    def observe(self):
        ball = np.zeros((self.size, self.size), np.float32)
        ball[self.row, self.column] = 1
        return {"ball": ball, "paddle": self.paddle}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, self.column = 0, self.np_random.integers(self.size)
        self.paddle = self.size // 2
        return self.observe(), {}

    def step(self, action):
        self.row += 1
        self.paddle = min(max(self.paddle + action, 0), self.size - 1)
        has_landed = self.row == self.size - 1
        reward = float(has_landed and self.paddle == self.column)
        return self.observe(), reward, has_landed, False, {}


class Catcher(torchbeast.Agent):
    def __init__(self, observation_space, action_space, config, width=64):
        super().__init__(observation_space, action_space, config)
        self.ball = nn.Linear(spaces.flatdim(observation_space["ball"]), width)
        self.paddle = nn.Embedding(observation_space["paddle"].n, width)
        self.policy = torchbeast.PolicyHead(width, action_space)
        self.value = nn.Linear(width, 1)

    def forward(self, step, state):
        ball, paddle = step.observation["ball"], step.observation["paddle"]  # [T, B, ...]
        hidden = (self.ball(ball.flatten(2)) + self.paddle(paddle)).relu()
        return torchbeast.Output(self.policy(hidden), self.value(hidden).squeeze(-1)), state


if __name__ == "__main__":
    torchbeast.train(Catch, Catcher, total_steps=150_000, learning_rate=0.01, entropy_cost=0.05)
