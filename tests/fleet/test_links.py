"""One suite for all four links."""

import os
import re
import threading

import numpy as np
import psutil
import pytest
import torch
from gymnasium import spaces
from support import envs
from support.agents import Tallying, Uniform
from support.checks import assert_exact, take, take_until_each_env_has
from support.commands import needs_native_grpc
from support.traced import Ledger, Traced

import torchbeast


@pytest.fixture(
    params=[
        "shared memory",
        pytest.param("native gRPC", marks=needs_native_grpc),
        "grpcio",
        "in-process",
    ]
)
def link(request, monkeypatch):
    monkeypatch.setenv("TORCHBEAST_NATIVE_GRPC", "ON" if "native" in request.param else "OFF")
    return request.param


@pytest.fixture
def linked(link, make_learner):
    def make(env, agent=Uniform, **settings):
        transport = "grpc" if "grpc" in link.lower() else "auto"
        num_servers = 0 if link == "in-process" else 1
        learner = make_learner(env, agent, transport=transport, num_servers=num_servers, **settings)
        assert f"link {link}." in (learner.run_dir / "out.log").read_text()
        return learner

    return make


@pytest.mark.parametrize("mode", ["single", "same_step"])
def test_carries_every_transition_once_and_in_order(linked, mode):
    with linked(envs.in_mode(mode, length=0), num_actors=5) as learner:
        rollouts = take_until_each_env_has(learner, 20)
    assert sorted(assert_exact(rollouts, length=0)) == [0, 1, 2, 3, 4]


def test_carries_nests_and_offsets_only_the_envs_copy_of_an_action(linked):
    with linked(envs.in_mode("same_step", envs.Nested), Tallying) as learner:
        assert learner.agent.observation_space["a"] == envs.Nested.observation_space["a"]
        rollout = torchbeast.Rollout.cat(take(learner, 10))
    counter, (discrete, image) = rollout.steps.observation["z"], rollout.steps.observation["a"]
    t = counter[..., 2]
    assert torch.equal(discrete, t.long() - 1)
    assert torch.equal(image, t.byte()[..., None, None].expand(-1, -1, 3, 1))
    assert set(rollout.action.flatten().tolist()) == {0, 1, 2}
    assert torch.equal(counter[1:, :, 3][rollout.valid], rollout.action[rollout.valid] - 1.0)


@pytest.mark.slow
def test_carries_replies_over_grpcs_default_limit(linked):
    shape = (3, 1500, 1000)
    settings = {"num_actors": 1, "batch_size": 1, "unroll_length": 2}
    with linked(lambda: envs.Frames(shape=shape), **settings) as learner:
        (rollout,) = take(learner, 1)
    twin = envs.Frames(shape=shape)
    for frame in rollout.steps.observation[:, 0]:
        assert torch.equal(frame, torch.from_numpy(twin.reset()[0]))


@pytest.mark.slow
@pytest.mark.parametrize("where", ["constructor", "reset", "step"])
def test_a_fault_that_repeats_ends_the_run_with_the_envs_traceback(linked, where):
    with (
        pytest.raises(torchbeast.EnvError) as caught,
        linked(envs.in_mode("single", envs.Faulty, where=where)) as learner,
    ):
        list(learner.rollouts())
    assert f"{where}:\nTraceback" in str(caught.value)
    assert "in fail_in" in str(caught.value)
    assert str(caught.value).endswith(f"ZeroDivisionError: boom in {where} ☃")


@pytest.mark.slow
def test_a_server_that_keeps_dying_ends_the_run(link, linked):
    if link == "in-process":
        pytest.skip("it has no server")
    with (
        linked(envs.in_mode("single", envs.Faulty, where="exit")) as learner,
        pytest.raises(torchbeast.EnvError, match=r"local server \d+: .* exited with status 1"),
    ):
        list(learner.rollouts())


@pytest.mark.slow
def test_only_an_in_process_env_may_outlast_the_step_timeout(link, linked):
    settings = {"num_actors": 1, "batch_size": 1, "unroll_length": 1, "step_timeout": 0.2}
    with linked(lambda: envs.Counter(delay=3), **settings) as learner:
        if link == "in-process":
            assert_exact(take(learner, 1))
        else:
            (rollout,) = take(learner, 1)
            assert not rollout.valid.any()
            assert "within 0.2 s; raise --step_timeout" in (learner.run_dir / "out.log").read_text()


def test_builds_steps_and_closes_each_env_on_one_thread(link, linked, tmp_path):
    with linked(envs.Witness, env_kwargs={"folder": str(tmp_path)}) as learner:
        take_until_each_env_has(learner, 1)
    for index in range(4):
        notes = [line.split() for line in (tmp_path / str(index)).read_text().splitlines()]
        assert [note[0] for note in notes] == ["built", "stepped", "closed"]
        ((pid, _thread, _, has_torch),) = {tuple(note[1:]) for note in notes}
        assert (int(pid) == os.getpid()) == (has_torch == "True") == (link == "in-process")


def test_leaves_no_process_thread_or_shared_memory(linked, children):
    with linked(envs.Counter) as learner:
        take(learner, 3)
    assert children() == []
    assert not [t for t in threading.enumerate() if t.name.startswith("torchbeast")]
    assert not [m for m in psutil.Process().memory_maps() if "memfd:torchbeast" in m.path]


@pytest.mark.slow
def test_carries_actions_over_grpcs_default_limit(linked):
    class Echo(envs.Counter):
        observation_space = action_space = spaces.Box(-9, 9, (2_000_000,))

        def reset(self, **_):
            return np.zeros(2_000_000), {}

        def step(self, action):
            return action, 0, False, False, {}

    class Noisy(torchbeast.Agent):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.unused = torch.nn.Parameter(torch.zeros(1))

        def act(self, step, state):
            return (torch.rand_like(step.observation), torch.zeros_like(step.reward), ()), state

    with linked(Echo, Noisy, num_actors=1, batch_size=1, unroll_length=2) as learner:
        (rollout,) = take(learner, 1)
    assert rollout.action.std() > 0.2
    assert torch.equal(rollout.steps.observation[1:], rollout.action)


def test_carries_a_replacement_with_its_traceback(linked, tmp_path):
    ledger = Ledger()
    (tmp_path / "2").write_text("step")
    with linked(Traced, env_kwargs={"cues": str(tmp_path)}) as learner:
        ledger.follow(learner, lambda: ledger.has_stepped([2], lives=2))
    words = r"(?s)Replaced env 2 .* failed in step:\nTraceback.*ZeroDivisionError: boom in step ☃"
    assert re.search(words, (learner.run_dir / "out.log").read_text())
    assert (learner.metrics["env_faults"], learner.metrics["server_faults"]) == (1, 0)


def test_an_action_outside_the_space_ends_the_run_at_once(linked):
    class Wayward(Uniform):
        def act(self, step, state):
            (action, log_prob, extras), state = super().act(step, state)
            return (action + 3, log_prob, extras), state

    with (
        pytest.raises(torchbeast.UsageError, match="the agent chose action"),
        linked(envs.Counter, Wayward) as learner,
    ):
        take(learner, 1)
