"""However a run ends, it loses nothing that it saved and leaves nothing behind."""

import contextlib
import gc
import itertools
import json
import os
import resource
import signal
import subprocess
import sys
import textwrap
import threading

import psutil
import pytest
import torch
from support import envs
from support.agents import Uniform
from support.checks import read_log, take
from support.commands import DEADLINE, env_server, run, started, wait_until


def count_closed(folder):
    return sum("closed" in path.read_text() for path in folder.glob("[0-9]*"))


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["normal", "signal", "error"])
def test_every_env_has_time_to_close(tmp_path, run_dir, ending):
    flags = [
        "--env",
        "support.envs:SlowToClose",
        "--env_kwargs",
        json.dumps({"folder": str(tmp_path)}),
    ]
    flags += ["--num_actors", 8, "--num_servers", 2, "--xpid", "run"]
    flags += ["--total_steps", 100 if ending == "normal" else 10**9]
    if ending == "error":
        flags += ["--agent", "support.agents:Faulty", "--agent_kwargs", '{"where": "loss"}']
    with started("polybeast", *flags) as learner:
        if ending == "signal":
            wait_until((run_dir / "logs.csv").exists)
            # As Slurm does, to every process of the job.
            for process in [learner, *psutil.Process(learner.pid).children(recursive=True)]:
                process.terminate()
        status = learner.wait(DEADLINE)
    assert status == {"normal": 0, "signal": -signal.SIGTERM, "error": 1}[ending]
    assert count_closed(tmp_path) == 8
    assert json.loads((run_dir / "meta.json").read_text())["successful"] == (ending == "normal")


def test_the_deadline_to_close_is_for_each_env(make_learner, monkeypatch, tmp_path):
    monkeypatch.setattr("torchbeast.fleet.links.CLOSE_SECONDS", 2)
    with make_learner(lambda env_index: envs.SlowToClose(tmp_path, env_index, 0.4), num_actors=8):
        pass
    assert count_closed(tmp_path) == 8


@pytest.mark.slow
def test_an_env_that_hangs_in_close_is_left_with_its_subprocess(make_learner, tmp_path, capfd):
    def stubborn(env_index):
        helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        (tmp_path / "helper").write_text(str(helper.pid))
        return envs.SlowToClose(tmp_path, env_index, 600)

    with make_learner(stubborn, num_servers=1, num_actors=1):
        helper = psutil.Process(int((tmp_path / "helper").read_text()))
    assert "still busy after 20 s" in capfd.readouterr().err
    wait_until(lambda: not helper.is_running() or helper.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.slow
def test_200_runs_on_one_core_leak_nothing(make_learner, monkeypatch):
    monkeypatch.setattr("torchbeast.runs.run.ROW_SECONDS", 0)
    cores, process, counts = os.sched_getaffinity(0), psutil.Process(), []
    with env_server("--env", "support.envs:Counter") as (address, _):
        remote = {"env_servers": address, "num_servers": None}
        kinds = [
            ("AUTO", {"num_servers": 1}),
            *[("AUTO", remote), ("OFF", remote), ("OFF", {})] * 8,
        ]
        for thread in process.threads():
            os.sched_setaffinity(thread.id, [min(cores)])
        try:
            for cycle, (native, where) in zip(range(200), itertools.cycle(kinds)):
                monkeypatch.setenv("TORCHBEAST_NATIVE_GRPC", native)
                with make_learner("support.envs:Counter", Uniform, **where) as learner:
                    take(learner, cycle % 4)
                if cycle % 50 == 49:
                    gc.collect()
                    counts.append((process.num_fds(), threading.active_count()))
        finally:
            for thread in process.threads():
                with contextlib.suppress(ProcessLookupError):
                    os.sched_setaffinity(thread.id, cores)
    # gRPC closes its own descriptors in its own time. A leak of one in ten cycles would show.
    assert counts[-1][0] < counts[0][0] + 12
    assert counts[-1][1] <= counts[0][1] + 1


@pytest.mark.slow
def test_a_script_may_train_twice_and_exit_without_closing(tmp_path):
    (tmp_path / "script.py").write_text(
        textwrap.dedent("""
        import multiprocessing, os, subprocess, sys, gymnasium, torchbeast
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])

        def make():
            subprocess.run([sys.executable, "-c", "pass"], check=True)
            (child := multiprocessing.Process(target=int)).start()
            child.join()
            return gymnasium.make("CartPole-v1")

        for _ in range(2):
            print(torchbeast.train(make, num_actors=2, total_steps=99).metrics["step"] >= 99)
        kinds = [{}, {"num_servers": 0}, {"transport": "grpc"}]
        learners = [
            torchbeast.Learner(make, config=torchbeast.Config(num_actors=2, xpid=str(n), **kind))
            for n, kind in enumerate(kinds)
        ]
        for learner in learners:
            learner.update(next(learner.rollouts()))
        """)
    )
    result = run("python", "script.py", cwd=tmp_path)
    assert (result.returncode, result.stdout.split()) == (0, ["True"] * 2), result.stderr
    assert all(line.startswith("[INFO") for line in result.stderr.splitlines())
    assert len(list(tmp_path.glob("logs/torchbeast/[012]/model.tar"))) == 3


@pytest.mark.slow
def test_a_kill_during_a_save_leaves_the_checkpoint_before(run_dir, make_learner):
    flags = ["--env", "support.envs:Counter", "--num_servers", 0, "--xpid", "run"]
    flags += ["--agent_kwargs", '{"hidden_sizes": [900, 900]}', "--checkpoint_interval", 0]
    partial = run_dir / ".model.tar.partial"
    with started("polybeast", *flags, "--batch_size", 2, "--total_steps", 10**9) as learner:

        def is_caught_saving():
            if (run_dir / "model.tar").exists() and partial.exists():
                learner.send_signal(signal.SIGSTOP)
                os.waitpid(learner.pid, os.WUNTRACED)
                if partial.exists():
                    return True
                learner.send_signal(signal.SIGCONT)
            return False

        wait_until(is_caught_saving)
    steps = torch.load(run_dir / "model.tar")["counters"]["steps"]
    with make_learner(None, savedir=run_dir.parent, xpid="run"):
        assert f"Resuming from step {steps}" in (run_dir / "out.log").read_text()
        assert not partial.exists()


def test_training_goes_on_through_a_full_disk(make_learner, capsys):
    def update_until(condition):
        for rollout in learner.rollouts():
            learner.update(rollout)
            if condition():
                return

    limits, said = resource.getrlimit(resource.RLIMIT_FSIZE), []
    with make_learner(envs.Counter, checkpoint_interval=0) as learner:
        checkpoint, logs = learner.run_dir / "model.tar", learner.run_dir / "logs.csv"
        update_until(checkpoint.exists)
        saved = checkpoint.read_bytes()
        # Past this size, a write fails as it does on a full disk.
        resource.setrlimit(resource.RLIMIT_FSIZE, (logs.stat().st_size + 30, limits[1]))
        try:
            update_until(lambda: said.append(capsys.readouterr().err) or "model.tar: " in said[-1])
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert "Rows wait until then" in "".join(said)
        assert checkpoint.read_bytes() == saved
        assert logs.read_bytes().endswith(b"\r\n")
        assert not list(learner.run_dir.glob("**/*.partial"))
    rows = read_log(learner.run_dir)
    assert [int(row["_tick"]) for row in rows] == list(range(len(rows)))
    assert torch.load(checkpoint)["counters"]["steps"] == int(rows[-1]["step"])


@pytest.mark.slow
def test_an_orphan_whose_env_holds_the_gil_exits(tmp_path):
    (tmp_path / "frozen.py").write_text(
        textwrap.dedent("""
        import ctypes, pathlib
        from gymnasium.envs.classic_control import CartPoleEnv

        class Frozen(CartPoleEnv):
            def step(self, action):
                pathlib.Path("frozen").touch()
                ctypes.PyDLL(None).sleep(600)
        """)
    )
    flags = ["--env", "frozen:Frozen", "--num_servers", 1]
    with started("polybeast", *flags, cwd=tmp_path, stderr=subprocess.DEVNULL) as learner:
        wait_until((tmp_path / "frozen").exists)
        orphans = psutil.Process(learner.pid).children(recursive=True)
    assert len(orphans) >= 2
    for orphan in orphans:
        wait_until(lambda it=orphan: not it.is_running() or it.status() == psutil.STATUS_ZOMBIE)
