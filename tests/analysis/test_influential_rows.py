import itertools
import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit

import jaxdiscrim as jd
from tests.datasets import make_blobs
from tests.real_data import load_complete_rows

LABELS = np.arange(20) % 2


def make_table(seed, shift=0.8):
    return np.random.default_rng(seed).normal(size=(20, 2)) + np.outer(LABELS, [shift, 0.3])


def compute_lda_slopes(x, y, masks):
    """The first slope of LDA on the rows of each mask."""
    members = masks[:, None] * (y == np.arange(2)[:, None])
    means = members @ x / members.sum(axis=2, keepdims=True)
    residuals = (x - means[:, y]) * masks[..., None]
    pooled = residuals.mT @ residuals / (masks.sum(axis=1) - 2)[:, None, None]
    return np.linalg.solve(pooled, (means[:, 1] - means[:, 0])[..., None])[:, 0, 0]


def fit_logistic(x, y, masks):
    """By Newton's method: the coefficients, and their model-based and sandwich standard errors."""
    design = np.c_[x - x.mean(axis=0), np.ones(len(x))]
    coef = np.zeros((len(masks), design.shape[1]))
    for _ in range(15):
        probabilities = expit(coef @ design.T)
        curvatures = masks * probabilities * (1 - probabilities)
        information = design.T * curvatures[:, None] @ design + 1e-13 * np.eye(design.shape[1])
        inverse, residuals = np.linalg.inv(information), masks * (y - probabilities)
        coef += (inverse @ (residuals @ design)[..., None])[..., 0]
    n = masks.sum(axis=1, keepdims=True)
    sandwich = ((residuals[..., None] * design @ inverse) ** 2).sum(axis=1) * n / (n - 1)
    return coef, {"model": inverse.diagonal(0, 1, 2) ** 0.5, "sandwich": sandwich**0.5}


def compute_logistic_slopes(x, y, masks, z_value=None, column=0):
    """NaN where the classes are separated, and the estimate does not exist."""
    coef, standard_errors = fit_logistic(x, y, masks)
    values = (coef if z_value is None else coef / standard_errors[z_value])[:, column]
    return np.where(standard_errors["model"][:, column] < 50, values, np.nan)


def make_masks(row_sets, row_count):
    return np.array([~np.isin(np.arange(row_count), rows) for rows in row_sets], float)


def get_path_masks(result):
    return make_masks([result.rows[:count] for count in result.counts], result.n_rows)


def find_min_count(compute_values, target, max_count):
    """By brute force; `max_count + 1` if no set of up to `max_count` rows reaches the target."""
    sign = np.sign(compute_values(np.ones((1, 20)))[0] - target)
    for count in range(1, max_count + 1):
        subsets = np.array(list(itertools.combinations(range(20), count)))
        masks = 1.0 - np.eye(20)[subsets].sum(axis=1)
        if (sign * (compute_values(masks) - target) <= 0).any():
            return count
    return max_count + 1


@pytest.mark.filterwarnings("ignore:In the fit without")
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("procedure", "z_value", "target"),
    [(jd.LDA(), None, 0), (jd.Logistic(), None, 0), (jd.Logistic(), "model", 0.5)],
    ids=["LDA", "Logistic", "z"],
)
def test_the_row_count_is_within_one_of_brute_force(procedure, z_value, target, seed):
    x = make_table(seed)

    def compute_values(masks):
        if isinstance(procedure, jd.LDA):
            return compute_lda_slopes(x, LABELS, masks)
        return compute_logistic_slopes(x, LABELS, masks, z_value)

    result = jd.find_influential_rows(procedure, x, LABELS, of=0, target=target, z_value=z_value)
    count = len(result.rows)
    assert result.reached and find_min_count(compute_values, target, min(count - 2, 6)) == count - 1
    expected = compute_values(get_path_masks(result))
    np.testing.assert_allclose(result.values[:-1], expected[:-1], atol=1e-6)
    assert np.isnan(expected[-1]) or result.value == pytest.approx(expected[-1], abs=1e-6)


def test_the_search_is_not_misled_by_rows_that_only_shrink_the_slope():
    x = make_table(15, shift=0.7)  # Ranked by the slope alone, the search takes 8 rows or more.
    min_count = find_min_count(lambda masks: compute_lda_slopes(x, LABELS, masks), 0, 5)
    assert len(jd.find_influential_rows(jd.LDA(), x, LABELS, of=0).rows) <= min_count + 1 <= 6


def test_a_refit_that_separates_the_classes_is_reported():
    x = make_table(0, shift=9)
    x[0] = x[1::2].mean(axis=0)
    with pytest.warns(jd.FitWarning, match="without the 1 rows.*perfectly separated"):
        result = jd.find_influential_rows(jd.Logistic(), x, LABELS, of=0, target=3)
    assert result.rows.tolist() == [0]


@pytest.mark.parametrize("z_value", ["model", "sandwich"])
def test_three_rows_overturn_the_significance_of_pedigree(z_value):
    x, y = load_complete_rows("pima")
    result = jd.find_influential_rows(jd.Logistic(), x, y, of=6, target=1.96, z_value=z_value)
    assert len(result.rows) <= 3 and result.value < 1.96 < result.original_value
    expected = compute_logistic_slopes(x, y, get_path_masks(result), z_value, column=6)
    np.testing.assert_allclose(result.values, expected, rtol=1e-7)
    if z_value == "model":  # summary(glm(diabetes ~ ., binomial, na.omit(PimaIndiansDiabetes2)))
        assert result.original_value == pytest.approx(2.669, abs=5e-4)


def test_a_test_error_is_that_of_a_refit():
    model = jd.GaussianMixture([[0, 0], [1.5, 0]])
    x, test = make_table(0), model.draw(1, 500)
    original = jd.error_rate(jd.LDA().fit(x, LABELS), test)
    result = jd.find_influential_rows(
        jd.LDA(), x, LABELS, of=lambda fit: jd.error_rate(fit, test), target=original + 0.1
    )
    refit = jd.LDA().fit(np.delete(x, result.rows, axis=0), np.delete(LABELS, result.rows))
    assert result.value == pytest.approx(np.mean(refit.predict(test.x) != test.y), abs=1e-12)
    assert result.reached and result.value >= original + 0.1


def test_a_statistic_may_branch_on_its_value():
    def get_slope(fit):
        slope = fit.rule.coef[0, 1] - fit.rule.coef[0, 0]
        return slope if slope < 100 else 0 * slope

    results = [
        jd.find_influential_rows(jd.LDA(), make_table(0), LABELS, of=of) for of in (get_slope, 0)
    ]
    np.testing.assert_array_equal(results[0].rows, results[1].rows)


def test_a_large_table_is_searched_in_blocks_and_matches_greedy_removal():
    rng = np.random.default_rng(0)
    y = np.arange(20_000) % 2
    x = rng.normal(size=(20_000, 2)) + np.outer(y, [0.06, 1])
    result = jd.find_influential_rows(jd.LDA(), x, y, of=0)
    assert len(result.counts) < len(result.rows) / 5
    np.testing.assert_allclose(
        result.values, compute_lda_slopes(x, y, get_path_masks(result)), atol=1e-10
    )
    # The columns are uncorrelated, so the extremes of the first are nearly the best rows.
    order = np.argsort(-(2 * y - 1) * x[:, 0])
    shorter = make_masks([order[: len(result.rows) - 2]], len(x))
    assert result.value <= 0 < compute_lda_slopes(x, y, shorter)[0]
    assert result.to_frame()["value"].count() == len(result.counts) - 1


def test_clusters_keep_their_order_in_every_refit():
    x, procedure = make_blobs(40, k=2)[0], jd.TrimmedKMeans(2, 0.1, n_init=10)
    center = procedure.fit(x).centers[1]
    result = jd.find_influential_rows(
        procedure, x, of=lambda fit: fit.centers[1, 0], target=center[0] + 0.2
    )
    centers = procedure.fit(x, weights=make_masks([result.rows], 40)[0]).centers
    nearest = centers[np.linalg.norm(centers - center, axis=1).argmin()]
    assert result.value == pytest.approx(nearest[0]) and 0.2 <= result.value - center[0] < 0.5


def test_rows_are_named_by_the_index_and_dropped_rows_are_never_chosen():
    frame = pd.DataFrame(make_table(0), [f"id{row}" for row in range(20)], ["dose", "age"])
    frame.iloc[3, 1] = np.nan
    result = jd.find_influential_rows(jd.LDA(missing="drop"), frame, LABELS, of="dose")
    assert result.labels == tuple(frame.index[result.rows]) == tuple(result.to_frame().index)
    assert 3 not in result.rows and result.n_rows == 19 and result.labels[0] in repr(result)
    masks = make_masks([[3, *result.rows]], 20)
    assert result.value == pytest.approx(compute_lda_slopes(make_table(0), LABELS, masks)[0])
    assert repr(pickle.loads(pickle.dumps(result))) == repr(result)


def test_a_weighted_row_is_removed_whole():
    x, weights = make_table(1), 1 + np.arange(20) % 3
    result = jd.find_influential_rows(jd.LDA(), x, LABELS, of=0, weights=weights)
    weights[result.rows] = 0
    rows = np.repeat(np.arange(20), weights)
    expected = compute_lda_slopes(x[rows], LABELS[rows], np.ones((1, len(rows))))[0]
    assert result.value == pytest.approx(expected)


def test_a_target_out_of_reach_is_reported():
    x = make_table(0, shift=5)
    with pytest.warns(jd.FitWarning, match=r"No set of at most 2 rows \(10%\)"):
        result = jd.find_influential_rows(jd.LDA(), x, LABELS, of=0, max_share=0.1)
    assert not result.reached and len(result.rows) <= 2 and "No set" in repr(result)


def test_the_last_row_of_a_class_is_never_removed():
    y = (np.arange(20) == 0).astype(int)
    with pytest.warns(jd.FitWarning, match="No set"):
        result = jd.find_influential_rows(
            jd.LDA(), make_table(0), y, of=lambda fit: fit.priors[1], max_share=0.1
        )
    assert 0 not in result.rows


@settings(max_examples=10)
@given(st.integers(0, 1000), st.floats(-0.3, 0.3))
def test_the_path_consists_of_refits_and_stops_at_the_target(seed, offset):
    x = make_table(seed)
    target = round(compute_lda_slopes(x, LABELS, np.ones((1, 20)))[0] + offset, 3)
    result = jd.find_influential_rows(jd.LDA(), x, LABELS, of=0, target=target)
    expected = compute_lda_slopes(x, LABELS, get_path_masks(result))
    np.testing.assert_allclose(result.values, expected, atol=1e-9)
    gaps = (expected - target) * np.sign(expected[0] - target)
    assert (gaps[:-1] > 0).all() and gaps[-1] <= 0 and len(set(result.rows)) == len(result.rows)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"of": lambda fit: fit.means}, "must return one number"),
        ({"of": lambda fit: 1.0}, "no derivative"),
        ({"of": "dose"}, r"one of the columns \(0, 1\)"),
        ({"z_value": "model"}, "needs a likelihood"),
        ({"z_value": True}, "z_value must be one of"),
        ({"target": np.nan}, "target must be finite"),
        ({"max_share": 0.01}, "at least 1/20"),
        ({"max_share": 10}, "less than 1"),
        ({"procedure": jd.Stepwise()}, "no estimating equations"),
    ],
)
def test_invalid_arguments_are_rejected(change, message):
    arguments = {"procedure": jd.LDA(), "x": make_table(0), "y": LABELS, "of": 0}
    with pytest.raises(ValueError, match=message):
        jd.find_influential_rows(**arguments | change)


def test_tracing_is_rejected():
    with pytest.raises(TypeError, match="cannot run under jit"):
        jax.jit(lambda x: jd.find_influential_rows(jd.LDA(), x, LABELS, of=0))(make_table(0))


def test_a_jacobian_from_a_subsample_finds_as_few_rows(monkeypatch):
    y = np.arange(20_000) % 2
    x = np.random.default_rng(0).normal(size=(20_000, 2)) + np.outer(y, [0.06, 1])
    expected = jd.find_influential_rows(jd.LDA(), x, y, of=0)
    monkeypatch.setattr("jaxdiscrim._analysis.influence.row_removal._JACOBIAN_ROW_PASSES", 1)
    result = jd.find_influential_rows(jd.LDA(), x, y, of=0)
    assert result.reached and len(result.rows) <= len(expected.rows) + 1
    np.testing.assert_allclose(result.predicted[1], expected.predicted[1], rtol=0.05)
