"""Measures each workload in steps a second, and as a share of the ceiling of the same run."""

import argparse
import math
import multiprocessing
import os
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

import psutil

from benchmarks.ceiling import Ceiling, measure_ceiling
from benchmarks.runs import SOLVED_RETURN, measure_rate, measure_soak, measure_solve
from benchmarks.scale import ENVS_PER_STREAM, STREAMS, measure_scale
from benchmarks.sync import NETWORKS, measure_sync
from benchmarks.workloads import WORKLOADS

T = TypeVar("T")

SOAK_STEPS = 50_000


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench", description=__doc__)
    defaults = [*WORKLOADS, "solve", "sync", "scale"]
    parser.add_argument("names", nargs="*", help=f"{', '.join(defaults)} (the default), or soak")
    parser.add_argument("--seconds", type=float, default=15, help="of each measurement [15]")
    parser.add_argument("--repeats", type=int, default=3, help="of each side, in turn [3]")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(1, 6), help="of solve [1-5]")
    parser.add_argument(
        "--deterministic", action="store_true", help="against ordinary runs instead"
    )
    parser.add_argument("--soak_env", default="ALE/Pong-v5", help="[ALE/Pong-v5]")
    flags = parser.parse_args()
    if unknown := set(flags.names) - {*defaults, "soak"}:
        parser.error(f"there is no workload {min(unknown)}; see --help")
    if flags.seconds <= 0 or flags.repeats < 1:
        parser.error("--seconds and --repeats must be above 0")

    print(f"{len(os.sched_getaffinity(0))} cores, load average {os.getloadavg()[0]:.2f}")
    for name in flags.names or defaults:
        before = psutil.cpu_times()
        if name == "solve":
            line = report_solve(flags.seeds)
        elif name == "sync":
            line = "".join(report_sync(net, flags.seconds, flags.repeats) for net in NETWORKS)
        elif name == "scale":
            line = report_scale(flags.seconds, flags.repeats)
        elif name == "soak":
            line = report_soak(flags.soak_env)
        elif flags.deterministic:
            line = report_determinism(name, flags.seconds, flags.repeats)
        else:
            line = report_rate(name, flags.seconds, flags.repeats)
        print(f"{name}: {line}{warn_of_steal(before)}", flush=True)


def warn_of_steal(before: Any) -> str:
    """A virtual machine loses time to its neighbours. Rates pay for that, and ceilings do not."""
    now = psutil.cpu_times()
    share = (now.steal - before.steal) / (sum(now) - sum(before))
    return f"\n  Not an idle machine: its host took {share:.0%} of the time." * (share > 0.02)


def report_rate(name: str, seconds: float, repeats: int) -> str:
    workload = WORKLOADS[name]
    ceilings, rates = [], []
    for _ in range(repeats):
        ceilings.append(in_fresh_process(measure_ceiling, workload, seconds))
        rates.append(in_fresh_process(measure_rate, workload, seconds))
    shares = [r.steps_per_second / c.steps_per_second for r, c in zip(rates, ceilings, strict=True)]
    rate, lag = map(statistics.median, zip(*rates, strict=True))
    parts = Ceiling(*map(statistics.median, zip(*ceilings, strict=True)))
    ceiling = statistics.median(c.steps_per_second for c in ceilings)
    return (
        f"{rate:,.0f} steps/s, {statistics.median(shares):.0%} of the ceiling "
        f"({min(shares):.0%} to {max(shares):.0%}), policy lag {lag:.1f}, "
        f"envs {workload.num_actors}, servers {workload.num_servers}; "
        f"ceiling {ceiling:,.0f} steps/s from env {parts.env * 1e6:.2f} + inference "
        f"{parts.inference * 1e6:.2f} + learning {parts.learning * 1e6:.2f} µs a step"
    )


def report_determinism(name: str, seconds: float, repeats: int) -> str:
    def rate(deterministic: bool) -> float:
        measured = in_fresh_process(measure_rate, WORKLOADS[name], seconds, deterministic)
        return measured.steps_per_second

    shares = [rate(True) / rate(False) for _ in range(repeats)]
    return (
        f"--deterministic runs at {statistics.median(shares):.0%} of the ordinary rate "
        f"({min(shares):.0%} to {max(shares):.0%})"
    )


def report_solve(seeds: list[int]) -> str:
    solves = [measure_solve(seed) for seed in seeds]
    times = [solve.seconds_to_solve for solve in solves]
    return f"median {statistics.median(times):.1f} s to a return of {SOLVED_RETURN}" + "".join(
        f"\n  seed {seed}: solved at {solve.seconds_to_solve:.1f} s, exited at "
        f"{solve.seconds_to_exit:.1f} s with a return of {solve.final_return:.1f}"
        for seed, solve in zip(seeds, solves, strict=True)
    )


def report_sync(network: str, seconds: float, repeats: int) -> str:
    runs = [measure_sync(network, seconds) for _ in range(repeats)]
    ours, ddp = ([run[side] - run["alone"] for run in runs] for side in ("ours", "ddp"))
    ratios = [a / b for a, b in zip(ours, ddp, strict=True)]
    return (
        f"\n  {network}: ours adds {statistics.median(ours) * 1e6:,.0f} µs to a pass of "
        f"{statistics.median(run['alone'] for run in runs) * 1e6:,.0f} µs, and "
        f"DistributedDataParallel {statistics.median(ddp) * 1e6:,.0f} µs: a ratio of "
        f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    )


def report_scale(seconds: float, repeats: int) -> str:
    pairs = [[in_fresh_process(measure_scale, n, seconds) for n in STREAMS] for _ in range(repeats)]
    lines = ""
    for streams, costs in zip(STREAMS, zip(*pairs, strict=True), strict=True):
        cpu, wall, threads = map(statistics.median, zip(*costs, strict=True))
        lines += (
            f"\n  {streams} streams, {streams * ENVS_PER_STREAM:,} envs: {cpu * 1e6:.1f} µs of the "
            f"learner's CPU a step, {1 / wall:,.0f} steps/s, {threads:.0f} threads"
        )
    ratios = [large.cpu / small.cpu for small, large in pairs]
    spread = f"({min(ratios):.2f} to {max(ratios):.2f})"
    return f"a ratio of {statistics.median(ratios):.2f} {spread}{lines}"


def report_soak(env: str) -> str:
    losses, megabytes = in_fresh_process(measure_soak, env, SOAK_STEPS)
    size = len(megabytes) // 4
    quarters = [statistics.median(megabytes[i * size : (i + 1) * size]) for i in range(4)]
    return (
        f"{env}, {SOAK_STEPS:,} steps: {sum(map(math.isfinite, losses))} of {len(losses)} losses "
        f"finite; median PSS by quarter {', '.join(f'{mb:.0f}' for mb in quarters)} MB"
    )


def in_fresh_process(measure: Callable[..., T], *arguments: Any) -> T:
    """So that no measurement inherits another's heap or threads."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure, *arguments).result()


if __name__ == "__main__":
    main()
