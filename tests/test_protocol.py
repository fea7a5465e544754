"""The server against bytes put together by hand from docs/protocol.md."""

import contextlib
import queue
import struct

import grpc
import pytest
from support import envs

import torchbeast
from torchbeast.acting.connections import dial
from torchbeast.envs import batched_env_pb2 as wire
from torchbeast.envs import protocol
from torchbeast.envs.factory import EnvFactory
from torchbeast.envs.server import EnvServer


@contextlib.contextmanager
def serving(env, server_class=EnvServer):
    server = server_class(EnvFactory(env), "127.0.0.1:0")
    try:
        yield server.address
    finally:
        server.stop()


@pytest.fixture
def stub():
    with serving(envs.in_mode("same_step", length=1)) as address:
        channel, stub = dial(address)
        with channel:
            yield stub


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
    class Tampering(EnvServer):
        def Group(self, requests, context):
            with contextlib.suppress(grpc.RpcError):
                for reply in super().Group(requests, context):
                    change(reply)
                    yield reply

    return Tampering


def test_a_learner_refuses_a_version_that_it_does_not_speak(make_learner):
    def from_the_future(reply):
        if reply.HasField("welcome"):
            reply.welcome.version = protocol.VERSION + 1

    with (
        serving(envs.Counter, tampering(from_the_future)) as address,
        pytest.raises(torchbeast.UsageError, match="version 2 and this learner 1"),
    ):
        make_learner(None, env_servers=address, num_servers=None)


def test_a_learner_refuses_a_reply_that_is_cut_short(make_learner):
    def cut(reply):
        if reply.HasField("steps"):
            reply.steps = reply.steps[:-1]

    with (
        serving(envs.Counter, tampering(cut)) as address,
        make_learner(None, env_servers=address, num_servers=None) as learner,
        pytest.raises(torchbeast.EnvError, match=f"on {address}: .* it is cut short"),
    ):
        next(learner.rollouts())


def test_servers_with_different_spaces_are_refused(make_learner):
    with (
        serving(envs.Counter) as one,
        serving(envs.Cue) as other,
        pytest.raises(torchbeast.UsageError, match=rf"{one} have \(Box.*{other} have \(Discrete"),
    ):
        make_learner(None, env_servers=[one, other], num_servers=None)
