import ast
import itertools
import json
import math
import time

import numpy as np
import pytest
import torch
from support import envs
from support.agents import Tallying, Uniform
from support.checks import read_log, take

import torchbeast
from torchbeast.runs.decision import ROW_SECONDS

COLUMNS_OF_2019 = (
    "_tick,_time,step,episode_returns,mean_episode_return,mean_episode_step,"
    "total_loss,pg_loss,baseline_loss,entropy_loss,learner_queue_size"
)


def update(learner, count):
    for rollout in itertools.islice(learner.rollouts(), count):
        learner.update(rollout)


@pytest.mark.parametrize("mode", envs.MODES)
def test_every_episode_logs_its_return_and_length(make_learner, mode):
    with make_learner(envs.in_mode(mode, length=3), Uniform) as learner:
        rollout = torchbeast.Rollout.cat(take(learner, 40))
    rows = read_log(learner.run_dir)
    returns = [value for row in rows for value in ast.literal_eval(row["episode_returns"])]
    t = rollout.steps.observation[1:, :, 2][rollout.valid]
    assert returns == [3.0] * int((t == 3).sum())
    assert sum(int(row["episodes"]) for row in rows) == len(returns) > 0
    for row in rows:
        assert row["episodes"] == "0" or row["mean_episode_return"] == "3.0"
        assert row["episodes"] == "0" or row["mean_episode_length"] == "3.0"
    steps = np.diff([0] + [int(row["step"]) for row in rows])
    assert steps.sum() == len(t)
    assert steps @ [float(row["mean_episode_step"]) for row in rows] == pytest.approx(t.sum())


def test_with_no_episode_ended_the_count_is_0_and_the_mean_nan(small):
    result = torchbeast.train(lambda: envs.Counter(length=10**6), total_steps=50, **small)
    for row in read_log(result.run_dir):
        assert (row["episodes"], row["episode_returns"]) == ("0", "()")
        assert row["mean_episode_return"] == row["mean_episode_length"] == "nan"


def test_the_files_have_the_2019_layout(small, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hunter2")
    monkeypatch.setenv("SLURM_JWT", "hunter2")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    run_dir = torchbeast.train(envs.Counter, total_steps=5000, **small).run_dir

    names = {"logs.csv", "fields.csv", "meta.json", "out.log", "model.tar"}
    names |= {"best.tar", "checkpoints", "tensorboard"}
    assert {path.name for path in run_dir.iterdir()} == names
    assert (small["savedir"] / "latest").resolve() == run_dir
    assert not any(b"hunter2" in path.read_bytes() for path in run_dir.rglob("*.*"))

    header, *lines = (run_dir / "logs.csv").read_bytes().decode().splitlines(keepends=True)
    assert header.startswith(f"# {COLUMNS_OF_2019},episodes,")
    assert not header.endswith("\r\n")
    assert all(line.endswith("\r\n") for line in lines)
    rows = read_log(run_dir)
    assert [int(row["_tick"]) for row in rows] == list(range(len(rows)))
    assert all(np.diff([float(row["_time"]) for row in rows]) >= 0.09)

    meta = json.loads((run_dir / "meta.json").read_text())
    assert {"date_start", "date_end", "env", "git"} < set(meta)
    assert (meta["successful"], meta["xpid"], meta["slurm"]) == (
        True,
        run_dir.name,
        {"job_id": "7"},
    )
    assert (meta["args"]["total_steps"], meta["args"]["env"]) == (5000, "support.envs:Counter")
    assert f"Learning finished after {rows[-1]['step']} steps." in (run_dir / "out.log").read_text()


@pytest.mark.plain
def test_a_checkpoint_opens_without_running_code(make_learner):
    class NumpyScalars(envs.Counter):
        def step(self, action):
            observation, reward, terminated, truncated, info = super().step(action)
            return observation, np.float32(reward), np.bool_(terminated), np.bool_(truncated), info

    with make_learner(NumpyScalars, learning_rate=np.float32(0.5)) as learner:
        update(learner, 10)
        learner.log(mine=np.float64(1))
    saved = torch.load(learner.run_dir / "model.tar", weights_only=True, map_location="cpu")
    assert saved["format_version"] == 1
    assert saved["scheduler_state_dict"]["last_epoch"] == 10
    assert (saved["flags"]["batch_size"], saved["stats"]["mine"]) == (3, 1)
    torch.testing.assert_close(saved["model_state_dict"], learner.agent.state_dict())


@pytest.mark.parametrize("optimizer", ["adam", "rmsprop"])
@pytest.mark.plain
def test_a_resume_goes_on_exactly_where_the_run_stopped(make_learner, optimizer):
    settings = {"optimizer": optimizer, "total_steps": 1000}
    with make_learner(envs.Counter, Tallying, xpid="run", **settings) as stopped:
        update(stopped, 20)
    before = torch.load(stopped.run_dir / "model.tar")

    with make_learner(None, xpid="run"):
        pass
    after = torch.load(stopped.run_dir / "model.tar")
    for part in ("model_state_dict", "counters"):
        torch.testing.assert_close(after[part], before[part], rtol=0, atol=0)
    optimizers = [saved["optimizer_state_dict"] for saved in (after, before)]
    torch.testing.assert_close(*(saved["state"] for saved in optimizers), rtol=0, atol=0)
    assert optimizers[0]["param_groups"] == optimizers[1]["param_groups"]
    for key in ("last_epoch", "base_lrs", "_last_lr"):
        assert after["scheduler_state_dict"][key] == before["scheduler_state_dict"][key]
    assert after["model_state_dict"]["rollouts_seen"] == after["counters"]["updates"] == 20

    with make_learner(None, xpid="latest") as resumed:
        update(resumed, 5)
    assert resumed.metrics["updates"] == 25
    rows = read_log(resumed.run_dir)
    assert all(np.diff([int(row["step"]) for row in rows]) > 0)
    assert [int(row["_tick"]) for row in rows] == list(range(len(rows)))


def test_rows_after_the_checkpoint_are_moved_aside_on_a_resume(make_learner):
    with make_learner(envs.Counter, xpid="run") as learner:
        update(learner, 3)
    checkpoint, logs = learner.run_dir / "model.tar", learner.run_dir / "logs.csv"
    old_checkpoint, old_logs = checkpoint.read_bytes(), logs.read_bytes()
    with make_learner(None, xpid="run") as learner:
        update(learner, 30)
    # As a kill leaves it: an older checkpoint, and a torn last row.
    checkpoint.write_bytes(old_checkpoint)
    logs.write_bytes(logs.read_bytes() + b"99,17")
    lost = logs.read_bytes().removeprefix(old_logs)

    with make_learner(None, xpid="run") as learner:
        update(learner, 1)
    assert all(np.diff([int(row["step"]) for row in read_log(learner.run_dir)]) > 0)
    assert logs.read_bytes().startswith(old_logs)
    assert (learner.run_dir / "logs.rolled_back.csv").read_bytes() == lost + b"\r\n"


@pytest.mark.plain
def test_a_resume_applies_a_changed_setting_or_refuses_it_by_name(make_learner):
    with make_learner(envs.Counter, xpid="run") as first:
        update(first, 3)
    files = {path: path.read_bytes() for path in first.run_dir.rglob("*.*")}
    with pytest.raises(torchbeast.UsageError, match="--core cannot change from none to lstm"):
        make_learner(None, xpid="run", use_lstm=True)
    with pytest.raises(torchbeast.UsageError, match="does not fit this agent"):
        make_learner(envs.Cue, xpid="run")
    assert files == {path: path.read_bytes() for path in first.run_dir.rglob("*.*")}

    with make_learner(None, xpid="run", learning_rate=0) as frozen:
        update(frozen, 3)
    torch.testing.assert_close(frozen.agent.state_dict(), first.agent.state_dict(), rtol=0, atol=0)


@pytest.mark.plain
def test_checkpoints_come_on_a_timer_and_a_failed_save_keeps_the_last(make_learner, monkeypatch):
    def fill_the_disk(contents, file):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    learner = make_learner(envs.Counter, checkpoint_interval=0)
    time.sleep(ROW_SECONDS)
    update(learner, 1)
    take(learner, 1)
    monkeypatch.setattr(torch, "save", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        learner.close()
    assert torch.load(learner.run_dir / "model.tar")["counters"]["updates"] == 1
    assert not list(learner.run_dir.glob(".*"))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:999]), "cannot be read"),
        (lambda path: torch.save({"format_version": 99}, path), "version 99.*Upgrade"),
        (lambda path: path.with_name("meta.json").write_text("{"), "meta.json cannot be read"),
    ],
)
def test_an_unreadable_run_is_an_error_not_a_fresh_start(make_learner, damage, words):
    with make_learner(envs.Counter, xpid="run") as learner:
        update(learner, 1)
    damage(learner.run_dir / "model.tar")
    with pytest.raises(torchbeast.UsageError, match=words):
        make_learner(envs.Counter, xpid="run")


def test_runs_never_share_a_directory(make_learner, monkeypatch):
    monkeypatch.setattr(time, "strftime", lambda *_: "one-second")
    with make_learner(envs.Counter) as first, make_learner(envs.Counter) as second:
        assert (first.run_dir.name, second.run_dir.name) == ("one-second", "one-second-2")
        with pytest.raises(torchbeast.UsageError, match=r"Another run .* is writing"):
            make_learner(envs.Counter, xpid="one-second")


def test_disable_checkpoint_writes_none(small):
    result = torchbeast.train(envs.Counter, total_steps=20, disable_checkpoint=True, **small)
    assert math.isfinite(result.metrics["total_loss"])
    assert not (result.run_dir / "model.tar").exists()


@pytest.mark.plain
def test_a_resume_saves_again_after_disable_checkpoint(make_learner):
    for settings in ({}, {"disable_checkpoint": True}, {}):
        with make_learner(envs.Counter, xpid="run", **settings) as learner:
            update(learner, 1)
    assert torch.load(learner.run_dir / "model.tar")["counters"]["updates"] == 2


def test_a_run_with_no_checkpoint_keeps_its_settings_unless_an_env_is_named(make_learner):
    with make_learner(envs.Counter, xpid="run", learning_rate=0.5, disable_checkpoint=True):
        pass
    with make_learner(None, xpid="run") as again:
        assert (again.config.env, again.config.learning_rate) == ("support.envs:Counter", 0.5)
    assert "has no checkpoint" in (again.run_dir / "out.log").read_text()
    with make_learner(envs.Cue, xpid="run") as other:
        assert other.config.learning_rate != 0.5


@pytest.mark.plain
def test_what_is_saved_can_be_loaded(make_learner):
    class Numerical(Uniform):
        extra = np.float64(2)

        def make_optimizer(self):
            return torch.optim.Adam(self.parameters(), 1 / np.sqrt(4))

        def get_extra_state(self):
            return self.extra

        def set_extra_state(self, state):
            self.loaded = state

    for _ in range(2):
        with make_learner(envs.Counter, Numerical, xpid="run") as learner:
            update(learner, 1)
    assert (learner.agent.loaded, learner.metrics["updates"]) == (2, 2)
    Numerical.extra = np.zeros(2)
    with pytest.raises(torchbeast.UsageError, match=r"_extra_state cannot go in .*numpy"):
        make_learner(envs.Counter, Numerical)


def test_a_row_of_very_many_episodes_stays_readable(make_learner):
    class Long(envs.Counter):
        def step(self, action):
            return self.observe(0), -1.2345678901234567e-100, True, False, {}

    with make_learner(Long, num_actors=100, batch_size=100, unroll_length=120) as learner:
        take(learner, 1)
    (row,) = read_log(learner.run_dir)
    assert (row["episodes"], len(ast.literal_eval(row["episode_returns"]))) == ("6000", 4096)
