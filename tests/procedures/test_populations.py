"""The linear procedures on models, where the general analyses must work with no further code."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxdiscrim as jd
from tests.procedures.oracles import X, Y, fit_ignoring_warnings

MODEL = jd.GaussianMixture([[-1, 0], [1, 0]])
PROCEDURES = [jd.LDA(), jd.LDA(priors=[0.5, 0.5]), jd.Logistic()]

# The closed forms of the second-order influence and of the loss at MODEL, evaluated independently:
# two coordinates, the class, and a value for each of PROCEDURES.
SECOND_ORDER = np.array(
    [
        [-1.6, 0.7, 0, 0.05768582072536, 0.1060799656292, 0.01094383960263],
        [-1.6, 0.7, 1, 4.672551478754, 3.172332986736, 6.586495560113],
        [0.55, -1.1, 0, 3.47724634597, 2.485166375442, 5.956445063499],
        [0.55, -1.1, 1, 1.124323020746, 0.6645786441599, 0.6599929256474],
        [2.0, 0.9, 0, 7.007472182074, 5.31367711044, 8.357663993277],
        [2.0, 0.9, 1, 0.0, 0.2419707245191, 0.002803683926311],
        [5.0, 4.0, 0, 201.5616135244, 198.4159941057, 81.39179897368],
        [5.0, 4.0, 1, 37.02152085143, 38.71531592306, 1.677610012911e-07],
    ]
)
LOSSES = [0.4839414490383, 0.3629560867787, 0.5381917007563]


@pytest.mark.parametrize("index", range(3))
def test_influence_and_excess_error_match_closed_forms(index):
    x, y = SECOND_ORDER[:, :2], SECOND_ORDER[:, 2].astype(int)
    values = jd.influence(PROCEDURES[index], MODEL, x, y, order=2)
    assert_allclose(values, SECOND_ORDER[:, 3 + index], rtol=1e-7, atol=1e-9)
    assert jd.excess_error(PROCEDURES[index], MODEL) == pytest.approx(LOSSES[index], rel=1e-7)


def test_indicator_regression_on_a_model_has_its_closed_form_and_bounds_its_error():
    model = jd.GaussianMixture([[-1, 0], [1, 0]], priors=[0.3, 0.7])
    fit = jd.IndicatorRegression().fit(model)
    rho_squared = 0.21 * 4 / (1 + 0.21 * 4)
    assert_allclose(
        [fit.rho_squared, fit.residual_variance], [rho_squared, 0.42 * (1 - rho_squared)]
    )
    assert (fit.bounds.basis, fit.left_out) == ("population", None)
    assert jd.error_rate(fit.rule, model) < fit.bounds.two_class.error[1]


@pytest.mark.parametrize(
    "procedure", [jd.Logistic(penalty=0.01), jd.IndicatorRegression()], ids=repr
)
def test_empirical_influence_is_the_derivative_in_a_rows_weight(procedure):
    def get_slope(fit):
        return fit.rule.coef[0, 1]

    up, down = (
        get_slope(fit_ignoring_warnings(procedure, X, Y, weights=2 + step * (np.arange(150) == 70)))
        for step in (1e-4, -1e-4)
    )
    values = jd.empirical_influence(procedure, X, Y, of=get_slope)
    assert values[70] == pytest.approx(300 * (up - down) / 2e-4, rel=1e-6)


def test_stepwise_simulates_but_has_no_population_fit():
    result = jd.simulate(jd.Stepwise(0, max_features=1), MODEL, 150, n_replicates=20)
    assert result.mean == pytest.approx(0.1587 + 0.242 / 150, abs=0.002)
    with pytest.raises(NotImplementedError, match="no population fit"):
        jd.Stepwise().fit(MODEL)
