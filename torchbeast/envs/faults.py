"""Words an env's exception for a learner in another process."""

import itertools
import traceback
from collections.abc import Sequence
from pathlib import Path

from torchbeast.errors import EnvError

# An env that calls sys.exit() has failed like any other.
ENV_EXCEPTIONS = (Exception, SystemExit)
MAX_FAULT_BYTES = 2**16

_OUR_FOLDER = Path(__file__).parent.parent


def describe_envs(env_indices: Sequence[int]) -> str:
    if len(env_indices) == 1:
        return f"env {env_indices[0]}"
    return f"envs {env_indices[0]}-{env_indices[-1]}"


def env_raised(error: BaseException, env_indices: Sequence[int], method: str) -> EnvError:
    """An error whose text has the traceback from the user's first frame on."""
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = itertools.dropwhile(
        lambda frame: Path(frame.filename).is_relative_to(_OUR_FOLDER), report.stack
    )
    text = "".join(report.format()).rstrip()
    return EnvError(f"{describe_envs(env_indices)} failed in {method}:\n{text}")


def fault_text(error: Exception) -> str:
    """The error's message as a link can carry it: valid UTF-8, and of bounded size."""
    text = str(error).encode(errors="backslashreplace")
    return text[:MAX_FAULT_BYTES].decode(errors="ignore")
