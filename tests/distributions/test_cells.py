"""Integrals over quadratic cells, and expectations of integrands with kinks and jumps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import jaxdiscrim as jd

PLANE = jd.GaussianMixture([[-1, 0.3], [1, 0]], [[[1, 0.4], [0.4, 2]], [[0.5, 0], [0, 1]]])


def make_cells(k, p, **options):
    rng = np.random.default_rng(p)
    factors = np.eye(p) + 0.3 * rng.normal(size=(k, p, p)) / p**0.5
    return jd.Cells(rng.normal(size=(k, p)) / p**0.5, factors, rng.normal(size=k), 2 + p, **options)


def count_rows(cells, x):
    """The integrals by their definition, in NumPy."""
    offsets = x - cells.centers[:, None]
    costs = ((offsets @ cells.factors.mT) ** 2).sum(axis=2) + cells.offsets[:, None]
    weights = costs == costs.min(axis=0)
    if cells.soft:
        densities = np.exp(-costs / 2)
        weights, costs = densities / densities.sum(axis=0), -2 * np.log(densities.sum(axis=0))
    weights = weights * (costs <= cells.threshold) * (cells.threshold - costs) ** cells.power
    weighted = weights[..., None] * offsets
    sums = weights.sum(1), weighted.sum(1), weighted.mT @ offsets, (weights * costs).sum(axis=1)
    return [total / len(x) for total in sums]


def draw_qmc_rows(model):
    noise = stats.norm.ppf(
        stats.qmc.Sobol(model.n_features, rng=0).random(2**20 if model.n_features == 2 else 2**18)
    )
    return np.concatenate(
        [m + noise @ f.T for m, f in zip(model.means, model.factors, strict=True)]
    )


@given(st.floats(0, 8), st.floats(0.01, 100), st.floats(1e-3, 1e4))
def test_ball_mass_is_a_noncentral_chi_square(distance, variance, threshold):
    model = jd.GaussianMixture([[distance, 0, 0, 0, 0]], variances=variance)
    mass = model.integrate_cells(jd.Cells(np.zeros((1, 5)), threshold=threshold)).mass[0]
    expected = stats.ncx2.cdf(threshold / variance, 5, distance**2 / variance + 1e-300)
    assert mass == pytest.approx(expected, rel=1e-7, abs=1e-30)


@pytest.mark.parametrize(
    ("k", "p", "options", "tolerance"),
    [
        (1, 5, {"power": 2}, 1e-3),
        (3, 2, {}, 3e-4),
        (2, 2, {"soft": True}, 3e-4),
        (2, 5, {}, 1e-2),
    ],
)
def test_model_and_sample_integrals_match_counted_rows(k, p, options, tolerance):
    model = PLANE if p == 2 else jd.GaussianMixture(np.eye(2, p), variances=[1, 2])
    cells, x = make_cells(k, p, **options), draw_qmc_rows(model)
    expected = count_rows(cells, x)
    for distribution, rtol in (model, tolerance), (jd.Sample(x), 1e-10):
        actual = jax.tree.leaves(distribution.integrate_cells(cells))
        for value, reference in zip(actual, expected, strict=True):
            np.testing.assert_allclose(value, reference, atol=rtol * max(abs(reference).max(), 1))


@pytest.mark.parametrize("k", [1, 2])
def test_second_derivatives_in_the_plane_match_differences(k):
    cells, rng = make_cells(k, 2), np.random.default_rng(0)
    direction = jax.tree.map(lambda leaf: rng.normal(size=np.shape(leaf)), cells)

    def integrate(step):
        moved = jax.tree.map(lambda leaf, change: leaf + step * change, cells, direction)
        return PLANE.integrate_cells(moved).second

    def differentiate(function):
        return lambda step: jax.jvp(function, (step,), (1.0,))[1]

    with jax.enable_x64(True):
        values = np.stack([integrate(step) for step in 1e-3 * np.arange(-2, 3)], axis=-1)
        slope, curvature = jax.jit(lambda t: jax.jvp(differentiate(integrate), (t,), (1.0,)))(0.0)
        np.testing.assert_allclose(slope, values @ [1, -8, 0, 8, -1] / 12e-3, atol=1e-6)
        np.testing.assert_allclose(curvature, values @ [-1, 16, -30, 16, -1] / 12e-6, atol=1e-4)


def test_identity_factors_give_the_nearest_center_cells():
    centers = make_cells(3, 2).centers
    general = PLANE.integrate_cells(
        jd.Cells(centers, np.tile(np.eye(2), (3, 1, 1)), np.zeros(3), 4)
    )
    nearest = PLANE.cell_moments(centers, 2.0)
    for actual, expected in zip(
        (general.mass, general.first, general.cost), jax.tree.leaves(nearest), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-7)


@pytest.mark.parametrize(("radius", "tolerance"), [(np.inf, 2e-3), (5.0, 1e-2)])
def test_nearest_center_cells_take_many_features(radius, tolerance):
    p = 20
    spread = {"variances": [1, 1.5]} if radius < np.inf else {"covariances": np.eye(p) + 0.3}
    model, centers = jd.GaussianMixture(2 * np.eye(2, p), **spread), 1.5 * np.eye(3, p)
    expected = jd.Sample(draw_qmc_rows(model)).cell_moments(centers, radius)
    actual = model.cell_moments(centers, radius)
    np.testing.assert_allclose(actual.mass, expected.mass, atol=tolerance)
    np.testing.assert_allclose(actual.first, expected.first, atol=tolerance)
    np.testing.assert_allclose(
        actual.inertia, expected.inertia, atol=tolerance * expected.inertia.sum()
    )


def test_select_class_conditions_on_the_class():
    model = jd.Contaminated(jd.GaussianMixture([-1, 1], priors=[0.25, 0.75]), [9.0], 0.2, y=0)
    means = [model.select_class(code).expect(lambda x, _: x[0]) for code in range(2)]
    np.testing.assert_allclose(means, [4, 1])
    sample = jd.Sample([1.0, 3, 8], [0, 0, 1]).select_class(0)
    assert sample.expect(lambda x, _: x[0]) == pytest.approx(2)


def test_expect_integrates_between_kinks_and_jumps():
    value = jd.GaussianMixture([0.3]).expect(lambda x, _: jnp.clip(x[0], -1, 1) ** 2 + (x[0] > 2))
    clipped = stats.norm(0.3).expect(lambda x: min(x * x, 1), points=[-1, 1], lb=-12, ub=12)
    assert value == pytest.approx(clipped + stats.norm.sf(1.7), abs=1e-10)


@pytest.mark.parametrize(
    "integrand",
    [
        lambda x, _: jnp.floor(x[0]),
        lambda x, _: x[x.argmax()],
        lambda x, _: x[0].astype(int) * 1.0,
        lambda x, _: jax.lax.fori_loop(0, 2, lambda _, total: abs(total - x[0]), x[1]),
    ],
)
def test_expect_refuses_discontinuities_without_a_level(integrand):
    with pytest.raises(ValueError, match="boundaries cannot be located"):
        PLANE.expect(integrand)
