import json
import math
import signal
import threading

import pytest
import torch
from support import envs
from support.agents import Tallying, Uniform
from support.checks import assert_exact, read_log
from support.commands import free_port, run
from support.serving import serving

import torchbeast
from torchbeast.__main__ import main
from torchbeast.envs.factory import EnvFactory, Tasks
from torchbeast.evaluation import periodic
from torchbeast.evaluation.episodes import (
    Episode,
    Evaluation,
    count_envs,
    play,
    student_quantile,
    summarise,
)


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


@pytest.mark.parametrize(("episodes", "expected"), [(37, (19, 2)), (100, (25, 4)), (7, (7, 1))])
def test_episodes_are_rounded_up_sooner_than_played_in_one_env(episodes, expected):
    assert count_envs(torchbeast.Config(eval_episodes=episodes)) == expected


def test_the_gap_between_tasks_does_not_widen_the_pooled_interval():
    pairs = [(0, 0), (0, 2), (1, 100), (1, 102)]
    episodes = [Episode(env, total, 1, False) for env, total in pairs]
    score, radius = summarise(episodes, Tasks.of_run("a,b", range(2))), 4.30265 * math.sqrt(0.5)
    assert score["ci95"] == pytest.approx([51 - radius, 51 + radius], rel=1e-5)


def test_a_stop_is_heard_while_the_envs_are_built():
    is_heard, waits = threading.Event(), []

    def slow():
        waits.append(is_heard.wait(30))
        return envs.Counter()

    config, tasks = torchbeast.Config(num_servers=0, seed=0), Tasks.of_run("slow", range(1))
    exam = Evaluation(config, EnvFactory(slow), tasks, range(1), 1, 1, torch.device("cpu"), 1)
    assert play(exam, None, lambda _: is_heard.set() or True) is None
    assert all(waits)


def test_greedy_reaches_an_act_that_calls_forward(small):
    class Direct(Uniform):
        def act(self, step, state):
            output, state = self.forward(step, state)
            action = output.policy.sample()
            return (action, output.policy.log_prob(action), ()), state

    settings = {"eval_interval": 99, "eval_greedy": True, "learning_rate": 0, "total_steps": 9}
    settings |= {"normalize_observations": True}
    assert torchbeast.train(envs.Paying, Direct, **small | settings).metrics["eval/ci95_high"] == 0


def test_greedy_with_a_policy_that_has_no_mode_is_refused_at_the_start(small, monkeypatch):
    monkeypatch.delattr(torchbeast.Categorical, "mode")
    settings = {"eval_interval": 99, "eval_greedy": True, "total_steps": 9}
    with pytest.raises(torchbeast.UsageError, match="which Categorical lacks"):
        torchbeast.train(envs.Paying, Uniform, **small | settings)
    assert not small["savedir"].exists()


def test_greedy_takes_the_mode_and_sampling_follows_the_seed(make_learner, evaluate):
    with make_learner(envs.Paying, Uniform) as learner:
        next(learner.rollouts())
        learner.agent.logits.data = torch.tensor([0.3, 0.3, 0.4]).log()
    assert set(evaluate(learner.run_dir, "--greedy")["returns"]) == {2}
    sampled = evaluate(learner.run_dir / "model.tar", "--episodes", 400)
    assert sampled["ci95"][0] - 0.1 < 1.1 < sampled["ci95"][1] + 0.1
    assert sampled == evaluate(learner.run_dir, "--episodes", 400)
    assert sampled != evaluate(learner.run_dir, "--episodes", 400, "--seed", 1)


def test_an_episode_lost_to_a_fault_counts_as_cut(trained, evaluate, tmp_path):
    run_dir = trained("support.traced:Traced", Uniform, env_kwargs={"cues": str(tmp_path)})
    (tmp_path / "1").write_text("step")
    score = evaluate(run_dir, "--episodes", 8)
    assert (score["returns"], score["cut_episodes"]) == ([28, 28, 0] + [28] * 5, 1)

    run_dir = trained(envs.Counter, Uniform)
    score = evaluate(run_dir, "--env", "support.envs:Fragile", "--episodes", 8)
    assert (score["returns"], score["cut_episodes"]) == ([20, 20, 14, 14] + [20] * 4, 2)


def test_a_run_on_remote_servers_is_scored_there(small, capsys):
    with serving(envs.Counter) as address:
        settings = {"env_servers": address, "num_servers": None, "eval_interval": 50}
        result = torchbeast.train(total_steps=100, **small | settings)
        assert result.metrics["eval/mean_return"] == 7
        main(["eval", str(result.run_dir)])
        settings |= {"env_servers": f"127.0.0.1:{free_port()},{address}"}
        result = torchbeast.train(total_steps=9, **small | settings)
        assert result.metrics["eval/mean_return"] == 7
        capsys.readouterr()
        main(["eval", str(result.run_dir), "--json"])
        output = capsys.readouterr()
        assert json.loads(output.out)["returns"] == [7] * 100
        assert "does not answer, so it plays no episode" in output.err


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


@pytest.mark.plain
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
    # The resume first makes up the one that was due when the loop was left.
    assert [float(score) for score in scores if score] == [0, 2, 1, 1, 1, 0]
    assert evaluate(learner.run_dir / "best.tar", "--greedy")["mean_return"] == 2
    assert torch.load(learner.run_dir / "best.tar")["score"] == {"eval/mean_return": 2}


def test_an_evaluation_that_fails_does_not_stop_training(small):
    failures = [OSError("no licence")] * 5

    def make(env_index):
        if env_index == 4 and failures:
            raise failures.pop()
        return envs.Counter()

    result = torchbeast.train(make, total_steps=60, eval_interval=20, **small)
    assert result.metrics["eval/mean_return"] == 7
    assert "Evaluation failed" in (result.run_dir / "out.log").read_text()
    assert not json.loads((result.run_dir / "meta.json").read_text())["successful"]


def test_evaluation_gets_its_own_options_until_a_resume_turns_it_off(small):
    class Paid(envs.Obedient):
        def step(self, action):
            return self.observe(action), self.level, True, False, {}

    def train(steps, **settings):
        result = torchbeast.train(Paid, Uniform, xpid="run", total_steps=steps, **small | settings)
        return result.metrics.get("eval/mean_return"), (result.run_dir / "out.log").read_text()

    score, messages = train(20, eval_interval=999, env_options={"level": 1})
    assert score == -1
    assert "--env_options has no effect on evaluation" in messages
    assert train(60, eval_env_options={"level": 5})[0] == 5
    score, messages = train(100, eval_interval=0, wandb_project="")
    assert score is None
    assert "--eval_interval has no effect" not in messages


@pytest.mark.parametrize("peer", ["done", "failed", "stopped"])
def test_a_learner_answers_the_others_while_it_evaluates(small, monkeypatch, peer):
    said = []

    def gather(_, value):
        said.append(value)
        return [value, peer if isinstance(value, str) else type(value)()]

    monkeypatch.setattr(periodic, "gather_json", gather)
    monkeypatch.setattr(periodic, "_ROLL_CALL_SECONDS", 0)
    if peer == "failed":
        with pytest.raises(torchbeast.EnvError, match="final evaluation failed"):
            torchbeast.train(envs.Counter, total_steps=9, eval_interval=99, **small)
        return
    result = torchbeast.train(envs.Counter, total_steps=9, eval_interval=99, **small)
    assert said[1] == "playing"
    assert ("done" in said) == ("eval/mean_return" in result.metrics) == (peer == "done")
    assert result.needs_resume == (peer == "stopped")


@pytest.mark.parametrize("stop", ["time", "signal"])
def test_a_resume_makes_up_an_interrupted_evaluation(small, stop):
    signals = [signal.SIGUSR1] * (stop == "signal")

    def warned(env_index):
        if env_index == 4 and signals:
            signal.raise_signal(signals.pop())
        return envs.Counter()

    settings = small | {"xpid": "run", "total_steps": 9, "eval_interval": 99}
    run_dir = small["savedir"] / "run"
    if stop == "time":
        assert torchbeast.train(warned, time_limit=1e-6, **settings).needs_resume
    else:
        with pytest.raises(SystemExit, match="75"):
            torchbeast.train(warned, **settings)
    assert "final evaluation is still owed. Resume with" in (run_dir / "out.log").read_text()
    assert not json.loads((run_dir / "meta.json").read_text())["successful"]
    for _ in range(2):
        assert not torchbeast.train(warned, time_limit=1e-6, **settings).needs_resume
    assert [row["eval/mean_return"] for row in read_log(run_dir)] == [None, "7.0"]


@pytest.mark.slow
def test_the_command_reports_in_words(trained):
    run_dir = trained("support.envs:Counter,support.envs:Paying", use_lstm=True)
    result = run("torchbeast", "eval", run_dir, "--episodes", 9, "--max_episode_steps", 5)
    assert (result.returncode, result.stderr) == (0, "")
    _, counter, _, pooled = result.stdout.splitlines()
    assert counter.startswith("support.envs:Counter: mean return 5 (95% confidence: 5 to 5) over 5")
    assert pooled.endswith("10 episodes of 3.0 steps on average; 5 were cut by --max_episode_steps")
    assert "no checkpoint at nowhere" in run("torchbeast", "eval", "nowhere").stderr


def test_an_evaluation_that_is_refused_does_not_end_the_run(small):
    refusals = [torchbeast.UsageError("No licence is free.")]

    def make(env_index):
        if env_index == 4 and refusals:
            raise refusals.pop()
        return envs.Counter()

    result = torchbeast.train(make, total_steps=60, eval_interval=20, **small)
    assert result.metrics["eval/mean_return"] == 7
    assert "Evaluation failed. No licence" in (result.run_dir / "out.log").read_text()
