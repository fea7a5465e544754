"""Which envs each server runs, and in which groups."""

from collections.abc import Mapping, Sequence

from torchbeast.envs.atari import is_atari
from torchbeast.settings.config import Config
from torchbeast.settings.sizes import vector_spec_of

Assignment = dict[str, list[range]]  # The groups of each server.

# A vector env draws one random stream for its group, so groups must not follow the servers.
_DETERMINISTIC_GROUPS = 8
# With fewer, a step of an env in NumPy is nearly all the cost of its calls.
_FEWEST_VECTORIZED_ENVS = 256
# How far from an even share a change may leave a server, so that the others keep their envs.
_TOLERANCE = 0.25


def split(items: range, parts: int) -> list[range]:
    """Up to `parts` runs of nearly equal length, none empty."""
    parts = min(parts, len(items))
    return [items[i * len(items) // parts : (i + 1) * len(items) // parts] for i in range(parts)]


def assign_envs(
    env_ids: range,
    servers: Sequence[str],
    config: Config,
    before: Mapping[str, Sequence[range]],
    vector_size: int = 1,
) -> Assignment:
    """Moves the envs of as few servers as will do. Servers beyond one an env get none.

    Groups hold whole vector envs of `vector_size`.
    """
    if vector_size > 1:
        vectors = assign_envs(range(len(env_ids) // vector_size), servers, config, {})
        return {
            server: [env_ids[it.start * vector_size : it.stop * vector_size] for it in groups]
            for server, groups in vectors.items()
        }
    if config.deterministic:
        groups = split(env_ids, _count_fixed_groups(config, len(env_ids)))
        parts = split(range(len(groups)), len(servers))
        return {
            at: groups[part.start : part.stop] for at, part in zip(servers, parts, strict=False)
        }
    servers = sorted(servers, key=lambda server: server not in before)[: len(env_ids)]
    kept = _keep(len(env_ids), servers, before)
    taken = {env for groups in kept.values() for group in groups for env in group}
    free = [env for env in env_ids if env not in taken]
    takers = [server for server in servers if server not in kept]
    for server, part in zip(takers, split(range(len(free)), len(takers)), strict=True):
        runs = _runs_of(free[part.start : part.stop])
        each = -(-config.groups_per_server // len(runs))
        kept[server] = [group for run in runs for group in split(run, each)]
    return kept


def _count_fixed_groups(config: Config, num_envs: int) -> int:
    spec = vector_spec_of(config)
    if spec is None or is_atari(spec):
        return _DETERMINISTIC_GROUPS
    return max(1, min(_DETERMINISTIC_GROUPS, num_envs // _FEWEST_VECTORIZED_ENVS))


def _keep(
    num_envs: int, servers: Sequence[str], before: Mapping[str, Sequence[range]]
) -> Assignment:
    loads = {server: sum(map(len, before[server])) for server in servers if server in before}
    by_load, even = sorted(loads, key=loads.__getitem__), num_envs / max(1, len(servers))
    free = num_envs - sum(loads.values())
    while by_load:
        takers = len(servers) - len(by_load)
        if free >= takers and abs(free - takers * even) <= _TOLERANCE * takers * even:
            break
        free += loads[by_load.pop(-1 if free < takers * even else 0)]
    return {server: list(before[server]) for server in by_load}


def _runs_of(envs: Sequence[int]) -> list[range]:
    """A vector env's indices follow one another."""
    starts = [at for at, env in enumerate(envs) if at == 0 or env != envs[at - 1] + 1]
    ends = zip(starts, [*starts[1:], len(envs)], strict=True)
    return [range(envs[start], envs[stop - 1] + 1) for start, stop in ends]
