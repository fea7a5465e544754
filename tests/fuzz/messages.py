"""Feeds any bytes to the Python that reads a peer's. scripts/fuzz runs it under Atheris.

The first byte, modulo 4, says what the rest is: a server's welcome, a learner's requests, a 2019
server's Steps, or a 2019 learner's Actions. In a series, a byte gives each message's length.
"""

import contextlib
import logging
import sys
from pathlib import Path

if __name__ == "__main__":
    import atheris

with (
    atheris.instrument_imports(["torchbeast"])
    if __name__ == "__main__"
    else contextlib.nullcontext()
):
    from torchbeast.envs.factory import EnvFactory
    from torchbeast.envs.members import Members
    from torchbeast.errors import EnvError
    from torchbeast.fleet.dialing import ServerFault
    from torchbeast.fleet.handshake import read_welcome
    from torchbeast.fleet.rpcenv import StepJoiner
    from torchbeast.protocol import rpcenv
    from torchbeast.server.old_gym import AsOldApi
    from torchbeast.server.stream import serve_group

import gymnasium
import numpy as np
from google.protobuf.message import DecodeError
from gymnasium import spaces

from torchbeast.protocol import batched_env_pb2 as wire
from torchbeast.protocol.messages import space_to_wire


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
    """Raises nothing: bad bytes get a fault, or a ServerFault."""
    readers = _feed_welcome, _feed_requests, _feed_2019_steps, _feed_2019_actions
    with contextlib.suppress(DecodeError, ServerFault):
        readers[data[0] % 4 if data else 0](data[1:])


def _feed_welcome(data):
    offer, _ = read_welcome(wire.Reply.FromString(data), ["key"])
    assert offer == offer
    assert str(offer)


def _feed_requests(data):
    requests = _split(wire.Request, data)
    hello = next(requests, wire.Request()).hello
    with contextlib.closing(Members(hello.env_indices, hello.seeds)) as members:
        for reply in serve_group(lambda: EnvFactory(Strict), hello, requests, members):
            reply.SerializeToString()


def _feed_2019_steps(data):
    steps = _split(rpcenv.Step, data)
    first = next(steps, rpcenv.Step())
    joiner = StepJoiner(wire.Hello(env_indices=[3], info_keys=["key"]), first)
    joiner.join([first], is_reset=True)
    read_welcome(wire.Reply(welcome=joiner.welcome), ["key"])
    for step in steps:
        joiner.join([step])


def _feed_2019_actions(data):
    actions = _split(rpcenv.Action, data)
    with contextlib.suppress(EnvError):
        for step in rpcenv.steps_of(lambda: AsOldApi(EnvFactory(Strict)), actions):
            step.SerializeToString()


def _split(kind, data):
    while data:
        yield kind.FromString(data[1 : 1 + data[0]])
        data = data[1 + data[0] :]


def _series(messages):
    return b"".join(bytes([m.ByteSize()]) + m.SerializeToString() for m in messages)


def _seeds():
    features = ["episodic_life", "frame_stacks"]
    hello = {"version": 1, "env_indices": [3], "seeds": [4], "features": features}
    actions = [wire.Request(actions=bytes([choice]) + bytes(23)) for choice in (1, 0, 1, 2)]
    actions[-1].actions += b"\1\0\0\0\7\0\0\0" + b'{"a":1} '
    more = {"info_keys": ["list"], "tasks": [0], "options": b"{}"}
    requests = [wire.Request(hello=hello | more), *actions]
    yield b"\1" + _series(requests)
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
    step = rpcenv.Step(reward=1, done=True, episode_step=2, episode_return=3)
    nest = {"a": (np.ones((2, 1), np.uint8), np.array(True)), "b": np.ones(2, np.float32)}
    rpcenv.write_nest(nest, step.observation)
    yield b"\2" + _series([step, step])
    action = rpcenv.Action()
    rpcenv.write_nest((np.array(-1), np.ones(1, np.int8), np.ones(2, bool)), action.nest_action)
    yield b"\3" + _series([action, action])


SEEDS = list(_seeds())

if __name__ == "__main__":
    logging.disable()  # A server logs each bad action.
    for number, seed in enumerate(SEEDS):
        Path(sys.argv[-1], f"seed-{number}").write_bytes(seed)
    atheris.Setup(sys.argv, feed)
    atheris.Fuzz()
