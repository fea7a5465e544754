"""How many envs and local servers a run gets, if its user does not say."""

from collections.abc import Mapping
from typing import Any

import gymnasium

from torchbeast import presets
from torchbeast.config import Config
from torchbeast.learners.quotas import count_cores

# With fewer, a server spends more on its groups than on its envs.
_ENVS_PER_CORE = 8
_ATARI_ENVS_PER_CORE = 16
# The policy lag grows with this.
_MAX_ENVS_PER_COLUMN = 8
_MAX_ENVS = 4096


def fleet_size(settings: Mapping[str, Any], is_alone: bool) -> dict[str, Any]:
    """The settings to add. The `torchbeast` preset keeps the sizes of 2019."""
    config, more = presets.complete(settings), dict[str, Any]()
    if config.preset == "torchbeast":
        return more
    # A preset's own count is for a native vector env.
    if "num_servers" not in settings and not _has_vector_env(config):
        more["num_servers"] = None
    if "num_actors" in settings:
        return more
    # Other ranks may have other cores, and --deterministic must not depend on them.
    heeds_cores = is_alone and not (config.deterministic or config.env_servers)
    # The learner fills a lone server's pauses, and a second group would halve each batch.
    if heeds_cores and count_cores() <= 2 and "groups_per_server" not in settings:
        more["groups_per_server"] = 1
    # The recipe's envs never follow the cores, so that it learns alike on any machine.
    if config.preset != "recipe":
        preset = Config(**presets.PRESETS[config.preset])
        # At the preset's policy lag.
        wanted = preset.num_actors * config.batch_size // preset.batch_size
        if heeds_cores:
            cores = more.get("num_servers", config.num_servers) or count_cores()
            most = _MAX_ENVS_PER_COLUMN * config.batch_size
            each = _ATARI_ENVS_PER_CORE if config.preset == "atari" else _ENVS_PER_CORE
            wanted = max(wanted, min(each * cores, most))
        more["num_actors"] = max(preset.num_actors, min(wanted, _MAX_ENVS))
    return more


def _has_vector_env(config: Config) -> bool:
    spec = gymnasium.registry.get(config.env)
    return config.vector_env == "auto" and bool(spec and spec.vector_entry_point)
