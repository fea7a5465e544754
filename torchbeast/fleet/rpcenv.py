"""The link to a 2019 server: a stream for each env, whose steps it joins into our replies."""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import Any

import grpc
import numpy as np

from torchbeast import _core
from torchbeast.envs.old_gym import ANY_ACTION, space_like
from torchbeast.envs.values import ObservationFormat, find_non_finite, info_leaves
from torchbeast.fleet.dialing import Dialer, ServerFault, read_message, write_message
from torchbeast.fleet.event_loop import readable
from torchbeast.fleet.links import Connector
from torchbeast.protocol import batched_env_pb2 as wire
from torchbeast.protocol import messages, rpcenv
from torchbeast.protocol.messages import space_to_wire


class RpcEnvConnector(Connector):
    """To a 2019 server."""

    kind = "rpcenv"
    link: _core.BridgeLink
    _pump: "asyncio.Task[None] | None" = None

    def __init__(self, dialer: Dialer, address: str) -> None:
        self._channel, self._metadata = dialer.channel(address), dialer.metadata

    async def greet(self, hello: wire.Hello) -> wire.Reply:
        open_stream: Any = self._channel.stream_stream(rpcenv.METHOD)
        self._calls = [open_stream(metadata=self._metadata) for _ in hello.env_indices]
        steps = [await _read(call) for call in self._calls]
        self._joiner = StepJoiner(hello, steps[0])
        self.link = _core.BridgeLink()
        self.link.reply(self._joiner.join(steps, is_reset=True))
        self._pump = asyncio.create_task(self._carry_steps())
        return wire.Reply(welcome=self._joiner.welcome)

    async def close(self) -> None:
        await super().close()  # Which tells the pump to end the streams.
        if self._pump:
            await asyncio.wait([self._pump], timeout=rpcenv.GOODBYE_SECONDS)
            self._pump.cancel()
            await asyncio.wait([self._pump])
        await self._channel.close()

    async def _carry_steps(self) -> None:
        try:
            while True:
                await readable(self.link.far_descriptor())
                if (actions := self.link.next_actions()) is None:
                    break
                choices = np.frombuffer(actions, np.int64)
                await asyncio.gather(*map(_write, self._calls, choices))
                self.link.reply(self._joiner.join([await _read(call) for call in self._calls]))
        except ServerFault as fault:
            self.link.fail(fault.text, fault.ending)
        else:
            await asyncio.gather(*map(_half_close, self._calls))


class StepJoiner:
    """Makes one reply of a Step from each env. Raises ServerFault."""

    def __init__(self, hello: wire.Hello, first_step: Any) -> None:
        self._env_indices, count = list(hello.env_indices), len(hello.env_indices)
        try:
            space = space_like(rpcenv.read_nest(first_step.observation))
            self._observations = ObservationFormat(space)
        except ValueError as error:
            raise ServerFault(
                f"Its first observation is of no use: {error}", _core.Ending.REFUSAL
            ) from None
        # The protocol has no `info`, so every key is absent.
        leaves = self._observations.leaves + info_leaves([(key, ()) for key in hello.info_keys])
        buffer = memoryview(bytearray(messages.max_reply_size(leaves, count)))
        self._writer = messages.ReplyWriter(buffer, leaves, count)
        self.welcome = wire.Welcome(
            version=messages.VERSION,
            observation_space=space_to_wire(space),
            action_space=space_to_wire(ANY_ACTION),
            info_shapes=[wire.Shape() for _ in hello.info_keys],
        )

    def join(self, steps: Sequence[Any], is_reset: bool = False) -> bytes:
        writer = self._writer
        arrays = writer.leaves[: len(self._observations.leaves)]
        for position, step in enumerate(steps):
            try:
                self._observations.write(rpcenv.read_nest(step.observation), arrays, position)
            except (ValueError, TypeError) as error:
                raise self._fault(position, f"a bad observation: {error}") from None
        writer.reward[:] = [step.reward for step in steps]
        # With no final observation, and no word of time limits, every end is a termination.
        writer.terminated[:] = [step.done and not is_reset for step in steps]
        writer.first[:] = writer.terminated | is_reset
        totals = np.array([step.episode_return for step in steps])
        rewards = find_non_finite("reward", writer.reward + totals)
        for position, words in rewards + self._observations.find_bad(arrays):
            raise self._fault(position, f"a value for {words}")
        writer.clear_events()
        if (ended := writer.terminated.nonzero()[0]).size:
            lengths = np.array([step.episode_step for step in steps])
            writer.add_episodes(ended, totals[ended], lengths[ended])
        return bytes(writer.reply)

    def _fault(self, position: int, words: str) -> ServerFault:
        return ServerFault(
            f"env {self._env_indices[position]} returned {words}", _core.Ending.FAULT
        )


async def _write(call: Any, choice: np.int64) -> None:
    rpcenv.write_nest(choice, (action := rpcenv.Action()).nest_action)
    await write_message(call, action)


async def _half_close(call: Any) -> None:
    """A server that is cancelled instead would skip what follows its loop over the actions."""
    with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
        await call.done_writing()
        await call.code()


async def _read(call: Any) -> Any:
    try:
        return await read_message(call, rpcenv.Step)
    except ServerFault:
        if call.done() and await call.code() is grpc.StatusCode.UNIMPLEMENTED:
            words = "It is a gRPC server, but no env server. Fix its address."
            raise ServerFault(words, _core.Ending.REFUSAL) from None
        raise
