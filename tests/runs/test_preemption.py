"""Time limits, a scheduler's warnings and the lease on a run directory."""

import errno
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from support import envs
from support.checks import read_log, take
from support.commands import DEADLINE, run, started, wait_until

import torchbeast
from torchbeast.runs import lease

ENDLESS = ["--env", "support.envs:Counter", "--num_servers", 1, "--num_actors", 4]
ENDLESS += ["--total_steps", 10**9, "--disable_cuda"]


def wait_for_rows(run_dir, count):
    wait_until(lambda: (run_dir / "logs.csv").exists() and len(read_log(run_dir)) >= count)


def assert_saved_at_the_last_row(run_dir):
    row, counters = read_log(run_dir)[-1], torch.load(run_dir / "model.tar")["counters"]
    assert (counters["steps"], counters["updates"]) == (int(row["step"]), int(row["updates"]))
    assert row["server_faults"] == "0"
    assert not (run_dir / ".lock").exists()


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 90), ("1.5H", 5400), ("2 m", 120), ("1:02:03", 3723), ("1-00:00:01", 86401)],
)
def test_a_time_limit_reads_as_people_write_it(text, seconds):
    assert torchbeast.Config(time_limit=text).time_limit == seconds
    with pytest.raises(torchbeast.UsageError, match="write all of H:MM:SS"):
        torchbeast.Config(time_limit="1:30")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("learners", "number"),
    [(1, signal.SIGUSR1), (1, signal.SIGUSR2), (2, signal.SIGUSR1), (2, signal.SIGUSR2)],
)
def test_a_warning_to_the_whole_job_saves_and_asks_for_a_requeue(run_dir, learners, number):
    flags = [*ENDLESS, "--xpid", "run", "--num_learners", learners]
    with started("polybeast", *flags, stderr=subprocess.PIPE) as job:
        wait_for_rows(run_dir, 1)
        for process in [*psutil.Process(job.pid).children(recursive=True), job]:
            process.send_signal(number)
        _, messages = job.communicate(timeout=DEADLINE)
    assert job.returncode == 75, messages
    assert all(line.startswith("[INFO") for line in messages.splitlines())
    assert_saved_at_the_last_row(run_dir)


@pytest.mark.slow
def test_two_learners_stop_at_the_time_limit(run_dir):
    result = run("polybeast", *ENDLESS, "--xpid", "run", "--num_learners", 2, "--time_limit", 1)
    assert result.returncode == 75, result.stderr
    assert_saved_at_the_last_row(run_dir)


def test_a_warning_reaches_the_scripts_own_handler_after_the_save(make_learner):
    saw_checkpoint = []
    earlier = signal.signal(signal.SIGUSR2, lambda *_: saw_checkpoint.append(checkpoint.exists()))
    with make_learner(envs.Counter) as learner:
        checkpoint = learner.run_dir / "model.tar"
        for _ in learner.rollouts():
            signal.raise_signal(signal.SIGUSR2)
    signal.signal(signal.SIGUSR2, earlier)
    assert saw_checkpoint == [True]


@pytest.mark.plain
def test_every_start_advances_however_short_its_time_limit(small):
    settings = small | {"xpid": "run", "time_limit": 1e-6}
    results = [torchbeast.train(envs.Counter, **settings) for _ in range(2)]
    assert [(it.metrics["updates"], it.needs_resume) for it in results] == [(1, True), (2, True)]
    assert json.loads((results[0].run_dir / "meta.json").read_text())["resumes"] == 1


def test_a_run_that_saves_nothing_asks_for_no_requeue(small, make_learner):
    result = torchbeast.train(envs.Counter, time_limit=1e-6, disable_checkpoint=True, **small)
    assert not result.needs_resume
    learner = make_learner(envs.Counter, disable_checkpoint=True)
    signal.raise_signal(signal.SIGUSR1)
    with pytest.raises(SystemExit, match="not saved"):
        learner.close()


def test_an_exception_swallows_no_signal_and_is_still_shown(make_learner, capsys):
    def prune():
        with make_learner(envs.Counter):
            signal.raise_signal(signal.SIGUSR1)
            raise ZeroDivisionError("pruned")

    with pytest.raises(SystemExit, match="75"):
        prune()
    assert "ZeroDivisionError: pruned" in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_stopped_five_times_has_one_log_and_solves_cartpole(run_dir):
    flags = ["--env", "CartPole-v1", "--xpid", "run", "--seed", 1, "--deterministic"]
    flags += ["--preset", "classic"]
    for stop in ("time", signal.SIGUSR1, signal.SIGTERM, "time", signal.SIGINT):
        rows = len(read_log(run_dir)) if run_dir.exists() else 0
        if stop == "time":
            result = run("polybeast", *flags, "--time_limit", 1, "--total_steps", "1e9")
            assert result.returncode == 75, result.stderr
            continue
        with started("polybeast", *flags, "--total_steps", "1e9") as job:
            wait_for_rows(run_dir, rows + 3)
            job.send_signal(stop)
            assert job.wait(DEADLINE) == {signal.SIGUSR1: 75, signal.SIGINT: 130}.get(stop, -stop)
        assert_saved_at_the_last_row(run_dir)
    total = int(read_log(run_dir)[-1]["step"]) + 1_000_000
    assert run("polybeast", *flags, "--total_steps", total).returncode == 0

    rows = read_log(run_dir)
    assert [int(row["_tick"]) for row in rows] == list(range(len(rows)))
    assert (np.diff([int(row["step"]) for row in rows]) > 0).all()
    assert sum(int(row["episodes"]) for row in rows) == int(rows[-1]["total_episodes"])
    assert not (run_dir / "logs.rolled_back.csv").exists()
    assert max(float(row["mean_return_100"]) for row in rows) >= 475
    assert json.loads((run_dir / "meta.json").read_text())["successful"]


@pytest.fixture
def other_host(monkeypatch):
    """Each lease sees every other as one from another machine."""
    monkeypatch.setattr(lease, "system", lambda: str(time.monotonic_ns()))
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)


def test_a_live_run_on_another_host_keeps_its_directory(make_learner, other_host):
    with make_learner(envs.Counter, xpid="run") as learner:
        with pytest.raises(
            torchbeast.UsageError, match=rf"run \(process {os.getpid()} on .* is writ"
        ):
            make_learner(envs.Counter, xpid="run")
        take(learner, 1)


def test_a_lease_that_cannot_be_read_ends_no_run(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(errno.ESTALE, "Stale file handle")

    held = lease.Lease(tmp_path)
    monkeypatch.setattr(lease, "_POLL_SECONDS", 0)
    monkeypatch.setattr(Path, "read_bytes", fail)
    held.check()
    held.release()


def test_the_lease_of_a_dead_host_lapses_and_its_run_can_write_no_more(
    make_learner, other_host, monkeypatch
):
    monkeypatch.setattr(lease, "STALE_SECONDS", 0.5)
    with monkeypatch.context() as patch:
        patch.setattr(lease.Lease, "_renew", lambda _: None)
        frozen = make_learner(envs.Counter, xpid="run")
    take(frozen, 50)
    with make_learner(envs.Counter, xpid="run") as heir:
        (rollout,) = take(heir, 1)
        with pytest.raises(torchbeast.UsageError, match="Another run has taken over"):
            frozen.close()
        assert not (heir.run_dir / "model.tar").exists()
    assert [int(row["step"]) for row in read_log(heir.run_dir)] == [rollout.valid.sum()]
