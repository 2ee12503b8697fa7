"""The probabilities, repeats, costs and comparisons of `cross_validate`."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import log_loss, recall_score, roc_auc_score

import jaxdiscrim as jd
from jaxdiscrim._analysis.resampling.roc import compute_auc
from tests.procedures.oracles import WEIGHTS, X, Y, fit_ignoring_warnings

NOISY_X = X + np.random.default_rng(0).normal(size=X.shape)
COSTS = np.array([[0, 1, 1], [1, 0, 9], [1, 2, 0]])


class HostLDA(jd.HostProcedure):
    """LDA on the path that fits one fold at a time."""

    supervised = True

    def fit_sample(self, sample, key):
        return jd.LDA().fit(sample)


@pytest.mark.parametrize("procedure", [jd.LDA(), jd.QDA(), jd.Logistic(), HostLDA()], ids=repr)
def test_probabilities_come_from_the_fit_without_each_fold(procedure):
    result = jd.cross_validate(procedure, NOISY_X, Y, folds=4, weights=WEIGHTS)
    for fold in range(4):
        is_held_out = result.folds == fold
        fit = fit_ignoring_warnings(procedure, NOISY_X, Y, weights=WEIGHTS * ~is_held_out)
        expected = fit.predict_proba(NOISY_X)[is_held_out]
        assert_allclose(result.probabilities[is_held_out], expected, atol=1e-8)
    assert np.isnan(result.probabilities[WEIGHTS == 0]).all()


def test_leave_one_out_probabilities_of_lda_match_r_mass():
    # From MASS 7.3-60: lda(x, y, CV = TRUE)$posterior[c(71, 134), ].
    expected = [
        [1.302245996391e-28, 0.17727267044440, 0.8227273295556],
        [5.464474799010e-29, 0.78762375642139, 0.2123762435786],
    ]
    result = jd.cross_validate(jd.LDA(priors=[1 / 3] * 3), X, Y, folds="loo")
    assert_allclose(result.probabilities[[70, 133]], expected, rtol=1e-9)


@pytest.mark.parametrize("y", [Y, Y // 2], ids=["three classes", "two classes"])
def test_metrics_match_scikit_learn(y):
    result = jd.cross_validate(jd.LDA(), NOISY_X, y, folds=4, weights=WEIGHTS)
    is_used = WEIGHTS > 0
    y, probabilities = y[is_used], result.probabilities[is_used]
    options = {"sample_weight": WEIGHTS[is_used]}
    assert result.log_loss == pytest.approx(log_loss(y, probabilities, **options))
    scores = probabilities if y.max() == 2 else probabilities[:, 1]
    assert result.auc == pytest.approx(roc_auc_score(y, scores, multi_class="ovr", **options))
    recalls = recall_score(y, result.codes[is_used], average=None, **options)
    assert_allclose(result.class_errors, 1 - recalls)
    assert f"log loss {result.log_loss:.4g}, AUC {result.auc:.4g}" in str(result)


@given(st.lists(st.tuples(st.integers(0, 4), st.booleans(), st.integers(1, 3)), max_size=20))
def test_auc_counts_ordered_pairs_and_half_of_the_ties(rows):
    scores, is_positive, weights = map(
        np.array, zip(*rows, (2, True, 1), (1, False, 1), strict=True)
    )
    pair_weights = np.outer(weights * is_positive, weights * ~is_positive)
    expected = np.average((np.sign(scores[:, None] - scores) + 1) / 2, weights=pair_weights)
    assert compute_auc(scores, is_positive, weights) == pytest.approx(expected)


def test_a_procedure_without_probabilities_has_no_log_loss():
    result = jd.cross_validate(jd.IndicatorRegression(), NOISY_X, Y, folds=5)
    assert (result.probabilities, result.log_loss, result.auc) == (None, None, None)
    assert list(result.to_frame()) == ["fold", "label", "prediction"]


def test_probabilities_past_the_limit_are_not_stored(monkeypatch):
    monkeypatch.setattr("jaxdiscrim._analysis.resampling.cross_validation.MAX_STORED_SCORES", 449)
    result = jd.cross_validate(jd.LDA(), X, Y, folds="loo")
    assert (result.error, result.probabilities) == (0.02, None)


def test_an_unlearned_class_has_infinite_log_loss():
    with pytest.warns(jd.FitWarning, match="lie in one fold"):
        assert jd.cross_validate(jd.LDA(), X, np.r_[2, Y[1:] % 2], folds=4).log_loss == np.inf


def test_repeats_average_new_folds_and_add_no_rows():
    single = jd.cross_validate(jd.LDA(), NOISY_X, Y, folds=4)
    result = jd.cross_validate(jd.LDA(), NOISY_X, Y, folds=4, repeats=3)
    assert_array_equal(result.probabilities[0], single.probabilities)
    assert len(np.unique(result.folds, axis=0)) == 3
    assert_allclose(result.repeat_errors, (result.predictions != Y).mean(axis=1))
    assert result.error == pytest.approx(result.repeat_errors.mean())
    assert result.log_loss == pytest.approx(np.mean([log_loss(Y, p) for p in result.probabilities]))
    assert (result.effective_size, result.confusion.sum()) == pytest.approx((150, 150))
    assert result.to_frame().groupby("repeat").size().tolist() == [150] * 3
    with pytest.raises(ValueError, match="repeats must be 1, got 2"):
        jd.cross_validate(jd.LDA(), X, Y, folds="loo", repeats=2)


@pytest.mark.parametrize("folds", [4, "loo"])
def test_costs_score_the_predictions_and_are_matched_by_name(folds):
    names = np.array(["a", "b", "c"])
    frame = pd.DataFrame(COSTS, index=names, columns=names).iloc[::-1, [1, 0, 2]]
    result = jd.cross_validate(jd.LDA(costs=frame), NOISY_X, names[Y], folds=folds, costs=frame)
    assert_array_equal(result.codes, (result.probabilities @ COSTS).argmin(axis=1))
    losses = COSTS[Y, result.codes]
    assert result.error == pytest.approx(losses.mean())
    assert result.standard_error == pytest.approx(result.inflation * losses.std() / 150**0.5)
    assert result.misclassification_rate == pytest.approx((result.codes != Y).mean())
    assert result.baseline == pytest.approx(2 / 3)
    assert "mean cost" in str(result)


def test_uniform_costs_scale_the_error_and_its_interval():
    plain = jd.cross_validate(jd.LDA(), NOISY_X, Y, folds=4)
    scaled = jd.cross_validate(jd.LDA(), NOISY_X, Y, folds=4, costs=7 - 7 * np.eye(3))
    assert_allclose([scaled.error, *scaled.interval], 7 * np.array([plain.error, *plain.interval]))


def test_a_comparison_uses_the_folds_of_single_calls_and_pairs_the_rows():
    procedures = {"<b>": jd.LDA(), "qda": jd.QDA(), "indicator": jd.IndicatorRegression()}
    comparison = jd.cross_validate(procedures, NOISY_X, Y, folds=4)
    for name, procedure in procedures.items():
        single = jd.cross_validate(procedure, NOISY_X, Y, folds=4)
        assert_array_equal(comparison[name].codes, single.codes)
    differences = 1.0 * (comparison[0].codes != Y) - (comparison["qda"].codes != Y)
    difference = comparison.difference("<b>", 1)
    assert difference.mean == pytest.approx(differences.mean())
    assert difference.standard_error == pytest.approx(1.48 * differences.std() / 150**0.5)
    assert np.ptp(difference.interval) < np.ptp(comparison[0].interval)
    assert_allclose(comparison.to_frame()["difference"], comparison.error - comparison.error.min())
    assert "<b>" in str(comparison)
    with pytest.raises(ValueError, match="unique name, got 'lda'"):
        comparison.difference("lda")


def test_grouped_rows_widen_the_paired_interval():
    groups = np.arange(150) // 5
    x = np.random.default_rng(0).normal(size=(30, 4))[groups] + Y[:, None]
    comparison = jd.cross_validate([jd.LDA(), jd.QDA()], x, Y, folds=4, groups=groups)
    differences = 1.0 * (comparison["LDA"].codes != Y) - (comparison["QDA"].codes != Y)
    between_groups = differences[::5].std(ddof=1) / 30**0.5
    assert between_groups > 0
    assert comparison.difference().standard_error == pytest.approx(1.48 * between_groups)


@pytest.mark.parametrize(("distance", "variance"), [(0, 1), (2, 3)])
def test_the_paired_and_cost_intervals_cover_their_targets(distance, variance):
    model = jd.GaussianMixture([[0, 0], [distance, 0]], variances=[1, variance])
    random, y, costs = np.random.default_rng(0), np.arange(100) % 2, [[0, 1], [10, 0]]
    procedures, is_covered = [jd.LDA(), jd.QDA()], []
    for _ in range(100):
        x = model.means[y] + random.normal(size=(100, 2)) * (variance ** (y / 2))[:, None]
        comparison = jd.cross_validate(procedures, x, y, costs=costs)
        first, second = (jd.error_rate(p.fit(x, y), model, costs=costs) for p in procedures)
        lows, highs = zip(comparison[0].interval, comparison.difference().interval, strict=True)
        targets = np.array([first, first - second])
        is_covered.append((lows <= targets) & (targets <= highs))
    assert np.mean(is_covered, axis=0).min() >= 0.92


def make_incomplete_frame():
    frame = pd.DataFrame(NOISY_X[:, :3], columns=list("abc"), index=[f"r{i}" for i in range(150)])
    frame.iloc[::7, 1] = np.nan
    return frame.assign(kind=list("uv") * 75)


def test_dropped_rows_stay_aligned_with_the_input():
    frame = make_incomplete_frame()
    is_complete = frame["b"].notna().to_numpy()
    result = jd.cross_validate(jd.LDA(missing="drop"), frame, Y, folds=4)
    expected = jd.cross_validate(jd.LDA(), frame[is_complete], Y[is_complete], folds=4)
    assert_allclose(result.probabilities[is_complete], expected.probabilities)
    assert (*result.interval, result.auc) == pytest.approx((*expected.interval, expected.auc))
    assert_array_equal(result.confusion, expected.confusion, strict=True)
    table = result.to_frame()
    assert table.index.equals(frame.index)
    assert_array_equal(table["prediction"].isna(), ~is_complete)
    assert "22 rows with missing values were dropped" in str(result)


def test_procedures_that_use_different_rows_are_compared_on_the_shared_ones():
    frame = make_incomplete_frame()
    procedures = {name: jd.LDA(missing=name) for name in ("drop", "marginalize")}
    comparison = jd.cross_validate(procedures, frame, Y, folds=4, repeats=2)
    first, second, is_complete = *comparison.results, frame["b"].notna().to_numpy()
    assert_array_equal(first.folds, np.where(is_complete, second.folds, -1))
    assert np.isfinite(second.probabilities).all()
    expected = first.error - (second.codes != Y)[:, is_complete].mean()
    assert comparison.difference().mean == pytest.approx(expected)
    assert first.to_frame().index.tolist() == 2 * frame.index.tolist()


def test_a_level_that_a_training_fold_lacks_is_reported_and_contributes_zero():
    frame = pd.DataFrame(NOISY_X[:, :3]).assign(kind=["v"] + ["u"] * 149)
    with pytest.warns(jd.FitWarning, match=r"\('kind', 'v'\)"):
        result = jd.cross_validate(jd.QDA(pooling=0.5), frame, Y, folds=4)
    assert result.unlearned_levels == (("kind", "v"),)
    is_training = result.folds != result.folds[0]
    expected = jd.QDA(pooling=0.5).fit(NOISY_X[is_training, :3], Y[is_training])
    assert_allclose(result.probabilities[0], expected.predict_proba(NOISY_X[:1, :3])[0])
