"""Check accuracy and speed on whatever device JAX finds, and print each row as it ends.

    python -m experiments.benchmarks.device [--strategies] [device.md]

PyTorch and Flash-KMeans run beside the jobs wherever they are installed.
"""

import argparse
import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Leave PyTorch some memory.

import jax

import jaxdiscrim as jd
from experiments.benchmarks.device_accuracy import CHECKS, LIMITS
from experiments.benchmarks.device_jobs import DEVICE_JOBS, ON_GPU, Job, make_host_jobs
from experiments.benchmarks.device_strategies import generate_comparisons
from experiments.benchmarks.harness import (
    MissingPeer,
    describe_machine,
    format_duration,
    time_once,
    time_repeated,
)

time_call = functools.partial(time_repeated, min_seconds=0.3)


def run_in_parallel(calls: Iterable[Callable[[], Any]]) -> None:
    """Compile every call on all cores, so that the timings that follow wait for no compiler."""
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        list(threads.map(lambda call: time_once(call).seconds, calls))


def bind_device(call: Callable[[], Any], device: Any) -> Callable[[], Any]:
    def run() -> Any:
        with jax.default_device(device), jax.default_matmul_precision("highest"):
            return call()

    return run


def format_row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def format_header(*cells: str) -> str:
    return f"\n{format_row(*cells)}\n{format_row(*['---'] * len(cells))}"


def time_job(job: Job) -> str:
    ours, references = time_call(job.ours), {}
    for name, call in job.references.items():
        with contextlib.suppress(MissingPeer):
            time_once(call)
            references[name] = time_call(call)
    times = (
        f"{name}: {format_duration(references[name].seconds) if name in references else 'missing'}"
        for name in job.references
    )
    ratio = target = result = ""
    if first := references.get(next(iter(job.references), "")):
        ratio = f"{ours.seconds / first.seconds:.3g}"
        result = job.compare(ours.result, first.result)
        if job.max_ratio and ON_GPU:
            target = f"{job.max_ratio:g}" + " (missed)" * (float(ratio) > job.max_ratio)
    return format_row(
        job.name, format_duration(ours.seconds), "; ".join(times), ratio, target, result
    )


def report_jobs() -> Iterator[str]:
    device, cpu = jax.devices()[0], jax.devices("cpu")[0]
    checks = {
        (name, dtype): functools.cache(bind_device(functools.partial(check, dtype), device))
        for dtype in LIMITS
        for name, check in CHECKS.items()
    }
    jobs = [make_job() for make_job in DEVICE_JOBS]
    host_jobs = {
        name: [call, bind_device(call, cpu), bind_device(call, device)]
        for name, call in make_host_jobs().items()
    }
    pinned = [call for calls in host_jobs.values() for call in calls[1:]]
    run_in_parallel([*(job.ours for job in jobs), *checks.values(), *pinned])

    yield format_header("Job", "Time", "References", "Over the first", "Goal", "Result")
    yield from map(time_job, jobs)
    yield format_header("Job on NumPy float64", "Default", "On the CPU", "On the device")
    for name, calls in host_jobs.items():
        time_once(calls[0])
        yield format_row(name, *(format_duration(time_call(call).seconds) for call in calls))
    yield format_header("Check", "Precision", "Relative error", "Limit", "Result")
    for (name, dtype), check in checks.items():
        error, limit = abs(check()), LIMITS[dtype]
        result = "passed" if error <= limit else "FAILED"
        yield format_row(name, dtype.__name__, f"{error:.0e}", f"{limit:.0e}", result)


def report_strategies() -> Iterator[str]:
    comparisons = list(generate_comparisons())
    device = jax.devices()[0]
    run_in_parallel(
        bind_device(call, device) for each in comparisons for call in each.calls.values()
    )
    yield format_header("Primitive", "Strategy", "Time", "Chosen")
    for name, calls, chosen in comparisons:
        for strategy, call in calls.items():
            seconds = time_repeated(bind_device(call, device), min_seconds=0.05).seconds
            yield format_row(
                name, f"`{strategy}`", format_duration(seconds), "yes" * (strategy == chosen)
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", nargs="?", default="device.md", type=Path, help="the output file")
    parser.add_argument(
        "--strategies", action="store_true", help="time each primitive's strategies"
    )
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", jd.FitWarning)
    lines = [f"Device: {jax.devices()[0].device_kind}. {describe_machine()}"]
    print(lines[0], flush=True)
    for line in report_strategies() if arguments.strategies else report_jobs():
        print(line, flush=True)
        lines.append(line)
        arguments.path.write_text("\n".join(lines) + "\n")
    sys.exit(sum("FAILED" in line for line in lines))


if __name__ == "__main__":
    main()
