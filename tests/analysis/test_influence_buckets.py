"""Influence analyses compile once per bucket of row counts, and padding changes no result."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxdiscrim as jd
from tests.compilations import record_compilations
from tests.padding import assert_shares_bucket_and_result, disable_padding, make_data

MODEL = jd.GaussianMixture([-1, 1], priors=[0.4, 0.6])


def find_rows(procedure, x, y, **options):
    result = jd.find_influential_rows(procedure, x, y, **options)
    return result.rows, result.values, result.predicted


ANALYSES = {
    "empirical_influence": lambda x, y: jd.empirical_influence(jd.Logistic(), x, y),
    "standard_errors": lambda x, y: jd.standard_errors(
        jd.TrimmedKMeans(3, 0.1), x + 8 * np.eye(3, 2)[y]
    ),
    "a user's statistic": lambda x, y: jd.standard_errors(
        jd.RobustLDA(), x, y, of=lambda fit: {"means": fit.means, "prior": fit.priors[0]}
    ),
    "summarize_estimates": lambda x, y: jd.summarize_estimates(jd.LDA(), x, y, weights=y + 1),
    "find_influential_rows": lambda x, y: find_rows(
        jd.Logistic(), x, np.arange(len(x)) % 2, of=1, z_value="model", target=2.5, max_share=0.3
    ),
    "influence": lambda x, y: jd.influence(jd.LDA(), MODEL, x[:, 0], y % 2),
}


@pytest.mark.parametrize("analyze", ANALYSES.values(), ids=ANALYSES)
def test_an_analysis_compiles_once_per_bucket_and_equals_the_unpadded_one(analyze):
    assert_shares_bucket_and_result(analyze)


def test_a_statistic_of_a_row_field_has_the_influence_of_its_formula():
    x, _ = make_data(150)

    def compute_distance(fit):
        offset = x[7] - fit.location
        return jax.numpy.sqrt(offset @ jax.numpy.linalg.solve(fit.covariance, offset))

    assert_allclose(
        jd.empirical_influence(jd.SEstimator(), x, of=lambda fit: fit.distances[7]),
        jd.empirical_influence(jd.SEstimator(), x, of=compute_distance),
        atol=1e-8,
    )


def test_the_default_statistic_compiles_only_kernels():
    x = np.random.default_rng(0).normal(size=(60, 17))
    with record_compilations() as names:
        jd.summarize_estimates(jd.LDA(), x, np.arange(60) % 2)
    assert len(names) <= 3, names


def test_influence_over_several_blocks_of_rows_equals_the_sandwich_formula():
    x, y = make_data(5003)
    y = y == 0
    with disable_padding():  # The blocks then have a remainder.
        probabilities = jd.Logistic().fit(x, y).predict_proba(x)[:, 1]
        influence = jd.empirical_influence(jd.Logistic(), x, y)[..., 0]
    design = np.c_[np.ones(len(x)), x]
    information = design.T * (probabilities * (1 - probabilities)) @ design / len(x)
    expected = design * (y - probabilities)[:, None] @ np.linalg.inv(information)
    assert_allclose(influence, expected, rtol=1e-6, atol=1e-7)
