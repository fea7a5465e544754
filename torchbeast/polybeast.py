"""Trains an agent, starting local env servers unless told of others."""

import argparse
import sys
from collections.abc import Sequence

from torchbeast.compat import commands
from torchbeast.compat.flags import spell_out
from torchbeast.settings.config import Config
from torchbeast.settings.flags import exit_on_error, parse_flags, with_file

_HELP = f"{__doc__} Defaults are in brackets; a preset or a resumed run may replace them."


def main(argv: Sequence[str] | None = None) -> None:
    argv = spell_out(sys.argv[1:] if argv is None else argv, "polybeast_learner", "polybeast_env")
    with exit_on_error("polybeast"):
        given = with_file(parse_flags(Config, "polybeast", _HELP, argv))
        commands.run(given.model_dump(exclude_unset=True))


def run_env(flags: argparse.Namespace, actor_id: int) -> None:
    """One half of the 2019 command. Each env gets a seed of its own, whatever `actor_id` is."""
    from torchbeast import polybeast_env

    polybeast_env.main(flags)


def run_learner(flags: argparse.Namespace) -> None:
    """The other half."""
    from torchbeast import polybeast_learner

    polybeast_learner.main(flags)


if __name__ == "__main__":
    main()
