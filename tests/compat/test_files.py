"""Run directories that the 2019 TorchBeast wrote."""

import json
import os

import numpy as np
import pytest
import torch
from support.checks import read_log

import torchbeast
from compat import oracles
from torchbeast.__main__ import main

COLUMNS = "_tick,_time,step,total_loss,mean_episode_return,pg_loss,baseline_loss,entropy_loss"
HERE = {"num_servers": 0, "disable_cuda": True}


def write_old_run(folder, trainer, use_lstm, is_ancient=False):
    """At 7 updates of 2 x 3 steps. Ancient is as torch 1.2 and NumPy 1 wrote it."""
    weights = oracles.random_weights(trainer, 4, use_lstm)
    names = [9000 - 8 * at if is_ancient else at for at in range(len(weights))]
    state = {
        name: {"step": 7 if is_ancient else torch.tensor(7.0), "square_avg": value.square()}
        for name, value in zip(names, weights.values(), strict=True)
    }
    flags = {"use_lstm": use_lstm, "unroll_length": 2, "batch_size": 3, "total_steps": 84}
    flags |= {"num_actors": 2, "learning_rate": 0.004, "mode": "train", "num_learner_threads": 2}
    flags |= {"num_actions": 4} if trainer == "polybeast" else {"env": "Mock", "num_buffers": 4}
    contents = {
        "model_state_dict": weights,
        "optimizer_state_dict": {"state": state, "param_groups": [{"lr": 0.002, "params": names}]},
        "scheduler_state_dict": {"last_epoch": 7, "base_lrs": [0.004], "lr_lambdas": [None]},
        "flags": flags | {"device": torch.device("cuda:1")},
    }
    if trainer == "polybeast":
        contents["stats"] = {"step": 42, "episode_returns": (np.float32(9),), "_time": 1.5}
    folder.mkdir(parents=True)
    torch.save(
        contents, path := folder / "model.tar", _use_new_zipfile_serialization=not is_ancient
    )
    if is_ancient:
        path.write_bytes(path.read_bytes().replace(b"numpy._core.", b"numpy.core."))
    meta = {"args": flags, "date_start": "2019-10-08 12:00:00.0", "env": {"KEY": "hunter2"}}
    (folder / "meta.json").write_text(json.dumps(meta))
    (folder / "fields.csv").touch()
    (folder / "logs.csv").write_bytes(f"# {COLUMNS}\n6,1.5,36,-1.25,nan,1,2,3\r\n".encode())
    return weights


@pytest.mark.parametrize("trainer", ["polybeast", "monobeast"])
@pytest.mark.parametrize(("use_lstm", "is_ancient"), [(False, False), (True, False), (True, True)])
def test_a_2019_run_resumes_with_equal_logits(tmp_path, trainer, use_lstm, is_ancient):
    folder = tmp_path / "palaas" / "torchbeast" / "old"
    weights = write_old_run(folder, trainer, use_lstm, is_ancient)
    config = torchbeast.Config(xpid="old", num_actions=4, **HERE)
    with torchbeast.Learner("Mock", config=config) as learner:
        inputs, agent = oracles.random_inputs(4), learner.agent
        step = torchbeast.Step(*(inputs[k] for k in ("frame", "last_action", "reward", "done")), {})
        output, _ = agent(step, agent.initial_state(2))
        logits, baseline = oracles.logits_and_baseline(weights, **inputs)
        ours, theirs = (output.policy.logits, output.value), (logits.log_softmax(-1), baseline)
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
        assert learner.update(next(learner.rollouts()))["learning_rate"] == pytest.approx(0.002)

    saved = torch.load(folder / "model.tar")
    assert (saved["counters"]["steps"], saved["scheduler_state_dict"]["last_epoch"]) == (48, 8)
    for at, value in enumerate(weights.values()):
        state = saved["optimizer_state_dict"]["state"][at]
        assert state["step"] == 8
        assert (state["square_avg"] >= 0.98 * value.square()).all()
    old, new = read_log(folder)
    assert (old["total_loss"], new["_tick"], new["step"]) == ("-1.25", "7", "48")
    assert float(new["total_loss"]) == saved["stats"]["total_loss"]
    assert "hunter2" not in (folder / "meta.json").read_text()


def test_a_checkpoint_alone_is_scored_resumed_and_started_from(tmp_path, capsys):
    weights = write_old_run(folder := tmp_path / "old", "monobeast", use_lstm=False)
    (folder / "meta.json").unlink()
    main(["eval", str(folder), "--episodes", "1", "--max_episode_steps", "2", "--num_servers", "0"])
    assert "at step 42" in capsys.readouterr().out
    for settings in ({"init_from": folder}, {"xpid": "old", "momentum": 0.9}):
        with torchbeast.Learner(
            config=torchbeast.Config(savedir=tmp_path, **HERE, **settings)
        ) as run:
            torch.testing.assert_close(dict(run.agent.state_dict()), weights)
            run.update(next(run.rollouts()))


def test_a_checkpoints_pickle_is_never_run(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    write_old_run(tmp_path / "old", "polybeast", use_lstm=False)
    torch.save({"model_state_dict": {}, "stats": Maker()}, tmp_path / "old" / "model.tar")
    with pytest.raises(torchbeast.UsageError, match=r"cannot be read \(it needs posix.mkdir"):
        torchbeast.train("Mock", savedir=tmp_path, xpid="old", **HERE)
    assert not (tmp_path / "made").exists()
