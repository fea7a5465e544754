"""What a Replay draws, against the transitions that counter envs are known to give."""

import collections
import copy
import itertools

import numpy as np
import optree
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import envs
from support.checks import take

import torchbeast
from torchbeast import Replay
from torchbeast.learning.sum_tree import SumTree

LENGTH, DISCOUNT = 4, 0.5


class Summing(torchbeast.Agent):
    """Its state is the sum of every t that its env has shown, times `gain`."""

    gain = 1.0

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.logits = torch.nn.Parameter(torch.zeros(3))

    def initial_state(self, batch_size):
        return torch.zeros(batch_size)

    def forward(self, step, state):
        policy = torchbeast.Categorical(self.logits.expand(*step.first.shape, 3))
        state = state + self.gain * step.observation[..., 2].sum(0)
        return torchbeast.Output(policy, step.reward), state


@pytest.fixture(scope="module")
def rollouts(tmp_path_factory):
    sizes = {"num_actors": 3, "batch_size": 2, "unroll_length": LENGTH, "deterministic": True}
    config = torchbeast.Config(
        savedir=tmp_path_factory.mktemp("runs"),
        env_kwargs={"length": 0, "reward_every": 2},
        num_servers=0,
        disable_cuda=True,
        **sizes,
    )
    with torchbeast.Learner(envs.Counter, Summing, config) as learner:
        return take(learner, 30)


def filled(rollouts, *arguments, **options):
    torch.manual_seed(0)
    replay = Replay(*arguments, **options)
    for rollout in rollouts:
        replay.add(rollout)
    return replay


def valid_steps(rollouts):
    """Each as its env, episode and t."""
    rows = (it.steps.observation[:-1][it.valid][:, :3].int().tolist() for it in rollouts)
    return [tuple(row) for row in itertools.chain(*rows)]


def drawn(sample):
    return [tuple(row) for row in sample.steps.observation[sample.weight > 0][:, :3].int().tolist()]


@pytest.mark.parametrize("columns", [False, True])
@pytest.mark.parametrize("n_step", [1, 3, 10])
def test_n_step_returns_are_those_of_the_env(rollouts, n_step, columns):
    # It holds the last 15 rollouts, so the ring has come round.
    sample = filled(rollouts, 30 * LENGTH, n_step=n_step, columns=columns).sample(2000)
    held, is_valid = set(valid_steps(rollouts[15:])), sample.weight > 0
    assert set(drawn(sample)) == held
    reward, discount, row = sample.returns(sample.rollout.steps.reward[1:], DISCOUNT)
    later = sample.steps_at(row).observation[..., :3]
    found = (it[is_valid].tolist() for it in (reward, discount, later))
    for (env, episode, t), *result in zip(drawn(sample), *found, strict=True):
        count = next(
            k for k in range(n_step + 1) if k == n_step or (env, episode, t + k) not in held
        )
        total = sum(DISCOUNT**k * ((t + k + 1) % 2 == 0) for k in range(count))
        is_end = t + count == envs.episode_length(0, env, episode) and episode % 2 == 0
        assert result == [total, 0 if is_end else DISCOUNT**count, [env, episode, t + count]]


def test_a_return_does_not_jump_over_a_column_that_was_left_out(rollouts):
    sample = filled(rollouts[::3], n_step=6).sample(1000)
    _, _, row = sample.returns(sample.rollout.steps.reward[1:], DISCOUNT)
    ahead = sample.steps_at(row).observation - sample.steps.observation
    assert torch.equal(ahead[..., :3], torch.stack([0 * row, 0 * row, row], -1).float())


def test_a_burn_in_starts_from_the_stored_state_of_the_column_before(rollouts):
    sample = filled(rollouts, 30 * LENGTH, columns=True, burn_in=True).sample(300)
    agent = Summing(envs.Counter.observation_space, envs.Counter.action_space, torchbeast.Config())
    assert 0 < sample.has_before.sum() < 300
    assert torch.equal(sample.burn_in(agent), sample.rollout.state)
    agent.gain = 3.0
    more = 2 * sample.before.steps.observation[:-1, :, 2].sum(0) * sample.has_before
    assert more.any()
    assert torch.equal(sample.burn_in(agent), sample.rollout.state + more)


def test_priorities_set_the_frequencies_and_the_weights_undo_them(rollouts):
    replay = filled(rollouts[:2], priority_exponent=0.5, importance_exponent=1)
    sample = replay.sample(1000)
    replay.prioritize(sample, (1 + sample.steps.observation[..., 2]) ** 2)
    replay.prioritize(sample, torch.full_like(sample.weight, torch.nan))
    sample, steps = replay.sample(50_000), valid_steps(rollouts[:2])
    counts, total = collections.Counter(drawn(sample)), sum(1 + t for *_, t in steps)
    for step in steps:
        assert counts[step] / 50_000 == pytest.approx((1 + step[2]) / total, rel=0.1)
    undone = sample.weight * (1 + sample.steps.observation[..., 2])
    assert undone.numpy() == pytest.approx(1 / 50_000, rel=1e-4)

    replay.add(rollouts[2])
    counts = collections.Counter(drawn(replay.sample(50_000)))
    likeliest = max(counts[step] for step in steps)
    assert min(counts[step] for step in valid_steps([rollouts[2]])) > 0.9 * likeliest


def test_batches_keep_to_the_ratio(rollouts):
    replay, seen, earned, count = Replay(samples_per_insert=2.5, min_steps=20), 0, 0, 0
    for rollout in rollouts:
        replay.add(rollout)
        seen += int(rollout.valid.sum())
        earned += 2.5 * int(rollout.valid.sum()) * (seen >= 20)
        count += len(list(replay.batches(7)))
        assert count == earned // 7
    assert count > 50


def test_frames_stay_bytes_and_memory_bounds_them(rollouts):
    frames = torch.randint(256, (LENGTH + 1, 2, 100, 100), dtype=torch.uint8)
    rollout = rollouts[0]._replace(steps=rollouts[0].steps._replace(observation=frames))
    replay = filled([rollout] * 20, gigabytes=0.00052)
    assert replay.num_steps == 10 * LENGTH
    assert replay.sample(3).steps.observation.dtype == torch.uint8


def test_a_rollout_wider_than_the_replay_leaves_its_last_columns(rollouts):
    replay = filled([torchbeast.Rollout.cat(rollouts)], 4 * LENGTH)
    assert set(drawn(replay.sample(500))) == set(valid_steps(rollouts[-2:]))


def test_a_copy_is_empty_and_the_state_dict_has_none_of_it(rollouts):
    replay = filled(rollouts)
    assert (copy.deepcopy(replay).num_steps, replay.num_steps) == (0, 60 * LENGTH)
    assert not replay.state_dict()


def test_misuse_is_named(rollouts):
    shorter = optree.tree_map(lambda it: it[:-1] if it.dim() > 1 else it, rollouts[0])
    for act, words in [
        (lambda: Replay().sample(4), "is empty"),
        (lambda: Replay(0), "steps must be a number above 0"),
        (lambda: Replay(n_step=1.5), "n_step must be a whole number"),
        (lambda: Replay(burn_in=True), "needs columns=True"),
        (lambda: filled([rollouts[0], shorter]), "of one length"),
        (lambda: filled(rollouts, 10**13), r"would take [\d,]+\.\d GB of the"),
    ]:
        with pytest.raises(torchbeast.UsageError, match=words):
            act()


@given(st.integers(1, 3000), st.integers(0, 2**31))
def test_a_sum_tree_finds_what_a_running_sum_does(size, seed):
    random, tree = np.random.default_rng(seed), SumTree(size)
    values = random.integers(4, size=size).astype(float)
    values[random.integers(size)] = 2
    tree.set(np.arange(size), random.random(size))
    tree.set(order := random.permutation(size), values[order])
    total = int(values.sum())
    index, found = tree.find((np.arange(total) + 0.5) / total)
    assert np.array_equal(np.bincount(index, minlength=size), values)
    assert np.array_equal(found, values[index])
    assert tree.find(np.array([0, np.nextafter(1, 0)]))[1].all()
