"""What ranks tell each other before, and without, a process group. It imports no torch."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from torchbeast.errors import CollectiveError, UsageError

if TYPE_CHECKING:
    from torch.distributed import Store


# Set for the ranks of `torchbeast launch`, which starts them again whenever the hosts change.
RESTARTS_VARIABLE = "TORCHBEAST_RESTARTS"

_MOST_NAMED = 4


def read_ranks(rank_name: str, size_name: str) -> tuple[int, int] | None:
    """A rank and a size from the environment variables that torchrun sets, if they are there."""
    if size_name not in os.environ:
        return None
    rank, size = os.environ.get(rank_name, "unset"), os.environ[size_name]
    if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
        raise UsageError(
            f"{rank_name} is {rank} and {size_name} is {size}. Set {rank_name} from 0 to "
            f"{size_name} - 1, or unset both."
        )
    return int(rank), int(size)


def is_restarted() -> bool:
    """Whether this rank is one of `torchbeast launch`."""
    return RESTARTS_VARIABLE in os.environ


def read_local_ranks() -> tuple[int | None, int | None]:
    """LOCAL_RANK and LOCAL_WORLD_SIZE. Ranks that are started by hand may have only the first."""
    if both := read_ranks("LOCAL_RANK", "LOCAL_WORLD_SIZE"):
        return both
    if not (rank := os.environ.get("LOCAL_RANK", "0")).isdecimal():
        raise UsageError(f"LOCAL_RANK is {rank}. Set it to a number from 0, or unset it.")
    return int(rank) if "LOCAL_RANK" in os.environ else None, None


class Meeting:
    """A process that is on its own. It imports no torch."""

    rank = 0
    size = 1
    store: "Store | None" = None

    def exchange(self, value: Any) -> list[Any]:
        """Returns every rank's `value`, which must be JSON data. All ranks call it in turn."""
        return [value]

    def failure(self) -> str | None:
        """Why the first rank that left with an exception did so: a line, and then any traceback."""
        return None

    def recall(self, key: str) -> str | None:
        """What was remembered before torchrun restarted this job."""
        return None

    def remember(self, key: str, value: str) -> None:
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error:
            self.report(error)

    def report(self, error: BaseException) -> None:
        """Leaves the cause for the ranks that will miss this one."""


def error_of(failure: str) -> CollectiveError:
    """For what `Meeting.failure` returns. Its traceback becomes a note."""
    line, _, trace = failure.partition("\n")
    error = CollectiveError(line)
    if trace:
        error.add_note(trace)
    return error


def share_of(total: int, rank: int, size: int) -> range:
    """One of `size` runs that cover `range(total)`. The remainder goes to the lowest ranks."""
    each, remainder = divmod(total, size)
    start = rank * each + min(rank, remainder)
    return range(start, start + each + (rank < remainder))


def name_ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


def who_has_what(values: Sequence[Any]) -> str:
    """For one value from each rank: "8 on ranks 0, 2 but 9 on rank 1"."""
    ranks_by_value = defaultdict(list)
    for rank, value in enumerate(values):
        ranks_by_value[str(value)].append(rank)
    return " but ".join(f"{text} on {name_ranks(ranks)}" for text, ranks in ranks_by_value.items())


def check_same(views: Sequence[Mapping[str, Any]], topic: str, fix: str) -> None:
    """Refuses `views`, one from each rank, unless they are all equal."""
    differences = []
    for name in dict.fromkeys(name for view in views for name in view):
        values = [view.get(name, "absent") for view in views]
        if any(value != values[0] for value in values):
            differences.append(f"{name} is {who_has_what(values)}")
    if len(differences) > _MOST_NAMED:
        differences[_MOST_NAMED:] = [f"and {len(differences) - _MOST_NAMED} more"]
    if differences:
        raise UsageError(f"The ranks disagree on {topic}: {'; '.join(differences)}. {fix}")
