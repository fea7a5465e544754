"""The two batch files, under a Slurm of three nodes."""

import json
import os
import subprocess

import pytest
import torch
from support.checks import read_log
from support.commands import TESTS, wait_until

SCRIPTS = TESTS.parent / "scripts"
# A requeued job waits for its old credential to expire.
CONFIGURATION = """
ClusterName=test
SlurmctldHost=hub
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=15
StateSaveLocation={folder}/hub
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/hub/pid
SlurmdPidFile={folder}/%n/pid
SlurmctldLogFile={folder}/hub/log
SlurmdLogFile={folder}/%n/log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SchedulerParameters=bf_interval=1,sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=200
NodeName=a,b,c CPUs=2
PartitionName=low Nodes=ALL Default=YES PriorityTier=1
PartitionName=high Nodes=ALL PriorityTier=2
"""
ENDLESS = ["--env", "support.envs:Counter", "--env_kwargs", '{"delay": 0.002}', "--num_actors", 4]


class Slurm:
    def __init__(self, network):
        self._hub, self.folder = network.hub, network.folder
        (key := self.folder / "munge.key").write_bytes(os.urandom(32))
        key.chmod(0o400)
        (self.folder / "slurm.conf").write_text(CONFIGURATION.format(folder=self.folder))
        network.variables |= {"SLURM_CONF": str(self.folder / "slurm.conf")}
        network.variables |= {"PYTHONPATH": f"{TESTS}:{TESTS.parent}"}
        files = (f"--{it}-file={self.folder}/munge.{it}" for it in ("key", "pid", "seed"))
        socket, quiet = self.folder / "munge.socket", {"stderr": subprocess.DEVNULL}
        self._hub.start("munged", "--foreground", "--force", f"--socket={socket}", *files, **quiet)
        wait_until(socket.exists)
        self.nodes = [network.add(name) for name in "abc"]
        self._hub.start("slurmctld", "-D", **quiet)
        for node in self.nodes:
            node.start("slurmd", "-D", **quiet)
        wait_until(lambda: self("sinfo", "-hp", "low", "-t", "idle", "-o", "%D") == "3")

    def __call__(self, *command):
        return self._hub.run(*command, cwd=self.folder).strip()

    def submit(self, name, edits, *arguments):
        """As a user would after editing a copy of the file for their cluster."""
        text = (SCRIPTS / name).read_text()
        for old, new in edits.items():
            assert old in text
            text = text.replace(old, new)
        (self.folder / name).write_text(text)
        return self("sbatch", "--parsable", "--output=output", name, *arguments)

    @property
    def output(self):
        return (self.folder / "output").read_text()

    def wait_for(self, run_dir, starts):
        """Until that start has logged a row."""

        def has_started():
            assert self("squeue", "-h"), self.output
            log = run_dir / "out.log"
            return log.exists() and log.read_text().count("Training ") == starts

        wait_until(has_started)
        wait_until((run_dir / "logs.csv").exists)
        rows = len(read_log(run_dir))
        wait_until(lambda: len(read_log(run_dir)) > rows)

    def pre_empt(self):
        self.set_partition("DOWN")
        self("sbatch", "--partition=high", "--nodes=3", "--exclusive", "-o/dev/null", "--wrap=:")

    def set_partition(self, state):
        """While it is down, a job that is requeued does not start."""
        self("scontrol", "update", "PartitionName=low", f"State={state}")


@pytest.fixture
def slurm(network):
    yield (cluster := Slurm(network))
    print(cluster.output)


def saved_step(run_dir):
    step = torch.load(run_dir / "model.tar")["counters"]["steps"]
    assert step == int(read_log(run_dir)[-1]["step"])
    return step


def test_a_seed_on_two_nodes_is_warned_and_then_pre_empted_with_grace(slurm):
    edits = {"--gpus-per-node=4": "--nodes=2", "task=64": "task=2", "array=1-3": "array=2"}
    (settings := slurm.folder / "run.toml").write_text("total_steps = 1e9")
    job = slurm.submit("train.sbatch", edits, *ENDLESS, "--num_servers", 1, "--config", settings)
    run_dir = slurm.folder / "hub" / "logs" / "torchbeast" / f"slurm-{job}-seed2"
    slurm.wait_for(run_dir, 1)
    slurm("scancel", "--signal=USR1", job)
    slurm.wait_for(run_dir, 2)
    slurm("scontrol", "update", "PartitionName=low", "GraceTime=1000")
    slurm.pre_empt()
    wait_until(lambda: slurm.output.count("goes back in the queue") == 2)
    settings.write_text(f"total_steps = {(step := saved_step(run_dir)) + 100}")
    slurm.set_partition("UP")
    wait_until(lambda: not slurm("squeue", "-h"))
    assert f"Resuming from step {step} " in slurm.output
    assert "learners 2" in slurm.output
    assert "Traceback" not in slurm.output
    meta = json.loads((run_dir / "meta.json").read_text())
    assert (meta["successful"], meta["resumes"], meta["args"]["seed"]) == (True, 2, 2)


def test_learners_and_servers_are_pre_empted_and_finish(slurm):
    edits = {"--nodes=1": "--nodes=2", "task=16 --gpus-per-node=4": "task=2"}
    edits |= {"--nodes=4": "--nodes=1", "task=32": "task=2"}
    (settings := slurm.folder / "run.toml").write_text("total_steps = 1e9")
    job = slurm.submit("fleet.sbatch", edits, *ENDLESS, "--config", settings)
    run_dir = slurm.folder / "hub" / "logs" / "torchbeast" / f"slurm-{job}"
    slurm.wait_for(run_dir, 1)
    assert read_log(run_dir)[-1]["servers_up"] == "2"
    (token,) = slurm.folder.glob(".torchbeast-token-*")
    assert token.stat().st_mode & 0o077 == 0
    assert ["fork_server" in node.commands() for node in slurm.nodes].count(True) == 1

    slurm.pre_empt()
    wait_until(lambda: "Slurm has ended the job" in slurm.output)
    assert slurm.output.splitlines()[-1].endswith("the run resumes.")
    settings.write_text(f"total_steps = {(step := saved_step(run_dir)) + 100}")
    slurm.set_partition("UP")
    wait_until(lambda: not slurm("squeue", "-h"))
    assert f"Resuming from step {step} " in slurm.output
    assert "Traceback" not in slurm.output
    assert json.loads((run_dir / "meta.json").read_text())["successful"]
    assert not list(slurm.folder.glob(".torchbeast-token-*"))
    assert not any("torchbeast" in node.commands() for node in slurm.nodes)
