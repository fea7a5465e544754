"""Learners on hosts with a disk each join, are killed and are cut off while they solve CartPole."""

import collections
import itertools
import json
import random
import re
import signal
import statistics
import subprocess
import time

from support.checks import read_log
from support.commands import DEADLINE, wait_until
from support.hosts import find

SOLVED = 475

# Each rank notes a digest of its weights as it starts, after each update, and as it ends.
LEARNER = """
import hashlib, json, os, pathlib, sys, time, torchbeast

folder = pathlib.Path.home()
notes = (folder / "notes").open("a", buffering=1)

def note(event):
    weights = b"".join(it.numpy().tobytes() for it in learner.agent.state_dict().values())
    about = {"event": event, "step": learner.step, "weights": hashlib.sha256(weights).hexdigest()}
    about |= {"rank": learner.rank, "size": int(os.environ["WORLD_SIZE"]), "time": time.time()}
    print(json.dumps(about | {"round": os.environ["MASTER_PORT"]}), file=notes)

with torchbeast.Learner(config=torchbeast.Config(**json.loads(sys.argv[1]))) as learner:
    note("start")
    for rollout in learner.rollouts():
        learner.update(rollout)
        note("update")
        if (folder.parent / "finish").exists():
            break
        time.sleep(0.2)  # So that the run lasts as long as the drill.
"""


class Job:
    """The hub has the rendezvous and the env server, which stay up."""

    def __init__(self, network, count, peer_timeout):
        self._folder, self._hosts = network.folder, [network.add(name) for name in "abc"[:count]]
        self._launchers = {}  # Of the hosts that take part.
        self._logged = set()
        self.seconds = collections.defaultdict(list)
        quiet = {"stdout": subprocess.DEVNULL}
        network.hub.start("torchbeast", "rendezvous", "--address", "hub:29400", **quiet)
        server = ["--env", "CartPole-v1", "--address", "0.0.0.0:4431", "--insecure"]
        network.hub.start("polybeast_env", *server, **quiet)
        self._settings = {"env_servers": "hub:4431", "xpid": "run", "seed": 1}
        self._settings |= {"total_steps": 2_000_000, "peer_timeout": peer_timeout}

    def absent(self):
        return [at for at in range(len(self._hosts)) if at not in self._launchers]

    def present(self):
        return list(self._launchers)

    def first_host(self):
        return next(at for at in self._launchers if self._notes(at)[-1]["rank"] == 0)

    def strike(self, fault, at):
        """Returns once all hosts that are left train again, having checked the run."""
        host = self._hosts[at]
        for other in self._launchers:
            self._logged.update(self._steps(other))
        updated = max((self._notes(other)[-1]["step"] for other in self._launchers), default=0)
        start = time.time()
        if fault == "join":
            flags = ["--rendezvous", "hub:29400", "--hosts", f"1:{len(self._hosts)}"]
            command = ["torchbeast", "launch", *flags, "python", "-c", LEARNER]
            with (host.folder / "output").open("a") as output:
                self._launchers[at] = host.start(
                    *command, json.dumps(self._settings), stderr=output
                )
        elif fault == "kill":
            host.kill()
            self._launchers.pop(at).wait()
            host.boot()
        elif fault == "pre-emption":
            find(launcher := self._launchers.pop(at)).send_signal(signal.SIGTERM)
            assert launcher.wait(DEADLINE) == 128 + signal.SIGTERM
        else:
            host.cut_off()
            launcher = self._launchers.pop(at)
        self.seconds[fault].append(self._check_round(start, updated) - start)
        if fault == "partition":
            host.reconnect()
            self._launchers[at], start = launcher, time.time()
            self.seconds["end of a partition"].append(self._check_round(start, updated) - start)

    def finish(self):
        """Returns the last mean return."""
        (self._folder / "finish").touch()
        assert {launcher.wait(DEADLINE) for launcher in self._launchers.values()} == {0}
        logs = [read_log(self._run_dir(at)) for at in self._launchers]
        assert len({tuple(self._steps(at)) for at in self._launchers}) == 1
        for host in self._hosts:
            assert not re.search("Traceback.*\n.*torch/distributed/elastic", self._output(host))
        return float(logs[0][-1]["mean_return_100"])

    def _check_round(self, since, updated):
        """Returns the time of the round's first update."""

        def last_rounds():
            found = []
            for at, launcher in self._launchers.items():
                assert launcher.poll() is None, self._output(self._hosts[at])
                notes = self._notes(at)
                begins = [i for i, note in enumerate(notes) if note["event"] == "start"]
                found.append(notes[begins[-1] :] if begins else [])
            return found

        def is_training():
            rounds[:] = last_rounds()
            is_new = all(len(notes) > 8 and notes[0]["time"] > since for notes in rounds)
            ids = {(notes[0]["round"], notes[0]["size"]) for notes in rounds * is_new}
            return len(ids) == 1 and ids.pop()[1] == len(rounds)

        rounds = []
        wait_until(is_training)
        for notes in zip(*rounds, strict=False):
            assert len({(note["step"], note["weights"]) for note in notes}) == 1
        assert rounds[0][0]["step"] >= updated, "a finished update was lost"
        for at in self._launchers:
            steps = self._steps(at)
            assert steps == sorted(steps)
            assert self._logged <= set(steps), "a logged step was undone"
        return max(notes[1]["time"] for notes in rounds)

    def _run_dir(self, at):
        return self._hosts[at].folder / "logs" / "torchbeast" / "run"

    def _steps(self, at):
        is_there = (self._run_dir(at) / "logs.csv").exists()
        return [int(row["step"]) for row in read_log(self._run_dir(at))] if is_there else []

    def _notes(self, at):
        path = self._hosts[at].folder / "notes"
        return list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []

    def _output(self, host):
        return (host.folder / "output").read_text()


def drill(network, faults, seed):
    job, chance = Job(network, count=3, peer_timeout=5), random.Random(seed)
    job.strike("join", 0)
    job.seconds.clear()
    losses = itertools.cycle(["kill", "partition", "kill", "pre-emption", "partition"])
    for _ in range(faults):
        is_join = len(job.present()) == 1 or (job.absent() and chance.random() < 0.5)
        fault = "join" if is_join else next(losses)
        # Rank 0's host is the one whose loss could cost the most.
        victims = job.absent() if fault == "join" else [job.first_host(), *job.present()]
        job.strike(fault, chance.choice(victims))
    score = job.finish()
    print(f"{faults} faults. No logged step or finished update was undone, and all weights agreed.")
    for fault, seconds in sorted(job.seconds.items()):
        middle = statistics.median(seconds)
        print(f"{fault}, {len(seconds)} times: training after {middle:.1f} s ({max(seconds):.1f})")
    print(f"The last 100 episodes average {score:.1f}.")
    assert score >= SOLVED
