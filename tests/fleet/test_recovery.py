"""Envs and servers that fail, hang and come back."""

import ast
import contextlib
import functools
import json
import re
import signal
import threading
import time

import gymnasium
import psutil
import pytest
import torch
from support import envs
from support.agents import Uniform
from support.checks import assert_exact, read_log, take
from support.commands import env_server, free_port, run
from support.serving import serving
from support.traced import RETURN, Ledger, Traced

import torchbeast


def messages(learner):
    return (learner.run_dir / "out.log").read_text()


def assert_only_whole_episodes_are_logged(learner):
    rows = read_log(learner.run_dir)
    assert {value for row in rows for value in ast.literal_eval(row["episode_returns"])} == {RETURN}


@pytest.mark.parametrize("mode", envs.MODES)
def test_an_env_that_fails_once_is_replaced(make_learner, tmp_path, mode):
    faults = {
        "step": "ZeroDivisionError: boom in step ☃",
        "reset": "ZeroDivisionError: boom in reset",
        "shape": "ValueError",
        "nan_reward": "env 1 returned a value for reward that is NaN",
        "nan_observation": "env 1 returned a value for observation that is NaN",
    }
    if mode != "single":
        del faults["shape"]  # SyncVectorEnv's own check comes first, unless NumPy broadcasts.
    ledger, env = Ledger(), envs.in_mode(mode, Traced, cues=tmp_path)
    with make_learner(env, Uniform) as learner:
        for lives, (fault, words) in enumerate(faults.items(), 2):
            ledger.follow(learner, lambda n=lives - 1: ledger.has_stepped([1], n))
            (tmp_path / "1").write_text(fault)
            ledger.follow(
                learner,
                lambda n=lives, w=words: ledger.has_stepped([1], n) and w in messages(learner),
            )
    assert 'traced.py", line' in messages(learner)
    # A vector env goes whole.
    assert len(ledger.lives[0]) == (1 if mode == "single" else len(ledger.lives[1]))
    assert (learner.metrics["env_faults"], learner.metrics["server_faults"]) == (len(faults), 0)
    assert_only_whole_episodes_are_logged(learner)
    saved = torch.load(learner.run_dir / "model.tar")
    assert all(value.isfinite().all() for value in saved["model_state_dict"].values())
    assert learner.metrics["skipped_updates"] == 0


def test_a_flood_of_faults_is_counted_and_told_once(make_learner):
    class Brittle(envs.Counter):
        def step(self, action):
            if self.episode == 5:
                raise ZeroDivisionError(f"env {self.env_index} is worn out")
            return super().step(action)

    with make_learner(Brittle, Uniform) as learner:
        take(learner, 200)
    assert learner.metrics["env_faults"] > 50
    assert messages(learner).count("Traceback") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "words"),
    [
        (signal.SIGKILL, "it was killed by signal 9"),
        (signal.SIGSTOP, "gave no reply within 3 s"),
        (signal.SIGTERM, "it shut down"),
        ("exit", "it exited with status 3"),
        ("hang", "time.sleep(10**6)"),
    ],
)
def test_a_local_server_that_dies_or_hangs_is_named_and_restarted(
    make_learner, children, tmp_path, how, words
):
    ledger, settings = Ledger(), {"num_servers": 4, "num_actors": 8, "step_timeout": 3}
    with make_learner(Traced, Uniform, env_kwargs={"cues": str(tmp_path)}, **settings) as learner:
        ledger.follow(learner, lambda: ledger.has_stepped(range(8)))
        servers = children()
        if isinstance(how, str):
            (tmp_path / "5").write_text(how)
        else:
            for process in (servers[0], *servers[0].children() * (how == signal.SIGSTOP)):
                process.send_signal(how)
        ledger.follow(learner, lambda: sum(ledger.has_stepped([e], 2) for e in range(8)) == 2)
        (dead,) = (server for server in servers if not server.is_running())
        assert len(children()) == 4
    assert f"Lost local server {dead.pid}: " in messages(learner)
    assert words in messages(learner)
    assert sorted(map(len, ledger.lives.values())) == [1] * 6 + [2] * 2
    assert learner.metrics["server_faults"] == (how != signal.SIGTERM)
    assert learner.metrics["servers_up"] == 4
    assert_only_whole_episodes_are_logged(learner)


@pytest.mark.parametrize("native", ["AUTO", "OFF"])
def test_a_remote_server_may_start_late_die_and_come_back(make_learner, monkeypatch, native):
    monkeypatch.setenv("TORCHBEAST_NATIVE_GRPC", native)
    ledger, late = Ledger(), f"127.0.0.1:{free_port()}"
    with (
        serving(Traced) as steady,
        make_learner(None, Uniform, env_servers=[steady, late], num_servers=None) as learner,
    ):
        for lives in (1, 2):
            before = ledger.steps.total()
            ledger.follow(learner, lambda n=before: ledger.steps.total() > n + 300)
            with env_server("--env", "support.traced:Traced", "--address", late):
                ledger.follow(learner, lambda n=lives: ledger.has_stepped([2, 3], n))
        ledger.follow(learner, lambda: messages(learner).count(f"Lost server {late}") == 2)
    assert f"Cannot reach server {late} yet" in messages(learner)
    assert messages(learner).count(f"Using server {late}, with 2 envs.") == 2
    assert [len(ledger.lives[env]) for env in range(4)] == [1, 1, 2, 2]
    assert (learner.metrics["server_faults"], learner.metrics["servers_up"]) == (2, 1)
    assert_only_whole_episodes_are_logged(learner)


def test_a_learner_may_start_before_any_server(make_learner):
    address, is_done = f"127.0.0.1:{free_port()}", threading.Event()

    def serve_later():
        time.sleep(1)
        with serving(envs.Counter, address=address):
            is_done.wait(120)

    (thread := threading.Thread(target=serve_later)).start()
    try:
        with make_learner(None, env_servers=address, num_servers=None) as learner:
            assert_exact(take(learner, 3))
    finally:
        is_done.set()
        thread.join()


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.plain
def test_with_no_server_left_the_run_saves_and_ends(make_learner, deterministic):
    with env_server("--env", "support.envs:Counter") as (address, server):
        settings = {"num_servers": None, "connect_timeout": 2, "deterministic": deterministic}
        learner = make_learner(None, env_servers=address, **settings)
        learner.update(take(learner, 1)[0])
        server.kill()
        words = f"No env server has been up for 2 s.*--connect_timeout.\nserver {address}: "
        with pytest.raises(torchbeast.EnvError, match=words), learner:
            list(learner.rollouts())
    assert torch.load(learner.run_dir / "model.tar")["counters"]["updates"] == 1


def test_a_server_whose_envs_always_fail_is_left_out_while_another_works(make_learner):
    ledger = Ledger()

    def make(env_index, has_rom):
        if not has_rom:
            raise FileNotFoundError("no ROM on this host")
        return Traced(env_index)

    working, broken = (functools.partial(make, has_rom=has_rom) for has_rom in (True, False))
    with serving(working) as good, serving(broken) as bad:
        with make_learner(None, Uniform, env_servers=[bad, good], num_servers=None) as learner:
            ledger.follow(learner, lambda: f"Going on without server {bad}" in messages(learner))
            ledger.follow(learner, lambda: ledger.has_stepped([2, 3]))
        assert "FileNotFoundError: no ROM on this host" in messages(learner)
        with pytest.raises(torchbeast.EnvError, match=r"(?s)5 times in a row.*no ROM on this host"):
            make_learner(None, env_servers=bad, num_servers=None)


class SlowStarter(envs.Counter):
    def __init__(self, env_index, constructor=0, later_resets=0):
        super().__init__(env_index, length=3)
        self.later_resets = later_resets
        time.sleep(constructor)

    def reset(self, **arguments):
        time.sleep(self.later_resets * (self.episode >= 0))
        return super().reset(**arguments)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["single", "same_step"])
def test_a_start_may_outlast_the_step_timeout(make_learner, mode):
    env = envs.in_mode(mode, SlowStarter, constructor=2.5, later_resets=2.5)
    settings = {"num_servers": 1, "num_actors": 1, "batch_size": 1, "step_timeout": 1}
    with make_learner(env, Uniform, **settings) as learner:
        assert_exact(take(learner, 1), length=3)
    assert learner.metrics["server_faults"] == 0


@pytest.mark.slow
def test_a_start_has_a_deadline_of_its_own(make_learner):
    settings = {"num_servers": 1, "num_actors": 1, "step_timeout": 1, "start_timeout": 10}
    with pytest.raises(torchbeast.EnvError, match=r"within 10 s. Raise --start_timeout"):
        make_learner(envs.in_mode("single", SlowStarter, constructor=999), **settings)
    env = envs.in_mode("single", SlowStarter, later_resets=15)
    with make_learner(env, Uniform, batch_size=1, unroll_length=4, **settings) as learner:
        take(learner, 1)  # Only the second life can fill this column.
    assert "did not reset within 10 s; raise --start_timeout" in messages(learner)


@pytest.mark.slow
def test_the_faults_of_every_learner_reach_the_log(tmp_path, run_dir):
    (tmp_path / "3").write_text("step")
    flags = ["--env", "support.traced:Traced", "--env_kwargs", json.dumps({"cues": str(tmp_path)})]
    flags += ["--num_learners", 2, "--num_actors", 4, "--num_servers", 0, "--total_steps", 4000]
    result = run("polybeast", *flags, "--xpid", "run", "--disable_cuda")
    assert result.returncode == 0, result.stderr
    assert "Rank 1: Replaced env 3" in (run_dir / "out.log").read_text()
    assert read_log(run_dir)[-1]["env_faults"] == "1"


def test_lag_is_bounded_and_memory_flat_behind_a_slow_learner(make_learner):
    sizes, settings = [], {"num_servers": 1, "num_actors": 6, "groups_per_server": 1}
    with make_learner(envs.Frames, Uniform, **settings) as learner:
        for _ in zip(range(150), learner.rollouts(), strict=False):
            time.sleep(0.01)
            sizes.append(psutil.Process().memory_info().rss)
    # Each rollout is 0.5 MB, and acting could make many more than were taken.
    assert sizes[-1] - sizes[30] < 20e6
    for row in read_log(learner.run_dir)[1:]:
        assert 0 < float(row["mean_policy_lag"]) <= int(row["max_policy_lag"])
        assert int(row["max_policy_lag"]) <= 1 + (6 + 6 + 3 - 2) // 3


def test_a_close_that_hangs_does_not_hide_the_fault_before_it(make_learner, tmp_path):
    class Clinging(Traced):
        has_failed = False

        def take_cue(self, *kinds):
            self.has_failed |= bool(cue := super().take_cue(*kinds))
            return cue

        def close(self):
            time.sleep(999 * self.has_failed)

    ledger, settings = Ledger(), {"num_servers": 1, "step_timeout": 1}
    (tmp_path / "0").write_text("step")
    with make_learner(Clinging, Uniform, env_kwargs={"cues": str(tmp_path)}, **settings) as learner:
        ledger.follow(learner, lambda: ledger.has_stepped([0], 2))
    assert re.search(r"(?s)no reply within 1 s.*in close.*boom in step", messages(learner))


def test_a_constructor_that_hangs_does_not_block_its_server(make_learner, tmp_path):
    is_done = tmp_path / "is_done"

    def make(env_index):
        with contextlib.suppress(FileExistsError):
            (tmp_path / "first").mkdir()
            while not is_done.exists():
                time.sleep(0.02)
        return envs.Counter(env_index)

    with serving(make) as address:
        with pytest.raises(torchbeast.EnvError, match="not built and reset within 2 s"):
            make_learner(None, env_servers=address, num_servers=None, start_timeout=2)
        with make_learner(None, env_servers=address, num_servers=None) as learner:
            assert_exact(take(learner, 3))
        is_done.touch()


@pytest.mark.slow
def test_a_reset_in_a_subprocess_may_outlast_the_step_timeout(make_learner):
    def make():
        return gymnasium.vector.AsyncVectorEnv([lambda: SlowStarter(0, later_resets=2.5)])

    settings = {"num_servers": 1, "num_actors": 1, "batch_size": 1, "step_timeout": 1}
    with make_learner(make, Uniform, **settings) as learner:
        assert_exact(take(learner, 1), length=3)
