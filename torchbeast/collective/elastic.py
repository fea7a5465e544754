"""Keeps this host's ranks in a job whose hosts come and go: `torchbeast launch`."""

import concurrent.futures
import contextlib
import logging
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from torch.distributed.elastic.rendezvous import RendezvousError, RendezvousTimeoutError

from torchbeast.collective.meeting import RESTARTS_VARIABLE
from torchbeast.collective.ranks import POLL_SECONDS, caught_signals, describe_status, run_ranks
from torchbeast.collective.rendezvous import Job, Rendezvous, Round, answers
from torchbeast.collective.store_meeting import in_thread
from torchbeast.errors import CollectiveError
from torchbeast.signals import REQUEUE_STATUS, WARNING_SIGNALS

T = TypeVar("T")

_USAGE_STATUS = 2
_LOOK_SECONDS = 0.25
_BRIEF_SECONDS = 5.0
# A failure after so long is taken for a new one.
_STEADY_SECONDS = 600.0
_STORE_ERRORS = RendezvousError, RuntimeError, OSError


class Limits(NamedTuple):
    """How long a host keeps trying."""

    timeout: float  # For the rendezvous, for enough hosts, and for ranks to stop.
    max_restarts: int


class _Signalled(Exception):
    pass


def take_part(command: Sequence[str], job: Job, num_learners: int, limits: Limits) -> int:
    """Runs `command` as this host's ranks, anew in each round. Returns the status to exit with."""
    # It would repeat, with tracebacks, what we say in a line.
    logging.getLogger("torch.distributed.elastic.rendezvous.dynamic_rendezvous").disabled = True
    with caught_signals() as caught:
        host = _Host(command, job, num_learners, limits, caught)
        try:
            return host.run()
        except _Signalled:
            _say(f"Stopped by {caught[0].name}. The same command goes on with the run.")
            return REQUEUE_STATUS if caught[0] in WARNING_SIGNALS else 128 + caught[0]
        finally:
            host.hang_up()


class _Host:
    def __init__(
        self,
        command: Sequence[str],
        job: Job,
        num_learners: int,
        limits: Limits,
        caught: list[signal.Signals],
    ) -> None:
        self._command, self._job, self._num_learners = command, job, num_learners
        self._limits, self._caught = limits, caught
        self._rendezvous: Rendezvous | None = None

    def run(self) -> int:
        last: Round | None = None
        failures, has_failed, is_newcomer = 0, False, True
        while current := self._meet(has_failed):
            failures += bool(last and current.follows_failure)
            # A host that came or went explains a failure.
            if last and last.launchers != current.launchers:
                failures, is_newcomer = 0, False
            elif last and not current.follows_failure:
                _say("The same hosts meet again. If this repeats, check that their clocks agree.")
            # A newcomer with a mistake in its command must give up before the others do.
            if failures > self._limits.max_restarts + (not is_newcomer):
                raise CollectiveError(
                    f"The learners failed {failures} times in a row on the same hosts. "
                    "The output of one of those has the cause."
                )
            started_at, status = time.monotonic(), self._train(current)
            if self._is_final(status, current):
                return status if status >= 0 else 1
            has_failed = status not in (-signal.SIGTERM, REQUEUE_STATUS)
            failures *= time.monotonic() - started_at < _STEADY_SECONDS
            last = current
        _say("The job has finished on other hosts.")
        return 0

    def _is_final(self, status: int, current: Round) -> bool:
        if status == 0:
            self._ask_briefly(Rendezvous.finish)
            return True
        # The warning that one host has got ends the ranks of all in this way.
        if status == REQUEUE_STATUS:
            return not self._ask_briefly(Rendezvous.is_anyone_leaving)
        is_own_mistake = status == _USAGE_STATUS and len(current.launchers) == 1
        return is_own_mistake or bool(self._ask_briefly(Rendezvous.has_finished))

    def _meet(self, has_failed: bool) -> Round | None:
        """None if the job finishes first."""
        job, deadline = self._job, time.monotonic() + self._limits.timeout
        while (left := deadline - time.monotonic()) > 0:
            try:
                if not self._rendezvous:
                    self._rendezvous = self._wait(lambda: Rendezvous(job, left))
                current = self._wait(
                    lambda: self._connected.next_round(self._num_learners, has_failed)
                )
                return None if self._wait(self._connected.has_finished) else current
            except RendezvousTimeoutError:
                if self._ask_briefly(Rendezvous.has_finished):
                    return None
                break
            except _STORE_ERRORS as error:
                if self._rendezvous:
                    _say(f"Lost the rendezvous at {job.host}:{job.port}. Waiting for it.")
                elif isinstance(error, CollectiveError):
                    raise
                self.hang_up()
                time.sleep(_LOOK_SECONDS)
        raise CollectiveError(
            f"No round of {job.fewest} hosts or more formed at {job.host}:{job.port} within "
            f"{self._limits.timeout:g} s. Start the others, lower --hosts or raise "
            "--collective_timeout."
        )

    def _train(self, current: Round) -> int:
        """Returns the first status of a rank that is not 0, or else 0."""
        ranks, variables = current.ranks, current.variables
        _say(
            f"Hosts {len(current.launchers)}, learners {variables['WORLD_SIZE']}. This host has "
            + (f"ranks {ranks[0]} to {ranks[-1]}." if len(ranks) > 1 else f"rank {ranks[0]}.")
        )
        if current.has_lost_all:
            _say(
                "No host of this job's last round is here. If it was of this run, and these hosts "
                "share no disk with those, the run starts from an older copy, or from step 0."
            )
        is_over, sent = False, list[signal.Signals]()

        def wait_for_change() -> None:
            try:
                while not (is_over or self._connected.has_changed()):
                    time.sleep(_LOOK_SECONDS)
            except _STORE_ERRORS:
                # Training needs no rendezvous. One that is back knows nothing of this round.
                while not (is_over or answers(self._job.host, self._job.port)):
                    time.sleep(_LOOK_SECONDS)

        def signals_so_far() -> list[signal.Signals]:
            if not sent and (self._caught or change.done()):
                is_warned = bool(self._caught) and self._caught[0] in WARNING_SIGNALS
                if is_warned:
                    self._ask_briefly(Rendezvous.announce_leaving)
                sent.append(self._caught[0] if is_warned else signal.SIGTERM)
            return sent + [signal.SIGKILL] * (self._caught.count(signal.SIGINT) > 1)

        change = in_thread(wait_for_change)
        variables = {**os.environ, **variables, RESTARTS_VARIABLE: "1"}
        try:
            statuses = run_ranks(
                self._command, ranks, variables, self._limits.timeout, signals_so_far
            )
        finally:
            is_over = True
        concurrent.futures.wait([change], _BRIEF_SECONDS)
        if not change.done():
            self.hang_up()
        for rank, status in statuses.items():
            if status is None or (status < 0 and -status not in (signal.SIGTERM, *WARNING_SIGNALS)):
                _say(describe_status(rank, status))
        if self._caught and set(statuses.values()) != {0}:
            # A run that could not save must not be requeued, as that might never end.
            is_resumable = {REQUEUE_STATUS, -self._caught[0]} & set(statuses.values())
            if self._caught[0] in WARNING_SIGNALS and not is_resumable:
                raise CollectiveError(f"Stopped by {self._caught[0].name}, and a learner failed.")
            raise _Signalled
        return next((status or 1 for status in statuses.values() if status != 0), 0)

    @property
    def _connected(self) -> Rendezvous:
        if not self._rendezvous:
            raise ConnectionError
        return self._rendezvous

    def hang_up(self) -> None:
        self._ask_briefly(Rendezvous.close)
        self._rendezvous = None

    def _wait(self, work: Callable[[], T]) -> T:
        """Ends on a signal, and when the store falls silent."""
        future = in_thread(work)
        while not concurrent.futures.wait([future], POLL_SECONDS).done:
            if self._caught:
                raise _Signalled
            if self._rendezvous and self._rendezvous.is_silent:
                raise ConnectionError
        return future.result()

    def _ask_briefly(self, question: Callable[[Rendezvous], T]) -> T | None:
        with contextlib.suppress(*_STORE_ERRORS):
            rendezvous = self._connected
            return in_thread(lambda: question(rendezvous)).result(_BRIEF_SECONDS)
        return None


def _say(text: str) -> None:
    print(f"torchbeast: {text}", file=sys.stderr, flush=True)
