"""Population fits, error rates, influence functions and efficiencies."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxdiscrim as jd
from experiments.benchmarks import sensitivity_baselines as baselines
from experiments.benchmarks.data import make_normal_classes
from experiments.benchmarks.harness import Case, extrapolate_time, format_max_difference

PROCEDURE = jd.TrimmedKMeans(2, baselines.ALPHA)
UNIVARIATE_MODEL = jd.GaussianMixture(baselines.MEANS, priors=baselines.PRIORS)
BIVARIATE_MODEL = jd.GaussianMixture(np.outer(baselines.MEANS, [1, 0]), priors=baselines.PRIORS)


def make_case_without_peers(call) -> Case:
    return Case(call, {}, None, format_max_difference)


def make_population_fit_case() -> Case:
    peers = {"SciPy fsolve, one start": lambda: baselines.find_clean_root()[0][:2]}
    return Case(
        lambda: PROCEDURE.fit(UNIVARIATE_MODEL).centers.ravel(), peers, None, format_max_difference
    )


def make_bayes_error_case() -> Case:
    means = np.random.default_rng(0).normal(size=(4, 5))
    model = jd.GaussianMixture(means)
    peers = {"SciPy multivariate_normal": lambda: baselines.compute_nearest_mean_error(means)}
    return Case(lambda: jd.error_rate(jd.bayes_rule(model), model), peers, 2, format_max_difference)


def make_test_error_case() -> Case:
    x, y = make_normal_classes(500_000, 10, 4)
    rule = jd.LDA().fit(x[:1000], y[:1000]).rule
    peers = {"NumPy": lambda: np.mean((x @ rule.coef + rule.intercept_at_zero).argmax(1) != y)}
    return Case(lambda: jd.error_rate(rule, jd.Sample(x, y)), peers, 1, format_max_difference)


def make_influence_case() -> Case:
    points, root = np.random.default_rng(0).uniform(-5, 5, 100_000), baselines.find_clean_root()[0]
    peer = extrapolate_time(lambda: baselines.compute_influence(points[:500], root), 200)
    return Case(
        lambda: jd.influence(PROCEDURE, UNIVARIATE_MODEL, points),
        {"SciPy fsolve, from 500 points": peer},
        1000,
        lambda ours, theirs: format_max_difference(ours[:500], theirs),
    )


def make_second_order_case() -> Case:
    points = np.random.default_rng(0).uniform(-5, 5, (100_000, 2))
    return make_case_without_peers(
        lambda: jd.influence(PROCEDURE, BIVARIATE_MODEL, points, order=2)
    )


def make_gross_error_case() -> Case:
    root = baselines.find_clean_root()[0]
    peers = {
        "SciPy on grids": lambda: baselines.find_maximum(
            lambda x: abs(baselines.compute_influence(x, root))
        )
    }
    return Case(
        lambda: jd.gross_error_sensitivity(PROCEDURE, UNIVARIATE_MODEL),
        peers,
        1,
        format_max_difference,
    )


def make_worst_contamination_case() -> Case:
    return Case(
        lambda: jd.worst_contamination(PROCEDURE, UNIVARIATE_MODEL, 0.03).error,
        {"SciPy on grids, one start": lambda: baselines.find_worst_error(0.03)},
        1,
        lambda ours, theirs: f"error {ours:.5f} against {theirs:.5f}",
    )


def make_efficiency_map_case() -> Case:
    alphas, distances = np.linspace(0.005, 0.25, 50), np.linspace(0.5, 6, 50)

    def compute_efficiency(alpha: jax.Array, distance: jax.Array) -> jax.Array:
        model = jd.GaussianMixture(jnp.array([-distance, distance]) / 2)
        return jd.efficiency(jd.TrimmedKMeans(2, alpha), model, reference=jd.TrimmedKMeans(2, 0))

    grid = jax.jit(jax.vmap(jax.vmap(compute_efficiency, (None, 0)), (0, None)))

    def ours() -> np.ndarray:
        with jax.enable_x64(True):
            return np.asarray(grid(alphas, distances))

    def run_loop() -> np.ndarray:
        halves = (distances / 2).tolist()
        losses = [
            [baselines.compute_closed_form_loss(alpha, m) for m in halves]
            for alpha in [0, *alphas.tolist()]
        ]
        return np.divide(losses[0], losses[1:])

    return Case(
        ours=ours,
        peers={"SciPy loop over closed forms": run_loop},
        target=5,
        compare=lambda ours, peer: f"equal to {abs(ours / peer - 1).max():.0e}",
    )


JOBS = {
    "`error_rate` of `bayes_rule`, 4 classes, 5 features": make_bayes_error_case,
    "`error_rate` on a test sample, 500,000 x 10": make_test_error_case,
    "Population fit of trimmed 2-means": make_population_fit_case,
    "`influence` on the error at 100,000 points": make_influence_case,
    "`influence` of order 2, two features": make_second_order_case,
    "`efficiency`, 50 x 50 over alpha and distance": make_efficiency_map_case,
    "`gross_error_sensitivity`": make_gross_error_case,
    "`worst_contamination`, one feature": make_worst_contamination_case,
    "`worst_contamination`, two features": lambda: make_case_without_peers(
        lambda: jd.worst_contamination(PROCEDURE, BIVARIATE_MODEL, 0.03)
    ),
    "`check_procedure`": lambda: make_case_without_peers(
        lambda: jd.check_procedure(PROCEDURE, UNIVARIATE_MODEL)
    ),
}
