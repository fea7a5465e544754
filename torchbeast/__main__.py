"""Works on a run directory."""

import json
import sys
from collections.abc import Sequence
from typing import Any

from torchbeast.command_line import exit_on_error, parse_flags_and_run
from torchbeast.command_settings import EvalCommand
from torchbeast.errors import UsageError

_USAGE = """usage: torchbeast COMMAND RUN [--FLAG VALUE ...]

  eval    plays episodes, and reports their mean return

RUN is a run directory, its --xpid, or a checkpoint such as RUN/best.tar.
`torchbeast COMMAND --help` lists the flags. `polybeast` trains."""


def main(argv: Sequence[str] | None = None) -> None:
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    with exit_on_error("torchbeast"):
        if name in ("-h", "--help"):
            print(_USAGE)
        elif name == "eval":
            _evaluate(arguments)
        else:
            raise UsageError(f"There is no command {name}. See torchbeast --help.")


def _evaluate(arguments: Sequence[str]) -> None:
    about = "Plays a run's agent, and reports its mean return. By default, on the run's own env."
    command, run = parse_flags_and_run(EvalCommand, "torchbeast eval", about, arguments)

    from torchbeast.evaluation.saved_run import score_run  # Only now: --help should not wait.

    score = score_run(run, command)
    if command.as_json:
        print(json.dumps(score))
        return
    how = "greedy" if score["greedy"] else "sampled"
    print(f"{score['checkpoint']} at step {score['step']:,}, {how} actions")
    for name, figures in score.get("tasks", {}).items():
        print(f"{name}: {_describe(figures)}")
    print(f"{'All tasks' if 'tasks' in score else score['env']}: {_describe(score)}")


def _describe(figures: dict[str, Any]) -> str:
    words = f"mean return {figures['mean_return']:.6g}"
    if figures["ci95"]:
        words += " (95% confidence: {:.6g} to {:.6g})".format(*figures["ci95"])
    words += (
        f" over {figures['episodes']} episodes of {figures['mean_length']:.1f} steps on average"
    )
    if cut := figures["cut_episodes"]:
        words += f"; {cut} were cut by --max_episode_steps"
    return words


if __name__ == "__main__":
    main()
