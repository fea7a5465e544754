"""The messages of the 2019 protocol, and a server's side of one of its streams."""

import contextlib
import math
import traceback
from collections.abc import Callable, Iterator, Mapping
from importlib import resources
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from torchbeast.envs.faults import ENV_EXCEPTIONS
from torchbeast.errors import EnvError, UsageError

SERVICE = "rpcenv.RPCEnvServer"
METHOD = f"/{SERVICE}/StreamingEnv"
# What a run records as its env, since such a server does not say.
ENV_NAME = "rpcenv"
# How long a client that has half-closed a stream waits for the server to end it.
GOODBYE_SECONDS = 1.0

# Stubs would claim these names for the whole process, and users have stubs of their own.
_FILES = descriptor_pb2.FileDescriptorSet.FromString(
    resources.files("torchbeast.protocol").joinpath("rpcenv_pb2.bin").read_bytes()
)
_MESSAGES = message_factory.GetMessages(list(_FILES.file), descriptor_pool.DescriptorPool())
Action: Any = _MESSAGES["rpcenv.Action"]
Step: Any = _MESSAGES["rpcenv.Step"]

_DTYPES = {np.dtype(code).num: np.dtype(code) for code in "?bBhHiIlLqQfdFDe"}
_MAX_RANK = 64  # NumPy's.


def write_nest(nest: Any, message: Any) -> None:
    if isinstance(nest, tuple | list):
        for part in nest:
            write_nest(part, message.vector.add())
    elif isinstance(nest, Mapping):
        for key, part in nest.items():
            write_nest(part, message.map[key])
    elif isinstance(nest, np.ndarray | np.generic) and nest.dtype.num in _DTYPES:
        # Both byte orders have one type number, and the wire has the native one.
        native = nest.astype(_DTYPES[nest.dtype.num], copy=False)
        message.array.dtype, message.array.data = nest.dtype.num, native.tobytes()
        message.array.shape[:] = nest.shape
    else:
        raise TypeError(f"Each leaf must be a NumPy array of numbers, not {type(nest).__name__}.")


def read_nest(message: Any) -> Any:
    """Tuples and dicts of new arrays. Raises ValueError."""
    if message.HasField("array"):
        return _read_array(message.array)
    if message.vector:
        return tuple(map(read_nest, message.vector))
    if message.map:
        # Nothing in proto2 checks a string, and a bad one arrives as bytes.
        if not all(isinstance(key, str) for key in message.map):
            raise ValueError("A key of an ArrayNest is not UTF-8.")
        return {key: read_nest(message.map[key]) for key in sorted(message.map)}
    raise ValueError("ArrayNest proto contained no data.")


def _read_array(array: Any) -> Any:
    # The product of a million sizes would hold the GIL for minutes.
    if len(array.shape) > _MAX_RANK:
        raise ValueError(f"An NDArray has more than {_MAX_RANK} dimensions.")
    shape, dtype, data = list(array.shape), _DTYPES.get(array.dtype), array.data
    if not dtype or min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize != len(data):
        raise ValueError("An NDArray's dtype, shape and data do not agree.")
    return np.frombuffer(data, dtype).reshape(shape).copy()


def steps_of(make_env: Callable[[], Any], actions: Iterator[Any]) -> Iterator[Any]:
    """The env has the old Gym API. Its exception becomes an EnvError with the traceback."""
    env = None
    try:
        with _as_env_error():
            env = make_env()
            step = _step(env.reset(), 0.0, True, 0, 0.0)
        yield step
        length, total = 0, 0.0
        for action in actions:
            with _as_env_error():
                observation, reward, done, *_ = env.step(read_nest(action.nest_action))
                length, total = length + 1, total + float(reward)
                observation = env.reset() if done else observation
                step = _step(observation, float(reward), bool(done), length, total)
            yield step
            if done:
                length, total = 0, 0.0
    finally:
        if close := getattr(env, "close", None):
            close()


@contextlib.contextmanager
def _as_env_error() -> Iterator[None]:
    try:
        yield
    except ENV_EXCEPTIONS as error:
        is_worded = isinstance(error, EnvError | UsageError)
        raise EnvError(str(error) if is_worded else traceback.format_exc().rstrip()) from None


def _step(observation: Any, reward: float, done: bool, length: int, total: float) -> Any:
    step = Step(reward=reward, done=done, episode_step=length, episode_return=total)
    step.observation.SetInParent()
    write_nest(observation, step.observation)
    return step
