"""Training on a GPU: the fast paths against the plain one, and against the envs alone."""

import functools
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from benchmarks.bare import measure_bare, workload_loop
from benchmarks.figures import describe, describe_cpu, ratios, spread
from benchmarks.runs import Rate, measure_rate
from benchmarks.workloads import Workload
from torchbeast.settings.sizes import count_cores

NETWORKS = "nature", "resnet"
PATHS: dict[str, dict[str, Any]] = {
    "plain": {"cuda_graphs": "off"},
    # What polybeast does by default. `auto` would spare the update, as the loop here is our own.
    "default": {"cuda_graphs": "on"},
    "bfloat16": {"cuda_graphs": "on", "precision": "bfloat16"},
}
# Ten minutes, less the time to start and to stop.
BUDGET_SECONDS = 570.0
MAX_SECONDS = 8.0
# Plain acting chooses kernels for each size of batch that it first meets.
WARM_UP_SECONDS = 2.0


def has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def report_gpu(
    workload: Workload,
    seconds: float,
    repeats: int,
    networks: tuple[str, ...] = NETWORKS,
    paths: Mapping[str, Mapping[str, Any]] = PATHS,
    warm_up: float = WARM_UP_SECONDS,
) -> Iterator[str]:
    """Uses a GPU if there is one. Leaves out the rounds that would not fit in the budget."""
    seconds, end = min(seconds, MAX_SECONDS), time.monotonic() + BUDGET_SECONDS
    cores, make_loop = count_cores(), functools.partial(workload_loop, workload)
    alone: list[float] = []
    runs: dict[tuple[str, str], list[Rate]] = defaultdict(list)
    for _ in range(repeats):
        start = time.monotonic()
        alone.append(measure_bare(make_loop, cores, seconds))
        for network in networks:
            for path, choices in paths.items():
                settings = workload.settings | {
                    "network": network,
                    "disable_cuda": False,
                    **choices,
                }
                left = end - time.monotonic()
                rate = measure_rate(settings, seconds, warm_up=warm_up, deadline=left)
                runs[network, path].append(rate)
        if time.monotonic() - start > end - time.monotonic():
            break

    yield f"{workload.env}, {len(alone)} of {repeats} rounds of {seconds:g} s"
    yield f"  envs alone on {cores} cores: {spread(alone, ',.0f', ' steps/s')}"
    speeds = {key: [rate.steps_per_second for rate in rates] for key, rates in runs.items()}
    for network in networks:
        for path in paths:
            rates, own = runs[network, path], speeds[network, path]
            gains = ratios(own, speeds[network, "plain"])
            yield (
                f"  {network}, {path}: {spread(ratios(own, alone), '.0%')} of the envs alone, "
                f"{spread(gains, '.2f', ' times')} plain, {describe(rates)}, first update at "
                f"{spread((rate.seconds_to_first_update for rate in rates), '.1f', ' s')}"
            )
            yield f"    {describe_cpu(rates)}"
