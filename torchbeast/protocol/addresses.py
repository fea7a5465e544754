"""The addresses that servers listen on and learners dial."""

import ipaddress
import os
import re
import socket
import stat
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from torchbeast.errors import UsageError
from torchbeast.files import read_text

MAX_SERVERS = 4096
# How long an editor or a script may take to write a list of servers.
_SAVE_SECONDS = 3.0

_HOST_AND_PORT = re.compile(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+):([0-9]{1,5})")
_PORT_RANGE = re.compile(r"(?!unix:)(.+):([0-9]{1,5})-([0-9]{1,5})")
_DNS = re.compile(r"(?i)dns:/*([\w.-]+):([0-9-]+)")
_RAY = re.compile(r"(?i)ray:([0-9]{1,9})")


class NoAddress(UsageError):
    """A name does not resolve, as that of a service does not while none of its hosts is up."""


def check_address(address: str, flag: str) -> str:
    if re.fullmatch("(?i)unix:.+", address):
        return f"unix:{address[5:]}"
    if (match := _HOST_AND_PORT.fullmatch(address)) and int(match[2]) < 2**16:
        return f"{match[1].lower()}:{int(match[2])}"
    raise UsageError(
        f"{flag}: {address[:200]!r} is not an address. "
        "Write HOST:PORT, such as 127.0.0.1:4431, or unix:PATH."
    )


def numbered_pipes(basename: str, count: int) -> list[str]:
    if not basename.startswith("unix:"):
        raise UsageError("--pipes_basename must begin with unix:, as unix:/tmp/polybeast does.")
    return [f"{basename}.{number}" for number in range(count)]


def is_private(address: str) -> bool:
    """Whether only this host can reach it."""
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or address.startswith("unix:")


def expand_ports(entry: str, flag: str) -> list[str]:
    """The addresses of HOST:FIRST-LAST, or the one address."""
    if not (match := _PORT_RANGE.fullmatch(entry)):
        return [check_address(entry, flag)]
    if not 0 < len(ports := range(int(match[2]), int(match[3]) + 1)) <= MAX_SERVERS:
        raise UsageError(f"{flag}: {entry} must go up, by fewer than {MAX_SERVERS} ports.")
    return [check_address(f"{match[1]}:{port}", flag) for port in ports]


def count_on_ray(entries: Sequence[str]) -> int:
    """The N of ray:N, or 0 for any other --env_servers."""
    if not (match := next(filter(None, map(_RAY.fullmatch, entries)), None)):
        return 0
    if len(entries) > 1 or not 0 < int(match[1]) <= MAX_SERVERS:
        raise UsageError(f"--env_servers ray:N must stand alone, with N from 1 to {MAX_SERVERS}.")
    return int(match[1])


def are_running(entries: Sequence[str]) -> bool:
    """Whether --env_servers names servers that the user has started, which choose their env."""
    return bool(entries) and not count_on_ray(entries)


def may_change(entry: str) -> bool:
    """Whether it stands for other servers at other times."""
    return bool(entry.startswith("@") or _DNS.fullmatch(entry) or _RAY.fullmatch(entry))


def list_fixed_servers(entries: Iterable[str]) -> list[str]:
    return list_servers(entry for entry in entries if not may_change(entry))


def list_servers(entries: Iterable[str]) -> list[str]:
    """What --env_servers stands for now, each address once. Looking a name up may take seconds."""
    servers: dict[str, None] = {}
    unknown = None
    for entry in entries:
        for word, source in _words_of(entry[1:]) if entry[0] == "@" else [(entry, "--env_servers")]:
            try:
                found = _look_up(word, source)
            except NoAddress as error:
                found, unknown = [], error
            for each in found:
                servers |= dict.fromkeys(expand_ports(each, source))
                if len(servers) > MAX_SERVERS:
                    raise UsageError(f"--env_servers has over {MAX_SERVERS} servers. List fewer.")
    if unknown and not servers:
        raise unknown
    return list(servers)


def list_servers_once_ready(entries: Sequence[str], name_seconds: float) -> list[str]:
    """As `list_servers`, but a file gets time to be written, and a name that long to resolve."""
    start, save_seconds = time.monotonic(), _SAVE_SECONDS * any(it[0] == "@" for it in entries)
    while True:
        try:
            return list_servers(entries)
        except UsageError as error:
            seconds = name_seconds if isinstance(error, NoAddress) else save_seconds
            if time.monotonic() >= start + seconds:
                raise
            time.sleep(0.1)


def _look_up(word: str, source: str) -> list[str]:
    """HOST:PORTS for each address of dns:NAME:PORTS. Any other word stays as it is."""
    if not (match := _DNS.fullmatch(word)):
        return [word]
    expand_ports(f"{match[1]}:{match[2]}", source)  # So that a mistake does not wait for the name.
    try:
        found = socket.getaddrinfo(match[1], None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise NoAddress(
            f"{source}: {match[1]} has no address ({error}). Start a host of that name, or fix it."
        ) from None
    hosts = sorted({str(address[0]) for *_, address in found})
    # A host with both kinds of address must not count twice.
    hosts = [host for host in hosts if ":" not in host] or [f"[{host}]" for host in hosts]
    return [f"{host}:{match[2]}" for host in hosts]


def check_owner(address: str) -> None:
    """In a folder such as /tmp, anyone may have put a socket where a learner will look."""
    if address.startswith("unix:") and os.path.exists(path := Path(address[5:])):  # noqa: PTH110
        is_public = path.parent.stat().st_mode & stat.S_IWOTH
        if is_public and {path.lstat().st_uid, path.stat().st_uid} - {0, os.geteuid()}:
            raise UsageError(
                f"{path} belongs to another user, in a folder where anyone can write. Give your "
                "server and your learner another --pipes_basename or address."
            )


def _words_of(name: str) -> Iterable[tuple[str, str]]:
    for number, line in enumerate(read_text(name, "--env_servers").splitlines(), 1):
        for word in line.partition("#")[0].replace(",", " ").split():
            yield word, f"--env_servers {name}, line {number}"
