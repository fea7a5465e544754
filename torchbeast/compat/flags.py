"""The command lines of 2019. Each `parser` has those flags alone, so that forks can add theirs."""

import argparse
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pydantic.fields import FieldInfo

from torchbeast.errors import UsageError
from torchbeast.settings.config import OLD_SAVEDIR, Config, OldSettings, ServerConfig
from torchbeast.settings.flags import (
    USAGE,
    add_version_flag,
    flag_groups,
    parse_flags,
    spell_switches,
    with_file,
)
from torchbeast.settings.presets import PRESETS

Command = Literal["polybeast_learner", "polybeast_env", "monobeast"]

DEFAULT_PIPES = "unix:/tmp/polybeast"

_OF_BOTH_LEARNERS = (
    *("mode", "xpid", "savedir", "disable_checkpoint", "disable_cuda", "use_lstm", "num_actors"),
    *("total_steps", "batch_size", "unroll_length", "num_learner_threads", "entropy_cost"),
    *("baseline_cost", "discounting", "reward_clipping", "learning_rate", "alpha", "momentum"),
    *("epsilon", "grad_norm_clipping"),
)
FLAGS: dict[Command, tuple[str, ...]] = {
    "polybeast_learner": (
        *("pipes_basename", *_OF_BOTH_LEARNERS, "num_inference_threads", "num_actions"),
        *("max_learner_queue_size", "write_profiler_trace"),
    ),
    "polybeast_env": ("pipes_basename", "num_servers", "env"),
    "monobeast": ("env", *_OF_BOTH_LEARNERS, "num_buffers"),
}
_DEFAULTS = PRESETS["torchbeast"] | {
    "pipes_basename": DEFAULT_PIPES,
    "num_servers": 4,
    "num_actions": 6,
}
# A parser's result cannot tell if these were given, and at their defaults they are better left out.
_ONLY_IF_CHANGED = {
    *("num_actions", "savedir", "num_learner_threads", "num_inference_threads"),
    *("use_lstm", "xpid", "num_buffers", "max_learner_queue_size"),
}
_CHOICES = {"mode": ("train", "test", "test_render"), "reward_clipping": ("abs_one", "none")}
_ABOUT = {
    "polybeast_learner": "Trains with the 2019 defaults, on servers that are running.",
    "polybeast_env": "Serves an env to learners.",
    "monobeast": "Trains with the 2019 defaults, on local envs.",
}

_FIXES = {
    **dict.fromkeys(
        (
            *("Net", "AtariNet", "inference", "learn", "act", "get_batch", "create_buffers"),
            *("compute_baseline_loss", "compute_entropy_loss", "compute_policy_gradient_loss"),
        ),
        "Put the change in a torchbeast.Agent, and give --agent module:Class",
    ),
    **dict.fromkeys(("create_env", "Env", "serve"), "Give --env module:callable"),
}


def make_parser(command: Command, is_for_command: bool = False) -> argparse.ArgumentParser:
    """The module's `parser`, or else the command's, which returns only the flags that it got."""
    more = "As a command, it also takes every flag of `polybeast --help`."
    about = f"{_ABOUT[command]} Defaults are in brackets."
    parser = argparse.ArgumentParser(command, USAGE, about, more * (command != "polybeast_env"))
    # Not on a module's `parser`, to which a fork may add its own.
    if is_for_command:
        add_version_flag(parser)
    defaults = _DEFAULTS | ({"savedir": OLD_SAVEDIR} if command == "polybeast_learner" else {})
    for title, fields in flag_groups(Config).items():
        group = parser.add_argument_group("Other" if title == OldSettings.__doc__ else title)
        for name in filter(FLAGS[command].__contains__, fields):
            default = defaults.get(name, fields[name].default)
            options = _flag_options(name, fields[name], default)
            aliases = ["--num_threads"] * (command == "monobeast" and name == "num_learner_threads")
            default = argparse.SUPPRESS if is_for_command else default
            group.add_argument(f"--{name}", *aliases, default=default, **options)
    return parser


def _flag_options(name: str, field: FieldInfo, default: Any) -> dict[str, Any]:
    words = field.description or ""
    if field.annotation is bool:
        return {"action": "store_true", "help": f"{words} [off]"}
    # --num_actions says in words when its default applies.
    if default is not None and name != "num_actions":
        # What `polybeast` does by default is not what these commands do.
        words = f"{words.partition(' By default')[0]} [{default}]"
    kind: Any = type(default) if default is not None else str if name == "xpid" else int
    if name == "total_steps":
        kind = _as_steps
    choices = _CHOICES.get(name)
    return {"type": kind, "choices": choices, "metavar": "|".join(choices or "X"), "help": words}


def _as_steps(text: str) -> int:
    try:
        return Config(**dict[str, Any](total_steps=text)).total_steps
    except UsageError as error:
        raise argparse.ArgumentTypeError(error) from None


def given_flags(
    command: Command, flags: argparse.Namespace | Sequence[str] | None
) -> dict[str, Any]:
    """The settings of a command line and its --config, or of what a `parser` returned."""
    if isinstance(flags, argparse.Namespace):
        parser = make_parser(command)
        found = {name: getattr(flags, name) for name in FLAGS[command] if hasattr(flags, name)}
        return {
            name: value
            for name, value in found.items()
            if name not in _ONLY_IF_CHANGED or value != parser.get_default(name)
        }
    argv = spell_switches(sys.argv[1:] if flags is None else flags, Config)
    old, rest = make_parser(command, is_for_command=True).parse_known_args(argv)
    new = parse_flags(Config, command, "", rest).model_dump(exclude_unset=True)
    return with_file(Config(**new | vars(old))).model_dump(exclude_unset=True)


def spell_out(argv: Sequence[str], *commands: Command) -> list[str]:
    """Completes each prefix that was unique in 2019, and that a newer flag may now share."""
    ours = {f"--{name}" for model in (Config, ServerConfig) for name in model.model_fields}
    old = {f"--{name}" for command in commands for name in FLAGS[command]}

    def complete(word: str) -> str:
        typed, equals, value = word.partition("=")
        found = [flag for flag in old if flag.startswith(typed)]
        is_prefix = typed.startswith("--") and typed not in ours and len(found) == 1
        return found[0] + equals + value if is_prefix else word

    return list(map(complete, argv))


def refuse_patches(namespace: Mapping[str, Any]) -> None:
    """`namespace` is the `globals()` of a command. Running on would ignore the user's code."""
    for name, fix in _FIXES.items():
        if name in namespace and namespace[name] is not _original(namespace, name):
            raise UsageError(
                f"{namespace['__name__']}.{name} was replaced, but the command does not call it. "
                f"{fix}."
            )


def _original(namespace: Mapping[str, Any], name: str) -> Any:
    try:
        return namespace["__getattr__"](name)
    except AttributeError:
        return None
