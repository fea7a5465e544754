"""What a group that has not answered is doing, read off its thread's stack at no cost to a step."""

import sys
import traceback

from torchbeast.envs import batched_env_pb2 as wire
from torchbeast.envs.faults import users_frames

# An env's own method, and `Members.rebuild`.
_STARTING = {"reset", "rebuild"}
_FRAMES_SHOWN = 8


def activity_of(thread: int | None) -> wire.Activity:
    if (frame := sys._current_frames().get(thread or 0)) is None:
        return wire.Activity()
    stack = traceback.extract_stack(frame)
    text = "".join(traceback.format_list(users_frames(stack)[-_FRAMES_SHOWN:])).rstrip()
    return wire.Activity(
        is_starting=any(entry.name in _STARTING for entry in stack),
        stack=text.encode(errors="backslashreplace").decode(),
    )
