"""A server that follows docs/protocol.md, with nothing of torchbeast but the generated stubs.

Its env shows 0 or 1, and ends with a reward of 1 if the action repeats that.
"""

import random
import struct
from concurrent.futures import ThreadPoolExecutor

import grpc

from torchbeast.protocol import batched_env_pb2 as wire
from torchbeast.protocol import batched_env_pb2_grpc as service


def array(code, values):
    data = struct.pack(f"<{len(values)}{code}", *values)
    return data + bytes(-len(data) % 8)


def block(rewards, first, terminated, observations):
    count = len(rewards)
    flags = (array("B", [flag] * count) for flag in (first, terminated, False))
    return array("f", rewards) + b"".join(flags) + array("q", observations)


class Server(service.BatchedEnvServicer):
    def Describe(self, request, context):
        return wire.Description(env="Repeat")

    def Group(self, requests, context):
        hello = next(requests).hello
        coin = wire.Space(discrete=wire.Space.Discrete(n=2))
        yield wire.Reply(welcome=wire.Welcome(version=1, observation_space=coin, action_space=coin))
        streams, count = [random.Random(seed) for seed in hello.seeds], len(hello.seeds)
        while True:
            cues = [stream.randrange(2) for stream in streams]
            yield wire.Reply(steps=block([0] * count, True, False, cues))
            actions = struct.unpack(f"<{count}q", next(requests).actions)
            rewards = [float(action == cue) for action, cue in zip(actions, cues, strict=True)]
            episodes = array("I", [1, count]) + array("I", range(count))
            episodes += array("d", rewards) + array("q", [1] * count)
            yield wire.Reply(steps=block(rewards, False, True, cues) + episodes)
            next(requests)  # The action after an end is ignored.


if __name__ == "__main__":
    server = grpc.server(ThreadPoolExecutor(8))
    service.add_BatchedEnvServicer_to_server(Server(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(f"127.0.0.1:{port}", flush=True)
    server.wait_for_termination()
