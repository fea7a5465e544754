"""What a run shows of where its time goes, and the sizes that it chooses."""

import gzip
import json
import pickle
import time
from unittest import mock

import pytest
from support import envs
from support.agents import Uniform
from support.checks import take

from torchbeast import Config
from torchbeast.envs.factory import EnvFactory
from torchbeast.fleet.server_list import ServerList
from torchbeast.runs import progress
from torchbeast.runs.metrics import ADVICE
from torchbeast.settings import presets, sizes

CLASSIC = {"env": "CartPole-v1", "preset": "classic"}


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("stage", ADVICE)
@pytest.mark.plain
def test_the_status_names_the_slow_stage(make_learner, stage, deterministic, monkeypatch):
    monkeypatch.setattr(progress, "_LINE_SECONDS", 0)
    delays = dict.fromkeys(ADVICE, 0) | {stage: 0.02}

    class Slow(Uniform):
        def act(self, step, state):
            time.sleep(delays["inference"])
            return super().act(step, state)

    def make_env():
        return envs.Counter(delay=delays["envs"])

    sizes = {"num_actors": 1, "batch_size": 1, "unroll_length": 2, "total_steps": 10**9}
    with make_learner(make_env, Slow, deterministic=deterministic, **sizes) as learner:
        deadline = time.monotonic() + 60
        # A busy machine can slow another stage for a while.
        for count, rollout in enumerate(learner.rollouts()):
            learner.update(rollout)
            time.sleep(delays["learning"])
            line = (learner.run_dir / "out.log").read_text().splitlines()[-1]
            if count > 25 and f"Servers up: 1. Bottleneck: {stage} ({ADVICE[stage]})" in line:
                break
            assert time.monotonic() < deadline, line


def test_a_trace_has_acting_learning_and_waiting(make_learner, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with make_learner(envs.Counter, write_profiler_trace=True) as learner:
        for rollout in take(learner, 5):
            learner.update(rollout)
    (path,) = tmp_path.glob("*.trace.gz")
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    threads = {event["name"]: event.get("tid") for event in events}
    assert threads["learning"] == threads["waiting for a rollout"]
    assert threads["acting"] == threads["waiting for envs"] != threads["learning"]


@pytest.mark.parametrize(
    ("cores", "settings", "expected"),
    [
        (2, {"env": "CartPole-v1"}, (64, None, 1)),
        (64, {"env": "CartPole-v1"}, (64, None, 2)),
        (2, CLASSIC, (256, 1, 1)),
        (2, CLASSIC | {"batch_size": 64, "vector_env": "off"}, (512, None, 1)),
        (16, CLASSIC | {"batch_size": 8}, (256, 1, 2)),
        (16, {"env": "ALE/Pong-v5", "preset": "impala"}, (256, None, 2)),
        (16, {"env": "Pendulum-v1", "preset": "continuous"}, (128, None, 2)),
        (256, {"env": "ALE/Pong-v5", "preset": "impala"}, (256, None, 2)),
        (256, {"env": "ALE/Pong-v5"}, (128, None, 2)),
        (16, {"env": "ALE/Pong-v5", "preset": "impala", "deterministic": True}, (64, None, 2)),
        (2, {"env": "ALE/Pong-v5", "num_actors": 3, "num_servers": 5}, (3, 5, 2)),
        (16, {"env": "PongNoFrameskip-v4"}, (4, 4, 2)),
    ],
)
def test_default_sizes_follow_the_batch_the_env_and_the_cores(
    cores, settings, expected, monkeypatch
):
    monkeypatch.setattr(sizes, "count_cores", lambda: cores)
    config = presets.complete(settings | sizes.fleet_size(settings, is_alone=True))
    assert (config.num_actors, config.num_servers, config.groups_per_server) == expected


@pytest.mark.parametrize(("servers", "threads"), [(None, 1), (3, 1), (2, 2)])
def test_an_atari_group_has_the_cores_of_its_server(servers, threads):
    share = mock.Mock(cores=4, local_rank=0)
    roster = ServerList(Config(num_servers=servers), EnvFactory("ALE/Pong-v5"), share)
    with mock.patch("ale_py.AtariVectorEnv.__init__", autospec=True, return_value=None) as build:
        pickle.loads(roster._packed.data).split()[0].make(0, 0, 2).closed = True
    assert build.call_args.kwargs["num_threads"] == threads


def test_a_remote_atari_group_has_one_thread():
    with mock.patch("ale_py.AtariVectorEnv.__init__", autospec=True, return_value=None) as build:
        EnvFactory("ALE/Pong-v5").make(0, 0, 2).closed = True
    assert build.call_args.kwargs["num_threads"] == 1
