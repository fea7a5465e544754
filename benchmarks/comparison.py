"""A workload on all sides in turn: the ceiling, ours, and any peers."""

import math
import statistics
from collections.abc import Iterator, Sequence

from benchmarks.figures import describe, describe_cpu, ratios, spread
from benchmarks.peers.install import Installed
from benchmarks.processes import MeasurementError, in_fresh_process
from benchmarks.runs import SOLVE_DEADLINE_SECONDS, Rate, measure_rate, measure_solve
from benchmarks.workloads import OWN_WORKLOADS, SOLVED_RETURN, WORKLOADS, Workload

OURS = "torchbeast"
# Our Nature CNN's heads also read the last action and reward.
_PARAMETER_TOLERANCE = 1e-4


def report_rate(
    name: str, seconds: float, repeats: int, peers: Sequence[Installed]
) -> Iterator[str]:
    workload, ceilings = WORKLOADS[name], []
    peers = [each for each in peers if name in each.peer.choices]
    sides: dict[str, list[Rate]] = {OURS: [], **{each.peer.name: [] for each in peers}}
    for _ in range(repeats):
        if workload.ceiling_inference_batch:
            ceilings.append(in_fresh_process(_measure_ceiling, workload, seconds))
        sides[OURS].append(measure_rate(workload.settings, seconds))
        for each in peers:
            sides[each.peer.name].append(each.measure_rate(name, seconds))
        check_same_network(sides)

    if ceilings:
        shares = ratios(_speeds(sides[OURS]), (ceiling[0] for ceiling in ceilings))
        ceiling, env, inference, learning = map(statistics.median, zip(*ceilings, strict=True))
        yield f"{spread(shares, '.0%', ' of the ceiling')}, {describe(sides[OURS])}"
        yield (
            f"  ceiling: {ceiling:,.0f} steps/s from env {env * 1e6:.2f} + inference "
            f"{inference * 1e6:.2f} + learning {learning * 1e6:.2f} µs a step"
        )
    else:
        yield describe(sides[OURS])
    yield f"  ours, on all cores: {describe_cpu(sides[OURS])}"
    if peers:
        yield from compare_speeds(sides)
    if name == "scalar":
        yield from compare_costs(sides)


def report_own(
    name: str, seconds: float, repeats: int, peers: Sequence[Installed]
) -> Iterator[str]:
    """A user's network, as it is written and with `static = True`, beside the stock one."""
    own = OWN_WORKLOADS[name]
    settings = WORKLOADS[own.workload].settings
    if own.options:
        options = own.options | {"separate_value": False}
        settings, peers = settings | {"network": "normed", "agent_kwargs": options}, []
    ours = {"stock": settings}
    for title, prefix in (("as written", ""), ("static", "Static")):
        agent = {
            "agent": f"benchmarks.own_networks:{prefix}{own.kind}",
            "agent_kwargs": own.options,
        }
        ours[title] = settings | agent
    sides: dict[str, list[Rate]] = {side: [] for side in (*ours, *(it.peer.name for it in peers))}
    for _ in range(repeats):
        for title, of_side in ours.items():
            sides[title].append(measure_rate(of_side, seconds))
        for each in peers:
            sides[each.peer.name].append(each.measure_rate(own.workload, seconds))
        check_same_network(sides)

    yield f"the stock network makes {describe(sides['stock'])}"
    for title in list(ours)[1:]:
        shares = ratios(_speeds(sides[title]), _speeds(sides["stock"]))
        yield f"  {title}: {spread(shares, '.0%', ' of that')}, {describe(sides[title])}"
        yield f"    on all cores: {describe_cpu(sides[title])}"
        if peers:
            theirs = {side: rates for side, rates in sides.items() if side not in ours}
            yield "  " + list(compare_speeds({OURS: sides[title]} | theirs))[-1]


def check_same_network(sides: dict[str, list[Rate]]) -> None:
    counts = {side: rates[-1].parameters for side, rates in sides.items()}
    if not math.isclose(min(counts.values()), max(counts.values()), rel_tol=_PARAMETER_TOLERANCE):
        raise MeasurementError(
            f"The sides' networks differ. They have these numbers of parameters: {counts}. "
            "Make Workload.settings and benchmarks/plain.py agree."
        )


def compare_speeds(sides: dict[str, list[Rate]]) -> Iterator[str]:
    speeds = {side: _speeds(rates) for side, rates in sides.items()}
    ours = speeds.pop(OURS)
    for side, theirs in speeds.items():
        run = sides[side][0]
        yield (
            f"  {side}: {spread(theirs, ',.0f', ' steps/s')}, envs {run.envs}, workers "
            f"{run.servers}, {run.parameters:,} parameters to our {sides[OURS][0].parameters:,}"
        )
    best = max(speeds, key=lambda side: statistics.median(speeds[side]))
    yield f"  against the best peer, {best}: {spread(ratios(ours, speeds[best]), '.2f', ' times')}"


def compare_costs(sides: dict[str, list[Rate]]) -> Iterator[str]:
    for title, field, form, unit in (
        ("memory", "megabytes", ",.0f", " MB"),
        ("first update", "seconds_to_first_update", ".1f", " s"),
    ):
        costs = {side: [getattr(rate, field) for rate in rates] for side, rates in sides.items()}
        ours = costs.pop(OURS)
        yield f"  {title}: {spread(ours, form, unit)}"
        for side, theirs in costs.items():
            ratio = spread(ratios(ours, theirs), ".2f", " of it")
            yield f"    {side}: {spread(theirs, form, unit)}; ours is {ratio}"


def report_solve_against(peers: Sequence[Installed], seeds: Sequence[int]) -> Iterator[str]:
    times: dict[str, list[float]] = {OURS: [], **{each.peer.name: [] for each in peers}}
    for seed in seeds:
        times[OURS].append(measure_solve(seed, stops_when_solved=True).seconds_to_solve)
        for each in peers:
            times[each.peer.name].append(each.seconds_to_solve(seed))
    yield f"seconds to a return of {SOLVED_RETURN}; inf is over {SOLVE_DEADLINE_SECONDS:.0f}"
    medians = {side: statistics.median(seconds) for side, seconds in times.items()}
    for side, seconds in times.items():
        yield f"  {side}: median {medians[side]:.1f} of {', '.join(f'{s:.1f}' for s in seconds)}"
    ours = medians.pop(OURS)
    best = min(medians, key=medians.__getitem__)
    yield f"  against the best peer, {best}: {ours / medians[best]:.2f} of its time"


def _speeds(rates: Sequence[Rate]) -> list[float]:
    return [rate.steps_per_second for rate in rates]


def _measure_ceiling(workload: Workload, seconds: float) -> tuple[float, ...]:
    """Keeps torch out of the caller, which would else take a share of its pages from our PSS."""
    from benchmarks.ceiling import measure_ceiling

    ceiling = measure_ceiling(workload, seconds)
    return ceiling.steps_per_second, *ceiling
