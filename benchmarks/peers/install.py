"""Gives a peer a virtual environment of its own, and runs jobs in it."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.peers.catalog import Peer
from benchmarks.peers.job import Job
from benchmarks.processes import ROOT, MeasurementError, launch
from benchmarks.runs import SOLVE_DEADLINE_SECONDS, START_DEADLINE_SECONDS, Rate, rate_of

_INSTALL_DEADLINE_SECONDS = 1800
PEERS_DIR = Path(os.environ.get("TORCHBEAST_PEERS_DIR") or ROOT / "build" / "peers")
PEER_ENVIRON = {"WANDB_MODE": "disabled"}


class Installed(NamedTuple):
    peer: Peer
    python: Path

    def measure_rate(self, workload: str, seconds: float) -> Rate:
        command = self._command(Job(workload, self.peer.choices[workload], seconds))
        return rate_of(command, seconds + START_DEADLINE_SECONDS, PEER_ENVIRON)

    def seconds_to_solve(self, seed: int) -> float:
        """Infinite if it has not by the deadline."""
        with launch(self._command(Job("vector", self.peer.solve, None, seed)), PEER_ENVIRON) as run:
            solved = run.wait_for(lambda: run.told("solved"), SOLVE_DEADLINE_SECONDS)
            return solved["time"] - run.launched_at if solved else math.inf

    def _command(self, job: Job) -> list[str]:
        return [str(self.python), "-m", f"benchmarks.peers.{self.peer.module}", json.dumps(job)]


def install(peer: Peer, folder: Path) -> Installed:
    """Does nothing if the same install has been finished there before."""
    home = folder.absolute() / peer.name.lower().replace(" ", "-")
    python, receipt = home / "bin" / "python", home / "installed.json"
    if not (
        python.exists() and receipt.exists() and receipt.read_text() == json.dumps(peer.installs)
    ):
        print(f"Installing {peer.name} in {home}", flush=True)
        pip = [str(python), "-m", "pip", "install"]
        commands = [[sys.executable, "-m", "venv", str(home)], *(pip + a for a in peer.installs)]
        for command in commands:
            _run(command, f"{peer.name} could not be installed. Delete {home} to start afresh.")
        receipt.write_text(json.dumps(peer.installs))
    return Installed(peer, python)


def _run(command: list[str], failure: str) -> None:
    try:
        subprocess.run(
            command, check=True, capture_output=True, text=True, timeout=_INSTALL_DEADLINE_SECONDS
        )
    except subprocess.SubprocessError as error:
        cause = str(getattr(error, "stderr", None) or "").splitlines()[-10:]
        raise MeasurementError("\n".join([str(error), *cause, failure])) from None
