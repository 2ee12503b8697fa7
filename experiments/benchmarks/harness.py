"""What a benchmark case is, and how a call is timed."""

import dataclasses
import os
import platform
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import jax
import numpy as np

COLUMNS = [
    "Fastest peer",
    "Its time",
    "First call",
    "Next process",
    "Repeated",
    "Ratio",
    "Goal",
    "Result",
]
_IMPORT = "import jax, time; t = time.time(); import jaxdiscrim; print(time.time() - t)"
_R_VERSIONS = """
found <- intersect(c("tclust", "MASS", "rrcov"), rownames(installed.packages()))
cat(paste("R", getRversion()), paste(found, sapply(found, packageDescription, fields = "Version")),
    sep = ", ")
"""


@dataclasses.dataclass(frozen=True)
class Timed:
    """The result of a call that timed itself, as R does, or that was timed on part of the job."""

    seconds: float
    result: Any = None


class MissingPeer(Exception):
    """A peer is not installed, which is reported and is no error."""


@dataclasses.dataclass(frozen=True)
class Case:
    """One job, through the public call and through its peers.

    Attributes:
        ours: The call, on inputs that are already made.
        peers: The same job by name of peer. The fastest one counts. There may be none.
        target: The ratio to reach on a repeated call, if one is set.
        compare: From our result and the fastest peer's, a summary of their difference.
    """

    ours: Callable[[], Any]
    peers: dict[str, Callable[[], Any]]
    target: float | None
    compare: Callable[[Any, Any], str]


def compare_with_peers(make: Callable[[], Case]) -> list[str]:
    """One row of a table, under `COLUMNS`. `time_next_process` fills its own cell later."""
    try:
        case = make()
    except MissingPeer as missing:
        return [f"its data need {missing}, which is missing"]
    first, ours = time_once(case.ours), time_repeated(case.ours)
    times = [_format_first_call(first), "", format_duration(ours.seconds)]
    peers, notes = {}, []
    for peer, call in case.peers.items():
        try:
            peers[peer] = time_repeated(call)
        except MissingPeer:
            notes.append(f"{peer} is missing")
    if not peers:
        return ["; ".join(notes) or "none", "", *times, "", "", ""]
    peer = min(peers, key=lambda peer: peers[peer].seconds)
    ratio = float(peers[peer].seconds / ours.seconds)
    return [
        "; ".join([peer, *notes]),
        format_duration(peers[peer].seconds),
        *times,
        f"{ratio:,.0f}x" if ratio >= 10 else f"{ratio:#.2g}x",
        f"{case.target:,g}x" + " (missed)" * (ratio < case.target) if case.target else "",
        case.compare(ours.result, peers[peer].result),
    ]


def time_next_process(make: Callable[[], Case]) -> str:
    """The first call of a new process, once `compare_with_peers` has filled the disk cache."""
    return _format_first_call(time_once(make().ours))


def _format_first_call(call: Timed) -> str:
    # One step has no result, and no first call of its own.
    return "" if call.result is None else format_duration(call.seconds)


def format_max_difference(ours: Any, theirs: Any) -> str:
    return f"equal to {np.abs(np.subtract(ours, theirs)).max():.0e}"


def format_equal_fraction(ours: Any, theirs: Any) -> str:
    return f"{np.mean(ours == theirs):.2%} equal"


def extrapolate_time(call: Callable[[], Any], factor: float) -> Callable[[], Timed]:
    """A peer that loops over its items, timed on one in `factor` of them."""

    def run() -> Timed:
        part = time_once(call)
        return Timed(factor * part.seconds, part.result)

    return run


def time_once(call: Callable[[], Any]) -> Timed:
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return result if isinstance(result, Timed) else Timed(time.perf_counter() - start, result)


def time_repeated(call: Callable[[], Any], min_seconds: float = 0.5) -> Timed:
    """The median of the calls in `min_seconds`, or of nine if those take less than thrice that."""
    start, runs = time.perf_counter(), [time_once(call)]
    while time.perf_counter() - start < min_seconds * (3 if len(runs) < 9 else 1):
        runs.append(time_once(call))
    return sorted(runs, key=lambda run: run.seconds)[(len(runs) - 1) // 2]


def time_after_warmup(call: Callable[[], Any]) -> Timed:
    """`time_repeated`, after a call that compiles."""
    time_once(call)
    return time_repeated(call)


def time_per_step(fit_and_count: Callable[[int], int], repeat_count: int = 6) -> Timed:
    """The time of one step, from the fastest of several fits of 45 steps and of 5."""
    runs = [
        [time_once(lambda m=m: int(fit_and_count(m))) for m in (45, 5)] for _ in range(repeat_count)
    ]
    long, short = (min(each, key=lambda run: run.seconds) for each in zip(*runs, strict=True))
    return Timed((long.seconds - short.seconds) / (long.result - short.result))


def format_duration(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:,.{int(seconds < 100)}f} s"


def describe_machine() -> str:
    names = ("jax", "numpy", "scipy", "scikit-learn")
    versions = [f"Python {platform.python_version()}", *(f"{n} {version(n)}" for n in names)]
    if shutil.which("Rscript"):
        versions.append(_read_stdout("Rscript", "-e", _R_VERSIONS))
    return f"{os.cpu_count()} CPU cores ({platform.machine()}); {', '.join(versions)}."


def time_import() -> str:
    return format_duration(
        min(float(_read_stdout(sys.executable, "-c", _IMPORT)) for _ in range(3))
    )


def _read_stdout(*command: str) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
