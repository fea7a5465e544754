"""Training on a GPU: the Atari presets against the envs alone, and the tensor workload."""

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

CASES: dict[str, dict[str, Any]] = {
    "atari": {"preset": "atari"},
    "atari, no graphs": {"preset": "atari", "cuda_graphs": "off"},
    "impala": {"preset": "impala"},
    "impala, resnet": {"preset": "impala", "network": "resnet"},
}
# Ten minutes, less the tensor workload and the time to start and to stop.
BUDGET_SECONDS = 450.0
MAX_SECONDS = 8.0
# Plain acting chooses kernels for each size of batch that it first meets.
WARM_UP_SECONDS = 2.0


def has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def report_gpu(workload: Workload, seconds: float, repeats: int) -> Iterator[str]:
    from benchmarks.tensor import report_tensor  # It imports torch.

    seconds = min(seconds, MAX_SECONDS)
    yield from report_cases(workload, CASES, seconds, repeats)
    first, *others = report_tensor(seconds, repeats, "cuda")
    yield from (f"tensor: {first}", *others)


def report_cases(
    workload: Workload,
    cases: Mapping[str, Mapping[str, Any]],
    seconds: float,
    repeats: int,
    warm_up: float = WARM_UP_SECONDS,
) -> Iterator[str]:
    """On the workload's env, and any GPU. Leaves out the rounds that would pass the budget."""
    end = time.monotonic() + BUDGET_SECONDS
    cores, make_loop = count_cores(), functools.partial(workload_loop, workload)
    alone: list[float] = []
    runs: dict[str, list[Rate]] = defaultdict(list)
    for _ in range(repeats):
        start = time.monotonic()
        alone.append(measure_bare(make_loop, cores, seconds))
        for name, settings in cases.items():
            settings = {"env": workload.env, **settings}
            runs[name].append(measure_rate(settings, seconds, warm_up=warm_up))
        if time.monotonic() - start > end - time.monotonic():
            break

    yield f"{workload.env}, {len(alone)} of {repeats} rounds of {seconds:g} s"
    yield f"  envs alone on {cores} cores: {spread(alone, ',.0f', ' steps/s')}"
    for name, rates in runs.items():
        shares = ratios((rate.steps_per_second for rate in rates), alone)
        yield (
            f"  {name}: {spread(shares, '.0%')} of the envs alone, {describe(rates)}, first update "
            f"at {spread((rate.seconds_to_first_update for rate in rates), '.1f', ' s')}"
        )
        yield f"    {describe_cpu(rates)}"
