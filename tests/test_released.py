"""What releases wrote and spoke. It must work for good, so never write these files again."""

import csv
import json
import shutil

import numpy as np
import pytest
import torch
from google.protobuf import descriptor_pb2
from support.board import Board
from support.commands import TESTS
from support.games import Luck

import torchbeast
from torchbeast.__main__ import main
from torchbeast.protocol import batched_env_pb2 as wire
from torchbeast.runs import checkpoints, metadata

RELEASED = TESTS / "released"


@pytest.fixture(params=sorted(path.parent.name for path in RELEASED.glob("*/cartpole")))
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

    kept = list(map(formats, (it.parent for it in RELEASED.glob("*/*/model.tar"))))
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


def agent_of(checkpoint, shapes, folder):
    """Its weights would take megabytes, so they come from a stream that NumPy never changes."""
    random, weights = np.random.RandomState(0), dict(checkpoint["model_state_dict"])
    for name, shape in shapes.items():
        values = random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]) if shape[1:] else 9)
        weights[name] = torch.tensor(values, dtype=torch.float32)
    torch.save(checkpoint | {"model_state_dict": weights}, folder / "model.tar")
    return torchbeast.load(folder / "model.tar").agent


def answers_of(agent, steps, action):
    output, _ = agent(torchbeast.Step(**steps), agent.initial_state(1))
    return [output.value, output.policy.log_prob(action), output.policy.entropy()]


def test_its_stock_networks_compute_what_they_did(release, tmp_path):
    """A checkpoint names neither the network that `auto` chose, nor its default arguments."""
    cases = torch.load(release / "networks.tar")
    ours = {
        name: answers_of(agent_of(case["checkpoint"], case["shapes"], tmp_path), *case["inputs"])
        for name, case in cases.items()
    }
    assert ours.keys() >= {"mlp", "continuous", "conv", "nature", "resnet", "nested"}
    expected = {name: case["answers"] for name, case in cases.items()}
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-4)


def wire_names(file):
    """Each method and field, with all that a peer relies on."""
    for service in file.service:
        yield from (f"{file.package}.{service.name}\n{method}" for method in service.method)
    messages = [(file.package, message) for message in file.message_type]
    for parent, message in messages:
        messages += [(f"{parent}.{message.name}", inner) for inner in message.nested_type]
        for field in message.field:
            kind = field.label, field.type, field.type_name
            yield f"{parent}.{message.name}.{field.name} = {field.number} {kind}"


def test_its_peers_are_still_understood(release):
    old, new = descriptor_pb2.FileDescriptorProto(), descriptor_pb2.FileDescriptorProto()
    old.ParseFromString((release / "batched_env.bin").read_bytes())
    wire.DESCRIPTOR.CopyToProto(new)
    assert any("Space.Box.dtype = 1" in name for name in wire_names(old))
    assert set(wire_names(old)) <= set(wire_names(new))


def test_an_agent_on_a_board_that_was_read_the_wrong_way_round_plays_and_resumes(tmp_path):
    run_dir = shutil.copytree(RELEASED / "1" / "board", tmp_path / "board")
    played = json.loads((RELEASED / "1" / "board.json").read_text())
    policy, boards = (
        torchbeast.load(run_dir, greedy=True),
        [Board().reset(seed=n)[0] for n in range(20)],
    )
    assert list(map(policy, boards)) == played["actions"]
    features = policy.agent.torso(torch.tensor(np.stack(boards))[None])
    assert features.sum(-1)[0].tolist() == pytest.approx(played["values"], abs=1e-4)
    for settings in (
        {"xpid": "board", "total_steps": 13_000},
        {"init_from": run_dir, "total_steps": 99},
    ):
        result = torchbeast.train(
            savedir=tmp_path, **{"num_servers": 0, "learning_rate": 1e-5} | settings
        )
        assert result.agent.torso.leaves[0].convs[0].in_channels == 3
        assert result.metrics["mean_return_100"] > 0.9


def test_a_run_with_players_plays_as_it_did_and_resumes_with_its_snapshots(tmp_path):
    run_dir = shutil.copytree(RELEASED / "2" / "luck", tmp_path / "luck")
    for checkpoint in (run_dir, max((run_dir / "snapshots").iterdir())):
        policy = torchbeast.load(checkpoint, policy="right", greedy=True)
        assert [policy(sign) for sign in ([0, 1], [1, 0])] == [0, 1]
    before = torch.load(run_dir / "model.tar")
    steps = before["counters"]["steps"] + 1
    result = torchbeast.train(Luck, savedir=tmp_path, xpid="luck", total_steps=steps, num_servers=0)
    after = torch.load(run_dir / "model.tar")
    assert set(result.agent) == {"left", "right"}
    assert after["league"]["snapshots"][0][:2] == before["league"]["snapshots"][0][:2]
    assert "missing" not in (run_dir / "out.log").read_text()
    rollouts = (sum(it["rollouts"] for it in each["policies"].values()) for each in (after, before))
    assert next(rollouts) == next(rollouts) + 1


def test_a_run_with_named_optimizers_resumes_with_them_and_its_replay(tmp_path):
    run_dir = shutil.copytree(RELEASED / "2" / "sac", tmp_path / "sac")
    config = torchbeast.Config(savedir=tmp_path, xpid="sac", total_steps=1000, disable_cuda=True)
    with torchbeast.Learner(config=config) as learner:
        learner.save()
    before, after = (torch.load(at / "model.tar") for at in (RELEASED / "2" / "sac", run_dir))
    assert len(before["optimizers"]) > 1
    for name, saved in before["optimizers"].items():
        states = (it["optimizer_state_dict"]["state"] for it in (saved, after["optimizers"][name]))
        torch.testing.assert_close(*states, rtol=0, atol=0)
    before, after = (torch.load(at / "replay-0.tar") for at in (RELEASED / "2" / "sac", run_dir))
    leaves = (it["replays"]["replay"]["leaves"] for it in (before, after))
    torch.testing.assert_close(*leaves, rtol=0, atol=0)
    assert "WARNING" not in (run_dir / "out.log").read_text()
