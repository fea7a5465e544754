"""The build without gRPC C++, from an sdist."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.commands import TESTS, env_server, run


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_build_without_grpc_cpp_trains_over_grpcio(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    built = shutil.ignore_patterns(".*", "build", "*.so", "*_pb2*", "*.egg-info", "__pycache__")
    shutil.copytree(TESTS.parent, source, ignore=built)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "TORCHBEAST_NATIVE_GRPC": "OFF"}
    make_sdist = "from setuptools import build_meta; build_meta.build_sdist('dist')"
    subprocess.run([sys.executable, "-c", make_sdist], cwd=source, check=True)
    install = ["install", "--no-build-isolation", "--no-deps", "--no-index", "--target", site]
    (sdist,) = source.glob("dist/*.tar.gz")
    subprocess.run([sys.executable, "-m", "pip", *install, sdist], env=env, check=True)

    def train(native_grpc):
        flags = ["--env_servers", address, "--total_steps", 5000]
        return run(
            "polybeast",
            *flags,
            env={"PYTHONPATH": str(site), "TORCHBEAST_NATIVE_GRPC": native_grpc},
        )

    with env_server("--env", "CartPole-v1") as (address, _):
        by_default, forced = train(""), train("ON")
    assert by_default.returncode == 0, by_default.stderr
    assert "link grpcio." in by_default.stderr
    assert "built without gRPC C++" in forced.stderr
