"""Time jaxdiscrim beside its peers, and print a Markdown table.

    python -m experiments.benchmarks [--match REGEX] [--output FILE]

Each case runs in a new process, so that its first call compiles from nothing.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from pathlib import Path

from experiments.benchmarks import (  # noqa: F401  (Importing a module registers its cases.)
    classification,
    clustering,
    planning,
    sensitivity,
    shapes,
    simulation,
)
from experiments.benchmarks.harness import (
    CASES,
    MissingPeer,
    describe_machine,
    duration,
    once,
    repeated,
)

# These would slow the peers down, or hide our compilation.
UNSET = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "JAX_COMPILATION_CACHE_DIR")
HEADER = ["Job", "Fastest peer", "Its time", "First call", "Repeated", "Ratio", "Goal", "Result"]


def measure(name: str) -> list[str]:
    """One row of the table."""
    case = CASES[name]()
    first, ours = once(case.ours), repeated(case.ours)
    ours_times = [duration(first.seconds), duration(ours.seconds)]
    peers, missing = {}, []
    for peer, call in case.peers.items():
        try:
            peers[peer] = repeated(call)
        except MissingPeer:
            missing.append(f"{peer} is missing")
    if not peers:
        return [name, "; ".join(missing), "", *ours_times, "", f"{case.target:g}x", ""]
    peer = min(peers, key=lambda peer: peers[peer].seconds)
    ratio = peers[peer].seconds / ours.seconds
    return [
        name,
        "; ".join([peer, *missing]),
        duration(peers[peer].seconds),
        *ours_times,
        f"{ratio:,.0f}x" if ratio >= 10 else f"{ratio:.1f}x",
        f"{case.target:,g}x" + (" (missed)" if ratio < case.target else ""),
        case.compare(ours.result, peers[peer].result),
    ]


def measure_apart(name: str) -> list[str]:
    environment = {key: value for key, value in os.environ.items() if key not in UNSET}
    command = [sys.executable, "-m", __package__, "--child", name]
    run = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(run.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--match", default="", help="run the jobs whose name matches this pattern")
    parser.add_argument("--output", type=Path, help="write the table to this file too")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        try:
            print(json.dumps(measure(arguments.child)))
        except MissingPeer as missing:
            print(json.dumps([arguments.child, f"its data need {missing}, which is missing"]))
        return

    lines = [describe_machine(), "", f"| {' | '.join(HEADER)} |", "|---" * len(HEADER) + "|"]
    print(*lines, sep="\n", flush=True)
    for name in CASES:
        if re.search(arguments.match, name):
            lines.append(f"| {' | '.join(measure_apart(name))} |")
            print(lines[-1], flush=True)
    if arguments.output:
        arguments.output.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
