"""The stock networks."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from torchbeast._core import Activation
from torchbeast.agents.actor_critic import ActorCritic, with_clipped_reward
from torchbeast.agents.conv_layers import activate, as_rows, conv_and_dense, fit_one_kernel
from torchbeast.agents.data import Nest, Output, Rollout, Step
from torchbeast.agents.encoder import (
    Encoder,
    FlatInput,
    ImageInput,
    check_hidden_sizes,
    leaf_encoder,
)
from torchbeast.agents.normalization import standardized_leaves
from torchbeast.agents.plain_conv import PlainConv
from torchbeast.agents.plain_mlp import PlainMlp
from torchbeast.agents.policy_head import action_mask_of, start_even
from torchbeast.envs.images import SMALLEST_NATURE_SIDE, SMALLEST_SIDE
from torchbeast.envs.spaces import flatten_actions, flatten_space, has_box
from torchbeast.errors import UsageError
from torchbeast.learning.fused_loss import FUSED_LOSSES
from torchbeast.learning.sparse_conv import suits_conv_kernel
from torchbeast.settings.config import Config

_FIRST_DEVIATION = 0.5


class NormedMlp(ActorCritic):
    """Linear, layer norm and ReLU layers on the joined leaves of any observation.

    Images are convolved first. `hidden_sizes` is by default 64 and 64, or 128 before an LSTM. If
    `separate_value`, which by default is if there is no LSTM, the value has layers of its own,
    twice as wide.
    """

    _standardizes_any_box = True

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        config: Config,
        hidden_sizes: Sequence[int] | None = None,
        separate_value: bool | None = None,
        layer_norm: bool = True,
    ) -> None:
        super().__init__(observation_space, action_space, config)
        if hidden_sizes is None:
            hidden_sizes = (128,) if config.use_lstm else (64, 64)
        check_hidden_sizes(hidden_sizes)
        _check_separate_value(separate_value, config)
        leaves, self._structure = flatten_space(observation_space, "observation")
        if config.normalize_observations:
            leaves = standardized_leaves(leaves)
        parts = list(map(leaf_encoder, leaves))
        self.leaves = nn.ModuleList(parts)
        sizes = [sum(part.size for part in parts), *hidden_sizes]
        self.layers = _relu_layers(sizes, layer_norm)
        self.add_heads(sizes[-1], lstm_size=sizes[-1])
        self.value_layers = None
        if not config.use_lstm if separate_value is None else separate_value:
            sizes[1:] = (2 * size for size in hidden_sizes)
            self.value_layers = _relu_layers(sizes, layer_norm)
            self.baseline = nn.Linear(sizes[-1], 1)
        start_even(self.baseline)
        if self.policy.log_std is None:
            start_even(self.policy)
        else:
            nn.init.constant_(self.policy.log_std, math.log(_FIRST_DEVIATION))

    def forward(self, step: Step, state: Nest) -> tuple[Output, Nest]:
        if self.value_layers is None:
            return super().forward(step, state)
        joined = self._joined(step)
        value = self.baseline(self.value_layers(joined)).squeeze(-1)
        return Output(self.policy(self.layers(joined), action_mask_of(step)), value), state

    def features(self, step: Step) -> Tensor:
        return self.layers(self._joined(step))

    def _joined(self, step: Step) -> Tensor:
        values = self._structure.flatten_up_to(step.observation)
        parts = [encode(value) for encode, value in zip(self.leaves, values, strict=True)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def _relu_layers(sizes: Sequence[int], layer_norm: bool) -> nn.Sequential:
    layers = nn.Sequential()
    for linear in map(nn.Linear, sizes, sizes[1:]):
        norm = nn.LayerNorm(linear.out_features, elementwise_affine=False)
        layers.extend([linear, norm if layer_norm else nn.Identity(), nn.ReLU()])
    return layers


def _check_separate_value(separate_value: bool | None, config: Config) -> None:
    if separate_value and config.use_lstm:
        raise UsageError("--use_lstm has one LSTM for both heads. Drop separate_value.")


class Mlp(ActorCritic):
    """Tanh layers on the joined leaves of any observation. `auto` convolves images first.

    The value has layers of its own if `separate_value`, which by default is if actions are
    continuous and there is no LSTM.
    """

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        config: Config,
        hidden_sizes: Sequence[int] = (64, 64),
        separate_value: bool | None = None,
    ) -> None:
        super().__init__(observation_space, action_space, config)
        _check_separate_value(separate_value, config)
        if separate_value is None:
            separate_value = has_box(action_space) and not config.use_lstm
        convolve = config.network != "mlp"
        make = functools.partial(Encoder, observation_space, hidden_sizes, convolve=convolve)
        self.encoder = make()
        self.value_encoder = make() if separate_value else None
        self.add_heads(self.encoder.size, lstm_size=self.encoder.size)

    def features(self, step: Step) -> Tensor:
        return self.encoder(step.observation)

    def value_features(self, step: Step, hidden: Tensor) -> Tensor:
        return hidden if self.value_encoder is None else self.value_encoder(step.observation)

    def _stock_loss_to_minimise(
        self, rollout: Rollout
    ) -> tuple[Tensor, Mapping[str, Tensor | float]]:
        # Once NumPy has seen the weights, sharding can no longer free them.
        has_kernel = self.config.loss in FUSED_LOSSES and not self.config.shard
        if has_kernel and (mlp := _as_plain_mlp(self)) and mlp.takes(rollout.steps):
            return mlp.loss(rollout, self.config, self.reward(rollout))
        return super()._stock_loss_to_minimise(rollout)


def _as_plain_mlp(agent: nn.Module) -> PlainMlp | None:
    """A subclass may compute anything."""
    return PlainMlp.of(agent) if type(agent) is Mlp else None


class SmallConv(ActorCritic):
    """One 3x3 convolution and a dense layer, as in MinAtar (Young and Tian 2019).

    `layer_norm`, which has no parameters, doubles SpaceInvaders' score at a million steps.
    """

    SMALLEST_SIDE = SMALLEST_SIDE

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        config: Config,
        layer_norm: bool = True,
    ) -> None:
        super().__init__(observation_space, action_space, config)
        self._images = ImageInput(observation_space)
        self._activation = Activation.NORMALIZED_RELU if layer_norm else Activation.RELU
        self.conv = nn.Conv2d(self._images.channels, 16, 3)
        self.fc = nn.Linear(16 * (self._images.height - 2) * (self._images.width - 2), 128)
        self.add_heads(128, lstm_size=128)
        start_even(self.policy)

    def features(self, step: Step) -> Tensor:
        images = self._images.channels_first(step.observation.flatten(0, 1))
        if suits_conv_kernel(self.conv, images) and fit_one_kernel(self.conv, self.fc):
            options = self._images.divisor, self._activation
            hidden = conv_and_dense(self.conv, self.fc, images, *options)
        else:
            hidden = self.fc(self._images.through(self._convolve, step.observation))
        return activate(hidden, self._activation).unflatten(0, step.first.shape)

    def _convolve(self, images: Tensor) -> Tensor:
        return activate(as_rows(self.conv(images)), self._activation)


def as_plain_network(agent: nn.Module) -> PlainMlp | PlainConv | None:
    return PlainConv.of(agent) if type(agent) is SmallConv else _as_plain_mlp(agent)


class NatureCnn(ActorCritic):
    """The network of Mnih et al. 2015, with the last reward and action: monobeast's in 2019."""

    SMALLEST_SIDE = SMALLEST_NATURE_SIDE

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
        leaves, self._action_structure = flatten_actions(action_space)
        inputs = [FlatInput(leaf, counts_from_zero=True) for leaf in leaves]
        self.last_action = nn.ModuleList(inputs)
        num_features = 512 + 1 + sum(part.size for part in inputs)
        self.add_heads(num_features, lstm_size=num_features, lstm_layers=2)

    def features(self, step: Step) -> Tensor:
        maps = self._images.through(self._convolve, step.observation)
        features = with_clipped_reward(_dense(self.fc, maps, step), step)
        leaves = zip(
            self.last_action, self._action_structure.flatten_up_to(step.last_action), strict=True
        )
        return torch.cat([features, *(flatten(leaf) for flatten, leaf in leaves)], -1)

    def _convolve(self, hidden: Tensor) -> Tensor:
        for conv in (self.conv1, self.conv2, self.conv3):
            hidden = conv(hidden).relu_()
        return hidden.flatten(1)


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
        maps = self._images.through(self._convolve, step.observation)
        return with_clipped_reward(_dense(self.fc, maps, step), step)

    def _convolve(self, hidden: Tensor) -> Tensor:
        for halve, *branches in zip(self.feat_convs, self.resnet1, self.resnet2, strict=True):
            hidden = halve(hidden)
            for branch in branches:
                hidden = hidden + branch(hidden)
        return hidden.relu().flatten(1)


def _dense(layer: nn.Linear, maps: Tensor, step: Step) -> Tensor:
    """Maps feature maps [T * B, N] to [T, B, F]."""
    return layer(maps).relu_().unflatten(0, step.first.shape)


def _halving_conv(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.MaxPool2d(3, 2, padding=1))


def _residual_branch(width: int) -> nn.Module:
    first, second = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
    return nn.Sequential(nn.ReLU(), first, nn.ReLU(), second)
