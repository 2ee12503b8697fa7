"""How time and memory grow when a job is made ten times larger."""

import functools
import resource

import numpy as np

import jaxdiscrim as jd
from experiments.benchmarks.data import make_groups
from experiments.benchmarks.harness import format_duration, time_once

COLUMNS = ["Best of three repeats", "Peak of the process", "Of which data"]


def make_clustering_job(n: int, p: int = 10):
    x = make_groups(n, p, 5)[0]
    return lambda: jd.TrimmedKMeans(5, 0.1).fit(x), x.nbytes


def make_lda_job(n: int):
    x, y = make_groups(n, 10, 5)
    return lambda: jd.LDA().fit(x, y), x.nbytes + y.nbytes


def make_multistart_job(n: int):
    x = make_groups(200_000, 30, 10)[0]
    return lambda: jd.TrimmedKMeans(10, 0.1, n_init=n).fit(x), x.nbytes


def make_monte_carlo_job(n: int):
    study = jd.Study(np.linspace(0.3, 1, 64)[:, None] * np.ones(8), np.eye(8), n0=30, n1=30)
    return lambda: jd.monte_carlo_error(study, n), 0


def make_simulation_job(n: int):
    model = jd.GaussianMixture([[-2, 0], [2, 0]])
    return lambda: jd.simulate(jd.TrimmedKMeans(2, 0.1, n_init=20), model, 100, n), 0


def make_expansion_job(n: int):
    mu = np.random.default_rng(0).uniform(0.5, 1, (n, 8))
    study = jd.Study(mu, np.eye(8), n0=100, n1=100)
    return lambda: jd.expansion_error(study), mu.nbytes


JOBS = {
    name.format(size): functools.partial(make, size)
    for name, make, usual in [
        ("Trimmed k-means, {:,} x 10", make_clustering_job, 10**6),
        ("Trimmed k-means, {:,} x 2", functools.partial(make_clustering_job, p=2), 10**6),
        ("LDA, {:,} x 10", make_lda_job, 10**6),
        ("Trimmed k-means, 200,000 x 30, k = 10, {:,} starts", make_multistart_job, 500),
        ("Monte Carlo, 64 settings, {:,} draws", make_monte_carlo_job, 10**5),
        ("Simulation, {:,} replicates", make_simulation_job, 2000),
        ("Expansion, {:,} settings", make_expansion_job, 10**6),
    ]
    for size in (usual, 10 * usual)
}


def measure_job(make) -> list[str]:
    call, n_bytes = make()
    time_once(call)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts in KiB.
    seconds = min(time_once(call).seconds for _ in range(3))
    return [format_duration(seconds), f"{peak / 1e6:,.0f} MB", f"{n_bytes / 1e6:,.0f} MB"]
