"""The loss of "IMPALA" (Espeholt et al. 2018, arXiv:1802.01561), section 4.2."""

from typing import TYPE_CHECKING

import optree
import torch
from torch import Tensor

from torchbeast.config import Config
from torchbeast.learning.vtrace import vtrace

if TYPE_CHECKING:
    from torchbeast.agents.data import Output, Rollout


def impala_loss(
    output: "Output", rollout: "Rollout", config: Config, reward: Tensor | None = None
) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns the loss, summed over the valid steps, and its three weighted terms by name.

    Args:
        output: the agent's output on `rollout.steps`, [T + 1, B].
        rollout: T steps of B envs.
        config: gives the discount, the two costs, and the clipping and scale of rewards.
        reward: [T, B], the result of each action, to use as it is in place of the env's.
    """
    if reward is None:
        reward = rollout.steps.reward[1:]
        if config.reward_clipping == "abs_one":
            reward = reward.clamp(-1, 1)
        reward = reward * config.reward_scale
    # The policy has a row T, which no action answers: repeat one, and drop the result.
    action = optree.tree_map(lambda leaf: torch.cat([leaf, leaf[-1:]]), rollout.action)
    log_prob = output.policy.log_prob(action)[:-1]
    target, advantage = vtrace(
        log_rho=log_prob.detach() - rollout.log_prob,
        reward=reward,
        discount=torch.where(rollout.terminated, 0.0, config.discounting),
        value=output.value,
        valid=rollout.valid,
    )
    # At an invalid step the advantage and the value error are zero already.
    pg_loss = -(log_prob * advantage).sum()
    baseline_loss = 0.5 * config.baseline_cost * (target - output.value[:-1]).square().sum()
    entropy_loss = -config.entropy_cost * (output.policy.entropy()[:-1] * rollout.valid).sum()
    terms = {"pg_loss": pg_loss, "baseline_loss": baseline_loss, "entropy_loss": entropy_loss}
    return pg_loss + baseline_loss + entropy_loss, terms
