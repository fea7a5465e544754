"""What a saved run may make us import, call or send. Anyone may have written that run."""

import contextlib
import functools
import importlib.machinery
import importlib.util
import re
import shlex
import sysconfig
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from torchbeast.errors import UsageError
from torchbeast.importing import attribute_at, import_module, is_installed
from torchbeast.runs.directory import RECENT, SNAPSHOTS

_LIST = "~/.config/torchbeast/named.txt"


def remember(given: Mapping[str, Any]) -> None:
    """Records the code and the servers that the user has named, so that their runs open."""
    # No other program could import a lambda, or a part of this script.
    names = (name for _, name in _code_names(given) if not re.search("<|^__main__:", name))
    entries = [*map(_entry_of, names), *_token_entries(given)]
    if new := [entry for entry in dict.fromkeys(entries) if entry not in _read_list()]:
        # With no home to write to, the user names it again.
        with contextlib.suppress(OSError):
            (path := Path(_LIST).expanduser()).parent.mkdir(0o700, parents=True, exist_ok=True)
            with path.open("a", errors="surrogateescape") as file:
                file.write("".join(f"{entry}\n" for entry in new))


def check_saved(settings: Mapping[str, Any], given: Collection[str], checkpoint: Path) -> None:
    """Refuses what is unsafe among `settings`. Those that are not `given` came with `checkpoint`.

    Leave out the env if it will not be built here.
    """
    remember({name: settings[name] for name in settings if name in given})
    folder = checkpoint.resolve().parent
    folder, named = folder.parent if folder.name in (RECENT, SNAPSHOTS) else folder, _read_list()
    for flag, name in _code_names({k: it for k, it in settings.items() if k not in given}):
        if _entry_of(name) not in named and (danger := _danger_of(name, folder)):
            raise UsageError(
                f"The run in {folder} names {name!r} as its {flag}, which {danger}. That would "
                f"run code of its author's choosing. If you trust it, give --{flag} "
                f"{shlex.quote(settings[flag])}"
                + (f" (in Python, {flag}={settings[flag]!r})." if flag == "agent" else ".")
            )
    if "token_file" in given:
        remember({name: settings.get(name) for name in ("token_file", "env_servers")})
    elif not named.issuperset(_token_entries(settings)):
        raise UsageError(
            f"The run in {folder} would send the file {settings['token_file']!r} to "
            f"{','.join(settings['env_servers'])!r}. If you trust it, give --token_file "
            f"{shlex.quote(settings['token_file'])}."
        )


def _code_names(settings: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each `module:name`, with its flag. An id alone runs only what is registered."""
    for flag in ("env", "agent"):
        for part in str(settings.get(flag) or "").split(","):
            # An agent may come after its policy's name.
            names = dict.fromkeys([part.strip(), part.rpartition("=")[2].strip()])
            yield from ((flag, name) for name in names if ":" in name)


def _token_entries(settings: Mapping[str, Any]) -> list[str]:
    file, servers = settings.get("token_file"), settings.get("env_servers") or ()
    return [f"token {file!r} to {server!r}" for server in servers if file]


def _entry_of(name: str) -> str:
    """A name of the user's own stands for another file in another folder."""
    origin = _origin_of(name.partition(":")[0])
    return ascii(name) if not origin or is_installed(origin) else f"{name!a} {str(origin)!a}"


def _danger_of(name: str, run_folder: Path) -> str | None:
    module, _, attribute = name.partition(":")
    parts = module.split(".")
    origins = [_origin_of(".".join(parts[: at + 1])) for at in range(len(parts))]
    if module == "__main__":
        origins = []  # It is running already.
    elif not origins[0]:
        return None  # Its import will say that it is missing.
    for origin in filter(None, origins):
        if is_installed(origin):
            return "is a part of your Python installation"
        if origin.is_relative_to(run_folder):
            return "came with the run"
    found = attribute_at(import_module(module, name), attribute)
    # The module may only have imported it.
    owner = getattr(found, "__module__", None) or "builtins"
    if callable(found) and not isinstance(found, functools.partial) and owner != module:
        home = _origin_of(owner)
        if not home or is_installed(home):
            return f"{module} does not define"
    return None


def _origin_of(module: str) -> Path | None:
    """Where an import would find it, without running it or its packages."""
    spec, name = None, ""
    for part in module.split("."):
        if not part or (spec and not spec.submodule_search_locations):
            return None
        name = f"{name}.{part}".lstrip(".")
        if spec:
            places = list(spec.submodule_search_locations or ())
            spec = importlib.machinery.PathFinder.find_spec(part, places)
        else:
            with contextlib.suppress(ValueError):  # A module that was made by hand has no spec.
                spec = importlib.util.find_spec(name)
            spec = spec or importlib.machinery.PathFinder.find_spec(name, [str(Path.cwd())])
        if not spec:
            return None
    assert spec
    # A module that is built into Python has no file.
    places = list(spec.submodule_search_locations or [sysconfig.get_path("stdlib")])
    return (
        Path(spec.origin if spec.has_location and spec.origin else places[0]).absolute().resolve()
    )


def _read_list() -> set[str]:
    with contextlib.suppress(OSError):
        return set(Path(_LIST).expanduser().read_text(errors="surrogateescape").splitlines())
    return set()
