import csv
import json
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from support import envs
from support.checks import read_log
from support.commands import run

import torchbeast
from torchbeast.__main__ import main
from torchbeast.learning import diagnostics
from torchbeast.settings.commands import PlotCommand
from torchbeast.trained.plot import read_curves

HEADER = "# _tick,_time,step,episode_returns,mean_episode_return"
ROWS = ['0,100.5,10,"(1, 2)",1.5', "1,101.5,20,(),nan", '2,103.5,30,"(4, 5)",4.5']


@pytest.fixture
def make_run(tmp_path):
    def make(name, returns=(1, 2, 3), **settings):
        (folder := tmp_path / name).mkdir()
        rows = [f"{t},{t},{10 * t},(),{value}" for t, value in enumerate(returns)]
        (folder / "logs.csv").write_text("\n".join([HEADER, *rows]))
        args = {"env": "Maze", "preset": "default", "xpid": name} | settings
        (folder / "meta.json").write_text(json.dumps({"format_version": 1, "args": args}))
        return str(folder)

    return make


def curves(*runs, **flags):
    command = PlotCommand(**flags)
    found = read_curves(list(map(str, runs)), *command.column, command)
    return {label: (x.tolist(), y.tolist()) for label, x, y in found}


def test_seeds_are_one_curve_and_labels_name_what_differs(make_run, tmp_path, capsys):
    runs = [
        make_run("a", (1, 2, 3), seed=1, num_servers=2),
        make_run("b", (3, 4, 5, 6, 7), seed=2, disable_cuda=True, savedir="there"),
        make_run("c", (7, 8, 9), seed=1, discounting=0.5),
        make_run("d", (0,), env="CartPole-v1", preset="classic"),
    ]
    (tmp_path / "latest").symlink_to(runs[0])
    (tmp_path / "died").mkdir()
    assert curves(*runs, tmp_path / "latest", tmp_path / "died", points=5) == {
        "Maze, discounting=0.99 (mean and range of 2 runs)": (
            [0, 5, 10, 15, 20],
            [[1, 1.5, 2, 2.5, 3], [3, 3.5, 4, 4.5, 5]],
        ),
        "Maze, discounting=0.5": ([0, 10, 20], [[7, 8, 9]]),
        "CartPole-v1, discounting=0.99": ([0], [[0]]),
    }
    assert f"{runs[0]} has 50% of its longest peer's length" in capsys.readouterr().err


def test_a_real_log_is_averaged_by_episode_and_has_its_later_columns(small):
    settings = small | {"total_steps": 200, "eval_interval": 100, "eval_episodes": 2}
    run_dir = torchbeast.train(envs.Seeded, **settings).run_dir
    rows = read_log(run_dir)
    returns = [value for row in rows for value in eval(row["episode_returns"])]
    [(_, y)] = curves(run_dir / "model.tar", points=1).values()
    assert y == [[pytest.approx(np.mean(returns))]]
    [(_, y)] = curves(run_dir, column="eval/mean_return").values()
    assert y[0] == [float(row["eval/mean_return"]) for row in rows if row["eval/mean_return"]]


def test_time_leaves_out_the_wait_for_a_resume(tmp_path):
    rows = ["0,1000,10,5,1", "1,1003,40,10,2", "2,90000,60,5,3"]
    (tmp_path / "logs.csv").write_text("\n".join(["# _tick,_time,step,steps_per_second,y", *rows]))
    assert list(curves(tmp_path, x="time", column="y").values()) == [([2, 5, 9], [[1, 2, 3]])]


def semicolons(lines):
    return [";".join(cell.replace(".", ",") for cell in row) for row in csv.reader(lines)]


@pytest.mark.parametrize(
    "lines",
    [
        [HEADER, *ROWS],
        ["\ufeff" + HEADER + ",,", *(row + ",," for row in ROWS), ",,,,,,"],
        ["My best run", "", HEADER.upper(), *ROWS[::-1]],
        semicolons([HEADER, *ROWS]),
        ["," + HEADER, *(f"{at},{row}" for at, row in enumerate(ROWS))],
    ],
    ids=["2019", "padded", "titled and sorted", "semicolons", "pandas"],
)
def test_a_log_is_read_as_users_save_it(tmp_path, lines):
    (log := tmp_path / "saved.csv").write_text("\r\n".join(lines))
    assert list(curves(log).values()) == [([10, 30], [[1.5, 4.5]])]
    assert list(curves(log, x="time").values()) == [([0, 3], [[1.5, 4.5]])]
    columns = torchbeast.read_logs(log)
    assert list(columns) == HEADER[2:].split(",")
    assert columns["episode_returns"].tolist() == [(1, 2), (), (4, 5)]
    np.testing.assert_equal(columns["mean_episode_return"], [1.5, np.nan, 4.5])


def test_a_2019_run_that_began_again_shows_its_last_start(tmp_path, capsys):
    rows = ["0,1,0,(),9", "1,2,10,(),9", "2,3,20,(),9", "3,4,0,(),1", "4,5,10,(),2"]
    (tmp_path / "logs.csv").write_text("\n".join([HEADER, *rows]))
    (tmp_path / "meta.json").write_text(json.dumps({"args": {"env": "Old", "num_buffers": 4}}))
    assert curves(tmp_path) == {"Old": ([0, 10], [[1, 2]])}
    assert "goes back to step 0" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("log", "flags", "words"),
    [
        (ROWS, ["--column", "mean_return"], "Did you mean mean_episode_return?"),
        (ROWS, ["--column", "episode_returns"], "line 2: episode_returns is '(1, 2)'"),
        (ROWS, ["--output", "a.jpg"], "end the name in .png or .svg or .pdf"),
        (ROWS, ["nowhere"], "There is no logs.csv in nowhere"),
        (ROWS[1:2], [], "no value of mean_episode_return yet"),
        (["0,1,1.000,(),1"], [], "line 2: step is '1.000'"),
        (['0,1,10,(),"1,234"'], [], "no separators of thousands"),
    ],
)
def test_what_cannot_be_drawn_is_refused(tmp_path, capsys, log, flags, words):
    (tmp_path / "logs.csv").write_text("\n".join([HEADER, *log]))
    with pytest.raises(SystemExit, match="2"):
        main(["plot", str(tmp_path), "--output", str(tmp_path / "a.png"), *flags])
    assert words in capsys.readouterr().err


def test_a_file_of_each_kind_is_written_and_labels_stay_text(make_run, tmp_path, capsys):
    runs = [make_run("a", env=r"_$\cost$"), make_run("b", ["nan"])]
    for name, start in (("a.PNG", b"\x89PNG"), ("a.pdf", b"%PDF"), ("a.svg", b"<?xml")):
        main(["plot", *runs, "--output", str(tmp_path / name)])
        assert (tmp_path / name).read_bytes().startswith(start)
        runs.append(str(tmp_path / name))  # As a glob would.
    assert r"_$\cost$" in ElementTree.parse(tmp_path / "a.svg").getroot().itertext()
    assert f"Left out: {runs[1]}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "panels"),
    [
        (["--column", "diagnostics"], {*diagnostics.COLUMNS, "mean_episode_return"}),
        (
            ["--column", "entropy, grad_norm", "--column", "updates"],
            {"entropy", "grad_norm", "updates"},
        ),
    ],
)
def test_several_columns_make_one_sheet(small, tmp_path, flags, panels):
    run_dir = torchbeast.train(envs.Seeded, total_steps=200, **small).run_dir
    main(["plot", str(run_dir), *flags, "--output", str(tmp_path / "a.svg")])
    texts = list(ElementTree.parse(tmp_path / "a.svg").getroot().itertext())
    assert panels <= set(texts)
    assert texts.count("support.envs:Seeded") == 1


def test_a_missing_matplotlib_is_named(make_run, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(SystemExit, match="2"):
        main(["plot", make_run("a")])
    assert capsys.readouterr().err.endswith("pip install matplotlib\n")


@pytest.mark.slow
def test_a_plot_needs_no_torch(make_run, tmp_path):
    code = "import sys; sys.modules['torch'] = None; from torchbeast.__main__ import main; main()"
    result = run("python", "-c", code, "plot", make_run("a"), cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, f"Wrote {tmp_path / 'curves.png'}\n")
