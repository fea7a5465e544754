"""That the benchmarks run. No speed is asserted."""

import re

import pytest
from support.commands import TESTS, run

from benchmarks.ceiling import measure_ceiling
from benchmarks.sync import measure_sync
from benchmarks.workloads import WORKLOADS


@pytest.mark.slow
def test_a_workload_is_reported_against_its_ceiling():
    flags = ["vector", "--seconds", 0.1, "--repeats", 1]
    result = run("python", "-m", "benchmarks", *flags, cwd=TESTS.parent)
    assert re.search(r"vector: [\d,]+ steps/s, \d+% of the ceiling.*policy lag", result.stdout)


@pytest.mark.slow
@pytest.mark.parametrize("name", WORKLOADS)
def test_every_part_of_a_ceiling_is_timed(name):
    assert min(measure_ceiling(WORKLOADS[name], seconds=0.03)) > 0


@pytest.mark.slow
def test_every_side_of_a_sync_is_timed():
    times = measure_sync("resnet", seconds=0.01)
    assert min(times["alone"], times["ours"], times["ddp"]) > 0
