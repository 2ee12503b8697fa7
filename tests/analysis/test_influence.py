import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import jaxdiscrim as jd
from tests.analysis.oracles import (
    REFERENCE,
    compute_trimmed_cost,
    get_centers_and_radius,
    make_balanced_mixture,
)

TRIMMED_TWO_MEANS = jd.TrimmedKMeans(2, 0.05)
UNBALANCED_MODEL = jd.GaussianMixture([-1.5, 1.5], priors=[0.3, 0.7])
POINTS = np.array([-4.5, -1.7, -0.35, 0.6, 2.1, 6])


def assert_close(actual, expected):
    assert_allclose(actual, expected, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("case", REFERENCE["cases"], ids=lambda case: case["name"])
def test_trimmed_kmeans_fit_and_influence_match_the_reference(case):
    model = jd.GaussianMixture(case["means"], case["covariances"], priors=case["weights"])
    procedure = jd.TrimmedKMeans(model.n_classes, case["alpha"])
    fit = procedure.fit(model)
    assert_close(fit.centers, case["centres"])
    assert_close(fit.radius, case["radius"] or np.inf)
    assert_close(jd.error_rate(fit, model), case["error"])
    assert_close(jd.influence(procedure, model, case["x"]), case["if1_error"])
    assert_close(jd.influence(procedure, model, case["x"], order=2), case["if2_error"])
    centers, radius = jd.influence(procedure, model, case["x"], of=get_centers_and_radius)
    assert_close(centers, case["if_centres"])
    assert_close(radius, case["if_radius"])


@pytest.mark.parametrize(
    ("name", "procedure"),
    [
        ("lda_estimated_priors", jd.LDA()),
        ("lda_known_priors", jd.LDA(priors=[0.5, 0.5])),
        ("logistic", jd.Logistic()),
    ],
)
def test_supervised_influence_matches_the_reference(name, procedure):
    rows = REFERENCE["supervised_influence"]
    x, y = [row["x"] for row in rows], [int(row["label"] > 0) for row in rows]
    values = jd.influence(procedure, make_balanced_mixture(2, 2), x, y, order=2)
    assert_close(values, [row["if2_error"][name] for row in rows])


@given(st.sampled_from([1e-9, 1e-3, 1, 1e9]), st.sampled_from([0, 1e3, -1e7]))
def test_error_influence_is_invariant_to_location_and_scale(scale, shift):
    model = jd.GaussianMixture(
        scale * (UNBALANCED_MODEL.means + shift), variances=scale**2, priors=UNBALANCED_MODEL.priors
    )
    transformed = jd.influence(TRIMMED_TWO_MEANS, model, scale * (POINTS + shift), order=2)
    assert_allclose(
        transformed, jd.influence(TRIMMED_TWO_MEANS, UNBALANCED_MODEL, POINTS, order=2), rtol=1e-6
    )


@pytest.mark.parametrize("distance", [30, 1e3, 1e7])
def test_distant_classes_are_trimmed_separately_and_keep_class_order(distance):
    fit = TRIMMED_TWO_MEANS.fit(make_balanced_mixture(-distance))
    assert_allclose(fit.centers.ravel(), [distance / 2, -distance / 2], atol=1e-7)
    assert_allclose(fit.radius, stats.norm.ppf(0.975), rtol=1e-7)


@given(
    st.floats(0.3, 6),
    st.floats(0.05, 0.95),
    st.floats(0.2, 3),
    st.sampled_from([0, 0.05, 0.1, 0.3]),
    st.floats(-15, 15),
    st.sampled_from([0, 0.02, 0.1]),
)
def test_population_fit_is_no_worse_than_a_grid_search(half, prior, variance, alpha, atom, epsilon):
    model = jd.GaussianMixture([-half, half], variances=[1, variance], priors=[prior, 1 - prior])
    fit = jd.TrimmedKMeans(2, alpha).fit(jd.Contaminated(model, [atom], epsilon))
    locations = np.append(np.linspace(-half - 1.5, half + 1.5, 24), atom)
    grid = np.array([(a, b) for a in locations for b in locations if a < b])
    coarse_costs = compute_trimmed_cost(grid, alpha, model, atom, epsilon, n=100)
    best = compute_trimmed_cost(grid[coarse_costs.argsort()[:5]], alpha, model, atom, epsilon).min()
    fit_cost = compute_trimmed_cost(fit.centers.ravel(), alpha, model, atom, epsilon)
    assert fit_cost <= best * 1.001
    assert_allclose(fit.inertia, fit_cost, rtol=0.005)


def test_a_small_class_is_dropped_by_the_global_optimum():
    procedure = jd.TrimmedKMeans(2, 0.1)
    assert procedure.fit(jd.GaussianMixture([-2, 2], priors=[0.2, 0.8])).centers[0] < -1.5
    assert procedure.fit(jd.GaussianMixture([-2, 2], priors=[0.12, 0.88])).centers[0] > 0.5


def test_point_mass_on_the_radius_is_partially_trimmed():
    fit = TRIMMED_TWO_MEANS.fit(jd.Contaminated(make_balanced_mixture(2), [2.95], 0.04))
    assert_allclose(2.95 - fit.centers[1], fit.radius, rtol=1e-10)
    assert_allclose(fit.sizes.sum(), 0.95, rtol=1e-10)


def get_inertia_and_centers(fit):
    return jnp.append(fit.inertia, fit.centers)


def test_first_and_second_order_influence_match_refits():
    def refit(x, epsilon):
        fit = TRIMMED_TWO_MEANS.fit(jd.Contaminated(UNBALANCED_MODEL, [x], epsilon))
        return np.append(fit.inertia, fit.centers)

    step = 1e-4
    refits = np.array([[refit(x, i * step) for x in POINTS] for i in range(4)])
    first = np.tensordot([-11 / 6, 3, -1.5, 1 / 3], refits, 1) / step
    second = np.tensordot([2, -5, 4, -1], refits, 1) / step**2
    for order, expected in ((1, first), (2, second)):
        values = jd.influence(
            TRIMMED_TWO_MEANS, UNBALANCED_MODEL, POINTS, order=order, of=get_inertia_and_centers
        )
        assert_allclose(values, expected, rtol=1e-4, atol=1e-4)


def test_fit_derivatives_in_settings_and_model_match_finite_differences():
    def compute_center(values):
        model = jd.GaussianMixture(jnp.array([-1, values[1]]), priors=[0.4, 0.6])
        return jd.TrimmedKMeans(2, values[0]).fit(model).centers[1, 0]

    def evaluate_eagerly(alpha, mean):
        model = jd.GaussianMixture([-1, mean], priors=[0.4, 0.6])
        return jd.TrimmedKMeans(2, alpha).fit(model).centers[1, 0]

    with jax.enable_x64(True):
        hessian = np.asarray(jax.jit(jax.hessian(compute_center))(np.array([0.1, 1.5])))
    for direction in np.array([[1, 0], [0, 1], [1, 1]]):
        values = [evaluate_eagerly(*([0.1, 1.5] + t * direction)) for t in (-1e-4, 0, 1e-4)]
        assert_allclose(direction @ hessian @ direction, np.diff(values, 2)[0] / 1e-8, rtol=1e-4)


def test_blockwise_influence_at_many_points_equals_direct_evaluation():
    x = np.tile(POINTS, 30_000)
    expected = np.tile(jd.influence(TRIMMED_TWO_MEANS, UNBALANCED_MODEL, POINTS), 30_000)
    assert_allclose(jd.influence(TRIMMED_TWO_MEANS, UNBALANCED_MODEL, x), expected, rtol=1e-12)


def test_traced_influence_is_nan_only_for_invalid_batch_elements():
    def compute_values(alpha, shift):
        model = jd.GaussianMixture(UNBALANCED_MODEL.means + shift, priors=UNBALANCED_MODEL.priors)
        return jd.influence(jd.TrimmedKMeans(2, alpha), model, POINTS + shift)

    valid_values, *invalid_values = jax.jit(jax.vmap(compute_values))(
        jnp.array([0.05, 1.5, 0.05]), jnp.array([0, 0, 1e8])
    )
    assert_allclose(
        valid_values, jd.influence(TRIMMED_TWO_MEANS, UNBALANCED_MODEL, POINTS), atol=1e-4
    )
    assert np.isnan(invalid_values).all()


def test_kernels_lower_for_cuda():
    call = jax.jit(lambda model: jd.influence(TRIMMED_TWO_MEANS, model, jnp.ones((3, 2)), order=2))
    assert jax.export.export(call, platforms=["cuda"])(make_balanced_mixture(2, 2)).platforms == (
        "cuda",
    )


def test_influence_rejects_a_non_unique_solution():
    with pytest.raises(ValueError, match="singular"):
        jd.influence(TRIMMED_TWO_MEANS, make_balanced_mixture(0, 2), [[1, 1]] * 4)


def test_quasi_monte_carlo_approximates_exact_results_and_rejects_second_order():
    x = np.array([[1.5, 0.5, 0, 0.2, -1], [-1, 0, 1, 0, 0], [0.5, 1, 1, 1, 0], [9, 9, 9, 0, 0]])
    exact = make_balanced_mixture(3, 5)
    general = exact.copy_with(spread=exact.covariances)
    second = jd.influence(TRIMMED_TWO_MEANS, general, x, order=2)
    assert_allclose(
        second, jd.influence(TRIMMED_TWO_MEANS, exact, x, order=2), rtol=0.03, atol=1e-3
    )
    with pytest.raises(ValueError, match="cannot be computed correctly"):
        jd.influence(TRIMMED_TWO_MEANS, general.copy_with(priors=np.array([0.3, 0.7])), x, order=2)
    with pytest.raises(ValueError, match="second derivatives over cells"):
        jax.hessian(lambda r: general.cell_moments(exact.means, r).mass.sum())(2.0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: jd.influence(TRIMMED_TWO_MEANS, UNBALANCED_MODEL, [1], order=3),
            ValueError,
            "order must be 1 or 2",
        ),
        (
            lambda: jd.influence(TRIMMED_TWO_MEANS, UNBALANCED_MODEL, [[1, 2]]),
            ValueError,
            "x has 2 columns",
        ),
        (
            lambda: jd.influence(TRIMMED_TWO_MEANS, UNBALANCED_MODEL, [1, np.nan]),
            ValueError,
            "row 1",
        ),
        (lambda: jd.influence(TRIMMED_TWO_MEANS, POINTS, [1]), TypeError, "empirical_influence"),
        (
            lambda: jd.influence(TRIMMED_TWO_MEANS, jd.Sample(POINTS), [1]),
            TypeError,
            "empirical_influence",
        ),
        (lambda: jd.influence(jd.LDA(), UNBALANCED_MODEL, [1]), ValueError, "pass `y`"),
        (
            lambda: jd.influence(jd.LDA(), UNBALANCED_MODEL, [1], [-1]),
            ValueError,
            "not among the classes",
        ),
        (
            lambda: jd.influence(TRIMMED_TWO_MEANS, UNBALANCED_MODEL, [1], of=lambda f: f.status),
            TypeError,
            "floats",
        ),
        (lambda: jd.TrimmedKMeans(2, n_trimmed=3).fit(UNBALANCED_MODEL), ValueError, "give alpha"),
    ],
)
def test_influence_rejects_invalid_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
