"""The kernels of the losses and of sampling, against plain torch."""

import math

import numpy as np
import optree
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchbeast
from torchbeast import _core
from torchbeast.agents.agent import LOSSES
from torchbeast.agents.distributions import Joint, Normal, multi_categorical
from torchbeast.fast import losses
from torchbeast.fast.acting import _draw
from torchbeast.learning import diagnostics


def test_draws_are_those_of_the_plain_distribution():
    logits = torch.randn(3, 3000, 5, generator=torch.manual_seed(0)) * 3
    logits[0, :, ::2] = logits[1, :100] = -math.inf
    policy = torchbeast.Categorical(logits)
    torch.manual_seed(1)
    action, log_prob = _draw(policy, False)
    torch.manual_seed(1)
    # Rounding may move a draw that lies on a boundary.
    assert (action != policy.sample()).sum() <= 1
    torch.testing.assert_close(log_prob, policy.log_prob(action))
    assert set(action[0].tolist()) == {1, 3}


@pytest.mark.parametrize("logits", [[math.nan, 0], [0, math.nan], [0, math.inf]])
def test_a_draw_reports_a_broken_policy(logits):
    action, log_prob = _draw(torchbeast.Categorical(torch.tensor([logits] * 9)), False)
    assert log_prob.isnan().all()
    assert set(action.tolist()) <= {0, 1}


def test_a_draw_reports_a_nan_that_torch_has_let_through():
    policy = torch.distributions.Categorical(
        logits=torch.full((9, 2), math.nan), validate_args=False
    )
    assert _draw(policy, True)[1].isnan().all()


def with_assigned_probs(logits):
    policy = torch.distributions.Categorical(logits=logits)
    probs = policy.probs * (torch.arange(logits.shape[-1]) == 0)
    policy.probs = probs / probs.sum(-1, keepdim=True)
    return policy


def with_changed_logits(logits):
    policy = torch.distributions.Categorical(logits=logits)
    policy.logits[..., 1:] = -50
    return policy


@pytest.mark.parametrize("make", [with_assigned_probs, with_changed_logits])
@torch.inference_mode()
def test_a_mask_on_torchs_finished_distribution_holds_in_acting(make):
    logits = torch.randn(1, 99, 3, generator=torch.manual_seed(0))
    action, log_prob = _draw(make(logits), True)
    assert not action.any()
    torch.testing.assert_close(log_prob, make(logits).log_prob(action))


def test_torchs_untouched_distribution_goes_to_the_kernels():
    logits = 30 * torch.randn(9, 4, 500, generator=torch.manual_seed(0))
    policy = torch.distributions.Categorical(logits=logits.index_fill(-1, torch.tensor(1), -1e9))
    assert losses.logits_of(policy) is policy.logits


def test_logits_first_read_without_gradients_still_have_them():
    policy = torchbeast.Categorical(torch.zeros(2, requires_grad=True))
    with torch.no_grad():
        policy.entropy()
    assert policy.log_prob(torch.tensor(0)).requires_grad


def masked(logits):
    is_out = torch.arange(logits.numel()).view(logits.shape) % 7 < 2
    is_out[:, 0, -1] = True
    return torchbeast.Categorical(logits.masked_fill(is_out, -math.inf))


def two_choices(logits):
    both = multi_categorical(torch.cat([logits, -logits], -1), [logits.shape[-1]] * 2)
    return Joint([both], [(2,)], optree.tree_structure(0))


POLICIES = {
    "masked": masked,
    "sharp": lambda logits: torchbeast.Categorical(60 * logits),
    "torch's": lambda logits: torch.distributions.Categorical(logits=logits),
    "from probs": lambda logits: torch.distributions.Categorical(logits.softmax(-1)),
    "assigned probs": with_assigned_probs,
    "changed logits": with_changed_logits,
    "normal": lambda logits: Normal(logits[..., 0], 0.3 * logits[..., -1]),
    "joint": two_choices,
}


@pytest.mark.parametrize("loss", [name.lower() for name in _core.LossKind.__members__])
@given(
    st.sampled_from(sorted(POLICIES)),
    st.integers(0, 999),
    st.tuples(st.integers(2, 10), st.integers(1, 4), st.integers(1, 5)),
    st.floats(0, 1),
    st.booleans(),
)
def test_a_fused_loss_has_the_plain_terms_and_gradients(
    loss, kind, seed, shape, lambda_, is_normed
):
    torch.manual_seed(seed)
    costs = {"entropy_cost": 0.3, "barrier_cost": 0.2, "normalize_returns": is_normed}
    config = torchbeast.Config(loss=loss, trace_lambda=lambda_, **costs)
    logits, value = (torch.randn(size, requires_grad=True) for size in (shape, shape[:2]))
    steps = torchbeast.Step((), (), value.detach(), value > 0, {})
    rollout = losses.random_rollout(np.random.default_rng(seed), steps, 1)
    rollout = rollout._replace(action=POLICIES[kind](logits).sample()[:-1])
    # Some ratios are past the largest that the losses allow.
    rollout = rollout._replace(log_prob=3 * rollout.log_prob)
    rollout.anchor.log_prob.mul_(2)
    reward = torch.randn_like(rollout.log_prob)

    def results(compute):
        with diagnostics.collecting() as figures:
            output = torchbeast.Output(POLICIES[kind](logits), value.clone())
            total, terms = compute(output, rollout, config, reward)
        numbers = {name: torch.as_tensor(x).item() for name, x in (terms | figures).items()}
        # Of few steps, it is a ratio of two roundings.
        numbers["explained_variance"] *= rollout.valid.sum().item() > 4
        return total, numbers, torch.autograd.grad(3 * total, (logits, value)), terms

    *fused, terms = results(losses.stock_loss)
    assert type(terms["pg_loss"]) is float
    torch.testing.assert_close(fused, [*results(LOSSES[loss])[:3]], atol=2e-3, rtol=1e-3)
