import json
import math

import pytest
import torch
from support import envs
from support.agents import Tallying, Uniform
from support.checks import assert_exact, read_log
from support.commands import run
from support.serving import serving

import torchbeast
from torchbeast.__main__ import main
from torchbeast.evaluation.scores import student_quantile


@pytest.fixture
def trained(small):
    def train(env, agent=None, **settings):
        return torchbeast.train(env, agent, **small | {"total_steps": 20} | settings).run_dir

    return train


@pytest.fixture
def evaluate(capsys):
    def evaluate(run_dir, *flags):
        capsys.readouterr()
        main(["eval", str(run_dir), "--json", "--num_servers", "0", *map(str, flags)])
        return json.loads(capsys.readouterr().out)

    return evaluate


@pytest.mark.parametrize("mode", envs.MODES)
def test_short_episodes_are_not_favoured_and_an_endless_one_is_cut(trained, evaluate, mode):
    run_dir = trained(envs.Counter)
    flags = ["--env", "support.envs:uneven", "--num_actors", 8, "--episodes", 24]
    score = evaluate(run_dir, *flags, "--env_kwargs", json.dumps({"mode": mode, "long": 100}))
    assert score["returns"] == ([1] * 3 + [100] * 3) * 4
    assert (score["mean_return"], score["episodes"], score["cut_episodes"]) == (50.5, 24, 0)
    radius = 2.068658 * 49.5 / math.sqrt(23)
    assert score["ci95"] == pytest.approx([50.5 - radius, 50.5 + radius])

    for long, cut in ((10**6, 12), (31, 12), (30, 0)):
        kwargs = json.dumps({"mode": mode, "long": long})
        score = evaluate(run_dir, *flags, "--env_kwargs", kwargs, "--max_episode_steps", 30)
        assert (score["returns"], score["cut_episodes"]) == (([1] * 3 + [30] * 3) * 4, cut)


@pytest.mark.parametrize(("freedom", "expected"), [(1, 12.7062), (2, 4.30265), (99, 1.98422)])
def test_students_quantile_agrees_with_the_tables(freedom, expected):
    assert student_quantile(0.975, freedom) == pytest.approx(expected, rel=1e-5)


def test_greedy_takes_the_mode_and_sampling_follows_the_seed(make_learner, evaluate):
    with make_learner(envs.Paying, Uniform) as learner:
        next(learner.rollouts())
        learner.agent.logits.data = torch.tensor([0.3, 0.3, 0.4]).log()
    assert set(evaluate(learner.run_dir, "--greedy")["returns"]) == {2}
    sampled = evaluate(learner.run_dir / "model.tar", "--episodes", 400)
    assert sampled["ci95"][0] - 0.1 < 1.1 < sampled["ci95"][1] + 0.1
    assert sampled == evaluate(learner.run_dir, "--episodes", 400)
    assert sampled != evaluate(learner.run_dir, "--episodes", 400, "--seed", 1)


def test_a_fault_in_evaluation_adds_no_partial_episode(trained, evaluate, tmp_path):
    run_dir = trained("support.traced:Traced", Uniform, env_kwargs={"cues": str(tmp_path)})
    (tmp_path / "1").write_text("step")
    assert evaluate(run_dir, "--episodes", 8)["returns"] == [28] * 8
    assert not (tmp_path / "1").exists()


def test_a_run_on_remote_servers_is_scored_there(small, evaluate):
    with serving(envs.Counter) as address:
        settings = {"env_servers": address, "num_servers": None, "eval_interval": 50}
        result = torchbeast.train(total_steps=100, **small | settings)
        assert result.metrics["eval/mean_return"] == 7
        main(["eval", str(result.run_dir)])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "only its script could build. Put it in a module, and give --env"),
        (["--env", "support.envs:Cue"], "does not fit this agent. Use the run's own --env"),
    ],
)
def test_a_run_that_cannot_be_scored_says_why(trained, capsys, flags, words):
    run_dir = trained(lambda: envs.Counter())
    with pytest.raises(SystemExit, match="2"):
        main(["eval", str(run_dir), "--num_servers", "0", *flags])
    assert words in capsys.readouterr().err


def test_evaluation_while_training_touches_nothing_else(small):
    seen = []

    class Recording(Tallying):
        def loss(self, rollout):
            seen.append(rollout)
            return super().loss(rollout)

    settings = small | {"total_steps": 300, "deterministic": True, "normalize_observations": True}
    plain = torchbeast.train(envs.Counter, Recording, **settings)
    seen.clear()
    scored = torchbeast.train(envs.Counter, Recording, eval_interval=100, **settings)
    torch.testing.assert_close(scored.agent.state_dict(), plain.agent.state_dict(), rtol=0, atol=0)
    for count in ("step", "total_episodes", "updates"):
        assert scored.metrics[count] == plain.metrics[count]
    assert sorted(assert_exact(seen)) == [0, 1, 2, 3]
    rows = [row for row in read_log(scored.run_dir) if row["eval/mean_return"]]
    assert [int(row["step"]) // 100 for row in rows] == [1, 2, 3]
    assert {(row["eval/mean_return"], row["eval/episodes"]) for row in rows} == {("7.0", "32.0")}


def test_the_best_checkpoint_is_that_of_the_best_evaluation(make_learner, evaluate):
    settings = {"xpid": "run", "eval_interval": 1, "eval_greedy": True, "eval_episodes": 2}
    for actions in ([0, 2, 1], [1, 0]):
        with make_learner(envs.Paying, Uniform, **settings) as learner:
            rollouts = learner.rollouts()
            for action, _ in zip(actions, rollouts, strict=False):
                learner.agent.logits.data = torch.eye(3)[action]
            next(rollouts)
        assert learner.metrics["step"] > 0
    scores = [row["eval/mean_return"] for row in read_log(learner.run_dir)]
    assert [float(score) for score in scores if score] == [0, 2, 1, 1, 0]
    assert evaluate(learner.run_dir / "best.tar", "--greedy")["mean_return"] == 2
    assert torch.load(learner.run_dir / "best.tar")["score"] == {"eval/mean_return": 2}


def test_an_evaluation_that_fails_does_not_stop_training(small):
    def only_four(env_index):
        return [envs.Counter][env_index // 4]()

    result = torchbeast.train(only_four, total_steps=30, eval_interval=99, **small)
    assert result.metrics["step"] >= 30
    assert "Evaluation failed; training goes on" in (result.run_dir / "out.log").read_text()


@pytest.mark.slow
def test_the_command_reports_in_words(trained):
    run_dir = trained("support.envs:Counter,support.envs:Paying", use_lstm=True)
    result = run("torchbeast", "eval", run_dir, "--episodes", 9, "--max_episode_steps", 5)
    assert (result.returncode, result.stderr) == (0, "")
    _, counter, _, pooled = result.stdout.splitlines()
    assert counter.startswith("support.envs:Counter: mean return 5 (95% confidence: 5 to 5) over 5")
    assert pooled.endswith("10 episodes of 3.0 steps on average; 5 were cut by --max_episode_steps")
    assert "no checkpoint at nowhere" in run("torchbeast", "eval", "nowhere").stderr
