"""Classifiers, their bounds and cross-validation, against scikit-learn, MASS and rrcov."""

import functools

import numpy as np
from sklearn.datasets import load_iris
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.feature_selection import SequentialFeatureSelector
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeClassifier
from sklearn.model_selection import cross_val_predict

import jaxdiscrim as jd
from experiments.benchmarks.data import make_groups, make_normal_classes
from experiments.benchmarks.harness import Case, format_equal_fraction, format_max_difference
from experiments.benchmarks.r import run_r


def make_prediction_comparison(x):
    return lambda ours, theirs: format_equal_fraction(
        ours.predict(x[:10_000]), theirs.predict(x[:10_000])
    )


def format_errors(ours, theirs) -> str:
    return f"error {ours:.4f} against {np.mean(theirs):.4f}"


def make_lda_case(x, y, target: float = 2) -> Case:
    peers = {
        f"scikit-learn LDA ({solver})": functools.partial(
            LinearDiscriminantAnalysis(solver=solver).fit, x, y
        )
        for solver in ("lsqr", "eigen", "svd")
    }
    return Case(lambda: jd.LDA().fit(x, y), peers, target, make_prediction_comparison(x))


def make_qda_case(x, y, target: float) -> Case:
    peers = {
        f"scikit-learn QDA ({solver})": functools.partial(
            QuadraticDiscriminantAnalysis(solver=solver).fit, x, y
        )
        for solver in ("eigen", "svd")
    }
    return Case(lambda: jd.QDA().fit(x, y), peers, target, make_prediction_comparison(x))


def make_indicator_case(x, y) -> Case:
    peers = {"RidgeClassifier": lambda: RidgeClassifier(alpha=1e-8).fit(x, y)}
    return Case(lambda: jd.IndicatorRegression().fit(x, y), peers, 2, make_prediction_comparison(x))


def make_logistic_case(n: int, p: int, c: int) -> Case:
    x, y = make_groups(n, p, c, outliers=0, gap=2)
    peers = {
        f"LogisticRegression ({solver})": functools.partial(
            LogisticRegression(alpha=0, solver=solver, tol=1e-8, max_iter=1000).fit, x, y
        )
        for solver in ("lbfgs", "newton-cholesky")
    }
    return Case(lambda: jd.Logistic().fit(x, y), peers, 2, make_prediction_comparison(x))


def make_robust_lda_case(n: int, p: int, c: int) -> Case:
    (x, y), first_clean = make_groups(n, p, c), n // 20
    call = "rrcov::Linda(x[, -1], factor(x[, 1]))"
    wrong = f"mean((rrcov::predict(fit, x[, -1])@classification != x[, 1])[-(1:{first_clean})])"
    return Case(
        lambda: jd.RobustLDA().fit(x, y),
        {"rrcov::Linda": lambda: run_r(["rrcov"], call, wrong, np.column_stack([y, x]))},
        2,
        lambda fit, peer: format_errors((fit.predict(x) != y)[first_clean:].mean(), peer),
    )


def make_selection_case() -> Case:
    x, y = make_normal_classes(1000, 200, 5, informative=10)
    # One split that trains and scores on all rows: the same criterion, at the peer's minimum cost.
    all_rows_split = [(np.arange(len(x)),) * 2]
    selector = SequentialFeatureSelector(
        LinearRegression(),
        n_features_to_select=10,
        scoring="neg_mean_squared_error",
        cv=all_rows_split,
    )

    def compare(ours, theirs):
        shared = set(ours.features) & set(theirs.get_support(indices=True))
        return f"{len(shared)} of 10 columns equal"

    return Case(
        lambda: jd.Stepwise(0, merge=False, max_features=10).fit(x, y),
        {"SequentialFeatureSelector": lambda: selector.fit(x, np.eye(5)[y])},
        50,
        compare,
    )


def make_ten_fold_case(n: int, p: int, c: int) -> Case:
    x, y = make_normal_classes(n, p, c)
    peer = LinearDiscriminantAnalysis(solver="lsqr")
    peers = {"cross_val_predict": lambda: cross_val_predict(peer, x, y, cv=10) != y}
    return Case(lambda: jd.cross_validate(jd.LDA(), x, y).error, peers, 2, format_errors)


def make_leave_one_out_case(name: str, target: float) -> Case:
    (x, y), procedure = make_normal_classes(20_000, 16, 26), getattr(jd, name)()
    peer = f"MASS::{name.lower()}"
    call, wrong = f"{peer}(x[, -1], x[, 1], CV = TRUE)", "mean(fit$class != x[, 1])"
    peers = {peer: lambda: run_r(["MASS"], call, wrong, np.column_stack([y, x]))}
    return Case(
        lambda: jd.cross_validate(procedure, x, y, folds="loo").error, peers, target, format_errors
    )


def make_method_case(method: str, compare, n: int = 10**6, p: int = 30) -> Case:
    x, y = make_normal_classes(n, p, 5)
    ours, theirs = (
        each.fit(x[:5000], y[:5000]) for each in (jd.LDA(), LinearDiscriminantAnalysis())
    )
    peers = {"scikit-learn LDA": lambda: getattr(theirs, method)(x)}
    return Case(lambda: getattr(ours, method)(x), peers, 1, compare)


def compare_magnitudes(ours, theirs) -> str:
    """The signs of discriminant coordinates are a convention."""
    return format_max_difference(abs(ours), abs(theirs))


def make_score_bounds_case() -> Case:
    rng = np.random.default_rng(0)
    scores, y = rng.dirichlet(np.ones(5), 10**6), rng.integers(5, size=10**6)

    def run_numpy() -> np.ndarray:
        residuals = np.eye(5)[y] - scores
        return residuals.T @ residuals / len(y), np.bincount(5 * y + scores.argmax(axis=1))

    return Case(
        lambda: jd.score_bounds(scores, y),
        {"NumPy": run_numpy},
        1,
        lambda ours, theirs: format_max_difference(ours.products, theirs[0]),
    )


def make_posterior_bounds_case() -> Case:
    eta = np.random.default_rng(0).dirichlet(np.ones(5), 10**6)
    return Case(
        lambda: jd.posterior_bounds(eta),
        {"NumPy": lambda: (eta.min(axis=1).mean(), eta.max(axis=1).mean(), np.vdot(eta, eta))},
        1,
        lambda ours, theirs: format_max_difference(ours.any_rule_success, theirs[:2]),
    )


JOBS = {
    "LDA, 700,000 x 24": lambda: make_lda_case(*make_normal_classes(700_000, 24, 5), 5),
    "LDA, 30,000 x 300": lambda: make_lda_case(*make_normal_classes(30_000, 300, 5)),
    "LDA, 150 x 4": lambda: make_lda_case(*load_iris(return_X_y=True)),
    "QDA, 1,000,000 x 30": lambda: make_qda_case(*make_normal_classes(10**6, 30, 5), 3),
    "QDA, 150 x 4": lambda: make_qda_case(*load_iris(return_X_y=True), 2),
    "Indicator regression, 1,000,000 x 30": lambda: make_indicator_case(
        *make_normal_classes(10**6, 30, 5)
    ),
    "Indicator regression, 150 x 4": lambda: make_indicator_case(*load_iris(return_X_y=True)),
    "Logistic, 200,000 x 10, 3 classes": lambda: make_logistic_case(200_000, 10, 3),
    "Logistic, 300 x 5, 2 classes": lambda: make_logistic_case(300, 5, 2),
    "Robust LDA, 20,000 x 10, 3 classes": lambda: make_robust_lda_case(20_000, 10, 3),
    "Robust LDA, 200 x 4, 2 classes": lambda: make_robust_lda_case(200, 4, 2),
    "Stepwise, 10 of 200 columns, 1,000 rows": make_selection_case,
    "10 folds of LDA, 100,000 x 20": lambda: make_ten_fold_case(100_000, 20, 8),
    "10 folds of LDA, 300 x 5": lambda: make_ten_fold_case(300, 5, 3),
    "Leave-one-out LDA, 20,000 x 16, 26 classes": lambda: make_leave_one_out_case("LDA", 2),
    "Leave-one-out QDA, 20,000 x 16, 26 classes": lambda: make_leave_one_out_case("QDA", 5),
    "LDA `predict`, 150 x 4": lambda: make_method_case("predict", format_equal_fraction, 150, 4),
    "LDA `predict`, 1,000,000 x 30": lambda: make_method_case("predict", format_equal_fraction),
    "LDA `predict_proba`, 1,000,000 x 30": lambda: make_method_case(
        "predict_proba", format_max_difference
    ),
    "LDA `transform`, 1,000,000 x 30": lambda: make_method_case("transform", compare_magnitudes),
    "`score_bounds`, 1,000,000 x 5": make_score_bounds_case,
    "`posterior_bounds`, 1,000,000 x 5": make_posterior_bounds_case,
}
