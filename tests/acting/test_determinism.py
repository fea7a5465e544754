"""--deterministic."""

import itertools
import random
import time

import gymnasium
import pytest
import torch
from support import envs
from support.checks import assert_exact, take
from support.commands import env_server, run
from support.networks import Stacked
from support.ranks import on_ranks
from support.syncing import weights_of

import torchbeast

# Minibatches draw random numbers in the learner, and the normalisers depend on every step.
SETTINGS = {"deterministic": True, "num_actors": 11, "batch_size": 6, "minibatches": 2, "epochs": 1}
SETTINGS |= {"normalize_observations": True, "normalize_returns": True, "use_lstm": True}


class Drowsy(envs.Seeded):
    def __init__(self, env_index, longest_sleep):
        super().__init__(env_index, length=0)
        self.longest_sleep = longest_sleep

    def step(self, action):
        time.sleep(random.SystemRandom().uniform(0, self.longest_sleep))
        return super().step(action)


def weights_after_50_updates(env, settings):
    with torchbeast.Learner(env, config=torchbeast.Config(**settings)) as learner:
        for rollout in itertools.islice(learner.rollouts(), 50):
            learner.update(rollout)
    return weights_of(learner.agent)


def assert_equal(first, *others):
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["single", pytest.param("same_step", marks=pytest.mark.slow)])
def test_weights_depend_on_neither_servers_nor_speed(small, mode):
    def weights(longest_sleep, **settings):
        env = envs.in_mode(mode, Drowsy, longest_sleep=longest_sleep)
        return weights_after_50_updates(env, small | SETTINGS | settings)

    expected = weights(0)
    assert_equal(expected, weights(0.003, num_servers=3))
    assert not weights(0, seed=1)["policy.weight"].equal(expected["policy.weight"])


def test_a_native_vector_env_gives_the_same_weights_from_a_remote_server(small):
    assert gymnasium.spec("CartPole-v1").vector_entry_point
    with env_server("--env", "CartPole-v1") as (address, _):
        places = [{"num_servers": 2}, {"num_servers": None, "env_servers": address}]
        assert_equal(
            *(weights_after_50_updates("CartPole-v1", small | SETTINGS | p) for p in places)
        )


@pytest.mark.parametrize(
    ("settings", "lag"),
    [({}, 1), ({"fast": "off"}, 1), ({"max_policy_lag": 9}, 0), ({"agent": Stacked}, 0)],
)
def test_no_transition_is_lost_and_the_lag_is_fixed(make_learner, settings, lag):
    sizes = {"num_actors": 6, "num_servers": 2, "unroll_length": 4}
    with make_learner(envs.Counter, deterministic=True, **sizes, **settings) as learner:
        rollouts = take(learner, 20)
    assert len(assert_exact(rollouts)) == 6
    assert [r.env_id.tolist() for r in rollouts] == [[0, 1, 2], [3, 4, 5]] * 10
    # Row 0 was answered as the last row of the column before.
    for at, rollout in list(enumerate(rollouts))[2:]:
        first = at // 2 * 2
        expected = [first - 2, first - 2, first - 1] if lag else [first] * 3
        assert rollout.policy_version[1:].T.tolist() == [expected] * 3


def test_a_loop_that_draws_and_sets_options_repeats(small):
    class Told(Drowsy):
        def reset(self, *, seed=None, options=None):
            self.bonus = (options or {}).get("bonus", 0)
            return super().reset(seed=seed)

        def step(self, action):
            observation, reward, *others = super().step(action)
            return observation, reward + self.bonus, *others

    def rewards_and_actions(longest_sleep, **settings):
        config = torchbeast.Config(**small | SETTINGS | settings)
        env = envs.in_mode("single", Told, longest_sleep=longest_sleep)
        with torchbeast.Learner(env, config=config) as learner:
            for rollout in itertools.islice(learner.rollouts(), 30):
                learner.env_options = {"bonus": 100 * torch.rand(()).item()}
                time.sleep(0.002 - longest_sleep)
                yield rollout.steps.reward, rollout.action

    expected = list(rewards_and_actions(0))
    assert expected[-1][0].max() > 10
    assert_equal(expected, *(list(rewards_and_actions(0.002, fast=it)) for it in ("auto", "off")))


@pytest.mark.slow
def test_a_program_ends_and_saves_while_acting_ahead_waits_for_an_env(tmp_path):
    script = f"""import time, gymnasium, torchbeast
class Hanging(gymnasium.Wrapper):
    steps = 0
    def step(self, action):
        self.steps += 1
        time.sleep(600 * (self.steps > 10))
        return super().step(action)
sizes = dict(num_actors=2, batch_size=2, unroll_length=8, num_servers=1, deterministic=True)
config = torchbeast.Config(savedir={str(tmp_path)!r}, xpid="run", disable_cuda=True, **sizes)
learner = torchbeast.Learner(lambda: Hanging(gymnasium.make("CartPole-v1")), config=config)
learner.update(next(learner.rollouts()))"""
    assert run("python", "-c", script).returncode == 0
    assert (tmp_path / "run" / "model.tar").exists()


def twice_on_each_rank(rendezvous, settings):
    return [
        weights_after_50_updates(
            envs.in_mode("single", Drowsy, longest_sleep=sleep),
            settings | {"rendezvous": rendezvous},
        )
        for sleep in (0, 0.002)
    ]


@pytest.mark.slow
def test_two_learners_repeat_too_and_share_their_normalisers(small):
    first, second = on_ranks(2, twice_on_each_rank, small | SETTINGS)
    assert_equal(*first, *second)
    assert first[0]["normalizers.observations.0.count"] == 50 * 6 * 5
