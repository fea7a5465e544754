"""The command lines of 2019. Each `parser` has those flags alone, so that forks can add theirs."""

import argparse
from collections.abc import Sequence
from typing import Any, Literal

from torchbeast.command_line import parse_flags
from torchbeast.config import OLD_SAVEDIR, Config, ServerConfig
from torchbeast.config_file import with_file
from torchbeast.presets import PRESETS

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


def make_parser(command: Command, has_defaults: bool = True) -> argparse.ArgumentParser:
    more = "As a command, it also takes every flag of `polybeast --help`."
    parser = argparse.ArgumentParser(command, epilog=more * (command != "polybeast_env"))
    defaults = dict(_DEFAULTS)
    if command == "polybeast_learner":
        defaults["savedir"] = OLD_SAVEDIR
    for name in FLAGS[command]:
        field = Config.model_fields[name]
        default = defaults.get(name, field.default)
        options: dict[str, Any] = {"action": "store_true", "help": field.description}
        if field.annotation is not bool:
            kind = type(default) if default is not None else str if name == "xpid" else int
            options = {"type": kind, "choices": _CHOICES.get(name)}
            options["help"] = f"{field.description} [{default}]"
        aliases = ["--num_threads"] * (command == "monobeast" and name == "num_learner_threads")
        default = default if has_defaults else argparse.SUPPRESS
        parser.add_argument(f"--{name}", *aliases, default=default, **options)
    return parser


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
    old, rest = make_parser(command, has_defaults=False).parse_known_args(flags)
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
