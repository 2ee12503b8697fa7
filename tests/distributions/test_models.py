import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import jaxdiscrim as jd
from jaxdiscrim._numerics.probability.chi_square import compute_cdf_sequence

CORRELATED_MODEL = jd.GaussianMixture(
    [[-1, 0], [1, 0.5], [1, 2]],
    [[[2, 0.5], [0.5, 1]], [[1, -0.3], [-0.3, 0.5]], [[0.5, 0], [0, 3]]],
    priors=[0.3, 0.6, 0.1],
    labels=[0, 1, 1],
)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"covariances": [[1, 0.5], [0, 1]]}, "not symmetric"),
        ({"covariances": [np.eye(2), [[1, 2], [2, 1]]]}, "component 1 is not positive definite"),
        ({"covariances": np.eye(3)}, "must have shape"),
        ({"covariances": np.eye(2), "variances": 1}, "not both"),
        ({"variances": [1, -1]}, "positive and finite, got -1.0 at index 1"),
        ({"priors": [0.5, 0.6]}, "sum of the priors"),
        ({"priors": [1, 0]}, "priors must be positive"),
        ({"labels": [0, 1, 1]}, "each of 2 components"),
    ],
)
def test_gaussian_mixture_rejects_invalid_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        jd.GaussianMixture([[0, 0], [1, 1]], **options)


def test_contaminated_rejects_invalid_arguments():
    with pytest.raises(ValueError, match="share from 0 to 1, got 5"):
        jd.Contaminated(CORRELATED_MODEL, [[0, 0]], 5)
    with pytest.raises(ValueError, match=r"write a single point as \[point\]"):
        jd.Contaminated(CORRELATED_MODEL, [0, 0], 0.1)
    with pytest.raises(ValueError, match="not among the classes"):
        jd.Contaminated(CORRELATED_MODEL, [[0, 0]], 0.1, y=2)


def test_spherical_covariances_are_detected_and_pickled():
    model = pickle.loads(pickle.dumps(jd.GaussianMixture([[0, 0], [1, 1]], 4 * np.eye(2))))
    assert model.is_round
    assert model.variances.tolist() == [4, 4]
    assert not CORRELATED_MODEL.is_round


@pytest.mark.parametrize("y", [None, 1])
def test_integrals_match_a_large_sample(y):
    model = jd.Contaminated(CORRELATED_MODEL, [[4, 1], [0, -2]], 0.2, y=y)
    sample = model.draw(0, 200_000)
    origins = np.array([[0.5, 0], [0, 1]])
    offsets = sample.x - origins[sample.y]
    moments = model.class_moments(origins)
    assert_allclose(moments.mass, np.bincount(sample.y) / 200_000, atol=0.005)
    assert_allclose(moments.first, np.eye(2)[sample.y].T @ offsets / 200_000, atol=0.015)
    assert_allclose(moments.scatter, offsets.T @ offsets / 200_000, atol=0.05)
    below = (sample.x @ [1, 2] <= np.array([[0], [3]])).mean(axis=1)
    assert_allclose(model.mass_below([1, 2], [0, 3]), below, atol=0.005)
    assert_allclose(model.expect(lambda x, code: x * code), sample.y @ sample.x / 2e5, atol=0.015)


def test_draw_with_fixed_sizes_gives_exact_counts():
    sample = jd.Contaminated(CORRELATED_MODEL, [[50, 50]], 0.1).draw(1, 200, fixed_sizes=True)
    assert np.bincount(sample.y).tolist() == [60, 140]
    assert np.bincount(sample.y[sample.x[:, 0] == 50]).tolist() == [6, 14]


def test_expectation_of_a_score_times_a_polynomial_is_exact():
    along = np.array([[3.0], [0], [4]])
    model = jd.GaussianMixture([[0.2, 1, 0]])
    value = jax.jit(
        lambda: model.expect(lambda x, _: jax.nn.sigmoid(x @ along)[0] * x[1] ** 2, along)
    )
    exact, _ = integrate.quad(lambda z: special.expit(0.6 + 5 * z) * stats.norm.pdf(z), -9, 9)
    with jax.enable_x64(True):
        assert_allclose(value(), 2 * exact, rtol=1e-9)


@given(st.floats(0, 150), st.floats(-5, 5))
def test_noncentral_chi_square_matches_scipy(shift, gap):
    square = max(shift + gap, 0.01) ** 2
    with jax.enable_x64(True):
        values = jax.jit(compute_cdf_sequence, static_argnums=(2, 3))(
            np.array([square / 2]), shift**2 / 2, 1.5, 2
        )
    assert_allclose(values[:, 0], stats.ncx2.cdf(square, [3, 5], shift**2 + 1e-30), atol=1e-8)


@given(st.floats(-4, 2), st.floats(0, 6.3), st.floats(-2, 2), st.floats(0.1, 3))
def test_axial_and_planar_integrals_agree_at_any_variance(log_width, angle, depth, apart):
    width, centers = np.exp(log_width), np.array([[0, 0], [apart, 0.0]])
    mean = (1 + depth * width) * np.array([[np.cos(angle), np.sin(angle)]])
    model = jd.GaussianMixture(mean, variances=width**2)
    axial = model.cell_moments(centers, 1.0)
    planar = model.copy_with(spread=model.covariances).cell_moments(centers, 1.0)
    for ours, theirs in zip(jax.tree.leaves(axial), jax.tree.leaves(planar), strict=True):
        assert_allclose(ours, theirs, atol=1e-7)


def test_planar_derivative_where_four_cells_meet_matches_finite_differences():
    corners = np.array([[1, 1], [1, -1], [-1, 1], [-1, -1.0]])
    move = np.random.default_rng(0).normal(size=(4, 2))

    def compute_masses(t):
        return jd.GaussianMixture([[0.3, 0.1]]).cell_moments(corners + t * move, jnp.inf).mass

    with jax.enable_x64(True):
        both = jax.jit(lambda t: jax.jvp(compute_masses, (t,), (1.0,)))
        assert_allclose(both(0.0)[1], (both(1e-6)[0] - both(-1e-6)[0]) / 2e-6, atol=1e-5)


def test_ray_integral_matches_the_axial_integral_and_rejects_many_features():
    model = jd.GaussianMixture([[-1, 0, 0.5], [1, 0.3, 0]], variances=[0.5, 2])
    centers = np.array([[-1, 0.2, 0], [1.2, 0, 0]])
    for radius, tolerance in ((2.0, 1e-3), (np.inf, 1e-10)):
        rays = model.copy_with(spread=model.covariances).cell_moments(centers, radius)
        exact = model.cell_moments(centers, radius)
        assert_allclose(rays.mass, exact.mass, atol=tolerance)
        assert_allclose(rays.first, exact.first, atol=tolerance)
    with pytest.raises(ValueError, match="at most 12 features"):
        jd.GaussianMixture(np.eye(13)[:3], np.eye(13) + 1).cell_moments(np.eye(13)[:3], 1.0)
