"""Everything that can be given as the env."""

import math
import multiprocessing
import sys
import threading
import time

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.envs.classic_control.cartpole import CartPoleEnv, CartPoleVectorEnv
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from support import envs
from support.agents import Uniform
from support.checks import assert_exact, take, take_until_each_env_has, transitions_by_env

import torchbeast
from torchbeast.agents.actor_critic import name_for_log
from torchbeast.envs.factory import EnvFactory


def test_an_id_takes_its_vector_env_unless_told_not_to():
    vector = EnvFactory("CartPole-v1", {"max_episode_steps": 9}).make(0, 0, 5)
    assert (type(vector), vector.num_envs, vector.max_episode_steps) == (CartPoleVectorEnv, 5, 9)
    single = EnvFactory("CartPole-v1", {"max_episode_steps": 9}, False).make(0, 0, 5)
    assert (type(single.unwrapped), single.spec.max_episode_steps) == (CartPoleEnv, 9)


def test_each_index_is_built_once_with_the_kwargs_also_after_a_resume(small, tmp_path):
    settings = small | {"num_actors": 8, "num_servers": 2, "xpid": "run"}
    env_kwargs = {"length": 4, "folder": str(tmp_path)}
    torchbeast.train("support.envs:Witness", env_kwargs=env_kwargs, total_steps=50, **settings)
    torchbeast.train(savedir=small["savedir"], xpid="run", total_steps=100)
    for index in range(8):
        notes = [line.split() for line in (tmp_path / str(index)).read_text().splitlines()]
        assert [note[3] for note in notes if note[0] == "built"] == ["4", "4"]
    assert not (tmp_path / "8").exists()


def test_vector_envs_of_a_fixed_size_are_built_until_the_group_is_full(make_learner):
    def three(env_index):
        return envs.in_mode("same_step", length=0)(env_index, 3)

    with make_learner(three, Uniform, num_actors=6) as learner:
        assert len(assert_exact(take_until_each_env_has(learner, 5), length=0)) == 6
    with pytest.raises(torchbeast.UsageError, match=r"vector envs of 3.*num_envs argument"):
        make_learner(three, num_actors=4)


def test_a_same_step_env_that_hides_its_mode_is_refused(make_learner):
    def secretive(num_envs):
        env = SyncVectorEnv([envs.Counter] * num_envs, autoreset_mode=AutoresetMode.SAME_STEP)
        env.metadata = {}
        return env

    with (
        make_learner(secretive) as learner,
        pytest.raises(torchbeast.UsageError, match="SAME_STEP"),
    ):
        list(learner.rollouts())


@pytest.mark.parametrize(
    ("mode", "where", "words"),
    [
        ("single", "nan_reward", "env 1 returned a value for reward that is NaN"),
        ("next_step", "nan_observation", "env 1 returned a value for observation that is NaN"),
        ("single", "shape", r"(?s)env 1 failed in step.*of shape \(1,\), but its space says"),
    ],
)
def test_a_bad_value_never_enters_a_rollout_and_ends_the_run_if_it_repeats(
    make_learner, mode, where, words
):
    with (
        make_learner(envs.in_mode(mode, envs.Faulty, where=where)) as learner,
        pytest.raises(torchbeast.EnvError, match=words),
    ):
        list(map(assert_is_finite, learner.rollouts()))


def assert_is_finite(rollout):
    assert rollout.steps.observation.isfinite().all()
    assert rollout.steps.reward.isfinite().all()


@pytest.mark.parametrize(
    ("env", "settings", "words"),
    [
        ("cartpole-v1", {}, r"Did you mean CartPole-v1\?"),
        ("ALE/Pnog-v5", {}, r"Did you mean ALE/Pong-v5\?"),
        ("Pong-v4", {}, "Use ALE/Pong-v5 or PongNoFrameskip-v4"),
        ("support.envs:Countre", {}, r"Did you mean Counter\?"),
        ("no_such_package.envs:Thing-v0", {}, "pip install no_such_package$"),
        ("envs/my_env.py:make", {}, "not a module name"),
        ("CartPole-v1", {"env_kwargs": {"size": 3}}, "'size'. Fix --env_kwargs; it takes sutton"),
        (lambda: 3, {}, "returned a int. It must return a gymnasium.Env"),
        (envs.Counter(), {}, "not a Counter object"),
    ],
)
def test_a_bad_env_is_one_line_and_leaves_no_run(make_learner, small, env, settings, words):
    with pytest.raises(torchbeast.UsageError, match=words) as caught:
        make_learner(env, **settings)
    assert "\n" not in str(caught.value)
    assert not small["savedir"].exists()


@pytest.mark.parametrize(
    ("env", "module", "command"),
    [
        ("ALE/Pong-v5", "ale_py", "pip install ale-py"),
        ("PongNoFrameskip-v4", "ale_py", "pip install ale-py"),
        ("LunarLander-v3", "Box2D", r"pip install .*box2d"),
    ],
)
def test_a_missing_package_gets_its_install_command(
    make_learner, monkeypatch, env, module, command
):
    monkeypatch.setitem(sys.modules, module, None)
    if module == "ale_py":
        monkeypatch.delitem(gymnasium.registry, env, raising=False)
    # An earlier test may have imported them, with the package.
    for name in [name for name in sys.modules if name.startswith("gymnasium.envs.box2d")]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(torchbeast.UsageError, match=command):
        make_learner(env)


def test_an_env_that_cannot_be_pickled_runs_in_process(make_learner):
    lock = threading.Lock()

    def locked():
        with lock:
            return envs.Counter()

    with pytest.raises(torchbeast.UsageError, match="num_servers=0"):
        make_learner(locked, num_servers=1)
    with make_learner(locked, num_actors=1) as learner:
        assert_exact(take(learner, 1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "preset", "network"),
    [
        ("ALE/Pong-v5", "atari", "NormedCnn"),
        ("PongNoFrameskip-v4", "torchbeast", "ImpalaResNet"),
        ("MinAtar/Breakout-v0", "recipe", "SmallConv"),
        ("FrozenLake-v1", "recipe", "NormedMlp"),
    ],
)
def test_a_well_known_id_trains_in_a_server(small, env, preset, network):
    result = torchbeast.train(env, total_steps=60, **small | {"num_servers": 1})
    assert math.isfinite(result.metrics["total_loss"])
    assert (result.agent.config.preset, name_for_log(result.agent)) == (preset, network)


@pytest.mark.parametrize(("env", "sticky"), [("ALE/Pong-v5", 0.25), ("PongNoFrameskip-v4", 0)])
def test_atari_keeps_the_ids_sticky_actions_and_skips_four_frames(env, sticky):
    from ale_py.vector_env import AtariVectorEnv

    ours = EnvFactory(env).make(0, 0, 1)
    twin = AtariVectorEnv("pong", 1, repeat_action_probability=sticky, frameskip=4)
    ours.reset(seed=1), twin.reset(seed=1)
    for action in torch.randint(6, (200, 1), generator=torch.manual_seed(0)).numpy():
        assert (ours.step(action)[0] == twin.step(action)[0]).all()


def test_atari_rewards_are_the_games_own(make_learner):
    settings = {"num_actors": 2, "batch_size": 2, "unroll_length": 400}
    with make_learner("ALE/SpaceInvaders-v5", Uniform, **settings) as learner:
        (rollout,) = take(learner, 1)
    assert rollout.steps.observation.shape == (401, 2, 4, 84, 84)
    assert rollout.steps.reward.max() >= 5


def test_an_env_may_fork(make_learner):
    def forking(env_index, num_envs):
        makers = [lambda i=i: envs.Counter(env_index + i) for i in range(num_envs)]
        return gymnasium.vector.AsyncVectorEnv(makers)

    for _ in range(3):
        with make_learner(forking, num_servers=1) as learner:
            assert_exact(take_until_each_env_has(learner, 2))


def test_a_fork_of_the_learner_does_not_keep_its_envs_open(make_learner, tmp_path):
    sleeper = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
    try:
        with make_learner(envs.Witness, env_kwargs={"folder": str(tmp_path)}, num_servers=1):
            sleeper.start()
    finally:
        sleeper.kill()
        sleeper.join()
    assert "closed" in (tmp_path / "0").read_text()


def test_nan_is_not_cast_to_an_integer(make_learner):
    class Murky(envs.Frames):
        def reset(self, **_):
            return np.full(self.observation_space.shape, np.nan), {}

    with pytest.raises(torchbeast.EnvError, match="observation has a value that is NaN"):
        make_learner(Murky)


def test_a_group_keeps_time_limits_as_gymnasium_does(make_learner):
    def make(env_index):
        return gymnasium.wrappers.TimeLimit(envs.Counter(env_index, length=0), 2 + env_index)

    with make_learner(make) as learner:
        found = transitions_by_env(take_until_each_env_has(learner, 8))
    for index, transitions in found.items():
        env = make(index)
        env.reset()
        for transition in transitions:
            observation, _, terminated, truncated, _ = env.step(0)
            assert (transition.after, transition.terminated) == (tuple(observation[:3]), terminated)
            if terminated or truncated:
                env.reset()
