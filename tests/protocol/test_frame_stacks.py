"""Stacked frames cross the network once, and arrive bit for bit."""

import collections
import contextlib

import grpc
import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from support import envs
from support.agents import Uniform
from support.checks import take
from support.serving import SeeingSteps, serving

import torchbeast


class Film(gymnasium.Env):
    """A stack of any bits, with a leaf that only has the shape of one."""

    action_space = spaces.Discrete(2)

    def __init__(self, env_index, axis):
        self.axis, self.random = axis, np.random.default_rng(env_index)
        shape = (4, 41, 43) if axis == 0 else (41, 43, 4)
        self.observation_space = spaces.Dict(
            colour=spaces.Box(0, 255, (3, 9, 11), np.uint8),
            stack=spaces.Box(-1, 1, shape, np.float32),
        )

    def frame(self):
        # 0.0 and -0.0 are equal, but their bits are not.
        return self.random.choice(np.float32([0.0, -0.0, 0.5]), (41, 43))

    def reset(self, *, seed=None, options=None):
        self.frames = collections.deque([self.frame()] * 4, 4)
        return self.observe(), {}

    def step(self, action):
        self.frames.append(self.frame())
        if self.random.random() < 0.02:
            self.frames[0] = np.where(self.frames[0] == 0, -self.frames[0], self.frames[0])
        return self.observe(), 0.0, self.random.random() < 0.02, False, {}

    def observe(self):
        colour = self.random.integers(256, size=(3, 9, 11), dtype=np.uint8)
        return {"colour": colour, "stack": np.stack(self.frames, self.axis)}


@pytest.fixture
def compare(make_learner):
    """Runs an env here and on a server. Returns both rollouts, and the server's mean reply."""

    def compare(env):
        sizes = []

        class Measuring(SeeingSteps):
            def Group(self, requests, context):
                with contextlib.suppress(grpc.RpcError):
                    for reply in super().Group(requests, context):
                        sizes.extend([len(reply.steps)] * reply.HasField("steps"))
                        yield reply

        settings = {"num_actors": 16, "batch_size": 16, "unroll_length": 30, "deterministic": True}
        with make_learner(env, Uniform, **settings) as learner:
            here = torchbeast.Rollout.cat(take(learner, 3))
        with (
            serving(env, Measuring) as address,
            make_learner(
                None, Uniform, env_servers=address, num_servers=None, **settings
            ) as learner,
        ):
            there = torchbeast.Rollout.cat(take(learner, 3))
        return here.steps.observation, there.steps.observation, np.mean(sizes) / 2

    return compare


@pytest.mark.parametrize(
    ("axis", "native", "mode"), [(-1, "AUTO", "same_step"), (0, "OFF", "single")]
)
def test_any_stack_arrives_bit_for_bit(compare, monkeypatch, axis, native, mode):
    monkeypatch.setenv("TORCHBEAST_NATIVE_GRPC", native)
    here, there, bytes_a_step = compare(envs.in_mode(mode, Film, axis=axis))
    for key in here:
        assert here[key].numpy().tobytes() == there[key].numpy().tobytes()
    assert bytes_a_step < 0.35 * here["stack"][0, 0].nbytes


@pytest.mark.slow
def test_pong_sends_one_frame_a_step(compare):
    here, there, bytes_a_step = compare("ALE/Pong-v5")
    assert torch.equal(here, there)
    assert not torch.equal(here[0], here[-1])
    assert bytes_a_step < 1.1 * 84 * 84
