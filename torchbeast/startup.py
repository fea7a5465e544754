"""Settles what a run will be, before torch is imported and anything is started."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torchbeast import presets
from torchbeast.acting.connections import ask_env_name
from torchbeast.config import Config
from torchbeast.envs.addresses import check_address
from torchbeast.envs.factory import EnvFactory, EnvSource
from torchbeast.errors import UsageError
from torchbeast.importing import name_of
from torchbeast.runs.directory import resumed_metadata
from torchbeast.runs.metadata import count_resumes


class Plan(NamedTuple):
    config: Config  # Complete, but for the xpid of a new run.
    factory: EnvFactory
    earlier_metadata: dict[str, Any]  # {} unless this is a resume.
    resumes: int
    warnings: list[str]


def make_plan(env: EnvSource | None, agent: str | Callable[..., Any] | None, given: Config) -> Plan:
    """Later wins: the preset, the saved settings of a resumed run, `given`, `env` and `agent`."""
    settings = given.model_dump(exclude_unset=True)
    for name, source in (("env", env), ("agent", agent)):
        if source is not None:
            settings[name] = _record_of(name, source)
    earlier = resumed_metadata(given.savedir, given.xpid)
    settings = presets.over_saved(settings, earlier.get("args", {}))
    settings |= {"savedir": given.savedir, "xpid": given.xpid}

    served = _ask_servers(Config(**settings))
    if served:
        settings.setdefault("env", next(iter(served.values())))
    config = presets.complete(settings)
    warnings = [
        f"{address} serves {name}, not {config.env}. This run trains on what it serves."
        for address, name in served.items()
        if name != config.env
    ]
    factory = EnvFactory(env or config.env, config.env_kwargs, config.vector_env == "auto")
    return Plan(config, factory, earlier, count_resumes(earlier), warnings)


def _record_of(name: str, source: Any) -> str:
    if isinstance(source, str):
        return source
    # An agent object is callable too, but it was built without this run's spaces and settings.
    if not callable(source) or (hasattr(source, "state_dict") and not isinstance(source, type)):
        raise UsageError(
            f"The {name} must be a name, a class or a function that builds one, "
            f"not a {type(source).__name__} object."
        )
    return name_of(source)


def _ask_servers(config: Config) -> dict[str, str]:
    addresses = [check_address(address, "--env_servers") for address in config.env_servers]
    return {address: ask_env_name(address, config.connect_timeout) for address in addresses}
