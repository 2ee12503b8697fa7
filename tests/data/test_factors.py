"""Categorical and text columns give the same fits as dummies made with pandas."""

import io
import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats.contingency import association

import jaxdiscrim as jd
from jaxdiscrim._data.factors import find_unlearned_levels

RNG = np.random.default_rng(0)
Y = np.array(["no", "yes"])[np.arange(90) % 2]
TABLE = pd.DataFrame(
    {
        "size": RNG.normal(size=90) + (Y == "yes"),
        "color": np.where(
            RNG.random(90) < 0.5 * (Y == "yes"), "red", RNG.choice(["blue", "green", "red"], 90)
        ),
        "grade": pd.Categorical(RNG.choice([30, 10, 20], 90), [30, 10, 40, 20]),
    }
)
DUMMIES = pd.get_dummies(TABLE, drop_first=True).drop(columns="grade_40").to_numpy(float)
COLUMNS = ("size", "color[green]", "color[red]", "grade[10]", "grade[20]")


@pytest.fixture(scope="module")
def fit():
    return jd.LDA().fit(TABLE, Y)


@pytest.mark.parametrize("procedure", [jd.LDA(), jd.Logistic(), jd.IndicatorRegression()], ids=repr)
def test_fit_equals_fit_on_dummies(procedure):
    fit, expected = procedure.fit(TABLE, Y), procedure.fit(DUMMIES, Y)
    assert fit.columns == COLUMNS
    np.testing.assert_array_equal(fit.rule.coef, expected.rule.coef)
    np.testing.assert_array_equal(fit.rule.scores(TABLE), expected.rule.scores(DUMMIES))


def test_every_container_gives_the_same_prediction(fit):
    expected = fit.predict_proba(DUMMIES)
    columns = TABLE.astype({"grade": int}).to_dict("list")
    containers = [
        TABLE[["grade", "color", "size"]],
        pd.DataFrame(columns).assign(color=" " + TABLE["color"], note="text"),
        pl.DataFrame(columns),
        pl.DataFrame(columns).cast({"color": pl.Categorical}),
        TABLE.to_dict("records"),
        pd.DataFrame(DUMMIES, columns=list(map(str, COLUMNS))),
    ]
    for container in containers:
        np.testing.assert_array_equal(fit.predict_proba(container), expected)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fit)).predict_proba(TABLE), expected)
    assert b"jaxdiscrim._" not in pickle.dumps(fit)


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical, pl.Enum(["blue", "green", "red"])])
def test_polars_factors_are_encoded(dtype):
    table = pl.DataFrame(TABLE[["size", "color"]].to_dict("list")).cast({"color": dtype})
    np.testing.assert_array_equal(jd.Sample(table, Y).x, DUMMIES[:, :3])


@given(st.lists(st.integers(0, 89), min_size=1, max_size=8))
def test_encoding_does_not_depend_on_the_other_new_rows(fit, rows):
    np.testing.assert_array_equal(fit.rule.read(TABLE.iloc[rows]), DUMMIES[rows])
    test = jd.Sample(TABLE.iloc[rows, ::-1], Y[rows]).align_names(fit.columns, None, "x")
    np.testing.assert_array_equal(test.x, DUMMIES[rows])


def test_test_sample_is_recoded_to_the_levels_of_the_fit(fit):
    rows = (TABLE["color"] != "blue").to_numpy()
    test = jd.Sample(TABLE[rows].astype({"grade": int}), Y[rows])
    assert jd.error_rate(fit, test) == pytest.approx((fit.predict(DUMMIES) != Y)[rows].mean())
    with pytest.raises(ValueError, match="unseen level 'pink'"):
        jd.error_rate(fit, jd.Sample(TABLE.replace("red", "pink"), Y))


def test_float32_columns_stay_float32():
    assert jd.Sample(TABLE.astype({"size": np.float32}), Y).x.dtype == np.float32


def test_series_is_one_factor_whose_rho_squared_is_cramers_v_squared():
    fit = jd.IndicatorRegression().fit(TABLE["color"], Y)
    expected = association(pd.crosstab(TABLE["color"], Y), correction=False) ** 2
    assert fit.rho_squared == pytest.approx(expected)
    np.testing.assert_array_equal(fit.predict(TABLE["color"]), fit.predict(TABLE))


def test_levels_survive_a_jitted_function_of_fits_with_other_reference_levels(fit):
    other_table = TABLE.replace("blue", "azure")
    identity = jax.jit(lambda rule: rule)
    identity(fit.rule)
    np.testing.assert_array_equal(
        identity(jd.LDA().fit(other_table, Y).rule).read(other_table), DUMMIES
    )


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([f"id{row}" for row in range(90)], "'extra' of x looks like an identifier"),
        (pd.Categorical(range(90)), "looks like an identifier"),
        (["1.5", "?", *map(str, range(88))], r"'\?' in row 1, but mostly numbers"),
        (["?"] * 60 + [*map(str, range(30))], "mostly numbers"),
        (["1", "2"] * 45, "numbers as text"),
        (["Yes", "yes", "no"] * 30, "look like one level"),
        (["y", "n", "?"] * 30, "usually marks a missing level"),
        (["y", "n", " "] * 30, "missing value .* row 2, column 'extra'"),
        (pd.date_range("2020", periods=90), "not a real number"),
    ],
)
def test_invalid_factor_raises(values, message):
    with pytest.raises(ValueError, match=message):
        jd.LDA().fit(TABLE.assign(extra=values), Y)


def test_invalid_new_rows_raise(fit):
    with pytest.raises(ValueError, match="'color' of x has the unseen level 'pink' in row 1"):
        fit.predict(TABLE[:2].assign(color=["red", "pink"]))
    with pytest.raises(ValueError, match="unseen level 40"):
        fit.predict(TABLE.assign(grade=40))
    with pytest.raises(ValueError, match=r"lacks the columns \['color'\]"):
        fit.predict(TABLE.drop(columns="color"))
    with pytest.raises(ValueError, match="not 0/1 dummies of the factor 'color'"):
        fit.predict(DUMMIES * 2)
    with pytest.raises(ValueError, match="'size' of x is categorical"):
        fit.predict(TABLE.astype({"size": "category"}))
    with pytest.raises(ValueError, match=r"several columns named 'color\[red\]'"):
        jd.Sample(TABLE.assign(**{"color[red]": 1.0}), Y)


@pytest.mark.parametrize("column", ["color", "grade"])
def test_clustering_refuses_a_factor_by_name(column):
    table = TABLE[["size", column]]
    for data in (table, jd.Sample(table, Y)):
        with pytest.raises(ValueError, match=f"Column '{column}' of x .*factor"):
            jd.TrimmedKMeans(2).fit(data)


def test_stepwise_takes_a_factor_as_one_block():
    fit = jd.Stepwise(0, max_features=2, forbid=[2]).fit(TABLE, Y)
    expected = jd.Stepwise(0, blocks={"color": [1, 2]}, forbid=[3, 4]).fit(DUMMIES, Y)
    assert sorted(fit.features) == sorted(step.subject for step in fit.steps) == ["color", "size"]
    assert fit.residual_variance == pytest.approx(expected.residual_variance)
    assert "2 of 3 columns" in str(fit)
    assert fit.steps.to_frame()["subject"].tolist() == list(fit.features)
    for table in (TABLE[["color", "size"]], TABLE.assign(grade=["new", None] * 45)):
        np.testing.assert_array_equal(fit.predict(table), expected.predict(DUMMIES))
    test = jd.Sample(TABLE[["color", "size"]], Y)
    assert jd.error_rate(fit, test) == pytest.approx((expected.predict(DUMMIES) != Y).mean())
    incomplete = np.where([0, 0, 0, 1, 1], np.nan, DUMMIES)
    np.testing.assert_array_equal(expected.predict(incomplete), expected.predict(DUMMIES))
    with pytest.raises(ValueError, match="missing value"):
        expected.predict(incomplete[:, ::-1])


def test_level_that_a_fold_lacks_contributes_zero():
    table = TABLE.assign(color=["white", *TABLE["color"][1:]])
    sample = jd.Sample(table, Y)
    assert find_unlearned_levels(sample.x, sample.columns, np.arange(90) % 5) == (
        ("color", "white"),
    )
    without_level = jd.LDA().fit(sample.reweighted(np.arange(90) > 0))
    expected = jd.LDA().fit(table[1:], Y[1:]).predict_proba(table[:1].assign(color="blue"))
    np.testing.assert_allclose(without_level.predict_proba(table[:1]), expected, atol=1e-12)
    with pytest.warns(jd.FitWarning, match="'color', 'white'"):
        result = jd.bootstrap(jd.LDA(), table, Y, n_replicates=8)
    assert result.to_frame().loc["[2, 0]", "standard_error"] == result.standard_error[2, 0]


def test_cross_validation_of_a_parsed_file_equals_that_of_dummies():
    table = pd.read_csv(io.StringIO(TABLE.to_csv(index=False)), dtype={"grade": "category"})
    actual, expected = (jd.cross_validate(jd.LDA(), x, Y, folds="loo") for x in (table, DUMMIES))
    np.testing.assert_array_equal(actual.codes, expected.codes)
