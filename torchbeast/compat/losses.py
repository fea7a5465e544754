"""The 2019 terms of the loss, each a sum over [T, B]."""

from torch import Tensor

from torchbeast.agents.distributions import Categorical


def compute_baseline_loss(advantages: Tensor) -> Tensor:
    return 0.5 * advantages.square().sum()


def compute_entropy_loss(logits: Tensor) -> Tensor:
    """The negative entropy of `logits` [T, B, A]."""
    return -Categorical(logits).entropy().sum()


def compute_policy_gradient_loss(logits: Tensor, actions: Tensor, advantages: Tensor) -> Tensor:
    log_prob = Categorical(logits).log_prob(actions).view_as(advantages)
    return -(log_prob * advantages.detach()).sum()
