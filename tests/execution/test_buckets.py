"""A new row count compiles nothing, and padding changes no result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxdiscrim as jd
from jaxdiscrim._execution import buckets
from tests.compilations import record_compilations
from tests.padding import (
    assert_same_leaves,
    assert_shares_bucket_and_result,
    disable_padding,
    make_data,
)

PROCEDURES = {
    "LDA": jd.LDA(),
    "QDA": jd.QDA(),
    "Logistic": jd.Logistic(),
    "IndicatorRegression": jd.IndicatorRegression(),
    "Stepwise": jd.Stepwise(target=0, merge=False, max_features=2),
    "RobustLDA": jd.RobustLDA(),
    "TrimmedKMeans": jd.TrimmedKMeans(3, 0.1),
    "TClust": jd.TClust(3, 0.1),
    "MCD": jd.MCD(),
    "SEstimator": jd.SEstimator(),
}


@given(st.integers(1, 2 * buckets.MAX_BUCKET_SIZE))
def test_a_bucket_holds_its_row_count_and_is_its_own_bucket(row_count):
    size = buckets.choose_bucket_size(row_count)
    assert row_count <= size == buckets.choose_bucket_size(size)
    assert size <= buckets.choose_bucket_size(row_count + 1)
    assert row_count <= 2048 or size <= 1.25 * row_count


@pytest.mark.parametrize("procedure", PROCEDURES.values(), ids=PROCEDURES)
def test_a_padded_fit_equals_the_unpadded_fit(procedure):
    x, y = make_data(150)
    fit = procedure.fit(x, y)
    with disable_padding():
        expected = procedure.fit(x, y)
        expected_labels = expected.predict(x)
    assert_same_leaves(fit, expected)
    np.testing.assert_array_equal(fit.predict(x), expected_labels, strict=True)


@pytest.mark.parametrize("procedure", PROCEDURES.values(), ids=PROCEDURES)
def test_a_new_row_count_compiles_no_fit_or_prediction(procedure):
    x, y = make_data(200)
    procedure.fit(x, y).predict(x)
    with record_compilations() as names:
        assert len(procedure.fit(x[:173], y[:173]).predict(x[:131])) == 131
    assert names == []


@pytest.mark.parametrize("is_committed", [False, True])
def test_jax_arrays_are_padded_without_compiling_and_stay_on_their_device(is_committed):
    device = jax.devices("cpu")[2] if is_committed else None

    def fit_and_score(row_count):
        x, y = jax.device_put(make_data(row_count), device)
        return jd.LDA().fit(x, y).rule.scores(x)

    with jax.default_device(jax.devices("cpu")[0]):
        fit_and_score(200)
        with record_compilations() as names:
            scores = fit_and_score(173)
    assert names == [] and scores.shape == (173, 3) and scores.dtype == jnp.float32
    assert scores.committed == is_committed
    assert scores.devices() == {device or jax.devices("cpu")[0]}


def test_the_procedure_of_a_user_sees_no_padding():
    class UnweightedLDA(jd.LDA):
        def solve(self, sample, key=None):
            assert sample.weights is None and sample.x.shape == (150, 2)
            return super().solve(sample, key)

    assert_same_leaves(UnweightedLDA().fit(*make_data(150)), jd.LDA().fit(*make_data(150)))


@pytest.mark.parametrize(("max_checked", "expected"), [(150, None), (149, 149)])
def test_max_checked_counts_only_the_given_rows(max_checked, expected):
    assert (
        jd.IndicatorRegression(max_checked=max_checked).fit(*make_data(150)).n_checked == expected
    )


def test_a_new_bucket_is_recorded_as_a_compilation():
    with record_compilations() as names:
        jd.LDA().fit(*make_data(28_000))
    assert any("fit_kernel" in name for name in names)


ANALYSES = {
    "folds": lambda x, y: jd.cross_validate(jd.LDA(), x, y, folds=5),
    "leave-one-out LDA": lambda x, y: jd.cross_validate(jd.LDA(), x, y, folds="loo"),
    "leave-one-out QDA": lambda x, y: jd.cross_validate(jd.QDA(), x, y, folds="loo"),
    "leave-one-out indicators": lambda x, y: jd.cross_validate(
        jd.IndicatorRegression(), x, y, folds="loo"
    ),
    "bootstrap": lambda x, y: jd.bootstrap(jd.LDA(), x, y, n_replicates=20),
    "weighted bootstrap": lambda x, y: jd.bootstrap(jd.LDA(), x, y, weights=y + 1, n_replicates=20),
    "sensitivity_curve": lambda x, y: jd.sensitivity_curve(jd.LDA(), x, y, at=x[:3], label=1),
    "breakdown_point": lambda x, y: jd.breakdown_point(jd.LDA(), x, y),
    "learning_curve": lambda x, y: jd.estimate_learning_curve(jd.LDA(), x, y),
    "error_rate": lambda x, y: jd.error_rate(jd.LDA().fit(x, y), jd.Sample(x, y)),
    "score_bounds": lambda x, y: jd.score_bounds(jd.IndicatorRegression().fit(x, y).scores(x), y),
}


@pytest.mark.parametrize("analyze", ANALYSES.values(), ids=ANALYSES)
def test_an_analysis_compiles_once_per_bucket_and_equals_the_unpadded_one(analyze):
    assert_shares_bucket_and_result(analyze)
