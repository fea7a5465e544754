"""Feeds any bytes to the Python that reads a peer's. scripts/fuzz runs it under Atheris.

An even first byte makes the rest a server's welcome. An odd one makes it a learner's requests,
each after a byte that gives its length.
"""

import contextlib
import sys
import threading
from pathlib import Path

if __name__ == "__main__":
    import atheris

with (
    atheris.instrument_imports(["torchbeast"])
    if __name__ == "__main__"
    else contextlib.nullcontext()
):
    from torchbeast.acting.offers import read_welcome
    from torchbeast.acting.trouble import Trouble
    from torchbeast.envs.factory import EnvFactory
    from torchbeast.envs.stream import serve_group

import gymnasium
import numpy as np
from google.protobuf.message import DecodeError
from gymnasium import spaces

from torchbeast.envs import batched_env_pb2 as wire
from torchbeast.envs.spaces import space_to_wire


class Strict(gymnasium.Env):
    observation_space = spaces.Dict(
        frames=spaces.Box(0, 255, (4, 8, 8), np.uint8), grid=spaces.MultiDiscrete([2, 3])
    )
    action_space = spaces.Tuple(
        [spaces.Discrete(3, start=-1), spaces.Box(-1, 1, (1,), np.int8), spaces.MultiBinary(2)]
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return {"frames": np.zeros((4, 8, 8)), "grid": [0, 1]}, {"lives": 2, "list": [1, 2]}

    def step(self, action):
        if not self.action_space.contains(action):
            raise KeyboardInterrupt(f"{action} got through")  # Which no group takes for a fault.
        if action[0] == 1:
            raise ValueError("on purpose")
        return self.reset()[0], 1, action[0] == -1, False, {"lives": 1, "text": "a"}


def feed(data):
    """Raises nothing: bad bytes get a fault, or a Trouble."""
    with contextlib.suppress(DecodeError, Trouble):
        if data[:1] and data[0] % 2:
            requests = _requests(data[1:])
            hello = next(requests, wire.Request()).hello
            never = threading.Event()
            for reply in serve_group(EnvFactory(Strict), hello, requests, {}, never, never):
                reply.SerializeToString()
        else:
            offer, _ = read_welcome(wire.Reply.FromString(data[1:]), ["key"])
            assert offer == offer
            assert str(offer)


def _requests(data):
    while data:
        yield wire.Request.FromString(data[1 : 1 + data[0]])
        data = data[1 + data[0] :]


def _seeds():
    features = ["episodic_life", "frame_stacks"]
    hello = {"version": 1, "env_indices": [3], "seeds": [4], "features": features}
    actions = [wire.Request(actions=bytes([choice]) + bytes(23)) for choice in (1, 0, 1, 2)]
    actions[-1].actions += b"\1\0\0\0\7\0\0\0" + b'{"a":1} '
    more = {"info_keys": ["list"], "tasks": [0], "options": b"{}"}
    requests = [wire.Request(hello=hello | more), *actions]
    yield b"\1" + b"".join(bytes([r.ByteSize()]) + r.SerializeToString() for r in requests)
    welcome = wire.Welcome(
        version=1,
        observation_space=space_to_wire(
            spaces.Dict(b=spaces.Box(0, 9, (2, 2), np.uint8), a=spaces.MultiDiscrete([2, 3]))
        ),
        action_space=space_to_wire(Strict.action_space),
        info_shapes=[{"sizes": [2]}],
        frame_stacks=[{"leaf": 1, "axis": 0}],
    )
    yield b"\0" + wire.Reply(welcome=welcome).SerializeToString()


SEEDS = list(_seeds())

if __name__ == "__main__":
    for number, seed in enumerate(SEEDS):
        Path(sys.argv[-1], f"seed-{number}").write_bytes(seed)
    atheris.Setup(sys.argv, feed)
    atheris.Fuzz()
