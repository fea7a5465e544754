"""Servers that join, leave, share, drain and differ in speed."""

import contextlib
import os
import queue
import re
import signal
import subprocess
import time

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from hypothesis import given
from hypothesis import strategies as st
from support import envs
from support.agents import Uniform
from support.checks import assert_exact, read_log, take, take_until_each_env_has
from support.commands import DEADLINE, TESTS, command, env_server, run, started, wait_until
from support.serving import serving
from support.traced import Ledger, Traced

import torchbeast
from torchbeast.fleet.assignment import assign_envs
from torchbeast.protocol import batched_env_pb2 as wire
from torchbeast.protocol import batched_env_pb2_grpc as service
from torchbeast.protocol.addresses import list_servers
from torchbeast.settings import sizes


@pytest.fixture
def remote(make_learner):
    def make(servers, **settings):
        return make_learner(None, Uniform, env_servers=servers, num_servers=None, **settings)

    return make


def test_servers_join_and_leave_through_a_file(remote, tmp_path):
    ledger, listing = Ledger(), tmp_path / "servers.txt"

    class Counted(Traced):
        def __init__(self, env_index, server):
            super().__init__(env_index)
            self.mark = tmp_path / f"{server}-{env_index}-{os.getpid()}"
            self.mark.touch()

        def close(self):
            self.mark.unlink()

    def follow(sizes, lives):
        ledger.follow(learner, lambda: [len([*tmp_path.glob(f"{x}-*")]) for x in "ab"] == sizes)
        ledger.follow(learner, lambda: ledger.has_stepped(range(6), lives))

    with (
        serving(lambda env_index: Counted(env_index, "a")) as a,
        serving(lambda env_index: Counted(env_index, "b")) as b,
    ):
        listing.write_text(f"{a}\n")
        with remote(f"@{listing}", num_actors=6) as learner:
            log = learner.run_dir / "out.log"
            follow([6, 0], 1)
            listing.write_bytes(f"\ufeff# Ours\r\n{a}\r\n\r\n  {b}  # new\r\n".encode())
            follow([3, 3], 2)
            listing.write_text(f"{b}\noops\n")
            ledger.follow(learner, lambda: "line 2: 'oops' is not an address" in log.read_text())
            follow([3, 3], 2)
            listing.write_text(b)
            follow([0, 6], 3)
    assert f"Dropped server {a}" in log.read_text()
    assert f"Using server {b}, with 6 envs." in log.read_text()
    assert learner.metrics["server_faults"] == 0


def test_a_list_of_servers_reads_as_people_write_it(tmp_path):
    (listing := tmp_path / "servers").write_text(
        "Sim-1:4431-4432, sim-1:4431\n[::1]:07 unix:/A/b\n"
    )
    expected = ["a:1", "sim-1:4431", "sim-1:4432", "[::1]:7", "unix:/A/b"]
    assert list_servers(["a:1", f"@{listing}"]) == expected
    for entry, words in [("a:9-8", "must go up"), ("a:1-9999", "4096"), ("@none", "No such file")]:
        with pytest.raises(torchbeast.UsageError, match=words):
            list_servers([entry])


@given(st.integers(1, 200), st.lists(st.sets(st.integers(0, 20)), min_size=1, max_size=8))
def test_every_env_is_dealt_once_after_any_changes(num_envs, rosters):
    env_ids, dealt = range(7, 7 + num_envs), {}
    for roster in rosters:
        dealt = assign_envs(env_ids, sorted(map(str, roster)), torchbeast.Config(), dealt)
        held = [env for groups in dealt.values() for group in groups for env in group]
        assert sorted(held) == list(env_ids) * bool(roster)
        assert len(dealt) == min(num_envs, len(roster))
        assert all(groups and all(groups) for groups in dealt.values())


def test_a_change_of_one_server_in_many_moves_few_envs():
    config, names = torchbeast.Config(), list(map(str, range(101)))
    before = assign_envs(range(3200), names[:100], config, {})
    for after, most in [(names, 4), (names[1:100], 5), (names[1:], 1)]:
        dealt = assign_envs(range(3200), after, config, before)
        assert sum(groups != before.get(name) for name, groups in dealt.items()) <= most
        assert all(23 <= sum(map(len, groups)) <= 41 for groups in dealt.values())


def test_one_server_serves_several_learners(remote):
    with serving(envs.Counter) as address, remote(address) as one, remote(address) as other:
        turns = [(take(one, 1)[0], take(other, 1)[0]) for _ in range(20)]
    for rollouts in zip(*turns, strict=True):
        assert_exact(rollouts)


def test_a_slow_server_does_not_hold_the_others_back(remote, tmp_path):
    may_step = tmp_path / "may_step"

    class Slow(envs.Counter):
        def step(self, action):
            while self.env_index >= 2 and not may_step.exists():
                time.sleep(0.02)
            return super().step(action)

    with serving(Slow) as fast, serving(Slow) as slow, remote([fast, slow]) as learner:
        rollouts = take(learner, 200)
        assert set(assert_exact(rollouts)) <= {0, 1}
        may_step.touch()
        assert len(assert_exact(rollouts + take_until_each_env_has(learner, 1))) == 4


def test_sigterm_drains_a_server_and_its_health_says_so(tmp_path):
    flags = ["--env", "support.envs:Witness", "--env_kwargs", f'{{"folder": "{tmp_path}"}}']
    with (
        env_server(*flags) as (address, server),
        grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        health = health_pb2_grpc.HealthStub(channel)
        named = health_pb2.HealthCheckRequest(service="torchbeast.wire.BatchedEnv")
        assert health.Check(named, timeout=60).status == health_pb2.HealthCheckResponse.SERVING
        states = health.Watch(health_pb2.HealthCheckRequest(), timeout=60)
        assert next(states).status == health_pb2.HealthCheckResponse.SERVING
        (requests := queue.SimpleQueue()).put(
            wire.Request(hello={"version": 1, "env_indices": [0], "seeds": [0]})
        )
        replies = service.BatchedEnvStub(channel).Group(iter(requests.get, None), timeout=60)
        assert [next(replies).WhichOneof("kind") for _ in range(2)] == ["welcome", "steps"]
        server.terminate()
        assert next(states).status == health_pb2.HealthCheckResponse.NOT_SERVING
        requests.put(wire.Request(actions=bytes(8)))
        assert next(replies).fault.leaving
        requests.put(None)
        assert server.wait(DEADLINE) == 0
    assert "closed" in (tmp_path / "0").read_text()


def test_num_servers_runs_a_process_each_and_restarts_one_that_dies(remote):
    ledger = Ledger()
    with env_server("--env", "support.traced:Traced", "--num_servers", 2) as (first, parent):
        second = parent.stdout.readline().split()[-1]
        with remote([first, second]) as learner:
            ledger.follow(learner, lambda: ledger.has_stepped(range(4)))
            workers = psutil.Process(parent.pid).children()
            assert len(workers) == 2
            workers[0].kill()
            ledger.follow(learner, lambda: sum(ledger.has_stepped([e], 2) for e in range(4)) == 2)
            workers = psutil.Process(parent.pid).children()
        parent.terminate()
        assert parent.wait(DEADLINE) == 0
    assert not any(worker.is_running() for worker in workers)


@pytest.mark.parametrize("num_servers", [1, 2])
def test_a_second_server_on_a_port_exits(num_servers):
    with serving(envs.Counter) as address:
        flags = ["--env", "CartPole-v1", "--address", address, "--num_servers", num_servers]
        result = run("polybeast_env", *flags)
    assert (result.returncode, result.stdout) == (2, "")
    assert "address in use" in result.stderr


@pytest.mark.slow
def test_streams_outlast_a_pause_of_the_learner(tmp_path):
    flags = ["--keepalive", 1, "--num_actors", 4, "--total_steps", 10**9, "--savedir", tmp_path]
    flags += ["--batch_size", 2, "--unroll_length", 5]
    slowly = ["--env_kwargs", '{"delay": 0.005}']
    with contextlib.ExitStack() as stack:
        address, _ = stack.enter_context(
            env_server("--env", "support.envs:Counter", *slowly, *flags[:2])
        )
        learners = {}
        for native in ("AUTO", "OFF"):
            options = {"env": os.environ | {"TORCHBEAST_NATIVE_GRPC": native}}
            learners[tmp_path / native] = stack.enter_context(
                started("polybeast", *flags, "--env_servers", address, "--xpid", native, **options)
            )
            wait_until(lambda n=native: (tmp_path / n / "logs.csv").exists())
        # One more learner's loop stands still while its gRPC goes on pinging.
        config = torchbeast.Config(
            env_servers=address, keepalive=1, savedir=tmp_path, num_actors=4, batch_size=2
        )
        with torchbeast.Learner(config=config) as pinging:
            rollouts = take(pinging, 1)
            for process in learners.values():
                process.send_signal(signal.SIGSTOP)
            time.sleep(15)
            for process in learners.values():
                process.send_signal(signal.SIGCONT)
            assert_exact(rollouts + take(pinging, 10))
        assert pinging.metrics["server_faults"] == 0
        for run_dir in learners:
            rows = len(read_log(run_dir))
            wait_until(lambda at=run_dir, n=rows: len(read_log(at)) > n + 10)
            assert read_log(run_dir)[-1]["server_faults"] == "0"


@pytest.mark.slow
@pytest.mark.parametrize("native", ["AUTO", "OFF", None], ids=["native", "grpcio", "local"])
def test_a_learners_threads_do_not_grow_with_its_streams(make_learner, monkeypatch, native):
    monkeypatch.setenv("TORCHBEAST_NATIVE_GRPC", native or "AUTO")
    threads = []
    with env_server("--env", "support.envs:Counter") as (address, _):
        where = {"env_servers": address, "num_servers": None} if native else {"num_servers": 1}
        for streams in (13, 128):
            sizes = {"num_actors": 16 * streams, "groups_per_server": streams, "batch_size": 256}
            with make_learner("support.envs:Counter", Uniform, **where, **sizes) as learner:
                assert len(assert_exact(take_until_each_env_has(learner, 1))) == 16 * streams
                threads.append(psutil.Process().num_threads())
            assert learner.metrics["server_faults"] == 0
    # gRPC's own pool breathes a little.
    assert threads[1] < threads[0] + 23


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/cpu.max": "50000 100000", "job/step/cpu.max": "max 100000"}),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "90000", "cpu/cpu.cfs_period_us": "100000"}),
    ],
    ids=["v2", "v1"],
)
def test_a_containers_quotas_set_the_servers_and_the_memory(
    make_learner, monkeypatch, tmp_path, membership, files
):
    limits = {
        "membership": f"{membership}\n2:memory:/",
        "memory/memory.limit_in_bytes": "100000000",
    }
    for name, text in (files | limits).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(sizes, "CGROUPS", tmp_path)
    monkeypatch.setattr(sizes, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    with make_learner(envs.Counter, num_servers=None) as learner:
        assert "servers 1," in (learner.run_dir / "out.log").read_text()
    with pytest.raises(torchbeast.UsageError, match=r"GB of the 0\.1 there are"):
        make_learner(envs.Frames, unroll_length=1000)


@pytest.mark.slow
def test_too_little_shared_memory_is_named_with_the_size_needed():
    limited = ["-c", 'ulimit -f 1000 && exec "$@"', "-", *command("polybeast")]
    flags = ["--env", "support.envs:Frames", "--num_servers", "1", "--groups_per_server", "2"]
    result = subprocess.run(
        ["bash", *limited, *flags], cwd=TESTS, text=True, capture_output=True, timeout=DEADLINE
    )
    assert result.returncode == 2
    assert re.fullmatch(r"polybeast: A group needs 2,1\d\d,\d+ bytes of shared .*\n", result.stderr)


@pytest.mark.slow
def test_a_short_drill_on_loopback():
    result = run("python", "-m", "drill", "--loopback", "--faults", 6)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "6 faults" in result.stdout


@pytest.mark.slow
def test_a_drain_is_no_fault_even_if_the_learner_is_busy(remote):
    with (
        env_server("--env", "support.envs:Counter") as (address, server),
        serving(envs.Counter) as other,
        remote([address, other]) as learner,
    ):
        take_until_each_env_has(learner, 1)
        time.sleep(1)  # Until the queue is full, and acting waits.
        server.terminate()
        assert server.wait(DEADLINE) == 0
        while "it shut down" not in (learner.run_dir / "out.log").read_text():
            take(learner, 1)
            assert not learner.metrics.get("server_faults")


def test_a_quick_odd_server_does_not_outvote_slow_ones(remote, monkeypatch, tmp_path):
    monkeypatch.setattr("torchbeast.fleet.fleet.ANSWER_SECONDS", 0)
    is_decided = tmp_path / "is_decided"

    class Slow(envs.Counter):
        """The second server is not heard before the vote, which leaves one against one."""

        def reset(self, **arguments):
            time.sleep(1)
            while self.env_index >= 4 and not is_decided.exists():
                time.sleep(0.02)
            return super().reset(**arguments)

    with (
        serving(Slow) as one,
        serving(Slow) as two,
        serving(envs.Cue) as odd,
        remote([odd, one, two], num_actors=6) as learner,
    ):
        is_decided.touch()
        assert learner.agent.observation_space == envs.Counter.observation_space


@pytest.mark.parametrize("asked_for", [None, "support.envs:Seeded"])
def test_a_server_of_another_env_with_the_same_spaces_is_left_out(make_learner, asked_for):
    with (
        serving(envs.Counter) as one,
        serving(envs.Seeded) as two,
        make_learner(asked_for, Uniform, env_servers=[one, two], num_servers=None) as learner,
    ):
        rollout = torchbeast.Rollout.cat(take(learner, 10))
    odd, kept = (one, {2, 3}) if asked_for else (two, {0, 1})
    assert set(rollout.env_id.tolist()) <= kept
    assert learner.config.env == (asked_for or "support.envs:Counter")
    assert f"Going on without server {odd}" in (learner.run_dir / "out.log").read_text()
