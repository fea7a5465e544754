"""One life of a server's groups: from reaching it to the first trouble, which ends them all."""

import asyncio
import functools
import math
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, NamedTuple, Protocol

from torchbeast._core import Ending, Notice, NoticeKind
from torchbeast.acting.connections import Connection
from torchbeast.acting.gate import Gate, Seat
from torchbeast.acting.hellos import Hellos
from torchbeast.acting.hosts import Host
from torchbeast.acting.lateness import Lateness
from torchbeast.acting.offers import Agreement, read_welcome
from torchbeast.acting.trouble import Trouble
from torchbeast.config import Config
from torchbeast.envs import protocol
from torchbeast.envs.faults import describe_envs
from torchbeast.envs.tasks import is_same_env
from torchbeast.errors import EnvError, UsageError
from torchbeast.journal import Journal


class Commons(NamedTuple):
    """What all the servers of one learner share."""

    config: Config
    hellos: Hellos
    agreement: Agreement
    gate: Gate
    journal: Journal
    review: Callable[[], bool]  # Has the fleet look at its servers. False if the run must end.


class Witness(Protocol):
    def note_up(self) -> None: ...

    def note_progress(self) -> None: ...

    def note_replacement(self, env_id: int, had_progressed: bool, cause: str) -> None: ...


class Attempt:
    def __init__(
        self, host: Host, groups: Sequence[range], commons: Commons, witness: Witness
    ) -> None:
        self._host, self._groups, self._commons, self._witness = host, groups, commons, witness
        self._ending: asyncio.Future[Trouble | None] = asyncio.Future()
        self._tasks: list[asyncio.Task[None]] = []
        self._connections: list[Connection] = []
        self._num_welcomed = self._num_seated = self._num_progressed = 0
        self.is_reached = self.is_late = self.ignores_options = False

    @property
    def is_over(self) -> bool:
        return self._ending.done()

    @property
    def is_welcomed(self) -> bool:
        return self._num_welcomed == len(self._groups)

    @property
    def is_up(self) -> bool:
        return self._num_seated == len(self._groups) and not self.is_over

    async def run(self) -> Trouble | None:
        """Returns None after a plain `end`. Call `clean_up` next."""
        self._start(self._open_groups())
        trouble = await self._ending
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        if trouble and trouble.ending == Ending.LOST and not trouble.is_hung:
            # How gRPC ends the streams that are still open when a drain's time is up.
            if "Cancelling all calls" in trouble.text:
                trouble.ending = Ending.LEFT
            trouble.text = await self._host.explain_loss() or trouble.text
        return trouble

    def end(self, trouble: Trouble | None = None) -> None:
        if not self.is_over:
            self._ending.set_result(trouble)

    async def clean_up(self) -> None:
        trouble = self._ending.result()
        await asyncio.gather(*(connection.close() for connection in self._connections))
        await self._host.leave(bool(trouble and trouble.is_hung))
        self._connections.clear()
        self._tasks.clear()

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.append(task := asyncio.create_task(work))
        task.add_done_callback(self._end_if_failed)

    def _end_if_failed(self, task: "asyncio.Task[None]") -> None:
        if task.cancelled() or (error := task.exception()) is None:
            return
        if isinstance(error, Trouble):
            self.end(Trouble(error.text, error.ending, error.is_hung, error.is_final))
        elif isinstance(error, UsageError):
            self.end(Trouble(str(error), Ending.REFUSAL))
        else:
            self.end(Trouble(str(error) if isinstance(error, EnvError) else repr(error)))

    async def _open_groups(self) -> None:
        await self._in_time("its envs", self._host.reach())
        served, env = self._host.env_name, self._commons.config.env
        if served is not None and not is_same_env(served, env):
            words = f"It serves {served}, not {env}. For both as tasks, give every server both."
            raise Trouble(words, Ending.REFUSAL)
        self.is_reached = True
        for env_ids in self._groups:
            self._start(self._keep_group(env_ids))
        raise Trouble(await self._host.wait_for_death())

    async def _keep_group(self, env_ids: range) -> None:
        config, hellos, agreement, gate, journal, review = self._commons
        host, envs = self._host, describe_envs(env_ids)
        hello = hellos.make(env_ids, host.is_remote)
        self._connections.append(connection := host.connect())
        reply = await self._in_time(envs, connection.greet(hello))
        offer, frame_stacks = read_welcome(reply, hello.info_keys)
        journal.note(reply.welcome.notes)
        agreement.vector_size = math.lcm(agreement.vector_size, reply.welcome.vector_size or 1)
        self._num_welcomed += 1
        agreement.propose(env_ids, host.name, name := f"{envs} on {host.name}", offer)
        review()
        await agreement.check(name, offer)

        lateness = Lateness(host, hello.id, config)
        timeout = config.step_timeout if host.has_deadlines else math.inf
        hear = functools.partial(self._hear, lateness)
        options = hello.options if protocol.OPTIONS in reply.welcome.features else None
        self.ignores_options |= options is None
        with gate.admit(Seat(env_ids, connection.link, frame_stacks, options, timeout, hear)):
            self._num_seated += 1
            if self.is_up:
                self._witness.note_up()
            raise await lateness.wait_for_hang(envs)

    async def _in_time(self, envs: str, work: Coroutine[Any, Any, Any]) -> Any:
        seconds = self._commons.config.start_timeout
        try:
            async with asyncio.timeout(seconds if self._host.has_deadlines else None):
                return await work
        except TimeoutError:
            self.is_late = True
            raise Trouble(
                f"{envs}: not built and reset within {seconds:g} s. "
                "Raise --start_timeout if the env is this slow.",
                is_hung=True,
            ) from None

    def _hear(self, lateness: Lateness, notice: Notice) -> None:
        text = notice.text.decode(errors="replace")
        match notice.kind:
            case _ if self.is_over:
                pass
            case NoticeKind.OVERDUE:
                lateness.note_overdue()
            case NoticeKind.ANSWERED:
                lateness.note_answer()
            case NoticeKind.REPLACED:
                self._witness.note_replacement(notice.env_id, notice.had_progressed, text)
            case NoticeKind.ENDED:
                self.end(Trouble(text, notice.ending))
            case NoticeKind.PROGRESSED:
                self._num_progressed += 1
                if self._num_progressed == len(self._groups):
                    self._witness.note_progress()
