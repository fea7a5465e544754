"""Trains a network of your own on Pong, on a GPU. It needs the `atari` extra.

Pixels are standardised one by one, so that the ball stands out from the first update.
"""

import torch
from torch import nn

import torchbeast

SETTINGS = {
    "total_steps": 1_450_000,
    "eval_interval": 1_450_000,
    "num_actors": 256,
    "batch_size": 64,
    "max_learner_queue_size": 128,
    "unroll_length": 32,
    "loss": "appo",
    "epochs": 4,
    "minibatches": 8,
    "trace_lambda": 0.85,
    "entropy_cost": 0.001,
    "optimizer": "adam",
    "epsilon": 1e-5,
}


class Player(torchbeast.Agent):
    static = True  # `forward` decides nothing in Python, so it runs as CUDA graphs.

    def __init__(self, observation_space, action_space, config):
        super().__init__(observation_space, action_space, config)
        self.pixels = torchbeast.RunningNorm(observation_space.shape)
        self.torso = nn.Sequential(
            *(nn.Conv2d(4, 32, 8, stride=4), nn.ReLU()),
            *(nn.Conv2d(32, 64, 4, stride=2), nn.ReLU()),
            *(nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten()),
            *(nn.Linear(64 * 7 * 7, 512), nn.LayerNorm(512), nn.ReLU()),
        )
        self.policy = torchbeast.PolicyHead(512, action_space)
        self.value = nn.Linear(512, 1)
        gains = {self.policy: 0.01, self.value: 0.1}
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.orthogonal_(layer.weight, gains.get(layer, 2**0.5))
                nn.init.zeros_(layer.bias)

    def observe(self, rollout):
        self.pixels.update(rollout.steps.observation[-1])

    def forward(self, step, state):
        frames = self.pixels(step.observation).flatten(0, 1)  # [T * B, 4, 84, 84]
        hidden = self.torso(frames.contiguous(memory_format=torch.channels_last))
        hidden = hidden.unflatten(0, step.first.shape)
        return torchbeast.Output(self.policy(hidden), self.value(hidden).squeeze(-1)), state


if __name__ == "__main__":
    torchbeast.train("ALE/Pong-v5", Player, **SETTINGS)
