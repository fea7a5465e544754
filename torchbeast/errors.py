"""The errors that torchbeast raises on its own account."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """A setting is wrong. The message is one line that names the cause and the fix."""


class Diverged(UsageError):
    """The agent's numbers have become NaN or infinite, so its weights are not worth resuming."""


class EnvError(RuntimeError):
    """A group of envs failed. The message says where, with the env's traceback if it raised."""


class CollectiveError(RuntimeError):
    """Another rank failed, died, came too late or made another call. The message says which."""


class SaveError(OSError):
    """A file of the run could not be written. What was saved before is intact."""


def did_you_mean(typed: str, known: Iterable[str]) -> str:
    """Returns " Did you mean X?" for the nearest known name in any letter case, or ""."""
    by_lower_case = {name.lower(): name for name in known}
    near = difflib.get_close_matches(typed.lower(), by_lower_case, n=1, cutoff=0.7)
    return f" Did you mean {by_lower_case[near[0]]}?" if near else ""
