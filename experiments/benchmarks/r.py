"""Running R's packages as peers, and reading the data sets that they ship."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from experiments.benchmarks.harness import MissingPeer, Timed

# R times itself, so that starting it and reading the data do not count against it.
_SCRIPT = """
if (!all(sapply(c({packages}), requireNamespace, quietly = TRUE))) quit(status = 77)
x <- matrix(readBin("in", "double", {rows} * {columns}), {rows}, byrow = TRUE)
set.seed(1)
seconds <- c(); results <- NULL
while (sum(seconds) < {budget} && length(seconds) < 25) {{
  start <- Sys.time()
  fit <- suppressWarnings({{ {call} }})
  seconds <- c(seconds, as.numeric(Sys.time() - start, units = "secs"))
  results <- cbind(results, as.numeric({result}))
}}
writeBin(c(median(seconds), apply(results, 1, median)), "out")
"""


def run_r(
    packages: list[str], call: str, result: str, x: np.ndarray | None = None, budget: float = 1.0
) -> Timed:
    """The median time of `fit <- call`, given the matrix `x`, and the median numbers `result`."""
    if shutil.which("Rscript") is None:
        raise MissingPeer("Rscript")
    x = np.zeros((1, 1)) if x is None else np.asarray(x, float)
    script = _SCRIPT.format(
        packages=", ".join(f'"{package}"' for package in packages),
        rows=len(x),
        columns=x.shape[1],
        budget=budget,
        call=call,
        result=result,
    )
    with tempfile.TemporaryDirectory() as temporary_directory:
        x.tofile(Path(temporary_directory, "in"))
        Path(temporary_directory, "run.R").write_text(script)
        run = subprocess.run(
            ["Rscript", "run.R"], cwd=temporary_directory, stdout=subprocess.DEVNULL
        )
        if run.returncode == 77:
            raise MissingPeer(", ".join(packages))
        run.check_returncode()
        seconds, *numbers = np.fromfile(Path(temporary_directory, "out"))
    return Timed(seconds, np.array(numbers))


def load_r_data(package: str, name: str, columns: str) -> np.ndarray:
    """The columns of a data set, chosen by an R index such as `-1` or `1:6`."""
    call = f'data({name}, package = "{package}"); data.matrix({name}[, {columns}])'
    width, *entries = run_r([package], call, "c(ncol(fit), t(fit))", budget=1e-9).result
    return np.reshape(entries, (-1, int(width)))
