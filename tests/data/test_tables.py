"""Parsing and validation of tables, labels and weights."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

import jaxdiscrim as jd
from tests.procedures.oracles import X, Y

FRAMES = [pd.DataFrame, pl.DataFrame]
VALUES = np.array([[1.0, 0.0], [2.0, 1.0], [3.0, 1.0]])
DAYS = [datetime.date(2020, 1, day) for day in (1, 2, 3)]


def make_read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "table",
    [
        VALUES.tolist(),
        VALUES.astype(np.uint8),
        VALUES.astype(object),
        VALUES.astype(">f8"),
        VALUES.astype(np.longdouble),
        np.asfortranarray(VALUES),
        make_read_only(VALUES),
        np.ma.masked_array(VALUES),
        pd.DataFrame({"a": [1, 2, 3], "b": [False, True, True]}),
        pd.DataFrame({"a": [1, 2, 3], "b": [False, True, True]}).convert_dtypes(),
        pl.DataFrame({"a": [1, 2, 3], "b": [False, True, True]}),
    ],
)
def test_any_numeric_table_is_read_as_plain_floats(table):
    x = jd.Sample(table).x
    assert (type(x), x.dtype) == (np.ndarray, np.dtype(float))
    assert_array_equal(x, VALUES)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ([[1, 2], [3, np.nan], [np.nan, 4]], "missing value .* row 1, column 1"),
        ([[1, 2], [np.inf, -np.inf]], "infinite value in row 1, column 0"),
        ([[1, None]], "missing value .* row 0, column 1"),
        (np.ma.masked_equal(VALUES, 3), "missing value .* row 2, column 0"),
        (pd.DataFrame({"a": [1, 2], "b": pd.array([1, pd.NA])}), "row 1, column 'b'"),
        (pd.DataFrame({"b": pd.array([True, pd.NA])}), "row 1, column 'b'"),
        (pl.DataFrame({"a": [1, 2], "b": [1, None]}), "row 1, column 'b'"),
        (pd.DataFrame({"a": [1, 2], "town": ["x", "y"]}), "Column 'town'"),
        (pl.DataFrame({"a": [1, 2], "town": ["1", "2"]}), "Column 'town'"),
        (pd.DataFrame({"day": pd.to_datetime(DAYS)}), "Column 'day'"),
        (pl.DataFrame({"a": [1, 2, 3], "day": DAYS}), "Column 'day'"),
        (pd.DataFrame(VALUES, columns=["a", "a"]), "several columns named 'a'"),
        ([[1, "x"]], "Column 1"),
        ([[1j]], "not a real number"),
        ([[1, 2], [3]], "differ in length"),
        (np.zeros((0, 2)), "no rows"),
        (np.zeros((2, 2, 2)), "not a table"),
    ],
)
def test_invalid_table_error_reports_the_location(table, message):
    with pytest.raises(ValueError, match=message):
        jd.Sample(table)


def test_large_finite_values_are_accepted():
    assert jd.Sample([1e308, 1e308]).n_rows == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": ["a", None, "b"]}, "missing label in row 1"),
        ({"y": ["a", "b", np.nan]}, "missing label in row 2"),
        ({"y": pd.Series(["a", pd.NA, "b"], dtype="category")}, "missing label in row 1"),
        ({"y": pl.Series([1, None, 2])}, "missing label in row 1"),
        ({"y": np.ma.masked_equal([1, 2, 3], 2)}, "missing label in row 1"),
        ({"y": [0, 1]}, "y has 2 entries but x has 3 rows"),
        ({"y": np.eye(3)}, "one label per row"),
        ({"y": [0, 1, 2], "classes": [0, 1]}, "holds 2, which is not among"),
        ({"y": [0, 1, 1], "classes": [0, 1, 1]}, "classes must not repeat"),
        ({"weights": [1, -1, 1]}, "weights must be zero or positive, got -1.0 at index 1"),
        ({"weights": [0, 0, 0]}, "weights are all zero"),
        ({"weights": [1, np.nan, 1]}, "weights has a missing value"),
        ({"weights": [1, 1]}, "weights has 2 entries"),
    ],
)
def test_sample_rejects_invalid_labels_and_weights(options, message):
    with pytest.raises(ValueError, match=message):
        jd.Sample(VALUES, **options)


@pytest.mark.parametrize(
    "labels",
    [
        pd.Categorical(["hid", "hId", "HID"]),
        np.array([-7, 3, 10**12]),
        np.array([0.5, 2.0, 1.0]),
        np.array([1, "one", 2], object),
        np.array(DAYS),
        np.array(DAYS, "datetime64[ns]"),
        pd.Categorical(["z", "y", "x"], categories=["x", "unused", "z", "y"]),
        pl.Series(["z", "y", "x"], dtype=pl.Categorical),
    ],
)
def test_predict_returns_the_original_labels(labels):
    expected = np.asarray(labels)[jd.LDA().fit(X, Y).predict(X)]
    assert_array_equal(jd.LDA().fit(X, labels[Y]).predict(X), expected)


def test_boolean_labels_stay_boolean():
    predicted = jd.LDA().fit([0, 2, 4, 6, 8], [True, True, False, False, False]).predict([0, 8])
    assert (predicted.dtype, predicted.tolist()) == (bool, [True, False])


@pytest.mark.parametrize("frame", FRAMES)
def test_columns_are_matched_by_name(frame):
    columns = dict(zip("abcd", X.T, strict=True))
    fit = jd.LDA().fit(frame(columns), Y)
    shuffled = frame({"note": ["text"] * 150, **dict(reversed(columns.items()))})
    assert_array_equal(fit.predict(shuffled), fit.predict(X))
    with pytest.raises(ValueError, match=r"lacks the columns \['d'\]"):
        fit.predict(frame(dict(zip("abce", X.T, strict=True))))
    with pytest.raises(ValueError, match="has 3 columns, but the rule takes 4"):
        fit.predict(X[:, :3])
