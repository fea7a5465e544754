"""Which rank this process is, from torchrun's variables and the rank table."""

import os
import socket
from typing import NamedTuple

from torchbeast.collective.meeting import read_ranks
from torchbeast.config import Config
from torchbeast.errors import UsageError
from torchbeast.learners.rank_table import Entry, is_this_host, read_rank_table


class Place(NamedTuple):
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
    local_rank, local_size = read_ranks("LOCAL_RANK", "LOCAL_WORLD_SIZE") or (None, 1)
    if local_rank is not None and given.num_learners not in (None, local_size):
        raise UsageError(
            f"--num_learners is {given.num_learners}, but torchrun started {local_size} on this "
            "host. Drop it, or make it equal to --nproc-per-node."
        )
    # Each torchrun counts as a host, even if two have one name, as containers may.
    host = f"{socket.gethostname()} {os.environ.get('GROUP_RANK', '')}"
    place = Place(*ranks, local_rank, local_size, host, is_launched=True)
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
