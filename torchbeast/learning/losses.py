"""Actor-critic losses on V-trace targets, summed over the valid steps."""

from typing import TYPE_CHECKING

import optree
import torch
from torch import Tensor

from torchbeast.config import Config
from torchbeast.errors import UsageError
from torchbeast.learning.vtrace import vtrace, vtrace_errors

if TYPE_CHECKING:
    from torchbeast.agents.data import Output, Rollout

Loss = tuple[Tensor, dict[str, Tensor]]

# The largest weight that APPO gives a step ("dual clip": Ye et al. 2020, arXiv:1912.09729).
_MAX_LOG_RATIO = 3.0


def impala_loss(
    output: "Output", rollout: "Rollout", config: Config, reward: Tensor | None = None
) -> Loss:
    """The loss of "IMPALA" (Espeholt et al. 2018, arXiv:1802.01561), and its weighted terms.

    Args:
        output: the agent's output on `rollout.steps`, [T + 1, B].
        rollout: T steps of B envs.
        config: gives the discount, the costs, and the clipping and scale of rewards.
        reward: [T, B], the result of each action, to use as it is in place of the env's.
    """
    log_prob = _log_prob(output, rollout)
    target, advantage = vtrace(
        *_trace_inputs(log_prob, output, rollout, config, reward), trace_lambda=config.trace_lambda
    )
    return _with_other_terms(-(log_prob * advantage).sum(), target, output, rollout, config)


def appo_loss(
    output: "Output", rollout: "Rollout", config: Config, reward: Tensor | None = None
) -> Loss:
    """PPO's clipped objective (Schulman et al. 2017, arXiv:1707.06347) on V-trace's advantages.

    The ratio is to the policy that acted. The arguments are those of `impala_loss`.
    """
    log_prob = _log_prob(output, rollout)
    # The ratio below is the importance weight, so the advantage must not have one too.
    target, advantage, _ = vtrace_errors(
        *_trace_inputs(log_prob, output, rollout, config, reward), 1.0, 1.0, config.trace_lambda
    )
    advantage = advantage.where(rollout.valid, 0.0)
    ratio = (log_prob - rollout.log_prob).clamp(max=_MAX_LOG_RATIO).exp()
    clipped = ratio.clamp(1 - config.clip_ratio, 1 + config.clip_ratio)
    pg_loss = -torch.minimum(ratio * advantage, clipped * advantage).sum()
    return _with_other_terms(pg_loss, target, output, rollout, config)


def clip_and_scale(reward: Tensor, config: Config) -> Tensor:
    clipped = reward.clamp(-1, 1) if config.reward_clipping == "abs_one" else reward
    return clipped * config.reward_scale


def _log_prob(output: "Output", rollout: "Rollout") -> Tensor:
    # The policy has a row T, which no action answers: repeat one, and drop the result.
    action = optree.tree_map(lambda leaf: torch.cat([leaf, leaf[-1:]]), rollout.action)
    return output.policy.log_prob(action)[:-1]


def _trace_inputs(
    log_prob: Tensor, output: "Output", rollout: "Rollout", config: Config, reward: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    if reward is None:
        if config.normalize_returns:
            raise UsageError(
                "--normalize_returns is on, so give the loss reward=self.reward(rollout)."
            )
        reward = clip_and_scale(rollout.steps.reward[1:], config)
    discount = torch.where(rollout.terminated, 0.0, config.discounting)
    return log_prob.detach() - rollout.log_prob, reward, discount, output.value, rollout.valid


def _with_other_terms(
    pg_loss: Tensor, target: Tensor, output: "Output", rollout: "Rollout", config: Config
) -> Loss:
    # At an invalid step the value error is zero already.
    baseline_loss = 0.5 * config.baseline_cost * (target - output.value[:-1]).square().sum()
    entropy_loss = -config.entropy_cost * (output.policy.entropy()[:-1] * rollout.valid).sum()
    terms = {"pg_loss": pg_loss, "baseline_loss": baseline_loss, "entropy_loss": entropy_loss}
    return pg_loss + baseline_loss + entropy_loss, terms
