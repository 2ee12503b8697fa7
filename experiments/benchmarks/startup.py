"""What a script waits for, in units of the time that `import jax` takes in the same process."""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from experiments.benchmarks.harness import format_duration

COLUMNS = [
    "`import jax`",
    "First call",
    "Goal",
    "Another row count",
    "Goal",
    "Later process",
    "Goal",
]
QUICKSTART_COLUMNS = ["Its imports", "First run, after them", "Second run, after them", "Goal"]
_RUN_COUNT = 3
_ROW_COUNT_GOAL, _LATER_PROCESS_GOAL, _QUICKSTART_GOAL_SECONDS = 0.15, 1, 2

_FIT_SCRIPT = """
import time
start = time.perf_counter()
import jax
print(time.perf_counter() - start)
import numpy as np, jaxdiscrim as jd
y = np.arange(200) % 2
x = np.random.default_rng(0).normal(size=(200, 6)) + 2 * y[:, None]
for row_count in 200, 173:
    start = time.perf_counter()
    jd.{procedure}.fit(x[:row_count], y[:row_count]).predict(x[:row_count])
    print(time.perf_counter() - start)
"""
_QUICKSTART_SCRIPT = """
import contextlib, io, os, time
start = time.perf_counter()
from experiments import quickstart
imported = time.perf_counter()
with contextlib.redirect_stdout(io.StringIO()):
    quickstart.main(os.path.join(os.environ["JAXDISCRIM_CACHE_DIR"], "figure.png"))
print(imported - start, time.perf_counter() - imported)
"""


def run_twice(script: str) -> list[list[float]]:
    """The numbers that two processes print, of which the first has an empty disk cache."""
    with tempfile.TemporaryDirectory(prefix="jaxdiscrim-benchmark-") as directory:
        run_script = functools.partial(
            subprocess.check_output,
            [sys.executable, "-c", script],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"JAXDISCRIM_CACHE_DIR": directory},
        )
        return [list(map(float, run_script().split())) for _ in range(2)]


def measure_fit(job: tuple[str, float]) -> list[str]:
    procedure, first_goal = job
    runs = [run_twice(_FIT_SCRIPT.format(procedure=procedure)) for _ in range(_RUN_COUNT)]
    cells = [format_duration(statistics.median(first[0] for first, _ in runs))]
    for process, call, goal in (
        (0, 1, first_goal),
        (0, 2, _ROW_COUNT_GOAL),
        (1, 1, _LATER_PROCESS_GOAL),
    ):
        ratio = statistics.median(run[process][call] / run[process][0] for run in runs)
        cells += [f"{ratio:#.2g}", f"{goal:g}" + " (missed)" * (ratio > goal)]
    return cells


def measure_quickstart(script: str) -> list[str]:
    (_, first_seconds), (import_seconds, second_seconds) = run_twice(script)
    is_missed = second_seconds > _QUICKSTART_GOAL_SECONDS
    durations = map(format_duration, (import_seconds, first_seconds, second_seconds))
    return [*durations, f"{_QUICKSTART_GOAL_SECONDS} s" + " (missed)" * is_missed]


JOBS = {
    "Trimmed k-means": ("TrimmedKMeans(2, 0.1)", 3),
    "TCLUST": ("TClust(2, 0.1)", 4.5),
    "Robust LDA": ("RobustLDA()", 4.5),
    "LDA": ("LDA()", 1.5),
}
QUICKSTART_JOBS = {"`experiments/quickstart.py`": _QUICKSTART_SCRIPT}
