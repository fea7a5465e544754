"""The C++ extension. The headers in src/cc say what each call does and what wakes it."""

from collections.abc import Sequence
from enum import Enum
from typing import Any

from numpy.typing import NDArray

_Arrays = Sequence[NDArray[Any]]
_Batch = tuple[NDArray[Any], NDArray[Any], _Arrays, _Arrays, NDArray[Any], NDArray[Any]]
# The terms, the diagnostics, and the gradients by the policy's argument and by the value.
_Loss = tuple[Sequence[float], Sequence[float], NDArray[Any], NDArray[Any]]

DENSE_WIDTH: int
LANES: int
WIDEST_INSTRUCTION_SET: InstructionSet

def orthogonalized(
    matrix: NDArray[Any], coefficients: Sequence[float], rounds: int, negligible: float
) -> NDArray[Any]: ...
def use_instruction_set(chosen: InstructionSet) -> None: ...
def write_frames(planes: NDArray[Any], divisor: float, result: NDArray[Any]) -> None: ...
def draw(logits: NDArray[Any], uniform: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]: ...
def stock_loss(
    settings: LossSettings, steps: tuple[Any, ...], log_prob: NDArray[Any], entropy: NDArray[Any]
) -> _Loss: ...
def categorical_loss(
    settings: LossSettings, steps: tuple[Any, ...], logits: NDArray[Any], action: NDArray[Any]
) -> _Loss: ...

class LossKind(Enum):
    IMPALA = 0
    APPO = 1
    PPO = 2

class Cell(Enum):
    GRU = 0
    LSTM = 1

class LossSettings:
    def __init__(self, kind: LossKind, *numbers: float) -> None: ...

class LinkError(Exception): ...

class Ending(Enum):
    LOST = 0
    FAULT = 1
    REFUSAL = 2
    LEFT = 3

class Link:
    def descriptor(self) -> int: ...
    def close(self) -> None: ...

class SharedMemoryLink(Link):
    def __init__(self, memory: int, socket: int) -> None: ...

class BridgeLink(Link):
    def __init__(self) -> None: ...
    def far_descriptor(self) -> int: ...
    def next_actions(self) -> bytes | None: ...
    def reply(self, steps: bytes) -> None: ...
    def fail(self, reason: str, ending: Ending) -> None: ...

# Only in a build that found gRPC C++.
class ServerCall:
    def method(self) -> bytes: ...
    def metadata(self) -> list[tuple[bytes, bytes]]: ...
    def is_active(self) -> bool: ...
    def read(self) -> bytes | None: ...
    def write(self, message: bytes) -> bool: ...
    def finish(self, code: int, details: str) -> None: ...
    def cancel(self) -> None: ...
    def pass_steps(self, worker: int) -> bool: ...

class ServerEvent:
    call: ServerCall
    has_ended: bool

class GrpcServer:
    def __init__(
        self,
        *,
        address: str,
        channel_arguments: dict[str, int],
        certificate: bytes,
        key: bytes,
        authorities: bytes,
    ) -> None: ...
    def port(self) -> int: ...
    def next_event(self) -> ServerEvent | None: ...
    def drain(self) -> None: ...
    def stop(self, grace_seconds: float, patience_seconds: float) -> None: ...

class GrpcLink(Link):
    def __init__(
        self,
        *,
        address: str,
        channel_arguments: dict[str, int],
        authorities: bytes,
        key: bytes,
        certificate: bytes,
        metadata: dict[str, str],
        hello: bytes,
    ) -> None: ...
    def take_greeting(self) -> bytes: ...

STEPS_OF_PROGRESS: int

class NoticeKind(Enum):
    PROGRESSED = 0
    OVERDUE = 1
    ANSWERED = 2
    REPLACED = 3
    ENDED = 4

class Notice:
    kind: NoticeKind
    group: int
    text: bytes
    ending: Ending
    env_id: int
    had_progressed: bool

class InstructionSet(Enum):
    PORTABLE = 0
    AVX2 = 1
    AVX512 = 2

class Activation(Enum):
    NONE = 0
    TANH = 1
    RELU = 2
    NORMALIZED_RELU = 3

class SparseConv:
    def __init__(
        self,
        weight: NDArray[Any],
        bias: NDArray[Any],
        padding: int,
        height: int,
        width: int,
        channels_last: bool,
        divisor: float,
        activation: Activation,
    ) -> None: ...
    def apply(self, images: NDArray[Any]) -> NDArray[Any]: ...
    def gradients(self, images: NDArray[Any], gradient: NDArray[Any]) -> _Arrays: ...

class ConvDense:
    def __init__(self, conv: SparseConv, weight: NDArray[Any], bias: NDArray[Any]) -> None: ...
    def apply(self, images: NDArray[Any]) -> NDArray[Any]: ...
    def gradients(self, images: NDArray[Any], gradient: NDArray[Any]) -> _Arrays: ...

class DenseNetwork:
    def __init__(self, inputs: int, layers: Sequence[tuple[Any, ...]]) -> None: ...
    def apply(self, input: NDArray[Any], keeps: bool) -> tuple[_Arrays, NDArray[Any]]: ...
    def gradients(
        self, input: NDArray[Any], kept: NDArray[Any], of_results: _Arrays, needs_input: bool
    ) -> tuple[NDArray[Any], _Arrays]: ...

class Recurrence:
    def __init__(self, cell: Cell, parameters: _Arrays) -> None: ...
    def apply(
        self,
        input: NDArray[Any],
        first: NDArray[Any],
        state: NDArray[Any],
        initial: NDArray[Any],
        keeps: bool,
    ) -> tuple[NDArray[Any], NDArray[Any]]: ...
    def gradients(
        self, input: NDArray[Any], first: NDArray[Any], kept: NDArray[Any], of_result: NDArray[Any]
    ) -> _Arrays: ...

class NativePolicy:
    is_current: bool
    def __init__(self, seed: int) -> None: ...
    def load(
        self,
        reader: tuple[NDArray[Any], NDArray[Any], float] | SparseConv | NDArray[Any],
        torso: DenseNetwork | None,
        core: Sequence[Recurrence],
        layers: DenseNetwork,
        gaussians: _Arrays | None,
        version: int,
    ) -> None: ...
    def suspend(self) -> None: ...
    def act(self, batch: _Batch, rows: int, noise: NDArray[Any] | None) -> None: ...

class Stop(Enum):
    CLOSED = 0
    DONE = 1
    NOT_FINITE = 2

class RolloutSummary:
    valid_steps: int
    episode_step_sum: int
    lost_episodes: int
    episode_returns: list[float]
    episode_columns: list[int]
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
    ) -> RolloutSummary: ...

def wait_for_rollout(
    stores: Sequence[RolloutStore], min_versions: Sequence[int], timeout: float
) -> list[int] | None: ...

class GameResult:
    env_id: int
    lineup: int
    returns: list[float]
    length: int
    is_cut: bool

# A store, the capacity of a batch, its steps, state, answers, next state and env ids; the players.
_Policy = tuple[RolloutStore, int, _Arrays, _Arrays, _Arrays, _Arrays, _Arrays, Sequence[int]]

class ActorPool:
    def __init__(self, policies: Sequence[_Policy], *, lockstep: bool) -> None: ...
    def set_lineups(self, lineups: Sequence[tuple[int, Sequence[int]]]) -> None: ...
    def take_results(self) -> list[GameResult]: ...
    def is_playing(self, policy: int) -> bool: ...
    def add_group(
        self,
        id: int,
        link: Link,
        env_ids: Sequence[int],
        initial_state: bytes,
        timeout: float,
        frame_stacks: Sequence[tuple[int, int, int, int]],
        env_options: bytes | None,
    ) -> None: ...
    def set_env_options(self, json: bytes) -> None: ...
    def remove_group(self, id: int) -> None: ...
    def notice_descriptor(self) -> int: ...
    def take_notices(self) -> list[Notice]: ...
    def next_batch(self, timeout: float) -> int | None: ...
    def counts(self) -> list[int]: ...
    def answer(self, policy_versions: Sequence[int]) -> None: ...
    def answer_with(
        self, policy: NativePolicy, batch: _Batch, noise: NDArray[Any] | None
    ) -> Stop: ...
    def seconds_in_policy(self) -> float: ...
    def close(self) -> None: ...
