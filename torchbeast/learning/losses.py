"""Actor-critic losses on V-trace targets, summed over the valid steps."""

from typing import TYPE_CHECKING

import optree
import torch
from torch import Tensor

from torchbeast.errors import UsageError
from torchbeast.learning import diagnostics
from torchbeast.learning.vtrace import vtrace_errors
from torchbeast.settings.config import Config

if TYPE_CHECKING:
    from torchbeast.agents.data import Output, Rollout

Loss = tuple[Tensor, dict[str, Tensor]]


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
    log_prob = log_prob_of(output, rollout)
    target, advantage, weight = errors_of(log_prob, output, rollout, config, reward)
    pg_loss = -(log_prob * (weight * advantage)).sum()
    return with_other_terms(pg_loss, log_prob - rollout.log_prob, target, output, rollout, config)


def appo_loss(
    output: "Output", rollout: "Rollout", config: Config, reward: Tensor | None = None
) -> Loss:
    """PPO's clipped objective (Schulman et al. 2017, arXiv:1707.06347) on V-trace's advantages.

    The ratio is to the policy that acted. The arguments are those of `impala_loss`.
    """
    log_prob = log_prob_of(output, rollout)
    # The ratio below is the importance weight, so the advantage must not have one too.
    target, advantage, _ = errors_of(log_prob, output, rollout, config, reward)
    log_ratio, advantage = log_prob - rollout.log_prob, advantage.where(rollout.valid, 0.0)
    pg_loss = -clipped_objective(log_ratio, advantage, config.clip_ratio).sum()
    return with_other_terms(pg_loss, log_ratio, target, output, rollout, config)


def clipped_objective(log_ratio: Tensor, advantage: Tensor, clip_ratio: float) -> Tensor:
    """PPO's, with a largest ratio ("dual clip": Ye et al. 2020, arXiv:1912.09729). All [T, B]."""
    ratio = log_ratio.clamp(max=diagnostics.MAX_LOG_RATIO).exp()
    clipped = ratio.clamp(1 - clip_ratio, 1 + clip_ratio)
    return torch.minimum(ratio * advantage, clipped * advantage)


def clip_and_scale(reward: Tensor, config: Config) -> Tensor:
    clipped = reward.clamp(-1, 1) if config.reward_clipping == "abs_one" else reward
    return clipped * config.reward_scale


def log_prob_of(output: "Output", rollout: "Rollout") -> Tensor:
    """[T, B]: of the rollout's actions, under the output's policy."""
    # The policy has a row T, which no action answers: repeat one, and drop the result.
    action = optree.tree_map(lambda leaf: torch.cat([leaf, leaf[-1:]]), rollout.action)
    return output.policy.log_prob(action)[:-1]


def errors_of(
    log_prob: Tensor, output: "Output", rollout: "Rollout", config: Config, reward: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """V-trace's targets, advantages and weights, each [T, B], for the policy of `log_prob`."""
    if reward is None:
        # The recipe normalises unasked, and cannot know of a loop that calls this outside `update`.
        is_asked_for = "normalize_returns" in config.model_fields_set
        if config.normalize_returns and (is_asked_for or diagnostics.is_collecting()):
            raise UsageError(
                "--normalize_returns is on, so give the loss reward=self.reward(rollout)."
            )
        reward = clip_and_scale(rollout.steps.reward[1:], config)
    discount = torch.where(rollout.terminated, 0.0, config.discounting)
    log_rho = log_prob.detach() - rollout.log_prob
    return vtrace_errors(
        log_rho, reward, discount, output.value, rollout.valid, 1.0, 1.0, config.trace_lambda
    )


def with_other_terms(
    pg_loss: Tensor,
    log_ratio: Tensor,
    target: Tensor,
    output: "Output",
    rollout: "Rollout",
    config: Config,
    value_weight: Tensor | float = 1.0,
) -> Loss:
    """Adds the value and entropy losses to `pg_loss`. `log_ratio` and `target` are [T, B]."""
    value, entropy, valid = output.value[:-1], output.policy.entropy()[:-1], rollout.valid
    diagnostics.report_steps(entropy, log_ratio, target, value, valid, config.clip_ratio)
    # At an invalid step the value error is zero already.
    baseline_loss = 0.5 * config.baseline_cost * (value_weight * (target - value).square()).sum()
    entropy_loss = -config.entropy_cost * (entropy * valid).sum()
    terms = {"pg_loss": pg_loss, "baseline_loss": baseline_loss, "entropy_loss": entropy_loss}
    return pg_loss + baseline_loss + entropy_loss, terms
