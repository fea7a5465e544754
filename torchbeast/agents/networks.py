"""The stock networks."""

from collections.abc import Sequence
from typing import Any

import torch
from gymnasium import Space, spaces
from torch import Tensor, nn
from torch.nn import functional

from torchbeast.agents.activations import fast_tanh
from torchbeast.agents.actor_critic import ActorCritic, with_clipped_reward
from torchbeast.agents.data import Step
from torchbeast.agents.inputs import ImageInput, as_float, divisor_of
from torchbeast.config import Config
from torchbeast.errors import UsageError


class Mlp(ActorCritic):
    """Tanh layers, shared by both heads, on a flattened Box or a one-hot Discrete."""

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        config: Config,
        hidden_sizes: Sequence[int] = (64, 64),
    ) -> None:
        super().__init__(observation_space, action_space, config)
        if not isinstance(hidden_sizes, Sequence) or not all(
            isinstance(size, int) and size > 0 for size in hidden_sizes
        ):
            raise UsageError("--agent_kwargs: hidden_sizes must be a list such as [64, 64].")
        self._divisor = divisor_of(observation_space)
        sizes = [spaces.flatdim(observation_space), *hidden_sizes]
        self._num_inputs = sizes[0]
        self.layers = nn.ModuleList(map(nn.Linear, sizes, hidden_sizes))
        self.add_heads(sizes[-1], lstm_size=sizes[-1])

    def features(self, step: Step) -> Tensor:
        observation = step.observation
        if isinstance(space := self.observation_space, spaces.Discrete):
            observation = functional.one_hot(observation - int(space.start), self._num_inputs)
        hidden = as_float(observation, self._divisor).reshape(*step.first.shape, self._num_inputs)
        for layer in self.layers:
            hidden = fast_tanh(layer(hidden))
        return hidden


class SmallConv(ActorCritic):
    """One 3x3 convolution and a dense layer, as in MinAtar (Young and Tian 2019)."""

    SMALLEST_SIDE = 3

    def __init__(
        self, observation_space: Space[Any], action_space: Space[Any], config: Config
    ) -> None:
        super().__init__(observation_space, action_space, config)
        self._images = ImageInput(observation_space)
        self.conv = nn.Conv2d(self._images.channels, 16, 3)
        self.fc = nn.Linear(16 * (self._images.height - 2) * (self._images.width - 2), 128)
        self.add_heads(128, lstm_size=128)

    def features(self, step: Step) -> Tensor:
        hidden = self.conv(self._images(step.observation)).relu_()
        return _dense(self.fc, hidden, step)


class NatureCnn(ActorCritic):
    """The network of Mnih et al. 2015, with the last reward and action: monobeast's in 2019."""

    SMALLEST_SIDE = 36

    def __init__(
        self, observation_space: Space[Any], action_space: Space[Any], config: Config
    ) -> None:
        super().__init__(observation_space, action_space, config)
        self._images = ImageInput(observation_space)
        self.conv1 = nn.Conv2d(self._images.channels, 32, 8, stride=4)
        self.conv2 = nn.Conv2d(32, 64, 4, stride=2)
        self.conv3 = nn.Conv2d(64, 64, 3)
        height, width = ((side - 28) // 8 for side in (self._images.height, self._images.width))
        self.fc = nn.Linear(64 * height * width, 512)
        num_features = 512 + 1 + int(self.action_space.n)
        self.add_heads(num_features, lstm_size=num_features, lstm_layers=2)

    def features(self, step: Step) -> Tensor:
        hidden = self._images(step.observation)
        for conv in (self.conv1, self.conv2, self.conv3):
            hidden = conv(hidden).relu_()
        features = with_clipped_reward(_dense(self.fc, hidden, step), step)
        last_action = functional.one_hot(step.last_action, int(self.action_space.n))
        return torch.cat([features, last_action.to(features.dtype)], -1)


class ImpalaResNet(ActorCritic):
    """The deep network of Espeholt et al. 2018, with the last reward: polybeast's in 2019."""

    SMALLEST_SIDE = 1

    def __init__(
        self, observation_space: Space[Any], action_space: Space[Any], config: Config
    ) -> None:
        super().__init__(observation_space, action_space, config)
        self._images = ImageInput(observation_space)
        widths = (16, 32, 32)
        self.feat_convs = nn.ModuleList(
            map(_halving_conv, (self._images.channels, *widths), widths)
        )
        self.resnet1 = nn.ModuleList(map(_residual_branch, widths))
        self.resnet2 = nn.ModuleList(map(_residual_branch, widths))
        height, width = ((side + 7) // 8 for side in (self._images.height, self._images.width))
        self.fc = nn.Linear(widths[-1] * height * width, 256)
        self.add_heads(256 + 1, lstm_size=256)

    def features(self, step: Step) -> Tensor:
        hidden = self._images(step.observation)
        for halve, *branches in zip(self.feat_convs, self.resnet1, self.resnet2, strict=True):
            hidden = halve(hidden)
            for branch in branches:
                hidden = hidden + branch(hidden)
        return with_clipped_reward(_dense(self.fc, hidden.relu(), step), step)


def _dense(layer: nn.Linear, maps: Tensor, step: Step) -> Tensor:
    """Maps feature maps [T * B, C, H, W] to [T, B, F]."""
    return layer(maps.flatten(1)).relu_().unflatten(0, step.first.shape)


def _halving_conv(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.MaxPool2d(3, 2, padding=1))


def _residual_branch(width: int) -> nn.Module:
    first, second = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
    return nn.Sequential(nn.ReLU(), first, nn.ReLU(), second)
