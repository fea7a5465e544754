"""What the `torchbeast` command says: its help, its version, and the notes of an evaluation."""

import importlib.metadata
import json

import pytest
from support import envs
from support.commands import run
from support.serving import serving

import torchbeast
from torchbeast import _core, polybeast, polybeast_env
from torchbeast.__main__ import main


@pytest.fixture
def evaluate(capfd):
    def evaluate(run_dir, *flags):
        capfd.readouterr()
        main(["eval", str(run_dir), "--json", "--episodes", "2", *map(str, flags)])
        out, err = capfd.readouterr()
        return json.loads(out), err

    return evaluate


@pytest.mark.parametrize("command", [main, polybeast.main, polybeast_env.main])
@pytest.mark.parametrize("has_native_grpc", [False, True])
def test_the_version_names_the_links_of_the_build(capsys, monkeypatch, command, has_native_grpc):
    monkeypatch.setattr(_core, "GrpcLink", object, raising=False)
    if not has_native_grpc:
        monkeypatch.delattr(_core, "GrpcLink")
    with pytest.raises(SystemExit, match="0"):
        command(["--version"])
    version, links = capsys.readouterr().out.splitlines()
    assert version == f"torchbeast {importlib.metadata.version('torchbeast')}"
    assert links.startswith("links: shared memory")
    assert ("native gRPC" in links) == has_native_grpc


@pytest.mark.parametrize(
    ("name", "words"), [("eval", "--video [PATH]"), ("plot", "[curves.png]"), ("export", "Policy:")]
)
def test_help_waits_for_no_large_package(name, words):
    result = run("python", "-X", "importtime", "-m", "torchbeast", name, "--help")
    assert words in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert imported & {"argparse", "torch", "numpy", "matplotlib", "grpc"} == {"argparse"}


def test_a_run_from_remote_servers_says_what_it_is_scored_on(small, evaluate, capfd):
    with serving(envs.Counter) as address:
        settings = small | {"env_servers": address, "num_servers": None}
        run_dir = torchbeast.train(total_steps=10, **settings).run_dir
        assert evaluate(run_dir)[1] == ""
        with pytest.raises(SystemExit, match="2"):
            evaluate(run_dir, "--env_servers", address, "--env", "support.envs:Paying")
        assert "serves support.envs:Counter, not support.envs:Paying" in capfd.readouterr().err
        with pytest.raises(SystemExit, match="2"):
            evaluate(run_dir, "--env_kwargs", '{"length": 2}')
        assert "chooses what it runs" in capfd.readouterr().err
    score, notes = evaluate(run_dir, "--num_servers", 0, "--env_kwargs", '{"length": 2}')
    assert 'a local support.envs:Counter with --env_kwargs {"length": 2}' in notes
    assert score["mean_return"] == 2


def test_options_that_are_dropped_are_named_and_those_used_reported(small, evaluate):
    small |= {"total_steps": 10, "env_options": {"bonus": 100}}
    run_dir = torchbeast.train("support.trained:Painted", **small).run_dir
    score, notes = evaluate(run_dir, "--num_servers", 0)
    assert (score["env_options"], score["mean_return"] // 100) == ({}, 0)
    assert """give --env_options '{"bonus": 100}'""" in notes
    score, notes = evaluate(run_dir, "--num_servers", 0, "--env_options", '{"bonus": 100}')
    assert (score["env_options"], score["mean_return"] // 100, notes) == ({"bonus": 100}, 4, "")
    run_dir = torchbeast.train(
        "support.trained:Painted", eval_env_options={"bonus": 50}, **small
    ).run_dir
    assert evaluate(run_dir, "--num_servers", 0)[0]["env_options"] == {"bonus": 50}


@pytest.mark.parametrize("num_servers", [0, 1])
def test_an_env_that_prints_leaves_the_json_whole(small, evaluate, num_servers):
    run_dir = torchbeast.train(envs.Counter, total_steps=10, **small).run_dir
    flags = ["--env", "support.trained:Talkative", "--num_servers", num_servers]
    score, notes = evaluate(run_dir, *flags)
    assert score["mean_return"] == 7
    assert all(words in notes for words in ("from Python", "from the descriptor", "from C"))
