"""The addresses that servers listen on and learners dial."""

import ipaddress
import os
import re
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


def list_servers(entries: Iterable[str]) -> list[str]:
    """What --env_servers stands for now, each address once. An entry may be @FILE."""
    servers: dict[str, None] = {}
    for entry in entries:
        for word, source in _words_of(entry[1:]) if entry[0] == "@" else [(entry, "--env_servers")]:
            servers |= dict.fromkeys(expand_ports(word, source))
            if len(servers) > MAX_SERVERS:
                raise UsageError(f"--env_servers has over {MAX_SERVERS} servers. List fewer.")
    return list(servers)


def list_servers_once_saved(entries: Sequence[str]) -> list[str]:
    """As `list_servers`, but it gives a file that is being written the time to be whole."""
    deadline = time.monotonic() + _SAVE_SECONDS * any(entry[0] == "@" for entry in entries)
    while True:
        try:
            return list_servers(entries)
        except UsageError:
            if time.monotonic() >= deadline:
                raise
            time.sleep(0.1)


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
