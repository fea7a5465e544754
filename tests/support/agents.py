"""Agents for tests."""

import torch
from torch import nn

import torchbeast


class Uniform(torchbeast.Agent):
    """Acts at random in any observation space."""

    def __init__(self, observation_space, action_space, config):
        super().__init__(observation_space, action_space, config)
        self.logits = nn.Parameter(torch.zeros(action_space.n))

    def forward(self, step, state):
        logits = self.logits.expand(*step.first.shape, -1)
        return torchbeast.Output(torchbeast.Categorical(logits), logits.sum(-1)), state


class Tiny(torchbeast.Agent):
    """The README's."""

    def __init__(self, observation_space, action_space, config):
        super().__init__(observation_space, action_space, config)
        self.hidden = nn.Linear(observation_space.shape[0], 64)
        self.heads = nn.Linear(64, 1 + action_space.n)

    def forward(self, step, state):
        out = self.heads(self.hidden(step.observation).tanh())
        return torchbeast.Output(torchbeast.Categorical(out[..., 1:]), out[..., 0]), state


class OwnLoss(Tiny):
    def loss(self, rollout):
        return torchbeast.impala_loss(self(rollout.steps, rollout.state)[0], rollout, self.config)


class Faulty(Uniform):
    def __init__(self, *arguments, where):
        super().__init__(*arguments)
        self.where = where
        self.calls = 0

    def forward(self, step, state):
        self.calls += 1
        if self.where == "forward" or (self.where == "late_forward" and self.calls > 3):
            raise ZeroDivisionError(f"boom in {self.where}")
        return super().forward(step, state)

    def loss(self, rollout):
        if self.where == "loss":
            raise ZeroDivisionError("boom in loss")
        return super().loss(rollout)


class Tallying(Uniform):
    """Its state counts down from 100 in each episode, and a buffer counts its rollouts."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.register_buffer("rollouts_seen", torch.tensor(0))

    def initial_state(self, batch_size):
        return {"left": torch.full((batch_size, 2), 100.0, device=self.logits.device)}

    def forward(self, step, state):
        def core(_, state):
            return state["left"], {"left": state["left"] - 1}

        left, state = torchbeast.unroll(core, step.reward, step.first, state, self.initial_state(1))
        output, _ = super().forward(step, state)
        extras = {"left": left.bfloat16(), "seen": self.rollouts_seen.expand(step.first.shape)}
        return output._replace(extras=extras), state

    def observe(self, rollout):
        self.rollouts_seen = self.rollouts_seen + 1


class FailingOnRank1(Uniform):
    def loss(self, rollout):
        if torchbeast.collective.world().rank == 1:
            raise ZeroDivisionError("boom on rank 1")
        return super().loss(rollout)
