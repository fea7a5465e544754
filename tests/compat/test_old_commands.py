"""Launch scripts of 2019, as real processes."""

import gzip
import json
import re
import signal
import subprocess

import pytest
import torch
from support.checks import read_log
from support.commands import DEADLINE, TESTS, run, started

from compat import wire
from compat.importing import load

pytestmark = pytest.mark.slow

SHORT = ["--total", 12, "--unroll_length", 3, "--batch_size", 2]


def settings_of(run_dir):
    return json.loads((run_dir / "meta.json").read_text())["args"]


@pytest.fixture
def pipes(tmp_path_factory):
    return f"unix:{tmp_path_factory.mktemp('s')}/pipe"


def test_a_learner_and_its_servers_started_apart(tmp_path, pipes):
    flags = ["--pipes_basename", pipes, "--xpid", "run"]
    with started("polybeast_env", *flags[:2], "--env", "Mock", stdout=subprocess.PIPE) as servers:
        more = ["--num_actions", 9, "--use_lstm", "--num_inference_threads", 2, "--seed", 5]
        result = run("polybeast_learner", *flags, *SHORT, *more)
        assert len(wire.talk(f"{pipes}.3", [wire.action(1)])) == 2
        servers.send_signal(signal.SIGINT)
        assert servers.communicate(timeout=DEADLINE)[0].count("Server listening on") == 4
    assert result.returncode == 0, result.stderr
    # On a slow machine the learner may be up long before its servers.
    form = r"\[[A-Z]+:\d+ \w+:\d+ .*?\] |Waiting up to"
    assert [line for line in result.stderr.splitlines() if not re.match(form, line)] == []
    assert result.stderr.count("has no effect") == 1
    assert "Learning finished after 12 steps." in result.stderr
    run_dir = tmp_path / "palaas" / "torchbeast" / "run"
    args = settings_of(run_dir)
    assert (args["learning_rate"], args["num_actors"], args["seed"]) == (0.00048, 4, 5)
    assert torch.load(run_dir / "model.tar")["model_state_dict"]["policy.weight"].shape == (9, 256)

    load("polybeast").main(["--xpid", "run", "--total_steps", "18", "--num_servers", "0"])
    assert f"Resuming from step 12 in {run_dir}" in (run_dir / "out.log").read_text()


def test_polybeast_takes_the_flags_of_both(tmp_path, run_dir, pipes):
    flags = [
        "--env",
        "Mock",
        "--pipes",
        pipes,
        "--num_l",
        1,
        "--write_profiler_trace",
        "--xpid",
        "run",
    ]
    with started("polybeast", *flags, *SHORT[2:], cwd=tmp_path, stderr=subprocess.PIPE) as process:
        line = next(line for line in process.stderr if "SPS" in line)
        assert len(wire.talk(f"{pipes}.3", [])) == 1
        process.send_signal(signal.SIGINT)
        assert "Saved" in process.communicate(timeout=DEADLINE)[1]
    queues = r"Inference batcher size: 0\. Learner queue size: \d+\."
    assert re.search(rf"\] Step \d+ @ [\d.]+ SPS\. {queues} Other stats: \(\w+ = ", line)
    assert settings_of(run_dir)["num_learner_threads"] == 1
    (trace,) = tmp_path.glob("chrome-????????-??????.trace.gz")
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    assert len({event["tid"] for event in events if event.get("name") == "aten::conv2d"}) == 2


def test_monobeast_trains_pong_and_tests_it(run_dir, monkeypatch, capsys):
    result = run("monobeast", *SHORT, "--xpid", "run", "--num_actors", 1, "--num_buffers", 9)
    assert "Training NatureCnn on PongNoFrameskip-v4" in result.stderr
    assert read_log(run_dir)[-1]["step"] == "12"
    monkeypatch.chdir(run_dir.parent)
    for name in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
        monkeypatch.setenv(name, "dummy")
    flags = ["--env_kwargs", '{"max_num_frames_per_episode": 60}', "--num_servers", "0"]
    for mode in ("test", "test_render"):
        load("monobeast").main(["--mode", mode, "--savedir", "unused", *flags])
        said = capsys.readouterr().err
        assert len(re.findall(r"\] Episode ended after \d+ steps\. Return: -?\d\.0", said)) == 10
        assert "] Average returns over 10 steps: " in said


def test_help_needs_no_torch():
    script = """
import contextlib, runpy, sys
sys.argv[1:] = ["--help"]
for name in ("polybeast", "polybeast_learner", "polybeast_env", "monobeast"):
    with contextlib.suppress(SystemExit):
        runpy.run_module(f"torchbeast.{name}", run_name="__main__")
sys.exit("torch" in sys.modules)
"""
    result = run("python", "-c", script)
    assert (result.returncode, result.stdout.count("usage: ")) == (0, 4), result.stderr


def test_a_fork_drives_the_commands_through_their_parsers(tmp_path, pipes):
    script = f"""
import logging, os, threading
from torchbeast import polybeast, polybeast_env, polybeast_learner
print(os.environ["OMP_NUM_THREADS"], logging.getLogger().level)
pong = polybeast_env.create_env("PongNoFrameskip-v4")
print(polybeast_env.Env().step(0)[1:3], pong.reset().shape)
threading.Thread(target=polybeast_env.serve, args=("CartPole-v1", "{pipes}.0"), daemon=True).start()
polybeast_learner.parser.add_argument("--seed")
flags = polybeast_learner.parser.parse_args("--num_actors 1 --num_actions 2 --xpid run".split())
flags.pipes_basename, flags.total_steps = "{pipes}", 640
polybeast.run_learner(flags)
polybeast_learner.test(flags, 2)
"""
    result = run("python", "-c", script)
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines()[:2] == ["1 0", "(0.0, False) (4, 84, 84)"]
    assert "link rpcenv" in result.stderr
    assert "Average returns over 2 steps" in result.stderr


def test_the_example_in_the_old_style_learns(run_dir):
    result = run("python", TESTS.parent / "examples" / "old_style.py")
    assert result.returncode == 0, result.stderr
    assert (
        max(float(row["mean_episode_return"]) for row in read_log(run_dir.with_name("latest"))) > 9
    )
