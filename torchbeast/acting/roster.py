"""The servers that a learner should be using."""

import dataclasses
import logging

from torchbeast.acting.dialing import Dialer
from torchbeast.acting.hosts import Host, LocalGrpcHost, LocalHost, RemoteHost, ThisProcess
from torchbeast.config import Config
from torchbeast.envs.addresses import list_servers, list_servers_once_saved
from torchbeast.envs.factory import EnvFactory
from torchbeast.errors import UsageError
from torchbeast.journal import Journal
from torchbeast.learners.share import Share

_MAX_DEFAULT_SERVERS = 16


class Roster:
    def __init__(self, config: Config, factory: EnvFactory, share: Share) -> None:
        self._config = config
        self.has_file = any(entry.startswith("@") for entry in config.env_servers)
        if config.env_servers:
            self._dialer = Dialer.for_remote_servers(config)
            self.names = list_servers_once_saved(config.env_servers)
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

    def reread(self, journal: Journal) -> bool:
        """Returns whether `names` changed. A file may be half saved, so it is read twice."""
        reading: list[str] | str
        try:
            reading = list_servers(self._config.env_servers)
        except UsageError as error:
            reading = str(error)
        is_steady, self._last_reading = reading == self._last_reading, reading
        if not is_steady:
            return False
        if isinstance(reading, str):
            if reading != self._told:
                journal.say(logging.WARNING, f"{reading} Until then, the servers stay as they are.")
            self._told = reading
            return False
        has_changed = set(reading) != set(self.names)
        self.names, self._told = reading, ""
        return has_changed
