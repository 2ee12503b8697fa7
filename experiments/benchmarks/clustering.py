"""Trimmed k-means and TCLUST, against tclust, scikit-learn and faiss."""

import importlib
import warnings

import numpy as np
from sklearn.cluster import KMeans
from sklearn.mixture import GaussianMixture

import jaxdiscrim as jd
from experiments.benchmarks.data import make_groups
from experiments.benchmarks.harness import (
    Case,
    MissingPeer,
    format_equal_fraction,
    format_max_difference,
    time_per_step,
)
from experiments.benchmarks.r import load_r_data, run_r

# tkmeans' objective, recomputed from its labels.
INERTIA = (
    "sum(sapply(setdiff(fit$cluster, 0), function(j)"
    " sum(scale(x[fit$cluster == j, , drop = FALSE], scale = FALSE)^2)))"
)


def format_objective_difference(
    name: str, ours: float, theirs: float, lower_is_better: bool = True
) -> str:
    gain = (theirs - ours) / abs(theirs) * (1 if lower_is_better else -1)
    if abs(gain) <= 1e-9:
        return f"same {name}"
    return f"{name} {'better' if gain > 0 else 'WORSE'} by {abs(gain):.1e}"


def make_trimmed_kmeans_case(x: np.ndarray, k: int, alpha: float, target: float) -> Case:
    return Case(
        lambda: jd.TrimmedKMeans(k, alpha).fit(x),
        {
            "tclust::tkmeans": lambda: run_r(
                ["tclust"], f"tclust::tkmeans(x, {k}, {alpha})", INERTIA, x
            )
        },
        target,
        lambda fit, peer: format_objective_difference("inertia", fit.inertia, peer[0]),
    )


def make_tclust_case(x: np.ndarray, k: int, target: float) -> Case:
    return Case(
        lambda: jd.TClust(k, 0.1).fit(x),
        {"tclust::tclust": lambda: run_r(["tclust"], f"tclust::tclust(x, {k}, 0.1)", "fit$obj", x)},
        target,
        lambda fit, peer: format_objective_difference(
            "likelihood", fit.log_likelihood, peer[0], False
        ),
    )


def fit_scikit_learn(x: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    fit = KMeans(k, n_init=10, random_state=0).fit(x)
    return fit.cluster_centers_, fit.labels_


def fit_faiss(x: np.ndarray, k: int, is_subsampled: bool) -> tuple[np.ndarray, np.ndarray]:
    """Ten starts in float32, and the labels. By default faiss trains on 256 rows per cluster."""
    try:
        faiss = importlib.import_module("faiss")
    except ImportError as error:
        raise MissingPeer("faiss-cpu") from error
    rows = np.ascontiguousarray(x, np.float32)
    options = {} if is_subsampled else {"max_points_per_centroid": len(x)}
    kmeans = faiss.Kmeans(x.shape[1], k, nredo=10, min_points_per_centroid=1, **options)
    kmeans.train(rows)
    return kmeans.centroids, kmeans.assign(rows)[1]


def make_kmeans_case(x: np.ndarray, k: int, target: float, is_subsampled: bool = False) -> Case:
    def compare_inertia(fit, peer: tuple[np.ndarray, np.ndarray]) -> str:
        inertia = np.square(x - peer[0].astype(float)[peer[1]]).sum()
        return format_objective_difference("inertia", fit.inertia, inertia)

    peers = {
        "KMeans(n_init=10)": lambda: fit_scikit_learn(x, k),
        "faiss.Kmeans(nredo=10)": lambda: fit_faiss(x, k, is_subsampled),
    }
    return Case(lambda: jd.TrimmedKMeans(k, 0).fit(x), peers, target, compare_inertia)


def time_steps(n: int, p: int, k: int, dtype: type = np.float64, count: int | None = None) -> Case:
    """One step, or a whole call of `count` steps, on unclustered data, which delay convergence."""
    warnings.simplefilter("ignore", jd.FitWarning)
    x = np.random.default_rng(0).normal(size=(n, p)).astype(dtype)

    def run_ours(steps):
        return jd.TrimmedKMeans(k, 0.1, init=x[:k], max_iter=steps, tol=0).fit(x).n_iter

    def run_peer(steps):
        return KMeans(k, init=x[:k], max_iter=steps, tol=0).fit(x).n_iter_

    def measure(run):
        return lambda: run(count) if count else time_per_step(run)

    name = "KMeans" if count else "KMeans, per step"
    return Case(measure(run_ours), {name: measure(run_peer)}, 1, lambda *_: "ours trims too")


def make_grid_case() -> Case:
    x, alphas = make_groups(20_000, 2, 3)[0], [0, 0.05, 0.1]
    call = "tclust::ctlcurves(x, 1:4, c(0, 0.05, 0.1), restr.fact = 12, trace = FALSE)"
    return Case(
        lambda: jd.choose_clusters(jd.TClust(1), x, ks=range(1, 5), alphas=alphas),
        {"tclust::ctlcurves": lambda: run_r(["tclust"], call, "sum(fit$obj)", x)},
        10,
        lambda choice, peer: format_objective_difference(
            "total likelihood", choice.objective.sum(), peer[0], False
        ),
    )


def make_predict_case(n: int, p: int, k: int, target: float) -> Case:
    x = make_groups(n, p, k, seed=1, outliers=0)[0]
    ours = jd.TrimmedKMeans(k, 0).fit(x[:2000])
    theirs = KMeans(k, init=ours.centers).fit(x[:2000])
    return Case(
        lambda: ours.predict(x),
        {"KMeans.predict": lambda: theirs.predict(x)},
        target,
        format_equal_fraction,
    )


def make_posteriors_case() -> Case:
    x = make_groups(300_000, 8, 4, outliers=0)[0]
    ours = jd.TClust(4, 0, likelihood="mixture").fit(x[:2000])
    theirs = GaussianMixture(4, means_init=ours.centers, reg_covar=0, tol=1e-10).fit(x[:2000])
    peers = {"GaussianMixture.predict_proba": lambda: theirs.predict_proba(x)}
    return Case(lambda: ours.predict_proba(x), peers, 2, format_max_difference)


def make_simulated_case(n: int, p: int, k: int, target: float) -> Case:
    return make_trimmed_kmeans_case(make_groups(n, p, k)[0], k, 0.1, target)


JOBS = {
    "Trimmed k-means, 200 x 6, k = 2": lambda: make_simulated_case(200, 6, 2, 30),
    "Trimmed k-means, 2,000 x 2, k = 3": lambda: make_simulated_case(2000, 2, 3, 40),
    "Trimmed k-means, 20,000 x 10, k = 5": lambda: make_simulated_case(20_000, 10, 5, 200),
    "Trimmed k-means, 200,000 x 10, k = 5": lambda: make_simulated_case(200_000, 10, 5, 1000),
    "Trimmed k-means, LetterRecognition, k = 26": lambda: make_trimmed_kmeans_case(
        load_r_data("mlbench", "LetterRecognition", "-1"), 26, 0.05, 10
    ),
    # With 6,400 of its rows, both sides trim the same number.
    "Trimmed k-means, Satellite, k = 6": lambda: make_trimmed_kmeans_case(
        load_r_data("mlbench", "Satellite", "1:36")[:6400], 6, 0.1, 40
    ),
    "k-means, 400,000 x 6, k = 8": lambda: make_kmeans_case(make_groups(400_000, 6, 8)[0], 8, 5),
    "k-means, 40,000 x 64, k = 40": lambda: make_kmeans_case(make_groups(40_000, 64, 40)[0], 40, 3),
    "k-means, 1,000,000 x 10, k = 5": lambda: make_kmeans_case(make_groups(10**6, 10, 5)[0], 5, 3),
    "k-means, 400,000 x 6, k = 8, faiss subsampling": lambda: make_kmeans_case(
        make_groups(400_000, 6, 8)[0], 8, 5, is_subsampled=True
    ),
    "One step, 1,000,000 x 2, k = 2": lambda: time_steps(10**6, 2, 2),
    "One step, 1,000,000 x 10, k = 5": lambda: time_steps(10**6, 10, 5),
    "One step, 100,000 x 50, k = 20": lambda: time_steps(10**5, 50, 20),
    "One step, float32, 60,000 x 160, k = 120": lambda: time_steps(60_000, 160, 120, np.float32),
    "10 steps, float32, 60,000 x 160, k = 120": lambda: time_steps(
        60_000, 160, 120, np.float32, 10
    ),
    "TCLUST, 2,000 x 2, k = 3": lambda: make_tclust_case(make_groups(2000, 2, 3)[0], 3, 20),
    "TCLUST, 20,000 x 10, k = 5": lambda: make_tclust_case(make_groups(20_000, 10, 5)[0], 5, 60),
    "`choose_clusters`, 4 k by 3 alpha, 20,000 x 2": make_grid_case,
    "`predict`, 1,000,000 x 10, k = 5": lambda: make_predict_case(10**6, 10, 5, 2),
    "`predict`, 100,000 x 50, k = 20": lambda: make_predict_case(10**5, 50, 20, 1),
    "TCLUST `predict_proba`, 300,000 x 8, k = 4": make_posteriors_case,
}
