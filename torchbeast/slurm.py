"""`torchbeast slurm`: starts a run's learners and env servers on the nodes of its Slurm job.

In a heterogeneous job, the first component has the learners and the second the servers.
"""

import argparse
import contextlib
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchbeast.collective.ranks import caught_signals
from torchbeast.errors import UsageError
from torchbeast.settings.config import EnvSettings
from torchbeast.signals import REQUEUE_STATUS, WARNING_SIGNALS

# Below the ports that Linux hands out by itself. Two jobs may share a node, so each takes its own.
_FIRST_PORT, _NUM_PORTS = 12_000, 20_000
_COMMAND_SECONDS = 60
# A warning may also come before Python has a handler for it.
_REQUEUE_STATUSES = {REQUEUE_STATUS, *(128 + number for number in WARNING_SIGNALS)}


class _Component(NamedTuple):
    nodes: list[str]
    cores: int  # On each.
    srun: list[str]  # Runs a command once on each node.


def run_job(command: Sequence[str], num_learners: int | None) -> int:
    """Call it from a batch script. Returns the status to exit with."""
    if "SLURM_JOB_ID" not in os.environ:
        raise UsageError("This is no Slurm job. Call `torchbeast slurm` from a script for sbatch.")
    job = os.environ["SLURM_JOB_ID"]
    learners, *others = _components()
    if len(others) > 1:
        raise UsageError("A job may have two components: the learners' nodes, then the servers'.")
    port = _port(int(job), 1 + sum(it.cores for it in others))
    launch = [sys.executable, "-m", "torchbeast", "launch", "--job", job]
    launch += ["--hosts", str(len(learners.nodes)), "--rendezvous", f"{learners.nodes[0]}:{port}"]
    launch += ["--num_learners", str(num_learners)] * bool(num_learners)
    # Slurm signals the steps itself, and this process must outlast them.
    with caught_signals() as caught, contextlib.ExitStack() as parts:
        for servers in others:
            command = parts.enter_context(_serving(servers, port + 1, command))
        status = subprocess.call([*learners.srun, *launch, *command])
    is_stopped = status == 128 + signal.SIGTERM
    # With a GraceTime, only the steps get SIGTERM, and a job that then ends is not requeued.
    is_in_grace = is_stopped and bool(re.search(r"\bPreemptTime=\d", _scontrol("show", "job", job)))
    if (is_in_grace or status in _REQUEUE_STATUSES) and signal.SIGTERM not in caught:
        print("The run is not finished, so the job goes back in the queue.", flush=True)
        # The id of an array's last task would stand for the whole array.
        array, task = (os.environ.get(f"SLURM_ARRAY_{name}_ID") for name in ("JOB", "TASK"))
        _scontrol("requeue", f"{array}_{task}" if array else job)
    elif signal.SIGTERM in caught or is_stopped:
        print("Slurm has ended the job. If it starts again, the run resumes.", flush=True)
    return status


def _components() -> Iterator[_Component]:
    size = int(os.environ.get("SLURM_HET_SIZE", 0))
    for group in range(size or 1):
        suffix = f"_HET_GROUP_{group}" * bool(size)
        nodes = _scontrol("show", "hostnames", os.environ[f"SLURM_JOB_NODELIST{suffix}"]).split()
        cores = os.environ.get(f"SLURM_CPUS_PER_TASK{suffix}", "1")
        # Some versions of srun do not inherit --cpus-per-task.
        srun = ["srun", f"--ntasks={len(nodes)}", "--ntasks-per-node=1", f"--cpus-per-task={cores}"]
        yield _Component(nodes, int(cores), srun + [f"--het-group={group}"] * bool(size))


def _port(job: int, count: int) -> int:
    """The first of `count` for this job."""
    given = os.environ.get("RENDEZVOUS_PORT")
    return int(given) if given else _FIRST_PORT + job % (_NUM_PORTS // count) * count


@contextlib.contextmanager
def _serving(servers: _Component, port: int, command: Sequence[str]) -> Iterator[list[str]]:
    """Yields `command`, with the flags for these servers in place of those that they have taken."""
    parser = argparse.ArgumentParser("torchbeast slurm", add_help=False, allow_abbrev=False)
    for name in EnvSettings.model_fields:
        parser.add_argument(f"--{name}", action="append", default=[])
    theirs, rest = parser.parse_known_args(command)
    if not theirs.env:
        raise UsageError("The servers of this job need to know what to run. Give --env.")
    flags = [f"--{name}={value}" for name, values in vars(theirs).items() for value in values]
    # Only its owner can read it. Every node sees this folder, as it has the job's output.
    with tempfile.NamedTemporaryFile("w", dir=".", prefix=".torchbeast-token-") as token:
        print(secrets.token_hex(32), file=token, flush=True)
        serve = [sys.executable, "-m", "torchbeast.polybeast_env", "--token_file", token.name]
        serve += ["--address", f"0.0.0.0:{port}", "--num_servers", str(servers.cores), *flags]
        addresses = ",".join(f"{node}:{port}-{port + servers.cores - 1}" for node in servers.nodes)
        # With these, srun passes a SIGINT on. It would turn a SIGTERM into SIGKILL.
        srun = [*servers.srun, "--disable-status", "--quiet"]
        with subprocess.Popen([*srun, *serve], stdin=subprocess.DEVNULL) as step:
            try:
                yield [*rest, "--env_servers", addresses, "--token_file", token.name]
            finally:
                _end(step)


def _end(step: "subprocess.Popen[bytes]") -> None:
    step.send_signal(signal.SIGINT)
    try:
        step.wait(_COMMAND_SECONDS)
    except subprocess.TimeoutExpired:
        step.kill()


def _scontrol(*arguments: str) -> str:
    return subprocess.check_output(["scontrol", *arguments], text=True, timeout=_COMMAND_SECONDS)
