"""Each example trains as it stands, alone or with two learners."""

import ast
import gc
import importlib
import re
import subprocess
import threading

import psutil
import pytest
from support.checks import read_log
from support.commands import DEADLINE, TESTS, command, run
from support.ranks import under_torchrun

import torchbeast

EXAMPLES = TESTS.parent / "examples"
STOCK_AGENTS = [TESTS.parent / "torchbeast" / "agents" / name for name in ("sac.py", "r2d2.py")]
# The return that each must reach at some time. Random play gets 0.2, 0, 0 and 22.
RETURNS = {"custom_env_and_network": 0.6, "rnd": 0.5, "episodic_bonus": 0.5, "replay": 100}


TWO_RANKS = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2]


def best_return(run_dir):
    rows = read_log(run_dir.with_name("latest"))
    return max(float(row["mean_return_100"]) for row in rows if row["total_episodes"] != "0")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["custom_env_and_network", "episodic_bonus"])
def test_an_example_learns(name, run_dir):
    result = run("python", EXAMPLES / f"{name}.py")
    assert result.returncode == 0, result.stderr
    assert best_return(run_dir) > RETURNS[name]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rnd", "replay"])  # One has a collective, and one its own loop.
def test_an_example_learns_with_two_learners(name, run_dir, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with under_torchrun("--nproc-per-node", 2, EXAMPLES / f"{name}.py") as job:
        _, messages = job.communicate(timeout=2 * DEADLINE)
    assert job.returncode == 0, messages
    assert "learners 2" in messages
    assert best_return(run_dir) > RETURNS[name]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "flags", "score"),
    [(TWO_RANKS, [], 1), ([], ["--plain"], 0)],
    ids=["two learners", "plain"],
)
def test_only_the_curriculum_solves_the_corridor(launcher, flags, score, run_dir):
    variables = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    result = run("python", *launcher, EXAMPLES / "curriculum.py", *flags, env=variables)
    assert result.returncode == 0, result.stderr
    assert float(read_log(run_dir.with_name("latest"))[-1]["eval/mean_return"]) == score


@pytest.mark.slow
def test_the_tensor_example_learns(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(EXAMPLES)
    settings = {"num_actors": 128, "total_steps": 30_000, "seed": 0, "deterministic": True}
    env = importlib.import_module("tensor_env").Reach
    result = torchbeast.train(env, vector_env="tensor", savedir=tmp_path, **settings)
    assert result.metrics["mean_return_100"] > 30  # Random play gets 12.


@pytest.mark.slow
def test_the_team_example_trains_and_plays():
    result = run("python", EXAMPLES / "team.py", 3000)
    assert result.returncode == 0, result.stderr
    assert "In one more game, a player earned -" in result.stdout


@pytest.mark.slow
def test_a_person_can_play_the_board_game_example():
    moves = "middle\n" + "".join(f"{square}\n" for square in range(1, 10)) * 10
    result = subprocess.run(
        command("python", EXAMPLES / "board_game.py", 2000),
        input=moves,
        capture_output=True,
        text=True,
        timeout=DEADLINE,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    assert "Type one of 1, 2, 3" in result.stdout
    assert len(re.findall(r"You win\.|A draw\.|You lose\.", result.stdout)) == 2


@pytest.mark.slow
def test_the_pong_example_takes_its_first_steps(monkeypatch, small):
    monkeypatch.syspath_prepend(EXAMPLES)
    pong = importlib.import_module("pong")
    brief = {"total_steps": 100, "eval_interval": 0, "batch_size": 8}
    result = torchbeast.train("ALE/Pong-v5", pong.Player, **pong.SETTINGS | small | brief)
    assert (result.metrics["updates"], result.metrics["skipped_updates"]) == (3 * 4 * 8, 0)
    assert result.agent.pixels.count == 3 * 8


@pytest.mark.slow
def test_the_sweep_prunes_and_leaves_nothing_between_trials(monkeypatch, children):
    monkeypatch.syspath_prepend(EXAMPLES)
    process, left = psutil.Process(), []

    def note(study, trial):
        ours = [t for t in threading.enumerate() if t.name.startswith("torchbeast")]
        assert (children(), ours) == ([], [])
        gc.collect()
        left.append(process.num_fds())

    monkeypatch.setattr(example := importlib.import_module("sweep"), "STEPS", 40_000)
    study = example.sweep(4, callbacks=[note])
    assert "PRUNED" in {trial.state.name for trial in study.trials}
    assert study.best_value > 60  # Random play gets 22.
    assert left[-1] < left[0] + len(left) - 1


@pytest.mark.parametrize(
    "path",
    sorted({*EXAMPLES.glob("*.py"), *STOCK_AGENTS} - {EXAMPLES / "old_style.py"}),
    ids=lambda path: path.stem,
)
def test_an_example_uses_only_public_names(path):
    for node in ast.walk(ast.parse(text := path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.module.startswith("torchbeast")
        if isinstance(node, ast.Attribute):
            is_own = getattr(node.value, "id", None) == "self" and f"def {node.attr}(" in text
            assert not node.attr.startswith("_") or is_own or node.attr in ("__init__", "_replace")
            if getattr(node.value, "id", None) == "torchbeast":
                assert node.attr in torchbeast.__all__
