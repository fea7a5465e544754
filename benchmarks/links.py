"""What the links cost: the pool alone on each of them, and training over gRPC."""

import functools
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

from benchmarks.bare import constant_loop, measure_bare
from benchmarks.figures import describe, describe_cpu, ratios, spread
from benchmarks.runs import Rate, measure_rate
from benchmarks.workloads import WORKLOADS, Workload
from torchbeast.settings.sizes import count_cores


class Link(NamedTuple):
    settings: dict[str, Any]
    environ: dict[str, str]


LINKS = {
    "shared memory": Link({}, {}),
    # ON makes a build without the native link fail, where it would fall back to grpcio.
    "native gRPC": Link({"transport": "grpc"}, {"TORCHBEAST_NATIVE_GRPC": "ON"}),
    "grpcio": Link({"transport": "grpc"}, {"TORCHBEAST_NATIVE_GRPC": "OFF"}),
    "in-process": Link({"num_servers": 0}, {}),
}


class PoolCase(NamedTuple):
    env: str
    envs_per_process: int
    shape_of: Workload  # Gives the unroll length and the batch size.
    links: tuple[str, ...] = tuple(LINKS)


POOL_CASES = {
    "free env, 16-byte observations": PoolCase(
        "benchmarks.free_envs:small", 512, WORKLOADS["scalar"]
    ),
    "free env, 4x84x84 observations": PoolCase(
        "benchmarks.free_envs:atari_sized", 64, WORKLOADS["pong"]
    ),
    "CartPole-v1, one Python env each": PoolCase(
        "CartPole-v1", 512, WORKLOADS["scalar"], ("shared memory",)
    ),
}


def report_pool(seconds: float, repeats: int) -> Iterator[str]:
    yield "a constant policy and no learning, against as many bare loops as processes step envs"
    for name, case in POOL_CASES.items():
        yield f"  {name}"
        yield from report_pool_case(case, seconds, repeats)


def report_pool_case(case: PoolCase, seconds: float, repeats: int) -> Iterator[str]:
    processes = {link: 1 if link == "in-process" else count_cores() for link in case.links}
    make_loop = functools.partial(constant_loop, case.env, case.envs_per_process)
    bare: dict[int, list[float]] = {count: [] for count in processes.values()}
    pooled: dict[str, list[Rate]] = {link: [] for link in case.links}
    for _ in range(repeats):
        for count, rates in bare.items():
            rates.append(measure_bare(make_loop, count, seconds))
        for link, runs in pooled.items():
            runs.append(_measure_pool(case, LINKS[link], processes[link], seconds))
    for link, runs in pooled.items():
        count, rates = processes[link], [run.steps_per_second for run in runs]
        added = (count / ours - count / free for ours, free in zip(rates, bare[count], strict=True))
        yield (
            f"    {link}: {spread(rates, ',.0f', ' steps/s')}, "
            f"{spread(ratios(rates, bare[count]), '.1%')} of the bare "
            f"{statistics.median(bare[count]):,.0f}; adds {statistics.median(added) * 1e6:.2f} µs "
            f"a step to each process; envs {count * case.envs_per_process}, processes {count}; "
            f"{describe_cpu(runs)}"
        )


def _measure_pool(case: PoolCase, link: Link, processes: int, seconds: float) -> Rate:
    settings = {
        "env": case.env,
        "vector_env": "off",
        "agent": "benchmarks.constant_agent:Constant",
        "unroll_length": case.shape_of.unroll_length,
        "batch_size": case.shape_of.batch_size,
        "num_actors": processes * case.envs_per_process,
        "num_servers": processes,
        "disable_cuda": True,
    }
    return measure_rate(settings | link.settings, seconds, learns=False, environ=link.environ)


def report_links(seconds: float, repeats: int) -> Iterator[str]:
    def train(workload: Workload, link: Link) -> Rate:
        settings, over_tcp = workload.settings | link.settings, "transport" in link.settings
        return measure_rate(settings, seconds, over_tcp=over_tcp, environ=link.environ)

    yield "training over native gRPC on TCP loopback, against shared memory"
    links = "native gRPC", "shared memory"
    for name in ("scalar", "pong"):
        rounds = [[train(WORKLOADS[name], LINKS[link]) for link in links] for _ in range(repeats)]
        shares = (grpc.steps_per_second / shared.steps_per_second for grpc, shared in rounds)
        yield f"  {name}: {spread(shares, '.0%')}"
        for link, rates in zip(links, zip(*rounds, strict=True), strict=True):
            yield f"    {link}: {describe(rates)}; {describe_cpu(rates)}"
