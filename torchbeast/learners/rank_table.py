"""The --rank_table file: a JSON list that gives each rank a host, a device and env servers."""

import collections
import ipaddress
import json
import re
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from torchbeast.envs.addresses import expand_ports
from torchbeast.errors import UsageError, did_you_mean

MAX_BYTES = 2**24
_MOST_NAMED = 10
_EXAMPLE = '[{"rank": 0, "host": "a", "device": "cuda:0", "env_servers": ["b:4431"]}]'


class Entry(NamedTuple):
    rank: int
    host: str
    device: str | None = None
    env_servers: tuple[str, ...] = ()


def read_rank_table(name: str, may_share_devices: bool) -> list[Entry]:
    """Returns the entries in the order of their ranks, or refuses with all that is wrong."""
    items = _read_json(Path(name).expanduser())
    problems: list[str] = []
    entries = []
    for position, item in enumerate(items, 1):
        found = list(_problems_of(item))
        problems += [f"entry {position}: {problem}" for problem in found]
        if not found:
            device = item["device"].strip().lower() if item.get("device") else None
            servers = tuple(address.strip() for address in item.get("env_servers") or ())
            entries.append(Entry(item["rank"], item["host"].strip().lower(), device, servers))
    problems += _problems_of_ranks(items)
    if not may_share_devices:
        problems += _shared_devices(entries)
    if len(problems) > _MOST_NAMED:
        problems[_MOST_NAMED:] = [f"and {len(problems) - _MOST_NAMED} more"]
    if problems:
        raise UsageError(f"--rank_table {name}: {'; '.join(problems)}.")
    return sorted(entries)


def is_this_host(host: str) -> bool:
    """By this host's name, with or without its domain, or by one of its IP addresses."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        ours = socket.gethostname().lower()
        return host in ("localhost", ours, ours.partition(".")[0]) or host.startswith(f"{ours}.")
    try:
        with socket.socket(socket.AF_INET6 if address.version == 6 else socket.AF_INET) as probe:
            probe.bind((host, 0))
    except OSError:
        return False
    return True


def _read_json(path: Path) -> list[Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ValueError(f"it is over {MAX_BYTES // 2**20} MiB")
        items = json.loads(data, object_pairs_hook=_with_lower_case_keys)
        if not (isinstance(items, list) and items):
            raise ValueError("it is not a list of entries")
    except OSError as error:
        raise UsageError(f"--rank_table {path}: {error.strerror}. Fix the path.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"--rank_table {path}: {error}. Write it as {_EXAMPLE}.") from None
    return items


def _with_lower_case_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    item: dict[str, Any] = {}
    for key, value in pairs:
        if (key := key.strip().lower()) in item:
            raise ValueError(f"an entry has {key!r} twice")
        item[key] = value
    return item


def _problems_of(item: Any) -> Iterator[str]:
    if not isinstance(item, dict):
        yield "it must be an object with a rank and a host"
        return
    for key in item:
        if key not in Entry._fields:
            hint = did_you_mean(key, Entry._fields) or f" Use {', '.join(Entry._fields)}"
            yield f"there is no key {key!r}.{hint}"
    if type(item.get("rank")) is not int:
        yield "rank must be a whole number"
    if not _matches(r"[\w.:-]+", item.get("host")):
        yield "host must be a host name or an IP address"
    if item.get("device") is not None and not _matches(r"cpu|[a-z]+:[0-9]{1,2}", item["device"]):
        yield f"device must be like cuda:0 or cpu, not {item['device']!r}"
    servers = item.get("env_servers") or []
    if not (isinstance(servers, list) and all(isinstance(server, str) for server in servers)):
        yield "env_servers must be a list of addresses"
        return
    for address in servers:
        try:
            if not address.strip().startswith("@"):
                expand_ports(address.strip(), "env_servers")
        except UsageError as error:
            yield str(error).rstrip(".")


def _matches(pattern: str, value: Any) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(pattern, value.strip().lower()))


def _problems_of_ranks(items: list[Any]) -> Iterator[str]:
    ranks = [item.get("rank") for item in items if isinstance(item, dict)]
    counts = collections.Counter(rank for rank in ranks if type(rank) is int)
    yield from (f"rank {rank} comes {n} times" for rank, n in counts.items() if n > 1)
    yield from (f"rank {rank} is missing" for rank in range(len(items)) if rank not in counts)


def _shared_devices(entries: list[Entry]) -> Iterator[str]:
    owners: dict[tuple[str, str], int] = {}
    for rank, host, device, _ in entries:
        if (
            device
            and device != "cpu"
            and (owner := owners.setdefault((host, device), rank)) != rank
        ):
            yield f"ranks {owner} and {rank} share {device} of {host}, which needs --backend gloo"
