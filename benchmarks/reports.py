"""The lines of the measurements that involve no peer and no ceiling."""

import math
import statistics
from collections.abc import Iterator, Sequence

from benchmarks.figures import ratios, spread
from benchmarks.processes import in_fresh_process
from benchmarks.runs import measure_rate, measure_solve
from benchmarks.scale import ENVS_PER_STREAM, STREAMS, measure_scale
from benchmarks.soak import measure_soak
from benchmarks.workloads import SOLVED_RETURN, WORKLOADS

SOAK_STEPS = 50_000


def report_determinism(name: str, seconds: float, repeats: int) -> Iterator[str]:
    def rate(deterministic: bool) -> float:
        settings = WORKLOADS[name].settings | {"deterministic": deterministic}
        return measure_rate(settings, seconds).steps_per_second

    shares = [rate(True) / rate(False) for _ in range(repeats)]
    yield f"--deterministic runs at {spread(shares, '.0%', ' of the ordinary rate')}"


def report_solve(seeds: Sequence[int]) -> Iterator[str]:
    solves = [measure_solve(seed) for seed in seeds]
    times = [solve.seconds_to_solve for solve in solves]
    yield f"median {statistics.median(times):.1f} s to a return of {SOLVED_RETURN}"
    for seed, solve in zip(seeds, solves, strict=True):
        yield (
            f"  seed {seed}: solved at {solve.seconds_to_solve:.1f} s, exited at "
            f"{solve.seconds_to_exit:.1f} s with a return of {solve.final_return:.1f}"
        )


def report_sync(seconds: float, repeats: int) -> Iterator[str]:
    from benchmarks.sync import NETWORKS, measure_sync  # It imports torch.

    yield "against DistributedDataParallel"
    for network in NETWORKS:
        runs = [measure_sync(network, seconds) for _ in range(repeats)]
        ours, ddp = ([run[side] - run["alone"] for run in runs] for side in ("ours", "ddp"))
        yield (
            f"  {network}: ours adds {statistics.median(ours) * 1e6:,.0f} µs to a pass of "
            f"{statistics.median(run['alone'] for run in runs) * 1e6:,.0f} µs, and "
            f"DistributedDataParallel {statistics.median(ddp) * 1e6:,.0f} µs: a ratio of "
            f"{spread(ratios(ours, ddp), '.2f')}"
        )


def report_scale(seconds: float, repeats: int) -> Iterator[str]:
    pairs = [[in_fresh_process(measure_scale, n, seconds) for n in STREAMS] for _ in range(repeats)]
    yield f"a ratio of {spread((large.cpu / small.cpu for small, large in pairs), '.2f')}"
    for streams, costs in zip(STREAMS, zip(*pairs, strict=True), strict=True):
        cpu, wall, threads = map(statistics.median, zip(*costs, strict=True))
        yield (
            f"  {streams} streams, {streams * ENVS_PER_STREAM:,} envs: {cpu * 1e6:.1f} µs of the "
            f"learner's CPU a step, {1 / wall:,.0f} steps/s, {threads:.0f} threads"
        )


def report_soak(env: str) -> Iterator[str]:
    losses, megabytes = in_fresh_process(measure_soak, env, SOAK_STEPS)
    size = len(megabytes) // 4
    quarters = [statistics.median(megabytes[i * size : (i + 1) * size]) for i in range(4)]
    yield (
        f"{env}, {SOAK_STEPS:,} steps: {sum(map(math.isfinite, losses))} of {len(losses)} losses "
        f"finite; median PSS by quarter {', '.join(f'{mb:.0f}' for mb in quarters)} MB"
    )
