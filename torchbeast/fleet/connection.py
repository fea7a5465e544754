"""One connection to a server, from reaching it to the first fault, with its groups' deadlines."""

import asyncio
import functools
import math
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, NamedTuple, Protocol

from torchbeast._core import Ending, Notice, NoticeKind
from torchbeast.envs.factory import is_same_env
from torchbeast.envs.faults import describe_envs
from torchbeast.errors import EnvError, UsageError
from torchbeast.fleet.admission import Admission, GroupEntry
from torchbeast.fleet.dialing import ServerFault
from torchbeast.fleet.events import EventLog
from torchbeast.fleet.handshake import Handshakes, SpacesVote, read_welcome
from torchbeast.fleet.hosts import Host
from torchbeast.fleet.links import Connector
from torchbeast.protocol import messages
from torchbeast.settings.config import Config

# The bounds on how long a server may take to say what a late group is doing.
_ANSWER_SECONDS = 2.0, 10.0


class FleetContext(NamedTuple):
    """What all the servers of one learner share."""

    config: Config
    handshakes: Handshakes
    vote: SpacesVote
    admission: Admission
    event_log: EventLog
    review: Callable[[], bool]  # Has the fleet look at its servers. False if the run must end.


class ConnectionListener(Protocol):
    """Hears how a connection goes."""

    def note_up(self) -> None: ...

    def note_progress(self) -> None: ...

    def note_replacement(self, env_id: int, had_progressed: bool, cause: str) -> None: ...


class Deadlines:
    """Tells a group that hangs from one whose env is slow to reset."""

    def __init__(self, host: Host, group: str, config: Config) -> None:
        self._host, self._group, self._config = host, group, config
        self._is_overdue = asyncio.Event()
        self._replies = self._timeouts = 0
        self._was_starting = False

    def note_overdue(self) -> None:
        self._timeouts += 1
        self._is_overdue.set()

    def note_answer(self) -> None:
        self._replies += 1
        self._timeouts, self._was_starting = 0, False
        self._is_overdue.clear()

    async def wait_for_hang(self, envs: str) -> ServerFault:
        step_timeout, start_timeout = self._config.step_timeout, self._config.start_timeout
        seconds = min(max(step_timeout, _ANSWER_SECONDS[0]), _ANSWER_SECONDS[1])
        while await self._is_overdue.wait():
            replies = self._replies
            activity = await self._host.inspect(self._group, seconds)
            if replies != self._replies:
                continue
            self._is_overdue.clear()
            is_starting = bool(activity and activity.is_starting)
            # What follows a reset gets a whole timeout of its own.
            if not (is_starting or self._was_starting):
                words = f"gave no reply within {step_timeout:g} s; raise --step_timeout"
                break
            if is_starting and self._timeouts * step_timeout >= start_timeout:
                words = f"did not reset within {start_timeout:g} s; raise --start_timeout"
                break
            self._was_starting = is_starting
        where = f" It was here:\n{activity.stack}" if activity and activity.stack else ""
        return ServerFault(f"{envs} {words} if the env is this slow.{where}", is_hung=True)


class Connection:
    """Opens a server's groups and gives them to the pool. The first fault ends them all."""

    def __init__(
        self,
        host: Host,
        groups: Sequence[range],
        context: FleetContext,
        listener: ConnectionListener,
    ) -> None:
        self._host, self._groups, self._context, self._listener = host, groups, context, listener
        self._ending: asyncio.Future[ServerFault | None] = asyncio.Future()
        self._tasks: list[asyncio.Task[None]] = []
        self._connectors: list[Connector] = []
        self._num_welcomed = self._num_admitted = self._num_progressed = 0
        self.is_reached = self.is_late = self.ignores_options = False

    @property
    def is_over(self) -> bool:
        return self._ending.done()

    @property
    def is_welcomed(self) -> bool:
        return self._num_welcomed == len(self._groups)

    @property
    def is_up(self) -> bool:
        return self._num_admitted == len(self._groups) and not self.is_over

    async def run(self) -> ServerFault | None:
        """Returns None after a plain `end`. Call `clean_up` next."""
        self._start(self._open_groups())
        fault = await self._ending
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        if fault and fault.ending == Ending.LOST and not fault.is_hung:
            # How gRPC ends the streams that are still open when a drain's time is up.
            if "Cancelling all calls" in fault.text:
                fault.ending = Ending.LEFT
            fault.text = await self._host.explain_disconnect() or fault.text
        return fault

    def end(self, fault: ServerFault | None = None) -> None:
        if not self.is_over:
            self._ending.set_result(fault)

    async def clean_up(self) -> None:
        fault = self._ending.result()
        await asyncio.gather(*(connector.close() for connector in self._connectors))
        await self._host.leave(bool(fault and fault.is_hung))
        self._connectors.clear()
        self._tasks.clear()

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.append(task := asyncio.create_task(work))
        task.add_done_callback(self._end_if_failed)

    def _end_if_failed(self, task: "asyncio.Task[None]") -> None:
        if task.cancelled() or (error := task.exception()) is None:
            return
        if isinstance(error, ServerFault):
            self.end(ServerFault(error.text, error.ending, error.is_hung, error.is_final))
        elif isinstance(error, UsageError):
            self.end(ServerFault(str(error), Ending.REFUSAL))
        else:
            self.end(ServerFault(str(error) if isinstance(error, EnvError) else repr(error)))

    async def _open_groups(self) -> None:
        await self._in_time("its envs", self._host.reach())
        served, env = self._host.env_name, self._context.config.env
        if served is not None and not is_same_env(served, env):
            words = f"It serves {served}, not {env}. For both as tasks, give every server both."
            raise ServerFault(words, Ending.REFUSAL)
        self.is_reached = True
        for env_ids in self._groups:
            self._start(self._keep_group(env_ids))
        raise ServerFault(await self._host.wait_for_death())

    async def _keep_group(self, env_ids: range) -> None:
        config, handshakes, vote, admission, event_log, review = self._context
        host, envs = self._host, describe_envs(env_ids)
        hello = handshakes.make(env_ids, host.is_remote)
        self._connectors.append(connector := host.connect())
        reply = await self._in_time(envs, connector.greet(hello))
        env_spaces, frame_stacks = read_welcome(reply, hello.info_keys)
        event_log.note(reply.welcome.notes)
        vote.vector_size = math.lcm(vote.vector_size, reply.welcome.vector_size or 1)
        self._num_welcomed += 1
        vote.propose(env_ids, host.name, name := f"{envs} on {host.name}", env_spaces)
        review()
        await vote.check(name, env_spaces)

        deadlines = Deadlines(host, hello.id, config)
        timeout = config.step_timeout if host.has_deadlines else math.inf
        hear = functools.partial(self._hear, deadlines)
        options = hello.options if messages.OPTIONS in reply.welcome.features else None
        self.ignores_options |= options is None
        with admission.admit(
            GroupEntry(env_ids, connector.link, frame_stacks, options, timeout, hear)
        ):
            self._num_admitted += 1
            if self.is_up:
                self._listener.note_up()
            raise await deadlines.wait_for_hang(envs)

    async def _in_time(self, envs: str, work: Coroutine[Any, Any, Any]) -> Any:
        seconds = self._context.config.start_timeout
        try:
            async with asyncio.timeout(seconds if self._host.has_deadlines else None):
                return await work
        except TimeoutError:
            self.is_late = True
            raise ServerFault(
                f"{envs}: not built and reset within {seconds:g} s. "
                "Raise --start_timeout if the env is this slow.",
                is_hung=True,
            ) from None

    def _hear(self, deadlines: Deadlines, notice: Notice) -> None:
        text = notice.text.decode(errors="replace")
        match notice.kind:
            case _ if self.is_over:
                pass
            case NoticeKind.OVERDUE:
                deadlines.note_overdue()
            case NoticeKind.ANSWERED:
                deadlines.note_answer()
            case NoticeKind.REPLACED:
                self._listener.note_replacement(notice.env_id, notice.had_progressed, text)
            case NoticeKind.ENDED:
                self.end(ServerFault(text, notice.ending))
            case NoticeKind.PROGRESSED:
                self._num_progressed += 1
                if self._num_progressed == len(self._groups):
                    self._listener.note_progress()
