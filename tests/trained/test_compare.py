"""`torchbeast compare` and `read_logs`."""

import itertools
import json
import statistics
import sys

import numpy as np
import pytest
from support import envs
from support.checks import read_log

import torchbeast
from torchbeast.__main__ import main

HEADER = "# _tick,_time,step,mean_return_100,total_episodes,steps_per_second"


@pytest.fixture
def make_run(tmp_path):
    """Each row is 10 steps, 2 seconds and 50 episodes after the one before."""
    numbers = itertools.count()

    def make(*scores, **settings):
        (folder := tmp_path / f"run{(seed := next(numbers))}").mkdir()
        rows = [f"{t},{2 * t},{10 * t},{x},{50 * t},5" for t, x in enumerate(scores, 1)]
        (folder / "logs.csv").write_text("\n".join([HEADER, *rows]))
        args = {"env": "Maze", "preset": "default", "seed": seed} | settings
        (folder / "meta.json").write_text(json.dumps({"format_version": 1, "args": args}))
        return str(folder)

    return make


@pytest.fixture
def compare(capsys):
    def run(*arguments):
        main(["compare", *arguments, "--json"])
        return json.loads(capsys.readouterr().out)

    return run


def middle_half(scores):
    return statistics.fmean(sorted(scores)[len(scores) // 4 : -(len(scores) // 4)])


def test_the_interval_is_that_of_all_resamples(make_run, compare):
    scores = [1, 2, 4, 8, 100]
    (group,) = compare(*map(make_run, scores))
    assert group["iqm"] == pytest.approx(14 / 3)
    every = [middle_half(drawn) for drawn in itertools.product(scores, repeat=5)]
    for bound, share in zip(group["ci95"], (0.025, 0.975), strict=True):
        assert np.quantile(every, share - 0.01) <= bound <= np.quantile(every, share + 0.01)


def test_seeds_are_a_group_and_are_scored_at_a_step_that_all_reached(make_run, compare):
    runs = make_run(1, 5), make_run(1, 5, 900), make_run(7, 8, 9, discounting=0.5)
    both, one = compare(*runs)
    assert (both["label"], both["runs"]) == ("Maze, discounting=0.99", list(runs[:2]))
    assert (both["step"], both["iqm"], both["ci95"]) == (20, 5, [5, 5])
    assert (one["step"], one["iqm"], one["ci95"]) == (30, 9, None)


def test_a_score_counts_after_100_episodes_and_a_miss_as_the_slowest(make_run, compare):
    lucky, late, never = make_run(9, 0, 5, 0), make_run(0, 0, 0, 6), make_run(0, 0, 0, 4)
    names = "reached", "steps_to_score", "seconds_to_score"
    assert [compare(lucky, late, never, "--score", "5")[0][name] for name in names] == [2, 40, 8]
    assert [compare(lucky, never, "--score", "5")[0][name] for name in names] == [1, None, None]


def test_the_table_has_a_line_for_each_group(make_run, capsys):
    main(["compare", make_run(-9, -3), make_run(-9, -8, epochs=2), "--score", "-5"])
    assert [line.split() for line in capsys.readouterr().out.splitlines()[1:]] == [
        ["1", "20", "-3", "-", "1", "of", "1", "20", "4.0", "Maze,", "epochs=1"],
        ["1", "20", "-8", "-", "0", "of", "1", "-", "-", "Maze,", "epochs=2"],
    ]


def test_what_is_missing_is_named(make_run, capsys, monkeypatch):
    with pytest.raises(SystemExit, match="2"):
        main(["compare", make_run(1), "--column", "mean_return"])
    assert "Did you mean mean_return_100?" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "scipy", None)
    with pytest.raises(SystemExit, match="2"):
        main(["compare", make_run(1)])
    assert capsys.readouterr().err.endswith("pip install scipy\n")


def test_read_logs_keeps_a_column_of_text_and_refuses_grouped_digits(tmp_path):
    (log := tmp_path / "a.csv").write_text("step,note,y\n1,fine,2\n")
    assert torchbeast.read_logs(log)["note"].tolist() == ["fine"]
    log.write_text("step,note,y\n1,fine,2 000\n")
    with pytest.raises(torchbeast.UsageError, match="line 2: y is '2 000'"):
        torchbeast.read_logs(log)


def test_read_logs_has_every_column_of_a_real_run(small):
    settings = small | {"total_steps": 200, "eval_interval": 100, "eval_episodes": 2}
    run_dir = torchbeast.train(envs.Seeded, **settings).run_dir
    rows, log = read_log(run_dir), torchbeast.read_logs(run_dir)
    assert [name.lstrip("# ") for name in rows[0]] == list(log)
    assert log["episode_returns"].tolist() == [eval(row["episode_returns"]) for row in rows]
    for name in ("step", "entropy", "eval/mean_return"):
        np.testing.assert_equal(log[name], [float(row[name] or "nan") for row in rows])
    with pytest.raises(torchbeast.UsageError, match=r"no logs\.csv in nowhere"):
        torchbeast.read_logs("nowhere")
