"""Time jaxdiscrim beside its peers, and print the tables of `docs/performance.md`.

    python -m experiments.benchmarks [--match REGEX]

Each job runs in a new process with an empty disk cache, so that its first call compiles. A second
process then makes its own first call with that cache.
"""

import argparse
import os
import re
import tempfile
from collections.abc import Callable
from concurrent.futures import Executor, ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

from experiments.benchmarks import (
    classification,
    clustering,
    growth,
    interfaces,
    planning,
    resampling,
    scatter,
    sensitivity,
    shapes,
    startup,
)
from experiments.benchmarks.harness import (
    COLUMNS,
    compare_with_peers,
    describe_machine,
    time_import,
    time_next_process,
)

# These would slow the peers down, or hide our compilation.
VARIABLES_TO_UNSET = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "JAX_COMPILATION_CACHE_DIR")
SECTIONS = {
    "A first fit and prediction": (startup.JOBS, startup.COLUMNS, startup.measure_fit),
    "A whole script": (
        startup.QUICKSTART_JOBS,
        startup.QUICKSTART_COLUMNS,
        startup.measure_quickstart,
    ),
    "Clustering": (clustering.JOBS, COLUMNS, compare_with_peers),
    "Classification": (classification.JOBS, COLUMNS, compare_with_peers),
    "Robust scatter": (scatter.JOBS, COLUMNS, compare_with_peers),
    "Error rates and influence": (sensitivity.JOBS, COLUMNS, compare_with_peers),
    "Simulation and refits": (resampling.JOBS, COLUMNS, compare_with_peers),
    "Planning": (planning.JOBS, COLUMNS, compare_with_peers),
    "Awkward shapes": (shapes.JOBS, COLUMNS, compare_with_peers),
    "Interfaces": (interfaces.JOBS, COLUMNS, compare_with_peers),
    "Growth": (growth.JOBS, growth.COLUMNS, growth.measure_job),
}


def run_job(section: str, name: str, measure: Callable[[Any], Any], cache_directory: str) -> Any:
    os.environ["JAXDISCRIM_CACHE_DIR"] = cache_directory
    return measure(SECTIONS[section][0][name])


def measure_row(pool: Executor, section: str, name: str) -> list[str]:
    """Measure one job. `pool` must start a new process for each task."""
    _, columns, measure = SECTIONS[section]
    with tempfile.TemporaryDirectory(prefix="jaxdiscrim-benchmark-") as directory:
        cells = pool.submit(run_job, section, name, measure, directory).result()
        if "Next process" in columns and len(cells) == len(columns):  # Else its data are missing.
            task = pool.submit(run_job, section, name, time_next_process, directory)
            cells[columns.index("Next process")] = task.result()
    return cells


def print_row(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--match", default="", help="run the jobs or sections that match this")
    pattern = re.compile(parser.parse_args().match)
    for variable in VARIABLES_TO_UNSET:
        os.environ.pop(variable, None)

    print(f"{describe_machine()} `import jaxdiscrim` adds {time_import()} to `import jax`.")
    # The server has imported everything but run nothing, which saves each job a few seconds.
    context = get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for section, (jobs, columns, _) in SECTIONS.items():
            if names := [name for name in jobs if pattern.search(f"{section}: {name}")]:
                print(f"\n### {section}\n")
                print_row(["Job", *columns])
                print_row(["---"] * (len(columns) + 1))
            for name in names:
                print_row([name, *measure_row(pool, section, name)])
