"""PPO for a learner whose data lags behind its weights (Hilton et al. 2021, arXiv:2110.00641).

The clipped ratio is to the policy that the update began with, and not to the one that acted. So
the size of a step does not depend on the lag, which a separate importance weight corrects.
"""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, distributions
from torch.nn import functional

from torchbeast.collective.group import Group
from torchbeast.learning.diagnostics import MAX_LOG_RATIO
from torchbeast.learning.losses import (
    Loss,
    clipped_objective,
    errors_of,
    log_prob_of,
    with_other_terms,
)
from torchbeast.settings.config import Config

if TYPE_CHECKING:
    from torchbeast.agents.data import Output, Rollout

# The weight of the earlier rollouts in the running size of the advantages.
_MEMORY = 0.9
# In units of the normalised return. Advantages far below it are the value's errors, as on a solved
# task. Dividing by their size would have the policy follow them at full speed, and this holds it.
KL_COST = 0.02
# A log-probability that only a mask gives.
_RULED_OUT = -1e6


class Anchor(NamedTuple):
    """What --loss ppo holds fixed through one update. Leaves are [T, B]."""

    log_prob: Tensor  # Of each action, under the weights that the update began with.
    advantage_size: Tensor  # A running root mean square, the same on all learners.
    share_left: Tensor  # Of the run, from 1 to 0.


def ppo_loss(output: "Output", rollout: "Rollout", config: Config, reward: Tensor) -> Loss:
    """Returns the loss and its weighted terms.

    Args:
        output: the agent's output on `rollout.steps`, [T + 1, B].
        rollout: T steps of B envs. With no `anchor`, as when a user's loop calls `Agent.loss`,
            the policy that acted and the size of these advantages stand in for it.
        config: gives the discount, the costs and the clip.
        reward: [T, B], the result of each action.
    """
    log_prob = log_prob_of(output, rollout)
    start, size, _ = rollout.anchor or (rollout.log_prob, None, None)
    target, advantage, weight = errors_of(start, output, rollout, config, reward)
    if size is None:
        size = _root_mean_square(_sums_of(advantage, rollout.valid))
    advantage = (weight * advantage / size).where(rollout.valid, 0.0)
    log_ratio = log_prob - start
    pg_loss = -clipped_objective(log_ratio, advantage, config.clip_ratio).sum()
    if config.normalize_returns:
        capped = log_ratio.clamp(max=MAX_LOG_RATIO)
        divergence = (capped.expm1() - capped).where(rollout.valid, 0.0)
        pg_loss = pg_loss + KL_COST * (divergence / size).sum()
    # With the same divisor as the policy's, so that layers which they share keep their balance.
    loss, terms = with_other_terms(
        pg_loss, log_ratio, target, output, rollout, config, value_weight=1 / size
    )
    barrier = barrier_terms(output, rollout, config)
    return sum(barrier.values(), loss), terms | barrier


def barrier_terms(output: "Output", rollout: "Rollout", config: Config) -> dict[str, Tensor]:
    """The weighted `log_barrier` under its name, or nothing if the policy has no choices."""
    if not (config.barrier_cost and (choices := categorical_parts(output.policy))):
        return {}
    barrier = sum(log_barrier(log_probs[:-1], rollout.valid) for log_probs in choices)
    share_left = rollout.anchor.share_left if rollout.anchor else 1.0
    return {"barrier_loss": config.barrier_cost * (barrier * share_left * rollout.valid).sum()}


def categorical_parts(policy: object) -> list[Tensor]:
    """The log-probabilities, [T, B, ..., A], of each categorical part of `policy`."""
    if isinstance(policy, distributions.Independent):
        return categorical_parts(policy.base_dist)
    if isinstance(policy, distributions.Categorical):
        return [policy.logits]
    if isinstance(policy, distributions.Bernoulli):
        return [functional.logsigmoid(torch.stack([-policy.logits, policy.logits], -1))]
    return policy._categorical_parts() if hasattr(policy, "_categorical_parts") else []


def log_barrier(log_probs: Tensor, valid: Tensor) -> Tensor:
    """Minus the mean log of how often a column would take each of its allowed choices.

    Unlike the entropy, it pushes back as hard however rare a choice has become, so an action that
    is bad in most states is still tried in the others (Agarwal et al. 2019, arXiv:1908.00261).
    It asks nothing of a single step, so a policy that uses all its actions may be certain of each.

    Takes `log_probs` [T, B, ..., A] and `valid` [T, B]. Returns [B].
    """
    log_probs = log_probs[..., None, :].flatten(2, -2).clamp(min=_RULED_OUT)
    totals = log_probs.where(valid[..., None, None], _RULED_OUT).logsumexp(0)
    is_allowed = totals > _RULED_OUT / 2
    log_shares = totals - valid.sum(0).clamp(min=1).log()[:, None, None]
    return -(log_shares.where(is_allowed, 0.0).sum(-1) / is_allowed.sum(-1).clamp(min=1)).sum(-1)


class AdvantageSize:
    """A running root mean square of all learners' advantages.

    It changes only between rollouts, so learners still sum to the joined batch's gradient.
    """

    def __init__(self, device: torch.device) -> None:
        self.sums = torch.zeros(2, dtype=torch.float64, device=device)  # Of squares, and of steps.
        self._unshared = torch.zeros_like(self.sums)

    @property
    def value(self) -> Tensor:
        """A scalar, which is 1 until there has been an advantage."""
        return _root_mean_square(self.sums)

    def add(self, advantage: Tensor, valid: Tensor) -> None:
        """Both are [T, B]."""
        self._unshared += _sums_of(advantage, valid)

    def share(self, learners: Group) -> None:
        """Takes in what all learners have added. It is a collective."""
        total = learners.all_reduce(self._unshared) if learners.size > 1 else self._unshared
        self.sums = _MEMORY * self.sums + total
        self._unshared = torch.zeros_like(self.sums)


def _sums_of(advantage: Tensor, valid: Tensor) -> Tensor:
    counts = valid & advantage.isfinite()
    return torch.stack([advantage.where(counts, 0.0).double().square().sum(), counts.sum()])


def _root_mean_square(sums: Tensor) -> Tensor:
    squares, steps = sums
    return torch.where(squares > 0, (squares / steps).sqrt().clamp(min=1e-12), 1.0).float()
