"""V-trace behind its 2019 signatures. New code should call `torchbeast.vtrace`."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchbeast.agents.distributions import Categorical
from torchbeast.learning.vtrace import vtrace_errors


class VTraceReturns(NamedTuple):
    vs: Tensor
    pg_advantages: Tensor


class VTraceFromLogitsReturns(NamedTuple):
    vs: Tensor
    pg_advantages: Tensor
    log_rhos: Tensor
    behavior_action_log_probs: Tensor
    target_action_log_probs: Tensor


def action_log_probs(policy_logits: Tensor, actions: Tensor) -> Tensor:
    """Maps [..., A] and int64 [...] to [...]."""
    return (
        Categorical(policy_logits)
        .log_prob(actions.reshape(policy_logits.shape[:-1]))
        .view_as(actions)
    )


@torch.no_grad()
def from_importance_weights(
    log_rhos: Tensor,
    discounts: Tensor,
    rewards: Tensor,
    values: Tensor,
    bootstrap_value: Tensor,
    clip_rho_threshold: float | None = 1.0,
    clip_pg_rho_threshold: float | None = 1.0,
) -> VTraceReturns:
    """`bootstrap_value` is [B, ...], and the others are [T, B, ...]. None turns a clip off."""
    rows = torch.cat([values, bootstrap_value.unsqueeze(0)])
    log_rhos, rewards, discounts, _ = torch.broadcast_tensors(log_rhos, rewards, discounts, values)
    rows = rows.expand(-1, *rewards.shape[1:])
    rho_bar, pg_rho_bar = (
        math.inf if x is None else x for x in (clip_rho_threshold, clip_pg_rho_threshold)
    )
    targets, errors, _ = vtrace_errors(log_rhos, rewards, discounts, rows, None, rho_bar, 1.0, 1.0)
    return VTraceReturns(targets, log_rhos.exp().clamp(max=pg_rho_bar) * errors)


def from_logits(
    behavior_policy_logits: Tensor,
    target_policy_logits: Tensor,
    actions: Tensor,
    discounts: Tensor,
    rewards: Tensor,
    values: Tensor,
    bootstrap_value: Tensor,
    clip_rho_threshold: float | None = 1.0,
    clip_pg_rho_threshold: float | None = 1.0,
) -> VTraceFromLogitsReturns:
    """The logits are [T, B, A], and `actions` [T, B]."""
    behavior = action_log_probs(behavior_policy_logits, actions)
    target = action_log_probs(target_policy_logits, actions)
    log_rhos, clips = target - behavior, (clip_rho_threshold, clip_pg_rho_threshold)
    returns = from_importance_weights(log_rhos, discounts, rewards, values, bootstrap_value, *clips)
    return VTraceFromLogitsReturns(*returns, log_rhos, behavior, target)
