"""How many envs and servers a run gets on this machine, and each learner's share of them.

In a container, the cores and the memory that a process may use are not the host's.
"""

import contextlib
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
from gymnasium.envs.registration import EnvSpec

from torchbeast.collective.meeting import share_of
from torchbeast.envs.factory import Tasks
from torchbeast.errors import UsageError
from torchbeast.protocol.addresses import count_on_ray, list_fixed_servers
from torchbeast.settings import presets
from torchbeast.settings.config import STOCK_AGENTS, Config
from torchbeast.settings.placement import Place

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")

# With fewer, a server spends more on its groups than on its envs.
_ENVS_PER_CORE = 8
_ATARI_ENVS_PER_CORE = 16
# The policy lag grows with this.
_MAX_ENVS_PER_COLUMN = 8
_MAX_ENVS = 4096


def count_cores() -> int:
    limits = [*_limits("", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    quotas = (math.ceil(quota / period) for quota, period in limits)
    return min([len(os.sched_getaffinity(0)), *quotas])


def memory_bytes() -> int:
    limits = [*_limits("", "memory.max"), *_limits("memory", "memory.limit_in_bytes")]
    of_host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([of_host, *(limit for (limit,) in limits)])


def _limits(controller: str, *names: str) -> Iterator[list[int]]:
    """The numbers in these files, for our cgroup and each above it. Version 2 has no controller."""
    with contextlib.suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                for folder in (own, *own.parents):
                    yield from _numbers([CGROUPS / controller / folder / name for name in names])


def _numbers(files: list[Path]) -> Iterator[list[int]]:
    # No limit is written as "max" or -1.
    with contextlib.suppress(OSError, ValueError):
        numbers = [int(word) for file in files for word in file.read_text().split()]
        if numbers and min(numbers) > 0:
            yield numbers


def fleet_size(settings: Mapping[str, Any], is_alone: bool) -> dict[str, Any]:
    """The settings to add. The `torchbeast` preset keeps the sizes of 2019."""
    config, more = presets.complete(settings), dict[str, Any]()
    if config.preset == "torchbeast":
        return more
    # A preset's own count is for a native vector env.
    if "num_servers" not in settings and not vector_spec_of(config):
        more["num_servers"] = None
    if "num_actors" in settings:
        return more
    # Other ranks may have other cores, and --deterministic must not depend on them.
    heeds_cores = is_alone and not (config.deterministic or config.env_servers)
    # The learner fills a lone server's pauses, and a second group would halve each batch.
    if heeds_cores and count_cores() <= 2 and "groups_per_server" not in settings:
        more["groups_per_server"] = 1
    # The envs of these never follow the cores, so that they learn alike on any machine.
    if config.preset not in ("recipe", "atari", *STOCK_AGENTS):
        preset = Config(**presets.PRESETS[config.preset])
        # At the preset's policy lag.
        wanted = preset.num_actors * config.batch_size // preset.batch_size
        if heeds_cores:
            cores = more.get("num_servers", config.num_servers) or count_cores()
            most = _MAX_ENVS_PER_COLUMN * config.batch_size
            each = _ATARI_ENVS_PER_CORE if config.preset == "impala" else _ENVS_PER_CORE
            wanted = max(wanted, min(each * cores, most))
        more["num_actors"] = max(preset.num_actors, min(wanted, _MAX_ENVS))
    return more


def vector_spec_of(config: Config) -> EnvSpec | None:
    """That of --env, if the run takes its native vector env."""
    spec = gymnasium.registry.get(config.env)
    return spec if config.vector_env == "auto" and spec and spec.vector_entry_point else None


class Share(NamedTuple):
    """One learner's part of the settings that are totals."""

    env_ids: range
    batch_size: int
    queue_limit: int
    cores: int
    tasks: Tasks
    local_rank: int = 0
    vector_size: int = 1  # Each group gets a multiple of this many envs.
    on_ray: int = 0  # Servers of ray:N. With 0, all of them.


def share_at(place: Place, config: Config) -> Share:
    for name in ("num_actors", "batch_size"):
        if getattr(config, name) < place.size:
            raise UsageError(
                f"--{name} is a total over the learners, so it must be at least {place.size}."
            )
    env_ids, batch, queue = (
        share_of(total, place.rank, place.size)
        for total in (config.num_actors, config.batch_size, config.max_learner_queue_size or 0)
    )
    if 0 < (on_ray := count_on_ray(config.env_servers)) < place.size or on_ray > config.num_actors:
        raise UsageError(
            f"--env_servers ray:N is a total over the learners, so N must be from {place.size} to "
            f"--num_actors ({config.num_actors})."
        )
    # Other lists may change, so the fleet only warns of those.
    servers = list_fixed_servers(config.env_servers)
    if len(env_ids) < len(servers):
        raise UsageError(
            f"--num_actors must be at least {len(servers) * place.size}, "
            "so that each learner has an env on each of its servers."
        )
    cores = max(1, count_cores() // place.local_size)
    return Share(
        env_ids,
        len(batch),
        max(len(batch), len(queue)),
        cores,
        Tasks.of_run(config.env, range(config.num_actors)),
        place.local_rank or 0,
        on_ray=len(share_of(on_ray, place.rank, place.size)),
    )
