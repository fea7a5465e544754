"""The `torchbeast` command. Each part imports its work late, so that --help does not wait."""

import json
import os
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torchbeast.errors import UsageError, did_you_mean
from torchbeast.importing import without_gc
from torchbeast.settings.commands import (
    CompareCommand,
    EvalCommand,
    ExportCommand,
    LaunchCommand,
    PlotCommand,
    RendezvousCommand,
    SlurmCommand,
)
from torchbeast.settings.flags import (
    describe_build,
    exit_on_error,
    parse_flags,
    parse_flags_and_command,
    parse_flags_and_runs,
    stdout_to_stderr,
)

_USAGE = """usage: torchbeast COMMAND [RUN] [--FLAG VALUE ...]

commands:
  eval        plays episodes or games, reports their results, and can record a --video
  plot        draws the learning curves of one or more runs
  compare     prints a table of their scores, over seeds
  export      writes the policy as a torch.export program
  launch      runs a training command on this host, in a job whose hosts may come and go
  rendezvous  is the place where the hosts of such jobs meet
  slurm       runs a training command, and env servers, on the nodes of a Slurm job

options:
  -h, --help  show this help message and exit
  --version   show the version and the links of this build, and exit

RUN is a run directory, its --xpid, or a checkpoint such as RUN/best.tar.
`torchbeast COMMAND --help` lists the flags. `polybeast` trains."""


def main(argv: Sequence[str] | None = None) -> None:
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    commands = {"eval": _evaluate, "plot": _plot, "compare": _compare, "export": _export}
    commands |= {"launch": _launch, "rendezvous": _host_rendezvous, "slurm": _run_slurm_job}
    with exit_on_error("torchbeast"):
        if name in ("-h", "--help"):
            print(_USAGE)
        elif name == "--version":
            print(describe_build())
            sys.exit(0)
        elif name in commands:
            commands[name](arguments)
        else:
            hint = did_you_mean(name, commands) or " See torchbeast --help."
            raise UsageError(f"There is no command {name}.{hint}")


def _evaluate(arguments: Sequence[str]) -> None:
    about = "Plays a run's agent, and reports its mean return. By default, on the run's own env."
    command, runs = parse_flags_and_runs(
        EvalCommand, "torchbeast eval", about, arguments, takes_several=True
    )
    if len(runs) > 1:
        _play_each_other(runs, command)
        return

    from torchbeast.evaluation.saved_run import score_run
    from torchbeast.trained.video import record_run

    with stdout_to_stderr():
        score = (score_run if command.video is None else record_run)(runs[0], command)
    if command.as_json:
        print(json.dumps(score))
        return
    how = "greedy" if score["greedy"] else "sampled"
    against = f", against {score['against']}" if "against" in score else ""
    print(f"{score['checkpoint']} at step {score['step']:,}, {how} actions{against}")
    for name, figures in score.get("tasks", {}).items():
        print(f"{name}: {_describe(score | figures)}")
    print(f"{'All tasks' if 'tasks' in score else score['env']}: {_describe(score)}")
    if "seats" in score:
        for name, figures in score["seats"].items():
            print(f"As {name}: {_describe_games(figures)}")
        print(f"All seats: {_describe_games(score)}")
    else:
        for name, figures in score.get("players", {}).items():
            print(f"{name}: mean return {figures['mean_return']:.6g}")
    if "video" in score:
        print(f"Wrote {score['video']}")


def _play_each_other(runs: Sequence[str], command: EvalCommand) -> None:
    if command.video is not None:
        raise UsageError("--video records one match. Give one RUN, and the other as --against.")

    from torchbeast.evaluation.tournament import as_table, play_tournament

    with stdout_to_stderr():
        tournament = play_tournament(runs, command)
    print(json.dumps(tournament) if command.as_json else as_table(tournament))


def _describe_games(figures: dict[str, Any]) -> str:
    shares = (
        "{} {:.1%} ({:.1%} to {:.1%})".format(word, figures[name], *figures[f"{name}_ci95"])
        for word, name in (("won", "win_rate"), ("drew", "draw_rate"), ("lost", "loss_rate"))
    )
    return f"{', '.join(shares)} of {figures['games']} games"


def _describe(figures: dict[str, Any]) -> str:
    words = f"mean return {figures['mean_return']:.6g}"
    if figures["ci95"]:
        words += " (95% confidence: {:.6g} to {:.6g})".format(*figures["ci95"])
    count, length = figures["episodes"], figures["mean_length"]
    if count == 1:
        words += f" in one episode of {length:.0f} steps"
    else:
        words += f" over {count} episodes of {length:.1f} steps on average"
    lost = figures["lost_episodes"]
    for number, fate in (
        (figures["cut_episodes"] - lost, "cut by --max_episode_steps"),
        (lost, f"cut by a fault, the last by {figures.get('last_fault')}"),
    ):
        words += f"; {number} {'was' if number == 1 else 'were'} {fate}" * bool(number)
    return words


def _plot(arguments: Sequence[str]) -> None:
    about = "Draws learning curves. Runs that differ only in seed are one: their mean and range."
    command, runs = parse_flags_and_runs(
        PlotCommand, "torchbeast plot", about, arguments, takes_several=True, file="logs.csv"
    )

    from torchbeast.trained.plot import plot_runs

    print(f"Wrote {plot_runs(runs, command)}")


def _compare(arguments: Sequence[str]) -> None:
    about = "Prints the interquartile mean of each group of runs that differ only in seed."
    command, runs = parse_flags_and_runs(
        CompareCommand, "torchbeast compare", about, arguments, takes_several=True, file="logs.csv"
    )

    from torchbeast.trained.comparison import as_table, compare_runs

    groups = compare_runs(runs, command)
    print(json.dumps(groups) if command.as_json else as_table(groups, command))


def _export(arguments: Sequence[str]) -> None:
    about = "Writes a run's policy as a torch.export program, which runs without torchbeast."
    command, [run] = parse_flags_and_runs(ExportCommand, "torchbeast export", about, arguments)

    from torchbeast.trained.export import export_run

    print(export_run(run, command))


def _launch(arguments: Sequence[str]) -> None:
    about = "Runs COMMAND as this host's learners, and again whenever a host joins or leaves."
    flags, command = parse_flags_and_command(LaunchCommand, "torchbeast launch", about, arguments)
    address = _store_address(flags.rendezvous, "--rendezvous")

    import torch

    from torchbeast.collective.elastic import Limits, take_part
    from torchbeast.collective.rendezvous import Job

    fewest, most = map(int, flags.hosts.split(":"))
    job, count = Job(*address, flags.job, fewest, most), torch.cuda.device_count() or 1
    limits = Limits(flags.collective_timeout, flags.max_restarts)
    sys.exit(take_part(command, job, flags.num_learners or count, limits))


def _host_rendezvous(arguments: Sequence[str]) -> None:
    about = "Lets the hosts of `torchbeast launch` meet, until it is stopped. It holds no run."
    flags = parse_flags(RendezvousCommand, "torchbeast rendezvous", about, arguments)
    address = _store_address(flags.address, "--address")

    from torchbeast.collective.store_meeting import host_store

    host_store(*address)
    print(f"Rendezvous listening on {flags.address}", flush=True)
    threading.Event().wait()  # A signal ends it.


def _run_slurm_job(arguments: Sequence[str]) -> None:
    about = (
        "In a script for sbatch: runs COMMAND as the job's learners, and requeues it if need be."
    )
    flags, command = parse_flags_and_command(SlurmCommand, "torchbeast slurm", about, arguments)

    from torchbeast.slurm import run_job

    sys.exit(run_job(command, flags.num_learners))


def _store_address(typed: str | None, flag: str) -> tuple[str, int]:
    # torch would print a C++ stack for each connection that ends. It reads this as it is imported.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")

    with without_gc():
        from torchbeast.collective.store_meeting import split_tcp_url

    if not (address := split_tcp_url(f"tcp://{(typed or '').strip().removeprefix('tcp://')}")):
        raise UsageError(f"Give {flag} HOST:PORT, such as head:29400.")
    return address


if __name__ == "__main__":
    # `python -m` has put the current folder first, and that may be someone else's run.
    if sys.path[0] == str(Path.cwd()):
        del sys.path[0]
    main()
