"""The build without gRPC C++, from an sdist. scripts/try_installs tries the other ways."""

import os
import runpy
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from support.commands import TESTS, env_server, run

TRY_INSTALLS = runpy.run_path(str(TESTS.parent / "scripts" / "try_installs"))


def test_the_lowest_versions_are_the_lower_bounds_of_build_package_and_extras():
    pyproject = {
        "build-system": {"requires": ["cmake>=3.24", "ninja", "grpcio-tools==1.71.0"]},
        "project": {
            "dependencies": ["numpy<3, >= 1.26", "tomli; python_version>='3'"],
            "optional-dependencies": {"atari": ["ale-py[vector]>=0.12.1,<1"]},
        },
    }
    lowest = TRY_INSTALLS["lowest_versions"](pyproject)
    assert lowest == ["cmake==3.24", "numpy==1.26", "ale-py==0.12.1"]


def test_every_extra_is_tried():
    project = tomllib.loads((TESTS.parent / "pyproject.toml").read_text())["project"]
    assert TRY_INSTALLS["USES"].keys() == project["optional-dependencies"].keys()


@pytest.mark.slow
def test_a_build_without_grpc_cpp_trains_over_grpcio(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    built = shutil.ignore_patterns(".*", "build", "*.so", "*_pb2*", "*.egg-info", "__pycache__")
    shutil.copytree(TESTS.parent, source, ignore=built)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "TORCHBEAST_NATIVE_GRPC": "OFF"}
    env["CMAKE_BUILD_TYPE"] = "None"  # The optimiser would take most of the time.
    make_sdist = "from setuptools import build_meta; build_meta.build_sdist('dist')"
    subprocess.run([sys.executable, "-c", make_sdist], cwd=source, check=True)
    install = ["install", "--no-build-isolation", "--no-deps", "--no-index", "--target", site]
    (sdist,) = source.glob("dist/*.tar.gz")
    subprocess.run([sys.executable, "-m", "pip", *install, sdist], env=env, check=True)
    shipped = [f"torchbeast/{name}" for name in TRY_INSTALLS["SHIPPED"]]
    for name in [*shipped, "nest/__init__.py", "libtorchbeast/__init__.py"]:
        assert (site / name).is_file()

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
