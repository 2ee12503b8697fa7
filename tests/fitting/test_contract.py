"""The contract of every procedure, through both interfaces."""

import pickle
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest

import jaxdiscrim as jd
import jaxdiscrim.sklearn as js
from jaxdiscrim.results import IndicatorFit
from tests.datasets import make_blobs

X, Y = make_blobs()
Y %= 3
INTEGER_X = X.round()
NAMES = np.array(["<b>", "$x^$", "c"])
FRAME = pd.DataFrame(X, columns=["<b>", "$x^$"])
CLUSTERING = ["TrimmedKMeans", "TClust"]
SUPERVISED = ["LDA", "QDA", "RobustLDA", "Logistic", "IndicatorRegression", "Stepwise"]
TRACEABLE = [name for name in CLUSTERING + SUPERVISED if name != "Stepwise"]

# Warnings about the data, such as separated classes, have their own tests.
pytestmark = pytest.mark.filterwarnings("ignore::jaxdiscrim.FitWarning")


def make_procedure(name, module=jd):
    return getattr(module, name)(*([3] if name in CLUSTERING else []))


def make_fit_function(name, interface):
    def fit(x, y=Y, weights=None):
        if interface == "sklearn":
            return make_procedure(name, js).fit(x, y, sample_weight=weights)
        return make_procedure(name).fit(x, y, weights=weights)

    return fit


def parametrize_procedures(names):
    cases = [(name, interface) for name in names for interface in ("core", "sklearn")]
    return pytest.mark.parametrize(
        "fit", [make_fit_function(*c) for c in cases], ids=map("-".join, cases)
    )


def replace_entry(table, value):
    table = table.copy()
    (table.iloc if hasattr(table, "iloc") else table)[17, 1] = value
    return table


def make_read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@parametrize_procedures(CLUSTERING + SUPERVISED)
def test_every_container_gives_the_same_result(fit):
    original = INTEGER_X.copy()
    expected = fit(original).predict(original)
    np.testing.assert_array_equal(original, INTEGER_X)
    for x in [
        INTEGER_X.astype(np.int16),
        INTEGER_X.tolist(),
        np.asfortranarray(INTEGER_X),
        make_read_only(INTEGER_X),
        pd.DataFrame(INTEGER_X).astype("Int64"),
        pl.DataFrame({"a": INTEGER_X[:, 0].astype(int), "b": INTEGER_X[:, 1]}),
    ]:
        np.testing.assert_array_equal(fit(x).predict(x), expected)
    equal = np.full(len(X), 1 / len(X))
    np.testing.assert_array_equal(fit(INTEGER_X, weights=equal).predict(INTEGER_X), expected)


@parametrize_procedures(CLUSTERING + SUPERVISED)
def test_predictions_are_invariant_to_location_and_common_scale(fit):
    expected = fit(X).predict(X)
    for x in (X + 1e8, X * 1e-9):
        np.testing.assert_array_equal(fit(x).predict(x), expected)


@parametrize_procedures(CLUSTERING + SUPERVISED)
def test_columns_are_matched_by_name(fit):
    result = fit(FRAME)
    np.testing.assert_array_equal(result.predict(FRAME.iloc[:, ::-1]), result.predict(FRAME))
    with pytest.raises(ValueError, match=r"lacks the columns \['<b>'\]"):
        result.predict(FRAME.iloc[:, 1:])


@parametrize_procedures(CLUSTERING + SUPERVISED)
def test_fit_rejects_invalid_data(fit):
    for x, message in [
        (replace_entry(X, np.nan), "missing.*row 17, column 1"),
        (replace_entry(X, np.inf), "infinite.*row 17, column 1"),
        (np.ma.masked_array(X, replace_entry(np.zeros(X.shape, bool), True)), "row 17, column 1"),
        (replace_entry(FRAME.astype("Float64"), pd.NA), r"row 17, column '\$x\^\$'"),
        (FRAME.assign(town=[f"Liège {row}" for row in range(len(X))]), "'town'"),
        (FRAME.assign(day=pd.Timestamp("2020-01-01")), "'day'"),
        (FRAME[:0], "no rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit(x)
    with pytest.raises(ValueError, match=r"weights must be zero or positive, got -1"):
        fit(X, weights=np.r_[-1, np.ones(199)])
    with pytest.raises(ValueError, match="weights has 199 entries but x has 200"):
        fit(X, weights=np.ones(199))


@parametrize_procedures(SUPERVISED)
def test_predict_returns_the_original_labels(fit):
    codes = fit(X).predict(X)
    for names in (np.array(["A", "B", "c"]), np.array([-5, 10, 700])):
        for y in (names[Y], pd.Series(names[Y], dtype="category"), pl.Series(names[Y])):
            np.testing.assert_array_equal(fit(X, y).predict(X), names[codes])
    with pytest.raises(ValueError, match="missing label in row 3"):
        fit(X, pd.Series(NAMES[Y]).mask(np.arange(len(Y)) == 3))
    with pytest.raises(ValueError, match="y has 199 entries"):
        fit(X, Y[1:])


@parametrize_procedures(SUPERVISED)
def test_predictions_are_invariant_to_units_and_redundant_columns(fit):
    expected = fit(X).predict(X)
    rounding = 0.1 * (3 + X[:, 0]) - 0.1 * X[:, 0]
    for x in (X * [1e-6, 1e9], np.c_[X, np.ones(len(X)), rounding, X.sum(axis=1)]):
        np.testing.assert_array_equal(fit(x).predict(x), expected)


# Stepwise is excluded: here, merging two large classes has a higher gain than any column.
@parametrize_procedures(SUPERVISED[:-1])
def test_fit_handles_a_single_row_class_and_a_column_equal_to_the_label(fit):
    y = np.r_[2, Y[1:] % 2]
    x = np.c_[y, X[:, 0]]
    np.testing.assert_array_equal(fit(x, y).predict(x)[1:], y[1:])


@pytest.mark.parametrize("name", TRACEABLE)
def test_only_invalid_replicates_fail_under_jit_and_vmap(name):
    @jax.jit
    @jax.vmap
    def fit_and_predict(x):
        fit = make_procedure(name).fit(x, Y)
        return fit.status, fit.predict(x), fit.rule.scores(x)

    status, labels, scores = fit_and_predict(np.stack([X, replace_entry(X, np.nan), X + 1e8]))
    assert status.tolist() == [jd.Status.OK, jd.Status.BAD_DATA, jd.Status.PRECISION_LOST]
    np.testing.assert_array_equal(labels[0], make_procedure(name).fit(X, Y).predict(X))
    assert (labels[1:] == -1).all()
    assert np.isnan(scores[1:]).all()


def test_results_print_names_and_unpickle_in_another_process(tmp_path):
    fits = [make_procedure(name).fit(FRAME, NAMES[Y]) for name in CLUSTERING + SUPERVISED]
    assert all("$x^$" in repr(fit) for fit in fits if not isinstance(fit, IndicatorFit))
    (tmp_path / "fits").write_bytes(pickle.dumps(fits))
    script = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb')))"
    command = [sys.executable, "-c", script, tmp_path / "fits"]
    assert subprocess.run(command, capture_output=True, text=True).stdout == f"{fits}\n"
