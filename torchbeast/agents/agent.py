"""The class that every agent extends."""

from collections.abc import Mapping
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from torchbeast.agents.data import Nest, Output, Rollout, Step
from torchbeast.config import Config
from torchbeast.learning.losses import impala_loss


class Agent(nn.Module):
    """A policy and how it learns. Only `forward` must be written.

    Acting runs on a copy, in eval mode and without gradients. It gets this agent's parameters
    and buffers before each rollout; what it writes to itself is lost. Whatever must survive a
    restart belongs in the `state_dict`.
    """

    def __init__(
        self, observation_space: Space[Any], action_space: Space[Any], config: Config
    ) -> None:
        super().__init__()
        self.observation_space = observation_space
        self.action_space = action_space
        self.config = config

    def forward(self, step: Step, state: Nest) -> tuple[Output, Nest]:
        """Answers `step` [T, B, ...] from `state` [B, ...], and returns the state after it."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(step, state)")

    def initial_state(self, batch_size: int) -> Nest:
        """The state at the start of an episode, [B, ...]."""
        return ()

    def act(self, step: Step, state: Nest) -> tuple[tuple[Nest, Tensor, Nest], Nest]:
        """Returns (action, log_prob, extras), each [1, B, ...], and the next state."""
        output, state = self(step, state)
        action = output.policy.sample()
        return (action, output.policy.log_prob(action), output.extras), state

    def observe(self, rollout: Rollout) -> None:
        """Called once for each fresh rollout, before any loss. Update running statistics here."""

    def loss(self, rollout: Rollout) -> tuple[Tensor, Mapping[str, Tensor | float]]:
        """Returns a scalar to minimise and metrics to log. May run many times on one rollout."""
        output, _ = self(rollout.steps, rollout.state)
        return impala_loss(output, rollout, self.config)

    def make_optimizer(self) -> torch.optim.Optimizer:
        config = self.config
        if config.optimizer == "adam":
            return torch.optim.Adam(
                self.parameters(), config.learning_rate, eps=config.epsilon, fused=True
            )
        return torch.optim.RMSprop(
            self.parameters(),
            config.learning_rate,
            alpha=config.alpha,
            eps=config.epsilon,
            momentum=config.momentum,
            foreach=True,
        )
