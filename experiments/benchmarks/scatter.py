"""Robust location and scatter, against robustbase, rrcov and scikit-learn."""

import functools

import numpy as np
from sklearn.covariance import MinCovDet

import jaxdiscrim as jd
from experiments.benchmarks.harness import Case, Timed, time_once
from experiments.benchmarks.r import load_r_data, run_r

_RAW_DETERMINANT = "determinant(cov(x[{rows}, ]))$modulus"
_MAX_SCIKIT_LEARN_ENTRIES = 10**6  # Beyond this it takes minutes, and is far behind R.


def make_contaminated_rows(n: int, p: int) -> np.ndarray:
    """Correlated normal rows, of which a tenth are shifted."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n, p))
    x[: n // 10] += 4
    return x @ (np.eye(p) + rng.normal(size=(p, p)) / (2 * p**0.5))


def compute_log_determinant(rows: np.ndarray) -> float:
    return np.linalg.slogdet(np.cov(rows.T))[1]


def make_mcd_case(make_rows) -> Case:
    x = make_rows()
    n, half = len(x), (len(x) + x.shape[1] + 1) // 2
    subset_size = int(2 * half - n + 2 * (n - half) * 0.75)  # That of R's alpha = 0.75.

    def fit_scikit_learn() -> Timed:
        estimator = MinCovDet(support_fraction=(subset_size + 0.5) / n, random_state=0)
        run = time_once(lambda: estimator.fit(x))
        return Timed(run.seconds, [compute_log_determinant(x[estimator.raw_support_])])

    def compare(fit, peer) -> str:
        offsets = x - fit.params.raw.location
        distances = (offsets @ np.linalg.inv(fit.params.raw.covariance) * offsets).sum(axis=1)
        ours = compute_log_determinant(x[np.argsort(distances)[:subset_size]])
        return f"log determinant {ours:.4f} against {peer[0]:.4f}"

    peers = {
        call: functools.partial(
            run_r,
            [call.split(":")[0]],
            f"{call}(x, alpha = 0.75)",
            _RAW_DETERMINANT.format(rows=rows),
            x,
        )
        for call, rows in (("robustbase::covMcd", "fit$best"), ("rrcov::CovMcd", "fit@best"))
    }
    if x.size <= _MAX_SCIKIT_LEARN_ENTRIES:
        peers["MinCovDet"] = fit_scikit_learn
    procedure = jd.MCD((n - subset_size + 0.5) / n)
    return Case(lambda: procedure.fit(x), peers, 5, compare)


def make_s_estimator_case(n: int, p: int) -> Case:
    x = make_contaminated_rows(n, p)
    peer = functools.partial(
        run_r, ["rrcov"], "rrcov::CovSest(x)", "determinant(fit@cov)$modulus", x
    )

    def compare(fit, peer) -> str:
        return f"log determinant {np.linalg.slogdet(fit.covariance)[1]:.4f} against {peer[0]:.4f}"

    return Case(lambda: jd.SEstimator().fit(x), {"rrcov::CovSest": peer}, 5, compare)


def make_tclust_influence_case() -> Case:
    model = jd.GaussianMixture([[-2, 0], [2, 0]], variances=[1, 2.25], priors=[0.4, 0.6])
    x = np.random.default_rng(0).uniform(-6, 6, (100_000, 2))
    return Case(lambda: jd.influence(jd.TClust(2, 0.1), model, x), {}, None, lambda *_: "")


_SHAPES = (200, 5), (20_000, 10), (200_000, 30)
JOBS = {
    **{
        f"MCD, {n:,} x {p}": functools.partial(
            make_mcd_case, functools.partial(make_contaminated_rows, n, p)
        )
        for n, p in _SHAPES
    },
    "MCD, Vehicle, 846 x 18": functools.partial(
        make_mcd_case, functools.partial(load_r_data, "mlbench", "Vehicle", "1:18")
    ),
    **{
        f"S-estimator, {n:,} x {p}": functools.partial(make_s_estimator_case, n, p)
        for n, p in _SHAPES[:2]  # CovSest takes many minutes on the largest.
    },
    "Influence of TCLUST, 100,000 points in the plane": make_tclust_influence_case,
}
