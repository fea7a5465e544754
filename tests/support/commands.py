"""Runs the installed commands as a user would."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from torchbeast import _core

TESTS = Path(__file__).parent.parent
DEADLINE = 400

needs_native_grpc = pytest.mark.skipif(
    # CI sets the variable, so there a missing native link fails.
    not hasattr(_core, "GrpcLink") and os.environ.get("TORCHBEAST_NATIVE_GRPC") != "ON",
    reason="built without gRPC C++",
)


def command(name, *arguments):
    return [str(Path(sys.executable).parent / name), *map(str, arguments)]


def run(name, *arguments, cwd=TESTS, env=None):
    return subprocess.run(
        command(name, *arguments),
        cwd=cwd,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=DEADLINE,
        check=False,
    )


@contextlib.contextmanager
def started(name, *arguments, **options):
    options = {"cwd": TESTS, "text": True, "start_new_session": True} | options
    with subprocess.Popen(command(name, *arguments), **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def env_server(*arguments):
    """Yields the address and the process of a server on a free loopback port."""
    arguments = ["--address", "127.0.0.1:0", *arguments]
    with started("polybeast_env", *arguments, stdout=subprocess.PIPE) as process:
        line = process.stdout.readline()
        assert line.startswith("Server listening on 127.0.0.1:")
        yield line.split()[-1], process


def wait_until(condition):
    deadline = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
