"""The server against bytes put together by hand from docs/protocol.md."""

import contextlib
import functools
import queue
import re
import struct
import subprocess

import grpc
import pytest
from fuzz.messages import SEEDS, feed
from hypothesis import given
from hypothesis import strategies as st
from support import envs
from support.agents import Uniform
from support.checks import assert_exact, take
from support.commands import started
from support.serving import SeeingSteps, serving

import torchbeast
from torchbeast.fleet.dialing import ServerFault
from torchbeast.fleet.handshake import read_welcome
from torchbeast.protocol import batched_env_pb2 as wire
from torchbeast.protocol import batched_env_pb2_grpc as service
from torchbeast.protocol import messages


@pytest.fixture
def channel():
    with (
        serving(envs.in_mode("same_step", length=1)) as address,
        grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        yield channel


@pytest.fixture
def stub(channel):
    return service.BatchedEnvStub(channel)


def hello(**changes):
    return wire.Request(
        hello=wire.Hello(**{"version": 1, "env_indices": [5], "seeds": [0]} | changes)
    )


def test_the_bytes_of_a_step_that_ends_and_resets(stub):
    requests = [hello(), wire.Request(actions=struct.pack("<q", 2))]
    welcome, reset, step = stub.Group(iter(requests), timeout=60)
    assert welcome.welcome.action_space.discrete.n == 3
    block = struct.Struct("<f4x?7x?7x?7x4f")
    assert reset.steps == block.pack(0, True, False, False, 5, 0, 0, 0)
    assert step.steps == (
        block.pack(1, True, True, False, 5, 1, 0, 0)
        + struct.pack("<III4xdq", 1, 1, 0, 1.0, 1)
        + struct.pack("<III4x4f", 2, 1, 0, 5, 0, 1, 2)
    )


def test_a_newer_learner_is_offered_this_version_without_unknown_features(stub):
    reply, _ = stub.Group(iter([hello(version=99, features=["future"])]), timeout=60)
    assert (reply.welcome.version, list(reply.welcome.features)) == (1, [])


@pytest.mark.parametrize(
    ("requests", "words"),
    [
        ([hello(version=0)], "protocol version"),
        ([wire.Request(actions=b"")], "must open with a hello"),
        ([hello(seeds=[])], "one seed for each env"),
        ([hello(env_indices=range(2**16 + 1))], "1 to 65536 envs"),
        ([hello(shared_memory_slot=0)], "Only the learner that started"),
        ([hello(), hello()], "takes only actions"),
        ([hello(), wire.Request(actions=b"abc")], "3 bytes of actions, not 8"),
        ([hello(), wire.Request(actions=struct.pack("<q", 3))], "chose action 3"),
    ],
)
def test_a_bad_request_ends_its_own_stream_only(stub, requests, words):
    others = queue.SimpleQueue()
    others.put(hello())
    other_stream = stub.Group(iter(others.get, None), timeout=60)
    *_, last = stub.Group(iter(requests), timeout=60)
    assert words in last.fault.message
    others.put(wire.Request(actions=bytes(8)))
    others.put(None)
    assert [reply.WhichOneof("kind") for reply in other_stream] == ["welcome", "steps", "steps"]


def tampering(change):
    class Tampering(SeeingSteps):
        def Group(self, requests, context):
            with contextlib.suppress(grpc.RpcError):
                for reply in super().Group(requests, context):
                    change(reply)
                    yield reply

    return Tampering


def test_a_learner_refuses_a_version_that_it_does_not_speak(make_learner):
    def from_the_future(reply):
        if reply.HasField("welcome"):
            reply.welcome.version = messages.VERSION + 1

    with (
        serving(envs.Counter, tampering(from_the_future)) as address,
        pytest.raises(torchbeast.UsageError, match="version 2 and this learner 1"),
    ):
        make_learner(None, env_servers=address, num_servers=None)


@pytest.mark.parametrize("native", ["AUTO", "OFF"])
@pytest.mark.parametrize(
    ("bad_reply", "words"),
    [
        (wire.Reply(steps=bytes(24)).SerializeToString(), "it is cut short"),
        (wire.Reply(steps=bytes(48) + b"\x09" + bytes(7)).SerializeToString(), "unknown kind 9"),
        (wire.Reply(welcome=wire.Welcome()).SerializeToString(), "it holds no steps"),
        (b"\xff\xff", "it is no Reply"),
        (bytes(2**21), "larger than max"),
    ],
    ids=["short", "event", "kind", "bytes", "size"],
)
def test_a_bad_reply_ends_that_servers_streams_only(
    make_learner, monkeypatch, native, bad_reply, words
):
    monkeypatch.setenv("TORCHBEAST_NATIVE_GRPC", native)
    monkeypatch.setattr(messages, "MAX_REPLY_BYTES", 2**19)

    class Garbling(SeeingSteps):
        def __init__(self, *arguments):
            with monkeypatch.context() as patch:
                patch.setattr(wire.Reply, "SerializeToString", self.serialize)
                super().__init__(*arguments)

        def serialize(self, reply, real=wire.Reply.SerializeToString):
            return bad_reply if reply.HasField("steps") else real(reply)

    settings = {"num_servers": None, "num_actors": 2}
    with (
        serving(envs.Counter) as counters,
        serving(envs.Counter, Garbling) as bad,
        make_learner(None, Uniform, env_servers=[counters, bad], **settings) as learner,
    ):
        log = learner.run_dir / "out.log"
        rollouts = []
        while f"Lost server {bad}" not in log.read_text():
            rollouts += take(learner, 1)
    assert words in log.read_text()
    assert list(assert_exact(rollouts)) == [0]


def test_an_odd_server_is_refused_and_both_spaces_are_shown(make_learner):
    def make(env_index, is_odd=False):
        return envs.Cue() if is_odd else envs.Counter(env_index)

    with (
        serving(functools.partial(make, is_odd=True)) as odd,
        serving(functools.partial(make)) as one,
        serving(functools.partial(make)) as two,
        make_learner(None, env_servers=[odd, one, two], num_servers=None, num_actors=6) as learner,
    ):
        assert set(assert_exact(take(learner, 20))) <= {2, 3, 4, 5}
    words = rf"without server {odd}.* on server {one} have \(Box.* on server {odd} have \(Discrete"
    assert re.search(words, (learner.run_dir / "out.log").read_text())


def test_local_envs_with_different_spaces_are_refused(make_learner):
    with pytest.raises(torchbeast.UsageError, match=r"have \(Box.* have \(Discrete"):
        make_learner(
            lambda env_index: envs.Counter() if env_index < 2 else envs.Cue(), num_servers=1
        )


def nested(depth):
    return wire.Space(
        tuple={"spaces": [nested(depth - 1)]} if depth else None,
        discrete=None if depth else {"n": 2},
    )


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"observation_space": nested(31)}, "nested over 30 deep"),
        ({"observation_space": {"multi_binary": {"shape": [2**31, 4]}}}, "would not fit a message"),
        ({"observation_space": {"box": {"dtype": "object"}}}, "cannot hold 'object'"),
        ({"action_space": {"discrete": {"n": 0}}}, "malformed"),
        ({"frame_stacks": [{"leaf": 0, "axis": 0}]}, "no frames along axis 0"),
    ],
)
def test_a_malformed_welcome_is_refused(changes, words):
    fields = {"version": 1, "observation_space": nested(30), "action_space": nested(0)}
    assert read_welcome(wire.Reply(welcome=fields), [])[1] == []
    with pytest.raises(ServerFault, match=words):
        read_welcome(wire.Reply(welcome=fields | changes), [])


@pytest.mark.parametrize(("size", "code"), [(2, "INTERNAL"), (2**28 + 2**21, "RESOURCE_EXHAUSTED")])
def test_bytes_that_are_no_request_end_their_stream_with_a_status(channel, stub, size, code):
    call = channel.stream_stream("/torchbeast.wire.BatchedEnv/Group")
    with pytest.raises(grpc.RpcError) as caught:
        list(call(iter([b"\xff" * size]), timeout=60))
    assert caught.value.code().name == code
    assert len(list(stub.Group(iter([hello()]), timeout=60))) == 2


def test_a_server_refuses_streams_past_its_limit_and_still_answers(stub, monkeypatch):
    monkeypatch.setattr(messages, "MAX_GROUPS_PER_SERVER", 3)
    requests = [queue.SimpleQueue() for _ in range(3)]
    streams = [stub.Group(iter(waiting.get, None), timeout=60) for waiting in requests]
    for waiting, stream in zip(requests, streams, strict=True):
        waiting.put(hello())
        assert next(stream).HasField("welcome")
    with pytest.raises(grpc.RpcError, match="limit of 3 streams"):
        next(stub.Group(iter([hello()]), timeout=60))
    assert stub.Describe(wire.DescribeRequest(), timeout=60).env
    for waiting, stream in zip(requests, streams, strict=True):
        waiting.put(None)
        list(stream)


def test_a_stream_that_never_says_hello_is_ended(stub, monkeypatch):
    monkeypatch.setattr("torchbeast.server.grpc_server.HELLO_SECONDS", 0.1)
    silence = queue.SimpleQueue()
    with pytest.raises(grpc.RpcError, match="CANCELLED"):
        list(stub.Group(iter(silence.get, None), timeout=60))
    silence.put(None)


@given(st.binary(max_size=300), st.integers(0, 99))
def test_the_fuzzers_harness_survives_mutations_of_its_seeds(noise, position):
    for seed in SEEDS:
        feed(seed[:position] + noise[:2] + seed[position + len(noise[:2]) :] + noise[2:])


def test_a_server_written_from_the_docs_alone_trains_a_learner(small):
    with started("python", "support/foreign_server.py", stdout=subprocess.PIPE) as server:
        address = server.stdout.readline().strip()
        settings = {"num_actors": 32, "batch_size": 32, "unroll_length": 8, "num_servers": None}
        result = torchbeast.train(
            env_servers=address, learning_rate=0.01, total_steps=30_000, **small | settings
        )
    assert result.metrics["mean_return_100"] > 0.9  # Chance is 0.5.
    assert result.metrics["server_faults"] == 0
