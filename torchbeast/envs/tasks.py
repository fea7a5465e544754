"""Which of the several envs in --env each index runs."""

import collections
import re
from typing import NamedTuple

from torchbeast.errors import UsageError

MAX_TASKS = 1024
# The tasks take turns this often over the indices, so that each server and learner has them all.
_TURNS = 8


class Tasks(NamedTuple):
    names: list[str]  # As the log shows them.
    first_env: int
    run_length: int  # Of neighbours that share a task, and so can share a vector env.

    @staticmethod
    def names_in(env: str) -> list[str]:
        names = [name.strip() for name in env.split(",") if name.strip()]
        if not 1 <= len(names) <= MAX_TASKS:
            raise UsageError(f"--env takes 1 to {MAX_TASKS} envs, with commas between them.")
        return names

    @staticmethod
    def of_run(env: str, env_ids: range, vector_size: int = 1) -> "Tasks":
        names, seen = [], collections.Counter[str]()
        for name in Tasks.names_in(env):
            seen[name] += 1
            names.append(name if seen[name] == 1 else f"{name}#{seen[name]}")
        each, rest = divmod(len(env_ids), len(names))
        if not each:
            raise UsageError(f"--num_actors must be at least {len(names)}, one for each task.")
        if vector_size > 1:
            return Tasks(names, env_ids.start, vector_size)
        lengths = range(1, 1 if rest else each // _TURNS + 1)
        return Tasks(names, env_ids.start, max((n for n in lengths if each % n == 0), default=1))

    def of(self, env_id: int) -> int:
        return (env_id - self.first_env) // self.run_length % len(self.names)


def is_same_env(one: str, other: str) -> bool:
    """An id is the same with or without the module that registers it."""

    def short(env: str) -> list[str]:
        return [re.sub(r"^[\w.]+:(?=.*[-/])", "", name.strip()) for name in env.split(",")]

    return short(one) == short(other)
