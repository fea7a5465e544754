"""The recipe's loss and the diagnostics, against loops over the steps."""

import math
import statistics

import pytest
import torch
from gymnasium import spaces
from support import envs
from support.agents import Uniform
from support.checks import read_log, take
from support.syncing import COLUMNS, LENGTH, fixed_rollout

import torchbeast
from torchbeast.learning import diagnostics
from torchbeast.learning.ppo import Anchor, categorical_parts, log_barrier, ppo_loss

COSTS = {"baseline_cost": 0.3, "entropy_cost": 0.2, "barrier_cost": 0.4}
CONFIG = torchbeast.Config(discounting=0.9, trace_lambda=0.8, clip_ratio=0.3, **COSTS)


def by_loops(logits, value, rollout, start, size, share_left):
    terms = dict.fromkeys(["pg_loss", "baseline_loss", "entropy_loss", "barrier_loss"], 0)
    steps = []
    for b in range(COLUMNS):
        ahead, probs = 0, []  # `ahead` is the next step's target less its value.
        for t in reversed(range(LENGTH)):
            if not rollout.valid[t, b]:
                ahead = 0
                continue
            policy = torch.distributions.Categorical(logits=logits[t, b])
            ratio = (policy.log_prob(rollout.action[t, b]) - start[t, b]).exp()
            result = 0 if rollout.terminated[t, b] else 0.9 * (value[t + 1, b] + 0.8 * ahead)
            error = (rollout.steps.reward[t + 1, b] + result - value[t, b]).item()
            ahead = min(1, math.exp(start[t, b] - rollout.log_prob[t, b])) * error
            target = value[t, b].item() + ahead
            terms["pg_loss"] -= min(ratio * ahead, ratio.clamp(0.7, 1.3) * ahead) / size
            terms["baseline_loss"] += 0.3 * 0.5 * (target - value[t, b]) ** 2 / size
            terms["entropy_loss"] -= 0.2 * policy.entropy()
            probs.append(policy.probs)
            steps.append((policy.entropy().item(), ratio.item(), target, ahead))
        if probs:
            barrier = -(sum(probs) / len(probs)).log().mean()
            terms["barrier_loss"] += 0.4 * share_left * len(probs) * barrier
    entropies, ratios, targets, errors = zip(*steps, strict=True)
    return terms, {
        "entropy": statistics.fmean(entropies),
        "approx_kl": statistics.fmean(ratio - 1 - math.log(ratio) for ratio in ratios),
        "clip_fraction": statistics.fmean(abs(ratio - 1) > 0.3 for ratio in ratios),
        "explained_variance": 1 - statistics.variance(errors) / statistics.variance(targets),
    }


@pytest.mark.parametrize("seed", range(4))
def test_the_loss_its_gradient_and_the_diagnostics_equal_a_loop(seed):
    torch.manual_seed(seed)
    rollout = fixed_rollout(seed, Uniform(None, spaces.Discrete(3), CONFIG), None)
    logits = torch.randn(LENGTH + 1, COLUMNS, 3, requires_grad=True)
    value = torch.randn(LENGTH + 1, COLUMNS, requires_grad=True)
    start = -2 * torch.rand(LENGTH, COLUMNS)
    anchor = Anchor(start, torch.full_like(start, 0.2), torch.full_like(start, 0.7))
    output = torchbeast.Output(torchbeast.Categorical(logits), value)

    with diagnostics.collecting() as figures:
        reward = rollout.steps.reward[1:]
        loss, terms = ppo_loss(output, rollout._replace(anchor=anchor), CONFIG, reward)

    expected, expected_figures = by_loops(logits, value, rollout, start, 0.2, 0.7)
    torch.testing.assert_close(terms, expected, rtol=1e-4, atol=1e-4)
    gradients = [torch.autograd.grad(x, (logits, value)) for x in (loss, sum(expected.values()))]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
    assert {name: x.item() for name, x in figures.items()} == pytest.approx(expected_figures, 1e-4)
    assert 0 < figures["clip_fraction"] < 1


def test_normalised_returns_add_a_cost_for_leaving_the_anchor():
    torch.manual_seed(0)
    rollout = fixed_rollout(0, Uniform(None, spaces.Discrete(3), CONFIG), None)
    start = rollout.log_prob
    rollout = rollout._replace(anchor=Anchor(start, torch.full_like(start, 0.2), start * 0))
    policy = torchbeast.Categorical(torch.randn(LENGTH + 1, COLUMNS, 3))
    output = torchbeast.Output(policy, torch.zeros(LENGTH + 1, COLUMNS))
    plain, held = (
        ppo_loss(output, rollout, CONFIG.model_copy(update={"normalize_returns": flag}), start)[0]
        for flag in (False, True)
    )
    ratios = (policy.logits[:-1].gather(-1, rollout.action[..., None])[..., 0] - start).exp()
    divergence = sum(ratio - 1 - math.log(ratio) for ratio in ratios[rollout.valid].tolist())
    assert held - plain == pytest.approx(0.02 * divergence / 0.2, 1e-3)


def test_the_barrier_takes_each_choice_of_a_nest_and_none_that_is_masked():
    parts = spaces.MultiDiscrete([2, 3]), spaces.Box(-1, 1, (2,)), spaces.MultiBinary(2)
    head = torchbeast.PolicyHead(1, spaces.Tuple(parts))
    torch.nn.init.zeros_(head.weight)
    policy = head(torch.ones(4, 2, 1), torch.tensor([1, 1, 1, 0, 1]).expand(4, 2, 5))
    valid = torch.tensor([True, False]).expand(4, 2)
    barrier = sum(log_barrier(part, valid) for part in categorical_parts(policy))
    assert barrier.tolist() == pytest.approx([4 * math.log(2), 0])
    barrier.sum().backward()
    assert head.bias.grad.abs().max() < 1e-6


def test_the_barrier_knows_torchs_distributions():
    logits, kinds = torch.zeros(4, 1, 3, 2), torch.distributions
    for policy, choices in (
        (kinds.Independent(kinds.Categorical(logits=logits), 1), 3),
        (kinds.Independent(kinds.Bernoulli(logits=logits), 2), 6),
    ):
        (part,) = categorical_parts(policy)
        assert log_barrier(part, torch.ones(4, 1, dtype=bool)) == pytest.approx(
            choices * math.log(2)
        )


def test_the_barrier_pushes_a_choice_that_has_all_but_vanished():
    logits = torch.tensor([0.0, -50.0], requires_grad=True)
    log_barrier(logits.log_softmax(-1).expand(3, 1, 2), torch.ones(3, 1, dtype=bool)).backward()
    assert logits.grad.tolist() == pytest.approx([0.5, -0.5], 1e-4)


def test_stale_data_does_not_count_as_a_step(make_learner):
    with make_learner(envs.Counter, learning_rate=0) as learner:
        (rollout,) = take(learner, 1)
        figures = learner.update(rollout._replace(log_prob=rollout.log_prob - 1))
    assert (figures["approx_kl"], figures["clip_fraction"]) == pytest.approx((0, 0), abs=1e-6)


def test_the_size_of_the_advantages_is_learned_and_resumed(make_learner):
    settings = {"xpid": "run", "learning_rate": 0, "discounting": 0, "reward_scale": 50}
    with make_learner(envs.Counter, Uniform, **settings) as learner:
        for _, rollout in zip(range(3), learner.rollouts(), strict=False):
            learner.update(rollout)
    with make_learner(envs.Counter, Uniform, xpid="run") as learner:
        assert learner._run.policies.current.updater.advantage_size.value == pytest.approx(50)


class DroppingTerms(Uniform):
    def loss(self, rollout):
        return super().loss(rollout)[0], {}


@pytest.mark.parametrize("agent", [None, DroppingTerms])
@pytest.mark.parametrize("preset", ["recipe", "default", "classic", "continuous"])
def test_every_run_with_a_stock_loss_logs_the_diagnostics(small, preset, agent):
    result = torchbeast.train(envs.Counter, agent, preset=preset, total_steps=30, **small)
    row = read_log(result.run_dir)[0]
    assert all(math.isfinite(float(row[name])) for name in diagnostics.COLUMNS)
    assert float(row["entropy"]) == pytest.approx(math.log(3), abs=0.15)


def test_a_users_column_takes_the_place_of_a_diagnostic(make_learner):
    with make_learner(envs.Counter) as learner:
        for _, rollout in zip(range(3), learner.rollouts(), strict=False):
            learner.update(rollout)
            learner.log(entropy=7)
    assert {row["entropy"] for row in read_log(learner.run_dir)} == {"7.0"}
