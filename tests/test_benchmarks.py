"""That the benchmarks run. No speed is asserted."""

import json
import os
import re
import shutil

import pytest
from support.commands import TESTS, run

from benchmarks.ceiling import measure_ceiling
from benchmarks.learn import train
from benchmarks.learning_report import TASKS, result_path, write_report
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


@pytest.mark.slow
def test_a_learning_run_reaches_the_table_and_the_picture(tmp_path):
    shutil.copy(TESTS.parent / "docs" / "learning.md", tmp_path)
    task = next(task for task in TASKS if task.env == "HalfCheetah-v5")
    short = task._replace(env="Pendulum-v1", steps=16_000)
    result = train(short, 1, tmp_path / "runs", min(os.sched_getaffinity(0)))
    (tmp_path / "learning").mkdir()
    result_path(tmp_path, task, 1).write_text(json.dumps(result))
    write_report(tmp_path)
    page = (tmp_path / "learning.md").read_text()
    assert f"`continuous` | 3M | 1: {result['final_return']:,} |" in page
    assert "| 2,000 | no |" in page
    assert (tmp_path / "learning" / "curves.png").read_bytes().startswith(b"\x89PNG")
