"""The engine on either side of the 2019 protocol, and envs with the old Gym API."""

import ast
import math

import grpc
import numpy as np
import pytest
import torch
from gymnasium import spaces
from support import envs
from support.agents import Uniform
from support.checks import assert_exact, read_log, take
from support.serving import serving

import torchbeast
from compat import wire
from torchbeast.envs.factory import EnvFactory
from torchbeast.protocol import rpcenv
from torchbeast.server.old_gym import AsOldApi


def test_our_learner_recognises_a_2019_server_and_trains_on_it(make_learner):
    with (
        wire.raw_server(wire.counter) as address,
        make_learner(None, env_servers=address, num_servers=None, info_keys="a") as learner,
    ):
        rollout = torchbeast.Rollout.cat(take(learner, 20))
        assert math.isfinite(learner.update(rollout)["total_loss"])
    count, last_action = rollout.steps.observation.unbind(-1)
    assert (count.diff(dim=0) == 1).all()
    assert rollout.valid.all()
    assert torch.equal(last_action[1:].long(), rollout.action)
    assert torch.equal(rollout.steps.first, count % 3 == 0)
    assert torch.equal(rollout.terminated, rollout.steps.first[1:])
    assert torch.equal(rollout.steps.reward[1:], count[:-1] % 3 + 1)
    assert (learner.agent.action_space.n, learner.config.preset) == (6, "torchbeast")
    assert "link rpcenv." in (learner.run_dir / "out.log").read_text()
    rows = read_log(learner.run_dir)
    assert {value for row in rows for value in ast.literal_eval(row["episode_returns"])} == {6}


def test_a_grpc_server_of_another_kind_is_refused(make_learner):
    def serve(requests, context):
        context.abort(grpc.StatusCode.UNIMPLEMENTED, "no such method")

    with (
        wire.raw_server(serve) as address,
        pytest.raises(torchbeast.UsageError, match="no env server"),
    ):
        make_learner(None, env_servers=address, num_servers=None)


def test_our_learner_ends_each_stream_by_half_closing(make_learner, monkeypatch):
    monkeypatch.setattr(rpcenv, "GOODBYE_SECONDS", 60)
    with (
        wire.raw_server(wire.noting_half_closes(ends := [])) as address,
        make_learner(None, env_servers=address, num_servers=None) as learner,
    ):
        take(learner, 1)
    assert ends == [True] * 4


@pytest.mark.parametrize(
    ("nest", "words"),
    [
        (wire.array(2, [2**62] * 65, b""), "more than 64 dimensions"),
        (
            wire.mapping("a", wire.floats(1)) + wire.mapping("b", b"").replace(b"b", b"\xff"),
            "not UTF-8",
        ),
    ],
    ids=["rank", "key"],
)
def test_a_nest_that_numpy_or_python_cannot_hold_is_a_value_error(nest, words):
    with pytest.raises(ValueError, match=words):
        rpcenv.read_nest(rpcenv.Step.FromString(wire.nested(1, nest)).observation)


def test_an_array_is_sent_in_native_byte_order():
    rpcenv.write_nest(np.array([1, 2], ">f4"), message := rpcenv.Step().observation)
    assert message.SerializeToString() == wire.floats(1, 2)


@pytest.mark.parametrize(
    ("observation", "reward", "words"),
    [
        (wire.floats(1), 0, r"of shape \(1,\), but its space says"),
        (wire.floats(1, math.nan), 0, "observation that is NaN"),
        (wire.floats(1, 2), math.inf, "reward that is NaN or infinite"),
        (wire.array(11, [2], b"short"), 0, "do not agree"),
        (wire.array(17, [2], bytes(16)), 0, "do not agree"),
    ],
    ids=["shape", "nan", "reward", "size", "dtype"],
)
def test_a_bad_step_of_a_2019_server_is_a_fault(make_learner, observation, reward, words):
    def serve(requests, context):
        yield wire.step(wire.floats(0, 0), 0, True, 0, 0)
        for _ in requests:
            yield wire.step(observation, reward, False, 1, 0)

    with (
        wire.raw_server(serve) as address,
        make_learner(None, env_servers=address, num_servers=None) as learner,
        pytest.raises(torchbeast.EnvError, match=words),
    ):
        [rollout.valid.any() and pytest.fail("it was trained on") for rollout in learner.rollouts()]


@pytest.mark.parametrize("mode", envs.MODES)
def test_our_server_sends_a_2019_learner_its_bytes(mode):
    with serving(envs.in_mode(mode, length=2)) as address:
        assert wire.talk(address, map(wire.action, [2, 1, 0, 1, 2])) == [
            wire.step(wire.floats(0, 0, 0, 0), 0, True, 0, 0),
            wire.step(wire.floats(0, 0, 1, 2), 1, False, 1, 1),
            wire.step(wire.floats(0, 1, 0, 0), 1, True, 2, 2),
            wire.step(wire.floats(0, 1, 1, 0), 1, False, 1, 1),
            wire.step(wire.floats(0, 2, 0, 0), 1, True, 2, 2),
            wire.step(wire.floats(0, 2, 1, 2), 1, False, 1, 1),
        ]


@pytest.mark.parametrize("where", ["constructor", "reset", "step"])
def test_an_exception_ends_a_2019_stream_with_its_text(where):
    with serving(lambda: envs.Faulty(where=where)) as address:
        for _ in range(2):
            with pytest.raises(grpc.RpcError, match=f"boom in {where}") as caught:
                wire.talk(address, [wire.action(0)])
            assert caught.value.code() is grpc.StatusCode.INTERNAL


@pytest.mark.parametrize("name", ["BreakoutNoFrameskip-v4", "ale_py:ALE/Breakout-v5"])
def test_a_2019_learner_sees_each_atari_life_as_an_episode(name):
    env, lengths, steps = AsOldApi(EnvFactory(name)), [], 0
    assert (env.reset().shape, env.action_space.n) == ((4, 84, 84), 4)
    while len(lengths) < 7:
        frames, _, done, _ = env.step(np.array(1))
        steps += 1
        if done:
            lengths.append(steps)
            # Only the end of the fifth life starts a new game.
            assert np.array_equal(env.reset(), frames) == (len(lengths) != 5)
    env.close()


class OldCounter:
    """As an env of the gym package: its spaces only look like Gymnasium's."""

    observation_space = type(
        "Box", (), {"low": np.full(4, -9.0), "high": np.full(4, 1e6), "dtype": float}
    )()
    action_space = type("Discrete", (), {"n": 3})()

    def __init__(self, env_index):
        self.inner = envs.Counter(env_index)

    def reset(self):
        return self.inner.reset()[0]

    def step(self, action):
        observation, reward, terminated, truncated, _ = self.inner.step(action)
        return observation, reward, terminated or truncated, {"TimeLimit.truncated": truncated}


class Spaceless(OldCounter):
    observation_space = action_space = None


@pytest.mark.parametrize(("env", "settings"), [(OldCounter, {}), (Spaceless, {"num_actions": 3})])
def test_an_env_with_the_old_api_gives_the_same_transitions(make_learner, env, settings):
    with make_learner(env, Uniform, **settings) as learner:
        assert_exact(take(learner, 20))
    assert learner.agent.action_space == spaces.Discrete(3)


def test_without_a_space_a_dict_of_arrays_is_part_of_the_observation():
    class Pair(Spaceless):
        def reset(self):
            return np.zeros(2), {"map": np.zeros(3)}

    assert EnvFactory(Pair).make(0, 0, 1).observation_space[1]["map"].shape == (3,)


def test_num_actions_takes_the_first_ones_and_no_more_than_there_are(make_learner):
    with make_learner(envs.Counter, num_actions=2) as learner:
        assert torchbeast.Rollout.cat(take(learner, 9)).action.unique().tolist() == [0, 1]
    with pytest.raises(torchbeast.UsageError, match=r"--num_actions is 4, .* Discrete\(3\)"):
        make_learner(envs.Counter, num_actions=4)


def test_a_drawn_atari_game_looks_like_the_vector_env():
    drawn = EnvFactory("PongNoFrameskip-v4", {"render_mode": "rgb_array"}).make(0, 0, 1)
    native = EnvFactory("PongNoFrameskip-v4").make(0, 0, 1)
    drawn.reset(seed=0), native.reset(seed=0)
    for _ in range(20):
        ours, theirs = drawn.step(0)[0], native.step(np.zeros(1, int))[0][0]
    assert drawn.render().shape == (210, 160, 3)
    # The ball and a paddle may be elsewhere, since the numbers of no-ops differ.
    assert (abs(ours.astype(int) - theirs) > 1).mean() < 0.02
