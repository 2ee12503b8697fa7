"""The bounds hold for every tested distribution, and the paper's constructions attain them."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.optimize import linprog

import jaxdiscrim as jd
from jaxdiscrim.results import Bounds
from tests.procedures.oracles import X, Y, fit_ignoring_warnings

TOLERANCE = 1e-9
EPS = 1e-7


def fit_atoms(atoms, c):
    """The bounds of (class, mass, scores) atoms, padded with zero-weight rows to one shape."""
    y, mass, scores = (np.array(part) for part in zip(*atoms, strict=True))
    x = np.pad(scores[:, :-1], ((0, 150 - len(y)), (0, 5 - c)))
    y, weights = (np.pad(part, (0, 150 - len(y))) for part in (y, mass))
    fit = fit_ignoring_warnings(jd.IndicatorRegression(), x, y, weights=weights, classes=range(c))
    assert_allclose(fit.scores(x)[: len(scores)], scores, atol=1e-9)
    return fit.bounds


@pytest.mark.parametrize("c", [3, 4])
def test_the_error_reaches_twice_the_residual_variance(c):
    p, unit = 0.3, np.eye(c)
    y = (c + 2 + np.sqrt((c - 2) ** 2 - 8 * c * (c - 2) * EPS * (1 + 2 * EPS))) / (4 * c)
    atoms = [(j, (1 - p) / c, unit[j]) for j in range(c)]
    for j, i in zip(*np.nonzero(1 - unit), strict=True):
        scores = np.full(c, (1 - 2 * y) / (c - 2))
        scores[[j, i]] = y - EPS, y + EPS
        atoms.append((j, p / (c * (c - 1)), scores))
    bounds = fit_atoms(atoms, c)
    assert_allclose([bounds.observed_error, bounds.error], p, atol=1e-5)


@pytest.mark.parametrize("c", [2, 3, 4])
def test_the_confusion_of_a_pair_reaches_its_bound(c):
    u, unit = 0.4, np.eye(c)
    a, d = 1 - u - EPS**2 * (1 + u), 1 - u + EPS * (1 + u)
    b = (1 + 2 * EPS) * (1 - u) + EPS**2 * (1 + u)
    atoms = [(j, (1 - u) / (2 * (c - 1)), unit[j]) for j in range(c - 1)] + [
        (c - 2, u / (2 * (1 + EPS)), [(1 - EPS) / 2, (1 + EPS) / 2] @ unit[-2:]),
        (c - 1, u * a / (2 * b * (1 + EPS)), [(1 + EPS) / 2, (1 - EPS) / 2] @ unit[-2:]),
        (c - 1, d**2 / (2 * b), [u * EPS / d, 1 - u * EPS / d] @ unit[-2:]),
    ]
    bounds = fit_atoms(atoms, c)
    confused = bounds.confusion[-1, -2] + bounds.confusion[-2, -1]
    assert_allclose([confused, bounds.pair[-1, -2]], u, atol=1e-5)


@pytest.mark.parametrize("c", [2, 3, 4])
def test_one_direction_reaches_its_bound(c):
    u, a = 0.4, 1 + EPS
    b, d = c + (c - 2) * u, 1 + (c - 2) * u
    origin = np.array([-u * (1 - u)] * (c - 2) + [-u * d, u * (c - 1)]) / (a * b)
    masses = [a * (1 - u) / b] * (c - 2) + [a * d / b, a**2 / (a**2 + u) - a * (c - 1) / b]
    atoms = list(zip(range(c), masses, origin + np.eye(c), strict=True))
    atoms.append((c - 1, u / (u + a**2), [*masses[:-1], 1 - a * (c - 1) / b]))
    bounds = fit_atoms(atoms, c)
    assert_allclose([bounds.confusion[-1, -2], bounds.one_way[-1, -2]], u / (1 + u), atol=1e-5)
    assert bounds.within_class[-1, -2] == pytest.approx(
        u / (1 + u) / sum(m for j, m, _ in atoms[-2:])
    )


@pytest.mark.parametrize("c", [2, 3, 4])
def test_zero_error_is_attainable_at_any_residual_variance(c):
    v, unit = 0.4, np.eye(c)
    p = (c - 1 + c * v) / (2 * (c - 1))
    a = v + (c - 1 - c * v) * np.sqrt(v / (c * (c - 1 + c * v)))
    b = v - np.sqrt(v * (c - 1 + c * v) / c)
    atoms = [
        (j, mass / c, np.where(unit[j], 1 - loss, loss / (c - 1)))
        for j in range(c)
        for mass, loss in ((p, a), (1 - p, b))
    ]
    bounds = fit_atoms(atoms, c)
    assert_allclose([bounds.observed_error, bounds.residual_variance], [0, v], atol=1e-12)


def assert_bounds_hold(bounds):
    off_diagonal = bounds.confusion * (1 - np.eye(len(bounds.shares)))
    assert bounds.observed_error <= bounds.error + TOLERANCE
    assert (off_diagonal + off_diagonal.T <= bounds.pair + TOLERANCE).all()
    assert (off_diagonal <= bounds.one_way + TOLERANCE).all()
    assert (off_diagonal <= bounds.within_class * bounds.shares[:, None] + TOLERANCE).all()


@given(st.integers(0, 2**32), st.integers(2, 4))
def test_bounds_hold_for_generated_distributions(seed, c):
    random, y = np.random.default_rng(seed), np.arange(150) % c
    for n_atoms in (c + 1, c + 2, 10, 40, 150):
        x = random.standard_cauchy((150, 4)) + random.normal(size=(c, 4))[y] * random.exponential(3)
        x *= np.arange(4) < random.integers(5)
        weights = random.exponential(size=150) ** 3 * (np.arange(150) < n_atoms)
        bounds = fit_ignoring_warnings(jd.IndicatorRegression(), x, y, weights=weights).bounds
        assert_bounds_hold(bounds)
        if c == 2:
            observed = bounds.confusion[0, 1], bounds.confusion[1, 0], bounds.observed_error
            for value, (low, high) in zip(observed, bounds.two_class[:3], strict=True):
                assert low - TOLERANCE <= value <= high + TOLERANCE


@given(st.integers(0, 2**32), st.floats(0, 2))
def test_bounds_hold_for_generated_scores(seed, noise):
    random = np.random.default_rng(seed)
    scores = np.eye(3)[Y] + noise * (random.normal(size=(150, 3)) / 2 + random.normal(size=3))
    assert_bounds_hold(jd.score_bounds(scores, Y))


@pytest.mark.parametrize(("share", "t"), [(0.5, 0.3), (0.4, 0.6), (0.8, 0.9), (0.15, 0.8)])
def test_two_class_bounds_match_a_linear_programme_over_score_distributions(share, t):
    other = 1 - share
    score = np.r_[np.linspace(-12, 0.5 - 1e-9, 2500), np.linspace(0.5 + 1e-9, 13, 2500)]
    powers = np.array([score**0, score])
    constraints = np.vstack([np.kron(np.eye(2), powers), np.tile(score**2, 2)])
    true_positive_mass = share * (1 - other * t)
    moments = [share, true_positive_mass, other, other * share * t, true_positive_mass]
    first, second = np.r_[score < 0.5, 0 * score], np.r_[0 * score, score > 0.5]
    expected = [
        [sign * linprog(sign * cost, A_eq=constraints, b_eq=moments).fun for sign in (1, -1)]
        for cost in (first, second, first + second)
    ]
    products = share * other * t * np.array([[1, -1], [-1, 1]])
    brackets = Bounds(np.array([share, other]), np.zeros(2), products, None, "population")
    assert_allclose(brackets.two_class[:3], expected, atol=1e-3)
    assert brackets.two_class.midpoint == pytest.approx(np.mean(expected[2]), abs=1e-3)


def test_least_squares_bounds_are_none_for_other_rows():
    weights = np.ones(150)
    fit = jd.IndicatorRegression().fit(X, Y == 2, weights=weights)
    recomputed = fit.bounds_on(X, Y == 2)
    assert_allclose(recomputed.products, fit.bounds.products)
    assert recomputed.two_class is None
    assert fit.left_out.two_class is None


def test_score_columns_are_matched_by_name():
    scores = pd.DataFrame(np.eye(3)[Y], columns=list("cab"))
    assert jd.score_bounds(scores, np.array(list("cab"))[Y]).error == 0
    with pytest.raises(ValueError, match="one column per class"):
        jd.score_bounds(np.eye(3)[Y], Y == 0)


@given(st.integers(0, 2**32), st.floats(0.05, 20))
def test_posterior_bounds_hold(seed, concentration):
    posteriors = np.random.default_rng(seed).dirichlet(np.full(3, concentration), 150)
    bounds = jd.posterior_bounds(posteriors)
    worst, best = posteriors.min(axis=1).mean(), posteriors.max(axis=1).mean()
    assert_allclose(bounds.any_rule_success, [worst, best])
    assert bounds.worst_rule_success[0] <= worst <= bounds.worst_rule_success[1]
    assert bounds.bayes_success[0] <= best <= bounds.bayes_success[1]
    assert bounds.bayes_error[0] <= 1 - best <= bounds.bayes_error[1]


def test_posterior_bounds_are_attained():
    def compute_bounds(*rows):
        return jd.posterior_bounds(np.resize(rows, (150, 3)))

    assert compute_bounds([0.6, 0.2, 0.2]).bayes_error[0] == pytest.approx(0.4)
    assert compute_bounds([0.1, 0.45, 0.45]).worst_rule_success[0] == pytest.approx(0.1)
    mixed = compute_bounds([1, 0, 0], [1 / 3] * 3)
    assert mixed.bayes_error[1] == pytest.approx(1 / 3)
    assert mixed.worst_rule_success[1] == pytest.approx(1 / 6)


def test_fitted_scores_are_refused_as_posteriors():
    with pytest.raises(ValueError, match="posteriors must be probabilities"):
        jd.posterior_bounds([[1.2, -0.2]])
