"""A stock loss and its gradient in one pass of a kernel, for any agent's output on the CPU."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchbeast import _core
from torchbeast.agents.agent import LOSSES
from torchbeast.agents.data import Output, Rollout, Step
from torchbeast.agents.distributions import _HALF_LOG_TWO_PI, Categorical, Normal, Policy
from torchbeast.agents.policy_head import PolicyHead
from torchbeast.fast import guards
from torchbeast.fast.guards import is_on_cpu, is_plain, random_values, with_gradients
from torchbeast.fast.kernels import Floats, with_known_gradients
from torchbeast.learning import diagnostics
from torchbeast.learning.losses import log_prob_of
from torchbeast.learning.ppo import KL_COST, Anchor, barrier_terms
from torchbeast.settings.config import Config

Loss = tuple[Tensor, Mapping[str, Tensor | float]]

_TERMS = "pg_loss", "baseline_loss", "entropy_loss", "barrier_loss"
# Past this many logits, torch's threads make up for the cost of its calls.
_MOST_LOGITS = 2**19
_ROUNDING = 1e-4
_POLICY_METHODS = "sample", "log_prob", "entropy"


def stock_loss(output: Output, rollout: Rollout, config: Config, reward: Tensor) -> Loss:
    """As --loss, but the scalar has only a first derivative. `reward` is [T, B]."""
    value = output.value
    # The plain loss is also the one that explains a wrong shape.
    if not (takes(rollout, config, reward) and is_plain(value)) or (
        value.shape != rollout.steps.first.shape
    ):
        return LOSSES[config.loss](output, rollout, config, reward)
    values, logits = value.numpy(force=True), logits_of(output.policy)
    if logits is not None and logits.shape[:-1] == value.shape and has_choices(rollout):
        terms, *gradients = of_logits(logits.numpy(force=True), values, rollout, config, reward)
        return with_known_gradients(sum(terms.values()), (logits, value), gradients), terms

    log_prob, entropy = log_prob_of(output, rollout), output.policy.entropy()[:-1]
    if not (is_plain(log_prob, entropy) and log_prob.shape == entropy.shape == reward.shape):
        return LOSSES[config.loss](output, rollout, config, reward)
    arguments = _arguments(values, rollout, config, reward)
    numbers, figures, of_log_prob, of_value = _core.stock_loss(
        *arguments, log_prob.numpy(force=True), entropy.numpy(force=True)
    )
    diagnostics.report(*figures)
    terms = dict(zip(_TERMS[:3], numbers, strict=False))
    of_entropy = rollout.valid.numpy() * np.float32(-config.entropy_cost)
    inputs, gradients = (log_prob, entropy, value), [of_log_prob, of_entropy, of_value]
    loss = with_known_gradients(sum(terms.values()), inputs, gradients)
    barrier = barrier_terms(output, rollout, config) if config.loss == "ppo" else {}
    return sum(barrier.values(), loss), {**terms, **barrier}


def takes(rollout: Rollout, config: Config, reward: Tensor) -> bool:
    """Whether the kernel takes this rollout. A user's loop may have changed any leaf."""
    return (
        is_plain(reward, rollout.log_prob)
        and all(is_on_cpu(flags, torch.bool) for flags in (rollout.valid, rollout.terminated))
        and reward.shape == rollout.valid.shape == rollout.log_prob.shape
        and reward.shape == rollout.terminated.shape
        and (config.loss != "ppo" or rollout.anchor is not None)
    )


def has_choices(rollout: Rollout) -> bool:
    """Whether its action is one choice at each step."""
    return is_on_cpu(rollout.action, torch.int64) and rollout.action.shape == rollout.valid.shape


def logits_of(policy: Policy) -> Tensor | None:
    """Those that a categorical policy was made from, if a kernel can stand in for it."""
    logits = given_logits(policy)
    if not (is_plain(logits) and logits.numel() <= _MOST_LOGITS):
        return None
    return logits if type(policy) is Categorical or _are_normalized(logits) else None


def _are_normalized(logits: Tensor) -> bool:
    """torch takes those of its Categorical to be, even after a change in place. No kernel does."""
    totals = np.einsum("...a->...", np.exp(logits.numpy(force=True)))  # Faster than `sum`.
    return not (abs(totals - 1) > _ROUNDING).any()  # The kernels are the ones that report a NaN.


def given_logits(policy: Any) -> Any:
    """None unless it is our Categorical or torch's, with its own methods, and has logits."""
    if type(policy) not in (Categorical, torch.distributions.Categorical):
        return None
    if any(guards.is_replaced(policy, name) for name in _POLICY_METHODS):
        return None
    # Whatever it has worked out lazily may have been assigned, or changed since.
    if type(policy) is Categorical:
        return None if "logits" in vars(policy) else policy._given
    is_as_made = policy._param is vars(policy).get("logits") and "probs" not in vars(policy)
    return policy._param if is_as_made else None


def of_logits(
    logits: Floats, value: Floats, rollout: Rollout, config: Config, reward: Tensor
) -> tuple[dict[str, float], Floats, Floats]:
    """The loss's terms, and the gradient of their sum by `logits` [T + 1, B, A] and `value`."""
    numbers, figures, by_logits, by_value = _core.categorical_loss(
        *_arguments(value, rollout, config, reward), logits, rollout.action.numpy()
    )
    diagnostics.report(*figures)
    has_barrier = config.loss == "ppo" and config.barrier_cost > 0
    return dict(zip(_TERMS[: 3 + has_barrier], numbers, strict=False)), by_logits, by_value


def of_means(
    head: PolicyHead,
    output: Floats,
    value: Floats,
    rollout: Rollout,
    config: Config,
    reward: Tensor,
) -> tuple[dict[str, float], Floats, Floats, Floats]:
    """As `of_logits`, for the `output` [T + 1, B, A] of the Gaussians of one Box.

    The last result is the gradient by the head's `log_std`.
    """
    assert head.log_std is not None
    centre, radius = head.centre.numpy(), head.radius.numpy()
    log_std = head.log_std.numpy(force=True) + np.log(radius)
    action, scale = rollout.action.numpy().reshape(output[1:].shape), np.exp(-log_std)
    distance = (action - (centre + radius * output[:-1])) * scale
    squares, offset = distance * distance, log_std.sum() + len(log_std) * _HALF_LOG_TWO_PI
    log_prob = squares @ np.full_like(log_std, -0.5) - np.float32(offset)
    entropy = np.full_like(log_prob, offset + len(log_std) / 2)
    numbers, figures, of_log_prob, of_value = _core.stock_loss(
        *_arguments(value, rollout, config, reward), log_prob, entropy
    )
    diagnostics.report(*figures)
    of_output = np.zeros_like(output)
    of_output[:-1] = of_log_prob[..., None] * distance * (scale * radius)
    of_log_std = of_log_prob.ravel() @ (squares.reshape(-1, len(log_std)) - 1)
    of_log_std -= config.entropy_cost * np.count_nonzero(rollout.valid.numpy())
    return dict(zip(_TERMS[:3], numbers, strict=False)), of_output, of_value, of_log_std


def passes_check(config: Config) -> bool:
    """Whether `stock_loss` agrees with eager torch under `config`, for both kinds of policy."""
    if config.loss.upper() not in _core.LossKind.__members__:
        return False

    def trial(random: np.random.Generator) -> list[Tensor]:
        first, results = torch.zeros(4, 5, dtype=torch.bool, device="cpu"), []
        rollout = random_rollout(random, Step((), (), first.float(), first, {}), 3)
        logits, value = (random_values(random, 4, 5, *n).requires_grad_() for n in ([3], []))
        policies: Sequence[Policy] = Categorical(logits), Normal(logits[..., 0], logits[..., 1])
        for policy in policies:
            loss, _ = stock_loss(Output(policy, value), rollout, config, rollout.log_prob + 1)
            results += with_gradients(loss, (logits, value))
        return results

    return guards.agrees(trial)


def random_rollout(random: np.random.Generator, steps: Step, num_choices: int) -> Rollout:
    """For a check: `steps` [T + 1, B, ...], with random choices and ends."""
    shape = steps.first[1:].shape
    log_prob, start, size, share, ends, gaps = torch.from_numpy(random.random((6, *shape), "f"))
    action = torch.from_numpy(random.integers(num_choices, size=shape))
    anchor = Anchor(-2 * start, 1 + size, share)
    env_id = torch.arange(shape[1], device="cpu")
    return Rollout(
        steps, (), action, -2 * log_prob, ends < 0.2, gaps < 0.8, action, (), env_id, anchor
    )


def _arguments(
    value: Floats, rollout: Rollout, config: Config, reward: Tensor
) -> tuple[_core.LossSettings, tuple[Any, ...]]:
    is_ppo = config.loss == "ppo"
    settings = _core.LossSettings(
        getattr(_core.LossKind, config.loss.upper()),
        config.discounting,
        config.trace_lambda,
        config.baseline_cost,
        config.entropy_cost,
        config.clip_ratio,
        KL_COST * (is_ppo and config.normalize_returns),
        config.barrier_cost * is_ppo,
    )
    per_step = rollout.log_prob, reward, rollout.terminated, rollout.valid
    anchor = [leaf.numpy() for leaf in rollout.anchor] if is_ppo and rollout.anchor else None
    return settings, (value, *(leaf.numpy(force=True) for leaf in per_step), anchor)
