"""What a group that has not answered is doing, read off its thread's stack at no cost to a step."""

import sys
import traceback

from torchbeast.envs import batched_env_pb2 as wire
from torchbeast.envs.faults import users_frames
from torchbeast.envs.group import Group
from torchbeast.envs.protocol import MAX_FAULT_BYTES

# An env's own method, `Members._make` and `NativeVectorEnv._step_with_resets`.
_STARTING = {"reset", "_make", "_step_with_resets"}
_FRAMES_SHOWN = 8


def activity_of(thread: int | None) -> wire.Activity:
    if (frame := sys._current_frames().get(thread or 0)) is None:
        return wire.Activity()
    stack = traceback.extract_stack(frame)
    text = "".join(traceback.format_list(users_frames(stack)[-_FRAMES_SHOWN:])).rstrip()
    for caller, _ in traceback.walk_stack(frame):
        # The failure that it is mending would otherwise be lost with it.
        if caller.f_code is Group._replace.__code__:
            text += f"\nIt was replacing an env: {caller.f_locals.get('reason')}"
    return wire.Activity(
        is_starting=any(entry.name in _STARTING for entry in stack),
        stack=text.encode(errors="backslashreplace")[-MAX_FAULT_BYTES:].decode(errors="ignore"),
    )
