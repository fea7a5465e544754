"""What a large fleet costs its learner, beside one a tenth of the size."""

import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

import psutil

import torchbeast

STREAMS = 26, 256
ENVS_PER_STREAM = 16
_SERVERS, _BATCH_SIZE = 2, 64


class Cost(NamedTuple):
    cpu: float  # The learner's seconds a step.
    wall: float  # With the servers on the same cores.
    threads: int


def measure_scale(streams: int, seconds: float) -> Cost:
    """Trains on CartPole's vector env, over gRPC on loopback."""
    command = [sys.executable, "-m", "torchbeast.polybeast_env", "--env", "CartPole-v1"]
    command += ["--address", "127.0.0.1:0", "--num_servers", str(_SERVERS)]
    with (
        tempfile.TemporaryDirectory() as savedir,
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as servers,
    ):
        try:
            assert servers.stdout
            config = torchbeast.Config(
                env_servers=tuple(servers.stdout.readline().split()[-1] for _ in range(_SERVERS)),
                groups_per_server=streams // _SERVERS,
                num_actors=streams * ENVS_PER_STREAM,
                batch_size=_BATCH_SIZE,
                total_steps=10**12,
                savedir=savedir,
                disable_cuda=True,
            )
            with torchbeast.Learner(config=config) as learner:
                return _time(learner, seconds)
        finally:
            servers.terminate()


def _time(learner: "torchbeast.Learner", seconds: float) -> Cost:
    # Envs finish their columns in bursts, so the clocks start and stop on whole cycles of them.
    cycle = columns = steps = 0
    start, cpu_start = None, 0.0
    for rollout in learner.rollouts():
        learner.update(rollout)
        steps += int(rollout.valid.sum())
        columns += _BATCH_SIZE
        if columns // learner.config.num_actors == cycle:
            continue
        cycle += 1
        if start is None:
            steps, start, cpu_start = 0, time.monotonic(), time.process_time()
        elif (wall := time.monotonic() - start) >= seconds:
            cpu = time.process_time() - cpu_start
            return Cost(cpu / steps, wall / steps, psutil.Process().num_threads())
    raise KeyboardInterrupt
