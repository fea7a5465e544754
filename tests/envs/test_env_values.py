"""What an env gives, and what it is given, arrives unchanged or is refused."""

import collections
import json
import math
import types

import gymnasium
import numpy as np
import optree
import pytest
import torch
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st
from support import envs
from support.agents import Uniform
from support.checks import take

import torchbeast
from torchbeast.__main__ import main
from torchbeast.envs.values import ObservationFormat


class Adapter(envs.Counter):
    def __init__(self, inner):
        self._inner, self.reset, self.step = inner, inner.reset, inner.step


@pytest.mark.parametrize(
    "wrap",
    [
        Adapter,
        lambda env: env,
        lambda env: wrappers.TimeLimit(env, 99),
        lambda env: SyncVectorEnv([lambda: env]),
    ],
    ids=["adapter", "bare", "wrapped", "vector"],
)
def test_one_object_for_several_envs_is_refused(small, wrap):
    shared = envs.Counter(length=10)
    with pytest.raises(torchbeast.UsageError, match="the same Counter object twice"):
        torchbeast.train(lambda: wrap(shared), **small)
    alone = small | {"num_actors": 1, "total_steps": 60}
    assert torchbeast.train(lambda: wrap(shared), **alone).metrics["mean_return_100"] == 10


ARGUMENTS = {"size": (3, (4.0,)), "goals": {2: "a", (0, 1): [None]}, "b": {"z": 1, "a": math.inf}}


def picky(**arguments):
    assert repr(arguments) == repr(ARGUMENTS)
    return envs.Counter()


def test_arguments_arrive_as_passed_also_after_a_resume_and_in_evaluation(small, capsys):
    settings = small | {"xpid": "run", "total_steps": 30}
    run_dir = torchbeast.train(picky, env_kwargs=ARGUMENTS, **settings).run_dir
    json.loads((run_dir / "meta.json").read_text(), parse_constant=pytest.fail)
    assert torchbeast.train(**settings | {"total_steps": 90}).metrics["step"] >= 90
    main(["eval", str(run_dir), "--episodes", "2", "--num_servers", "0"])
    assert "mean return 7" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("env_kwargs", {"a": np.zeros(2)}, "a ndarray cannot be saved"),
        ("agent_kwargs", {"a": collections.defaultdict(int)}, "a defaultdict cannot be saved"),
        ("env_options", {"goal": (1, 2)}, "would arrive as a list"),
        ("env_options", {"goals": {1: 2}}, "the keys of goals would arrive as text"),
    ],
)
def test_what_would_arrive_changed_is_refused(name, value, words):
    with pytest.raises(torchbeast.UsageError, match=words):
        torchbeast.Config(**{name: value})


def normalized():
    return wrappers.TimeLimit(wrappers.NormalizeObservation(envs.Counter()), 99)


@pytest.mark.parametrize(
    "make",
    [
        normalized,
        lambda: SyncVectorEnv([normalized]),
        lambda: AsyncVectorEnv([normalized]),
        lambda: wrappers.vector.NormalizeObservation(SyncVectorEnv([envs.Counter])),
    ],
    ids=["single", "sync", "async", "vector"],
)
def test_statistics_that_no_checkpoint_would_hold_are_refused(make_learner, make):
    with pytest.raises(torchbeast.UsageError, match="use --normalize_observations"):
        make_learner(make)


def test_fixed_statistics_train_and_scaled_returns_are_named(small):
    def make():
        env = wrappers.NormalizeObservation(envs.Counter())
        env.update_running_mean = False
        return wrappers.NormalizeReward(env)

    run_dir = torchbeast.train(make, total_steps=30, **small).run_dir
    assert (run_dir / "out.log").read_text().count("the wrapper's returns") == 1


def written(dtype, value):
    space = spaces.Dict({"screen": spaces.Box(0, 1, (2,), dtype)})
    ObservationFormat(space).write({"screen": value}, [array := np.zeros((1, 2), dtype)], 0)
    return array[0].tolist()


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        *((np.uint8, [1, x]) for x in (0.5, 300, -1, 1e30, math.nan, "1", 1j)),
        (np.int64, np.array([1, 2**63], np.uint64)),
        (np.bool_, [1, 2]),
        (np.float32, [1, 1j]),
    ],
)
def test_a_cast_that_would_change_a_value_names_the_field(dtype, value):
    with pytest.raises(ValueError, match=r"observation\['screen'\] (has|holds)"):
        written(dtype, value)


def test_a_cast_may_round():
    assert written(np.uint8, [True, False]) == [1, 0]
    assert written(np.uint8, np.float32([254.99998, 3])) == [255, 3]
    assert written(np.float32, [0.1, 2**24 + 1]) == [np.float32(0.1), 2**24]


def test_a_leaf_that_no_tensor_holds_is_left_out_and_named(small):
    class Wordy(envs.Counter):
        text = spaces.Text(9)
        observation_space = spaces.Dict(
            {0: spaces.Tuple([text, envs.Counter.observation_space]), "mission": text}
        )

        def observe(self, action):
            return {0: ("go", super().observe(action)), "mission": "left"}

    result = torchbeast.train(Wordy, total_steps=30, **small)
    log = (result.run_dir / "out.log").read_text()
    assert "does not see observation['mission'], a Text space" in log
    assert "does not see observation[0][0]" in log
    assert torchbeast.load(result.run_dir)(Wordy().reset()[0]) in range(3)


@pytest.mark.slow
def test_minigrid_trains_as_it_comes(small):
    settings = small | {"total_steps": 300, "num_servers": 1}
    result = torchbeast.train("minigrid:MiniGrid-DoorKey-5x5-v0", **settings)
    assert set(result.agent.observation_space) == {"direction", "image"}
    assert result.metrics["env_faults"] == 0


def test_the_subprocesses_of_a_vector_env_get_the_options_at_every_reset(make_learner):
    def make(env_index):
        return AsyncVectorEnv([lambda: envs.Obedient(env_index, length=2)])

    with make_learner(make, Uniform, num_actors=1, env_options={"level": 5}) as learner:
        seen = take(learner, 2)[-1].steps.observation
    assert seen[..., 1].min() > 1
    assert seen[..., 3].unique().tolist() == [5]


SHAPES = st.lists(st.integers(1, 3), max_size=3).map(tuple)
LEAVES = st.one_of(
    st.builds(
        lambda shape, dtype: spaces.Box(0, 1 if dtype is bool else 99, shape, dtype),
        SHAPES,
        st.sampled_from([np.float32, np.float64, np.float16, np.uint8, np.int32, bool]),
    ),
    st.builds(spaces.Discrete, st.integers(1, 4), start=st.integers(-2, 2)),
    st.builds(spaces.MultiDiscrete, st.lists(st.integers(1, 4), min_size=1, max_size=3)),
    st.builds(spaces.MultiBinary, st.integers(1, 3)),
)
SPACES = st.recursive(
    LEAVES,
    lambda parts: (
        st.lists(parts, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("zab"), parts, min_size=1).map(spaces.Dict)
    ),
    max_leaves=5,
)


def loosened(space, value, random):
    def pick(*forms):
        return forms[random.integers(len(forms))]

    if isinstance(space, spaces.Dict):
        parts = {key: loosened(part, value[key], random) for key, part in space.items()}
        return pick(dict, collections.OrderedDict, types.MappingProxyType)({"more": 1, **parts})
    if isinstance(space, spaces.Tuple):
        return pick(tuple, list)(loosened(*pair, random) for pair in zip(space, value, strict=True))
    wide = np.asarray(value, np.float64 if space.dtype.kind == "f" else space.dtype)
    return pick(value, wide, wide.tolist() if space.dtype != np.uint8 else wide, torch.tensor(wide))


class Loose(gymnasium.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, space, seed):
        self.observation_space, self.random = space, np.random.default_rng(seed)

    def observe(self):
        self.observation_space.seed(int(self.random.integers(2**30)))
        return loosened(self.observation_space, self.observation_space.sample(), self.random)

    def reset(self, *, seed=None, options=None):
        return self.observe(), {}

    def step(self, action):
        number = int(self.random.integers(4))
        reward = [number, np.float32(number), np.array(number), torch.tensor(number + 0.5)][number]
        ends = [int, np.bool_, np.array, float][self.random.integers(4)](self.random.random() < 0.3)
        result = self.observe(), reward, ends, 0, {}
        return list(result) if number % 2 else result


@settings(max_examples=25)
@given(SPACES, st.integers(0, 99))
def test_rollouts_hold_what_gymnasiums_vector_env_returns(tmp_path_factory, space, seed):
    oracle = SyncVectorEnv([lambda: Loose(space, seed)])
    rows = [(oracle.reset()[0], [0.0], [False]), *(oracle.step([0])[:3] for _ in range(12))]
    config = torchbeast.Config(
        **{"num_servers": 0, "num_actors": 1, "batch_size": 1, "unroll_length": 12},
        **{"savedir": tmp_path_factory.mktemp("loose"), "preset": "default"},
        **{"disable_checkpoint": True, "disable_tensorboard": True, "disable_cuda": True},
    )
    with torchbeast.Learner(lambda: Loose(space, seed), Uniform, config) as learner:
        (rollout,) = take(learner, 1)
    observations, rewards, ends = zip(*rows, strict=True)
    expected = optree.tree_leaves(optree.tree_map(lambda *each: np.stack(each), *observations))
    for ours, theirs in zip(optree.tree_leaves(rollout.steps.observation), expected, strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs, strict=True)
    np.testing.assert_array_equal(rollout.steps.reward, rewards)
    np.testing.assert_array_equal(rollout.terminated, ends[1:])


def test_results_in_arrays_of_one_value_train(small):
    class Boxed(envs.Counter):
        def step(self, action):
            observation, *scalars, _ = super().step(action)
            return observation, *(np.array([value]) for value in scalars), None

    assert torchbeast.train(Boxed, total_steps=90, **small).metrics["mean_return_100"] == 7
