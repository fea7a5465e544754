"""The 2019 ActorPool: a thread for each env, whose rows pair an action with its result."""

import contextlib
import queue
import threading
import time
from collections.abc import Sequence
from typing import Any

import grpc
import numpy as np
import torch

from torchbeast.compat import nest
from torchbeast.compat.queues import BatchingQueue, ClosedBatchingQueue, DynamicBatcher
from torchbeast.protocol import messages, rpcenv
from torchbeast.protocol.addresses import check_owner

CONNECT_SECONDS = 600.0
_POLL_SECONDS = 0.1
_SENDABLE = {
    *(torch.bool, torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.float32, torch.float64),
}


class ActorPool:
    def __init__(
        self,
        unroll_length: int,
        learner_queue: BatchingQueue,
        inference_batcher: DynamicBatcher,
        env_server_addresses: Sequence[str],
        initial_agent_state: Any,
    ) -> None:
        if not isinstance(learner_queue, BatchingQueue) or not isinstance(
            inference_batcher, DynamicBatcher
        ):
            raise TypeError("An ActorPool takes a BatchingQueue and a DynamicBatcher.")
        if isinstance(env_server_addresses, str):
            raise TypeError("env_server_addresses is a list of addresses.")
        self._length, self._queue, self._batcher = unroll_length, learner_queue, inference_batcher
        self._addresses, self._initial_state = list(env_server_addresses), initial_agent_state
        self._counts = [0] * len(self._addresses)  # Each actor writes its own.

    def count(self) -> int:
        return sum(self._counts)

    def run(self) -> None:
        """Returns once the queues are closed. The first error of any actor ends it at once."""
        endings: queue.Queue[BaseException | None] = queue.Queue(len(self._addresses))
        options = [*messages.client_options(None).items(), ("grpc.max_reconnect_backoff_ms", 1000)]
        with contextlib.ExitStack() as channels:
            for actor, address in enumerate(self._addresses):
                check_owner(address)
                channel = channels.enter_context(grpc.insecure_channel(address, options))
                stream = _Stream(channel)
                channels.callback(stream.close)
                arguments = actor, stream, endings
                threading.Thread(target=self._report, args=arguments, daemon=True).start()
            left, closed_at = len(self._addresses), None
            while left:
                with contextlib.suppress(queue.Empty):
                    if error := endings.get(timeout=_POLL_SECONDS):
                        raise error
                    left -= 1
                # An actor that waits for a server would never see that they are.
                if self._batcher.is_closed() and self._queue.is_closed():
                    closed_at = closed_at or time.monotonic()
                    if time.monotonic() - closed_at > rpcenv.GOODBYE_SECONDS:
                        return

    def _report(self, actor: int, stream: "_Stream", endings: "queue.Queue[Any]") -> None:
        try:
            self._act(actor, stream)
            stream.half_close()
            endings.put(None)
        except BaseException as error:
            endings.put(error)

    def _act(self, actor: int, stream: "_Stream") -> None:
        env, state = stream.read_first(), self._initial_state
        # This answer only fills row 0. The same observation is inferred again for the first step.
        rows, first_state = [(env, self._infer(env, state)[0])], state
        with contextlib.suppress(ClosedBatchingQueue):
            while True:
                for _ in range(self._length):
                    outputs, state = self._infer(env, state)
                    env = stream.step(outputs[0])
                    rows.append((env, outputs))
                self._queue.enqueue((nest.map_many(torch.cat, *rows), first_state))
                self._counts[actor] += self._length
                rows, first_state = rows[-1:], state

    def _infer(self, env: Any, state: Any) -> tuple[Any, Any]:
        result = self._batcher.compute((env, state))
        if not isinstance(result, tuple):
            raise ValueError("Expected agent output to be tuple")
        if len(result) != 2:
            raise ValueError(
                "Expected agent output to be ((action, ...), new_state) but got sequence of "
                f"length {len(result)}"
            )
        if not isinstance(result[0], tuple) or not result[0]:
            raise ValueError("Expected first entry of agent output to be a (action, ...) tuple")
        return result[0], result[1]


class _Stream:
    """One env. Closing its channel wakes a read."""

    def __init__(self, channel: grpc.Channel) -> None:
        self._actions: queue.SimpleQueue[Any] = queue.SimpleQueue()  # Never more than one.
        self._is_connected = threading.Event()
        self._channel = channel
        channel.subscribe(self._note_state, try_to_connect=True)
        open_stream = channel.stream_stream(
            rpcenv.METHOD, rpcenv.Action.SerializeToString, rpcenv.Step.FromString
        )
        self._steps: Any = open_stream(iter(self._actions.get, None), wait_for_ready=True)

    def read_first(self) -> Any:
        if not self._is_connected.wait(CONNECT_SECONDS):
            raise TimeoutError("WaitForConnected timed out.")
        return self._read("Initial read failed.")

    def step(self, action: Any) -> Any:
        rpcenv.write_nest(nest.map(_as_array, action), (message := rpcenv.Action()).nest_action)
        self._actions.put(message)
        return self._read("Read failed.")

    def half_close(self) -> None:
        """A server that is cancelled instead would skip what follows its loop over the actions."""
        self._actions.put(None)
        with contextlib.suppress(grpc.FutureTimeoutError, grpc.FutureCancelledError):
            self._steps.exception(rpcenv.GOODBYE_SECONDS)

    def close(self) -> None:
        self._channel.unsubscribe(self._note_state)
        self._actions.put(None)
        self._is_connected.set()

    def _note_state(self, state: grpc.ChannelConnectivity) -> None:
        if state is grpc.ChannelConnectivity.READY:
            self._is_connected.set()

    def _read(self, complaint: str) -> Any:
        try:
            step = next(self._steps)
        except grpc.RpcError as error:
            raise ConnectionError(f"{complaint} {error.details()}") from None
        except StopIteration:
            raise ConnectionError(f"{complaint} The server ended the stream.") from None
        leaves = (
            rpcenv.read_nest(step.observation),
            np.array(step.reward, np.float32),
            np.array(step.done),
            np.array(step.episode_step, np.int32),
            np.array(step.episode_return, np.float32),
        )
        return nest.map(
            lambda leaf: torch.from_numpy(leaf.view(leaf.dtype.name)[None, None]), leaves
        )


def _as_array(leaf: torch.Tensor) -> Any:
    if not leaf.is_contiguous():
        raise ValueError("Cannot convert non-contiguous tensor.")
    if leaf.dtype not in _SENDABLE:
        raise ValueError(f"Got unsupported ScalarType {leaf.dtype}")
    if leaf.dim() < 2:
        raise ValueError("An action must have the leading dimensions [1, 1].")
    return leaf[0, 0].numpy(force=True)
