"""Where groups enter and leave the pool, which is built later than the first of them."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torchbeast import _core
from torchbeast.protocol.frame_stacks import Stack


class GroupEntry(NamedTuple):
    """What the pool needs to step one group."""

    env_ids: range
    link: _core.Link
    frame_stacks: list[Stack]
    env_options: bytes | None  # Those of its hello, if its server takes any.
    step_timeout: float
    hear: Callable[[_core.Notice], None]


class Admission:
    """Adds groups to the pool, and passes on its notices. It lives on the fleet's event loop."""

    def __init__(self) -> None:
        self._pool: _core.ActorPool | None = None
        self._entries: dict[int, GroupEntry] = {}
        self._ids = itertools.count()
        self._env_options = b""

    async def set_env_options(self, env_options: bytes) -> None:
        self._env_options = env_options
        if self._pool:
            self._pool.set_env_options(env_options)

    async def attach(self, pool: _core.ActorPool, initial_state: Callable[[int], bytes]) -> None:
        self._pool, self._initial_state = pool, initial_state
        pool.set_env_options(self._env_options)
        asyncio.get_running_loop().add_reader(pool.notice_descriptor(), self.pass_on_notices)
        # In this order, a --deterministic batch does not depend on which group started first.
        for group in sorted(self._entries, key=lambda group: self._entries[group].env_ids.start):
            self._add(group)

    async def detach(self) -> None:
        if self._pool:
            self.pass_on_notices()
            asyncio.get_running_loop().remove_reader(self._pool.notice_descriptor())
            self._pool = None
            del self._initial_state

    @contextlib.contextmanager
    def admit(self, entry: GroupEntry) -> Iterator[None]:
        self._entries[group := next(self._ids)] = entry
        try:
            self._add(group)
            yield
        finally:
            del self._entries[group]
            if self._pool:
                self._pool.remove_group(group)

    def _add(self, group: int) -> None:
        if self._pool:
            env_ids, link, frame_stacks, env_options, timeout, _ = self._entries[group]
            state = self._initial_state(len(env_ids))
            self._pool.add_group(group, link, env_ids, state, timeout, frame_stacks, env_options)

    def pass_on_notices(self) -> None:
        assert self._pool
        for notice in self._pool.take_notices():
            if entry := self._entries.get(notice.group):
                entry.hear(notice)
