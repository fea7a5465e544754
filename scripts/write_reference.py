"""Writes the reference, from the settings and the docstrings, to the file that is named."""

import functools
import importlib
import inspect
import json
import re
import sys
import typing
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic.fields import FieldInfo

import torchbeast
from torchbeast.compat.flags import FLAGS
from torchbeast.protocol import messages
from torchbeast.runs import checkpoints, metadata, replays
from torchbeast.settings.commands import (
    CompareCommand,
    EvalCommand,
    ExportCommand,
    LaunchCommand,
    PlotCommand,
    RendezvousCommand,
    SlurmCommand,
)
from torchbeast.settings.config import Config, ServerConfig, Settings
from torchbeast.settings.flags import flag_groups
from torchbeast.settings.presets import PRESETS
from torchbeast.trained.policy import TrainedPolicy

INTRODUCTION = """\
<!-- scripts/reference writes this page from the code. -->
# Reference

This page lists all that is public, with the [stock networks](agents.md#stock-networks) and their
arguments, an [env factory's arguments](envs.md#factories), [action masks](envs.md#masks-and-info)
and [`TORCHBEAST_NATIVE_GRPC`](architecture.md#the-build). Later versions keep these names and their
meanings, and may add to them. They may tune the flags' defaults and the presets, but not the
`torchbeast` preset, nor the network that a saved run's settings build. Any other module, name
or attribute is private, with or without an underscore, and so is the wording of messages, except
the 2019 status lines. A named tuple may gain fields at its end, so read it by name.

[Commands](#commands) · [Presets](#presets) · [Python](#python) · [2019 names](#2019-names) ·
[Files and protocols](#files-and-protocols)"""

ABOUT_COMMANDS = """\
## Commands

Each has `--help`. A flag that is on or off needs no value, and `--no-FLAG` turns it off. The exit
status is 2 for a wrong setting, 1 for a failure, and [75](experiments.md#pre-emption) for a run
to resume. Only the [2019 flags](#polybeast_learner-and-monobeast) may be shortened."""

COMMANDS: dict[str, tuple[type[Settings], str]] = {
    "polybeast": (
        Config,
        "Trains. Each flag is also a field of `Config` and a keyword of `train`. "
        "The defaults below are those of `Config`. A new run puts a [preset](#presets) on top of "
        "them, which is usually `recipe`, and a resumed run puts its saved settings there.",
    ),
    "polybeast_env": (ServerConfig, "Serves an env to [learners](fleet.md)."),
    "torchbeast eval RUN": (EvalCommand, "[Scores](experiments.md#evaluation) a run."),
    "torchbeast plot RUN...": (PlotCommand, "Draws [learning curves](trained.md#plots)."),
    "torchbeast compare RUN...": (CompareCommand, "[Compares](trained.md#comparing-runs) runs."),
    "torchbeast export RUN": (ExportCommand, "[Exports](trained.md#export) a policy."),
    "torchbeast launch COMMAND...": (
        LaunchCommand,
        "Runs this host's learners, in a job "
        "whose [hosts come and go](clusters.md#learners-that-come-and-go).",
    ),
    "torchbeast rendezvous": (RendezvousCommand, "Is where the hosts of such a job meet."),
    "torchbeast slurm COMMAND...": (SlurmCommand, "Runs a [Slurm job](clusters.md#slurm)."),
}

# A constructor also sets attributes that are private, so the public ones must be named.
ATTRIBUTES = {
    "Agent": ("observation_space", "action_space", "config"),
    "Encoder": ("size",),
    **dict.fromkeys(("GRUCore", "LSTMCore", "TransformerCore"), ("size",)),
    "Learner": ("agent", "config", "run_dir", "rank"),
    "PolicyHead": ("centre", "radius"),
    "RunningNorm": ("mean", "var"),
    "TrainedPolicy": ("agent", "players"),
}
NOT_BUILT_BY_USERS = {"Config", "Group", "Handle", "TrainedPolicy"}

MODULES_OF_2019 = (
    *("libtorchbeast", "nest"),
    *(f"torchbeast.{name}" for name in ("polybeast", *FLAGS)),
    *(f"torchbeast.core.{name}" for name in ("environment", "file_writer", "prof", "vtrace")),
)

RUN_FILES = "training.md#the-run-directory"
FORMATS = f"""\
## Files and protocols

Later versions open these files, and talk to these peers.

| What | Version | Described in |
|---|---|---|
| `model.tar` and other checkpoints | 1, {checkpoints.FORMAT_VERSION} | [Training]({RUN_FILES}) |
| `meta.json` | {metadata.FORMAT_VERSION} | [Training]({RUN_FILES}) |
| `replay-RANK.tar` | {replays.FORMAT_VERSION} | [Other methods](methods.md#replay) |
| `logs.csv`, `fields.csv` and their columns | | [Training]({RUN_FILES}) |
| A `--config` file | | [Training](training.md#settings) |
| A list of servers | | [Fleet](fleet.md#adding-and-removing-servers) |
| A rank table | | [Several learners](learners.md#starting) |
| What `torchbeast eval --json` prints | | [Experiments](experiments.md#evaluation) |
| An exported program's arguments | | [A trained run](trained.md#export) |
| `batched_env.proto` | {messages.VERSION} | [Protocol](protocol.md) |
| `rpcenv.proto` | 2019 | [Protocol](protocol.md#the-2019-protocol) |"""


def page() -> Iterator[str]:
    """Yields its paragraphs."""
    yield INTRODUCTION
    yield from commands()
    yield from presets()
    yield "## Python\n\n[Agents](agents.md) shows these in use."
    for package in (torchbeast, torchbeast.collective):
        for name in package.__all__:
            if not inspect.ismodule(thing := getattr(package, name)):
                yield from describe(f"{package.__name__}.{name}", thing)
            if thing is torchbeast.load:
                yield from describe("The policy that `load` returns", TrainedPolicy)
    yield "## 2019 names\n\n[Migration](migration.md) says where they differ from the originals."
    modules = map(importlib.import_module, MODULES_OF_2019)
    yield table(("Module", "Names"), [(code([m.__name__]), code(names_in(m))) for m in modules])
    yield FORMATS


def commands() -> Iterator[str]:
    yield ABOUT_COMMANDS
    for command, (model, about) in COMMANDS.items():
        yield f"### {command}\n\n{about}"
        for title, fields in flag_groups(model).items():
            rows = [flag_row(name, field) for name, field in fields.items()]
            yield table((title, "Default", "Meaning"), rows)
    yield "### polybeast_learner and monobeast"
    yield (
        "The [2019 trainers](migration.md). They take every flag of `polybeast`, and default to "
        "the `torchbeast` preset. Each module's `parser` has only its flags of 2019:"
    )
    rows = [(code([name]), code(f"--{flag}" for flag in FLAGS[name])) for name in FLAGS]
    yield table(("Module", "Flags"), rows)


def flag_row(name: str, field: FieldInfo) -> tuple[str, str, str]:
    flag = f"`--{field.alias or name}`"
    if typing.get_origin(field.annotation) is typing.Literal:
        flag += " " + ", ".join(typing.get_args(field.annotation))
    meaning = re.sub(r"(?<![`\w])--\w+", r"`\g<0>`", field.description or "")
    return flag, shown(field.default), meaning


def presets() -> Iterator[str]:
    yield "## Presets"
    yield "An empty cell is the default above. The [recipe](learning.md#the-recipe) adapts."
    named = {name: values for name, values in PRESETS.items() if values}
    rows = [
        (f"`--{flag}`", *(shown(values.get(flag)) for values in named.values()))
        for flag in Config.model_fields
        if any(flag in values for values in named.values())
    ]
    yield table(("Flag", *named), rows)


def shown(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if value in (None, (), {}):
        return ""
    return f"`{json.dumps(value) if isinstance(value, dict) else value}`"


def describe(title: str, thing: Any) -> Iterator[str]:
    name = thing.__name__
    yield f"### {title}"
    if not inspect.isclass(thing):
        yield f"`{name}{signature(thing)}`"
    elif issubclass(thing, Exception):
        yield f"A kind of `{thing.__mro__[1].__name__}`."
    elif issubclass(thing, tuple):
        yield "A named tuple."
    elif name not in NOT_BUILT_BY_USERS:
        yield f"`{name}{signature(thing.__init__)}`"
    if words := docstring(thing):
        # The lines of `Args:` become a list.
        yield re.sub(r"(?m)^    (\w+(?:, \w+)*):", r"- `\1`:", words.replace("Args:\n", ""))
    if thing is Config:
        yield "It is frozen, and its keywords and fields are the [flags](#polybeast)."
        yield "It holds no preset's values until a run has it: read those from `learner.config`."
    elif inspect.isclass(thing) and (rows := list(members(thing))):
        yield table(("Member", "Meaning"), rows)
    if name in ATTRIBUTES:
        yield f"Attributes: {code(ATTRIBUTES[name])}."


def members(owner: type) -> Iterator[tuple[str, str]]:
    fields = getattr(owner, "_fields", ())
    for name in fields:
        comment = re.search(rf"(?m)^    {name}:.*# (.*)", inspect.getsource(owner))
        yield code([name]), comment[1] if comment else ""
    for name, member in vars(owner).items():
        if name in fields or (name.startswith("_") and name != "__call__"):
            continue
        if isinstance(member, property | functools.cached_property):
            yield code([name]), docstring(member)
        elif callable(method := getattr(owner, name)):
            yield code([name + signature(method)]), docstring(method)


def signature(function: Any) -> str:
    """Without annotations, whose text changes with the versions of Python and torch."""
    parameters = inspect.signature(function).parameters.values()
    plain = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(plain))


def docstring(thing: Any) -> str:
    """Its own: neither torch's, nor the one that a named tuple makes up."""
    words = inspect.cleandoc(thing.__doc__ or "")
    return "" if words.startswith(f"{getattr(thing, '__name__', None)}(") else words


def names_in(module: ModuleType) -> list[str]:
    own = [
        name
        for name, thing in vars(module).items()
        if getattr(thing, "__module__", None) == module.__name__ and not name.startswith("_")
    ]
    return getattr(module, "__all__", own)


def code(words: Iterable[str]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(" ".join(c.split()).replace("|", r"\|") for c in cells) + " |"

    return "\n".join([line(header), "|---" * len(header) + "|", *map(line, rows)])


if __name__ == "__main__":
    Path(sys.argv[1]).write_text("\n\n".join(page()) + "\n", encoding="utf-8")
