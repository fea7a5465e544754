"""polybeast and polybeast_env, as real processes."""

import contextlib
import json
import os
import pty
import signal
import socket
import subprocess
import textwrap

import psutil
import pytest
import torch
from support.checks import read_log
from support.commands import DEADLINE, env_server, needs_native_grpc, run, started, wait_until

pytestmark = pytest.mark.slow

SMALL = ["--num_actors", 4, "--batch_size", 3, "--unroll_length", 5]
COUNTER = ["--env", "support.envs:Counter", "--num_servers", 1, *SMALL]


def imported_modules(import_times):
    return {line.rpartition("|")[2].strip() for line in import_times.splitlines()}


@pytest.mark.parametrize("name", ["polybeast", "polybeast_env"])
def test_help_never_imports_torch(name):
    result = run("python", "-X", "importtime", "-m", f"torchbeast.{name}", "--help")
    assert result.returncode == 0
    assert "--env_kwargs" in result.stdout
    assert {"torch", "argparse"} & imported_modules(result.stderr) == {"argparse"}


@pytest.mark.parametrize(
    ("native", "link"),
    [pytest.param("ON", "native gRPC", marks=needs_native_grpc), ("OFF", "grpcio")],
)
def test_a_server_started_by_hand_trains_a_learner(run_dir, native, link):
    with env_server("--env", "support.envs:Cue") as (address, server):
        flags = ["--env_servers", address, "--xpid", "run", "--total_steps", 30_000]
        flags += ["--num_actors", 64, "--batch_size", 32, "--unroll_length", 8]
        flags += ["--learning_rate", 0.01]
        result = run("polybeast", *flags, env={"TORCHBEAST_NATIVE_GRPC": native})
        libraries = [region.path for region in psutil.Process(server.pid).memory_maps()]
        server.terminate()
        assert server.wait(DEADLINE) == 0
    assert result.returncode == 0, result.stderr
    assert "on support.envs:Cue with preset recipe" in result.stderr
    assert f"link {link}." in result.stderr
    assert float(read_log(run_dir)[-1]["mean_return_100"]) > 0.9
    assert any("cygrpc" in path for path in libraries)
    assert not any("libtorch" in path for path in libraries)


def test_pipes_basename_serves_one_unix_socket(tmp_path_factory, make_learner):
    basename = f"unix:{tmp_path_factory.mktemp('s')}/env"
    flags = ["--env", "CartPole-v1", "--pipes_basename", basename, "--num_servers", 1]
    with started("polybeast_env", *flags, stdout=subprocess.PIPE) as server:
        assert server.stdout.readline() == f"Server listening on {basename}.0\n"
        assert "address in use" in run("polybeast_env", *flags).stderr
        with make_learner(None, env_servers=f"{basename}.0", num_servers=None) as learner:
            assert next(learner.rollouts()).steps.observation.shape == (6, 3, 4)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("polybeast --bach_size 3", "Did you mean --batch_size?"),
        ("polybeast --env CartPol-v1 --num_servers 2", "Did you mean CartPole-v1?"),
        ("polybeast --env_servers localhost", "Write HOST:PORT"),
        ("polybeast --env_servers {taken} --connect_timeout 0.3", "Start one with `polybeast_env"),
        ("polybeast_env --env CartPol-v1", "Did you mean CartPole-v1?"),
        ("polybeast_env --env CartPole-v1 --address 4431", "Write HOST:PORT"),
        ("polybeast_env --env CartPole-v1 --address {taken}", "address in use"),
    ],
)
def test_a_mistake_gets_one_line(arguments, words):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        result = run(*arguments.format(taken=f"127.0.0.1:{silent.getsockname()[1]}").split())
    assert result.returncode == 2
    (line,) = result.stderr.splitlines()
    assert words in line


@pytest.mark.parametrize(
    ("part", "where", "place"),
    [
        ("env", "constructor", "failed in its constructor"),
        ("env", "reset", "failed in reset"),
        ("env", "step", "failed in step"),
        ("agent", "forward", "raised while acting"),
        ("agent", "late_forward", "raised while acting"),
        ("agent", "loss", "raised in the learner"),
    ],
)
def test_an_exception_in_the_users_code_ends_the_run_with_its_traceback(part, where, place):
    fault = [f"--{part}", f"support.{part}s:Faulty", f"--{part}_kwargs", f'{{"where": "{where}"}}']
    result = run("polybeast", *COUNTER, *fault)
    assert result.returncode == 1
    assert f'support/{part}s.py", line' in result.stderr
    assert f"ZeroDivisionError: boom in {where}" in result.stderr
    assert place in result.stderr
    assert ("on local server" in result.stderr) == (part == "env")


@pytest.mark.parametrize(
    ("number", "status"),
    [(signal.SIGINT, 130), (signal.SIGTERM, -signal.SIGTERM), (signal.SIGKILL, -signal.SIGKILL)],
)
@pytest.mark.parametrize("transport", ["auto", "grpc"])
def test_a_signal_saves_if_it_can_and_leaves_nothing(
    run_dir, tmp_path_factory, number, status, transport
):
    temporary = tmp_path_factory.mktemp("t")
    options = {"stderr": subprocess.PIPE, "env": os.environ | {"TMPDIR": str(temporary)}}
    flags = ["--xpid", "run", "--total_steps", 10**9, "--transport", transport]
    with started("polybeast", *COUNTER, *flags, **options) as learner:
        wait_until(lambda: (run_dir / "logs.csv").exists() and len(read_log(run_dir)) > 1)
        assert any(temporary.glob("torchbeast-*")) == (transport == "grpc")
        os.killpg(learner.pid, number)  # As a terminal does, to the whole process group.
        # The server shares this pipe, so its end shows that the server has exited too.
        _, messages = learner.communicate(timeout=DEADLINE)
    assert learner.returncode == status
    assert "Traceback" not in messages
    assert not list(temporary.glob("torchbeast-*"))
    if number != signal.SIGKILL:
        assert "Resume with --xpid run" in messages
        assert not json.loads((run_dir / "meta.json").read_text())["successful"]
        steps = torch.load(run_dir / "model.tar")["counters"]["steps"]
        assert steps == int(read_log(run_dir)[-1]["step"])
    if number == signal.SIGINT:
        resumed = run("polybeast", "--xpid", "run", "--total_steps", steps + 100)
        assert f"Resuming from step {steps}" in resumed.stderr
        assert resumed.returncode == 0


def test_a_terminal_gets_a_bar_and_a_pipe_gets_plain_lines():
    flags = [*COUNTER, "--total_steps", 600]
    screen, terminal = pty.openpty()
    shown = b""
    with started(
        "polybeast", *flags, stderr=terminal, env=os.environ | {"TERM": "xterm"}
    ) as learner:
        os.close(terminal)
        with contextlib.suppress(OSError):  # How a terminal says that its writers are gone.
            while text := os.read(screen, 4096):
                shown += text
        os.close(screen)
        assert learner.wait(DEADLINE) == 0
    assert all(part in shown.decode() for part in ("━", "100%", "steps/s", "Learning finished"))

    lines = run("polybeast", *flags).stderr.splitlines()
    assert "Learning finished" in lines[-1]
    assert all(line.startswith("[INFO:") and "\x1b" not in line for line in lines)


def test_envs_of_the_users_script_and_folder_run_in_the_servers(tmp_path):
    (tmp_path / "nearby.py").write_text(
        textwrap.dedent("""
        import gymnasium
        gymnasium.register("Nearby-v0", "gymnasium.envs.classic_control:CartPoleEnv")
        """)
    )
    (tmp_path / "script.py").write_text(
        textwrap.dedent("""
        import os, gymnasium, torchbeast
        LEARNER = os.getpid()

        class Mine(gymnasium.Env):
            observation_space = action_space = gymnasium.spaces.Discrete(2)
            def reset(self, *, seed=None, options=None):
                return 0, {}
            def step(self, action):
                return 0, float(os.getpid() != LEARNER), True, False, {}

        gymnasium.register("ByClass-v0", Mine)
        gymnasium.register("ByName-v0", "__main__:Mine")
        for env in ("ByClass-v0", "ByName-v0", "__main__:Mine", lambda: Mine()):
            result = torchbeast.train(env, num_servers=1, num_actors=4, total_steps=1)
            print(result.metrics["mean_return_100"])
        """)
    )
    result = run("python", "script.py", cwd=tmp_path)
    assert result.stdout.split() == ["1.0"] * 4, result.stderr

    flags = ["--env", "nearby:Nearby-v0", "--num_servers", 1, "--total_steps", 1, *SMALL]
    result = run("polybeast", *flags, cwd=tmp_path)
    assert "link shared memory" in result.stderr
    assert result.returncode == 0
