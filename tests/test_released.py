"""Run directories that releases wrote. They must open for good, so never write one again."""

import csv
import json
import shutil

import pytest
import torch
from support.commands import TESTS

import torchbeast
from torchbeast.__main__ import main
from torchbeast.runs import checkpoints, metadata

RELEASED = TESTS / "released"


@pytest.fixture(params=sorted(path.name for path in RELEASED.iterdir()))
def release(request):
    return RELEASED / request.param


@pytest.fixture
def old_run(release, tmp_path):
    return shutil.copytree(release / "cartpole", tmp_path / "runs" / "cartpole")


def rows_of(run_dir):
    names = (run_dir / "fields.csv").read_text().splitlines()[-1].split(",")
    return list(csv.DictReader((run_dir / "logs.csv").read_text().splitlines()[1:], names))


def test_a_run_of_the_current_formats_is_kept():
    def formats(run_dir):
        files = torch.load(run_dir / "model.tar"), json.loads((run_dir / "meta.json").read_text())
        return [file["format_version"] for file in files]

    kept = list(map(formats, RELEASED.glob("*/cartpole")))
    assert [checkpoints.FORMAT_VERSION, metadata.FORMAT_VERSION] in kept


def test_its_policy_acts_as_it_did(release, old_run):
    played = json.loads((release / "episode.json").read_text())
    policy = torchbeast.load(old_run, greedy=True)
    assert [policy(seen) for seen in played["observations"]] == played["actions"]


@pytest.mark.parametrize("name", ["model.tar", "best.tar"])
def test_it_is_scored(old_run, capsys, name):
    main(["eval", str(old_run / name), "--json", "--episodes", "8", "--num_servers", "0"])
    assert json.loads(capsys.readouterr().out)["mean_return"] > 100


def test_it_is_plotted_and_exported(old_run):
    main(["plot", str(old_run), "--output", str(old_run / "curves.svg")])
    assert "CartPole-v1" in (old_run / "curves.svg").read_text()
    main(["export", str(old_run)])
    assert torch.export.load(old_run / "model.pt2").state_dict


def test_it_resumes_with_its_settings_counts_optimiser_and_log(old_run):
    before, saved = rows_of(old_run), torch.load(old_run / "model.tar")
    total_steps = saved["counters"]["steps"] + 2000
    result = torchbeast.train(savedir=old_run.parent, xpid=old_run.name, total_steps=total_steps)
    after, again = rows_of(old_run), torch.load(old_run / "model.tar")
    assert result.agent.config.use_lstm
    assert len(after) > len(before)
    for old, new in zip(before, after, strict=False):
        assert all(new[name] == value for name, value in old.items())
    assert int(after[len(before)]["step"]) > int(before[-1]["step"])
    assert result.metrics["mean_return_100"] > 100
    assert again["optimizer_state_dict"]["state"][0]["step"] == result.metrics["updates"]
    assert result.metrics["updates"] > saved["stats"]["updates"]


def test_it_starts_another_run(old_run, make_learner):
    saved = torch.load(old_run / "model.tar")
    names = "agent_kwargs", "use_lstm", "normalize_observations", "normalize_returns"
    settings = {name: saved["flags"][name] for name in names}
    with make_learner("CartPole-v1", init_from=old_run, **settings) as learner:
        weights = learner.agent.policy.weight
        assert torch.equal(weights, saved["model_state_dict"]["policy.weight"])
