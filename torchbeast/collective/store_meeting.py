"""A meeting of several ranks at a TCP store or a file store."""

import contextlib
import json
import secrets
from collections.abc import Callable, Iterator
from typing import Any

from torch.distributed import DistError, PrefixStore, Store

from torchbeast.collective import stores
from torchbeast.collective.differences import name_ranks
from torchbeast.collective.meeting import Meeting
from torchbeast.errors import CollectiveError, UsageError

_MAX_FAILURE_CHARACTERS = 500


class StoreMeeting(Meeting):
    """Waits for the other ranks. `store` holds no key of an earlier meeting or attempt."""

    store: Store

    def __init__(self, url: str | None, rank: int, size: int, timeout: float) -> None:
        self.rank, self.size, self._timeout = rank, size, timeout
        self._outlives_restarts = stores.is_torchruns(url)
        self._exchanges = 0
        self.store = self._shared = PrefixStore("torchbeast", stores.open_store(url, rank, timeout))
        with self._store_errors():
            name = self._call_roll() if rank == 0 else self._answer_roll()
        self.store = PrefixStore(name, self._shared)

    def exchange(self, value: Any) -> list[Any]:
        self._exchanges += 1
        keys = [f"{self._exchanges}/{rank}" for rank in range(self.size)]
        with self._store_errors():
            self.store.set(keys[self.rank], json.dumps(value))
            self._wait(lambda: [r for r, key in enumerate(keys) if not self.store.check([key])])
            return [json.loads(self.store.get(key)) for key in keys]

    def failure(self) -> str | None:
        with contextlib.suppress(RuntimeError):  # The store may have gone with that rank.
            return _read(self.store, "failure")
        return None

    def report(self, error: BaseException) -> None:
        cause = " ".join(f"Rank {self.rank} failed with {type(error).__name__}: {error}".split())
        text = cause[:_MAX_FAILURE_CHARACTERS].encode(errors="replace").decode()
        with contextlib.suppress(RuntimeError):
            self.store.compare_set("failure", "", text)

    def recall(self, key: str) -> str | None:
        return _read(self._shared, f"kept/{key}") if self._outlives_restarts else None

    def remember(self, key: str, value: str) -> None:
        self._shared.set(f"kept/{key}", value)

    # torchrun's restart count can differ between hosts, so it cannot name a meeting. Each rank
    # shows a fresh token instead, and only a rank 0 that is alive now can answer it.
    def _call_roll(self) -> str:
        name = secrets.token_hex(8)

        def welcome_the_absent() -> list[int]:
            absent = [r for r in range(1, self.size) if not self.store.check([f"{name}/here/{r}"])]
            for rank in absent:
                if token := _read(self.store, f"hello/{rank}"):
                    self.store.set(f"welcome/{token}", f"{name} {self.size}")
            return absent

        self._wait(welcome_the_absent)
        return name

    def _answer_roll(self) -> str:
        token = secrets.token_hex(8)
        self.store.set(f"hello/{self.rank}", token)
        self._wait(lambda: [] if self.store.check([f"welcome/{token}"]) else [0])
        name, size = self.store.get(f"welcome/{token}").decode().split()
        if int(size) != self.size:
            raise UsageError(
                f"WORLD_SIZE is {size} on rank 0 but {self.size} on rank {self.rank}. "
                "Make it the same."
            )
        self.store.set(f"{name}/here/{self.rank}", "")
        return name

    def _wait(self, find_absent: Callable[[], list[int]]) -> None:
        for _ in stores.attempts(self._timeout):
            # Read first: a rank that has what it needs may fail before this one looks.
            failure = self.failure()
            if not (absent := find_absent()):
                return
            if failure:
                raise CollectiveError(failure)
        raise CollectiveError(
            f"Rank {self.rank} heard nothing from {name_ranks(absent)} within {self._timeout:g} s. "
            "Start every rank, or raise --collective_timeout."
        )

    @contextlib.contextmanager
    def _store_errors(self) -> Iterator[None]:
        try:
            yield
        except DistError as error:
            raise CollectiveError(
                f"Rank {self.rank} lost the store at which the ranks meet "
                f"({str(error).splitlines()[0]}). See the output of rank 0."
            ) from None


def _read(store: Store, key: str) -> str | None:
    return store.get(key).decode() if store.check([key]) else None
