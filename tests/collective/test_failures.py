"""What becomes of the other ranks when one raises, dies or hangs, on gloo and as on NCCL."""

import os
import signal
import time

import pytest
import torch
from support import envs, like_nccl
from support.checks import read_log
from support.commands import wait_until
from support.ranks import on_ranks
from support.syncing import weights_of

import torchbeast
from torchbeast import collective
from torchbeast.collective import backends
from torchbeast.collective.launch import launch
from torchbeast.collective.meeting import Meeting
from torchbeast.settings.placement import find_place

SMALL = {"num_servers": 0, "num_actors": 4, "batch_size": 4, "unroll_length": 5, "seed": 0}
SMALL |= {"preset": "default", "total_steps": 10**9, "disable_cuda": True, "xpid": "run"}


def train_until(rendezvous, savedir, backend, victim, strike, **settings):
    """The `victim` calls `strike` after its third update. Each rank leaves its weights of then."""
    like_nccl.register()
    settings |= {"savedir": savedir, "rendezvous": rendezvous, "backend": backend}
    with torchbeast.Learner(envs.Counter, config=torchbeast.Config(**SMALL | settings)) as learner:
        for index, rollout in enumerate(learner.rollouts()):
            if (index, learner.rank) == (3, victim):
                wait_until((savedir / f"weights-{1 - victim}").exists)
                strike()
            learner.update(rollout)
            if index == 2:
                torch.save(weights_of(learner.agent), savedir / f"weights-{learner.rank}")


def assert_saved_after_three_updates(savedir, survivor):
    saved = torch.load(savedir / "run" / "model.tar")
    assert saved["counters"]["updates"] == 3
    weights = torch.load(savedir / f"weights-{survivor}")
    torch.testing.assert_close(saved["model_state_dict"], weights, rtol=0, atol=0)
    assert int(read_log(savedir / "run")[-1]["step"]) == saved["counters"]["steps"]
    assert not (savedir / "run" / ".lock").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "victim"), [(like_nccl.NAME, 1), (like_nccl.NAME, 0), ("gloo", 0)]
)
def test_the_survivor_of_a_kill_saves(tmp_path, backend, victim):
    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(torchbeast.CollectiveError, match=f"Rank {victim} was killed by SIGKILL"):
        launch(lambda url: train_until(url, tmp_path, backend, victim, die), 2, 300)
    assert_saved_after_three_updates(tmp_path, 1 - victim)
    assert f"Rank {1 - victim} lost the others" in (tmp_path / "run" / "out.log").read_text()


@pytest.mark.slow
def test_an_exception_reaches_the_user_and_the_log_though_no_collective_fails(tmp_path):
    def explode():
        raise ZeroDivisionError("boom")

    with pytest.raises(torchbeast.CollectiveError, match=r"(?s)Rank 1 failed.*in explode.*boom"):
        launch(lambda url: train_until(url, tmp_path, like_nccl.NAME, 1, explode), 2, 300)
    assert_saved_after_three_updates(tmp_path, 0)
    messages = (tmp_path / "run" / "out.log").read_text()
    assert "Rank 1 failed with ZeroDivisionError: boom" in messages
    assert "in explode" in messages


def test_a_learner_alone_logs_its_exception(make_learner, small):
    def explode():
        with make_learner(envs.Counter, xpid="run"):
            raise ZeroDivisionError("boom")

    with pytest.raises(ZeroDivisionError):
        explode()
    assert "in explode" in (small["savedir"] / "run" / "out.log").read_text()


def test_a_busy_rank_that_is_killed_hides_no_exception(tmp_path, caplog):
    def work(_):
        if os.environ["RANK"] == "0":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            (tmp_path / "is busy").touch()
            time.sleep(1000)
        wait_until((tmp_path / "is busy").exists)
        raise ZeroDivisionError("boom")

    with pytest.raises(torchbeast.CollectiveError, match="ZeroDivisionError: boom"):
        launch(work, 2, stop_seconds=0.2)
    assert "Rank 0 was killed, as it took too long to stop." in caplog.text


def swap_and_then_hang(rendezvous, folder):
    like_nccl.register()
    with collective.join(like_nccl.NAME, rendezvous) as group:
        other = 1 - group.rank
        sent = group.send(torch.tensor(group.rank), other, async_op=True)
        received = int(group.recv(torch.tensor(0), other))
        sent.wait()
    try:
        with collective.join(like_nccl.NAME, rendezvous, timeout=5) as group:
            wait_until(lambda: not group.rank or (folder / "gave up").exists())
            group.all_reduce(torch.ones(1))
    except torchbeast.CollectiveError as error:
        (folder / "gave up").touch()
        return received, str(error)


@pytest.mark.slow
def test_a_swap_does_not_deadlock_and_a_hang_is_an_error(tmp_path):
    received, errors = zip(*on_ranks(2, swap_and_then_hang, tmp_path), strict=True)
    assert received == (1, 0)
    assert all("more than --collective_timeout (5 s) late" in error for error in errors)


def test_nccl_connects_at_once_and_its_cause_is_shown(monkeypatch):
    def connect(backend, *, device_id, **_):
        raise torch.distributed.DistBackendError(
            "NCCL error in: NCCLUtils.cpp:94, invalid usage\nncclInvalidUsage: This usually...\n"
            f"Last error:\nDuplicate GPU detected on {device_id}\nException raised from create"
        )

    monkeypatch.setattr(torch.distributed, "init_process_group", connect)
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    with pytest.raises(torchbeast.CollectiveError, match=r"detected on cuda:3\). Give each learn"):
        backends.DefaultGroup(Meeting(), "nccl", torch.device("cuda:3"), 1)


def test_a_local_rank_alone_chooses_the_device(monkeypatch):
    for name, value in {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    assert find_place(torchbeast.Config()).local_rank == 1
