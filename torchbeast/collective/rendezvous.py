"""torchrun's rendezvous, at which the hosts of a job agree on who takes part in the next round."""

import contextlib
import json
import os
import secrets
import socket
import time
from datetime import timedelta
from typing import Any, NamedTuple

from torch.distributed import Store
from torch.distributed.elastic.rendezvous import RendezvousConnectionError
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import (
    DynamicRendezvousHandler,
    RendezvousTimeout,
)

from torchbeast.collective.store_meeting import LOOPBACK, dial_store, host_store
from torchbeast.errors import UsageError

# A host is out of the job after this many heartbeats have failed to come.
_HEARTBEAT_SECONDS, _MISSED_HEARTBEATS = 0.5, 8
# A job of a fixed size gains little by counting one out soon, so it waits this much longer.
_PATIENCE = 8
# All hosts rewrite one key, so larger jobs beat more slowly.
_HOSTS_AT_FULL_RATE = 8
# How long a round stays open once it has enough hosts. They look once a second.
_LAST_CALL_SECONDS = 1.5
_SILENT_SECONDS = 10.0
_THIS_LAUNCHER = secrets.token_hex(8)


class Job(NamedTuple):
    """What the hosts of a job have in common."""

    host: str  # And port of the store.
    port: int
    name: str
    fewest: int  # And most hosts.
    most: int


class Round(NamedTuple):
    """The hosts that train together until one comes or goes."""

    launchers: frozenset[str]
    ranks: range  # Of this host.
    variables: dict[str, str]  # For these ranks, as torchrun would set them.
    follows_failure: bool  # Whether a learner of any of these hosts failed in its last round.
    has_lost_all: bool  # Whether the job had an earlier round, none of whose hosts is in this one.


class _Backend(C10dRendezvousBackend):
    """A call may hang on a dead network. Once this is closed, its thread can do no harm."""

    is_closed = False
    answered_at = 0.0

    def _call_store(self, *arguments: Any, **options: Any) -> Any:
        if self.is_closed:
            raise RendezvousConnectionError("This connection was given up.")
        answer = super()._call_store(*arguments, **options)
        self.answered_at = time.monotonic()
        return answer


class Rendezvous:
    """One connection to a job's store. Its calls have no deadline: run them with `in_thread`."""

    def __init__(self, job: Job, timeout: float) -> None:
        """Hosts the store if its address is a free one of this host, or else waits for it."""
        self._job, self._store = job, _open(job, timeout)
        self._store.set_timeout(timedelta(seconds=_SILENT_SECONDS))
        self._backend = _Backend(self._store, job.name)
        # Otherwise the handler keeps the ranks' store for itself, and hangs when a host joins.
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        pace = max(1, job.most / _HOSTS_AT_FULL_RATE)
        self._handler = DynamicRendezvousHandler.from_backend(
            *(job.name, self._store, self._backend, job.fewest, job.most),
            local_addr=_own_address(job),
            timeout=RendezvousTimeout(
                join=timedelta(seconds=timeout),
                last_call=timedelta(seconds=_LAST_CALL_SECONDS * pace),
            ),
            keep_alive_interval=_HEARTBEAT_SECONDS * pace,  # type: ignore[arg-type]
            keep_alive_max_attempt=_MISSED_HEARTBEATS
            * (_PATIENCE if job.fewest == job.most else 1),
        )
        self._place, self._of_round = (0, 0), self._store
        self._finishes_before = self._count_finishes(0)

    @property
    def is_silent(self) -> bool:
        return time.monotonic() - self._backend.answered_at > _SILENT_SECONDS

    def next_round(self, num_learners: int, has_failed: bool) -> Round:
        """Leaves the round before, and waits for the other hosts."""
        info, last_key = self._handler.next_rendezvous(), f"torchbeast/{self._job.name}/hosts"
        self._place, self._of_round = (info.rank, info.world_size), info.store
        last = self._store.compare_set(last_key, "", "-").decode()
        info.store.set(f"host/{info.rank}", json.dumps([_THIS_LAUNCHER, num_learners, has_failed]))
        hosts = info.store.multi_get([f"host/{rank}" for rank in range(info.world_size)])
        launchers, counts, failures = zip(*map(json.loads, hosts), strict=True)
        self._store.set(last_key, " ".join(launchers))
        first = sum(counts[: info.rank])
        variables = {
            "WORLD_SIZE": sum(counts),
            "GROUP_RANK": info.rank,
            "GROUP_WORLD_SIZE": info.world_size,
            "MASTER_ADDR": info.bootstrap_store_info.master_addr,
            "MASTER_PORT": info.bootstrap_store_info.master_port,
        }
        return Round(
            frozenset(launchers),
            range(first, first + num_learners),
            {name: str(value) for name, value in variables.items()},
            any(failures),
            last != "-" and not set(last.split()) & set(launchers),
        )

    def has_changed(self) -> bool:
        """Whether a host waits to join, or one has left. Never once the job has finished."""
        if self.has_finished():
            return False
        with contextlib.suppress(KeyError):  # This host has been counted out.
            waiting = self._handler.num_nodes_waiting()
            return bool(waiting) or self._handler._get_world() != self._place
        return True

    def finish(self) -> None:
        self._count_finishes(1)

    def announce_leaving(self) -> None:
        self._of_round.set("leaving", "")

    def is_anyone_leaving(self) -> bool:
        return self._of_round.check(["leaving"])

    def has_finished(self) -> bool:
        """Whether the learners of any host have ended well since this one connected."""
        return self._count_finishes(0) > self._finishes_before

    def close(self) -> None:
        """The other hosts count this one out when its heartbeats fail to come."""
        self._backend.is_closed = True
        self._handler._stop_heartbeats()  # It waits for the last, which a dead network may hold.

    def _count_finishes(self, more: int) -> int:
        return self._store.add(f"torchbeast/{self._job.name}/finishes", more)


def answers(host: str, port: int) -> bool:
    with contextlib.suppress(OSError), socket.create_connection((host, port), _SILENT_SECONDS):
        return True
    return False


def _open(job: Job, timeout: float) -> Store:
    with contextlib.suppress(OSError, UsageError):
        family = socket.AF_INET6 if ":" in job.host else socket.AF_INET
        socket.create_server((job.host, job.port), family=family).close()
        return host_store(job.host, job.port)
    return dial_store(job.host, job.port, timeout)


def _own_address(job: Job) -> str:
    """That from which this host reaches the store, as its name may mean nothing to the others."""
    with socket.create_connection((job.host, job.port), _SILENT_SECONDS) as probe:
        address = probe.getsockname()[0]
    return job.host if LOOPBACK.fullmatch(address) else address
