"""--env_servers ray:N and the example for Ray Tune, on a cluster with no way out."""

import re
import secrets
import shutil
import subprocess

import pytest
from support.checks import read_log
from support.commands import DEADLINE, TESTS, wait_until

# Its env is in a module that only the learner's host can import.
LEARNER = """
import pathlib, torchbeast, traced
from support.agents import Uniform

ledger, cue = traced.Ledger(), pathlib.Path("cue")
config = torchbeast.Config(
    env_servers="ray:2", env_kwargs={"delay": 0.002}, num_actors=4, unroll_length=5, epochs=1,
    total_steps=10**9, eval_interval=1000, eval_episodes=2, xpid="run", connect_timeout=300,
)
with torchbeast.Learner("traced:Traced", Uniform, config) as learner:
    def follow(condition):
        ledger.follow(learner, condition, 300)
        ledger.follow(learner, lambda: ledger.has_stepped(range(4)), 300)

    for count in (2, 1, 2):
        follow(lambda: learner.metrics.get("servers_up") == count)
        print(count, flush=True)
    follow(lambda: learner.metrics.get("eval/mean_return") == traced.RETURN)
assert max(map(len, ledger.lives.values())) > 1
"""


@pytest.fixture
def start_node(network):
    network.variables |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": str(network.folder)}
    network.variables |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    # So that Ray soon counts a node as lost.
    network.variables |= {"RAY_health_check_initial_delay_ms": "0"}
    network.variables |= {"RAY_health_check_period_ms": "1000"}

    def start(host, cpus):
        flags = ["--num-cpus", cpus, "--node-ip-address", host.address, "--disable-usage-stats"]
        flags += ["--object-store-memory", 80 * 2**20, "--plasma-directory", host.folder]
        if host is network.hub:
            flags += ["--head", "--include-dashboard=false"]
        else:
            flags += ["--address", f"{network.hub.address}:6379"]
        variables = {"TMPDIR": str(host.folder), "PYTHONPATH": str(TESTS.parent)}
        host.run("ray", "start", *flags, cwd=host.folder, env=variables, stdout=None, stderr=None)
        return host

    return start


def test_a_run_outlasts_a_lost_node_and_uses_a_new_one(network, start_node):
    head = start_node(network.hub, 0)
    lost, kept = (start_node(network.add(name), 1) for name in ("a", "b"))
    shutil.copy(TESTS / "support" / "traced.py", head.folder)
    variables = {"PYTHONPATH": f"{TESTS}:{TESTS.parent}", "TMPDIR": str(head.folder)}
    options = {"cwd": head.folder, "env": variables, "stdout": subprocess.PIPE}
    with head.start("python", "-c", LEARNER, **options) as learner:

        def wait_for_servers(count):
            assert f"{count}\n" in iter(learner.stdout.readline, "")

        wait_for_servers(2)
        lost.kill()
        wait_for_servers(1)
        new = start_node(network.add("c"), 1)
        wait_for_servers(2)
        assert learner.wait(DEADLINE) == 0

    run_dir = head.folder / "logs" / "torchbeast" / "run"
    assert f"Using server {new.address}:" in (run_dir / "out.log").read_text()
    for host in (head, kept, new):
        wait_until(lambda host=host: not re.search("torchbeast.server|Placed", host.commands()))
        assert not list(host.folder.glob("torchbeast-*"))
    score = head.run("torchbeast", "eval", run_dir, "--episodes", 1, cwd=head.folder, env=variables)
    assert "mean return 28" in score


def test_two_learners_share_the_servers(network, start_node):
    head = start_node(network.hub, 2)
    flags = ["--env", "CartPole-v1", "--env_servers", "ray:2", "--num_learners", 2, "--xpid", "run"]
    head.run("polybeast", *flags, "--total_steps", 2000, "--connect_timeout", 300, cwd=head.folder)
    last = read_log(head.folder / "logs" / "torchbeast" / "run")[-1]
    assert int(last["step"]) >= 2000
    assert int(last["servers_up"]) == 2
    wait_until(lambda: not re.search("torchbeast.server|Placed", head.commands()))


def test_without_a_cluster_it_starts_none(network, start_node):
    command = ["polybeast", "--env", "CartPole-v1", "--env_servers", "ray:1"]
    with network.hub.start(*command, stderr=subprocess.PIPE) as learner:
        (line,) = learner.communicate(timeout=DEADLINE)[1].splitlines()
    assert "finds no Ray cluster" in line


def test_a_population_gives_its_best_weights_to_its_worst(network, start_node):
    head = start_node(network.hub, 2)
    example = TESTS.parent / "examples" / "population.py"
    output = head.run("python", example, 2, 60_000, cwd=head.folder, env={"RAY_ADDRESS": "auto"})
    assert "[Exploit]" in output
    assert float(re.search(r"The best return is (\S+),", output)[1]) > 60  # Random play gets 22.
