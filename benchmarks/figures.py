"""How repeated measurements are summed up."""

import statistics
from collections.abc import Iterable, Sequence

from benchmarks.cpu_profile import CpuSeconds
from benchmarks.runs import Rate
from torchbeast.settings.sizes import count_cores


def spread(values: Iterable[float], form: str, unit: str = "") -> str:
    """The median, and then the range."""
    values = list(values)
    return (
        f"{statistics.median(values):{form}}{unit} ({min(values):{form}} to {max(values):{form}})"
    )


def ratios(above: Iterable[float], below: Iterable[float]) -> list[float]:
    """Each within one round, since the machine's speed drifts between rounds."""
    return [a / b for a, b in zip(above, below, strict=True)]


def describe(rates: Sequence[Rate]) -> str:
    """Runs of ours, with what they chose."""
    return (
        f"{spread((rate.steps_per_second for rate in rates), ',.0f', ' steps/s')}, "
        f"policy lag {statistics.median(rate.policy_lag for rate in rates):.1f}, "
        f"envs {_each(rate.envs for rate in rates)}, "
        f"servers {_each(rate.servers for rate in rates)}"
    )


def describe_cpu(rates: Sequence[Rate]) -> str:
    """The median cost of each part of our runs."""
    costs = [[count_cores() * s / r.steps_per_second for s in r.cpu_shares] for r in rates]
    parts = zip(CpuSeconds._fields, map(statistics.median, zip(*costs, strict=True)), strict=True)
    return " + ".join(f"{name} {seconds * 1e6:.2f}" for name, seconds in parts) + " µs a step"


def _each(counts: Iterable[int]) -> str:
    return " or ".join(map(str, sorted(set(counts))))
