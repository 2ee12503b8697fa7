import jax
import numpy as np
import pandas as pd
import pytest

import jaxdiscrim as jd
from tests.planning.oracles import MU, SIGMA, make_random_covariances

SIGMA3 = make_random_covariances(np.random.default_rng(3), 3)
DIAGONAL3 = np.diag(SIGMA3.diagonal())
ALL_PATTERNS = np.indices((2, 2, 2)).reshape(3, -1).T.astype(bool)


def test_designs_match_their_closed_forms():
    inv, gamma = np.linalg.inv, np.array([0, 0.5, 3])[:, None, None]
    pairs = [
        (jd.brailovsky_design(SIGMA3), DIAGONAL3),
        (jd.overlap_design(SIGMA3, 4, estimator="mean"), DIAGONAL3 + (SIGMA3 - DIAGONAL3) / 4),
        (jd.overlap_design(SIGMA, 4), inv(inv(SIGMA) / 4 + np.eye(2) * 3 / 4)),
        (jd.supplement_design(SIGMA3, gamma.ravel()), inv(inv(SIGMA3) + gamma * inv(DIAGONAL3))),
        (
            jd.supplement_design(SIGMA3, gamma.ravel(), estimator="mean"),
            (SIGMA3 + gamma * DIAGONAL3) / (1 + gamma) ** 2,
        ),
    ]
    for design, formula in pairs:
        np.testing.assert_allclose(design, formula, rtol=1e-12, atol=1e-14)


def test_overlap_design_errors_match_the_reference():
    designs = [SIGMA, *(jd.overlap_design(SIGMA, 2, estimator=e) for e in ("gls", "mean"))]
    errors = jd.exact_error(jd.Study(MU, SIGMA, designs))
    np.testing.assert_allclose(errors, [0.070350, 0.071520, 0.074665], atol=5e-7)


@pytest.mark.parametrize("estimator", ["gls", "mean"])
def test_covariance_of_estimated_means_matches_the_design(estimator):
    unbalanced = ALL_PATTERNS[[7, 6, 6, 6, 3, 1, 1, 0]]
    complete, is_extra = np.ones((8, 3), bool), np.arange(8) >= 2
    separate = np.eye(3, dtype=bool)[[0, 0, 1, 1, 2, 2, 0, 0]] & (np.arange(8) < 6)[:, None]
    options = {"estimator": estimator}
    designs = [
        (separate, False, jd.brailovsky_design(SIGMA3) / 2),
        (ALL_PATTERNS, False, jd.overlap_design(SIGMA3, 2, **options) / 4),
        (complete, is_extra, jd.supplement_design(SIGMA3, 3, **options) / 2),
        (unbalanced, False, jd.pattern_design(SIGMA3, unbalanced, **options) / 8),
    ]
    estimate = jax.jit(
        jax.vmap(
            lambda x, flags: jd.estimate_means(x, sigma=SIGMA3, independent=flags, **options),
            (0, None),
        )
    )
    rng, n, mean = np.random.default_rng(0), 20_000, np.array([1.0, -2, 3])
    for observed, independent, stated in designs:
        independent = np.broadcast_to(independent, 8)
        draws = (rng.multivariate_normal(mean, s, (n, 8)) for s in (DIAGONAL3, SIGMA3))
        fits = estimate(
            np.where(observed, np.where(independent[:, None], *draws), np.nan), independent
        )
        means, deviations = np.asarray(fits.means[:, 0]), np.sqrt(stated.diagonal())
        assert (abs(means.mean(axis=0) - mean) < 4 * deviations / np.sqrt(n)).all()
        tolerance = 4 * np.sqrt(2 / n) * np.outer(deviations, deviations)
        assert (abs(np.cov(means.T) - stated) < tolerance).all()
        np.testing.assert_allclose(fits.covariances[0, 0], stated, rtol=1e-4, atol=1e-6)


def test_estimate_means_handles_a_frame_with_a_large_offset():
    x = pd.DataFrame({"u": [0, 2, 5, None], "v": [0, None, 5, 7]}, dtype="Float64") + 1e8
    fit = jd.estimate_means(x, list("aabb"), sigma=[[1, 0.5], [0.5, 1]], prior1=0.2)
    np.testing.assert_allclose(fit.means - 1e8, [[1, 0.5], [5.5, 6]], atol=1e-7)
    scores = fit.rule.scores(pd.DataFrame([[3.25, 3.25]], columns=["v", "u"]) + 1e8)
    assert scores[0, 1] - scores[0, 0] == pytest.approx(np.log(0.25), abs=1e-6)
    assert "Estimated means" in repr(fit)
    narrowed = jax.jit(lambda x: jd.estimate_means(x, sigma=SIGMA))(
        x.to_numpy(float, na_value=np.nan)
    )
    assert np.isnan(narrowed.means).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jd.pattern_design(SIGMA, [[1, 0], [1, 1]], [3, 0]), "Feature 1 is never observed"),
        (lambda: jd.pattern_design(SIGMA, [[0, 2]]), "observed must hold booleans"),
        (lambda: jd.pattern_design(SIGMA, [[1, 1]], [1, 2]), "counts must hold one number"),
        (lambda: jd.overlap_design(SIGMA, 0.5), "at least 1"),
        (lambda: jd.overlap_design(np.eye(15), 2), "limit of 14"),
        (lambda: jd.supplement_design(SIGMA, -1), "gamma must be"),
        (lambda: jd.supplement_design(SIGMA, 1, estimator="best"), "estimator must be"),
        (
            lambda: jd.estimate_means([[1, 2], [3, None]], ["a", "b"], sigma=SIGMA),
            "Feature 1 is never observed in class 'b'",
        ),
    ],
)
def test_design_functions_reject_invalid_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_many_rows_pooled_by_pattern_give_the_row_by_row_solution():
    rng = np.random.default_rng(0)
    x, y, separate = rng.normal(size=(200, 3)) + 50, np.arange(200) % 2, rng.random(200) < 0.3
    x[rng.random(x.shape) < 0.3] = np.nan
    information, weighted_sums = np.zeros((2, 3, 3)), np.zeros((2, 3))
    for row, code, is_separate in zip(x, y, separate, strict=True):
        observed_indices = np.ix_(~np.isnan(row), ~np.isnan(row))
        weight = np.zeros((3, 3))
        weight[observed_indices] = np.linalg.inv(
            (DIAGONAL3 if is_separate else SIGMA3)[observed_indices]
        )
        information[code] += weight
        weighted_sums[code] += weight @ np.nan_to_num(row)
    fit = jd.estimate_means(x, y, sigma=SIGMA3, independent=separate)
    np.testing.assert_allclose(fit.covariances, np.linalg.inv(information), rtol=1e-10)
    np.testing.assert_allclose(
        fit.means, np.einsum("cij,cj->ci", fit.covariances, weighted_sums), 1e-10
    )


def test_supplement_design_is_accurate_in_any_units():
    units, gamma = np.outer(*[[1e-8, 1, 1e8]] * 2), np.array([0, 0.5, 1e9])
    inv = np.linalg.inv
    expected = inv(inv(SIGMA3) + gamma[:, None, None] * inv(DIAGONAL3))
    actual = jd.supplement_design(SIGMA3 * units, gamma) / units
    scales = 1 + gamma[:, None, None]
    np.testing.assert_allclose(actual * scales, expected * scales, atol=1e-13)


def test_supplement_design_is_differentiable_at_repeated_eigenvalues_and_masks_invalid_values():
    identity = np.eye(3, dtype=np.float32)
    direction = (SIGMA3 - DIAGONAL3).astype(np.float32)
    _, tangent = jax.jvp(lambda sigma: jd.supplement_design(sigma, 1.0), (identity,), (direction,))
    np.testing.assert_allclose(tangent, direction / 4, atol=1e-6)
    traced = jax.jit(jd.supplement_design)
    assert np.isnan([traced(identity, -0.5), traced(2 - identity, 0.5)]).all()


def test_comparison_of_a_large_grid_matches_its_settings_in_small_grids():
    rng = np.random.default_rng(0)
    factors, mu = rng.normal(size=(2, 300, 3, 4)), rng.normal(size=(300, 3))
    lam, lam1 = factors @ factors.mT

    def compare_settings(count, second):
        second = None if second is None else second[:count]
        return jd.compare_designs(jd.Study(mu[:count], SIGMA3, lam[:count], 9, 30, lam1=second))

    for second in (None, lam1):
        large, small = (jax.tree.leaves(compare_settings(count, second)) for count in (300, 20))
        for actual, expected in zip(large, small, strict=True):
            np.testing.assert_allclose(actual[:20], expected, rtol=1e-10, atol=1e-12)
