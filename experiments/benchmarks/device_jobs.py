"""The jobs of the device benchmark. Without a GPU they shrink, so that the command still runs."""

import dataclasses
import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxdiscrim as jd
from experiments.benchmarks.data import make_groups, make_normal_classes
from experiments.benchmarks.harness import MissingPeer, extrapolate_time, time_per_step

ON_GPU = jax.default_backend() == "gpu"
READ, TORCH, FLASH = "Reading the data", "PyTorch", "Flash-KMeans"
MEANS = np.float32([[-1, 0], [1, 0]])


@dataclasses.dataclass(frozen=True)
class Job:
    """A call on float32 data that are on the device already.

    Attributes:
        references: Other calls to time, by name.
        max_ratio: The target for our time over that of the first reference.
        compare: From our result and the first reference's, a summary of their difference.
    """

    name: str
    ours: Callable[[], Any]
    references: dict[str, Callable[[], Any]] = dataclasses.field(default_factory=dict)
    max_ratio: float | None = None
    compare: Callable[[Any, Any], str] = lambda ours, theirs: ""


def scale_count(count: float) -> int:
    return int(count if ON_GPU else count / 200)


def load_baselines(peer: str = "torch") -> Any:
    if not importlib.util.find_spec(peer) or (peer != "torch" and not ON_GPU):
        raise MissingPeer(peer)
    return importlib.import_module("experiments.benchmarks.torch_baselines")


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def draw_groups(n: int, p: int, k: int, outliers: float = 0) -> tuple[jax.Array, jax.Array]:
    """As `data.make_groups`, but on the device, with centres about 8 apart. One group is noise."""
    keys = jax.random.split(jax.random.key(0), 4)
    centers = jax.random.normal(keys[0], (k, p)) * (32 / p) ** 0.5 * (k > 1)
    labels = jax.random.randint(keys[1], (n,), 0, k)
    x = centers[labels] + jax.random.normal(keys[2], (n, p))
    count = round(n * outliers)
    return x.at[:count].set(jax.random.uniform(keys[3], (count, p), minval=-12, maxval=12)), labels


def make_read(x: jax.Array) -> dict[str, Callable[[], Any]]:
    return {READ: lambda: jnp.sum(x)}


def make_narrow_step() -> Job:
    x = draw_groups(n := scale_count(1e8), 10, 1)[0]
    init = np.asarray(x[:5])

    def run_steps(count: int) -> int:
        return int(jd.TrimmedKMeans(5, 0.1, init=init, max_iter=count, tol=0).fit(x).n_iter)

    def time_torch() -> Any:
        baselines = load_baselines()
        rows = baselines.to_tensor(x)
        return time_per_step(
            lambda count: baselines.run_steps(rows, rows[:5], n * 9 // 10, count), 1
        )

    references = make_read(x) | {TORCH: time_torch}
    return Job(f"One step, {n:,} x 10, k = 5", lambda: time_per_step(run_steps, 2), references, 4)


def make_wide_steps() -> Job:
    x = draw_groups(n := scale_count(1e6), 256, 1)[0]
    procedure = jd.TrimmedKMeans(256, 0.1, init=np.asarray(x[:256]), max_iter=10, tol=0)

    def run_torch() -> int:
        rows = load_baselines().to_tensor(x)
        return load_baselines().run_steps(rows, rows[:256], n * 9 // 10, 10)

    peers = {FLASH: lambda: load_baselines("flash_kmeans").run_flash_steps(x, 256, 10)}
    references = peers | {TORCH: run_torch} | make_read(x)
    return Job(f"10 steps, {n:,} x 256, k = 256", lambda: procedure.fit(x), references, 2)


def make_wide_fit() -> Job:
    x = draw_groups(n := scale_count(1e6), 128, 100)[0]
    return Job(
        f"Whole fit, {n:,} x 128, k = 100, alpha = 0",
        lambda: jd.TrimmedKMeans(100, 0).fit(x),
        {f"{FLASH}, 10 starts": lambda: load_baselines("flash_kmeans").fit_flash(x, 100, 10)},
        1 / 2,
        lambda fit, inertia: f"inertia {fit.inertia / inertia:.4f} of theirs",
    )


def make_fit(procedure: jd.Procedure, n: float, p: int, max_ratio: float | None = None) -> Job:
    x, y = draw_groups(n := scale_count(n), p, 5, 0 if procedure.supervised else 0.05)
    name = f"`{type(procedure).__name__}`, {n:,} x {p}, 5 groups"
    return Job(name, lambda: procedure.fit(x, y), make_read(x), max_ratio)


def make_simulation(procedure: jd.Procedure, n: int, count: int) -> Callable[[], Any]:
    model = jd.GaussianMixture(jnp.asarray(MEANS), variances=1.0)
    return lambda: jd.simulate(procedure, model, n, count)


def make_cluster_simulation() -> Job:
    count = scale_count(1e5)

    def run_torch() -> float:
        return load_baselines().simulate_mean_error(
            load_baselines().to_tensor(MEANS), 100, 90, count, 20
        )

    return Job(
        f"`simulate` trimmed 2-means, {count:,} x (100 x 2), 20 starts",
        make_simulation(jd.TrimmedKMeans(2, 0.1, n_init=20), 100, count),
        {TORCH: run_torch},
        1 / 2,
        lambda ours, theirs: f"error {ours.mean:.4f} against {theirs:.4f}",
    )


def make_lda_simulation() -> Job:
    count = scale_count(1e6)
    tenth = extrapolate_time(make_simulation(jd.LDA(), 100, count // 10), 10)
    name = f"`simulate` LDA, {count:,} x (100 x 2)"
    return Job(name, make_simulation(jd.LDA(), 100, count), {"10 runs of a tenth": tenth}, 1.1)


def make_tclust_simulation() -> Job:
    count = scale_count(1e4)
    name = f"`simulate` TCLUST, {count:,} x (200 x 2)"
    return Job(name, make_simulation(jd.TClust(2, 0.1), 200, count))


def make_monte_carlo() -> Job:
    mu = draw_groups(scale_count(8192), 8, 1)[0]
    study = jd.Study(mu, np.eye(8, dtype=np.float32), n0=20, n1=20)
    return Job(
        f"Monte Carlo, {len(mu):,} settings x 20,000 draws",
        lambda: jd.monte_carlo_error(study, 20_000),
        {
            TORCH: lambda: load_baselines().estimate_monte_carlo_errors(
                load_baselines().to_tensor(mu), 20, 20_000
            )
        },
        1 / 4,
    )


def make_bootstrap() -> Job:
    x, count = draw_groups(500, 3, 3, 0.05)[0], scale_count(5000)
    return Job(
        f"`bootstrap` of trimmed k-means, {count:,} x (500 x 3)",
        lambda: jd.bootstrap(jd.TrimmedKMeans(3, 0.1), x, n_replicates=count),
    )


def make_folds() -> Job:
    x, y = draw_groups(n := scale_count(2e4), 10, 3)
    name = f"100 folds of `Logistic`, {n:,} x 10"
    return Job(name, lambda: jd.cross_validate(jd.Logistic(), x, y, folds=100))


def make_influence() -> Job:
    points = draw_groups(n := scale_count(1e7), 1, 1)[0]
    model = jd.GaussianMixture(np.float32([-1.5, 1.5]), priors=np.float32([0.3, 0.7]))
    procedure = jd.TrimmedKMeans(2, 0.05)
    return Job(f"`influence` at {n:,} points", lambda: jd.influence(procedure, model, points))


DEVICE_JOBS: list[Callable[[], Job]] = [
    make_narrow_step,
    make_wide_steps,
    make_wide_fit,
    lambda: make_fit(jd.LDA(), 3e7, 30, 10),
    make_cluster_simulation,
    make_lda_simulation,
    make_monte_carlo,
    lambda: make_fit(jd.TrimmedKMeans(5, 0.1), 1e8, 10),
    lambda: make_fit(jd.TClust(5, 0.1), 1e7, 10),
    lambda: make_fit(jd.Logistic(), 1e7, 30),
    lambda: make_fit(jd.RobustLDA(), 1e7, 10),
    make_tclust_simulation,
    make_bootstrap,
    make_folds,
    make_influence,
]


def make_host_jobs() -> dict[str, Callable[[], Any]]:
    """Calls on float64 NumPy arrays, for which the library chooses the device."""
    n, bind = scale_count(1e6), functools.partial
    x, y = make_normal_classes(n, 30, 5)
    rows, lda = make_groups(n, 10, 5)[0], jd.LDA().fit(x[:2000], y[:2000])
    clusters, model = jd.TrimmedKMeans(5, 0.1).fit(rows[-2000:]), jd.GaussianMixture([-1, 1])
    shapes = [(200, 6, 2), (5000, 1, 4), (20_000, 10, 5), (n, 10, 5), (n // 10, 64, 40)]
    return {
        "LDA, 150 x 4": bind(jd.LDA().fit, *make_normal_classes(150, 4, 3)),
        "10 folds of LDA, 300 x 5": bind(
            jd.cross_validate, jd.LDA(), *make_normal_classes(300, 5, 2)
        ),
        **{
            f"Trimmed k-means, {m:,} x {p}, k = {k}": bind(
                jd.TrimmedKMeans(k, 0.1).fit, make_groups(m, p, k)[0]
            )
            for m, p, k in shapes
        },
        f"LDA, {n:,} x 30": bind(jd.LDA().fit, x, y),
        f"LDA `predict`, {n:,} x 30": bind(lda.predict, x),
        f"Cluster `predict`, {n:,} x 10": bind(clusters.predict, rows),
        f"`simulate` LDA, {n // 20:,} x (100 x 1)": bind(
            jd.simulate, jd.LDA(), model, 100, n // 20
        ),
    }
