"""The stock MLP, when all of it is work for the kernels, as arrays that they take."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from torchbeast import _core
from torchbeast.agents.data import Rollout, Step
from torchbeast.agents.distributions import is_categorical_as_written
from torchbeast.agents.encoder import Encoder, FlatInput
from torchbeast.agents.policy_head import MASK_KEY, PolicyHead
from torchbeast.agents.tanh_layers import fits_dense_kernel, is_hooked, is_replaced
from torchbeast.learning.compute import HAS_WIDE_VECTORS, is_plain_cpu_float, suits_kernels
from torchbeast.learning.fused_loss import Floats, loss_gradients, with_known_gradients
from torchbeast.settings.config import Config

# Gives a policy the present weights, under a version.
PolicyLoader = Callable[[int], None]


class PlainMlp(NamedTuple):
    """Tanh layers on a vector, then a categorical policy and a value."""

    layers: Sequence[nn.Linear]
    policy: nn.Linear
    value: nn.Linear

    @staticmethod
    def of(mlp: Any) -> "PlainMlp | None":
        """None if a setting, or what a user has done to it, makes `mlp` any more than that."""
        if type(encoder := mlp.encoder) is not Encoder:
            return None
        space = mlp.observation_space
        layers: list[Any] = list(encoder.layers)
        policy, value = mlp.policy, mlp.baseline
        is_plain = (
            has_plain_policy(mlp)
            and isinstance(space, spaces.Box)
            and space.dtype == np.float32
            and len(space.shape) < 3
            and mlp.value_encoder is None
            and list(map(type, encoder.leaves)) == [FlatInput]
            and layers
            and all(type(x) is nn.Linear and fits_dense_kernel(x) for x in layers)
            and type(value) is nn.Linear
            and value.bias is not None
            and not any(map(is_hooked, (encoder, *encoder.leaves, *layers, value)))
        )
        return PlainMlp(layers, policy, value) if is_plain else None

    @staticmethod
    def takes(steps: Step) -> bool:
        """A user's loop may have changed them."""
        return (
            suits_kernels(steps.observation)
            and suits_kernels(steps.reward)
            and not (steps.observation.requires_grad or MASK_KEY in steps.info)
            and not torch.is_autocast_enabled("cpu")
        )

    def loader(self, policy: _core.StockPolicy, observation: Tensor) -> PolicyLoader:
        layers = list(map(arrays_of, (*self.layers, self.policy)))
        return functools.partial(policy.load, layers, _core.Activation.TANH, None)

    def loss(
        self, rollout: Rollout, config: Config, reward: Tensor
    ) -> tuple[Tensor, dict[str, float]]:
        """The stock loss, with its gradient worked out here. `reward` is [T, B]."""
        layers = list(map(arrays_of, self.layers))
        policy, value = arrays_of(self.policy), arrays_of(self.value)
        rows = [rollout.steps.observation.numpy().reshape(*rollout.steps.first.shape, -1)]
        for layer in layers:
            rows.append(_core.dense_tanh(rows[-1], *layer))
        logits, values = (_core.narrow_dense(rows[-1], *head) for head in (policy, value))
        terms, of_logits, of_values = loss_gradients(
            logits, values[..., 0], rollout, config, reward
        )

        gradient, of_weights, of_biases = _core.narrow_dense_gradients(
            rows[-1],
            np.concatenate([policy[0], value[0]]),
            np.concatenate([of_logits, of_values[..., None]], -1),
        )
        found = [of_weights[:-1], of_biases[:-1], of_weights[-1:], of_biases[-1:]]
        for at in reversed(range(len(layers))):
            gradient, *own = _core.dense_tanh_gradients(
                rows[at], layers[at][0], rows[at + 1], gradient, needs_input=at > 0
            )
            found[:0] = own
        modules = *self.layers, self.policy, self.value
        parameters = [tensor for layer in modules for tensor in (layer.weight, layer.bias)]
        return with_known_gradients(sum(terms.values()), parameters, found), terms


def has_plain_policy(network: Any) -> bool:
    """Whether a stock network samples one choice straight from its features."""
    return (
        HAS_WIDE_VECTORS
        and isinstance(network.action_space, spaces.Discrete)
        and MASK_KEY not in network.config.info_keys
        and network.core is None
        and not any(is_replaced(network, name) for name in ("act", "features", "value_features"))
        and not network.greedy
        and is_categorical_as_written()
        and type(policy := network.policy) is PolicyHead
        and policy.bias is not None
        and is_plain_cpu_float(policy.weight.data)
        # Normalising, bfloat16 and compiling all replace `forward`.
        and not (is_hooked(network) or is_hooked(policy))
    )


def arrays_of(layer: nn.Linear) -> tuple[Floats, Floats]:
    """Views, which follow the weights."""
    return layer.weight.numpy(force=True), layer.bias.numpy(force=True)
