"""One rank's end of a process group: starts its operations, checks them and words their errors."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from torchbeast.collective.meeting import Meeting, who_has_what
from torchbeast.errors import CollectiveError

_DESCRIPTION_BYTES = 512


@dataclasses.dataclass
class Channel:
    """With no `process_group` it is a group of one, in which operations have nothing to send."""

    process_group: dist.ProcessGroup | None = None
    rank: int = 0
    size: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (Where the backend takes tensors.)
    timeout: float = 0.0
    checks: bool = False
    meeting: Meeting = dataclasses.field(default_factory=Meeting)
    parts: list["Channel"] = dataclasses.field(default_factory=list)

    def start(self, operation: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Calls a function of torch.distributed on this group, and returns its work, or None."""
        if self.process_group is None:
            if self.size > 1:
                raise CollectiveError("This group has ended. Use it inside its `with` block.")
            return None
        with self.failures():
            return operation(*arguments, group=self.process_group, **options)

    def wait(self, works: Sequence[Any]) -> None:
        with self.failures():
            for work in filter(None, works):
                work.wait()

    def check(self, describe: Callable[[], str]) -> None:
        """In the debug mode, refuses a collective unless all ranks describe it alike."""
        if not self.checks:
            return
        text = describe().encode()
        if len(text) > _DESCRIPTION_BYTES:
            digest = f"... {hashlib.sha256(text).hexdigest()[:8]}".encode()
            text = text[: _DESCRIPTION_BYTES - len(digest)] + digest
        row = torch.tensor(list(text.ljust(_DESCRIPTION_BYTES)), dtype=torch.uint8)
        rows = row.to(self.device).repeat(self.size, 1)
        self.gather_rows(rows).wait()
        texts = [bytes(row).decode(errors="ignore").rstrip() for row in rows.tolist()]
        if len(set(texts)) > 1:
            raise CollectiveError(
                f"The ranks' collectives differ: {who_has_what(texts)}. "
                "All ranks must make the same calls in the same order."
            )

    def gather_rows(self, rows: torch.Tensor, finish: Callable[[], Any] = lambda: None) -> "Handle":
        """Fills `rows` [size, N], of which this rank has written its own."""
        work = self.start(dist.all_gather, list(rows), rows[self.rank].clone(), async_op=True)
        return Handle(self, [work], finish)

    def split(self, partition: Sequence[Sequence[int]]) -> "Channel":
        """This rank's part of the world. All ranks must give the same lists of increasing ranks."""
        if self.process_group is None:
            return self
        with self.failures():
            ours, _ = dist.new_subgroups_by_enumeration(partition, timedelta(seconds=self.timeout))
        part = dataclasses.replace(
            self, process_group=ours, rank=ours.rank(), size=ours.size(), parts=[]
        )
        self.parts.append(part)
        return part

    def close(self) -> None:
        """A backend hangs up only when nothing refers to it any more."""
        for channel in (self, *self.parts):
            channel.process_group = None

    @contextlib.contextmanager
    def failures(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise CollectiveError(
                self.meeting.failure()
                or f"Rank {self.meeting.rank} lost the others: one has died, has left, or is more "
                f"than --collective_timeout ({self.timeout:g} s) late. "
                f"The backend says: {str(error).splitlines()[0]}"
            ) from None


class Handle:
    """An operation that is under way."""

    def __init__(self, channel: Channel, works: list[Any], finish: Callable[[], Any]) -> None:
        self._channel, self._works = channel, works
        self._finish: Callable[[], Any] | None = finish
        self._result = None

    def wait(self) -> Any:
        """Blocks, for at most the group's timeout, and returns the operation's result."""
        if self._finish:
            self._channel.wait(self._works)
            self._result, self._finish, self._works = self._finish(), None, []
        return self._result
