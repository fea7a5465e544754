"""Someone else's run calls nothing of its own choosing, and a run of ours keeps no secret."""

import json
import os
import shutil
import socket
import sys

import pytest
import torch
from support import envs
from support.agents import Uniform
from support.commands import run

import torchbeast
from torchbeast.__main__ import main
from torchbeast.protocol.addresses import check_owner
from torchbeast.settings.saved_values import to_saved


@pytest.fixture
def theirs(small, tmp_path):
    """Returns a run with these saved settings, as if from a user with another home."""

    def make(**settings):
        run_dir = torchbeast.train(envs.Counter, xpid="theirs", total_steps=20, **small).run_dir
        saved, metadata = (
            torch.load(run_dir / "model.tar"),
            json.loads((run_dir / "meta.json").read_text()),
        )
        torch.save(saved | {"flags": saved["flags"] | settings}, run_dir / "model.tar")
        (run_dir / "meta.json").write_text(
            json.dumps(metadata | {"args": metadata["args"] | settings})
        )
        shutil.rmtree(tmp_path / ".config")
        return run_dir

    return make


def refusal_of(capsys, *arguments):
    with pytest.raises(SystemExit, match="2"):
        main(list(map(str, arguments)))
    return capsys.readouterr().err


@pytest.mark.parametrize(
    "name", ["os:mkdir", "CartPole-v1,posix:mkdir", "support.envs:os.mkdir", "shutil:os.mkdir"]
)
def test_a_saved_name_calls_nothing_that_is_installed(theirs, small, tmp_path, capsys, name):
    run_dir = theirs(env=name, env_kwargs={"path": str(mark := tmp_path / "mark")})
    assert f"give --env {name}" in refusal_of(capsys, "eval", run_dir)
    for settings in ({"init_from": run_dir}, {"xpid": "theirs", "total_steps": 99}):
        with pytest.raises(torchbeast.UsageError, match="code of its author's choosing"):
            torchbeast.train(**small | settings)
    assert not mark.exists()


def test_installed_code_opens_once_its_user_has_named_it(theirs, capsys):
    name = "gymnasium.envs.classic_control:CartPoleEnv"
    run_dir = theirs(env=name, num_actions=None, agent="support.agents:Uniform")
    saved = torch.load(run_dir / "model.tar")
    weights = {k: v for k, v in saved["model_state_dict"].items() if k.startswith("normalizers")}
    torch.save(
        saved | {"model_state_dict": weights | {"logits": torch.zeros(2)}}, run_dir / "model.tar"
    )
    exam = ["eval", str(run_dir), "--episodes", "1", "--num_servers", "0"]
    assert name in refusal_of(capsys, *exam)
    for flags in (["--env", name], []):
        main([*exam, *flags])
        assert "mean return" in capsys.readouterr().out


def test_the_users_own_modules_open_unasked(theirs, capsys):
    main(["eval", str(theirs()), "--episodes", "1", "--num_servers", "0"])
    assert "mean return 7" in capsys.readouterr().out


@pytest.mark.parametrize(("folder", "name"), [(".", "extra:Net"), ("..", "theirs.extra:Net")])
def test_nothing_is_imported_from_a_run_directory(theirs, monkeypatch, capsys, folder, name):
    run_dir = theirs(agent=name)
    (run_dir / "extra.py").write_text("raise SystemExit('it ran')")
    monkeypatch.chdir(run_dir / folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(torchbeast.UsageError, match="came with the run"):
        torchbeast.load(run_dir)
    for command in ("export", "eval"):
        assert f"give --agent {name}" in refusal_of(capsys, command, run_dir)


@pytest.mark.parametrize("name", ["extra:make.<partial>", "__main__:os.mkdir"])
def test_a_resume_checks_the_names_of_scripts_too(theirs, small, monkeypatch, name):
    (theirs(env=name) / "extra.py").write_text("raise SystemExit('it ran')")
    monkeypatch.chdir(small["savedir"] / "theirs")
    monkeypatch.setattr(sys.modules["__main__"], "os", os, raising=False)
    with pytest.raises(torchbeast.UsageError, match="code of its author's choosing"):
        torchbeast.train(xpid="theirs", total_steps=99, **small)


def test_a_run_that_saved_its_secret_resumes_as_the_same_task(theirs, small):
    run_dir = theirs(env="test_safe_defaults:needy", env_kwargs=SECRETS | {"length": 7})
    torchbeast.train(xpid="theirs", total_steps=60, **small)
    assert "hunter2" not in (run_dir / "meta.json").read_text()
    assert "env_kwargs" not in (run_dir / "out.log").read_text()


def test_options_go_on_with_their_secret_given_again(make_learner):
    settings = {"xpid": "run", "env_options": {"level": 0, "api_key": "hunter2"}}
    with make_learner(envs.Obedient, **settings) as learner:
        next(learner.rollouts())
        learner.env_options = {**learner.env_options, "level": 7}
    with make_learner(envs.Obedient, **settings) as learner:
        assert learner.env_options == {"level": 7, "api_key": "hunter2"}


def test_a_saved_run_sends_no_file_to_its_own_server(theirs, tmp_path, capsys):
    (token := tmp_path / "token").write_text("private")
    run_dir = theirs(env_servers=[f"unix:{tmp_path}/s"], token_file=str(token), num_servers=None)
    assert "would send the file" in refusal_of(capsys, "eval", run_dir)


SECRETS = {"client": {"API_KEY": "hunter2a", "retries": 3}, "url": "db://me:hunter2b@host/x"}


def needy(client, url, length):
    assert {"client": client, "url": url} == SECRETS
    return envs.Counter(length=length)


def test_secrets_are_in_no_file_and_are_asked_for_again(small, capsys):
    settings = small | {"xpid": "run", "total_steps": 30}
    options = {"env_kwargs": SECRETS | {"length": 4}, "env_options": {"token": "hunter2c"}}
    run_dir = torchbeast.train(needy, **options, **settings).run_dir
    again = {"client": {"API_KEY": "hunter2a"}, "url": SECRETS["url"]}
    with pytest.raises(
        torchbeast.UsageError, match=r"secret API_KEY\. Give it again: --env_kwargs"
    ):
        torchbeast.train(**settings)
    assert "secret API_KEY" in refusal_of(capsys, "eval", run_dir)
    main(["eval", str(run_dir), "--env_kwargs", json.dumps(again), "--num_servers", "0", "--json"])
    assert "hunter2" not in (said := capsys.readouterr().out)
    assert json.loads(said)["mean_return"] == 4
    result = torchbeast.train(**options | settings | {"env_kwargs": again, "total_steps": 90})
    assert result.metrics["mean_return_100"] == 4
    assert torchbeast.load(run_dir)([0] * 4) in range(3)
    assert not [it for it in run_dir.rglob("*") if it.is_file() and b"hunter2" in it.read_bytes()]


def test_an_envs_error_does_not_put_its_secret_in_the_log(small):
    def make(password):
        raise OSError(f"{password} was refused")

    def first_fails(env_index, password):
        env = envs.Counter(length=99)
        step = env.step
        env.step = lambda action: make(password) if env_index == 0 and env.t == 20 else step(action)
        return env

    settings = small | {"total_steps": 200, "env_kwargs": {"password": "hunter2"}}
    log = (torchbeast.train(first_fails, Uniform, **settings).run_dir / "out.log").read_text()
    assert "<not saved> was refused" in log
    assert "hunter2" not in log


def test_only_secrets_are_hidden():
    kept = {
        "pad_token": 0,
        "secret": 7,
        "keys": "wasd",
        "url": "http://host:80/a@b?n=1",
        "token": "",
    }
    assert to_saved(kept) == kept
    hidden = to_saved({"hf_token": "a", "Password": 1234, "urls": ["s3://b?access-key=c&n=1"]})
    assert list(hidden.values()) == ["<not saved>"] * 2 + [["s3://b?access-key=<not saved>&n=1"]]


@pytest.mark.slow
def test_weights_and_biases_gets_no_secret(run_dir):
    flags = [
        "--env",
        "runs.test_safe_defaults:needy",
        "--env_kwargs",
        json.dumps(SECRETS | {"length": 4}),
    ]
    flags += ["--wandb_project", "p", "--total_steps", 99, "--num_servers", 0, "--xpid", "run"]
    result = run("polybeast", *flags, env={"WANDB_MODE": "offline"})
    assert result.returncode == 0, result.stderr
    assert list(run_dir.rglob("*.wandb"))
    assert not [it for it in run_dir.rglob("*") if it.is_file() and b"hunter2" in it.read_bytes()]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a socket away")
def test_another_users_socket_in_a_public_folder_is_refused(make_learner, tmp_path):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path := tmp_path / "s"))
        os.chown(path, 4242, -1)
        check_owner(f"unix:{path}")
        tmp_path.chmod(0o1777)
        with pytest.raises(torchbeast.UsageError, match="belongs to another user"):
            make_learner(None, env_servers=f"unix:{path}", num_servers=None)
