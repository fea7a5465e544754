"""Reads settings from a command line and its --config file, and ends a command on an error."""

import argparse
import contextlib
import ctypes
import json
import os
import signal
import sys
import tomllib
import typing
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn, TypeVar

from pydantic.fields import FieldInfo

from torchbeast.errors import CollectiveError, EnvError, SaveError, UsageError, did_you_mean
from torchbeast.files import read_text
from torchbeast.settings.commands import PATH_IS_OPTIONAL
from torchbeast.settings.config import Config, Settings

# gRPC's own log would only repeat our errors. Both commands import this file before gRPC.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

SettingsT = TypeVar("SettingsT", bound=Settings)

USAGE = "%(prog)s [--FLAG VALUE ...]"

_STDOUT, _STDERR = 1, 2
_YES, _NO = ("true", "yes", "on", "1"), ("false", "no", "off", "0")


class _Parser(argparse.ArgumentParser):
    def __init__(self, command: str, usage: str, description: str) -> None:
        # A later flag could make a prefix in someone's script ambiguous.
        super().__init__(command, usage, description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See {self.prog} --help.")


class _PrintVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        print(describe_build())
        parser.exit()


class _Gather(argparse.Action):
    """A list or a JSON object that is given twice has the items of both."""

    def __call__(self, parser: Any, flags: argparse.Namespace, text: Any, *_: Any) -> None:
        if earlier := getattr(flags, self.dest, None):
            try:
                text = json.dumps(json.loads(earlier) | json.loads(text))
            except (ValueError, TypeError):
                text = text and f"{earlier},{text}"
        setattr(flags, self.dest, text)


def spell_switches(argv: Sequence[str], model: type[Settings]) -> list[str]:
    """Turns `--use_lstm False` into `--no-use_lstm`, and so on."""
    fields = model.model_fields.items()
    switches = {f"--{field.alias or name}" for name, field in fields if field.annotation is bool}
    words: list[str] = []
    for word in argv:
        flag, equals, value = word.partition("=")
        for part in [flag, value] if equals and flag in switches else [word]:
            # A run may be named 0 or 1.
            known = _YES + _NO if equals or "xpid" in model.model_fields else (_YES[0], _NO[0])
            if words[-1:] and words[-1] in switches and part.lower() in known:
                words[-1] = words[-1] if part.lower() in _YES else f"--no-{words[-1][2:]}"
            else:
                words.append(part)
    return words


def describe_build() -> str:
    # Only now: --help should not wait for these.
    import importlib.metadata

    from torchbeast import _core

    native = "native gRPC, " if hasattr(_core, "GrpcLink") else ""
    return (
        f"torchbeast {importlib.metadata.version('torchbeast')}\n"
        f"links: shared memory, {native}grpcio, in-process"
    )


def add_version_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--version",
        action=_PrintVersion,
        nargs=0,
        default=argparse.SUPPRESS,
        help="show the version and the links of this build, and exit",
    )


def flag_groups(model: type[Settings]) -> dict[str, dict[str, FieldInfo]]:
    """Each class that declares fields is one group of the help, titled by its docstring."""
    groups = {}
    for owner in reversed(model.__mro__):
        declared = vars(owner).get("__annotations__", ())
        if names := [name for name in declared if name in model.model_fields]:
            groups[owner.__doc__ or ""] = {name: model.model_fields[name] for name in names}
    return groups


def parse_flags(
    model: type[SettingsT], command: str, description: str, argv: Sequence[str] | None
) -> SettingsT:
    """Returns settings in which only the flags that were given count as set."""
    parser = _Parser(command, USAGE, description)
    add_version_flag(parser)
    return model(**_parse(parser, model, argv))


def parse_flags_and_runs(
    model: type[SettingsT],
    command: str,
    description: str,
    argv: Sequence[str],
    takes_several: bool = False,
    file: str = "checkpoint",
) -> tuple[SettingsT, list[str]]:
    usage = f"%(prog)s RUN{'...' * takes_several} [--FLAG VALUE ...]"
    parser = _Parser(command, usage, description)
    about = f"A run directory, its --xpid, or a {file}."
    parser.add_argument("RUN", nargs="+" if takes_several else 1, help=about)
    runs = (flags := _parse(parser, model, argv)).pop("RUN")
    return model(**flags), runs


def parse_flags_and_command(
    model: type[SettingsT], command: str, description: str, argv: Sequence[str]
) -> tuple[SettingsT, list[str]]:
    """For flags that each take a value, and then another command with all of its own."""
    words, end = list(argv), 0
    while end < len(words) and words[end].startswith("-") and words[end] != "--":
        end += 1 if "=" in words[end] else 2
    parser = _Parser(command, f"{USAGE} COMMAND ...", description)
    settings, rest = model(**_parse(parser, model, words[:end])), words[end:]
    if not (rest := rest[rest[:1] == ["--"] :]):
        parser.error("it needs a command to run, such as polybeast --xpid NAME")
    return settings, rest


def _parse(parser: _Parser, model: type[Settings], argv: Sequence[str] | None) -> dict[str, Any]:
    for title, fields in flag_groups(model).items():
        group = parser.add_argument_group(title)
        for name, field in fields.items():
            group.add_argument(f"--{field.alias or name}", **_flag_options(field))
    argv = spell_switches(sys.argv[1:] if argv is None else argv, model)
    flags, unknown = parser.parse_known_intermixed_args(argv)
    if unknown:
        typed = unknown[0].partition("=")[0]
        if not typed.startswith("-"):
            raise UsageError(
                f"No flag takes {unknown[0]!r}. Put its flag before it, quotes around a value with "
                f"spaces, and commas between the items of a list. See {parser.prog} --help."
            )
        known = (f"--{field.alias or name}" for name, field in model.model_fields.items())
        hint = did_you_mean(typed, known)
        raise UsageError(f"There is no flag {typed}.{hint or f' See {parser.prog} --help.'}")
    return vars(flags)


def _flag_options(field: FieldInfo) -> dict[str, Any]:
    words = (field.description or "").replace("%", "%%")
    options: dict[str, Any] = {"default": argparse.SUPPRESS, "help": words}
    if field.annotation is bool:
        options["help"] += " [on]" if field.default else " [off]"
        return options | {"action": argparse.BooleanOptionalAction}
    if field.default not in (None, (), {}):
        options["help"] += f" [{field.default}]"
    if PATH_IS_OPTIONAL in field.metadata:
        return options | {"metavar": "PATH", "nargs": "?", "const": ""}
    if typing.get_origin(field.annotation) in (tuple, dict):
        options["action"] = _Gather
    is_choice = typing.get_origin(field.annotation) is typing.Literal
    return options | {"metavar": "|".join(typing.get_args(field.annotation)) if is_choice else "X"}


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keeps what envs print out of a command's result, even from C or from a child process."""

    def flush() -> None:
        sys.stdout.flush()
        ctypes.CDLL(None).fflush(None)

    flush()
    saved = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        flush()
        os.dup2(saved, _STDOUT)
        os.close(saved)


@contextlib.contextmanager
def exit_on_error(command: str, is_command: bool = True) -> Iterator[None]:
    """Ends the command without a traceback of ours where one would tell the user nothing."""
    if not is_command:
        yield
        return
    try:
        yield
    except (UsageError, EnvError, CollectiveError, SaveError) as error:
        print(f"{command}: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def with_file(given: Config) -> Config:
    """`given` on top of the settings in its --config, all of which then count as given."""
    if given.config is None:
        return given
    from torchbeast.settings import presets  # Only now: --help should not wait for NumPy.

    text = read_text(given.config, "--config")
    try:
        below = Config(**_parse_toml(text))
    except (ValueError, RecursionError) as error:
        hint = "" if isinstance(error, UsageError) else '. It must be TOML: env = "ALE/Pong-v5".'
        raise UsageError(f"--config {given.config}: {error}{hint}") from None
    flags = given.model_dump(exclude_unset=True, exclude={"config"})
    return Config(**presets.layer(below.model_dump(exclude_unset=True), flags))


def _parse_toml(text: str) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    # Only its text shows that 100.000 may not be 100.
    as_typed = tomllib.loads(text, parse_float=str)
    for key, value in tomllib.loads(text).items():
        name = key.lower().replace("-", "_").lstrip("_")
        if name in settings:
            raise UsageError(f"It sets {name} twice. Keep one.")
        if name == "config":
            raise UsageError("One file cannot name another. Drop its config.")
        if isinstance(value, dict) and not name.endswith(("kwargs", "options", "policies")):
            raise UsageError(f"Settings have no sections. Drop the line [{key}].")
        settings[name] = as_typed[key].replace("_", "") if isinstance(value, float) else value
    return settings
