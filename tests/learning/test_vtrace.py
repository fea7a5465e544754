import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchbeast import vtrace


def direct_sum(log_rho, reward, discount, value, rho_bar, c_bar, lam):
    """Equation 1 of the IMPALA paper for one unbroken trajectory, term by term."""
    rho = [min(rho_bar, math.exp(x)) for x in log_rho]
    c = [lam * min(c_bar, math.exp(x)) for x in log_rho]
    steps = range(len(reward))
    delta = [rho[t] * (reward[t] + discount[t] * value[t + 1] - value[t]) for t in steps]
    target = [
        value[s] + sum(math.prod(discount[s:t]) * math.prod(c[s:t]) * delta[t] for t in steps[s:])
        for s in steps
    ] + [value[-1]]
    ahead = [lam * target[s + 1] + (1 - lam) * value[s + 1] for s in steps]
    advantage = [rho[s] * (reward[s] + discount[s] * ahead[s] - value[s]) for s in steps]
    return target[:-1], advantage


def by_episode(log_rho, reward, discount, value, valid, *limits):
    """Cuts one column at its invalid steps, and sums each piece apart."""
    targets, advantages, start = [], [], 0
    for end in [t for t, is_valid in enumerate(valid) if not is_valid] + [len(valid)]:
        piece = slice(start, end)
        target, advantage = direct_sum(
            log_rho[piece], reward[piece], discount[piece], value[start : end + 1], *limits
        )
        targets += [*target, value[end]]
        advantages += [*advantage, 0]
        start = end + 1
    return targets[:-1], advantages[:-1]


@given(
    seed=st.integers(0, 2**32),
    length=st.integers(1, 40),
    width=st.integers(1, 4),
    end_rate=st.sampled_from([0, 0.1, 0.5]),
    gamma=st.floats(0, 1),
    rho_bar=st.sampled_from([1.0, 0.5, 3.0, math.inf]),
    c_bar=st.sampled_from([1.0, 0.5]),
    lam=st.sampled_from([1.0, 0.8, 0.0]),
)
def test_equals_the_papers_sum(seed, length, width, end_rate, gamma, rho_bar, c_bar, lam):
    torch.manual_seed(seed)
    log_rho, reward = torch.randn(2, length, width, dtype=torch.float64)
    value = 10 * torch.randn(length + 1, width, dtype=torch.float64)
    goes_on, valid = torch.rand(2, length, width) >= end_rate
    inputs = [log_rho, reward, gamma * goes_on.double(), value, valid]
    untouched = [tensor.clone() for tensor in inputs]

    target, advantage = vtrace(*inputs, rho_bar=rho_bar, c_bar=c_bar, trace_lambda=lam)

    assert all(map(torch.equal, inputs, untouched))
    for b in range(width):
        expected = by_episode(*(tensor[:, b].tolist() for tensor in inputs), rho_bar, c_bar, lam)
        assert target[:, b].tolist() == pytest.approx(expected[0], abs=1e-9)
        assert advantage[:, b].tolist() == pytest.approx(expected[1], abs=1e-9)


def on_policy(values, valid=None):
    zeros = torch.zeros(len(values) - 1, 1)
    valid = None if valid is None else torch.tensor(valid)[:, None]
    results = vtrace(zeros, zeros, zeros + 1, torch.tensor(values)[:, None], valid)
    return [result[:, 0].tolist() for result in results]


def test_nothing_leaks_across_a_truncation():
    short, rich = [1.0, 1.0, 1.0], [100.0, 100.0, 100.0]
    target, advantage = on_policy(short + rich, valid=[True, True, False, True, True])
    assert advantage == [0] * 5
    assert [target[:2], advantage[:2]] == on_policy(short)
    assert [target[3:], advantage[3:]] == on_policy(rich)
    assert on_policy(short + rich)[1][2] == 99  # What the mask prevents.


def test_has_no_gradient():
    value = torch.ones(3, 1, requires_grad=True)
    assert not any(x.requires_grad for x in vtrace(value[1:], value[1:], value[1:], value))


def test_refuses_shapes_that_would_broadcast():
    rows = torch.zeros(3, 2)
    with pytest.raises(ValueError, match=r"value is \[4, 2, 1\]"):
        vtrace(rows, rows, rows, torch.zeros(4, 2, 1))
