"""Opens the key-value store at which ranks meet."""

import functools
import os
import re
import socket
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from torchbeast.errors import CollectiveError, UsageError

_TCP_URL = re.compile(r"tcp://\[?([\w.:-]+?)\]?:([0-9]{1,5})")
_LOOPBACK = re.compile(r"localhost|127\.[0-9.]+|::1")
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.002, 0.5
_DIAL_SECONDS = 5.0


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
    elif (match := _TCP_URL.fullmatch(place)) and 0 < int(match[2]) < 2**16:
        host, port = match[1], int(match[2])
        store = _host_store(host, port) if hosts_it else _dial_store(host, port, timeout)
    elif url:
        raise UsageError(f"--rendezvous cannot be {url!r}. Write tcp://HOST:PORT or file://PATH.")
    else:
        raise UsageError(f"MASTER_ADDR and MASTER_PORT make {place!r}. Set a host and a port.")
    store.set_timeout(timedelta(seconds=timeout))
    return store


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
def _host_store(host: str, port: int) -> dist.Store:
    try:
        # Left to itself, a store listens on every interface.
        is_local = _LOOPBACK.fullmatch(host)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family).detach() if is_local else None
        return dist.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener
        )
    except (OSError, dist.DistError) as error:
        raise UsageError(
            f"Rank 0 cannot listen on {host}:{port} ({str(error).splitlines()[0]}). "
            "Give --rendezvous a free port of rank 0's host."
        ) from None


def _dial_store(host: str, port: int, timeout: float) -> dist.Store:
    # A store's own retries cannot be interrupted, and each prints a C++ stack.
    for _ in attempts(timeout):
        try:
            socket.create_connection((host, port), min(timeout, _DIAL_SECONDS)).close()
        except OSError as error:
            cause = error
        else:
            return dist.TCPStore(host, port, timeout=timedelta(seconds=timeout))
    raise CollectiveError(
        f"Nothing answered at {host}:{port} within {timeout:g} s ({cause}). Start rank 0 there, "
        "or fix --rendezvous or --collective_timeout."
    )
