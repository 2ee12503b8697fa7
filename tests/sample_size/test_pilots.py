import pickle

import numpy as np
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import jaxdiscrim as jd
from tests.real_data import load_complete_rows

pytestmark = pytest.mark.optimized
LABELS = np.arange(40) % 2


def make_pilot(seed, distance=2.0, n_features=4, y=LABELS):
    noise = np.random.default_rng(seed).normal(size=(len(y), n_features))
    return noise + distance * np.outer(y, np.eye(n_features)[0]), y


def score_subsamples(x, y, class_sizes):
    """The held-out errors of scikit-learn's LDA. With two classes, they count equally."""
    rng, errors = np.random.default_rng(1), []
    row_weights = 1 / np.bincount(y)[y] if len(class_sizes) == 2 else np.ones(len(y))
    for _ in range(100):
        mask = np.zeros(len(y), bool)
        for code, size in enumerate(class_sizes):
            mask[rng.choice(np.flatnonzero(y == code), size, replace=False)] = True
        is_wrong = LinearDiscriminantAnalysis().fit(x[mask], y[mask]).predict(x) != y
        rates = np.bincount(y, is_wrong * ~mask) / np.bincount(y, ~mask)
        errors.append(np.average(rates[y], weights=row_weights))
    return np.array(errors)


def test_a_target_below_the_held_out_error_of_biopsy_is_refused():
    with pytest.raises(ValueError, match=r"cannot be reached.*normal model is rejected"):
        jd.sample_size(pilot=load_complete_rows("biopsy"), error=0.025)


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("biopsy", 0.05),
        ("pima", 0.27),
        ("ionosphere", 0.2),
        ("breast_cancer", 0.08),
        ("wine", 0.04),
    ],
)
def test_planned_sizes_reach_the_target_on_real_subsamples(name, target):
    x, y = load_complete_rows(name)
    size = jd.sample_size(pilot=(x, y), error=target)
    binomial_error = (target * (1 - target) / len(y)) ** 0.5
    assert abs(score_subsamples(x, y, size.class_sizes).mean() - target) < binomial_error
    assert size.interval[0] <= size.n <= size.interval[1]


def test_a_probability_is_met_on_real_subsamples():
    x, y = load_complete_rows("wine")
    size = jd.sample_size(pilot=(x, y), error=0.06, probability=0.9)
    assert size.method == "learning_curve" and size.probability == pytest.approx(0.9, abs=0.02)
    assert 0.8 < np.mean(score_subsamples(x, y, size.class_sizes) <= 0.06) < 1


@pytest.mark.parametrize(("target", "count"), [({"error": 0.18}, 50), ({"excess": 0.02}, 40)])
def test_the_interval_covers_the_true_size_of_normal_pilots(target, count):
    true_size, sizes = jd.sample_size(2.0, 4, **target).n, []
    for seed in range(count):
        try:
            sizes.append(jd.sample_size(pilot=make_pilot(seed), **target))
        except ValueError as error:
            assert "cannot be reached" in str(error)
    assert len(sizes) > count / 2
    assert np.mean([size.interval[0] <= true_size <= size.interval[1] for size in sizes]) >= 0.9
    assert np.mean([size.method == "normal" for size in sizes]) > 0.75


def test_the_interval_narrows_with_a_larger_pilot():
    small = jd.sample_size(pilot=make_pilot(0, 2.5), error=0.15)
    large = jd.sample_size(pilot=make_pilot(0, 2.5, y=np.arange(600) % 2), error=0.15)
    true_size = jd.sample_size(2.5, 4, error=0.15).n
    assert small.interval[0] < large.interval[0] <= true_size <= large.interval[1] < np.inf
    assert small.interval[1] == np.inf
    assert repr(pickle.loads(pickle.dumps(large))) == repr(large)
    assert large.to_frame().loc[0, ["n", "low", "high"]].tolist() == [large.n, *large.interval]


def test_a_pilot_with_more_columns_than_rows_is_planned_with_shrinkage():
    size = jd.sample_size(pilot=make_pilot(0, 3.5, 60), error=0.12)
    assert size.method == "learning_curve" and size.procedure.always_shrinks
    model = jd.GaussianMixture(3.5 * np.outer([0, 1], np.eye(60)[0]))
    assert jd.simulate(size.procedure, model, size.class_sizes, 50).mean < 0.12 + 0.05


def test_costs_are_planned_for_with_the_class_shares_of_the_pilot():
    y, costs = (np.arange(600) % 3 == 0).astype(int), [[0, 1], [4, 0]]
    size = jd.sample_size(pilot=make_pilot(0, y=y), error=0.35, costs=costs)
    assert size.n0 == pytest.approx(2 * size.n1, abs=2)
    model = jd.GaussianMixture(np.outer([0, 2], np.eye(4)[0]), priors=[2 / 3, 1 / 3])
    result = jd.simulate(jd.LDA(costs=costs), model, size.class_sizes, costs=costs)
    low, high = size.curve.predict_interval(size.n)
    assert low < result.mean < high


def test_a_pilot_that_cannot_be_subsampled_says_that_the_model_is_not_checked():
    pilot = jd.Sample(*make_pilot(0), weights=np.linspace(1, 2, 40))
    assert "not checked" in repr(jd.sample_size(pilot=pilot, excess=0.02))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"procedure": jd.LDA(), "ratio": 2}, "`ratio` does not apply"),
        ({"fixed_sizes": True}, "`fixed_sizes` does not apply"),
        ({"procedure": jd.TrimmedKMeans(2)}, "must be a supervised"),
        ({"pilot": make_pilot(0)[0]}, "must be a pair"),
        ({"model": jd.GaussianMixture([-1, 1])}, "Pass either"),
    ],
)
def test_invalid_arguments_are_rejected(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jd.sample_size(**{"pilot": make_pilot(0), "excess": 0.02} | change)
