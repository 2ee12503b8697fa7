"""Irregular labels and tables give the expected result, or an error that names the cause."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.datasets import load_iris

import jaxdiscrim as jd
from jaxdiscrim import sklearn as estimators

X, CODES = load_iris(return_X_y=True)
Y = np.array(["setosa", "versicolor", "virginica"], object)[CODES]


def change_label(labels, value):
    return [*labels[:3], value, *labels[4:]]


@pytest.mark.parametrize("container", [list, np.array, pd.Series, pl.Series, pd.Categorical])
def test_surrounding_spaces_are_ignored(container):
    spaced = [("{}", " {}", "{}\t", "{}\xa0")[row % 4].format(each) for row, each in enumerate(Y)]
    fit, expected = (jd.LDA().fit(X, y) for y in (container(spaced), Y))
    np.testing.assert_array_equal(fit.predict(X), expected.predict(X))
    assert jd.error_rate(expected, jd.Sample(X, container(spaced))) == pytest.approx(0.02)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (change_label(Y, ""), "missing label in row 3"),
        (change_label(Y, "  "), "missing label in row 3"),
        (change_label(Y, np.ma.masked), "missing label in row 3"),
        (list(np.ma.masked_array(CODES, np.arange(150) == 3)), "missing label in row 3"),
        (
            np.array(change_label(Y, np.nan), np.dtypes.StringDType(na_object=np.nan)),
            "missing label in row 3",
        ),
        (change_label(Y, "N/A"), "'N/A', which usually marks a missing label"),
        (change_label(Y, "Setosa"), "both 'Setosa' and 'setosa'"),
        (change_label(CODES.tolist(), "1"), "both 1 and '1'"),
        (change_label(CODES.astype(str).tolist(), "1.0"), "both '1' and '1.0'"),
        (X[:, 0], "continuous"),
    ],
)
@pytest.mark.parametrize("call", [jd.Logistic().fit, jd.Sample])
def test_ambiguous_labels_are_rejected(call, y, message):
    with pytest.raises(ValueError, match=message):
        call(X, y)


def test_declared_variants_are_distinct_classes():
    classes = ["AA", "Aa", "aa"]
    y = np.array(classes)[CODES]
    fits = jd.LDA().fit(X, y, classes=classes), jd.LDA().fit(X, pd.Categorical(y))
    for fit in *fits, estimators.LDA().fit(X, y):
        assert (fit.predict(X) != y).sum() == 3
    assert jd.cross_validate(jd.LDA(), X, y, classes=classes, folds="loo").error == 0.02


@pytest.mark.parametrize("call", [jd.LDA().fit, estimators.LDA().fit])
def test_a_list_of_masked_rows_keeps_its_mask(call):
    x = np.ma.masked_array(X, np.arange(600).reshape(X.shape) == 13)
    with pytest.raises(ValueError, match=r"row 3|NaN"):
        call(list(x), Y)


TABLE = """length,width,kind
1.5,10,oak
2.5,12,oak
2.0,15,oak
3.0,11,oak
6.5,20,red elm
7.5,24,red elm
7.0,19,red elm
8.0,21,red elm
"""

# Each variant of the table, and its error pattern. None means that the fit succeeds.
VARIANTS = {
    "crlf": (TABLE.replace("\n", "\r\n"), None),
    "byte order mark": ("\ufeff" + TABLE, None),
    "quoted": (TABLE.replace("oak", '"oak"').replace("2.5", '"2.5"'), None),
    "padded labels": (
        TABLE.replace("0,oak", "0, oak ").replace("1,red elm", "1,red elm\xa0"),
        None,
    ),
    "exponents": (TABLE.replace("7.5", "7.5E+00").replace(",12,", ",1.2e1,"), None),
    "capital": (TABLE.replace("12,oak", "12,Oak"), "'Oak' and 'oak'"),
    "double space": (TABLE.replace("24,red elm", "24,red  elm"), "'red  elm' and 'red elm'"),
    "full stop": (TABLE.replace("12,oak", "12,oak."), "'oak' and 'oak.'"),
    "empty label": (TABLE.replace("12,oak", "12,"), "missing label in row 1"),
    "blank label": (TABLE.replace("12,oak", "12, "), "missing label in row 1"),
    "NA label": (TABLE.replace("12,oak", "12,NA"), "missing label"),
    "dash label": (TABLE.replace("12,oak", "12,-"), "missing label"),
    "formula error label": (TABLE.replace("12,oak", "12,#REF!"), "missing label"),
    "empty cell": (TABLE.replace(",12,", ",,"), "row 1.*'width'"),
    "empty last row": (TABLE + ",,\n", "row 8"),
    "question mark": (TABLE.replace(",12,", ",?,"), r"'width' of x holds '\?'"),
    "formula error": (TABLE.replace(",12,", ",#DIV/0!,"), "'width'"),
    "decimal comma": (TABLE.replace("2.5", '"2,5"'), "'length'"),
    "unit": (TABLE.replace(",12,", ",12 cm,"), "'width'"),
    "percent": (TABLE.replace(",12,", ",12%,"), "'width'"),
    "repeated header": (TABLE + TABLE, "'length'"),
    "total row": (TABLE + "38.0,132,\n", "missing label in row 8"),
}


@pytest.mark.parametrize("read_csv", [pd.read_csv, pl.read_csv], ids=["pandas", "polars"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_csv_variant_gives_the_same_fit_or_a_specific_error(variant, read_csv):
    text, message = VARIANTS[variant]
    table = read_csv(io.BytesIO(text.encode()))
    arguments = table[["length", "width"]], table["kind"]
    if message:
        with pytest.raises(ValueError, match=message):
            jd.LDA().fit(*arguments)
        return
    fit = jd.LDA().fit(*arguments)
    assert fit.classes.tolist() == ["oak", "red elm"]
    np.testing.assert_allclose(fit.means, [[2.25, 12], [7.25, 21]])
