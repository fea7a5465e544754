"""Learners with a disk each: the run goes on from the newest copy, whichever rank has it."""

import os
import shutil

import pytest
import torch
from support import envs
from support.checks import read_log
from support.ranks import on_ranks

import torchbeast

pytestmark = pytest.mark.slow

SMALL = {"num_servers": 0, "num_actors": 4, "batch_size": 4, "unroll_length": 5, "seed": 0}
SMALL |= {"preset": "default", "disable_cuda": True, "collective_timeout": 200}


def steps_of(run_dir):
    return [int(row["step"]) for row in read_log(run_dir)]


def play(rendezvous, folder):
    rank = int(os.environ["RANK"])

    def train(disks, total_steps, xpid="run"):
        own = {"savedir": folder / disks[rank], "total_steps": total_steps, "xpid": xpid}
        try:
            return torchbeast.train(envs.Counter, rendezvous=rendezvous, **SMALL | own).metrics
        except torchbeast.UsageError as error:
            return str(error)

    results = [
        train("ab", 100),
        train("cb", 200),  # The first host is lost, and a new one has its rank.
        train("ac", 300),  # It is back, with an old copy.
        train("dd", 100),
        train("ad", 400),
        train(["e", "/dev/null/f"], 100, None),
        train("gg", 100),
        train("hh", 200),
    ]
    os.environ["TORCHBEAST_RESTARTS"] = "1"
    return [*results, train("gh", 300)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("disks")


@pytest.fixture(scope="module")
def results(folder):
    return on_ranks(2, play, folder)[0]


def test_every_disk_gets_the_whole_run(folder, results):
    ends = [row["step"] for row in results[:3]]
    a, b, c = (folder / disk / "run" for disk in "abc")
    assert set(ends) <= set(steps_of(a))
    assert steps_of(a) == steps_of(c) == sorted(set(steps_of(a)))
    assert steps_of(b) == [step for step in steps_of(a) if step <= ends[1]]
    messages = (a / "out.log").read_text()
    assert all(f"Resuming from step {step} " in messages for step in ends[:2])
    assert messages.count("Rank 1 had the newest copy") == 2
    ours, theirs = (torch.load(run_dir / "model.tar") for run_dir in (a, c))
    for key in ("model_state_dict", "counters"):
        torch.testing.assert_close(ours[key], theirs[key], rtol=0, atol=0)
    assert not [*folder.glob("*/run/.*"), *folder.glob("*/run/logs.rolled_back.csv")]


def test_a_copy_opens_as_a_run(folder, results, tmp_path):
    shutil.copytree(folder / "b" / "run", tmp_path / "run")
    more = torchbeast.train(envs.Counter, savedir=tmp_path, xpid="run", total_steps=250)
    assert results[1]["step"] in steps_of(more.run_dir)[:-1]


def test_another_run_of_the_same_name_is_not_overwritten(folder, results):
    assert "disks hold different runs named run" in results[4]
    assert steps_of(folder / "d" / "run")[-1] == results[3]["step"]


def test_a_run_that_a_job_began_twice_goes_on_from_the_further(folder, results):
    assert results[7]["step"] in steps_of(folder / "g" / "run")[:-1]
    (aside,) = (folder / "g" / "run" / "earlier").iterdir()
    assert torch.load(aside / "model.tar")["counters"]["steps"] == results[6]["step"]


def test_a_host_that_cannot_write_still_trains(folder, results):
    assert results[5]["step"] >= 100
    assert "Rank 1 keeps no copy" in (folder / "e" / "latest" / "out.log").read_text()
