"""Trains as the 2019 monobeast did: with its defaults and network, on local envs."""

import argparse
from collections.abc import Sequence
from typing import Any

from torchbeast.compat import commands
from torchbeast.compat.flags import given_flags, make_parser, refuse_patches
from torchbeast.importing import lazy_exports
from torchbeast.settings.flags import exit_on_error

commands.set_up_process()
parser = make_parser("monobeast")

# They need torch, which --help should not wait for.
_HOMES = {
    **dict.fromkeys(("AtariNet", "Net"), "compat.nets:AtariNet"),
    **{
        f"compute_{term}_loss": "compat.nets" for term in ("baseline", "entropy", "policy_gradient")
    },
}
__getattr__ = lazy_exports("torchbeast", _HOMES)
__all__ = ["main", "parser", "test", "train"]
__all__ += _HOMES


def main(flags: argparse.Namespace | Sequence[str] | None = None) -> None:
    """Takes what `parser` returned, or a command line."""
    with exit_on_error("monobeast", is_command=not isinstance(flags, argparse.Namespace)):
        commands.run(_settings(flags))


def train(flags: argparse.Namespace) -> None:
    commands.run(_settings(flags) | {"mode": "train"})


def test(flags: argparse.Namespace, num_episodes: int = 10) -> None:
    commands.test(_settings(flags), num_episodes)


def _settings(flags: argparse.Namespace | Sequence[str] | None) -> dict[str, Any]:
    refuse_patches(globals())
    return commands.monobeast_settings(given_flags("monobeast", flags))


if __name__ == "__main__":
    main()
