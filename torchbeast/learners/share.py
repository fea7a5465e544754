"""One learner's part of the settings that are totals."""

from typing import NamedTuple

from torchbeast.collective.shares import share_of
from torchbeast.config import Config
from torchbeast.envs.addresses import list_servers
from torchbeast.envs.tasks import Tasks
from torchbeast.errors import UsageError
from torchbeast.learners.placement import Place
from torchbeast.learners.quotas import count_cores


class Share(NamedTuple):
    env_ids: range
    batch_size: int
    queue_limit: int
    cores: int
    tasks: Tasks
    local_rank: int = 0
    vector_size: int = 1  # Each group gets a multiple of this many envs.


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
    # A file's list may change, so the fleet only warns of that.
    servers = list_servers(entry for entry in config.env_servers if not entry.startswith("@"))
    if len(env_ids) < len(servers):
        raise UsageError(
            f"--num_actors must be at least {len(servers) * place.size}, "
            "so that each learner has an env on each of its servers."
        )
    cores = max(1, count_cores() // place.local_size)
    # Taking turns, acting stops at a full batch by itself, and no group may be held back.
    queue_limit = len(batch) + len(env_ids) if config.deterministic else max(len(batch), len(queue))
    return Share(
        env_ids,
        len(batch),
        queue_limit,
        cores,
        Tasks.of_run(config.env, range(config.num_actors)),
        place.local_rank or 0,
    )
