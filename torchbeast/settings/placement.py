"""Which rank this process is, from torchrun's variables and the --rank_table file.

That file is a JSON list that gives each rank a host, a device and env servers.
"""

import collections
import ipaddress
import json
import os
import re
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from torchbeast.collective.meeting import read_local_ranks, read_ranks
from torchbeast.errors import UsageError, did_you_mean
from torchbeast.protocol.addresses import expand_ports, may_change
from torchbeast.settings.config import Config

MAX_BYTES = 2**24
_MOST_NAMED = 10
_EXAMPLE = '[{"rank": 0, "host": "a", "device": "cuda:0", "env_servers": ["b:4431"]}]'


class Entry(NamedTuple):
    """One rank of a --rank_table."""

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
            if not may_change(address.strip()):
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


class Place(NamedTuple):
    """Which of a run's learners this process is, and where it runs."""

    rank: int = 0
    size: int = 1
    local_rank: int | None = None
    local_size: int = 1
    host: str = ""
    device: str | None = None
    env_servers: tuple[str, ...] = ()
    is_launched: bool = False  # As one of a job's ranks, even if it is the only one.


def is_launched() -> bool:
    return "WORLD_SIZE" in os.environ


def find_place(given: Config) -> Place:
    ranks = read_ranks("RANK", "WORLD_SIZE")
    if ranks is None:
        place, *others = places_to_start(given, given.num_learners)
        if others:
            raise UsageError(
                "A Learner is one of several only under torchrun. Start the script with "
                f"`torchrun --standalone --nproc-per-node {place.size}`, or call torchbeast.train."
            )
        return place
    local_rank, local_size = read_local_ranks()
    if local_size and given.num_learners not in (None, local_size):
        raise UsageError(
            f"--num_learners is {given.num_learners}, but torchrun started {local_size} on this "
            "host. Drop it, or make it equal to --nproc-per-node."
        )
    # Each torchrun counts as a host, even if two have one name, as containers may.
    host = f"{socket.gethostname()} {os.environ.get('GROUP_RANK', '')}"
    place = Place(*ranks, local_rank, local_size or 1, host, is_launched=True)
    return _placed_by(_table(given), place) if given.rank_table else place


def places_to_start(given: Config, num_learners: int | None) -> list[Place]:
    """The learners of a command that no launcher started."""
    if given.rendezvous:
        raise UsageError("--rendezvous is for ranks that have RANK and WORLD_SIZE set. Drop it.")
    if not given.rank_table:
        count = num_learners or 1
        return [Place(rank, count, local_size=count) for rank in range(count)]
    table = _table(given)
    if elsewhere := [entry.host for entry in table if not is_this_host(entry.host)]:
        raise UsageError(
            f"--rank_table has ranks on {elsewhere[0]}, and this is {socket.gethostname()}. "
            "Run the command under torchrun on each host, or fix the table."
        )
    if given.num_learners not in (None, len(table)):
        raise UsageError(f"--rank_table has {len(table)} ranks. Drop --num_learners.")
    return [_at(entry, Place(size=len(table), local_size=len(table))) for entry in table]


def _table(given: Config) -> list[Entry]:
    assert given.rank_table
    return read_rank_table(given.rank_table, may_share_devices=given.backend == "gloo")


def _placed_by(table: list[Entry], place: Place) -> Place:
    if len(table) != place.size:
        raise UsageError(
            f"--rank_table has {len(table)} ranks, but {place.size} were started. Make them equal."
        )
    ours = [entry for entry in table if is_this_host(entry.host)]
    # torchrun numbers hosts as they arrive, so the table overrules its ranks where it can.
    if place.local_rank is not None and len(ours) == place.local_size:
        return _at(ours[place.local_rank], place)
    if table[place.rank] in ours:
        return _at(table[place.rank], place)
    raise UsageError(
        f"--rank_table has {len(ours)} ranks on this host, {socket.gethostname()}, but rank "
        f"{place.rank} is one of {place.local_size} that were started here. Make them agree."
    )


def _at(entry: Entry, place: Place) -> Place:
    return place._replace(rank=entry.rank, device=entry.device, env_servers=entry.env_servers)
