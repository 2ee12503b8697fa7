import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import binomtest
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import confusion_matrix

import jaxdiscrim as jd
from tests.procedures.oracles import EXAMPLE, WEIGHTS, X, Y, fit_least_squares, predict_by_refitting

NOISY_X = X + np.random.default_rng(0).normal(size=X.shape)


@pytest.mark.parametrize(
    ("x", "y", "counts"), [(X, Y, [3, 3]), (*load_breast_cancer(return_X_y=True), [20, 24])]
)
def test_error_counts_match_r_mass(x, y, counts):
    # From MASS 7.3-60: the largest posterior of predict(lda(x, y)) and of lda(x, y, CV = TRUE).
    lda = jd.LDA(priors=np.bincount(y) / len(y))
    left_out = jd.cross_validate(lda, x, y, folds="loo").predictions
    assert [(lda.fit(x, y).predict(x) != y).sum(), (left_out != y).sum()] == counts


@pytest.mark.parametrize(
    "procedure", [jd.LDA(), jd.LDA(covariance=np.eye(4) / 2), jd.IndicatorRegression()], ids=repr
)
@pytest.mark.parametrize("seed", range(3))
def test_closed_form_leave_one_out_equals_refitting(procedure, seed):
    # Few rows, so that each matters; one alone in its class, and one alone in a column.
    random = np.random.default_rng(seed)
    rows = np.r_[:8, 50:58, 100]
    weights = np.zeros(150)
    weights[rows] = random.integers(1, 4, len(rows))
    x = np.c_[random.normal(size=(150, 3)) + Y[:, None] / 2, np.arange(150) == 3]
    with pytest.warns(jd.FitWarning, match="lie in one fold"):
        result = jd.cross_validate(procedure, x, Y, folds="loo", weights=weights)
    assert_array_equal(
        result.predictions[rows], predict_by_refitting(procedure, x, Y, weights, rows)
    )


def test_folds_are_stratified_and_excluded_from_their_training_set():
    result = jd.cross_validate(jd.IndicatorRegression(), NOISY_X, Y, folds=5)
    assert (confusion_matrix(result.folds, Y)[:, :3] == 10).all()
    for fold in range(5):
        is_held_out = result.folds == fold
        expected = fit_least_squares(NOISY_X, Y, ~is_held_out * 1.0, 3)(
            NOISY_X[is_held_out]
        ).argmax(axis=1)
        assert_array_equal(result.predictions[is_held_out], expected)
    assert_array_equal(result.confusion, confusion_matrix(Y, result.predictions))
    wrong = int((result.predictions != Y).sum())
    assert_allclose([result.error, result.baseline], [wrong / 150, 2 / 3])
    wilson = np.array(binomtest(wrong, 150).proportion_ci(method="wilson")) - result.error
    assert_allclose(result.interval, result.error + result.inflation * wilson)
    assert 1 < result.inflation < 1.5
    assert result.merged_error is None


def test_new_folds_keys_and_settings_do_not_recompile(caplog):
    first = jd.cross_validate(jd.Logistic(), NOISY_X, Y, weights=WEIGHTS)
    with jax.log_compiles():
        second = jd.cross_validate(jd.Logistic(penalty=0.1), NOISY_X, Y, weights=WEIGHTS, key=1)
    assert "Compiling" not in caplog.text
    assert (first.folds != second.folds).any()


def test_grouped_rows_share_a_fold_and_increase_the_standard_error():
    groups = np.arange(150) // 5
    x = np.random.default_rng(0).normal(size=(30, 4))[groups] + Y[:, None] / 2
    result = jd.cross_validate(jd.LDA(), x, Y, folds=5, groups=groups.astype(str))
    assert (np.ptp(result.folds.reshape(30, 5), axis=1) == 0).all()
    assert (confusion_matrix(result.folds, Y)[:, :3] == 10).all()
    per_group = (result.predictions != Y).reshape(30, 5).mean(axis=1)
    between_groups = per_group.std(ddof=1) / np.sqrt(30)
    assert result.standard_error == pytest.approx(result.inflation * between_groups)


@pytest.mark.parametrize("procedure", [jd.LDA(), jd.Logistic(), jd.IndicatorRegression()], ids=repr)
def test_a_class_absent_from_training_is_never_predicted(procedure):
    with pytest.warns(jd.FitWarning, match="lie in one fold"):
        assert jd.cross_validate(procedure, X, Y, folds="loo", groups=Y).error == 1


def test_cross_validated_error_of_selection_on_noise_is_one_half():
    random, y = np.random.default_rng(0), np.arange(30) % 2
    samples = random.normal(size=(12, 30, 100))
    errors = [jd.cross_validate(jd.Stepwise(), x, y).error for x in samples]
    assert np.mean(errors) == pytest.approx(0.5, abs=0.08)


def test_cross_validate_reports_the_merged_error_separately():
    x, y = EXAMPLE["x"], np.array(EXAMPLE["labels"])
    procedure = jd.Stepwise(force=[1, {1, 2}, {0, 3}])
    result = jd.cross_validate(procedure, x, y, folds="loo")
    wrong = EXAMPLE["paths"]["g2_two_groups"][-1]["misclassified_loo"]
    assert (result.merged_error, result.merged_baseline) == (len(wrong) / 20, 0.5)
    assert result.error == pytest.approx((np.isin(y, [0, 1]).sum() + len(wrong)) / 20)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 1}, "folds must be a whole number of at least 2"),
        ({"folds": "all"}, "folds must be one of"),
        ({"folds": 151}, "needs more rows than the 150"),
        ({"groups": Y}, "needs more groups than the 3"),
        ({"groups": [1, 2]}, "groups has 2 entries"),
    ],
)
def test_cross_validate_rejects_invalid_folds(options, message):
    with pytest.raises(ValueError, match=message):
        jd.cross_validate(jd.LDA(), X, Y, **options)


def test_cross_validate_rejects_unsupervised_procedures():
    with pytest.raises(TypeError, match="must be a supervised procedure"):
        jd.cross_validate(jd.TrimmedKMeans(3), X, Y)
