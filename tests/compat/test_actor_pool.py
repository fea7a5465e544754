"""libtorchbeast's ActorPool and Server."""

import contextlib
import struct
from concurrent.futures import ThreadPoolExecutor

import grpc
import libtorchbeast
import numpy as np
import pytest
import torch
from support import envs
from support.commands import free_port, wait_until

from compat import wire


@contextlib.contextmanager
def acting(addresses, infer, length=4):
    queue = libtorchbeast.BatchingQueue(maximum_batch_size=1, maximum_queue_size=1)
    batcher = libtorchbeast.DynamicBatcher()
    pool = libtorchbeast.ActorPool(
        unroll_length=length,
        learner_queue=queue,
        inference_batcher=batcher,
        env_server_addresses=addresses,
        initial_agent_state=torch.zeros(1, 1),
    )
    with ThreadPoolExecutor(2) as threads:
        threads.submit(lambda: [b.set_outputs(infer(*b.get_inputs())) for b in batcher])
        try:
            yield pool, queue, threads.submit(pool.run)
        finally:
            batcher.close(), queue.close()


def echo(env, state):
    """Acts on, and keeps, the count that it sees. Its state counts its calls."""
    count = env[0][..., 0].contiguous()
    return (count.long() % 6, count), state + 1


def test_a_row_holds_the_answer_to_the_row_before_beside_its_result():
    with (
        wire.raw_server(wire.counter) as address,
        acting([address], echo) as (pool, queue, running),
    ):
        rollouts = [next(queue) for _ in range(2)]
        wait_until(lambda: pool.count() == 12)
    assert running.result(60) is None
    ((env, (action, seen)), state), ((later_env, (_, later_seen)), later_state) = rollouts
    frame, *rest = (leaf[:, 0].tolist() for leaf in env)
    assert frame == [[0, 0], [1, 0], [2, 1], [3, 2], [4, 3]]
    assert rest == [
        [0, 1, 2, 3, 1],
        [True, False, False, True, False],
        [0, 1, 2, 3, 1],
        [0, 1, 3, 6, 1],
    ]
    assert [leaf.dtype for leaf in env[1:]] == [
        torch.float32,
        torch.bool,
        torch.int32,
        torch.float32,
    ]
    assert action[:, 0].tolist() == seen[:, 0].tolist() == [0, 0, 1, 2, 3]
    assert (later_env[0][0].tolist(), later_seen[:, 0].tolist()) == ([[4, 3]], [3, 4, 5, 6, 7])
    # The first answer's state is dropped, and none is reset at an end.
    assert (state.item(), later_state.item()) == (0, 4)


def test_an_actor_ends_its_stream_by_half_closing(monkeypatch):
    monkeypatch.setattr("torchbeast.protocol.rpcenv.GOODBYE_SECONDS", 60)
    with (
        wire.raw_server(wire.noting_half_closes(ends := [])) as address,
        acting([address], echo) as (_, queue, _),
    ):
        next(queue)
    assert ends == [True]


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (lambda x: x, "Expected agent output to be tuple"),
        (lambda x: (x,), r"Expected agent output to be \(\(action, ...\), new_state\)"),
        (lambda x: (x, x), r"Expected first entry of agent output to be a \(action, ...\) tuple"),
        (lambda x: ((torch.ones(1, 1, 2, 2).mT,), x), "Cannot convert non-contiguous tensor"),
        (lambda x: ((x.bfloat16(),), x), "Got unsupported ScalarType"),
    ],
)
def test_a_bad_answer_is_an_error(answer, words):
    with (
        wire.raw_server(wire.counter) as address,
        acting([address], lambda env, state: answer(state)) as (_, _, running),
        pytest.raises(ValueError, match=words),
    ):
        running.result(60)


@contextlib.contextmanager
def old_server(env_class):
    server = libtorchbeast.Server(env_class, server_address=(address := f"127.0.0.1:{free_port()}"))
    with pytest.raises(RuntimeError, match="Server not running"):
        server.stop()
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(server.run)
        with contextlib.suppress(grpc.RpcError):
            wire.talk(address, [])
        try:
            with pytest.raises(RuntimeError, match="Server already running"):
                server.run()
            yield address
        finally:
            server.stop()
        running.result(60)


class Mirror:
    def reset(self):
        return [np.arange(4, dtype=np.uint8).reshape(2, 2).T, {"k": np.array(True)}]

    def step(self, action):
        return action, 1.5, isinstance(action, dict), "ignored", "too"


def test_the_servers_bytes(capsys):
    first = wire.vector(
        wire.array(2, [2, 2], b"\0\2\1\3"), wire.mapping("k", wire.array(0, [], b"\1"))
    )
    half = wire.array(23, [1], struct.pack("<e", 0.5))
    actions = [wire.nested(2, nest) for nest in (half, wire.mapping("end", half), half)]
    with old_server(Mirror) as address:
        assert wire.talk(address, actions) == [
            wire.step(first, 0, True, 0, 0),
            wire.step(half, 1.5, False, 1, 1.5),
            wire.step(first, 1.5, True, 2, 3),
            wire.step(half, 1.5, False, 1, 1.5),
        ]
    assert f"Server listening on {address}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("method", "result", "kind", "words"),
    [
        ("__init__", lambda *_: 1 / 0, ConnectionError, "(?s)Initial read failed.*ZeroDivision"),
        ("reset", lambda _: 7, ConnectionError, "(?s)Initial read failed.*NumPy array"),
        ("reset", lambda _: (np.zeros(2), ()), ValueError, "ArrayNest proto contained no data"),
        ("step", lambda *_: 1 / 0, ConnectionError, "(?s)^Read failed.*ZeroDivision"),
    ],
)
def test_a_failing_env_ends_its_stream_and_the_pool_at_once(method, result, kind, words):
    broken = type("Broken", (), {"reset": lambda _: np.zeros(2, np.float32), method: result})
    with (
        old_server(broken) as address,
        wire.raw_server(wire.counter) as healthy,
        acting([healthy, address], echo) as (_, _, running),
        pytest.raises(kind, match=words),
    ):
        running.result(60)


def test_waiting_for_a_server_ends_with_a_close_or_a_deadline(monkeypatch, tmp_path):
    with acting([f"unix:{tmp_path}/none"], echo) as (_, _, running):
        pass
    assert running.result(60) is None
    monkeypatch.setattr("torchbeast.compat.actor_pool.CONNECT_SECONDS", 0.1)
    with acting([f"unix:{tmp_path}/none"], echo) as (_, _, running):
        assert str(running.exception(60)) == "WaitForConnected timed out."
    with pytest.raises(TypeError):
        libtorchbeast.ActorPool(1, None, None, [], ())
    with pytest.raises(ValueError, match="Cannot listen"):
        libtorchbeast.Server(Mirror, f"unix:{tmp_path}/no/folder").run()


def test_a_close_during_the_very_first_inference_is_raised():
    queue, batcher = libtorchbeast.BatchingQueue(), libtorchbeast.DynamicBatcher()
    batcher.close()
    with wire.raw_server(wire.counter) as address, pytest.raises(libtorchbeast.ClosedBatchingQueue):
        libtorchbeast.ActorPool(1, queue, batcher, [address], ()).run()


def test_a_grpc_error_of_the_env_itself_ends_the_stream_with_its_text():
    def connect():
        raise grpc.RpcError("the simulator is down")

    with old_server(connect) as address, pytest.raises(grpc.RpcError, match="simulator is down"):
        wire.talk(address, [])


def test_a_server_takes_an_env_of_todays_api():
    with old_server(lambda: envs.Counter(length=1)) as address:
        action = wire.nested(2, wire.array(7, [], struct.pack("<q", 2)))
        first, second = (wire.array(11, [4], struct.pack("<4f", 0, n, 0, 0)) for n in range(2))
        assert wire.talk(address, [action]) == [
            wire.step(first, 0, True, 0, 0),
            wire.step(second, 1, True, 1, 1),
        ]
