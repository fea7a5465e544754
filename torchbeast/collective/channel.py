"""One rank's end of a process group: starts its operations, checks them and words their errors."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from torchbeast.collective.backends import cause_of
from torchbeast.collective.meeting import Meeting, error_of, who_has_what
from torchbeast.collective.watch import Watch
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
    is_queued: bool = False  # As on NCCL: see HOST_BACKENDS.
    watch: Watch | None = None
    parts: list["Channel"] = dataclasses.field(default_factory=list)
    # The sends and receives that have not started, and the list that will hold their works.
    transfers: list[dist.P2POp] = dataclasses.field(default_factory=list)
    transfer_works: list[Any] = dataclasses.field(default_factory=list)

    @property
    def process_groups(self) -> list[dist.ProcessGroup]:
        return [it.process_group for it in (self, *self.parts) if it.process_group is not None]

    def start(self, operation: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Calls a function of torch.distributed on this group, and returns its work, or None."""
        if not self._is_open():
            return None
        self._start_transfers()
        with self.failures():
            return operation(*arguments, group=self.process_group, **options)

    def transfer(self, operation: Callable[..., Any], buffer: torch.Tensor, peer: int) -> list[Any]:
        """Takes `dist.isend` or `dist.irecv`, and returns what to `wait` for.

        NCCL runs these one after the other, so that two which cross wait for each other, unless
        they start as a batch. There they start only with this rank's next other call or wait.
        """
        self._is_open()
        works = self.transfer_works
        self.transfers.append(
            dist.P2POp(operation, buffer, group=self.process_group, group_peer=peer)
        )
        if not self.is_queued:
            self._start_transfers()
        return works

    def wait(self, works: Sequence[Any]) -> None:
        self._start_transfers()
        with self.failures():
            for work in filter(None, works):
                work.wait()
            if self.is_queued and self.watch and self.device.type != "cpu":
                torch.accelerator.current_stream(self.device).synchronize()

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
            self,
            process_group=ours,
            rank=ours.rank(),
            size=ours.size(),
            parts=[],
            transfers=[],
            transfer_works=[],
        )
        self.parts.append(part)
        return part

    def close(self) -> None:
        """A backend hangs up only when nothing refers to it any more."""
        for channel in (self, *self.parts):
            channel.process_group = None

    @contextlib.contextmanager
    def failures(self) -> Iterator[None]:
        """Goes around any call to the backend. Raises CollectiveError, with the first cause."""
        self._raise_if_failed()
        try:
            yield
        except RuntimeError as error:
            self._raise_if_failed()
            raise error_of(
                self.meeting.failure()
                or f"Rank {self.meeting.rank} lost the others: one has died, has left, or is more "
                f"than --collective_timeout ({self.timeout:g} s) late. "
                f"The backend says: {cause_of(error)}"
            ) from None
        except ValueError:  # torch has forgotten a group that was aborted.
            self._raise_if_failed()
            raise
        if self.is_queued:  # An aborted kernel ends in silence, and nothing may use its result.
            self._raise_if_failed()

    def _raise_if_failed(self) -> None:
        if self.watch and self.watch.cause:
            raise error_of(self.watch.cause) from None

    def _is_open(self) -> bool:
        if self.process_group is None and self.size > 1:
            raise CollectiveError("This group has ended. Use it inside its `with` block.")
        return self.process_group is not None

    def _start_transfers(self) -> None:
        if self.transfers:
            batch, works = self.transfers, self.transfer_works
            self.transfers, self.transfer_works = [], []
            with self.failures():
                works += dist.batch_isend_irecv(batch)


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
