"""Agents as users write them, for the tests of the fast paths."""

import torch
from torch import nn
from torch.nn import functional

import torchbeast


def path_of(learner):
    """What the first line says of acting, and of learning."""
    line = (learner.run_dir / "out.log").read_text().splitlines()[0]
    acting, _, learning = line[line.index(" Acting") :].partition(". Learning: ")
    acting = acting.partition(": ")[2]
    return acting.rstrip("."), (learning or acting).rstrip(".")


class Stacked(torchbeast.Agent):
    """`layers` lists a width, "tanh", "relu", "norm" or "gelu" for each layer of its torso."""

    def __init__(self, observation_space, action_space, config, layers=(64, "tanh", 64, "tanh")):
        super().__init__(observation_space, action_space, config)
        width, self.torso = observation_space.shape[0], nn.Sequential()
        for layer in layers:
            if isinstance(layer, int):
                self.torso.append(nn.Linear(width, width := layer))
            else:
                kinds = {"tanh": nn.Tanh(), "relu": nn.ReLU(), "gelu": nn.GELU()}
                self.torso.append(kinds.get(layer, nn.LayerNorm(width)))
        self.policy, self.value = nn.Linear(width, action_space.n), nn.Linear(width, 1)

    def forward(self, step, state):
        hidden = self.features(step.observation)
        policy = torch.distributions.Categorical(logits=self.policy(hidden))
        return torchbeast.Output(policy, self.value(hidden).squeeze(-1)), state

    def features(self, observation):
        return self.torso(observation)


class StaticStacked(Stacked):
    static = True


class Board(torchbeast.Agent):
    """For planes with their channels last. One layer gives both the value and the logits."""

    static = True

    def __init__(self, observation_space, action_space, config):
        super().__init__(observation_space, action_space, config)
        height, width, channels = observation_space.shape
        self.conv = nn.Conv2d(channels, 16, 3, padding=1)
        self.fc, self.heads = nn.Linear(16 * height * width, 64), nn.Linear(64, 1 + action_space.n)

    def forward(self, step, state):
        images = step.observation.flatten(0, 1).permute(0, 3, 1, 2).float() * 0.5
        hidden = functional.relu(self.fc(self.conv(images).relu_().flatten(1)), inplace=True)
        out = self.heads(hidden).view(*step.first.shape, -1)
        return torchbeast.Output(torchbeast.Categorical(out[..., 1:]), out[..., 0]), state
