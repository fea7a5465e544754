"""The stock `resnet` and `nature` networks, and the loss's terms, with their 2019 signatures."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from torchbeast.agents.actor_critic import ActorCritic
from torchbeast.agents.cores import LSTMCore
from torchbeast.agents.data import Step
from torchbeast.agents.distributions import Categorical
from torchbeast.settings.config import Config


class _PlainLSTM(LSTMCore):
    """A subclass of a 2019 network calls its `core` as torch's."""

    forward = nn.LSTM.forward  # type: ignore[assignment]


class _OldSignatures(ActorCritic):
    def __init__(self, shape: Sequence[int], num_actions: int, config: Config) -> None:
        frames = spaces.Box(0, 255, tuple(shape), np.uint8)
        super().__init__(frames, spaces.Discrete(num_actions), config)
        self.observation_shape, self.num_actions = shape, num_actions
        self.use_lstm = config.use_lstm
        if self.core is not None:
            self.core.__class__ = _PlainLSTM
        self.policy = nn.Linear(self.policy.in_features, num_actions)  # type: ignore[assignment]

    def initial_state(self, batch_size: int = 1) -> Any:
        """(h, c), each [layers, B, hidden]; () without an LSTM."""
        return tuple(leaf.contiguous() for leaf in _transposed(super().initial_state(batch_size)))

    def _answer(self, inputs: Mapping[str, Tensor], state: Any) -> tuple[Any, Any]:
        """Returns (action [T, B], logits [T, B, A], baseline [T, B]), and the state."""
        shape = inputs["frame"].shape[:2]
        reward, first = inputs["reward"].reshape(shape), inputs["done"].reshape(shape).bool()
        last_action = inputs["last_action"].reshape(shape) if isinstance(self, AtariNet) else None
        step = Step(inputs["frame"], last_action, reward.float(), first, {})
        hidden, _ = self._network.features(self, step)
        if self.core is None:
            state = ()
        else:
            hidden, state = LSTMCore.forward(
                cast(LSTMCore, self.core), hidden, first, _transposed(state)
            )
            state = _transposed(state)
        logits: Any = self.policy(hidden)
        action = Categorical(logits).sample() if self.training else logits.argmax(-1)
        return (action, logits, self.baseline(hidden).squeeze(-1)), state


class Net(_OldSignatures):
    def __init__(self, num_actions: int, use_lstm: bool = False) -> None:
        super().__init__((4, 84, 84), num_actions, Config(network="resnet", use_lstm=use_lstm))

    def forward(self, inputs: Mapping[str, Tensor], core_state: Any) -> Any:  # type: ignore[override]
        return self._answer(inputs, core_state)


class AtariNet(_OldSignatures):
    def __init__(
        self, observation_shape: Sequence[int], num_actions: int, use_lstm: bool = False
    ) -> None:
        super().__init__(
            observation_shape, num_actions, Config(network="nature", use_lstm=use_lstm)
        )

    def forward(self, inputs: Mapping[str, Tensor], core_state: Any = ()) -> Any:  # type: ignore[override]
        (action, logits, baseline), state = self._answer(inputs, core_state)
        return {"policy_logits": logits, "baseline": baseline, "action": action}, state


def _transposed(state: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple(torch.transpose(leaf, 0, 1) for leaf in state)


def compute_baseline_loss(advantages: Tensor) -> Tensor:
    return 0.5 * advantages.square().sum()


def compute_entropy_loss(logits: Tensor) -> Tensor:
    """The negative entropy of `logits` [T, B, A]."""
    return -Categorical(logits).entropy().sum()


def compute_policy_gradient_loss(logits: Tensor, actions: Tensor, advantages: Tensor) -> Tensor:
    log_prob = Categorical(logits).log_prob(actions).view_as(advantages)
    return -(log_prob * advantages.detach()).sum()
