import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import jaxdiscrim as jd
from jaxdiscrim._analysis.resampling import subsample_fits
from jaxdiscrim._data.validation import read_key
from tests.planning.oracles import simulate_lda

LABELS = np.arange(100) % 2
PLAIN_LDA = jd.LDA(shrinkage=0)


def make_table(seed, distance=2.0):
    return np.random.default_rng(seed).normal(size=(100, 4)) + np.outer(LABELS, [distance, 0, 0, 0])


@pytest.mark.parametrize("costs", [None, [[0, 1], [5, 0]]])
def test_the_errors_equal_those_of_a_loop_over_sklearn(costs):
    x, losses = make_table(0), 1 - np.eye(2) if costs is None else np.array(costs)
    curve = jd.estimate_learning_curve(PLAIN_LDA, x, LABELS, sizes=[90, 20], repeats=2, costs=costs)
    ranks = subsample_fits.draw_class_ranks(LABELS, 2, read_key(0))
    for size, error in zip([20, 90], curve.errors, strict=True):
        masks = ranks < size // 2
        predictions = [LinearDiscriminantAnalysis().fit(x[m], LABELS[m]).predict(x) for m in masks]
        row_losses = (losses[LABELS, predictions] * ~masks).sum(axis=0) / (~masks).sum(axis=0)
        assert error == pytest.approx(row_losses.mean(), abs=1e-12)


@pytest.mark.optimized
@pytest.mark.parametrize("distance", [1e-3, 2.0])
def test_the_curve_is_unbiased_and_its_band_covers_the_expected_error(distance):
    sizes = [16, 32, 46, 64, 90]
    curves = [
        jd.estimate_learning_curve(PLAIN_LDA, make_table(seed, distance), LABELS, sizes=sizes)
        for seed in range(60)
    ]
    all_sizes = [*sizes, 400]
    expected = np.array([simulate_lda(distance, 4, n // 2, n // 2).mean() for n in all_sizes])
    errors = np.array([curve.predict(all_sizes) for curve in curves])
    assert (abs(errors.mean(axis=0) - expected) < 3.5 * errors.std(axis=0) / 60**0.5).all()
    low, high = np.moveaxis([curve.predict_interval(all_sizes) for curve in curves], 1, 0)
    assert ((low <= expected) & (expected <= high)).mean(axis=0).min() >= 0.9
    max_width = (1.5 if distance > 1 else 2) * 3.92 * errors.std(axis=0)
    assert ((high - low).mean(axis=0) < max_width).all()


def test_a_curve_in_one_over_n_is_extrapolated_exactly():
    sizes = np.array([10, 40, 60, 90])
    curve = jd.estimate_learning_curve(PLAIN_LDA, make_table(0), LABELS, sizes=sizes)
    exact = curve.copy_with(errors=0.1 + 2 / sizes)
    np.testing.assert_allclose(exact.predict([25, 1000]), [0.18, 0.102])
    assert exact.limit == pytest.approx(0.1)
    assert curve.copy_with(errors=0.3 - 2 / sizes).limit == pytest.approx(0.3 - 2 / 90)
    np.testing.assert_allclose(curve.to_frame().loc[sizes, ["low", "high"]].T, curve.interval)
    with pytest.raises(ValueError, match="sizes must be at least 10"):
        curve.predict(5)


def test_separated_classes_have_a_band_above_zero():
    curve = jd.estimate_learning_curve(PLAIN_LDA, make_table(0, 50), LABELS, sizes=[40, 90])
    assert not curve.errors.any() and (curve.interval[1] > 0.02).all()


def test_selection_among_noise_is_repeated_in_each_subsample():
    x, y = np.random.default_rng(0).normal(size=(40, 60)), LABELS[:40]
    curve = jd.estimate_learning_curve(jd.Stepwise(), x, y, sizes=[30], repeats=2)
    assert curve.errors[0] > 0.35


def test_weights_and_dropped_rows_equal_repeated_and_deleted_rows():
    x, weights = make_table(0), np.r_[0, 0, 2, 2, np.ones(96, int)]
    rows = np.repeat(np.arange(100), weights)
    expected = jd.estimate_learning_curve(PLAIN_LDA, x[rows], LABELS[rows])
    frame = pd.DataFrame(x, index=np.arange(100) + 7)
    frame.iloc[0, 0], weights[0] = np.nan, 1
    procedure = PLAIN_LDA.replace(missing="drop")
    curve = jd.estimate_learning_curve(procedure, frame, LABELS, weights=weights)
    np.testing.assert_allclose(curve.errors, expected.errors)
    assert curve.sizes[-1] == 90 and "With unlimited rows" in repr(curve)


@given(st.lists(st.integers(2, 40), min_size=2, max_size=4), st.integers(0, 100))
def test_subsamples_are_stratified_and_hold_out_every_row(class_counts, seed):
    counts = np.array(class_counts)
    codes = np.repeat(np.arange(len(counts)), counts)
    max_counts = subsample_fits.count_trainable_rows(counts)
    draws = subsample_fits.order_class_draws(counts / counts.sum(), max_counts)
    assert set(draws[: len(counts)]) == set(codes) and (np.bincount(draws) == max_counts).all()
    masks = subsample_fits.draw_class_ranks(codes, 1, read_key(seed)) < max_counts[codes]
    assert (masks @ np.eye(len(counts))[codes] == max_counts).all() and not masks.all(axis=0).any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sizes": [95]}, "sizes must be at most 90"),
        ({"sizes": [0.5]}, "sizes must be a whole number"),
        ({"sizes": [2]}, "fits to 2 rows failed|Every fit"),
        ({"repeats": 0}, "repeats must be"),
        ({"weights": np.linspace(1, 2, 100)}, "weights must be whole numbers"),
        ({"y": np.arange(100) == 0}, "a row to fit and one to hold out"),
        ({"procedure": jd.TrimmedKMeans(2)}, "must be a supervised"),
    ],
)
def test_invalid_arguments_are_rejected(change, message):
    arguments = {"procedure": PLAIN_LDA, "x": make_table(0), "y": LABELS}
    with pytest.raises((ValueError, TypeError), match=message):
        jd.estimate_learning_curve(**arguments | change)
