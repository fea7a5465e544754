"""One suite for all four links."""

import os
import socket
import threading

import psutil
import pytest
import torch
from support import envs
from support.agents import Tallying, Uniform
from support.checks import assert_exact, take, take_until_each_env_has
from support.commands import needs_native_grpc

import torchbeast
from torchbeast.acting.connections import GrpcioConnection, SharedMemoryConnection
from torchbeast.envs import batched_env_pb2 as wire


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


def test_carries_replies_over_grpcs_default_limit(linked):
    shape = (3, 1500, 1000)
    settings = {"num_actors": 1, "batch_size": 1, "unroll_length": 2}
    with linked(lambda: envs.Frames(shape=shape), **settings) as learner:
        (rollout,) = take(learner, 1)
    twin = envs.Frames(shape=shape)
    for frame in rollout.steps.observation[:, 0]:
        assert torch.equal(frame, torch.from_numpy(twin.reset()[0]))


@pytest.mark.parametrize("where", ["constructor", "reset", "step"])
def test_reports_the_envs_traceback(linked, where):
    with (
        pytest.raises(torchbeast.EnvError) as caught,
        linked(envs.in_mode("single", envs.Faulty, where=where)) as learner,
    ):
        take(learner, 1)
    assert f"{where}:\nTraceback" in str(caught.value)
    assert "in fail_in" in str(caught.value)
    assert str(caught.value).endswith(f"ZeroDivisionError: boom in {where} ☃")


def test_reports_a_dead_server(link, linked):
    if link == "in-process":
        pytest.skip("it has no server")
    with (
        linked(envs.in_mode("single", envs.Faulty, where="exit")) as learner,
        pytest.raises(torchbeast.EnvError, match=r"on local server \d+: the server has gone"),
    ):
        list(learner.rollouts())


def test_only_an_in_process_env_may_outlast_the_step_timeout(link, linked):
    settings = {"num_actors": 1, "batch_size": 1, "unroll_length": 1, "step_timeout": 0.2}
    with linked(lambda: envs.Counter(delay=0.8), **settings) as learner:
        if link == "in-process":
            assert_exact(take(learner, 1))
        else:
            with pytest.raises(torchbeast.EnvError, match=r"within 0.2 s; raise --step_timeout"):
                list(learner.rollouts())


def test_builds_steps_and_closes_each_env_on_one_thread(link, linked, tmp_path):
    with linked(envs.Witness, env_kwargs={"folder": str(tmp_path)}) as learner:
        take_until_each_env_has(learner, 1)
    for index in range(4):
        notes = [line.split() for line in (tmp_path / str(index)).read_text().splitlines()]
        assert [note[0] for note in notes] == ["built", "stepped", "closed"]
        ((pid, _thread, _, has_torch),) = {tuple(note[1:]) for note in notes}
        assert (int(pid) == os.getpid()) == (has_torch == "True") == (link == "in-process")


def test_leaves_no_process_thread_or_shared_memory(linked):
    with linked(envs.Counter) as learner:
        take(learner, 3)
    assert psutil.Process().children() == []
    assert not [t for t in threading.enumerate() if t.name.startswith("torchbeast")]
    assert not [m for m in psutil.Process().memory_maps() if "memfd:torchbeast" in m.path]


@pytest.mark.parametrize("kind", ["shared memory", "grpcio"])
def test_a_connection_may_be_closed_before_its_server_listens(kind, tmp_path):
    address = f"unix:{tmp_path}/unused"
    ours, theirs = socket.socketpair()
    with ours, theirs:
        connection = (
            GrpcioConnection(address)
            if kind == "grpcio"
            else SharedMemoryConnection(address, 0, -1, ours)
        )
        connection.open(wire.Hello(), wait_for_server=connection.close)
        assert isinstance(connection.greeting.exception(timeout=60), torchbeast.EnvError)
