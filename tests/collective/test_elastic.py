"""`torchbeast launch` on loopback, with commands that stand for learners. See also clusters/."""

import contextlib
import signal
import subprocess
import sys

import pytest
from support.commands import DEADLINE, free_port, run, started, wait_until

import torchbeast
from torchbeast.__main__ import main

# It notes its place, and ends with the status that the test has written, once there is one.
RANK = """
import os, pathlib, sys, time
folder = pathlib.Path(sys.argv[1])
with (folder / "starts").open("a") as file:
    print(os.environ["RANK"], os.environ["WORLD_SIZE"], file=file)
while not (folder / "status").exists():
    time.sleep(0.05)
sys.exit(len((folder / "status").read_text()))
"""


@contextlib.contextmanager
def host(folder, port, *flags):
    folder.mkdir()
    (folder / "starts").touch()
    words = ["--rendezvous", f"127.0.0.1:{port}", *flags, sys.executable, "-c", RANK, folder]
    with started("torchbeast", "launch", *words, stderr=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.terminate()
            process.wait(DEADLINE)


def end_with(status, folder):
    (folder / "new").write_text("x" * status)
    (folder / "new").rename(folder / "status")


def starts(folder):
    return (folder / "starts").read_text().splitlines()


@pytest.mark.slow
def test_a_newcomer_with_a_mistake_leaves_and_the_job_goes_on(tmp_path):
    a, b, port = tmp_path / "a", tmp_path / "b", free_port()
    with host(a, port, "--hosts", "1:2") as first:
        wait_until(lambda: starts(a)[-1:] == ["0 1"])
        with host(b, port, "--hosts", "1:2", "--num_learners", 2, "--max_restarts", 0) as second:
            wait_until(lambda: sorted(starts(a)[-1:] + starts(b)[-2:]) == ["0 3", "1 3", "2 3"])
            end_with(2, b)
            assert second.wait(DEADLINE) == 1
        wait_until(lambda: starts(a)[-1] == "0 1")
        first.send_signal(signal.SIGUSR1)
        _, messages = first.communicate(timeout=DEADLINE)
    assert first.returncode == 75
    assert all(line.startswith("torchbeast: ") for line in messages.splitlines())
    assert "Stopped by SIGUSR1" in messages.splitlines()[-1]


@pytest.mark.slow
def test_learners_that_keep_failing_end_the_job(tmp_path):
    with host(folder := tmp_path / "a", free_port(), "--hosts", 1, "--max_restarts", 1) as job:
        end_with(1, folder)
        _, messages = job.communicate(timeout=DEADLINE)
    assert (job.returncode, len(starts(folder))) == (1, 2)
    assert "failed 2 times in a row" in messages.splitlines()[-1]


@pytest.mark.slow
def test_a_warned_run_that_did_not_save_asks_for_no_requeue(tmp_path):
    flags = ["--rendezvous", f"127.0.0.1:{free_port()}", "--hosts", 1]
    rank = "trap 'exit 1' USR1; kill -USR1 $PPID; while :; do sleep 0.1; done"
    result = run("torchbeast", "launch", *flags, "sh", "-c", rank)
    assert result.returncode == 1
    assert "Stopped by SIGUSR1, and a learner failed" in result.stderr


@pytest.mark.slow
def test_too_few_hosts_are_named():
    flags = ["--rendezvous", f"127.0.0.1:{free_port()}", "--hosts=2", "--collective_timeout", 1]
    result = run("torchbeast", "launch", *flags, "true")
    (line,) = result.stderr.splitlines()
    assert "No round of 2 hosts or more" in line


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("launch polybeast", "Give --rendezvous HOST:PORT"),
        ("launch --hosts 3:2 polybeast", "write MIN:MAX"),
        ("launch --hosts 2", "needs a command"),
        ("launch --nnodes 2 polybeast", "no flag --nnodes"),
        ("slurm polybeast", "no Slurm job"),
    ],
)
def test_a_mistake_gets_one_line(words, message, capsys, monkeypatch):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    monkeypatch.setenv("TORCH_CPP_LOG_LEVEL", "ERROR")
    with pytest.raises(SystemExit, match="2"):
        main(words.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_run_that_will_be_restarted_needs_a_name(monkeypatch, small):
    monkeypatch.setenv("TORCHBEAST_RESTARTS", "1")
    with pytest.raises(torchbeast.UsageError, match="Give --xpid"):
        torchbeast.train("CartPole-v1", **small)
