import itertools

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, optimize, stats

import jaxdiscrim as jd

# Equal priors, identity covariances, centres = means + t * move. The error at t = 0 and its second
# derivative come from separate code: adaptive quadrature, and finite differences of it.
MULTICLASS_CASES = [
    (
        [[-1.0, -0.5], [1.2, -0.3], [0.1, 1.4]],
        [[1.0, 0.3], [-0.2, 0.5], [0.4, -0.8]],
        0.2311162196904667,
        0.035079662530992615,
    ),
    (
        [[0.0, 0.0, 0.0], [2.2, 0.0, 0.0], [0.8, 2.0, 0.0], [1.0, 0.6, 1.9]],
        [[1.0, 0.3, 0.0], [-0.2, 0.5, 0.4], [0.4, -0.8, 0.1], [0.0, 0.2, -0.6]],
        0.2676582865998589,
        0.031786388406683054,
    ),
]
Phi = stats.norm.cdf


def make_random_model(seed, k, p):
    rng = np.random.default_rng(seed)
    roots = np.eye(p) + rng.normal(size=(k, p, p)) * 0.5 / p**0.5
    priors = rng.dirichlet(np.full(k, 5))
    return jd.GaussianMixture(rng.normal(size=(k, p)), roots @ roots.mT, priors=priors)


def make_quadratic_rule(centers):
    k, p = centers.shape
    return jd.QuadraticRule(centers, np.tile(np.eye(p), (k, 1, 1)), np.zeros(k))


def make_nearest_center_rule(centers):
    return jd.NearestCenterRule(centers, clustering=False)


def compute_orthant_error(centers, model):
    """The error of the nearest centre, by SciPy's multivariate normal distribution function."""
    right = 0
    for j, (mean, covariance) in enumerate(zip(model.means, model.covariances, strict=True)):
        others = np.delete(centers, j, axis=0)
        normals = others - centers[j]
        limits = (normals * ((others + centers[j]) / 2 - mean)).sum(axis=1)
        distribution = stats.multivariate_normal(
            cov=normals @ covariance @ normals.T,
            allow_singular=True,
            seed=0,
            abseps=1e-6 if len(centers) <= 4 else 3e-5,
        )
        right += model.priors[j] * distribution.cdf(limits)
    return 1 - right


def compute_derivatives(function):
    """The first two derivatives at zero, by autodiff and by seven-point differences."""
    with jax.enable_x64(True):
        exact = jax.jit(lambda t: jax.jvp(jax.grad(function), (t,), (1.0,)))(0.0)
        exact = [float(value) for value in exact]
    step = 0.01
    values = np.array([function(step * i) for i in range(-3, 4)])
    first, second = [-1, 9, -45, 0, 45, -9, 1] @ values, [2, -27, 270, -490, 270, -27, 2] @ values
    return exact, [first / (60 * step), second / (180 * step**2)]


@pytest.mark.parametrize(("means", "move", "error", "curvature"), MULTICLASS_CASES)
def test_error_rate_and_its_second_derivative_match_the_reference(means, move, error, curvature):
    def compute_perturbed_error(t):
        return jd.error_rate(
            make_nearest_center_rule(np.array(means) + t * np.array(move)),
            jd.GaussianMixture(means),
        )

    assert compute_perturbed_error(0.0) == pytest.approx(error, abs=1e-9)
    assert compute_derivatives(compute_perturbed_error)[0] == pytest.approx(
        [0, curvature], abs=1e-9
    )


@given(st.floats(-3, 3), st.floats(0.05, 0.95), st.floats(0.1, 4))
def test_univariate_two_class_error_matches_the_closed_form(cut, prior, deviation):
    model = jd.GaussianMixture([-1, 1], variances=[1, deviation**2], priors=[prior, 1 - prior])
    error = prior * Phi(-1 - cut) + (1 - prior) * Phi((cut - 1) / deviation)
    backwards = [[cut + 1], [cut - 1]]
    assert jd.error_rate(make_nearest_center_rule(backwards), model) == pytest.approx(1 - error)
    matched = jd.error_rate(jd.NearestCenterRule(backwards), model)
    assert matched == pytest.approx(min(error, 1 - error))


def test_tiny_error_rate_keeps_its_relative_accuracy():
    model = jd.GaussianMixture([-12, 12])
    assert jd.error_rate(jd.bayes_rule(model), model) == pytest.approx(Phi(-12), rel=1e-10, abs=0)


@given(st.integers(0, 999))
def test_polygon_and_slice_integrals_agree_and_bayes_error_is_minimal(seed):
    model, centers = make_random_model(seed, 3, 2), make_random_model(seed + 1, 3, 2).means
    error = jd.error_rate(make_nearest_center_rule(centers), model)
    assert jd.error_rate(make_quadratic_rule(centers), model) == pytest.approx(error, abs=1e-7)
    orders = itertools.permutations(centers)
    minimum = min(
        jd.error_rate(make_nearest_center_rule(np.array(order)), model) for order in orders
    )
    assert jd.error_rate(jd.NearestCenterRule(centers), model) == pytest.approx(minimum)
    assert jd.error_rate(jd.bayes_rule(model), model) <= minimum


@pytest.mark.parametrize(
    "centers",
    [
        [[-1.0, -0.5], [1.2, -0.3], [0.1, 1.4]],
        [[-2.0, -1.0], [0.0, 0.0], [3.0, 1.5]],
        [[-2.0, 0.0], [0.0, 1e-9], [3.0, 0.0]],
    ],
    ids=["general", "collinear", "nearly collinear"],
)
def test_derivatives_in_rule_and_covariances_match_finite_differences(centers):
    model, move = make_random_model(0, 3, 2), make_random_model(1, 3, 2)

    def compute_perturbed_error(t):
        distribution = model.copy_with(means=model.means + t, spread=model.spread + t * move.spread)
        return jd.error_rate(
            make_nearest_center_rule(np.array(centers) + t * move.means), distribution
        )

    exact, differences = compute_derivatives(compute_perturbed_error)
    assert exact == pytest.approx(differences, abs=1e-6)
    assert compute_perturbed_error(0.0) == pytest.approx(
        jd.error_rate(make_quadratic_rule(np.array(centers)), model), 1e-7
    )


@pytest.mark.parametrize("p", [1, 3])
def test_error_of_four_collinear_classes_matches_the_closed_form(p):
    model = jd.GaussianMixture(np.outer([0, 2, 4, 6], np.ones(p) / p**0.5))
    assert jd.error_rate(make_nearest_center_rule(model.means), model) == pytest.approx(
        1.5 * Phi(-1), abs=1e-9
    )


def test_error_derivatives_where_four_cells_meet_match_finite_differences():
    model = jd.GaussianMixture([[-1, -1], [-1, 1], [1, -1], [1, 1]])
    move = make_random_model(0, 4, 2).means / 20

    def compute_perturbed_error(t):
        return jd.error_rate(make_nearest_center_rule(model.means + t * move), model)

    assert compute_perturbed_error(0.0) == pytest.approx(1 - Phi(1) ** 2, abs=1e-9)
    exact, differences = compute_derivatives(compute_perturbed_error)
    assert exact == pytest.approx(differences, abs=1e-6)


def test_error_rate_is_exact_for_coincident_boundaries_and_duplicate_centres():
    model = jd.GaussianMixture([[-1, 0], [0, 0], [1, 0]])
    rule_without_middle_class = jd.LinearRule([[0, 1, 2], [0, 0, 0]], [0, 0, 0])
    assert jd.error_rate(rule_without_middle_class, model) == pytest.approx((1 + 2 * Phi(-1)) / 3)
    duplicate_centers = np.array([[-1.0, 0], [1, 0], [1, 0]])
    for rule in make_nearest_center_rule(duplicate_centers), make_quadratic_rule(duplicate_centers):
        assert jd.error_rate(rule, model) == pytest.approx((Phi(-1) + 1.5) / 3)


def test_error_rate_is_accurate_for_a_distant_centre_and_offset_data():
    model = jd.GaussianMixture(np.array([[-1, 0], [0, 0], [1, 0]]) + 1e9)
    centers = np.array([[-1, 0], [1e14, 0], [1, 0]]) + 1e9
    assert jd.error_rate(make_nearest_center_rule(centers), model) == pytest.approx(
        (1 + 2 * Phi(-1)) / 3
    )


@pytest.mark.parametrize(("k", "p", "tolerance"), [(4, 3, 3e-6), (6, 4, 1e-4), (5, 8, 1e-4)])
def test_error_of_linear_rules_matches_scipy(k, p, tolerance):
    model = make_random_model(2, k, p)
    expected = compute_orthant_error(model.means, model)
    assert jd.error_rate(make_nearest_center_rule(model.means), model) == pytest.approx(
        expected, abs=tolerance
    )


def test_error_rate_matches_many_permuted_clusters_to_classes():
    model = jd.GaussianMixture(np.arange(7) * 3)
    shuffled = jd.NearestCenterRule(model.means[[3, 0, 6, 1, 5, 2, 4]])
    assert jd.error_rate(shuffled, model) == pytest.approx(12 / 7 * Phi(-1.5))


def test_unmatched_clusters_or_classes_count_as_errors():
    three, two = jd.GaussianMixture([-2, 0, 2], priors=[0.4, 0.2, 0.4]), jd.GaussianMixture([-2, 2])
    assert jd.error_rate(jd.NearestCenterRule(two.means), three) == pytest.approx(
        0.2 + 0.8 * Phi(-2)
    )
    assert jd.error_rate(jd.NearestCenterRule(three.means), two) == pytest.approx(Phi(-1))
    assert jd.error_rate(jd.NearestCenterRule([[0]]), three) == pytest.approx(0.6)


@pytest.mark.parametrize("p", [1, 2, 20])
@given(distance=st.floats(0, 8), ratio=st.floats(1.02, 30))
def test_error_of_spherical_classes_with_unequal_variances_matches_the_closed_form(
    p, distance, ratio
):
    model = jd.GaussianMixture(np.outer([0, distance], np.eye(p)[0]), variances=[1, ratio])
    center = -distance / (
        ratio - 1
    )  # The low-variance class is predicted inside a ball about this point.
    squared_radius = ratio * center**2 + p * np.log(ratio) * ratio / (ratio - 1)
    narrow = stats.ncx2.sf(squared_radius, p, center**2 + 1e-14)
    wide = stats.ncx2.cdf(squared_radius / ratio, p, (distance - center) ** 2 / ratio + 1e-14)
    error = jd.error_rate(jd.bayes_rule(model), model)
    assert error == pytest.approx((narrow + wide) / 2, abs=1e-8)


@given(st.integers(0, 999))
def test_error_by_inversion_equals_error_by_slices(seed):
    model, rule = make_random_model(seed, 2, 2), jd.bayes_rule(make_random_model(seed + 1, 2, 2))
    padded = jax.tree.map(lambda leaf: leaf[[0, 1, 1]], rule)
    padded = padded.replace(intercept=np.append(rule.intercept, -np.inf))
    assert jd.error_rate(padded, model) == pytest.approx(jd.error_rate(rule, model), abs=1e-7)


@pytest.mark.parametrize(("k", "p"), [(3, 1), (2, 2)])
def test_quadratic_rule_derivatives_at_a_linear_boundary_match_finite_differences(k, p):
    model, move = make_random_model(3, k, p), make_random_model(4, k, p)
    flat = make_quadratic_rule(np.arange(k)[:, None] * np.ones(p))

    def compute_perturbed_error(t):
        centers, factors = flat.centers + t * move.means, flat.factors + t * move.covariances / 5
        return jd.error_rate(flat.replace(centers=centers, factors=factors), model)

    exact, differences = compute_derivatives(compute_perturbed_error)
    assert exact == pytest.approx(differences, abs=1e-6)


def test_error_by_point_counting_meets_its_stated_accuracy():
    model = make_random_model(5, 4, 3)
    exact = jd.error_rate(make_nearest_center_rule(model.means), model)
    assert jd.error_rate(make_quadratic_rule(model.means), model) == pytest.approx(exact, abs=1e-3)


@pytest.mark.parametrize("p", [1, 2])
def test_bayes_error_of_heavy_tailed_classes_matches_the_reference(p):
    means = np.outer([-1, -1, 1, 1], np.eye(p)[0])
    priors = [0.4, 0.1, 0.4, 0.1]
    model = jd.GaussianMixture(means, variances=[1, 9, 1, 9], priors=priors, labels=[0, 0, 1, 1])
    expected = 0.8 * Phi(-1) + 0.2 * Phi(-1 / 3)
    assert jd.error_rate(jd.bayes_rule(model), model) == pytest.approx(expected, abs=1e-7)


def test_bayes_error_is_the_mass_under_all_but_the_highest_density():
    model = make_random_model(6, 3, 1)
    distributions = stats.norm(model.means[:, 0], model.variances**0.5)
    right, _ = integrate.quad(
        lambda x: (model.priors * distributions.pdf(x)).max(), -15, 15, limit=500
    )
    assert jd.error_rate(jd.bayes_rule(model), model) == pytest.approx(1 - right, abs=1e-7)


def test_minimising_the_error_finds_the_bayes_threshold():
    model = jd.GaussianMixture([-1, 1], priors=[0.3, 0.7])
    slope = jax.jit(jax.grad(lambda t: jd.error_rate(jd.LinearRule([[0, 1]], [0, -t]), model)))
    assert optimize.brentq(slope, -2, 2) == pytest.approx(np.log(3 / 7) / 2, abs=1e-5)


def test_error_under_contamination_is_the_weighted_sum_of_errors():
    model, rule = (
        jd.GaussianMixture([-1, 1], priors=[0.3, 0.7]),
        make_nearest_center_rule([[-1], [1]]),
    )
    for outliers, y, outlier_error in [
        ([5.0], None, 0.3),
        ([5.0], 0, 1),
        ([5.0, -5.0], [1, 1], 0.5),
    ]:
        error = jd.error_rate(rule, jd.Contaminated(model, outliers, 0.1, y=y))
        assert error == pytest.approx(0.9 * Phi(-1) + 0.1 * outlier_error)
    error = jd.error_rate(rule, jd.Contaminated(model, jd.GaussianMixture([2]), 0.1))
    assert error == pytest.approx(0.9 * Phi(-1) + 0.1 * (0.3 * Phi(2) + 0.7 * Phi(-2)))


def test_error_rate_matches_a_test_sample_by_name():
    rule = jd.LinearRule([[0, 1], [0, 0]], [0, 0], classes=("low", "high"), columns=("u", "v"))
    frame = pd.DataFrame({"v": [9, -9, 9, -9], "u": [-1, 1, 2, -3]})
    test = jd.Sample(frame, ["low", "high", "low", "low"], weights=[1, 1, 3, 1])
    assert jd.error_rate(rule, test) == pytest.approx(0.5)
    assert jd.error_rate(rule, jd.Sample(frame, ["high"] * 4)) == pytest.approx(0.5)
    with pytest.raises(ValueError, match="chooses among"):
        jd.error_rate(rule, jd.Sample(frame, [0, 1, 0, 1]))


def test_error_gradient_on_a_test_sample_estimates_the_population_gradient():
    model = jd.GaussianMixture([-1, 1], priors=[0.3, 0.7])
    slope = jax.grad(
        lambda t, distribution: jd.error_rate(jd.LinearRule([[0, 1]], [0, -t]), distribution)
    )
    exact = 0.7 * stats.norm.pdf(0.5, 1) - 0.3 * stats.norm.pdf(0.5, -1)
    assert slope(0.5, model.draw(0, 50_000)) == pytest.approx(exact, abs=0.012)


def test_error_rate_rejects_invalid_arguments_and_unsupported_derivatives():
    model = make_random_model(0, 3, 2)
    rule, test = jd.bayes_rule(model), jd.Sample([[0, 1], [1, 0]], [0, 1])
    with pytest.raises(ValueError, match="finite differences"):
        jax.grad(jd.error_rate)(rule, model)
    with pytest.raises(ValueError, match="only a first derivative"):
        jax.hessian(lambda t: jd.error_rate(jd.LinearRule([[0, 1], [0, 1]], [0, t]), test))(0.0)
    with pytest.raises(ValueError, match="needs labels"):
        jd.error_rate(rule, jd.Sample([[0, 1]]))
    with pytest.raises(ValueError, match="takes 2 features"):
        jd.error_rate(rule, jd.GaussianMixture([0, 1, 2]))
    with pytest.raises(ValueError, match="NaN"):
        jd.error_rate(make_nearest_center_rule(np.full((3, 2), np.nan)), model)
    with pytest.raises(TypeError, match="fit a procedure"):
        jd.error_rate(jd.TrimmedKMeans(2), model)


def test_invalid_model_gives_nan_only_in_its_own_batch_element():
    def compute_error(variance):
        model = jd.GaussianMixture([[-1, 0], [1, 0]], variances=variance)
        return jd.error_rate(jd.bayes_rule(model), model)

    errors = jax.jit(jax.vmap(compute_error))(np.array([1, -1, 4], np.float32))
    np.testing.assert_allclose(errors, [Phi(-1), np.nan, Phi(-0.5)], atol=1e-5)
