"""Which checkpoints are kept, and runs that start from one."""

import functools
import shutil
import time

import pytest
import torch
from support import envs
from support.agents import Uniform

import torchbeast
from torchbeast.runs.decision import ROW_SECONDS


def contents_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_last_few_and_the_best_by_return_are_kept(make_learner):
    settings = {"checkpoint_interval": 0, "keep_checkpoints": 2, "learning_rate": 0}
    with make_learner(envs.Paying, Uniform, batch_size=60, **settings) as learner:
        saved = []
        for action, rollout in zip([1] * 3 + [2] * 3 + [0] * 4, learner.rollouts(), strict=False):
            learner.agent.logits.data = 99 * torch.eye(3)[action]
            time.sleep(ROW_SECONDS)
            learner.update(rollout)
            saved.append(learner.metrics)
    kept = {path.name for path in (learner.run_dir / "checkpoints").iterdir()}
    assert kept == {f"step-{row['step']}.tar" for row in (saved[-1], learner.metrics)}
    best = torch.load(learner.run_dir / "best.tar")
    top = max(saved[1:], key=lambda row: row["mean_return_100"])
    assert (best["counters"]["steps"], best["score"]) == (top["step"], {"mean_return_100": 2})
    assert learner.metrics["mean_return_100"] == 0


def test_checkpoints_of_another_task_or_run_are_set_aside(small):
    def best_of(steps, length):
        settings = {"env_kwargs": {"length": length}, "eval_interval": 999, "eval_episodes": 1}
        torchbeast.train(envs.Counter, xpid="run", total_steps=steps, **small | settings)
        return torch.load(run_dir / "best.tar")["score"]["eval/mean_return"]

    run_dir = small["savedir"] / "run"
    assert [best_of(20, 7), best_of(60, 3), best_of(100, 3)] == [7, 3, 3]
    assert len(list(run_dir.glob("earlier/*/best.tar"))) == 1
    (run_dir / "model.tar").unlink()
    assert best_of(20, 2) == 2
    assert len(list(run_dir.glob("checkpoints/*"))) == 1
    assert len(list(run_dir.glob("earlier/*/checkpoints/*"))) == 3


def test_a_checkpoint_in_another_runs_folder_brings_its_own_settings(small, make_learner):
    source = torchbeast.train(envs.Counter, total_steps=9, use_lstm=True, **small).run_dir
    other = torchbeast.train(envs.Cue, total_steps=9, **small).run_dir
    copy = shutil.copy(source / "model.tar", other / "copy.tar")
    with make_learner(None, init_from=copy) as learner:
        assert (learner.config.env, learner.config.use_lstm) == ("support.envs:Counter", True)


def test_a_partial_is_recorded_by_what_it_builds(make_learner):
    env, agent = functools.partial(envs.Counter, length=3), functools.partial(Uniform)
    with make_learner(env, agent) as learner:
        assert learner.config.env == "support.envs:Counter.<partial>"
        assert learner.config.agent == "support.agents:Uniform.<partial>"


@pytest.mark.plain
def test_a_finished_run_goes_on_with_more_steps_and_refuses_another_network(small):
    first = torchbeast.train(envs.Counter, xpid="run", total_steps=100, **small)
    resume = {"savedir": small["savedir"], "xpid": "run"}
    assert torchbeast.train(**resume).metrics["step"] == first.metrics["step"]
    with torchbeast.Learner(config=torchbeast.Config(total_steps=200, **resume)) as learner:
        rate = learner.update(next(learner.rollouts()))["learning_rate"]
    assert rate == pytest.approx(0.001 * (1 - first.metrics["step"] / 200))
    for change, words in [
        ({"network": "conv"}, "--network cannot change"),
        ({"agent_kwargs": {"hidden_sizes": [8]}}, "Use the run's own --agent_kwargs,"),
        ({"init_from": "run"}, "--init_from cannot change"),
    ]:
        with pytest.raises(torchbeast.UsageError, match=words):
            torchbeast.train(**resume, **change)


@pytest.mark.plain
def test_a_new_run_takes_the_torso_and_names_its_new_head(small, make_learner):
    network = {"use_lstm": True, "agent_kwargs": {"hidden_sizes": [9]}, "normalize_returns": True}
    first = torchbeast.train(
        envs.Wide, env_kwargs={"actions": 4}, total_steps=100, xpid="first", **small, **network
    )
    files, source = contents_of(first.run_dir), first.agent.state_dict()
    second = {"env_kwargs": {"actions": 6}, "init_from": "first", "xpid": "second", "seed": 1}
    with make_learner(envs.Wide, **second) as learner:
        for name, value in learner.agent.state_dict().items():
            assert name.startswith("policy.") or torch.equal(value, source[name])
        assert learner.agent.policy.weight.shape == (6, 9)
        learner.update(rollout := next(learner.rollouts()))
    assert "New layers: policy." in (learner.run_dir / "out.log").read_text()
    saved = torch.load(learner.run_dir / "model.tar")
    assert saved["counters"]["steps"] == rollout.valid.sum()
    assert {int(own["step"]) for own in saved["optimizer_state_dict"]["state"].values()} == {1}
    assert contents_of(first.run_dir) == files

    # A requeued job repeats its command, and must not start from the first run again.
    with make_learner(envs.Wide, **second) as resumed:
        torch.testing.assert_close(resumed.agent.state_dict(), saved["model_state_dict"])
    with make_learner(None, init_from=first.run_dir / "best.tar") as same_task:
        assert torch.equal(same_task.agent.policy.weight, source["policy.weight"])
    for origin, words in [("first", "no layer of .* fits"), ("absent", "no checkpoint at absent")]:
        with pytest.raises(torchbeast.UsageError, match=words):
            make_learner(envs.Counter, Uniform, init_from=origin)


def test_a_mistyped_resume_says_that_it_starts_anew(small, capsys):
    with torchbeast.Learner(config=torchbeast.Config(xpid="polr", **small)):
        assert "no run polr to resume, so this one starts on Pong" in capsys.readouterr().err
