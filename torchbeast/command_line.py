"""What the commands share: flags generated from settings, and how errors end a command."""

import argparse
import contextlib
import os
import signal
import sys
import typing
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn, TypeVar

from pydantic.fields import FieldInfo

from torchbeast.config import Settings
from torchbeast.errors import CollectiveError, EnvError, SaveError, UsageError, did_you_mean

# gRPC's own log would only repeat our errors. Both commands import this file before gRPC.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

SettingsT = TypeVar("SettingsT", bound=Settings)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See {self.prog} --help.")


def parse_flags(
    model: type[SettingsT], command: str, description: str, argv: Sequence[str] | None
) -> SettingsT:
    """Returns settings in which only the flags that were given count as set."""
    parser = _Parser(command, "%(prog)s [--FLAG VALUE ...]", description)
    return model(**_parse(parser, model, argv))


def parse_flags_and_run(
    model: type[SettingsT], command: str, description: str, argv: Sequence[str]
) -> tuple[SettingsT, str]:
    parser = _Parser(command, "%(prog)s RUN [--FLAG VALUE ...]", description)
    parser.add_argument("RUN", help="A run directory, its --xpid, or a checkpoint.")
    run = (flags := _parse(parser, model, argv)).pop("RUN")
    return model(**flags), run


def _parse(parser: _Parser, model: type[Settings], argv: Sequence[str] | None) -> dict[str, Any]:
    # Each class that declares fields is one group of the help, titled by its docstring.
    for owner in reversed(model.__mro__):
        names = [
            name for name in vars(owner).get("__annotations__", ()) if name in model.model_fields
        ]
        group = parser.add_argument_group(owner.__doc__ if names else None)
        for name in names:
            field = model.model_fields[name]
            group.add_argument(f"--{field.alias or name}", **_flag_options(field))
    flags, unknown = parser.parse_known_args(argv)
    if unknown:
        typed = unknown[0].partition("=")[0]
        hint = did_you_mean(typed, (f"--{name}" for name in model.model_fields))
        raise UsageError(f"There is no flag {typed}.{hint or f' See {parser.prog} --help.'}")
    return vars(flags)


def _flag_options(field: FieldInfo) -> dict[str, Any]:
    options: dict[str, Any] = {"default": argparse.SUPPRESS, "help": field.description}
    if field.annotation is bool:
        return options | {"action": argparse.BooleanOptionalAction}
    if field.default not in (None, (), {}):
        options["help"] += f" [{field.default}]"
    is_choice = typing.get_origin(field.annotation) is typing.Literal
    return options | {"metavar": "|".join(typing.get_args(field.annotation)) if is_choice else "X"}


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
