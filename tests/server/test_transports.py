"""A server answers alike on gRPC C++ and on grpcio, as a client of grpcio sees it."""

import contextlib
import os
import queue
import signal
import subprocess
import tempfile

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from support import envs
from support.commands import DEADLINE, needs_native_grpc, started, wait_until

from torchbeast.envs.factory import EnvFactory
from torchbeast.protocol import batched_env_pb2 as wire
from torchbeast.server.grpc_server import EnvServer

HELLO = wire.Request(hello=wire.Hello(version=1, env_indices=[0], seeds=[0])).SerializeToString()
ACTION = wire.Request(actions=bytes(8)).SerializeToString()


@pytest.fixture(params=[pytest.param("ON", marks=needs_native_grpc), "OFF"])
def server(request, monkeypatch):
    monkeypatch.setenv("TORCHBEAST_NATIVE_GRPC", request.param)
    server = EnvServer(EnvFactory(envs.Counter).pack(), "127.0.0.1:0")
    yield server
    server.stop()


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.address) as channel:
        yield channel


@contextlib.contextmanager
def stream(channel, *messages, requests=None):
    """Yields the replies. The stream stays open, unless a message is None."""
    requests = requests or queue.SimpleQueue()
    for message in messages:
        requests.put(message)
    call = channel.stream_stream("/torchbeast.wire.BatchedEnv/Group", None, wire.Reply.FromString)
    try:
        yield call(iter(requests.get, None), timeout=DEADLINE)
    finally:
        requests.put(None)


def kinds(replies, count):
    return [next(replies).WhichOneof("kind") for _ in range(count)]


def test_a_stream_goes_on_after_a_request_with_a_field_of_a_later_version(channel):
    with stream(channel, HELLO, ACTION, ACTION + b"\x78\x01", ACTION, None) as replies:
        assert [reply.WhichOneof("kind") for reply in replies] == ["welcome"] + ["steps"] * 4
        assert replies.code() == grpc.StatusCode.OK


def test_a_malformed_request_ends_its_stream_alone(channel):
    with stream(channel, HELLO, ACTION, ACTION[:-1]) as replies:
        assert kinds(replies, 3) == ["welcome", "steps", "steps"]
        assert replies.code() == grpc.StatusCode.INTERNAL
    with stream(channel, HELLO) as replies:
        assert kinds(replies, 2) == ["welcome", "steps"]
    with pytest.raises(grpc.RpcError) as caught:
        channel.unary_unary("/torchbeast.wire.BatchedEnv/Other")(b"", timeout=DEADLINE)
    assert caught.value.code() == grpc.StatusCode.UNIMPLEMENTED


def test_a_stream_that_is_cancelled_at_any_stage_frees_its_place(server, channel):
    for stage in range(5):
        with stream(channel, HELLO, *[ACTION] * 3) as replies:
            kinds(replies, stage)
            replies.cancel()
    wait_until(lambda: server._num_streams == 0)


def test_a_stream_that_has_lost_its_worker_never_gets_another_streams(server, channel):
    with stream(channel, HELLO, ACTION, requests=(requests := queue.SimpleQueue())) as old:
        kinds(old, 3)
        os.kill((forks := server._forks.process).pid, signal.SIGKILL)
        wait_until(lambda: forks.exit_status is not None)
        with contextlib.ExitStack() as others:
            for _ in range(4):
                kinds(others.enter_context(stream(channel, HELLO)), 2)
            requests.put(ACTION)
            assert kinds(old, 1) == ["fault"]


def test_a_stop_reaches_whoever_watches_its_health(server, channel):
    stub, request = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckRequest()
    states = stub.Watch(request, timeout=DEADLINE)
    assert next(states).status == health_pb2.HealthCheckResponse.SERVING
    server.stop()
    assert next(states).status == health_pb2.HealthCheckResponse.NOT_SERVING
    assert states.code() != grpc.StatusCode.OK


@pytest.mark.slow
def test_grpcio_exits_while_a_suspended_learner_is_owed_a_reply(monkeypatch):
    monkeypatch.setenv("TORCHBEAST_NATIVE_GRPC", "OFF")
    # Its window is wide, so that the reply is held up in the socket and not by flow control.
    learner = f"""import grpc, os, queue, signal, sys, time
options = ("grpc.max_receive_message_length", -1), ("grpc.http2.lookahead_bytes", 2**26)
channel = grpc.insecure_channel(sys.argv[1], options)
call = channel.stream_stream("/torchbeast.wire.BatchedEnv/Group")
(requests := queue.SimpleQueue()).put({HELLO})
replies = call(iter(requests.get, None))
next(replies), next(replies), requests.put({ACTION}), time.sleep(0.3)
print(flush=True)
os.kill(os.getpid(), signal.SIGSTOP)"""
    env = "--env", "support.envs:Bulky", "--env_kwargs", '{"delay": 1}'
    with tempfile.TemporaryDirectory() as folder:
        address = f"unix:{folder}/socket"
        with started("polybeast_env", "--address", address, *env, stdout=subprocess.PIPE) as server:
            server.stdout.readline()
            with started("python", "-c", learner, address, stdout=subprocess.PIPE) as client:
                assert client.stdout.readline()
                server.terminate()
                assert server.wait(DEADLINE) == 0
