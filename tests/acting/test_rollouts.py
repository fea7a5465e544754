"""What reaches the loss."""

import math

import pytest
import torch
from support import envs
from support.agents import Tallying, Uniform
from support.checks import assert_exact, read_log, take, take_until_each_env_has, transitions_by_env

import torchbeast


@pytest.mark.parametrize(("num_actors", "batch_size"), [(7, 3), (3, 7)])
@pytest.mark.plain
def test_every_transition_reaches_the_loss_once(small, num_actors, batch_size):
    seen = []

    class Recording(Uniform):
        def loss(self, rollout):
            seen.append(rollout)
            return super().loss(rollout)

    env_kwargs = {"length": 23, "reward_every": 5}
    settings = {"num_actors": num_actors, "batch_size": batch_size, "num_servers": 2}
    result = torchbeast.train(
        envs.Counter, Recording, env_kwargs=env_kwargs, total_steps=3000, **small | settings
    )
    found = assert_exact(seen, **env_kwargs)
    assert sum(map(len, found.values())) == result.metrics["step"] >= 3000


@pytest.mark.parametrize("use_lstm", [False, True])
@pytest.mark.plain
def test_every_autoreset_mode_gives_the_same_transitions(make_learner, use_lstm):
    by_mode = {}
    for mode in envs.MODES:
        with make_learner(envs.in_mode(mode, envs.Seeded, length=0), use_lstm=use_lstm) as learner:
            rollouts = take_until_each_env_has(learner, 40)
        by_mode[mode] = {env: ts[:100] for env, ts in transitions_by_env(rollouts).items()}
        joined = torchbeast.Rollout.cat(rollouts)
        assert (~joined.valid).any(1).all(), "an episode should end at every offset"
        output, _ = learner.agent(joined.steps, joined.state)
        log_prob = output.policy.logits[:-1].gather(-1, joined.action[..., None])[..., 0]
        torch.testing.assert_close(log_prob, joined.log_prob, atol=1e-5, rtol=0)
    assert [len(transitions) for transitions in by_mode["single"].values()] == [100] * 4
    assert all(found == by_mode["single"] for found in by_mode.values())


@pytest.mark.parametrize("mode", ["single", "same_step"])
@pytest.mark.plain
def test_the_learner_and_the_actor_agree_with_an_lstm(make_learner, mode):
    with make_learner(envs.in_mode(mode), use_lstm=True, learning_rate=0) as learner:
        for _, rollout in zip(range(20), learner.rollouts(), strict=False):
            learner.update(rollout)
            output, _ = learner.agent(rollout.steps, rollout.state)
            log_prob = torchbeast.Categorical(output.policy.logits[:-1]).log_prob(rollout.action)
            torch.testing.assert_close(log_prob, rollout.log_prob, atol=1e-5, rtol=0)
    assert rollout.state[0].any()


@pytest.mark.parametrize("mode", envs.MODES)
def test_an_env_may_overwrite_its_observation_array(make_learner, mode):
    # The vector envs are built with copy=False, so they overwrite theirs too.
    env = envs.Overwriting if mode == "single" else envs.in_mode(mode)
    with make_learner(env, Uniform) as learner:
        assert_exact(take(learner, 30))


def test_an_agent_may_overwrite_its_input(make_learner):
    class Scribbling(Uniform):
        def act(self, step, state):
            step.observation.fill_(math.nan)
            return super().act(step, state)

    with make_learner(envs.Counter, Scribbling) as learner:
        assert_exact(take(learner, 10))


def test_kept_rollouts_stay_intact_and_never_stall_acting(make_learner):
    with make_learner(envs.Counter, Uniform, num_servers=1) as learner:
        kept = take(learner, 1000)
    assert len(kept) == 1000
    assert_exact(kept)


@pytest.mark.parametrize("mode", envs.MODES)
def test_state_and_extras_follow_each_env(make_learner, mode):
    with make_learner(envs.in_mode(mode, length=0), Tallying) as learner:
        rollout = torchbeast.Rollout.cat(take(learner, 30))
    t = rollout.steps.observation[..., 2]
    assert torch.equal(rollout.extras["left"][..., 1], (100 - t).bfloat16())
    mid_episode = ~rollout.steps.first[0]
    assert torch.equal(rollout.state["left"][mid_episode, 0], 100 - t[0, mid_episode])
    # Buffers are published with the version, and `observe` runs once for each rollout.
    assert torch.equal(rollout.extras["seen"][:-1], rollout.policy_version)
    assert rollout.policy_version.max() > 0


def lags(learner, count):
    rollouts = take(learner, count)
    return [index - int(rollout.policy_version.min()) for index, rollout in enumerate(rollouts)]


@pytest.mark.parametrize(
    ("num_actors", "batch_size", "queue"), [(12, 3, 3), (12, 3, 9), (1, 8, 8), (7, 5, 5)]
)
def test_policy_lag_stays_within_the_documented_bound(make_learner, num_actors, batch_size, queue):
    settings = {"num_actors": num_actors, "batch_size": batch_size, "max_learner_queue_size": queue}
    with make_learner(envs.Counter, Uniform, **settings) as learner:
        found = lags(learner, 200)
    group_size = num_actors
    assert 0 < max(found) <= 1 + (num_actors + group_size + queue - 2) // batch_size
    assert max(int(row["max_policy_lag"]) for row in read_log(learner.run_dir)) == max(found)


def test_max_policy_lag_drops_and_counts_older_columns(make_learner):
    with make_learner(envs.Counter, Uniform, num_actors=12, max_policy_lag=1) as learner:
        assert max(lags(learner, 30)) <= 1
    assert learner.metrics["dropped_columns"] > 0


def test_columns_and_cat_are_inverse(make_learner):
    with make_learner(envs.Nested, Tallying) as learner:
        (rollout,) = take(learner, 1)
    parts = [rollout.columns(slice(1)), rollout.columns([1]), rollout.columns(torch.arange(3) == 2)]
    assert parts[1].state["left"].shape == (1, 2)
    assert parts[1].steps.observation["z"].shape == (6, 1, 4)
    torch.testing.assert_close(torchbeast.Rollout.cat(parts), rollout)
    assert rollout.to("meta").extras["left"].is_meta
