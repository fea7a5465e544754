import json
import shutil

import numpy as np
import pytest
import torch
from scipy import optimize, stats
from support.games import Endless, Higher, InTurn, Lottery, Luck, Roles

import torchbeast
from torchbeast.__main__ import main
from torchbeast.evaluation.games import wilson_interval
from torchbeast.evaluation.tournament import fit_ratings

SETTINGS = {"num_servers": 0, "num_actors": 16, "batch_size": 32, "unroll_length": 8, "seed": 0}
SETTINGS |= {"deterministic": True, "disable_cuda": True}


def train(savedir, xpid, env=Higher, **settings):
    return torchbeast.train(env, **SETTINGS | settings, savedir=savedir, xpid=xpid)


@pytest.fixture
def score(capsys):
    def run(*arguments):
        capsys.readouterr()
        main(["eval", *map(str, arguments), "--json", "--num_servers", "0"])
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture(scope="module")
def trained_once(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home := tmp_path_factory.mktemp("home")))
        return train(home, "run", self_play=True, max_snapshots=4, total_steps=5000).run_dir


@pytest.fixture
def run(trained_once, tmp_path):
    return shutil.copytree(trained_once, tmp_path / "run")


def snapshots_in(run_dir):
    return sorted(int(path.stem[5:]) for path in (run_dir / "snapshots").iterdir())


def league_in(run_dir):
    return torch.load(run_dir / "model.tar")["league"]


def test_snapshots_span_the_run_are_rated_and_survive_a_resume(run, score):
    steps, league = snapshots_in(run), league_in(run)
    assert steps == [step for step, _, _ in league["snapshots"]]
    assert (len(steps), steps[0]) == (4, 0)
    assert steps[-1] > 4800
    assert min(np.diff(steps)) > 500
    # It has the better seat in half of the games, and wins most of those against its start.
    assert league["rating"] > league["snapshots"][0][1] == 0
    assert np.nanmax(torchbeast.read_logs(run)["rating"]) > 0
    against_first = score(run, "--against", run / "snapshots" / "step-0.tar", "--episodes", 400)
    assert against_first["win_rate"] > 2 * against_first["loss_rate"]

    config = torchbeast.Config(savedir=run.parent, xpid="run", total_steps=6000, num_servers=0)
    with torchbeast.Learner(config=config) as learner:
        learner.save()
    assert league_in(run)["rating"] == league["rating"]
    assert league_in(run)["snapshots"][:3] == league["snapshots"][:3]
    (run / "snapshots" / f"step-{steps[1]}.tar").unlink()
    torchbeast.train(**config.model_dump(exclude_unset=True))
    assert f"step-{steps[1]}.tar is missing" in (run / "out.log").read_text()
    assert (len(snapshots_in(run)), snapshots_in(run)[0]) == (4, 0)


def test_self_play_repeats_under_deterministic(tmp_path, run):
    other = train(
        tmp_path, "other", self_play=True, max_snapshots=4, total_steps=5000, num_servers=2
    )
    assert league_in(other.run_dir) == league_in(run)


def test_it_prefers_the_opponent_that_it_loses_to(tmp_path, run):
    """A policy that does not learn plays at random, and so loses most often to the trained run."""
    config = {"opponents": [str(run), "random"], "learning_rate": 0, "total_steps": 10_000}
    result = train(tmp_path, "pupil", **config, unroll_length=4, batch_size=16, preset="default")
    (_, score_against_run), (rating_of_random, _) = league_in(result.run_dir)["others"].values()
    assert score_against_run < 0.45
    assert league_in(result.run_dir)["rating"] < -50
    assert rating_of_random < -50
    # Its shares of losses are 7/12 against the run, and 1/3 against random play.
    losses = np.nanmean(torchbeast.read_logs(result.run_dir)["loss_rate"])
    assert losses > (7 / 12 + 1 / 3) / 2 + 0.02


def test_a_match_is_played_from_each_seat_equally_often(run, score):
    result = score(run, "--against", "random", "--greedy", "--episodes", 999, "--num_actors", 9)
    left, right = result["seats"].values()
    assert left["games"] == right["games"] == result["episodes"] / 2 == 504
    assert (left["win_rate"], left["win_rate_ci95"][1]) == (1, 1)
    for name in ("win_rate", "draw_rate", "loss_rate"):
        assert right[name] == pytest.approx(1 / 3, abs=0.07)
        assert result[name] == pytest.approx((left[name] + right[name]) / 2)
    assert result["mean_return"] == pytest.approx(result["win_rate"] - result["loss_rate"])
    alone = score(run, "--greedy")
    assert alone["players"] == {"left": {"mean_return": 1}, "right": {"mean_return": -1}}
    assert "win_rate" not in alone


def test_several_runs_get_a_table_and_a_match_a_video(run, score, capsys):
    first = run / "snapshots" / "step-0.tar"
    ratings = score(first, run, "random", "--episodes", 400)["ratings"]
    assert next(iter(ratings)) == str(run)
    assert abs(ratings[str(first)] - ratings["random"]) < 60 < ratings[str(run)] - ratings["random"]
    main(["eval", str(run), "random", "--num_servers", "0"])
    heading, best, *_ = capsys.readouterr().out.splitlines()
    assert heading.split()[:2] == ["Run", "Rating"]
    assert best.split()[:2] == ["1", str(run)]

    main(["eval", str(run), "--against", "random", "--greedy", "--video", str(run / "a.gif")])
    assert "As left: won 100.0% (34.2% to 100.0%), drew 0.0%" in capsys.readouterr().out
    assert (run / "a.gif").read_bytes().startswith(b"GIF")


def test_runs_with_other_critic_keys_and_policies_can_meet(tmp_path, score):
    central = train(tmp_path, "central", Luck, critic_keys="state", total_steps=4000).run_dir
    plain = train(tmp_path, "plain", Luck, policies="separate", opponents=central, total_steps=1)
    train(tmp_path, "third", Luck, critic_keys="state", opponents=plain.run_dir, total_steps=1)
    result = score(plain.run_dir, "--against", central, "--episodes", 200)
    assert result["loss_rate"] > 0.4 > 0.15 > result["win_rate"]


def test_a_run_of_another_env_is_refused_as_an_opponent(tmp_path, run):
    with pytest.raises(torchbeast.UsageError, match=r"reads info\['action_mask'\]"):
        train(tmp_path, "other", Roles, opponents=run)


def test_a_game_that_never_ends_is_cut(tmp_path, score):
    run_dir = train(tmp_path, "run", Endless, total_steps=1).run_dir
    result = score(run_dir, "--against", "random", "--max_episode_steps", 7, "--episodes", 4)
    assert (result["cut_episodes"], sorted(result["returns"])) == (4, [0, 0, 7, 7])


def test_evaluation_in_self_play_is_against_random(tmp_path):
    result = train(
        tmp_path, "run", self_play=True, total_steps=3000, eval_interval=3000, eval_episodes=200
    )
    assert result.metrics["eval/win_rate"] > 2 * result.metrics["eval/loss_rate"]


@pytest.mark.parametrize(("hits", "trials"), [(0, 5), (5, 5), (1, 1), (37, 100), (990, 1000)])
def test_the_interval_is_wilsons(hits, trials):
    expected = stats.binomtest(hits, trials).proportion_ci(method="wilson")
    assert wilson_interval(hits, trials) == pytest.approx(list(expected), abs=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_ratings_are_the_most_likely(seed):
    random = np.random.default_rng(seed)
    points = random.integers(0, 2, (4, 4)) * random.integers(0, 1000, (4, 4)) * (1 - np.eye(4))

    def surprise(ratings):
        pairs = ((i, j) for i in range(4) for j in range(4) if i != j)
        return sum(
            (points[i, j] + 0.5) * np.log1p(10 ** (ratings[j] - ratings[i])) for i, j in pairs
        )

    best = 400 * optimize.minimize(surprise, np.zeros(4)).x
    assert fit_ratings(points) == pytest.approx(best - best.mean(), abs=1)


def test_equal_players_get_equal_ratings_however_many_sides_there_are(tmp_path, score):
    run_dir = train(
        tmp_path, "run", Lottery, self_play=True, total_steps=8000, preset="default"
    ).run_dir
    assert abs(league_in(run_dir)["rating"]) < 100
    result = score(run_dir, run_dir / "snapshots" / "step-0.tar", "--episodes", 400)
    assert max(result["ratings"].values()) < 15
    assert [match["win_rate"] for match in result["matches"]] == pytest.approx([0.25] * 2, abs=0.07)


def test_a_cut_game_counts_what_the_waiting_players_have_earned(tmp_path, score):
    run_dir = train(tmp_path, "run", InTurn, total_steps=1).run_dir
    players = score(run_dir, "--max_episode_steps", 3, "--episodes", 1)["players"]
    assert [it["mean_return"] for it in players.values()] == [1 + 2 + 3, 11 + 12 + 13, 23]


def test_snapshots_outlast_starts_without_self_play(tmp_path):
    run_dir = train(tmp_path, "run", self_play=True, total_steps=700).run_dir
    before = snapshots_in(run_dir)
    train(tmp_path, "run", self_play=False, total_steps=1000)
    train(tmp_path, "run", opponents="random", total_steps=1300)
    train(tmp_path, "run", self_play=True, total_steps=1600)
    assert snapshots_in(run_dir)[: len(before)] == before != [0]
