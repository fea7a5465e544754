"""Every way to start several learners, and what becomes of them when one fails."""

import json
import os
import re
import signal
import subprocess
import textwrap

import psutil
import pytest
import torch
from support.checks import read_log
from support.commands import DEADLINE, env_server, free_port, run, started, wait_until
from support.ranks import started_by_hand, under_torchrun

from torchbeast.signals import StopSignals

SMALL = ["--num_actors", 4, "--batch_size", 4, "--unroll_length", 5, "--disable_cuda"]
COUNTER = ["--env", "support.envs:Counter", "--num_servers", 1, *SMALL]
ENDLESS = [*COUNTER, "--xpid", "run", "--total_steps", 10**9]


def rank_of(launcher, rank):
    children = psutil.Process(launcher.pid).children()
    return next(child for child in children if child.environ().get("RANK") == str(rank))


@pytest.mark.slow
def test_num_learners_learns_into_one_directory(run_dir):
    flags = ["--env", "support.envs:Cue", "--num_learners", 2, "--xpid", "run", "--disable_cuda"]
    flags += ["--unroll_length", 8, "--learning_rate", 0.01, "--total_steps", 30_000]
    result = run("polybeast", *flags)
    assert result.returncode == 0, result.stderr
    assert "learners 2, backend gloo" in result.stderr
    assert "Rank 1, device cpu: envs 18" in result.stderr
    assert result.stderr.count("Learning finished") == 1
    assert all(line.startswith("[INFO:") for line in result.stderr.splitlines())
    assert float(read_log(run_dir)[-1]["mean_return_100"]) > 0.9
    assert {path.name for path in run_dir.parent.iterdir()} == {"run", "latest"}


@pytest.mark.slow
def test_train_starts_learners_from_a_script_with_no_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(
        textwrap.dedent("""
        import os, signal, gymnasium, torch, torchbeast

        class Mine(gymnasium.Env):
            observation_space = action_space = gymnasium.spaces.Discrete(2)
            def reset(self, *, seed=None, options=None):
                return 0, {}
            def step(self, action):
                return 0, float(action), True, False, {}

        class Table(torchbeast.Agent):
            def __init__(self, *arguments):
                super().__init__(*arguments)
                self.logits = torch.nn.Parameter(torch.zeros(2))
            def forward(self, step, state):
                logits = self.logits.expand(*step.first.shape, 2)
                return torchbeast.Output(torchbeast.Categorical(logits), 0 * logits[..., 0]), state

        gymnasium.register("Mine-v0", "__main__:Mine")
        handler = signal.getsignal(signal.SIGINT)
        result = torchbeast.train("Mine-v0", Table, num_learners=2, total_steps=5000, shard=True)
        print(type(result.agent) is Table, int(result.agent.logits.argmax()))
        print(signal.getsignal(signal.SIGINT) is handler, "GLOO_SOCKET_IFNAME" in os.environ)
        """)
    )
    result = run("python", "script.py", cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""})
    assert result.stdout.split() == ["True", "1", "True", "False"], result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "number", "status"),
    [
        ("command", signal.SIGINT, 130),
        ("command", signal.SIGKILL, -signal.SIGKILL),
        ("rank 1", signal.SIGTERM, -signal.SIGTERM),
        ("rank 1", signal.SIGKILL, 1),
    ],
)
def test_a_signal_to_any_process_saves_and_leaves_nothing(
    run_dir, tmp_path_factory, target, number, status
):
    temporary = tmp_path_factory.mktemp("t")
    options = {"stderr": subprocess.PIPE, "env": os.environ | {"TMPDIR": str(temporary)}}
    with started("polybeast", *ENDLESS, "--num_learners", 2, **options) as command:
        wait_until((run_dir / "logs.csv").exists)
        for process in (psutil.Process(command.pid), *psutil.Process(command.pid).children()):
            listening = [s for s in process.net_connections() if s.status == psutil.CONN_LISTEN]
            assert {socket.laddr.ip for socket in listening} <= {"127.0.0.1", "::1"}
        (command if target == "command" else rank_of(command, 1)).send_signal(number)
        # Learners and servers share this pipe, so its end shows that all have exited.
        _, messages = command.communicate(timeout=DEADLINE)
    assert command.returncode == status
    assert "Traceback" not in messages
    assert ("polybeast: Rank 1 was killed by SIGKILL." in messages) == (status == 1)
    assert not list(temporary.glob("torchbeast-*"))
    assert not json.loads((run_dir / "meta.json").read_text())["successful"]
    steps = torch.load(run_dir / "model.tar")["counters"]["steps"]
    assert steps == int(read_log(run_dir)[-1]["step"])
    if number == signal.SIGINT:
        resumed = run("polybeast", "--xpid", "run", "--total_steps", steps + 100)
        assert re.search(f"learners 2.*Resuming from step {steps}", resumed.stderr, re.DOTALL)


@pytest.mark.slow
def test_an_exception_on_one_rank_is_shown_once():
    flags = [*COUNTER, "--num_learners", 2, "--agent", "support.agents:FailingOnRank1"]
    result = run("polybeast", *flags)
    assert result.returncode == 1
    assert "polybeast: Rank 1 failed:" in result.stderr
    assert result.stderr.count("Traceback") == result.stderr.count("ZeroDivisionError: boom") == 1


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--num_learners 5", "--num_actors is a total over the learners, so it must be at least 5"),
        ("--rendezvous tcp://127.0.0.1:1", "have RANK and WORLD_SIZE set"),
        ("--shard --sync_every 2", "Drop it, or drop --sync_every"),
        pytest.param("--num_learners 2 --backend hccl", "which has gloo", marks=pytest.mark.slow),
    ],
)
def test_a_mistake_gets_one_line(flags, words):
    result = run("polybeast", *COUNTER, *flags.split())
    assert result.returncode == 2
    (line,) = result.stderr.splitlines()
    assert words in line


@pytest.mark.slow
def test_torchrun_restarts_all_from_the_last_checkpoint(run_dir):
    latest = run_dir.with_name("latest")
    flags = ["--env", "support.envs:Counter", "--env_kwargs", '{"delay": 0.005}', *SMALL]
    flags += ["--num_servers", 1, "--total_steps", 4000, "--checkpoint_interval", 0, "--shard"]
    # The recipe's sharded passes over 200 tiny rollouts would take minutes on a busy machine.
    flags += ["--preset", "default"]
    options = ["--nproc-per-node", 2, "--max-restarts", 1, "-m", "torchbeast.polybeast"]
    with under_torchrun(*options, *flags) as job:
        wait_until((latest / "model.tar").exists)
        rank_of(job, 1).kill()
        _, messages = job.communicate(timeout=DEADLINE)
    assert job.returncode == 0, messages
    steps = [int(row["step"]) for row in read_log(latest)]
    assert int(re.search(r"Resuming from step (\d+)", messages)[1]) in steps[:-1]
    assert steps == sorted(set(steps))
    assert steps[-1] >= 4000
    assert len(list(latest.parent.iterdir())) == 2


@pytest.mark.slow
def test_ranks_meet_in_any_order_and_a_dead_one_ends_the_other(run_dir):
    flags = [*ENDLESS, "--rendezvous", f"tcp://127.0.0.1:{free_port()}"]
    with started_by_hand(1, 2, *flags) as second:
        # By the time that it has torch, it is about to dial.
        maps = psutil.Process(second.pid).memory_maps
        wait_until(lambda: any("libtorch" in region.path for region in maps()))
        with started_by_hand(0, 2, *flags) as first:
            wait_until((run_dir / "logs.csv").exists)
            second.kill()
            _, messages = first.communicate(timeout=DEADLINE)
    assert first.returncode == 1
    assert messages.splitlines()[-1].startswith("polybeast: Rank 0 lost the others")
    assert (run_dir / "model.tar").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rank", "rendezvous", "words"),
    [
        (0, "file://{folder}/store", "heard nothing from ranks 1, 2 within 0.5 s"),
        (2, "tcp://127.0.0.1:{port}", "Nothing answered at 127.0.0.1:"),
    ],
)
def test_a_rank_that_never_comes_is_named(tmp_path, rank, rendezvous, words):
    url = rendezvous.format(folder=tmp_path, port=free_port())
    with started_by_hand(rank, 3, "--rendezvous", url, "--collective_timeout", 0.5) as process:
        (line,) = process.communicate(timeout=DEADLINE)[1].splitlines()
    assert words in line


@pytest.mark.slow
def test_a_rank_table_gives_each_rank_its_servers(tmp_path):
    def witness(name):
        (tmp_path / name).mkdir()
        kwargs = json.dumps({"folder": str(tmp_path / name)})
        return env_server("--env", "support.envs:Witness", "--env_kwargs", kwargs)

    with witness("a") as (a, _), witness("b") as (b, _):
        table = [
            {"rank": 1, "host": "localhost", "device": "cpu", "env_servers": [a]},
            {"rank": 0, "host": "127.0.0.1", "env_servers": [b]},
        ]
        (tmp_path / "table.json").write_text(json.dumps(table))
        result = run(
            "polybeast", "--rank_table", tmp_path / "table.json", *SMALL, "--total_steps", 99
        )
    assert result.returncode == 0, result.stderr
    built = [sorted(path.name for path in (tmp_path / name).iterdir()) for name in "ba"]
    assert built == [["0", "1"], ["2", "3"]]


def test_a_launched_rank_holds_a_repeated_sigterm():
    delivered = []
    earlier = signal.signal(signal.SIGTERM, lambda *_: delivered.append(True))
    signals = StopSignals(is_launched=True, saves=True)
    signals.hold()
    for _ in range(2):
        signal.raise_signal(signal.SIGTERM)
    assert not delivered
    signals.release(None)
    signal.signal(signal.SIGTERM, earlier)
    assert delivered == [True]
