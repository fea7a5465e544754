"""The stock networks, from the observation to the features that `ActorCritic`'s heads read."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn
from torch.nn import functional

from torchbeast.agents.data import Step
from torchbeast.agents.encoder import (
    NATURE_CONVS,
    Encoder,
    FlatInput,
    ImageInput,
    check_hidden_sizes,
    convolutions,
    leaf_encoder,
)
from torchbeast.agents.normalization import standardized_leaves
from torchbeast.agents.policy_head import start_even
from torchbeast.envs.images import SMALLEST_NATURE_SIDE, SMALLEST_SIDE, image_side
from torchbeast.envs.spaces import Leaf, flatten_actions, flatten_space, has_box
from torchbeast.errors import UsageError
from torchbeast.settings.config import Config

# For the policy, and for the value if it has layers of its own. Each is [T, B, F].
Features = tuple[Tensor, Tensor | None]

_FIRST_DEVIATION = 0.5
# Of a smaller board, a 3x3 convolution would leave too few features.
_SMALLEST_CONVOLVED = 5


class Network:
    """Its constructor adds layers and heads to an `ActorCritic`, and `features` runs the layers.

    `space` is what the policy sees. The layers are the agent's own attributes, so that their names
    and order are those of checkpoints.
    """

    smallest_side = 0  # Of the image that it needs.

    def features(self, agent: Any, step: Step) -> Features:
        """Reads `step` [T, B, ...]."""
        raise NotImplementedError


class NormedMlp(Network):
    """Linear, layer norm and ReLU layers on the joined leaves of any observation.

    Images with sides of 5 or more are convolved first. `hidden_sizes` is by default 64 and 64, or
    128 before a core. If `separate_value`, which by default is if there is no core, the value has
    layers of its own, twice as wide.
    """

    def __init__(
        self,
        agent: Any,
        space: Space[Any],
        hidden_sizes: Sequence[int] | None = None,
        separate_value: bool | None = None,
        layer_norm: bool = True,
    ) -> None:
        has_core = agent.config.core != "none"
        if hidden_sizes is None:
            hidden_sizes = (128,) if has_core else (64, 64)
        check_hidden_sizes(hidden_sizes)
        _check_separate_value(separate_value, has_core)
        leaves, self._structure = flatten_space(space, "observation")
        if agent.config.normalize_observations:
            leaves = standardized_leaves(leaves)
        agent.leaves = nn.ModuleList(map(_encoder_of, leaves))
        sizes = [sum(part.size for part in agent.leaves), *hidden_sizes]
        agent.layers = _relu_layers(sizes, layer_norm)
        agent._add_heads(sizes[-1], core_size=sizes[-1])
        agent.value_layers = None
        if not has_core if separate_value is None else separate_value:
            sizes[1:] = (2 * size for size in hidden_sizes)
            agent.value_layers = _relu_layers(sizes, layer_norm)
            agent.baseline = nn.Linear(sizes[-1], 1)
        start_even(agent.baseline)
        if agent.policy.log_std is None:
            start_even(agent.policy)
        else:
            nn.init.constant_(agent.policy.log_std, math.log(_FIRST_DEVIATION))

    def features(self, agent: Any, step: Step) -> Features:
        values = self._structure.flatten_up_to(step.observation)
        parts = [encode(value) for encode, value in zip(agent.leaves, values, strict=True)]
        joined = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
        return agent.layers(joined), _through(agent.value_layers, joined)


class Mlp(Network):
    """Tanh layers on the joined leaves of any observation. `auto` convolves images first.

    The value has layers of its own if `separate_value`, which by default is if actions are
    continuous and there is no core.
    """

    def __init__(
        self,
        agent: Any,
        space: Space[Any],
        hidden_sizes: Sequence[int] = (64, 64),
        separate_value: bool | None = None,
    ) -> None:
        has_core = agent.config.core != "none"
        _check_separate_value(separate_value, has_core)
        if separate_value is None:
            separate_value = has_box(agent.action_space) and not has_core
        convolve = agent.config.network != "mlp"
        make = functools.partial(Encoder, space, hidden_sizes, convolve=convolve)
        agent.encoder = make()
        agent.value_encoder = make() if separate_value else None
        agent._add_heads(agent.encoder.size, core_size=agent.encoder.size)

    def features(self, agent: Any, step: Step) -> Features:
        return agent.encoder(step.observation), _through(agent.value_encoder, step.observation)


class SmallConv(Network):
    """One 3x3 convolution and a dense layer, as in MinAtar (Young and Tian 2019).

    `layer_norm`, which has no parameters, doubles SpaceInvaders' score at a million steps.
    """

    smallest_side = SMALLEST_SIDE

    def __init__(self, agent: Any, space: Space[Any], layer_norm: bool = True) -> None:
        self._has_norms = layer_norm
        agent.images = images = ImageInput(space)
        agent.conv = nn.Conv2d(images.channels, 16, 3)
        agent.fc = nn.Linear(16 * (images.height - 2) * (images.width - 2), 128)
        agent._add_heads(128, core_size=128)
        start_even(agent.policy)

    def features(self, agent: Any, step: Step) -> Features:
        def convolve(images: Tensor) -> Tensor:
            # Channels last is the order that the maps already have in memory.
            return self._activate(agent.conv(images).permute(0, 2, 3, 1).flatten(1))

        hidden = agent.fc(agent.images(convolve, step.observation))
        return self._activate(hidden).unflatten(0, step.first.shape), None

    def _activate(self, rows: Tensor) -> Tensor:
        return (functional.layer_norm(rows, rows.shape[-1:]) if self._has_norms else rows).relu()


class NatureCnn(Network):
    """The network of Mnih et al. 2015, with the last reward and action: monobeast's in 2019."""

    smallest_side = SMALLEST_NATURE_SIDE

    def __init__(self, agent: Any, space: Space[Any]) -> None:
        agent.images = images = ImageInput(space)
        convs, num_maps = convolutions(images, NATURE_CONVS)
        agent.conv1, agent.conv2, agent.conv3 = list(convs)[::2]
        agent.fc = nn.Linear(num_maps, 512)
        leaves, self._action_structure = flatten_actions(agent.action_space)
        agent.last_action = nn.ModuleList(FlatInput(leaf, counts_from_zero=True) for leaf in leaves)
        num_features = 512 + 1 + sum(part.size for part in agent.last_action)
        agent._add_heads(num_features, core_size=num_features, core_layers=2)

    def features(self, agent: Any, step: Step) -> Features:
        def convolve(hidden: Tensor) -> Tensor:
            for conv in (agent.conv1, agent.conv2, agent.conv3):
                hidden = conv(hidden).relu_()
            return hidden.flatten(1)

        hidden = _dense_with_reward(agent.fc, agent.images(convolve, step.observation), step)
        actions = self._action_structure.flatten_up_to(step.last_action)
        parts = (flatten(leaf) for flatten, leaf in zip(agent.last_action, actions, strict=True))
        return torch.cat([hidden, *parts], -1), None


class NormedCnn(Network):
    """The layers of Mnih et al. 2015 and a layer norm, for pixels that are each standardised."""

    smallest_side = SMALLEST_NATURE_SIDE

    def __init__(self, agent: Any, space: Space[Any]) -> None:
        agent.images = images = ImageInput(space)
        if agent.config.normalize_observations:
            images.divisor = 1
        agent.convs, num_maps = convolutions(images, NATURE_CONVS)
        agent.layers = _relu_layers([num_maps, 512], layer_norm=True)
        for layer in (*agent.convs[::2], agent.layers[0]):
            nn.init.kaiming_normal_(layer.weight)
            nn.init.zeros_(layer.bias)
        agent._add_heads(512, core_size=512)
        start_even(agent.baseline)
        if agent.policy.log_std is None:
            start_even(agent.policy)

    def features(self, agent: Any, step: Step) -> Features:
        def convolve(images: Tensor) -> Tensor:
            # Channels last is the order that the maps already have in memory.
            return agent.convs(images).permute(0, 2, 3, 1).flatten(1)

        hidden = agent.layers(agent.images(convolve, step.observation))
        return hidden.unflatten(0, step.first.shape), None


class ImpalaResNet(Network):
    """The deep network of Espeholt et al. 2018, with the last reward: polybeast's in 2019."""

    smallest_side = 1

    def __init__(self, agent: Any, space: Space[Any]) -> None:
        agent.images = images = ImageInput(space)
        widths = (16, 32, 32)
        agent.feat_convs = nn.ModuleList(map(_halving_conv, (images.channels, *widths), widths))
        agent.resnet1 = nn.ModuleList(map(_residual_branch, widths))
        agent.resnet2 = nn.ModuleList(map(_residual_branch, widths))
        height, width = ((side + 7) // 8 for side in (images.height, images.width))
        agent.fc = nn.Linear(widths[-1] * height * width, 256)
        agent._add_heads(256 + 1, core_size=256)

    def features(self, agent: Any, step: Step) -> Features:
        def convolve(hidden: Tensor) -> Tensor:
            stages = zip(agent.feat_convs, agent.resnet1, agent.resnet2, strict=True)
            for halve, *branches in stages:
                hidden = halve(hidden)
                for branch in branches:
                    hidden = hidden + branch(hidden)
            return hidden.relu().flatten(1)

        return _dense_with_reward(agent.fc, agent.images(convolve, step.observation), step), None


class CentralValue(nn.Module):
    """A value that sees what the policy does not: a `space` of its own, and any `memory_size`."""

    def __init__(
        self, space: Space[Any], config: Config, hidden_sizes: Sequence[int], memory_size: int
    ) -> None:
        super().__init__()
        leaves, self._structure = flatten_space(space, "observation")
        if config.normalize_observations:
            leaves = standardized_leaves(leaves, any_box=config.network == "normed")
        self.leaves = nn.ModuleList(parts := list(map(_encoder_of, leaves)))
        sizes = [memory_size + sum(part.size for part in parts), *hidden_sizes]
        self.layers = _relu_layers(sizes, layer_norm=True)
        self.head = nn.Linear(sizes[-1], 1)
        start_even(self.head)

    def forward(self, observation: Any, memory: Sequence[Tensor]) -> Tensor:
        """Maps leaves [T, B, ...], and none or one of `memory` [T, B, F], to [T, B, 1]."""
        values = self._structure.flatten_up_to(observation)
        parts = [encode(value) for encode, value in zip(self.leaves, values, strict=True)]
        return self.head(self.layers(torch.cat([*parts, *memory], -1)))


_NETWORKS: dict[str, type[Network]] = {
    "normed": NormedMlp,
    "mlp": Mlp,
    "nature": NatureCnn,
    "normed_cnn": NormedCnn,
    "conv": SmallConv,
    "resnet": ImpalaResNet,
}


def choose_network(name: str, space: Space[Any]) -> type[Network]:
    """The one that --network names, for observations of `space`."""
    side = image_side(space)
    if name == "auto":
        return next(kind for kind in (NatureCnn, SmallConv, Mlp) if side >= kind.smallest_side)
    if side < (kind := _NETWORKS[name]).smallest_side:
        raise UsageError(
            f"--network {name} needs images with sides of {kind.smallest_side} or more, but "
            f"observations are {space}. Use --network auto."
        )
    return kind


def _encoder_of(leaf: Leaf) -> Any:
    return leaf_encoder(leaf) if image_side(leaf.space) >= _SMALLEST_CONVOLVED else FlatInput(leaf)


def _through(layers: nn.Module | None, inputs: Any) -> Tensor | None:
    return None if layers is None else layers(inputs)


def _relu_layers(sizes: Sequence[int], layer_norm: bool) -> nn.Sequential:
    layers = nn.Sequential()
    for linear in map(nn.Linear, sizes, sizes[1:]):
        norm = nn.LayerNorm(linear.out_features, elementwise_affine=False)
        layers.extend([linear, norm if layer_norm else nn.Identity(), nn.ReLU()])
    return layers


def _check_separate_value(separate_value: bool | None, has_core: bool) -> None:
    if separate_value and has_core:
        raise UsageError("Both heads share one --core. Drop separate_value.")


def _dense_with_reward(layer: nn.Linear, maps: Tensor, step: Step) -> Tensor:
    """Maps feature maps [T * B, N] to [T, B, F + 1]. The last feature is the clipped reward."""
    hidden = layer(maps).relu_().unflatten(0, step.first.shape)
    return torch.cat([hidden, step.reward.clamp(-1, 1).unsqueeze(-1)], -1)


def _halving_conv(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.MaxPool2d(3, 2, padding=1))


def _residual_branch(width: int) -> nn.Module:
    first, second = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
    return nn.Sequential(nn.ReLU(), first, nn.ReLU(), second)
