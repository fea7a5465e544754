"""Runs a function on several real processes."""

import contextlib
import os
import pickle
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

from support.commands import started
from torchbeast.collective.launch import launch


def needs_gpus(count):
    reason = "no GPU" if count == 1 else f"NCCL with {count} ranks needs a GPU for each"
    return pytest.mark.skipif(torch.cuda.device_count() < count, reason=reason)


def set_ups(*sizes_on_cpu):
    """Parameters of (backend, device, ranks)."""
    return [
        *(
            pytest.param(
                ("gloo", "cpu", size), id=f"gloo-{size}", marks=[pytest.mark.slow] * (size > 2)
            )
            for size in sizes_on_cpu
        ),
        pytest.param(("nccl", "cuda", 1), id="nccl-1", marks=needs_gpus(1)),
        pytest.param(("gloo", "cuda", 2), id="gloo-cuda-2", marks=needs_gpus(1)),
        pytest.param(("nccl", "cuda", 2), id="nccl-2", marks=needs_gpus(2)),
    ]


def on_ranks(count, function, *arguments):
    """Returns `function(rendezvous, *arguments)` of each rank."""
    with tempfile.TemporaryDirectory() as folder:

        def run(rendezvous):
            torch.set_num_threads(1)
            result = function(rendezvous, *arguments)
            Path(folder, os.environ["RANK"]).write_bytes(pickle.dumps(result))

        launch(run, count)
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(count)]


def started_by_hand(rank, size, *flags):
    """One rank of polybeast, with no launcher to watch it."""
    variables = {"RANK": str(rank), "WORLD_SIZE": str(size), "GLOO_SOCKET_IFNAME": "lo"}
    return started("polybeast", *flags, env=os.environ | variables, stderr=subprocess.PIPE)


@contextlib.contextmanager
def under_torchrun(*arguments):
    options = {"stderr": subprocess.PIPE, "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}}
    launcher = ["torchrun", "--standalone", "--local-addr=127.0.0.1"]
    with started(*launcher, *arguments, **options) as process:
        try:
            yield process
        finally:
            process.terminate()  # Unlike a kill, this reaches its ranks.
            process.wait(60)
