"""An elliptical episodic bonus, as in E3B (Henaff et al. 2022, arXiv:2210.05805).

Acting keeps the inverse covariance of the episode's observations, which is not zero at a reset.
"""

import torch
from combination_lock import CombinationLock
from torch import nn

import torchbeast


class Roaming(torchbeast.Agent):
    def __init__(self, observation_space, action_space, config, ridge=0.1, bonus_weight=0.02):
        super().__init__(observation_space, action_space, config)
        self.bonus_weight = bonus_weight
        # A table. Hidden layers can become sure of a wrong digit before they have tried it.
        self.encoder = torchbeast.Encoder(observation_space, [])
        self.policy = torchbeast.PolicyHead(self.encoder.size, action_space)
        self.value = nn.Linear(self.encoder.size, 1)
        self.embedding = torchbeast.Encoder(observation_space, [])  # One-hot; E3B learns it.
        self.register_buffer("prior", torch.eye(self.embedding.size) / ridge)

    def initial_state(self, batch_size):
        return self.prior.expand(batch_size, -1, -1)

    def forward(self, step, state):
        hidden = self.encoder(step.observation)
        return torchbeast.Output(self.policy(hidden), self.value(hidden).squeeze(-1)), state

    def act(self, step, state):
        (action, log_prob, _), _ = super().act(step, state)
        features = self.embedding(step.observation)
        bonus, state = torchbeast.unroll(visit, features, step.first, state, self.initial_state(1))
        return (action, log_prob, bonus), state

    def reward(self, rollout):
        return super().reward(rollout) + self.bonus_weight * rollout.extras[1:]


def visit(features, inverse):
    """Takes [B, F] and [B, F, F]. Returns the bonus [B], and the inverse by Sherman-Morrison."""
    direction = (inverse @ features[..., None]).squeeze(-1)
    bonus = (features * direction).sum(-1)
    outer = direction[:, :, None] * direction[:, None, :]
    return bonus, inverse - outer / (1 + bonus[:, None, None])


if __name__ == "__main__":
    settings = {"unroll_length": 16, "learning_rate": 0.1, "entropy_cost": 0.003}
    torchbeast.train(CombinationLock, Roaming, total_steps=100_000, **settings)
