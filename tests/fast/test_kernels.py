"""Each C++ kernel against its plain twin in torch."""

import math

import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import torchbeast
from torchbeast import _core
from torchbeast.agents.distributions import sample_with_log_prob
from torchbeast.agents.tanh_layers import fast_tanh
from torchbeast.learning import diagnostics
from torchbeast.learning.compute import HAS_WIDE_VECTORS


@pytest.mark.usefixtures("each_instruction_set")
def test_tanh_agrees_with_torch():
    x = torch.cat([torch.linspace(-20, 20, 100_001), torch.tensor([math.inf, -math.inf, 1e-30])])
    ours, theirs = fast_tanh(x.requires_grad_()), x.double().tanh()
    torch.testing.assert_close(ours.double(), theirs, atol=3e-7, rtol=0)
    gradients = (torch.autograd.grad(y.sum(), x) for y in (ours, theirs))
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=0)
    assert fast_tanh(x.detach()).equal(ours)
    assert fast_tanh(torch.full((40,), math.nan)).isnan().all()


def test_tanh_still_works_under_torchs_transforms():
    x = torch.randn(3, 5)
    torch.testing.assert_close(torch.vmap(fast_tanh)(x), x.tanh())


def test_draws_are_those_of_the_plain_distribution():
    logits = torch.randn(3, 3000, 5, generator=torch.manual_seed(0)) * 3
    logits[0, :, ::2] = logits[1, :100] = -math.inf
    policy = torchbeast.Categorical(logits)
    torch.manual_seed(1)
    action, log_prob = sample_with_log_prob(policy)
    torch.manual_seed(1)
    # Rounding may move a draw that lies on a boundary.
    assert (action != policy.sample()).sum() <= 1
    torch.testing.assert_close(log_prob, policy.log_prob(action))
    assert set(action[0].tolist()) == {1, 3}


@pytest.mark.parametrize("logits", [[math.nan, 0], [0, math.nan], [0, math.inf]])
def test_a_draw_reports_a_broken_policy(logits):
    action, log_prob = sample_with_log_prob(torchbeast.Categorical(torch.tensor([logits] * 9)))
    assert log_prob.isnan().all()
    assert set(action.tolist()) <= {0, 1}


def test_logits_first_read_without_gradients_still_have_them():
    policy = torchbeast.Categorical(torch.zeros(2, requires_grad=True))
    with torch.no_grad():
        policy.entropy()
    assert policy.log_prob(torch.tensor(0)).requires_grad


class Table(torchbeast.Agent):
    def __init__(self, config, length, width, choices):
        super().__init__(spaces.Discrete(1), spaces.Discrete(choices), config)
        self.logits = torch.nn.Parameter(torch.randn(length + 1, width, choices))
        self.value = torch.nn.Parameter(torch.randn(length + 1, width))
        self.mask = torch.rand_like(self.logits) < 0.3

    def forward(self, step, state):
        policy = torchbeast.Categorical(self.logits.masked_fill(self.mask, -math.inf))
        return torchbeast.Output(policy, self.value.clone()), state


@pytest.mark.parametrize("loss", ["impala", "appo"])
@given(
    st.integers(0, 999), st.integers(1, 9), st.integers(1, 4), st.integers(1, 5), st.floats(0, 1)
)
def test_the_fused_loss_has_the_plain_terms_and_gradients(
    loss, seed, length, width, choices, lambda_
):
    torch.manual_seed(seed)
    config = torchbeast.Config(loss=loss, trace_lambda=lambda_, entropy_cost=0.3, reward_scale=2)
    agent = Table(config, length, width, choices)
    rows, steps = torch.randn(length + 1, width), torch.rand(3, length, width)
    rollout = torchbeast.Rollout(
        steps=torchbeast.Step((), (), rows, rows > 0, {}),
        action=agent(None, ())[0].policy.sample()[:-1],
        log_prob=2 * steps[0].log(),
        terminated=steps[1] < 0.2,
        valid=steps[2] < 0.8,
        **dict.fromkeys(["extras", "policy_version", "state", "env_id"], ()),
    )

    def results(compute):
        with diagnostics.collecting() as figures:
            loss, terms = compute(rollout)
        numbers = {name: torch.as_tensor(x).item() for name, x in (terms | figures).items()}
        assert len(numbers) == 7
        return loss, numbers, torch.autograd.grad(3 * loss, agent.parameters())

    fused, plain = results(agent._loss_to_minimise), results(agent.loss)
    assert "KnownGradients" in fused[0].grad_fn.name()
    torch.testing.assert_close(fused, plain, atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(not HAS_WIDE_VECTORS, reason="no AVX2")
def test_another_instruction_set_sums_in_another_order(request):
    request.addfinalizer(lambda: _core.use_instruction_set(_core.WIDEST_INSTRUCTION_SET))
    torch.manual_seed(0)
    arrays, sums = [torch.randn(shape).numpy() for shape in ((50, 64), (3, 64), (3,))], []
    for chosen in (_core.InstructionSet.PORTABLE, _core.InstructionSet.AVX2):
        _core.use_instruction_set(chosen)
        sums.append(_core.narrow_dense(*arrays))
    assert 0 < abs(sums[0] - sums[1]).max() < 1e-4


@pytest.mark.skipif(_core.WIDEST_INSTRUCTION_SET.name == "AVX512", reason="it has them all")
def test_an_absent_instruction_set_is_refused():
    with pytest.raises(ValueError, match="lacks"):
        _core.use_instruction_set(_core.InstructionSet.AVX512)
