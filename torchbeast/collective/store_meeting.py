"""A meeting of several ranks at a key-value store, on TCP or in a file."""

import concurrent.futures
import contextlib
import functools
import json
import os
import re
import secrets
import socket
import time
import traceback
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist
from torch.distributed import DistError, PrefixStore, Store

from torchbeast.collective.meeting import Meeting, error_of, name_ranks
from torchbeast.daemons import start_daemon
from torchbeast.errors import CollectiveError, UsageError

T = TypeVar("T")

_MAX_CAUSE, _MAX_TRACE = 900, 20_000  # Characters.

_TCP_URL = re.compile(r"tcp://\[?([\w.:-]+?)\]?:([0-9]{1,5})")
LOOPBACK = re.compile(r"localhost|127\.[0-9.]+|::1")
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.002, 0.5
_DIAL_SECONDS = _BRIEF_SECONDS = 5.0


class StoreMeeting(Meeting):
    """Waits for the other ranks. `store` holds no key of an earlier meeting or attempt."""

    store: Store

    def __init__(self, url: str | None, rank: int, size: int, timeout: float) -> None:
        self.rank, self.size, self._timeout = rank, size, timeout
        self._outlives_restarts = is_torchruns(url)
        self._exchanges, self._is_store_lost = 0, False
        self.hosts_store = rank == 0 and not (self._outlives_restarts or "file://" in (url or ""))
        self.store = self._shared = PrefixStore("torchbeast", open_store(url, rank, timeout))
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
        return self.ask_briefly(lambda store: read_key(store, "failure"))

    def report(self, error: BaseException) -> None:
        cause, trace = str(error), "".join(getattr(error, "__notes__", ()))
        if not isinstance(error, CollectiveError):
            cause = f"Rank {self.rank} failed with {type(error).__name__}: {error}"
            trace = "".join(traceback.format_exception(error)).rstrip()
        text = f"{' '.join(cause.split())[:_MAX_CAUSE]}\n{trace[-_MAX_TRACE:]}"
        data = text.rstrip().encode(errors="replace").decode()
        self.ask_briefly(lambda store: store.compare_set("failure", "", data))

    def ask_briefly(self, question: Callable[[Store], T]) -> T | None:
        """For use after a failure. None if the store has gone with a rank, or is cut off."""
        if not self._is_store_lost:
            try:
                return in_thread(lambda: question(self.store)).result(_BRIEF_SECONDS)
            except (RuntimeError, TimeoutError):
                self._is_store_lost = True
        return None

    def recall(self, key: str) -> str | None:
        return read_key(self._shared, f"kept/{key}") if self._outlives_restarts else None

    def remember(self, key: str, value: str) -> None:
        self._shared.set(f"kept/{key}", value)

    # torchrun's restart count can differ between hosts, so it cannot name a meeting. Each rank
    # shows a fresh token instead, and only a rank 0 that is alive now can answer it.
    def _call_roll(self) -> str:
        name = secrets.token_hex(8)

        def welcome_the_absent() -> list[int]:
            absent = [r for r in range(1, self.size) if not self.store.check([f"{name}/here/{r}"])]
            for rank in absent:
                if token := read_key(self.store, f"hello/{rank}"):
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
        for _ in attempts(self._timeout):
            # Read first: a rank that has what it needs may fail before this one looks.
            failure = read_key(self.store, "failure")
            if not (absent := find_absent()):
                return
            if failure:
                raise error_of(failure)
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


def read_key(store: Store, key: str) -> str | None:
    return store.get(key).decode() if store.check([key]) else None


def in_thread(work: Callable[[], T]) -> "concurrent.futures.Future[T]":
    """For a call to a store, which a dead network holds for ever. Its thread holds up no exit."""
    return start_daemon(work, "torchbeast store")[1]


def attempts(timeout: float) -> Iterator[None]:
    """Yields at once, and then after longer and longer pauses, until `timeout` has passed."""
    deadline, pause = time.monotonic() + timeout, _FIRST_PAUSE_SECONDS
    yield
    while (left := deadline - time.monotonic()) > 0:
        time.sleep(min(pause, left))
        pause = min(1.5 * pause, _LONGEST_PAUSE_SECONDS)
        yield


def is_torchruns(url: str | None) -> bool:
    """Whether torchrun hosts the store. It then lasts as long as the job, restarts included."""
    return url is None and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def open_store(url: str | None, rank: int, timeout: float) -> dist.Store:
    """`url` is tcp://HOST:PORT, file://PATH, or None for MASTER_ADDR and MASTER_PORT."""
    # If the script has a process group of its own, that one's store may be at this address.
    hosts_it = rank == 0 and not is_torchruns(url) and not dist.is_initialized()
    if url is None and not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise UsageError(
            "WORLD_SIZE is set, but not where the ranks meet. Use torchrun, or give "
            "--rendezvous tcp://HOST:PORT or file://PATH."
        )
    place = url or f"tcp://{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    store: dist.Store
    if place.startswith("file://"):
        store = _file_store(Path(place.removeprefix("file://")))
    elif address := split_tcp_url(place):
        store = host_store(*address) if hosts_it else dial_store(*address, timeout)
    elif url:
        raise UsageError(f"--rendezvous cannot be {url!r}. Write tcp://HOST:PORT or file://PATH.")
    else:
        raise UsageError(f"MASTER_ADDR and MASTER_PORT make {place!r}. Set a host and a port.")
    store.set_timeout(timedelta(seconds=timeout))
    return store


def split_tcp_url(url: str) -> tuple[str, int] | None:
    """The host and the port of tcp://HOST:PORT."""
    match = _TCP_URL.fullmatch(url)
    return (match[1], int(match[2])) if match and 0 < int(match[2]) < 2**16 else None


def _file_store(path: Path) -> dist.Store:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("ab").close()
    except OSError as error:
        raise UsageError(
            f"Cannot write to {path}: {error.strerror}. Change --rendezvous."
        ) from None
    return dist.FileStore(str(path))


# For the life of the process: other ranks may come to the next meeting before this one does.
@functools.cache
def host_store(host: str, port: int) -> dist.Store:
    try:
        # Left to itself, a store listens on every interface.
        is_local = LOOPBACK.fullmatch(host)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family).detach() if is_local else None
        return dist.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener
        )
    except (OSError, dist.DistError) as error:
        raise UsageError(
            f"Cannot listen on {host}:{port} ({str(error).splitlines()[0]}). "
            "Give --rendezvous a free port of this host."
        ) from None


def dial_store(host: str, port: int, timeout: float) -> dist.Store:
    # A store's own retries cannot be interrupted, and each prints a C++ stack.
    for _ in attempts(timeout):
        try:
            socket.create_connection((host, port), min(timeout, _DIAL_SECONDS)).close()
        except OSError as error:
            cause = error
        else:
            return dist.TCPStore(host, port, timeout=timedelta(seconds=timeout))
    raise CollectiveError(
        f"Nothing answered at {host}:{port} within {timeout:g} s ({cause}). Start the rank or "
        "the rendezvous that belongs there, or fix --rendezvous or --collective_timeout."
    )
