"""Many fits to simulated or varied data, and standard errors from one."""

import numpy as np
from scipy import special
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedShuffleSplit, learning_curve

import jaxdiscrim as jd
from experiments.benchmarks.data import make_groups, make_normal_classes
from experiments.benchmarks.harness import Case, extrapolate_time, format_max_difference
from experiments.benchmarks.r import run_r

# Two unit normal groups 4 apart, the nearest-centre rule of each fit, and its error in closed form.
_R_LOOP = """
replicate(1000, {
  x <- matrix(rnorm(200), 100)
  x[, 1] <- x[, 1] + sample(c(-2, 2), 100, replace = TRUE)
  centers <- tclust::tkmeans(x, k = 2, alpha = 0.1, nstart = 20)$centers
  normal <- centers[, 2] - centers[, 1]
  z <- (c(-2, 2) * normal[1] - sum(normal * rowMeans(centers))) / sqrt(sum(normal^2))
  error <- (pnorm(z[1]) + pnorm(-z[2])) / 2
  min(error, 1 - error)
})
"""


def format_mean_errors(ours: jd.Simulation, theirs: np.ndarray) -> str:
    return f"error {ours.mean:.5f} ± {ours.standard_error:.5f} against {theirs.mean():.5f}"


def make_small_samples_case() -> Case:
    procedure, model = jd.TrimmedKMeans(2, 0.1, n_init=20), jd.GaussianMixture([[-2, 0], [2, 0]])
    return Case(
        ours=lambda: jd.simulate(procedure, model, 100, 1000),
        peers={"R loop over tkmeans": lambda: run_r(["tclust"], _R_LOOP, "mean(fit)")},
        target=5,
        compare=format_mean_errors,
    )


def make_lda_samples_case(n: int = 50, p: int = 5, n_replicates: int = 10_000) -> Case:
    means = np.outer([0, 2], np.eye(p)[0])

    def run_numpy() -> np.ndarray:
        x = np.random.default_rng(0).normal(size=(n_replicates, 2, n, p))
        shifts = x.mean(axis=2)
        residuals = (x - shifts[:, :, None]).reshape(n_replicates, 2 * n, p)
        first, second = np.moveaxis(means + shifts, 1, 0)
        slope = np.linalg.solve(residuals.mT @ residuals, (second - first)[..., None])[..., 0]
        slope /= np.linalg.norm(slope, axis=1, keepdims=True)
        threshold = (slope * (first + second)).sum(axis=1) / 2
        return (special.ndtr(-threshold) + special.ndtr(threshold - slope @ means[1])) / 2

    return Case(
        lambda: jd.simulate(jd.LDA(), jd.GaussianMixture(means), (n, n), n_replicates),
        {"NumPy, vectorised": run_numpy},
        2,
        format_mean_errors,
    )


def make_draw_case(n: int = 10**6) -> Case:
    means, covariance = np.eye(3, 10), 0.5 + 0.5 * np.eye(10)
    model = jd.GaussianMixture(means, covariance)

    def run_numpy() -> np.ndarray:
        rng = np.random.default_rng(0)
        noise = rng.normal(size=(n, 10)) @ np.linalg.cholesky(covariance).T
        return means[rng.integers(3, size=n)] + noise

    return Case(
        lambda: model.draw(0, n).x,
        {"NumPy": run_numpy},
        1,
        lambda ours, theirs: (
            "covariances " + format_max_difference(np.cov(ours.T), np.cov(theirs.T))
        ),
    )


def make_r_bootstrap_peer(x: np.ndarray, n_replicates: int):
    """The standard deviation of the minimum first coordinate of the centres."""
    refit = "min(tclust::tkmeans(x[sample(nrow(x), replace = TRUE), ], 3, 0.1)$centers[1, ])"
    peer = extrapolate_time(
        lambda: run_r(["tclust"], f"replicate(25, {refit})", "sd(fit)", x), n_replicates / 25
    )
    return {"R bootstrap of tkmeans, from 25": peer}


def format_standard_errors(ours: np.ndarray, theirs: np.ndarray) -> str:
    return f"standard error {ours[0, 0]:.3f} against {theirs[0]:.3f}"


def make_bootstrap_case() -> Case:
    x, procedure = make_groups(500, 3, 3)[0], jd.TrimmedKMeans(3, 0.1)
    return Case(
        lambda: jd.bootstrap(procedure, x).standard_error,
        make_r_bootstrap_peer(x, 200),
        5,
        format_standard_errors,
    )


def make_standard_errors_case() -> Case:
    x, procedure = make_groups(500, 3, 3)[0], jd.TrimmedKMeans(3, 0.1)
    return Case(
        lambda: jd.standard_errors(procedure, x),
        make_r_bootstrap_peer(x, 200),
        5,
        format_standard_errors,
    )


def make_row_influence_case() -> Case:
    x, y = make_groups(100_000, 10, 2, outliers=0, gap=2)

    def compute_sandwich() -> np.ndarray:
        fit = LogisticRegression(alpha=0, solver="newton-cholesky", tol=1e-8).fit(x, y)
        design, probability = np.c_[np.ones(len(x)), x], fit.predict_proba(x)[:, 1]
        information = design.T * (probability * (1 - probability)) @ design / len(x)
        return design * (y - probability)[:, None] @ np.linalg.inv(information)

    peers = {"LogisticRegression and NumPy": compute_sandwich}
    return Case(
        lambda: jd.empirical_influence(jd.Logistic(), x, y)[..., 0], peers, 1, format_max_difference
    )


def make_sensitivity_curve_case() -> Case:
    (x, y), points = make_normal_classes(500, 5, 2), np.random.default_rng(1).normal(size=(400, 5))

    def run_refit_loop() -> np.ndarray:
        fit = LinearDiscriminantAnalysis(solver="lsqr").fit
        refit_means = [fit(np.vstack([x, point]), np.append(y, 0)).means_ for point in points]
        return (len(x) + 1) * (np.array(refit_means) - fit(x, y).means_)

    def run_ours() -> np.ndarray:
        return jd.sensitivity_curve(jd.LDA(), x, y, at=points, label=0, of=lambda fit: fit.means)

    return Case(run_ours, {"scikit-learn LDA in a loop": run_refit_loop}, 2, format_max_difference)


def make_breakdown_case() -> Case:
    x = make_groups(500, 3, 3)[0]
    call = """
    low <- 0; high <- 128
    while (high - low > 1) {
      moved <- x; m <- (low + high) %/% 2; moved[nrow(x) + 1 - 1:m, ] <- 1e6
      if (max(tclust::tkmeans(moved, 3, 0.1)$centers) > 1e3) high <- m else low <- m
    }
    high / nrow(x)
    """
    return Case(
        lambda: jd.breakdown_point(jd.TrimmedKMeans(3, 0.1), x),
        {"R bisection over tkmeans": lambda: run_r(["tclust"], call, "fit", x)},
        5,
        lambda ours, theirs: f"{ours:g} against {theirs[0]:g}",
    )


def make_row_search_case(n: int = 100_000, p: int = 20) -> Case:
    """The rows that change the sign of a slope whose z value is about 4."""
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=n)
    x = rng.normal(size=(n, p)) + np.outer(y, np.r_[0.02, np.full(p - 1, 0.3)])
    design = np.c_[x, np.ones(n)]

    def remove_rows(max_count: int) -> int:
        """Refit, rank by the influence, remove the first row, and repeat."""
        weights = np.ones(n)
        model = LogisticRegression(alpha=0, solver="newton-cholesky", tol=1e-8, warm_start=True)
        for count in range(max_count):
            if model.fit(x, y, weights).coef_[0, 0] <= 0:
                return count
            probability = model.predict_proba(x)[:, 1]
            information = design.T * (weights * probability * (1 - probability)) @ design
            influence = design @ np.linalg.inv(information)[0] * (y - probability)
            weights[np.argmax(weights * influence)] = 0
        return max_count

    return Case(
        lambda: jd.find_influential_rows(jd.Logistic(), x, y, of=0),
        {"LogisticRegression in a loop": lambda: remove_rows(n // 10)},
        10,
        lambda ours, theirs: f"{len(ours.rows)} rows against {theirs}",
    )


def make_quadratic_plan_case(p: int = 10, target: float = 0.13) -> Case:
    factors = np.random.default_rng(0).normal(size=(3, p, 3 * p))
    means, covariances = 1.5 * np.eye(3, p), factors @ factors.mT / (3 * p)
    model, roots = jd.GaussianMixture(means, covariances), np.linalg.cholesky(covariances)

    def draw_sample(seed: int, n: int) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng(seed)
        y, x = rng.integers(3, size=n), rng.normal(size=(n, p))
        for code in range(3):
            x[y == code] = means[code] + x[y == code] @ roots[code].T
        return x, y

    def bisect_sizes(replicate_count: int = 250, test_size: int = 2000) -> int:
        """With the same number of replicates, to within 2%, on 500,000 test rows in all."""
        tests = [draw_sample(10**6 + seed, test_size) for seed in range(replicate_count)]
        low, high = 128, 2048
        while high > 1.02 * low:
            n = round((low * high) ** 0.5)
            accuracies = [
                QuadraticDiscriminantAnalysis().fit(*draw_sample(seed, n)).score(*test)
                for seed, test in enumerate(tests)
            ]
            low, high = (low, n) if 1 - np.mean(accuracies) <= target else (n, high)
        return high

    return Case(
        lambda: jd.sample_size(procedure=jd.QDA(), model=model, error=target),
        {"scikit-learn QDA in a bisection": bisect_sizes},
        10,
        lambda ours, theirs: f"{ours.n} rows against {theirs}",
    )


def make_learning_curve_case() -> Case:
    (x, y), sizes = make_normal_classes(500, 10, 2, informative=2), [40, 60, 100, 160, 280, 440]

    def run_sklearn() -> np.ndarray:
        estimator = LinearDiscriminantAnalysis(solver="lsqr")
        splits = StratifiedShuffleSplit(200, test_size=0.1, random_state=0)
        return 1 - learning_curve(estimator, x, y, train_sizes=sizes, cv=splits)[2].mean(axis=1)

    return Case(
        lambda: jd.estimate_learning_curve(jd.LDA(), x, y, sizes=sizes).errors,
        {"scikit-learn learning_curve": run_sklearn},
        5,
        format_max_difference,
    )


JOBS = {
    "`simulate` trimmed k-means, 1,000 samples of 100 x 2, 20 starts": make_small_samples_case,
    "`simulate` LDA, 10,000 samples of 100 x 5": make_lda_samples_case,
    "`draw`, 1,000,000 x 10": make_draw_case,
    "`bootstrap` of trimmed k-means, 200 resamples of 500 x 3": make_bootstrap_case,
    "`standard_errors` of the same": make_standard_errors_case,
    "`empirical_influence` of Logistic, 100,000 x 10": make_row_influence_case,
    "`sensitivity_curve` of LDA, 400 points, 500 x 5": make_sensitivity_curve_case,
    "`breakdown_point` of trimmed k-means, 500 x 3": make_breakdown_case,
    "`find_influential_rows` of Logistic, 100,000 x 20": make_row_search_case,
    "`sample_size` for QDA, 3 classes, 10 features": make_quadratic_plan_case,
    "`estimate_learning_curve` of LDA, 1,200 refits, 500 x 10": make_learning_curve_case,
}
