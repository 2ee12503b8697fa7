"""Barra's planning formulas and Ruwet and Haesbroeck's influence functions share no derivation."""

import numpy as np
import pytest

import jaxdiscrim as jd

MU, SIGMA = np.array([1.5, 1.0]), np.array([[1.0, 0.3], [0.3, 2.0]])


def make_known_lda_and_model(prior1):
    priors = [1 - prior1, prior1]
    return jd.LDA(priors=priors, covariance=SIGMA), jd.GaussianMixture(
        [0 * MU, MU], SIGMA, priors=priors
    )


@pytest.mark.parametrize("prior1", [0.5, 0.3])
def test_excess_error_of_lda_is_barras_expansion(prior1):
    n = 1000
    study = jd.Study(MU, SIGMA, n0=n * (1 - prior1), n1=n * prior1, prior1=prior1)
    barra = n * (jd.expansion_error(study) - study.bayes_error)
    assert jd.excess_error(*make_known_lda_and_model(prior1)) == pytest.approx(barra, rel=1e-9)


@pytest.mark.parametrize("prior1", [0.5, 0.3])
def test_simulate_gives_the_exact_error(prior1):
    result = jd.simulate(*make_known_lda_and_model(prior1), [6, 10], 20_000)
    exact = jd.exact_error(jd.Study(MU, SIGMA, n0=6, n1=10, prior1=prior1))
    assert abs(result.mean - exact) < 4 * result.standard_error < 0.002


@pytest.mark.parametrize("procedure", [jd.LDA(), jd.TrimmedKMeans(2, 0.05, init=[[-2], [2]])])
def test_simulate_gives_the_excess_error(procedure):
    model, n = jd.GaussianMixture([-2, 2]), 600
    result = jd.simulate(procedure, model, n, 3000)
    excess = n * (result.mean - jd.error_rate(jd.bayes_rule(model), model))
    assert (
        abs(excess - jd.excess_error(procedure, model)) < 4 * n * result.standard_error < excess / 8
    )
