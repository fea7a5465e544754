"""A worker's life. Its envs get what they would in a program of their own.

That is the main thread, Python's own signal handlers, and global generators that nothing shares.
"""

import contextlib
import functools
import pickle
import select
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torchbeast import _env_loop
from torchbeast.envs.factory import EnvFactory
from torchbeast.envs.faults import ENV_EXCEPTIONS, env_raised, users_frames
from torchbeast.envs.members import Members
from torchbeast.envs.seeds import seed_global_generators
from torchbeast.errors import EnvError, UsageError
from torchbeast.protocol import batched_env_pb2 as wire
from torchbeast.protocol import rpcenv
from torchbeast.protocol.messages import MAX_FAULT_BYTES, fault_text
from torchbeast.server import workers
from torchbeast.server.group import replace_each
from torchbeast.server.old_gym import AsOldApi
from torchbeast.server.stream import SharedMemory, serve_group
from torchbeast.signals import STOP_SIGNALS, WARNING_SIGNALS

# The first byte of what a worker sends for a 2019 learner: a Step, or why there is none.
STEP, FAULT = b"S", b"F"

# An env's own method, `Members._make` and `NativeVectorEnv._step_with_resets`.
_STARTING = {"reset", "_make", "_step_with_resets"}
_FRAMES_SHOWN = 8


class Orders(NamedTuple):
    """What a new worker gets from its fork server."""

    kind: bytes
    link: socket.socket
    control: socket.socket
    closes: socket.socket
    memory: int | None


def main(pickled_factory: bytes, orders: Orders) -> None:
    """Serves one group, until that fails or the link is shut down."""
    _set_up_signals(orders.link)
    threading.Thread(target=_answer_questions, args=[orders.control], daemon=True).start()
    with contextlib.ExitStack() as ends, contextlib.suppress(EOFError, ConnectionError):
        hello = wire.Hello.FromString(workers.receive_frame(orders.link))
        members = Members(
            hello.env_indices,
            hello.seeds,
            is_abandoned=functools.partial(_is_shut_down, orders.link),
            note_close=functools.partial(_tell, orders.closes, b"."),
        )
        ends.callback(members.close)
        load = functools.partial(_load, pickled_factory, hello)
        frames = _frames(orders)
        if orders.kind == workers.RPCENV:
            actions = map(rpcenv.Action.FromString, frames)
            messages = _for_2019_learner(lambda: AsOldApi(load(), members), actions)
        else:
            memory = None if orders.memory is None else SharedMemory(orders.memory, orders.link)
            replies = serve_group(
                load, hello, map(wire.Request.FromString, frames), members, memory
            )
            messages = (reply.SerializeToString() for reply in replies)
        for message in messages:
            orders.link.sendall(workers.framed(message))
        _tell(orders.control, workers.CLOSING)


def _set_up_signals(link: socket.socket) -> None:
    """A scheduler signals every process of a job, and the envs must still be closed."""
    for number in STOP_SIGNALS + WARNING_SIGNALS:
        is_ctrl_c = number == signal.SIGINT
        signal.signal(number, signal.default_int_handler if is_ctrl_c else signal.SIG_DFL)
        _env_loop.catch_signal(number, link.fileno() if number in STOP_SIGNALS else -1)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _answer_questions(control: socket.socket) -> None:
    # Signals are the main thread's to take, as they would be if it were alone.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    with contextlib.suppress(OSError):
        while control.recv(1):
            activity = activity_of(threading.main_thread().ident)
            control.send(workers.ACTIVITY + activity.SerializeToString())


def _load(pickled_factory: bytes, hello: wire.Hello) -> EnvFactory:
    # A module may draw as it is imported, or set one seed for everyone.
    seed_global_generators(hello.seeds[0])
    try:
        factory: EnvFactory = pickle.loads(pickled_factory)
        factory.import_code(hello.tasks or [0])
    except UsageError:
        raise
    except ENV_EXCEPTIONS as error:
        raise env_raised(error, hello.env_indices, "an import") from error
    seed_global_generators(hello.seeds[0])
    return factory


def _for_2019_learner(make_env: Callable[[], Any], actions: Iterator[Any]) -> Iterator[bytes]:
    try:
        for step in rpcenv.steps_of(make_env, actions):
            yield STEP + step.SerializeToString()
    except EnvError as error:
        yield FAULT + fault_text(error).encode()


def _frames(orders: Orders) -> Iterator[bytes]:
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            yield workers.receive_frame(orders.link)
    _tell(orders.control, workers.CLOSING)


def _is_shut_down(link: socket.socket) -> bool:
    (waits := select.poll()).register(link, select.POLLRDHUP)
    return bool(waits.poll(0))


def _tell(listener: socket.socket, message: bytes) -> None:
    with contextlib.suppress(OSError):
        listener.send(message, socket.MSG_DONTWAIT)


def activity_of(thread: int | None) -> wire.Activity:
    if (frame := sys._current_frames().get(thread or 0)) is None:
        return wire.Activity()
    stack = traceback.extract_stack(frame)
    text = "".join(traceback.format_list(users_frames(stack)[-_FRAMES_SHOWN:])).rstrip()
    for caller, _ in traceback.walk_stack(frame):
        # The failure that it is mending would otherwise be lost with it.
        if caller.f_code is replace_each.__code__:
            text += f"\nIt was replacing an env: {caller.f_locals.get('reason')}"
    return wire.Activity(
        is_starting=any(entry.name in _STARTING for entry in stack),
        stack=text.encode(errors="backslashreplace")[-MAX_FAULT_BYTES:].decode(errors="ignore"),
    )
