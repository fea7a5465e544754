"""An env runs as it would in a program of its own."""

import asyncio
import ctypes
import importlib
import multiprocessing
import os
import random
import signal
import socket
import sys
import tempfile
import threading
import time

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.envs.registration import WrapperSpec
from support import envs
from support.agents import Uniform
from support.checks import assert_exact, take, take_until_each_env_has
from support.commands import env_server
from support.serving import serving

import torchbeast


@pytest.fixture(params=["local", "remote"])
def served(request, make_learner):
    """Yields a function that returns the rollouts of an env in workers, and the last row."""

    def collect(env, count=3, **settings):
        if request.param == "local":
            with make_learner(env, Uniform, num_servers=1, **settings) as learner:
                rollouts = take_until_each_env_has(learner, count)
        else:
            settings |= {"num_servers": None}
            with (
                serving(env) as address,
                make_learner(None, Uniform, env_servers=address, **settings) as learner,
            ):
                rollouts = take_until_each_env_has(learner, count)
        assert (learner.metrics["env_faults"], learner.metrics["server_faults"]) == (0, 0)
        return rollouts

    return collect


def test_it_has_the_main_thread_signals_and_children_of_its_own(served):
    class Demanding(envs.Counter):
        def __init__(self, env_index):
            super().__init__(env_index)
            assert threading.current_thread() is threading.main_thread()
            assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
            assert (signal.pthread_sigmask(signal.SIG_BLOCK, ()), sys.argv[1:]) == (set(), [])
            asyncio.get_event_loop_policy().get_event_loop()
            helper = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
            helper.start()
            helper.terminate()
            helper.join()
            assert helper.exitcode == -signal.SIGTERM
            # As a simulator in C would, unseen by Python's hooks.
            if (pid := ctypes.PyDLL(None).fork()) == 0:
                ctypes.PyDLL(None).sleep(600)
            os.kill(pid, signal.SIGUSR1)
            assert os.waitpid(pid, 0)[1] == signal.SIGUSR1

        def step(self, action):
            rung = []
            signal.signal(signal.SIGALRM, lambda *_: rung.append(1))
            signal.raise_signal(signal.SIGALRM)
            assert rung
            return super().step(action)

    assert len(assert_exact(served(Demanding))) == 4


def drawing_env():
    class Drawing(envs.Counter):
        def observe(self, action):
            draws = np.random.random(), random.random(), ctypes.CDLL(None).rand() / 2**31
            return np.array([*draws, hash("text") % 997], np.float32)

    return Drawing


def test_global_generators_follow_the_seed_and_no_two_groups_share_one(make_learner):
    def draws(**settings):
        settings |= {"deterministic": True, "batch_size": 4}
        with make_learner(drawing_env(), Uniform, **settings) as learner:
            return take(learner, 1)[0].steps.observation

    first = draws(num_servers=1)
    assert torch.equal(first, draws(num_servers=2))
    assert first[..., :3].unique().numel() == first[..., :3].numel()
    assert not (first == draws(num_servers=1, seed=1))[..., :3].any()


@pytest.mark.slow
def test_torch_follows_the_seed_however_late_an_env_imports_it(make_learner):
    class Late(envs.Counter):
        def observe(self, action):
            assert self.t or self.episode or "torch" not in sys.modules
            return importlib.import_module("torch").rand(4).numpy()

    def draws(seed):
        settings = {"num_actors": 1, "batch_size": 1, "num_servers": 1, "deterministic": True}
        with make_learner(Late, Uniform, seed=seed, **settings) as learner:
            return take(learner, 1)[0].steps.observation

    first = draws(0)
    assert torch.equal(first, draws(0))
    assert not (first == draws(1)).any()


def test_a_file_that_an_env_leaves_open_is_flushed(served, tmp_path):
    def make(env_index):
        sys.modules[f"open_file_{env_index}"] = file = (tmp_path / f"notes{env_index}").open("w")
        file.write("kept")
        return envs.Counter(env_index)

    served(make)
    assert [path.read_text() for path in tmp_path.glob("notes*")] == ["kept"] * 4


@pytest.fixture
def register():
    before = dict(gymnasium.registry)
    yield gymnasium.register
    for env_id in gymnasium.registry.keys() - before.keys():
        if env_id.startswith("Mine"):
            del gymnasium.registry[env_id]


def test_a_factory_may_make_an_id_that_the_script_registered(served, register):
    class Local(envs.Counter):
        pass

    register("MineLocal-v0", Local, kwargs={"length": 3})
    register("MineLocked-v0", Local, kwargs={"lock": threading.Lock()})
    rollouts = served(lambda env_index: gymnasium.make("MineLocal-v0", env_index=env_index))
    assert_exact(rollouts, length=3)


class OldCounter:
    observation_space, action_space = envs.Counter.observation_space, envs.Counter.action_space

    def reset(self):
        return np.zeros(4)

    def step(self, action):
        return np.zeros(4), 1.0, False, {}


DOUBLED = WrapperSpec("Twice", "gymnasium.wrappers:TransformReward", {"func": lambda r: 2 * r})
POLE = gymnasium.spec("CartPole-v1")
BOTH = {"entry_point": POLE.entry_point, "vector_entry_point": POLE.vector_entry_point}


@pytest.mark.parametrize(
    ("spec", "kwargs", "score"),
    [
        (BOTH | {"additional_wrappers": (DOUBLED,), "max_episode_steps": 3}, {}, 6),
        (BOTH | {"max_episode_steps": 3}, {"disable_env_checker": True}, 3),
        ({"entry_point": OldCounter, "max_episode_steps": 4}, {}, 4),
        ({"entry_point": envs.in_mode("same_step")}, {}, 7),
    ],
    ids=["wrappers", "argument of make", "old API", "vector env"],
)
def test_what_works_as_a_callable_works_behind_an_id(small, register, spec, kwargs, score):
    register("Mine-v2", **spec)
    result = torchbeast.train("Mine", Uniform, env_kwargs=kwargs, total_steps=90, **small)
    assert result.metrics["mean_return_100"] == score


@pytest.mark.parametrize("transport", ["auto", "grpc"])
def test_the_temporary_folder_may_have_a_long_name(make_learner, monkeypatch, tmp_path, transport):
    (folder := tmp_path / ("t" * 200)).mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
    with make_learner(envs.Counter, Uniform, num_servers=1, transport=transport) as learner:
        assert_exact(take(learner, 2))


def test_a_script_may_give_its_sockets_a_timeout(served):
    socket.setdefaulttimeout(30)
    try:
        assert_exact(served(envs.Counter))
    finally:
        socket.setdefaulttimeout(None)


def test_a_crash_on_a_server_ends_that_group_alone(make_learner, tmp_path):
    flags = ["--env", "support.traced:Traced", "--env_kwargs", f'{{"cues": "{tmp_path}"}}']
    with env_server(*flags) as (address, server):
        (tmp_path / "0").write_text("exit")
        with make_learner(None, Uniform, env_servers=address, num_servers=None) as learner:
            while not learner.metrics.get("server_faults"):
                take(learner, 1)
            take_until_each_env_has(learner, 3)
        assert server.poll() is None
    assert "envs 0-1 ended: it exited with status 3" in (learner.run_dir / "out.log").read_text()
