"""What ranks tell each other before, and without, a process group."""

import os
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from torchbeast.errors import UsageError

if TYPE_CHECKING:
    from torch.distributed import Store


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


class Meeting:
    """A process that is on its own. It imports no torch."""

    rank = 0
    size = 1
    store: "Store | None" = None

    def exchange(self, value: Any) -> list[Any]:
        """Returns every rank's `value`, which must be JSON data. All ranks call it in turn."""
        return [value]

    def failure(self) -> str | None:
        """Why the first rank that left with an exception did so, if one has."""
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
