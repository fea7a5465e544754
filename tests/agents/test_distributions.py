import math

import pytest
import torch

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
