import json
import threading

import pytest
from support import envs
from support.checks import read_log
from support.commands import run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

import torchbeast
from torchbeast.runs import trackers
from torchbeast.runs.trackers import TensorBoard


def read_events(run_dir):
    return EventAccumulator(str(run_dir / "tensorboard")).Reload()


def test_tensorboard_gets_the_log_and_the_settings(small):
    settings = {"total_steps": 300, "eval_interval": 100, "eval_episodes": 2, "learning_rate": 0.25}
    run_dir = torchbeast.train(envs.Counter, **small | settings).run_dir
    events, rows = read_events(run_dir), {int(row["step"]): row for row in read_log(run_dir)}
    assert [event.value for event in events.Scalars("eval/mean_return")] == [7] * 3
    for event in events.Scalars("total_loss"):
        assert event.value == pytest.approx(float(rows[event.step]["total_loss"]))
    assert events.Scalars("total_loss")[-1].step == max(rows)
    (content,) = events.PluginTagToContent("hparams").values()
    hparams = metadata.parse_session_start_info_plugin_data(content).hparams
    assert hparams["learning_rate"].number_value == 0.25
    text = events.Tensors("settings")[0].tensor_proto.string_val[0]
    assert json.loads(text)["env"] == "support.envs:Counter"


def test_tensorboard_forgets_what_came_after_the_checkpoint(small):
    settings = small | {"xpid": "run", "eval_interval": 50, "eval_episodes": 1}
    run_dir = torchbeast.train(envs.Counter, total_steps=100, **settings).run_dir
    checkpoint = (run_dir / "model.tar").read_bytes()
    torchbeast.train(envs.Counter, total_steps=400, **settings)
    (run_dir / "model.tar").write_bytes(checkpoint)
    torchbeast.train(envs.Counter, total_steps=200, **settings)
    steps = [event.step for event in read_events(run_dir).Scalars("eval/mean_return")]
    assert steps == [int(row["step"]) for row in read_log(run_dir) if row["eval/mean_return"]]
    assert len(steps) == 4


@pytest.mark.parametrize("where", ["__init__", "write", "close", "hang"])
def test_a_tracker_that_fails_never_stops_training(small, monkeypatch, where):
    is_done, closed, close = threading.Event(), [], TensorBoard.close
    monkeypatch.setattr(TensorBoard, "close", lambda *arguments: closed.append(close(*arguments)))
    monkeypatch.setattr(trackers, "SEND_SECONDS", 0.01)
    if where == "hang":
        monkeypatch.setattr(trackers, "CLOSE_SECONDS", 0.1)
        monkeypatch.setattr(TensorBoard, "write", lambda *_: is_done.wait(120))
    else:
        monkeypatch.setattr(TensorBoard, where, lambda *_: 1 / 0)
    result = torchbeast.train(envs.Counter, total_steps=2000, **small)
    is_done.set()
    for thread in threading.enumerate():
        if "TensorBoard" in thread.name:
            thread.join(120)
    assert len(closed) == (where in ("write", "hang"))
    assert json.loads((result.run_dir / "meta.json").read_text())["successful"]
    words = "did not finish within" if where == "hang" else "failed, and the run goes on without"
    assert f"TensorBoard {words}" in (result.run_dir / "out.log").read_text()


@pytest.mark.slow
def test_weights_and_biases_gets_one_run_from_two_learners(run_dir):
    flags = ["--env", "support.envs:Counter", "--total_steps", 3000, "--num_servers", 0]
    flags += ["--num_learners", 2, "--xpid", "run", "--wandb_project", "my-project"]
    flags += ["--disable_cuda"]
    result = run(
        "polybeast", *flags, env={"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    )
    assert result.returncode == 0, result.stderr
    assert "failed" not in result.stderr
    (file,) = run_dir.glob("wandb/offline-run-*/*.wandb")
    last = read_log(run_dir)[-1]
    for words in ("my-project", "support.envs:Counter", "mean_return_100", last["total_loss"]):
        assert words.encode() in file.read_bytes()
