"""The 2019 protocol's bytes, put together by hand, and a server that sends them."""

import contextlib
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import grpc

METHOD = "/rpcenv.RPCEnvServer/StreamingEnv"


def varint(number):
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number // 128)


def nested(field, data):
    return varint(8 * field + 2) + varint(len(data)) + data


def array(dtype, shape, data):
    """An ArrayNest of one array."""
    sizes = nested(2, b"".join(map(varint, shape))) if shape else b""
    return nested(1, b"\x08" + varint(dtype) + sizes + nested(3, data))


def vector(*nests):
    return b"".join(nested(2, nest) for nest in nests)


def mapping(key, nest):
    return nested(3, nested(1, key.encode()) + nested(2, nest))


def action(choice):
    return nested(2, array(7, [], struct.pack("<q", choice)))


def step(observation, reward, done, episode_step, episode_return):
    reward, total = struct.pack("<f", reward), struct.pack("<f", episode_return)
    flags = b"\x18" + varint(done) + b"\x20" + varint(episode_step)
    return nested(1, observation) + b"\x15" + reward + flags + b"\x2d" + total


def floats(*values):
    return array(11, [len(values)], struct.pack(f"<{len(values)}f", *values))


@contextlib.contextmanager
def raw_server(handle):
    server = grpc.server(ThreadPoolExecutor(64))
    handlers = {"StreamingEnv": grpc.stream_stream_rpc_method_handler(handle)}
    service = grpc.method_handlers_generic_handler("rpcenv.RPCEnvServer", handlers)
    server.add_generic_rpc_handlers([service])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(None).wait()


def counter(requests, context):
    """Observes (steps so far, last action). Episodes have three steps, which pay 1, 2 and 3."""
    yield step(floats(0, 0), 0, True, 0, 0)
    choices = {action(choice): choice for choice in range(6)}
    for count, request in enumerate(requests):
        t = count % 3 + 1
        yield step(floats(count + 1, choices[request]), t, t == 3, t, sum(range(t + 1)))


def noting_half_closes(ends):
    """A `counter` that appends to `ends` when its client ends a stream as the protocol says."""

    def serve(requests, context):
        yield from counter(requests, context)
        time.sleep(0.05)  # A cancellation would have arrived by now.
        ends.append(context.is_active())

    return serve


def talk(address, requests):
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        return list(channel.stream_stream(METHOD)(iter(requests), timeout=60, wait_for_ready=True))
