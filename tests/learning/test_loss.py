import gymnasium
import pytest
import torch
from gymnasium import spaces
from support.agents import Uniform
from support.checks import take
from support.envs import Counter

import torchbeast


class OneStep(gymnasium.Env):
    observation_space = action_space = spaces.Discrete(2)

    def __init__(self, terminated, truncated):
        self.ending = terminated, truncated

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 1, 1.0, *self.ending, {}


@pytest.mark.parametrize(
    ("terminated", "truncated", "target"), [(False, True, 10), (True, False, 1), (True, True, 1)]
)
def test_the_target_of_an_episodes_last_step(make_learner, terminated, truncated, target):
    settings = {"batch_size": 1, "unroll_length": 2, "discounting": 0.9, "baseline_cost": 1}
    with make_learner(lambda: OneStep(terminated, truncated), **settings) as learner:
        (rollout,) = take(learner, 1)
    value = torch.full((3, 1), 10.0, requires_grad=True)
    output = torchbeast.Output(torchbeast.Categorical(torch.zeros(3, 1, 2)), value)
    output.policy.logits = torch.full((3, 1, 2), rollout.log_prob[0].item())  # On-policy.

    loss, _ = torchbeast.impala_loss(output, rollout, learner.config)
    loss.backward()

    # The gradient of half the squared error is the value less its target.
    assert value.grad[:, 0].tolist() == pytest.approx([10 - target, 0, 0], abs=1e-5)


@pytest.fixture
def rollout(make_learner):
    with make_learner(lambda: Counter(length=3), Uniform, unroll_length=9) as learner:
        return take(learner, 1)[0]


def test_terms_equal_a_loop_over_the_valid_steps(rollout):
    config = torchbeast.Config(discounting=0, baseline_cost=0.3, entropy_cost=0.2)
    logits, value = torch.randn(10, 3, 3, requires_grad=True), torch.randn(10, 3)
    output = torchbeast.Output(torchbeast.Categorical(logits), value)

    loss, terms = torchbeast.impala_loss(output, rollout, config)

    expected = dict.fromkeys(["pg_loss", "baseline_loss", "entropy_loss"], 0.0)
    for t, b in rollout.valid.nonzero().tolist():
        policy = torch.distributions.Categorical(logits=logits[t, b].detach())
        log_prob = policy.log_prob(rollout.action[t, b])
        rho = min(1, (log_prob - rollout.log_prob[t, b]).exp())
        error = rho * (rollout.steps.reward[t + 1, b] - value[t, b])
        expected["pg_loss"] -= log_prob * error
        expected["baseline_loss"] += 0.3 * 0.5 * error**2
        expected["entropy_loss"] -= 0.2 * policy.entropy()
    torch.testing.assert_close(terms, expected)
    torch.testing.assert_close(loss, sum(expected.values()))
    loss.backward()
    assert not rollout.valid.all()
    assert not logits.grad[:-1][~rollout.valid].any()
    assert not logits.grad[-1].any()


def test_clips_and_scales_the_envs_rewards_but_not_the_users(rollout):
    output = torchbeast.Output(torchbeast.Categorical(torch.zeros(10, 3, 3)), torch.zeros(10, 3))
    large = rollout._replace(steps=rollout.steps._replace(reward=5 * rollout.steps.reward))

    def loss(rollout, clipping, reward=None, scale=1):
        config = torchbeast.Config(reward_clipping=clipping, reward_scale=scale)
        return torchbeast.impala_loss(output, rollout, config, reward)[0]

    assert loss(large, "abs_one") == loss(rollout, "none") != loss(large, "none")
    assert loss(rollout, "abs_one", large.steps.reward[1:], scale=2) == loss(large, "none")
    assert loss(large, "abs_one", scale=5) == loss(large, "none")


def test_appo_equals_a_loop_over_the_valid_steps(rollout):
    torch.manual_seed(0)
    config = torchbeast.Config(discounting=0.9, trace_lambda=0.8, clip_ratio=0.3)
    logits, value = torch.randn(10, 3, 3, requires_grad=True), torch.randn(10, 3)
    output = torchbeast.Output(torchbeast.Categorical(logits), value)

    _, terms = torchbeast.appo_loss(output, rollout, config)

    objective, were_clipped = 0, set()
    for b in range(3):
        ahead = 0  # The next step's target less its value.
        for t in reversed(range(9)):
            if not rollout.valid[t, b]:
                ahead = 0
                continue
            ratio = logits[t, b].softmax(-1)[rollout.action[t, b]] / rollout.log_prob[t, b].exp()
            result = 0 if rollout.terminated[t, b] else 0.9 * (value[t + 1, b] + 0.8 * ahead)
            advantage = rollout.steps.reward[t + 1, b] + result - value[t, b]
            ahead = min(1, ratio.item()) * advantage
            is_clipped = bool(ratio > 1.3 if advantage > 0 else ratio < 0.7)
            objective += advantage * ((1.3 if advantage > 0 else 0.7) if is_clipped else ratio)
            were_clipped.add(is_clipped)
    assert were_clipped == {True, False}
    torch.testing.assert_close(terms["pg_loss"], -objective)
    gradients = [torch.autograd.grad(loss, logits) for loss in (terms["pg_loss"], -objective)]
    torch.testing.assert_close(*gradients)
    same = torchbeast.impala_loss(output, rollout, config)[1]
    assert all(terms[name] == same[name] for name in ("baseline_loss", "entropy_loss"))
