"""What the stock networks share: an optional LSTM, and the policy and value heads."""

import torch
from torch import Tensor, nn

from torchbeast.agents.agent import Agent
from torchbeast.agents.data import Nest, Output, Step
from torchbeast.agents.policy_head import PolicyHead, action_mask_of
from torchbeast.agents.recurrence import unroll


class ActorCritic(Agent):
    """A subclass builds its torso, then calls `add_heads`, and defines `features`.

    Layer names and their order are those of the 2019 TorchBeast's checkpoints.
    """

    def add_heads(self, num_features: int, lstm_size: int, lstm_layers: int = 1) -> None:
        self.core = None
        if self.config.use_lstm:
            self.core = nn.LSTM(num_features, lstm_size, lstm_layers)
            num_features = lstm_size
        self.policy = PolicyHead(num_features, self.action_space)
        self.baseline = nn.Linear(num_features, 1)

    def features(self, step: Step) -> Tensor:
        """Maps `step` [T, B, ...] to [T, B, num_features]."""
        raise NotImplementedError

    def value_features(self, step: Step, hidden: Tensor) -> Tensor:
        """What the value head reads, given what the policy's does. Both are [T, B, F]."""
        return hidden

    def initial_state(self, batch_size: int) -> Nest:
        """(h, c), each [B, layers, hidden]; () without an LSTM."""
        if self.core is None:
            return ()
        shape = (batch_size, self.core.num_layers, self.core.hidden_size)
        return self.policy.weight.new_zeros(shape), self.policy.weight.new_zeros(shape)

    def forward(self, step: Step, state: Nest) -> tuple[Output, Nest]:
        hidden = self.features(step)
        if self.core is not None:
            hidden, state = unroll(self._lstm_row, hidden, step.first, state, self.initial_state(1))
        value = self.baseline(self.value_features(step, hidden)).squeeze(-1)
        return Output(self.policy(hidden, action_mask_of(step)), value), state

    def _lstm_row(self, row: Tensor, state: Nest) -> tuple[Tensor, Nest]:
        assert self.core is not None
        layers_first = tuple(leaf.transpose(0, 1).contiguous() for leaf in state)
        output, layers_first = self.core(row.unsqueeze(0), layers_first)
        return output.squeeze(0), tuple(leaf.transpose(0, 1) for leaf in layers_first)


def with_clipped_reward(features: Tensor, step: Step) -> Tensor:
    """Appends the last reward, clamped to [-1, 1], to `features` [T, B, F]."""
    return torch.cat([features, step.reward.clamp(-1, 1).unsqueeze(-1)], -1)
