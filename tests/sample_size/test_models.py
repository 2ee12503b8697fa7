import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis

import jaxdiscrim as jd
from jaxdiscrim._sample_size.model_plan import _Estimate, _SizeSearch

pytestmark = pytest.mark.optimized
MEANS = np.outer([0, 2.56], np.eye(4)[0])
MODEL = jd.GaussianMixture(MEANS)
KNOWN_PRIORS = jd.LDA(priors=[0.5, 0.5], shrinkage=0)


def score_fresh_fits(estimator, train, model, n, count=300, costs=None):
    """The errors of scikit-learn's fits, each on 2,000 test rows of its own."""
    training, test = train.draw(11, n * count), model.draw(12, 2000 * count)
    losses = 1 - np.eye(model.n_classes) if costs is None else np.array(costs)
    parts = (np.split(np.asarray(a), count) for a in (training.x, training.y, test.x, test.y))
    return np.array(
        [
            losses[test_y, estimator.fit(x, y).predict(test_x)].mean()
            for x, y, test_x, test_y in zip(*parts, strict=True)
        ]
    )


def assert_meets_target(size, errors):
    """Within the sampling errors of the check and of the plan, and the plan's tolerance."""
    tolerance = 3 * errors.std() / len(errors) ** 0.5 + 0.08 * (size.target - size.limit_error)
    assert errors.mean() == pytest.approx(size.target, abs=tolerance)


@pytest.mark.parametrize("probability", [None, 0.9])
def test_the_simulated_plan_agrees_with_the_exact_one(probability):
    options = {"excess": 0.02, "probability": probability}
    exact = jd.sample_size(2.56, 4, **options)
    size = jd.sample_size(procedure=KNOWN_PRIORS, model=MODEL, fixed_sizes=True, **options)
    assert size.n == pytest.approx(exact.n, rel=0.07) and abs(size.n0 - size.n1) <= 1
    assert size.bayes_error == pytest.approx(exact.bayes_error, abs=1e-9)
    assert size.interval[0] <= size.n <= size.interval[1] < 1.25 * size.interval[0]


@pytest.mark.parametrize(("n", "error"), [(12, 0.1273), (20, 0.1164), (40, 0.1082), (80, 0.1041)])
def test_the_simulated_plan_agrees_with_fukunaga(n, error):
    size = jd.sample_size(procedure=KNOWN_PRIORS, model=MODEL, fixed_sizes=True, error=error)
    assert size.n == pytest.approx(jd.sample_size(2.56, 4, error=error).n, rel=0.07)
    # His first-order errors are too low at small sizes: the exact plans are 10% to 17% larger.
    assert 2 * n <= size.n <= 2 * n * (1.2 if n < 40 else 1.15)


def test_qda_with_three_classes_reaches_its_target():
    model = jd.GaussianMixture(2 * np.eye(3), variances=[0.5, 1, 2], labels=["a", "b", "c"])
    size = jd.sample_size(procedure=jd.QDA(), model=model, excess=0.03)
    assert size.classes == ("a", "b", "c") and len(size.class_sizes) == 3
    assert size.limit_error == pytest.approx(size.bayes_error, abs=1e-9)
    assert_meets_target(
        size, score_fresh_fits(QuadraticDiscriminantAnalysis(), model, model, size.n)
    )


def test_heavy_tails_and_contamination_reach_their_target():
    model = jd.StudentMixture(MEANS, np.eye(4), degrees_of_freedom=5)
    train = jd.Contaminated(model, [[0, 6, 0, 0]], 0.05)
    size = jd.sample_size(procedure=jd.LDA(), model=model, train=train, excess=0.025)
    assert size.n > jd.sample_size(2.56, 4, 0.025).n
    assert_meets_target(size, score_fresh_fits(LinearDiscriminantAnalysis(), train, model, size.n))


def test_an_expected_cost_reaches_its_target():
    costs = [[0, 1], [4, 0]]
    size = jd.sample_size(model=MODEL, costs=costs, excess=0.05)
    assert size.bayes_error == pytest.approx(
        jd.error_rate(jd.bayes_rule(MODEL, costs=costs), MODEL, costs=costs)
    )
    result = jd.simulate(jd.LDA(costs=costs), MODEL, size.n, 2000, costs=costs, key=5)
    assert_meets_target(size, result.errors)


def test_a_clustering_procedure_reaches_its_target():
    procedure, model = jd.TrimmedKMeans(2, 0.1, n_init=5), jd.GaussianMixture([-1.5, 1.5])
    size = jd.sample_size(procedure=procedure, model=model, excess=0.012)
    assert_meets_target(size, jd.simulate(procedure, model, size.n, 2000, key=5).errors)


def test_a_host_procedure_reaches_its_target():
    size = jd.sample_size(procedure=jd.Stepwise(), model=MODEL, excess=0.02, n_replicates=125)
    errors = jd.simulate(jd.Stepwise(), MODEL, size.n, 125, key=5).errors
    assert errors.mean() == pytest.approx(size.target, abs=4 * errors.std() * (2 / 125) ** 0.5)


@given(st.floats(0.5, 500), st.floats(0.5, 2), st.integers(0, 30), st.floats(1, 1e5))
def test_the_search_finds_the_crossing_of_any_falling_curve(scale, power, offset, start):
    def compute_error(n):
        return 0.1 + 0.01 * (scale / (n - offset)) ** power if n > offset else 1.0

    search = _SizeSearch(limit=0.1, target=0.11, min_size=3, max_size=2**17)
    n = search.run(lambda n: _Estimate(compute_error(n), 0), start, 0.02)
    assert compute_error(n) <= 0.11 and n <= max(1.05 * scale + offset + 1, 3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"error": 0.1}, "with unlimited data LDA has an error of 0.100"),
        ({"prior1": 0.3}, "`prior1` does not apply"),
        ({"probability": 0.99, "n_replicates": 100}, "n_replicates must be.*at least 1000"),
        ({"train": jd.GaussianMixture(np.eye(3, 4))}, "train has 3 classes"),
        ({"model": np.eye(2)}, "must be a Model"),
        ({"model": None, "distance": 2, "n_features": 4}, "`procedure` does not apply"),
    ],
)
def test_invalid_arguments_are_rejected(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jd.sample_size(**{"procedure": KNOWN_PRIORS, "model": MODEL, "error": 0.12} | change)


def test_a_size_beyond_the_simulation_limit_is_refused(monkeypatch):
    monkeypatch.setattr("jaxdiscrim._sample_size.model_plan._MAX_SIMULATED_ROWS", 64)
    with pytest.raises(ValueError, match="simulation limit of 64 rows"):
        jd.sample_size(procedure=KNOWN_PRIORS, model=MODEL, fixed_sizes=True, excess=0.001)
