"""Trains an agent with IMPALA, starting local env servers unless told of others."""

import sys
from collections.abc import Sequence

from torchbeast.command_line import exit_on_error, parse_flags
from torchbeast.config import Config
from torchbeast.stopping import REQUEUE_STATUS

_HELP = f"{__doc__} Defaults are in brackets; a preset or a resumed run may replace them."


def main(argv: Sequence[str] | None = None) -> None:
    with exit_on_error("polybeast"):
        config = parse_flags(Config, "polybeast", _HELP, argv)

        from torchbeast.training import train  # Only now: --help should not wait for it.

        result = train(**config.model_dump(exclude_unset=True))
        if result.metrics.get("step", 0) < result.agent.config.total_steps:
            sys.exit(REQUEUE_STATUS)


if __name__ == "__main__":
    main()
