"""Notices that another rank has failed or is gone, so that no collective waits for it.

No backend does that in time. NCCL never reports a dead rank of its own host, and gloo waits out its
whole timeout for a host that has lost its power or its network.
"""

import contextlib
import itertools
import os
import threading
from collections.abc import Callable

from torch.distributed import Store

from torchbeast.collective.store_meeting import StoreMeeting, attempts, read_key
from torchbeast.errors import CollectiveError
from torchbeast.processes import start_of, system

# Silence is counted in these, so that it stands still while the whole job is suspended.
_TICK_SECONDS = 0.25
_FAREWELL_SECONDS = 2.0


class Watch:
    """Sets `cause`, and then calls `abort` on a thread of its own. All ranks make one together.

    A rank of this host is gone when its process is. Between hosts the ranks form a ring, in which
    each one listens for the heartbeat of the next.
    """

    def __init__(
        self,
        meeting: StoreMeeting,
        peer_timeout: float,
        backend_error: Callable[[], str | None],
        abort: Callable[[], None],
    ) -> None:
        self._own_finding: str | None = None
        self._meeting, self._peer_timeout = meeting, peer_timeout
        self._backend_error, self._abort = backend_error, abort
        peers = meeting.exchange([system(), os.getpid(), start_of(os.getpid())])
        self._local = {rank: it[1:] for rank, it in enumerate(peers) if it[0] == system()}
        self._next = (meeting.rank + 1) % meeting.size
        # What the store has said. Its calls have no deadline, so they get a thread of their own.
        self._failure: str | None = None
        self._heartbeat: int | str | None = None
        self._has_anyone_left = self._is_store_gone = False
        self._is_over = threading.Event()
        self._listener, self._judge = (
            threading.Thread(target=target, name="torchbeast watch", daemon=True)
            for target in (self._listen, self._keep_judging)
        )
        self._listener.start()
        self._judge.start()

    @property
    def cause(self) -> str | None:
        """Why the ranks cannot go on, in the form of `Meeting.failure`."""
        return self._own_finding or self._failure

    def stop(self) -> None:
        """Tells the others that this rank's exit will be no news."""
        self._is_over.set()
        self._judge.join()
        self._listener.join(_FAREWELL_SECONDS)
        self._meeting.ask_briefly(lambda store: store.add("left", 1))

    def wait_for_others(self) -> None:
        """A store ends with its host, so that rank gives the others a moment to read it."""
        for _ in attempts(_FAREWELL_SECONDS) if self._meeting.hosts_store else ():
            if self._meeting.ask_briefly(lambda store: store.add("left", 0)) == self._meeting.size:
                return

    def _listen(self) -> None:
        spans_hosts = len(self._local) < self._meeting.size
        with contextlib.suppress(RuntimeError):
            store = self._meeting.store.clone()  # type: ignore[attr-defined]
            for beat in itertools.count():
                self._failure = read_key(store, "failure")
                self._has_anyone_left = store.check(["left"])
                if spans_hosts:
                    store.set(f"heartbeat/{self._meeting.rank}", str(beat))
                is_near = self._next in self._local  # Then only the store can fall silent.
                self._heartbeat = beat if is_near else read_key(store, f"heartbeat/{self._next}")
                if self._is_over.wait(_TICK_SECONDS):
                    return
        self._is_store_gone = True

    def _keep_judging(self) -> None:
        heartbeat, silence = self._heartbeat, 0.0
        while not self._is_over.wait(_TICK_SECONDS):
            silence = (
                0.0 if heartbeat != (heartbeat := self._heartbeat) else silence + _TICK_SECONDS
            )
            if trouble := self._failure or self._backend_error() or self._find_loss(silence):
                if not self._failure:
                    self._own_finding = f"Rank {self._meeting.rank} lost the others: {trouble}."
                    self._meeting.report(CollectiveError(self._own_finding))
                self._abort()
                return

    def _find_loss(self, silence: float) -> str | None:
        if self._has_anyone_left:
            return None
        for rank, (pid, start) in self._local.items():
            # It may have ended in good order since the store was last asked.
            if start_of(pid) != start and not self._meeting.ask_briefly(_has_news):
                return f"rank {rank} has died"
        if self._is_store_gone:
            return "the store at which they meet has gone, with the process of rank 0"
        if silence >= self._peer_timeout:
            who = "rank 0" if self._next in self._local else f"rank {self._next}"
            return f"it heard nothing from {who} for --peer_timeout ({self._peer_timeout:g} s)"
        return None


def _has_news(store: Store) -> bool:
    return store.check(["left"]) or store.check(["failure"])
