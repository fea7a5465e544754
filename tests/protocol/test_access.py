"""Tokens and TLS, on both gRPC links."""

import subprocess

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from support import envs
from support.agents import Uniform
from support.checks import assert_exact, take
from support.commands import env_server, needs_native_grpc, run
from support.serving import serving

import torchbeast
from torchbeast.fleet import dialing
from torchbeast.protocol import batched_env_pb2 as wire
from torchbeast.protocol.access import read_access
from torchbeast.protocol.addresses import is_private
from torchbeast.settings.config import ServerConfig

SECRET = "open-sesame-0123"


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """As docs/fleet.md makes them, and a stranger's."""
    folder = tmp_path_factory.mktemp("keys")

    def make(name, *more):
        subprocess.run(
            f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 9 "
            f"-subj /CN={name} -keyout {name}.key -out {name}.pem".split()
            + list(more),
            cwd=folder,
            check=True,
            capture_output=True,
        )

    make("ca"), make("stranger")
    for name, host in [
        ("server", "IP:127.0.0.1"),
        ("elsewhere", "DNS:other"),
        ("learner", "DNS:l"),
    ]:
        make(name, "-CA", "ca.pem", "-CAkey", "ca.key", "-addext", f"subjectAltName={host}")
    (folder / "token").write_text(SECRET)
    (folder / "wrong").write_text(SECRET[:-1])
    for name in ("token", "ca.pem", "learner.pem", "learner.key"):
        text = (folder / name).read_text().replace("\n", "\r\n")
        (folder / f"windows-{name}").write_bytes(f"\ufeff{text}\r\n\r\n".encode())
    return folder


@pytest.fixture
def files(keys):
    return lambda names: {flag: str(keys / name) for flag, name in names.items()}


@pytest.fixture(params=[pytest.param("ON", marks=needs_native_grpc), "OFF"])
def link(request, monkeypatch):
    monkeypatch.setenv("TORCHBEAST_NATIVE_GRPC", request.param)
    return {"ON": "native gRPC", "OFF": "grpcio"}[request.param]


def pair(name):
    return {"tls_cert": f"{name}.pem", "tls_key": f"{name}.key"}


TOKEN, TRUST = {"token_file": "token"}, {"tls_ca": "ca.pem"}
MUTUAL = pair("server") | TRUST


@pytest.mark.parametrize(
    ("server", "learner"),
    [
        (TOKEN, TOKEN),
        (pair("server"), TRUST),
        (MUTUAL | TOKEN, {k: f"windows-{v}" for k, v in (pair("learner") | TRUST | TOKEN).items()}),
    ],
    ids=["token", "tls", "all"],
)
def test_a_learner_with_the_right_files_gets_envs(make_learner, link, files, server, learner):
    access = read_access(ServerConfig(**files(server)), is_server=True)
    with (
        serving(envs.Counter, access=access) as address,
        make_learner(None, Uniform, env_servers=address, num_servers=None, **files(learner)) as run,
    ):
        assert_exact(take(run, 5))
    assert f"link {link}." in (run.run_dir / "out.log").read_text()
    secrets = [SECRET.encode(), b"PRIVATE KEY"]
    assert not any(s in path.read_bytes() for path in run.run_dir.rglob("*.*") for s in secrets)


WRONG = [
    (TOKEN, {}, "token is missing"),
    (TOKEN, {"token_file": "wrong"}, "token is wrong"),
    (pair("server"), {}, "--tls_ca"),
    (pair("server"), {"tls_ca": "stranger.pem"}, "--tls_ca"),
    (pair("elsewhere"), TRUST, "--tls_ca"),
    ({}, TRUST, "--tls_ca"),
    (MUTUAL, TRUST, "--tls_cert"),
    (MUTUAL, TRUST | pair("stranger"), "--tls_cert"),
]


@pytest.mark.parametrize(("server", "learner", "words"), WRONG)
def test_a_learner_with_wrong_files_is_told_so(make_learner, files, server, learner, words):
    access = read_access(ServerConfig(**files(server)), is_server=True)
    with (
        serving(envs.Counter, access=access) as address,
        pytest.raises(torchbeast.UsageError, match=words) as caught,
    ):
        make_learner(
            None, env_servers=address, num_servers=None, connect_timeout=2, **files(learner)
        )
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(("server", "learner", "words"), WRONG)
def test_a_link_with_wrong_files_gets_no_env(
    make_learner, monkeypatch, link, files, server, learner, words
):
    async def pretend(*_):
        return wire.Description(env="Any")

    # A client need not ask first, so the stream itself must be guarded.
    monkeypatch.setattr(dialing.Dialer, "describe", pretend)
    monkeypatch.setattr("torchbeast.fleet.supervisor.MAX_FAULTS_IN_A_ROW", 1)
    built, access = [], read_access(ServerConfig(**files(server)), is_server=True)
    with (
        serving(lambda: built.append(1), access=access) as address,
        pytest.raises(torchbeast.EnvError, match="the stream ended"),
    ):
        make_learner(None, env_servers=address, num_servers=None, **files(learner))
    assert not built


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ({"tls_cert": "server.pem"}, "go together"),
        (TRUST, "Add --tls_cert"),
        (pair("server") | {"tls_key": "ca.key"}, "is not the unencrypted PEM key of"),
        (pair("server") | {"tls_cert": "token"}, "holds no PEM certificate"),
        ({"token_file": "ca.pem"}, "must hold one word"),
        ({"token_file": "absent"}, "No such file"),
    ],
)
def test_bad_files_are_named(files, names, words):
    with pytest.raises(torchbeast.UsageError, match=words):
        read_access(ServerConfig(**files(names)), is_server=True)


def test_the_command_guards_every_process_but_not_its_health_check(make_learner, keys):
    flags = ["--env", "CartPole-v1", "--num_servers", 2, "--token_file", keys / "token"]
    with env_server(*flags) as (first, process):
        for address in (first, process.stdout.readline().split()[-1]):
            with pytest.raises(torchbeast.UsageError, match="token is missing"):
                make_learner(None, env_servers=address, num_servers=None)
        with grpc.insecure_channel(first, [("grpc.enable_http_proxy", 0)]) as channel:
            check = health_pb2_grpc.HealthStub(channel).Check
            assert check(health_pb2.HealthCheckRequest(), timeout=60).status == 1


def test_an_open_server_takes_a_flag():
    result = run("polybeast_env", "--env", "CartPole-v1", "--address", "0.0.0.0:0")
    assert (result.returncode, result.stdout) == (2, "")
    assert "--insecure" in result.stderr
    assert is_private(ServerConfig().pipes_basename)
    assert all(map(is_private, ["localhost:1", "[::1]:1", "127.3.2.1:1", "unix:/a:1"]))
    assert not any(map(is_private, ["[::]:1", "192.0.2.1:1", "localhost.example:1", "0:1"]))


def test_tls_alone_does_not_keep_strangers_out(files):
    flags = [f"--{flag}={path}" for flag, path in files(pair("server")).items()]
    result = run("polybeast_env", "--env", "CartPole-v1", "--address", "0.0.0.0:0", *flags)
    assert (result.returncode, result.stdout) == (2, "")
    assert "--insecure" in result.stderr


@pytest.mark.parametrize("key", ["Ed25519", "P-521", "P-384", "rsa:2048"])
def test_a_key_works_or_is_refused_by_name(make_learner, tmp_path, link, key):
    kind = f"ec -pkeyopt ec_paramgen_curve:{key}" if key.startswith("P-") else key
    new = f"openssl req -x509 -newkey {kind} -noenc -subj /CN=s -keyout s.key -out s.pem"
    new += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(new.split(), cwd=tmp_path, check=True, capture_output=True)
    server = ServerConfig(tls_cert=tmp_path / "s.pem", tls_key=tmp_path / "s.key")
    if key in ("Ed25519", "P-521"):
        with pytest.raises(torchbeast.UsageError, match=f"{key}, which gRPC cannot use"):
            read_access(server, is_server=True)
        return
    with serving(envs.Counter, access=read_access(server, is_server=True)) as address:
        settings = {"env_servers": address, "num_servers": None, "tls_ca": server.tls_cert}
        with make_learner(None, Uniform, **settings) as learner:
            assert_exact(take(learner, 1))
