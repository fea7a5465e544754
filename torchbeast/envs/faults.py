"""Words an env's exception for a learner in another process."""

import itertools
import traceback
from collections.abc import Sequence
from pathlib import Path

from torchbeast.errors import EnvError

# An env that calls sys.exit() has failed like any other.
ENV_EXCEPTIONS = (Exception, SystemExit)

_OUR_FOLDER = Path(__file__).parent.parent


def describe_envs(env_indices: Sequence[int]) -> str:
    if len(env_indices) == 1:
        return f"env {env_indices[0]}"
    return f"envs {env_indices[0]}-{env_indices[-1]}"


def users_frames(stack: Sequence[traceback.FrameSummary]) -> list[traceback.FrameSummary]:
    """What our code called, and all below it."""

    def is_ours(frame: traceback.FrameSummary) -> bool:
        return Path(frame.filename).is_relative_to(_OUR_FOLDER)

    from_ours = itertools.dropwhile(lambda frame: not is_ours(frame), stack)
    return list(itertools.dropwhile(is_ours, from_ours))


def env_raised(error: BaseException, env_indices: Sequence[int], method: str) -> EnvError:
    """An error whose text has the traceback from the user's first frame on."""
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = users_frames(report.stack)
    text = "".join(report.format()).rstrip()
    return EnvError(f"{describe_envs(env_indices)} failed in {method}:\n{text}")
