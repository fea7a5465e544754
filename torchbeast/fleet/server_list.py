"""Which servers a learner should be using, at the start and as files and names change."""

import asyncio
import dataclasses
import logging
import time

from torchbeast.envs.factory import EnvFactory
from torchbeast.errors import UsageError
from torchbeast.fleet.dialing import Dialer
from torchbeast.fleet.events import EventLog
from torchbeast.fleet.hosts import Host, LocalGrpcHost, LocalHost, RemoteHost, ThisProcess
from torchbeast.protocol.addresses import list_servers, list_servers_once_ready, may_change
from torchbeast.settings.config import Config
from torchbeast.settings.sizes import Share

_MAX_DEFAULT_SERVERS = 16
# Between two readings that ask a name server.
_LOOK_UP_SECONDS = 1.0


class ServerList:
    """Has the `names` of the servers, and makes a `Host` for each."""

    def __init__(self, config: Config, factory: EnvFactory, share: Share) -> None:
        self._config = config
        self._changing = list(filter(may_change, config.env_servers))
        self._next_reading_at = 0.0
        if config.env_servers:
            self._dialer = Dialer.for_remote_servers(config)
            self.names = list_servers_once_ready(config.env_servers, config.connect_timeout)
        elif config.num_servers == 0:
            self.names = [""]
            self._factory = dataclasses.replace(factory, atari_threads=share.cores)
        else:
            count = config.num_servers or min(share.cores, _MAX_DEFAULT_SERVERS)
            threads = max(1, share.cores // count)
            self._packed = dataclasses.replace(factory, atari_threads=threads).pack()
            # Those of --pipes_basename, which all learners of a host share.
            self.names = [str(share.local_rank * count + number) for number in range(count)]
        self._last_reading: list[str] | str = self.names
        self._told = ""

    def host(self, name: str) -> Host:
        if self._config.env_servers:
            return RemoteHost(name, self._dialer)
        if self._config.num_servers == 0:
            return ThisProcess(self._factory)
        if (basename := self._config.pipes_basename) or self._config.transport == "grpc":
            return LocalGrpcHost(self._packed, basename and f"{basename}.{name}")
        return LocalHost(self._packed)

    async def reread(self, event_log: EventLog) -> bool:
        """Returns whether `names` changed. A file may be half saved, so it is read twice."""
        if not self._changing or time.monotonic() < self._next_reading_at:
            return False
        has_names = any(not entry.startswith("@") for entry in self._changing)
        self._next_reading_at = time.monotonic() + _LOOK_UP_SECONDS * has_names
        reading: list[str] | str
        try:
            reading = await asyncio.to_thread(list_servers, self._config.env_servers)
        except UsageError as error:
            reading = str(error)
        is_steady, self._last_reading = reading == self._last_reading, reading
        if not is_steady:
            return False
        if isinstance(reading, str):
            if reading != self._told:
                event_log.say(
                    logging.WARNING, f"{reading} Until then, the servers stay as they are."
                )
            self._told = reading
            return False
        has_changed = set(reading) != set(self.names)
        self.names, self._told = reading, ""
        return has_changed
