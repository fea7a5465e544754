"""Random network distillation (Burda et al. 2018, arXiv:1810.12894) opens a combination lock.

It adds two networks and a second value head. With `--stock`, the stock agent tries instead.
"""

import sys

from combination_lock import CombinationLock
from torch import nn

import torchbeast


class Curious(torchbeast.Agent):
    def __init__(self, observation_space, action_space, config, bonus_weight=0.05):
        super().__init__(observation_space, action_space, config)
        self.bonus_weight = bonus_weight
        self.encoder = torchbeast.Encoder(observation_space)
        self.policy = torchbeast.PolicyHead(self.encoder.size, action_space)
        self.values = nn.Linear(self.encoder.size, 2)  # Of the reward, and of the bonus.
        self.target = torchbeast.Encoder(observation_space, [32]).requires_grad_(False)
        self.predictor = torchbeast.Encoder(observation_space, [64, 32])
        self.errors = torchbeast.RunningNorm()

    def forward(self, step, state):
        hidden = self.encoder(step.observation)
        value, bonus_value = self.values(hidden).unbind(-1)
        return torchbeast.Output(self.policy(hidden), value, extras=bonus_value), state

    def error(self, rollout):
        """[T, B]: how new the result of each step is."""
        seen = rollout.steps.observation
        return (self.predictor(seen) - self.target(seen)).square().mean(-1)[1:]

    def observe(self, rollout):
        self.errors.update(self.error(rollout)[rollout.valid])

    def loss(self, rollout):
        output, _ = self(rollout.steps, rollout.state)
        loss, metrics = torchbeast.impala_loss(output, rollout, self.config, self.reward(rollout))
        error = self.error(rollout)
        bonus = self.bonus_weight * error.detach() / self.errors.var.sqrt().float()
        for_bonus = output._replace(value=output.extras)
        _, terms = torchbeast.impala_loss(for_bonus, rollout, self.config, bonus)
        bonus_loss = terms["pg_loss"] + terms["baseline_loss"]
        predictor_loss = error[rollout.valid].sum()
        metrics |= {"bonus": bonus.mean(), "predictor_loss": predictor_loss}
        return loss + bonus_loss + predictor_loss, metrics


if __name__ == "__main__":
    agent = None if "--stock" in sys.argv else Curious
    settings = {"unroll_length": 16, "learning_rate": 0.003, "entropy_cost": 0.003}
    torchbeast.train(CombinationLock, agent, total_steps=200_000, **settings)
