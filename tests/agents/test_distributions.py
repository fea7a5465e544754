import math

import numpy as np
import pytest
import torch
from gymnasium import spaces

import torchbeast
from torchbeast import Categorical
from torchbeast.agents.distributions import Bernoulli


def test_agrees_with_torch():
    torch.manual_seed(0)
    logits = 3 * torch.randn(4, 5, 6)
    logits[..., 2] = -math.inf
    logits.requires_grad_()
    ours, theirs = Categorical(logits), torch.distributions.Categorical(logits=logits)
    action = theirs.sample()

    def results(policy):
        values = policy.log_prob(action), policy.entropy()
        return policy.mode, values, torch.autograd.grad(sum(values).sum(), logits)

    torch.testing.assert_close(results(ours), results(theirs))


def test_samples_follow_the_probabilities():
    torch.manual_seed(0)
    probabilities = torch.tensor([0, 0.1, 0, 0.6, 0.3, 0])
    samples = Categorical(probabilities.log().expand(1, 100_000, -1)).sample()
    shares = samples[0].bincount(minlength=6) / 100_000
    assert shares.tolist() == pytest.approx(probabilities.tolist(), abs=0.007)
    assert not shares[probabilities == 0].any()


@pytest.mark.parametrize("draw", [0.0, 1 - 2**-24])
def test_the_extreme_draws_take_no_impossible_action(monkeypatch, draw):
    monkeypatch.setattr(torch, "rand_like", lambda like: torch.full_like(like, draw))
    torch.manual_seed(0)
    logits = torch.randn(10_000, 5)
    logits[:, [0, 4]] = -math.inf
    assert set(Categorical(logits).sample().tolist()) <= {1, 2, 3}


def test_bits_are_drawn_by_their_probability_and_nan_shows_in_the_log_prob():
    torch.manual_seed(0)
    logits = torch.tensor([-2.0, 0.0, 1.0, torch.nan])
    bits = Bernoulli(logits=logits.expand(20_000, -1), validate_args=False)
    drawn = bits.sample()
    torch.testing.assert_close(drawn.mean(0)[:3], logits[:3].sigmoid(), rtol=0, atol=0.02)
    assert bits.log_prob(drawn)[:, 3].isnan().all()


def test_a_squashed_policy_is_torchs_gaussian_through_tanh():
    torch.manual_seed(0)
    space = spaces.Box(np.float32([-1, 10]), np.float32([1, 30]))
    head = torchbeast.PolicyHead(3, space, squashed=True).double()
    head.weight.data.normal_(0, 0.3)
    features = torch.randn(4, 500, 3).double()
    mean, log_std = torch.nn.functional.linear(features, head.weight, head.bias).chunk(2, -1)
    transforms = torch.distributions.transforms
    onto_box = transforms.AffineTransform(torch.tensor([0, 20.0]), torch.tensor([1, 10.0]))
    oracle = torch.distributions.TransformedDistribution(
        torch.distributions.Normal(mean, log_std.exp()), [transforms.TanhTransform(), onto_box]
    )
    policy = head(features)
    action, log_prob = policy.rsample_with_log_prob()
    inside = ((action - onto_box.loc).abs() / onto_box.scale < 0.9999).all(-1)
    for found in (log_prob, policy.log_prob(action)):
        expected = oracle.log_prob(action).sum(-1)
        torch.testing.assert_close(found[inside], expected[inside], rtol=0, atol=1e-4)
    torch.testing.assert_close(policy.mode, onto_box(mean.tanh()))
    assert action.requires_grad
    assert policy.entropy().mean().item() == pytest.approx(-log_prob.mean().item(), abs=0.15)
    assert policy.log_prob(torch.tensor([1.0, 10]).expand_as(action)).isfinite().all()
    with pytest.raises(torchbeast.UsageError, match="needs bounds"):
        torchbeast.PolicyHead(3, spaces.Box(-np.inf, 1, (2,)), squashed=True)
