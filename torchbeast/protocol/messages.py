"""The version, limits and byte layout of the batched env protocol (docs/protocol.md)."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from torchbeast.envs.seeds import MAX_ENVS_PER_GROUP
from torchbeast.envs.spaces import (
    AnySpace,
    Array,
    Leaf,
    choices_of,
    padded,
    size_of,
)
from torchbeast.envs.steppers import MAX_OPTIONS_BYTES
from torchbeast.errors import UsageError
from torchbeast.protocol import batched_env_pb2 as wire

VERSION = 1
MAX_REPLY_BYTES = 2**30
MAX_REQUEST_BYTES = 2**28
MAX_FAULT_BYTES = 2**16
MAX_GROUPS_PER_SERVER = 1024
MAX_INFO_KEYS = 256

# A peer that leaves a ping unanswered for this long is gone.
PING_TIMEOUT_SECONDS = 30

# The optional features.
EPISODIC_LIFE = "episodic_life"
FRAME_STACKS = "frame_stacks"
OPTIONS = "options"
PLAYERS = "players"

EPISODES_EVENT = 1
FINAL_OBSERVATIONS_EVENT = 2
OLDER_FRAMES_EVENT = 3
REPLACEMENTS_EVENT = 4
GAMES_EVENT = 5
OPTIONS_EVENT = 1  # After actions.
_EVENT_HEADER = struct.Struct("<II")
MAX_OPTIONS_EVENT_BYTES = _EVENT_HEADER.size + MAX_OPTIONS_BYTES
# For a message's tag and size, and the headers of frame stacks.
_ENVELOPE_BYTES = 2**20

_BOX_DTYPES = {np.dtype(code).name for code in "?bhiqBHIQefd"}


def client_options(keepalive: float | None) -> dict[str, int]:
    return _ping_options(keepalive) | {
        "grpc.max_receive_message_length": MAX_REPLY_BYTES + _ENVELOPE_BYTES,
        # Clusters set http_proxy for downloads; env traffic must not follow it.
        "grpc.enable_http_proxy": 0,
        # A redial must not inherit a dead connection, or its back-off.
        "grpc.use_local_subchannel_pool": 1,
    }


def server_options(keepalive: float | None) -> dict[str, int]:
    return _ping_options(keepalive) | {
        "grpc.max_receive_message_length": MAX_REQUEST_BYTES + _ENVELOPE_BYTES,
        # By default, two servers on one port would share its learners in silence.
        "grpc.so_reuseport": 0,
        # By default, a learner that pings during a long update is thrown out.
        "grpc.http2.max_ping_strikes": 0,
    }


def _ping_options(keepalive: float | None) -> dict[str, int]:
    if keepalive is None:
        return {}
    return {
        "grpc.keepalive_time_ms": int(keepalive * 1000),
        "grpc.keepalive_timeout_ms": PING_TIMEOUT_SECONDS * 1000,
        "grpc.http2.ping_timeout_ms": PING_TIMEOUT_SECONDS * 1000,
        "grpc.http2.max_pings_without_data": 0,
    }


def check_group_size(size: int) -> None:
    if not 1 <= size <= MAX_ENVS_PER_GROUP:
        raise UsageError(
            f"A group has 1 to {MAX_ENVS_PER_GROUP} envs, not {size}. "
            "Lower --num_actors or add servers."
        )


def padded_bytes(arrays: Iterable[Array]) -> Iterator[bytes]:
    """The pieces that, joined, are `arrays` on the wire."""
    for array in arrays:
        yield array.tobytes()
        yield bytes(-array.nbytes % 8)


def max_reply_size(observation: Sequence[Leaf], count: int) -> int:
    """The size of a reply in which every env is in every event."""
    block = padded(4 * count) + 3 * padded(count) + size_of(observation, count)
    event_start = _EVENT_HEADER.size + padded(4 * count)
    episodes, finals = 16 * count, size_of(observation, count)
    replacements = padded(4 * count) + MAX_FAULT_BYTES
    return block + 3 * event_start + episodes + finals + replacements


def max_games_reply_size(leaves: Sequence[Sequence[Leaf]], count: int) -> int:
    """The same for envs with players, each of whom has its own `leaves`."""
    blocks = sum(padded(4 * count) + 4 * padded(count) + size_of(own, count) for own in leaves)
    seats, positions = count * len(leaves), padded(4 * count)
    episodes = padded(4 * seats) + 16 * seats
    games = positions + 8 * seats + 8 * count + padded(count)
    replacements = 2 * positions + MAX_FAULT_BYTES
    return padded(count) + blocks + 3 * _EVENT_HEADER.size + episodes + games + replacements


def read_options_event(data: bytes | memoryview) -> bytes | None:
    """Its JSON, or None if `data` is no such event."""
    start = _EVENT_HEADER.size
    kind, size = _EVENT_HEADER.unpack_from(data) if len(data) >= start else (None, 0)
    is_whole = kind == OPTIONS_EVENT and len(data) == start + padded(size)
    return bytes(data[start : start + size]) if is_whole else None


class _Writer:
    """Lays a reply out in `buffer`, so that envs write straight into the outgoing bytes."""

    def __init__(self, buffer: memoryview) -> None:
        self._buffer = buffer
        self._size = self._block_size = 0

    def clear_events(self) -> None:
        self._size = self._block_size

    def add_episodes(self, envs: Array, returns: Array, lengths: Array) -> None:
        self._start_event(EPISODES_EVENT, envs)
        self._append(np.float64, len(envs))[:] = returns
        self._append(np.int64, len(envs))[:] = lengths

    def add_replacements(self, reasons: dict[int, str]) -> None:
        """`reasons` are by position. Together they are cut to MAX_FAULT_BYTES."""
        envs, room = sorted(reasons), MAX_FAULT_BYTES
        self._start_event(REPLACEMENTS_EVENT, np.array(envs))
        sizes = self._append(np.uint32, len(envs))
        for row, env in enumerate(envs):
            text = np.frombuffer(reasons[env].encode()[:room], np.uint8)
            sizes[row], self._append(np.uint8, len(text))[:] = len(text), text
            room -= padded(len(text))

    @property
    def events(self) -> memoryview:
        return self._buffer[self._block_size : self._size]

    @property
    def reply(self) -> memoryview:
        return self._buffer[: self._size]

    def _start_event(self, kind: int, envs: Array) -> None:
        _EVENT_HEADER.pack_into(self._buffer, self._size, kind, len(envs))
        self._size += _EVENT_HEADER.size
        self._append(np.uint32, len(envs))[:] = envs

    def _append_block(self, leaves: Sequence[Leaf], count: int) -> list[Any]:
        """The reward, the three flags, and the list of the leaves' arrays."""
        reward, flags = (
            self._append(np.float32, count),
            [self._append(bool, count) for _ in range(3)],
        )
        arrays = self._append_leaves(leaves, count)
        self._block_size = self._size
        return [reward, *flags, arrays]

    def _append_leaves(self, leaves: Sequence[Leaf], count: int) -> list[Array]:
        return [self._append(leaf.dtype, count, *leaf.shape) for leaf in leaves]

    def _append(self, dtype: Any, *shape: int) -> Array:
        array: Array = np.ndarray(shape, dtype, self._buffer, self._size)
        self._size += padded(array.nbytes)
        return array


class ReplyWriter(_Writer):
    """For single-agent envs. An observation's leaves include those of the chosen `info` keys."""

    def __init__(self, buffer: memoryview, observation: Sequence[Leaf], count: int) -> None:
        super().__init__(buffer)
        self._observation = observation
        block = self._append_block(observation, count)
        self.reward, self.first, self.terminated, self.truncated, self.leaves = block

    def add_final_observations(self, envs: Array) -> list[Array]:
        """Returns the arrays, [len(envs), ...] for each leaf, that the caller must fill."""
        self._start_event(FINAL_OBSERVATIONS_EVENT, envs)
        return self._append_leaves(self._observation, len(envs))


class PlayerBlock(NamedTuple):
    """One player's part of a reply. Each array is [N, ...]."""

    has_row: Array
    reward: Array
    first: Array
    terminated: Array
    truncated: Array
    leaves: list[Array]


class GamesWriter(_Writer):
    """For envs with players, each of whom has its own `leaves`."""

    def __init__(self, buffer: memoryview, leaves: Sequence[Sequence[Leaf]], count: int) -> None:
        super().__init__(buffer)
        self.begins = self._append(bool, count)
        self.blocks = [
            PlayerBlock(self._append(bool, count), *self._append_block(own, count))
            for own in leaves
        ]

    def clear(self) -> None:
        """Leaves a reply with no rows and no events. Observations stay where they are."""
        self.clear_events()
        for flags in (self.begins, *(block.has_row for block in self.blocks)):
            flags.fill(False)

    def erase(self, env: int) -> None:
        for block in self.blocks:
            for array in (block.has_row, block.reward, *block.leaves):
                array[env] = 0

    def add_games(self, envs: Array, results: Sequence[tuple[list[float], int, bool]]) -> None:
        """For each of `envs`: the players' returns, the game's length, and whether it was cut."""
        self._start_event(GAMES_EVENT, envs)
        returns, lengths, cuts = zip(*results, strict=True)
        self._append(np.float64, len(envs), len(self.blocks))[:] = returns
        self._append(np.int64, len(envs))[:] = lengths
        self._append(bool, len(envs))[:] = cuts


def fault_text(error: Exception) -> str:
    """The error's message as a link can carry it: valid UTF-8, and of bounded size."""
    text = str(error).encode(errors="backslashreplace")
    if len(text) > MAX_FAULT_BYTES:
        # The start names the env, and the end the exception.
        text = text[: MAX_FAULT_BYTES // 2] + b"\n...\n" + text[8 - MAX_FAULT_BYTES // 2 :]
    return text.decode(errors="ignore")


def space_to_wire(space: AnySpace) -> wire.Space:
    if isinstance(space, spaces.Dict):
        parts = {key: space_to_wire(part) for key, part in space.items()}
        return wire.Space(dict=wire.Space.Dict(spaces=parts, order=parts))
    if isinstance(space, spaces.Tuple):
        return wire.Space(tuple=wire.Space.Tuple(spaces=map(space_to_wire, space)))
    if isinstance(space, spaces.Discrete):
        return wire.Space(discrete=wire.Space.Discrete(n=int(space.n), start=int(space.start)))
    if isinstance(space, spaces.MultiDiscrete):
        start, n = (values.ravel().tolist() for values in choices_of(space))
        multi = wire.Space.MultiDiscrete(shape=space.shape, n=n, start=start)
        return wire.Space(multi_discrete=multi)
    if isinstance(space, spaces.MultiBinary):
        return wire.Space(multi_binary=wire.Space.MultiBinary(shape=space.shape))
    assert isinstance(space, spaces.Box)
    low, high = space.low.tobytes(), space.high.tobytes()
    return wire.Space(
        box=wire.Space.Box(dtype=space.low.dtype.name, shape=space.shape, low=low, high=high)
    )


def space_from_wire(message: wire.Space) -> AnySpace:
    """Raises ValueError or TypeError if the message describes no space."""
    kind = message.WhichOneof("kind")
    if kind == "dict":
        parts = message.dict.spaces
        if sorted(order := message.dict.order or sorted(parts)) != sorted(parts):
            raise ValueError("the order of a Dict does not list its keys")
        return spaces.Dict([(key, space_from_wire(parts[key])) for key in order])
    if kind == "tuple":
        return spaces.Tuple(map(space_from_wire, message.tuple.spaces))
    if kind == "discrete":
        return spaces.Discrete(message.discrete.n, start=message.discrete.start)
    if kind == "multi_discrete":
        multi = message.multi_discrete
        n, start = (np.reshape(list(part), multi.shape) for part in (multi.n, multi.start))
        return spaces.MultiDiscrete(n, start=start)
    if kind == "multi_binary":
        shape = list(message.multi_binary.shape)
        return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
    if kind == "box":
        if (box := message.box).dtype not in _BOX_DTYPES:
            raise ValueError(f"a Box cannot hold {box.dtype[:20]!r}")
        low, high = (np.frombuffer(b, box.dtype).reshape(box.shape) for b in (box.low, box.high))
        return spaces.Box(low, high, dtype=low.dtype.type)
    raise ValueError("a space of unknown kind")
