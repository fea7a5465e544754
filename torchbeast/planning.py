"""Settles what a run will be, before anything is started and, for one learner, before torch."""

import itertools
import secrets
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torchbeast.collective.meeting import Meeting, check_same, is_restarted
from torchbeast.envs.factory import EnvFactory, EnvSource
from torchbeast.envs.images import layout_of, mark_images
from torchbeast.envs.spaces import AnySpace
from torchbeast.errors import UsageError
from torchbeast.fleet.dialing import ask_env_names, choose_env
from torchbeast.importing import name_of, without_gc
from torchbeast.protocol.addresses import are_running
from torchbeast.runs import trust
from torchbeast.runs.directory import (
    CHECKPOINT,
    expand,
    find_checkpoint,
    refuse_mistyped_xpid,
    resumed_metadata,
    settings_of,
)
from torchbeast.runs.metadata import count_resumes
from torchbeast.settings import presets
from torchbeast.settings.changes import resumed_options
from torchbeast.settings.config import AccessSettings, Config
from torchbeast.settings.placement import Place
from torchbeast.settings.recipe import Situation, warn_of_few_steps
from torchbeast.settings.sizes import Share, fleet_size, share_at

AgentSource = str | Callable[..., Any] | Mapping[str, str | Callable[..., Any]]

# These describe a host, not the run.
_MAY_DIFFER_BY_RANK = {
    *("num_learners", "backend", "rendezvous", "rank_table", "disable_cuda", "torch_threads"),
    *("env_servers", "num_servers", "groups_per_server", "transport", "savedir", "pipes_basename"),
    *AccessSettings.model_fields,
    *("acting_device", "cuda_graphs", "fast"),
    *("connect_timeout", "start_timeout", "step_timeout", "collective_timeout"),
    "peer_timeout",
}
_NAME_A_TASK = {"env", "env_servers", "init_from", "preset", "rank_table"}
_SAY_NOTHING_NEW = {"xpid", "savedir", "total_steps", "time_limit", "num_learners", "rendezvous"}
# A script that torchrun restarts makes its runs again in the same order.
_launched_runs = itertools.count()


class Plan(NamedTuple):
    """A run's settings, its env, and this learner's place and share in it."""

    config: Config  # Complete, but for the xpid of a new run.
    factory: EnvFactory
    place: Place
    share: Share
    earlier_metadata: dict[str, Any]  # {} unless this is a resume.
    resumes: int
    holder: int  # The rank that sees the run's newest checkpoint.
    xpid_key: str  # Under which a new run's xpid is remembered for torchrun's restarts.
    warnings: list[str]
    given: Config
    settings: dict[str, Any]  # All but those of the preset.

    @property
    def fleet_config(self) -> Config:
        """A resume starts with the options that its loop had set, unless it is given new ones."""
        earlier = self.earlier_metadata
        options = resumed_options(self.config, earlier.get("args", {}), earlier.get("env_options"))
        return self.config.model_copy(update={"env_options": options})

    def fitted_to(
        self,
        spaces: tuple[AnySpace, AnySpace],
        own_methods: list[str],
        has_stock_network: bool,
        players: int,
    ) -> "Plan":
        """The plan for these spaces, an agent with these methods, and its number of players."""
        mark_images(spaces[0], self.config.channels)
        situation = Situation(self.place.size, *spaces, own_methods, has_stock_network, players)
        config = presets.complete(self.settings, situation)
        is_image = bool(layout_of(spaces[0]))
        if "network" not in self.settings and config.network == "resnet" and not is_image:
            config = config.model_copy(update={"network": "auto"})
        if config.preset == "recipe" and "normalize_returns" not in self.given.model_fields_set:
            config.model_fields_set.discard("normalize_returns")  # See `errors_of`.
        warnings = self.warnings + presets.unused_settings(self.given, config)
        return self._replace(config=config, share=share_at(self.place, config), warnings=warnings)


def meet(place: Place, given: Config) -> Meeting:
    if not place.is_launched:
        return Meeting()
    with without_gc():
        from torchbeast.collective.store_meeting import StoreMeeting

    return StoreMeeting(given.rendezvous, place.rank, place.size, given.collective_timeout)


def make_plan(
    env: EnvSource | None, agent: AgentSource | None, given: Config, place: Place, meeting: Meeting
) -> Plan:
    """Later wins: the preset, the saved settings of a resumed run, `given`, `env` and `agent`."""
    settings = given.model_dump(exclude_unset=True)
    for name, source in (("env", env), ("agent", agent)):
        if source is not None:
            settings[name] = _record_of(name, source)
    if place.env_servers:
        settings |= {"env_servers": place.env_servers, "num_servers": None}
    xpid_key = f"xpid/{next(_launched_runs)}" if place.is_launched else ""
    xpid = given.xpid or meeting.recall(xpid_key)
    if is_restarted() and not xpid:
        raise UsageError("Give --xpid, so that the learners find their run when the hosts change.")
    holder, run_name = 0, xpid
    if xpid and meeting.size > 1:
        from torchbeast.runs.copies import find_newest  # It imports torch, as the meeting has.

        holder, run_name = find_newest(given.savedir, xpid, meeting)
    earlier, source_settings = {}, {}
    if meeting.rank == holder:
        earlier = resumed_metadata(given.savedir, run_name, "env" in settings)
        if given.init_from and not earlier:
            source_settings = settings_of(given.init_from, given.savedir)
    earlier, source_settings, random_seed = meeting.exchange(
        [earlier, source_settings, secrets.randbits(31)]
    )[holder]
    named = set(settings)
    if given.xpid and not earlier and not named & _NAME_A_TASK:
        refuse_mistyped_xpid(given.savedir, given.xpid, is_alone=named <= _SAY_NOTHING_NEW)
    if source_settings:
        settings = presets.over_source(settings, source_settings)
    settings = presets.over_saved(settings, earlier.get("args", {}))
    settings |= {"savedir": given.savedir, "xpid": xpid}
    if settings.get("seed") is None:
        settings["seed"] = random_seed

    presets.require_secrets(Config(**settings), presets.MAY_HAVE_SECRETS)
    presets.check_tensor_env(Config(**settings))
    if meeting.rank == holder:
        _check_trusted(settings, named, given.init_from if source_settings else None)
    if served := ask_env_names(Config(**settings)):
        settings["env"] = choose_env(served, settings.get("env"), "env" in named)
    settings |= fleet_size(settings, is_alone=place.size == 1)
    config = presets.complete(settings, Situation(place.size))
    # Saved weights need the network that auto chose for them. A new run gets the recipe's.
    is_new = not (earlier or source_settings)
    if is_new and config.preset == "recipe" and settings.get("network") == "auto":
        del settings["network"]
    warnings = warn_of_few_steps(given, config)
    if given.xpid and not earlier and "env" not in settings:
        warnings.append(f"There is no run {xpid} to resume, so this one starts on {config.env}.")
    if place.env_servers and given.num_servers is not None:
        warnings.append("--num_servers has no effect on a rank whose --rank_table names servers.")
    if earlier.get("args", {}).get("rank_table") and not given.rank_table:
        warnings.append("This run had a --rank_table. Give it again to use its places and servers.")
    _check_ranks_agree(config, meeting)
    factory = EnvFactory(env or config.env, config.env_kwargs, config.vector_env == "auto")
    share = share_at(place, config)
    if config.num_actors % (num_tasks := len(share.tasks.names)):
        warnings.append(
            f"The first tasks get one env more than the others. Make --num_actors a multiple of "
            f"{num_tasks} to weigh them equally."
        )
    resumes = count_resumes(earlier)
    return Plan(
        config, factory, place, share, earlier, resumes, holder, xpid_key, warnings, given, settings
    )


def _check_trusted(settings: dict[str, Any], named: set[str], init_from: str | None) -> None:
    savedir = settings["savedir"]
    resumed = expand(savedir) / (settings["xpid"] or "") / CHECKPOINT
    in_use = settings | {"env": None} if are_running(settings.get("env_servers", ())) else settings
    trust.check_saved(in_use, named, find_checkpoint(init_from, savedir) if init_from else resumed)


def _record_of(name: str, source: Any) -> str:
    if isinstance(source, str):
        return source
    if name == "env" and isinstance(source, list | tuple):
        return ",".join(_record_of(name, task) for task in source)
    if name == "agent" and isinstance(source, Mapping):
        return ",".join(f"{policy}={_record_of(name, it)}" for policy, it in source.items())
    # An agent object is callable too, but it was built without this run's spaces and settings.
    if not callable(source) or (hasattr(source, "state_dict") and not isinstance(source, type)):
        raise UsageError(
            f"The {name} must be a name, a class or a function that builds one, "
            f"not a {type(source).__name__} object."
        )
    return name_of(source)


def _check_ranks_agree(config: Config, meeting: Meeting) -> None:
    settings = config.model_dump(mode="json", exclude=_MAY_DIFFER_BY_RANK)
    views = meeting.exchange({f"--{name}": value for name, value in settings.items()})
    check_same(views, "settings", "Give them all the same flags.")
