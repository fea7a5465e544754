"""That the benchmarks run. No speed is asserted."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import numpy as np
import psutil
import pytest
import torch
from support.commands import TESTS, run, started

from benchmarks import comparison, game_envs, gpu, learning_envs, links, meter
from benchmarks.ceiling import measure_ceiling
from benchmarks.cpu_profile import read_clocks, shares_since
from benchmarks.learn import train
from benchmarks.learning_report import SEEDS, TASKS, result_path, write_report
from benchmarks.peers import envs, install, published
from benchmarks.peers.catalog import PEERS
from benchmarks.peers.job import Choice, Job
from benchmarks.processes import MeasurementError, launch
from benchmarks.runs import Rate, measure_rate, rate_of
from benchmarks.sync import measure_sync
from benchmarks.tensor import CartPoles
from benchmarks.time_to_score import time_of_mean
from benchmarks.workloads import WORKLOADS
from torchbeast.envs.factory import EnvFactory
from torchbeast.envs.games import as_game


def rates(*speeds, parameters=4675):
    return [Rate(speed, 1.0, 8, 1, parameters, 2.0, 100.0) for speed in speeds]


def test_the_clock_runs_over_whole_cycles_after_a_warm_up(monkeypatch):
    now = 0
    monkeypatch.setattr(meter.time, "monotonic", lambda: now)
    clock = meter.Meter(num_envs=8, batch_size=2, seconds=5)
    while True:
        now += 1
        is_warming_up = now <= 16
        steps = 1000 if is_warming_up else 10
        # The third cycle ends at 12, but an env is still unheard then.
        if figures := clock.add_update(steps, lag=3, may_start=now > 13):
            break
    assert (now, figures) == (24, {"steps_per_second": 10, "policy_lag": 3})


def test_a_workload_leaves_envs_and_servers_to_the_defaults():
    for workload in WORKLOADS.values():
        assert not {"num_actors", "num_servers", "torch_threads"} & workload.settings.keys()


def test_the_ratio_is_taken_in_each_round_against_the_best_peer():
    sides = {comparison.OURS: rates(20, 60, 40), "a": rates(1, 99, 2), "b": rates(10, 20, 40)}
    *_, last = comparison.compare_speeds(sides)
    assert last == "  against the best peer, b: 2.00 times (1.00 to 3.00)"


def test_sides_with_different_networks_are_refused():
    with pytest.raises(MeasurementError, match="networks differ"):
        comparison.check_same_network({"a": rates(1), "b": rates(1, parameters=4676)})


def test_the_profile_gives_each_thread_its_own_time():
    def spin():
        while time.thread_time() < 0.2:
            pass

    start = read_clocks()
    with ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(spin).result(60)
    learning, acting, _envs, _idle = shares = shares_since(start)
    assert acting > learning
    assert sum(shares) == pytest.approx(1)


def test_the_measuring_process_shares_no_torch_pages_with_our_side():
    code = "import sys, benchmarks.__main__; sys.exit('torch' in sys.modules)"
    assert run("python", "-c", code, cwd=TESTS.parent).returncode == 0


@pytest.mark.parametrize("in_own_session", [False, True])
def test_a_side_is_weighed_and_stopped_with_all_its_processes(in_own_session):
    child = "import os, time; from benchmarks.side import tell; x = b'x' * 10**8; "
    child += "tell('up', pid=os.getpid()); time.sleep(60)"
    parent = "import subprocess, sys; subprocess.run([sys.executable, '-c', sys.argv[1]], "
    parent += f"start_new_session={in_own_session})"
    with launch([sys.executable, "-c", parent, child]) as side:
        process = psutil.Process(side.wait_for(lambda: side.told("up"), 60)["pid"])
        assert side.megabytes() > 100
    assert not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    ("code", "deadline", "message"),
    [
        ("raise SystemExit('no such env')", 60, "(?s)status 1.*no such env"),
        ("import time; time.sleep(60)", 0.1, "gave no rate"),
    ],
)
def test_a_side_that_fails_or_hangs_is_reported(code, deadline, message):
    with pytest.raises(MeasurementError, match=message):
        rate_of([sys.executable, "-c", code], deadline, {})


def test_a_side_ends_when_its_launcher_is_gone():
    code = "import time, benchmarks.side; benchmarks.side.end_with_launcher(); time.sleep(600)"
    with started("python", "-c", code, cwd=TESTS.parent, stdin=subprocess.PIPE) as side:
        side.stdin.close()
        assert side.wait(60) < 0


def test_a_peer_is_installed_again_only_when_its_packages_change(tmp_path, monkeypatch):
    commands = []

    def pretend(command, failure):
        commands.append(command)
        python = tmp_path / "sample-factory" / "bin" / "python"
        python.parent.mkdir(parents=True, exist_ok=True)
        python.touch()

    monkeypatch.setattr(install, "_run", pretend)
    for installs in ([["a"]], [["a"]], [["b"]]):
        install.install(PEERS[0]._replace(installs=installs), tmp_path)
    assert [command[-1] for command in commands if "pip" in command] == ["a", "b"]


@pytest.mark.parametrize("name", ["vector", "scalar"])
def test_a_peer_spends_no_step_on_a_reset(name):
    batch = envs.make_batch(Job(name, Choice(4, 1), seconds=1), threads=1)
    batch.reset(0)
    seen, rewards, ended, _ = map(
        np.array, zip(*(batch.step(np.zeros(4, int)) for _ in range(50)), strict=True)
    )
    assert (rewards == 1).all()
    assert ended.sum() > 10
    assert abs(seen[ended]).max() <= 0.05


def test_a_peer_plays_the_same_pong_as_we_do():
    theirs = envs.make_batch(Job("pong", Choice(1, 1), seconds=1), threads=1)
    ours = EnvFactory(WORKLOADS["pong"].env).make(0, 0, 1)
    np.testing.assert_array_equal(theirs.reset(3), ours.reset(seed=3)[0])
    for actions in np.random.default_rng(0).integers(6, size=(50, 1)):
        np.testing.assert_array_equal(theirs.step(actions)[0], ours.step(actions)[0])


def test_a_peer_has_solved_only_after_a_hundred_good_episodes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    batch = envs.make_batch(Job("vector", Choice(50, 1), seconds=None), threads=1)
    seen, steps = batch.reset(0), 0
    while not (tmp_path / "solved.json").exists() and steps < 2000:
        seen = batch.step((seen @ [0.1, 0.5, 10, 2] > 0).astype(int))[0]
        steps += 1
    assert steps == 1000


def test_a_peers_time_is_that_of_its_first_hundred_good_episodes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env, path = published.make_env("cartpole"), tmp_path / "episodes.txt"
    lengths = []
    for seed in range(100):
        assert time_of_mean(path, 0) is None
        env.reset(seed=seed)
        lengths.append(next(t for t in range(1, 99) if env.step(0)[2]))
    with path.open("a") as file:
        file.write("7 50\n8 900\n9 9000")
    mean = sum(lengths) / 100
    assert time_of_mean(path, mean - 0.01) == float(path.read_text().splitlines()[99].split()[0])
    assert [time_of_mean(path, mean + more) for more in (0.01, 5, 50)] == [7, 8, None]


@pytest.mark.slow
def test_the_pool_is_reported_against_a_bare_loop():
    case = links.PoolCase("benchmarks.free_envs:small", 8, WORKLOADS["pong"], ("in-process",))
    (line,) = links.report_pool_case(case, seconds=0.05, repeats=1)
    assert re.search(r"in-process: [\d,]+ steps/s.*% .*of the bare [\d,]+", line)


@pytest.mark.slow
def test_a_run_over_tcp_has_the_fleet_of_a_local_one():
    settings = WORKLOADS["scalar"].settings | {"num_servers": 2}
    local, remote = (measure_rate(settings, 0.05, warm_up=0, over_tcp=tcp) for tcp in (False, True))
    assert (remote.envs, remote.servers) == (local.envs, 2)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_its_benchmark_says_so():
    result = run("python", "-m", "benchmarks", "--gpu", cwd=TESTS.parent)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr == "--gpu needs a CUDA GPU, and PyTorch finds none here.\n"


@pytest.mark.slow
def test_a_case_of_the_gpu_benchmark_runs_on_any_device():
    cases = {"tiny": {"preset": "classic", "unroll_length": 4, "batch_size": 16}}
    text = "\n".join(gpu.report_cases(WORKLOADS["vector"], cases, 0.05, repeats=1, warm_up=0))
    assert re.search(r"tiny: \d+% .*of the envs alone, .* first update", text)


@pytest.mark.slow
def test_a_workload_is_reported_against_its_ceiling():
    flags = ["vector", "--seconds", 0.1, "--repeats", 1]
    result = run("python", "-m", "benchmarks", *flags, cwd=TESTS.parent)
    assert re.search(r"vector: \d+% of the ceiling.* steps/s.*policy lag.*servers", result.stdout)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["own-vector", "own-normed"])
def test_a_users_network_is_reported_against_the_stock_one(name):
    flags = [name, "--seconds", 0.1, "--repeats", 1]
    result = run("python", "-m", "benchmarks", *flags, cwd=TESTS.parent)
    assert re.findall(r"  ([\w ]+): \d+% of that", result.stdout) == ["as written", "static"]


@pytest.mark.slow
@pytest.mark.parametrize("name", [k for k, it in WORKLOADS.items() if it.ceiling_inference_batch])
def test_every_part_of_a_ceiling_is_timed(name):
    assert min(measure_ceiling(WORKLOADS[name], seconds=0.03)) > 0


@pytest.mark.slow
def test_every_side_of_a_sync_is_timed():
    times = measure_sync("resnet", seconds=0.01)
    assert min(times["alone"], times["ours"], times["ddp"]) > 0


@pytest.mark.slow
def test_a_learning_run_reaches_the_table_and_the_picture(tmp_path):
    shutil.copy(TESTS.parent / "docs" / "learning.md", tmp_path)
    task = next(task for task in TASKS if task.name == "cheetah")
    short = task._replace(factory="pendulum", steps=4000)
    result = train(short, 1, tmp_path / "runs", min(os.sched_getaffinity(0)))
    (tmp_path / "learning").mkdir()
    for seed in SEEDS:
        result_path(tmp_path, task, seed).write_text(json.dumps(result))
    write_report(tmp_path)
    page = (tmp_path / "learning.md").read_text()
    scores = f"{result['final_return']:,.0f} (greedy {result['greedy_return']:,.0f})"
    assert re.search(rf"HalfCheetah \| 1M \| 5,800 .*{re.escape(scores)}.*\*\*no\*\*", page)
    assert re.search(r"Walker2d .* not run", page)
    assert (tmp_path / "learning" / "curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", sorted({task.factory or task.name for task in TASKS if not task.has_players})
)
def test_every_env_of_the_learning_suite_steps(name):
    env = getattr(learning_envs, name)()
    env.reset(seed=0)
    assert env.observation_space.contains(env.step(env.action_space.sample())[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", [task.name for task in TASKS if task.has_players])
def test_every_game_of_the_learning_suite_plays(name):
    game = as_game(getattr(game_envs, name)())
    assert [row.first for row in game.reset(seed=0)] == [True] * len(game.movers)
    assert list(game.step({player: game.spaces()[player][1].sample() for player in game.movers}))


def test_the_torch_cart_poles_move_as_gymnasiums_do():
    ours, theirs = CartPoles(1, "cpu"), gymnasium.make("CartPole-v1").unwrapped
    theirs.reset(seed=0)
    theirs.state, is_over = ours.reset()[0][0].double().numpy(), False
    while not is_over:
        seen, reward, is_over, *_ = theirs.step(1)
        found = [it[0] for it in ours.step(torch.ones(1, dtype=torch.int64))[:3]]
        assert found[0].numpy() == pytest.approx(seen, abs=1e-5)
        assert found[1:] == [reward, is_over]
    assert ours.step(torch.ones(1))[0].abs().max() <= 0.05
