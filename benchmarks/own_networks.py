"""Stock networks as a user would write them, in plain torch."""

from typing import Any

import torch
from torch import Tensor, nn

import torchbeast


class _TwoHeads(torchbeast.Agent):
    def add_heads(self, width: int) -> None:
        space: Any = self.action_space
        self.policy, self.value = nn.Linear(width, space.n), nn.Linear(width, 1)

    def answer(self, hidden: Tensor) -> torchbeast.Output:
        policy: Any = torch.distributions.Categorical(logits=self.policy(hidden))
        return torchbeast.Output(policy, self.value(hidden).squeeze(-1))


class Vector(_TwoHeads):
    def __init__(self, observation_space: Any, action_space: Any, config: Any) -> None:
        super().__init__(observation_space, action_space, config)
        size = observation_space.shape[0]
        self.torso = nn.Sequential(nn.Linear(size, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh())
        self.add_heads(64)

    def forward(self, step: torchbeast.Step, state: Any) -> tuple[torchbeast.Output, Any]:
        return self.answer(self.torso(step.observation)), state


class Relu(Vector):
    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        config: Any,
        hidden_sizes: list[int],
        layer_norm: bool,
    ) -> None:
        super().__init__(observation_space, action_space, config)
        self.torso = nn.Sequential()
        for linear in map(nn.Linear, [observation_space.shape[0], *hidden_sizes], hidden_sizes):
            norm = nn.LayerNorm(linear.out_features, elementwise_affine=False)
            self.torso.extend([linear, *[norm] * layer_norm, nn.ReLU()])
        self.add_heads(hidden_sizes[-1])


class Minatar(_TwoHeads):
    def __init__(self, observation_space: Any, action_space: Any, config: Any) -> None:
        super().__init__(observation_space, action_space, config)
        height, width, channels = observation_space.shape
        self.conv = nn.Conv2d(channels, 16, 3)
        self.fc = nn.Linear(16 * (height - 2) * (width - 2), 128)
        self.add_heads(128)

    def forward(self, step: torchbeast.Step, state: Any) -> tuple[torchbeast.Output, Any]:
        images = step.observation.flatten(0, 1).permute(0, 3, 1, 2).float()
        hidden = self.fc(self.conv(images).relu().flatten(1)).relu()
        return self.answer(hidden.unflatten(0, step.first.shape)), state


class StaticVector(Vector):
    static = True


class StaticRelu(Relu):
    static = True


class StaticMinatar(Minatar):
    static = True
