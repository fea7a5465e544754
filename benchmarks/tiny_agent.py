"""The README's agent, for the learning suite."""

from typing import Any

import torch

import torchbeast


class Tiny(torchbeast.Agent):
    def __init__(self, observation_space: Any, action_space: Any, config: Any) -> None:
        super().__init__(observation_space, action_space, config)
        self.hidden = torch.nn.Linear(observation_space.shape[0], 64)
        self.heads = torch.nn.Linear(64, 1 + action_space.n)

    def forward(self, step: torchbeast.Step, state: Any) -> tuple[torchbeast.Output, Any]:
        out = self.heads(self.hidden(step.observation).tanh())
        return torchbeast.Output(torchbeast.Categorical(out[..., 1:]), out[..., 0]), state
