"""The C++ extension. The headers in src/cc say what each call does and what wakes it."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

_Arrays = Sequence[NDArray[Any]]

def write_tanh(values: NDArray[Any], result: NDArray[Any]) -> None: ...
def draw(logits: NDArray[Any], uniform: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]: ...
def write_impala_gradients(*arguments: NDArray[Any] | float) -> tuple[float, float, float]: ...

class LinkError(Exception): ...

class Link:
    def close(self) -> None: ...

class SharedMemoryLink(Link):
    def __init__(self, memory: int, socket: int) -> None: ...

class BridgeLink(Link):
    def __init__(self) -> None: ...
    def next_actions(self) -> bytes | None: ...
    def reply(self, steps: bytes) -> None: ...
    def fail(self, reason: str) -> None: ...

# Only in a build that found gRPC C++.
class GrpcLink(Link):
    def __init__(self, address: str, max_message_bytes: int) -> None: ...
    def handshake(self, request: bytes) -> bytes: ...

class RolloutSummary:
    valid_steps: int
    episode_step_sum: int
    episode_returns: list[float]
    episode_length_sum: int
    oldest_version: int
    mean_version: float
    queued_columns: int
    dropped_columns: int

class RolloutStore:
    def __init__(
        self,
        *,
        observation: Sequence[int],
        action: Sequence[int],
        extras: Sequence[int],
        state: Sequence[int],
        unroll_length: int,
        batch_size: int,
        queue_limit: int,
    ) -> None: ...
    def take(
        self,
        *,
        steps: _Arrays,
        extras: _Arrays,
        decisions: _Arrays,
        transitions: _Arrays,
        state: _Arrays,
        env_id: NDArray[Any],
        min_version: int,
        timeout: float,
    ) -> RolloutSummary | None: ...

class ActorPool:
    def __init__(
        self,
        store: RolloutStore,
        *,
        capacity: int,
        steps: _Arrays,
        state: _Arrays,
        answers: _Arrays,
        next_state: _Arrays,
        lockstep: bool,
    ) -> None: ...
    def add_group(
        self, name: str, link: Link, env_ids: Sequence[int], initial_state: bytes, timeout: float
    ) -> None: ...
    def remove_group(self, name: str) -> None: ...
    def next_batch(self) -> int: ...
    def answer(self, policy_version: int) -> None: ...
    def close(self) -> None: ...
