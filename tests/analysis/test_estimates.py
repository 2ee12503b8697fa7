import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm

import jaxdiscrim as jd
from tests.procedures.oracles import X, Y

COLUMNS, CLASSES = ["sl", "sw", "pl", "pw"], ["setosa", "versicolor", "virginica"]
FRAME, LABELS = pd.DataFrame(X, columns=COLUMNS), np.array(CLASSES)[Y]


def test_logistic_table_matches_r_glm_with_sandwich_errors():
    # From R's glm on the last 100 rows of iris: coef, and the HC0 sandwich times n / (n - 1).
    estimates = [-42.637803813022, -2.465220195187, -6.680887014079, 9.429385153927, 18.28613688785]
    errors = [15.011143241513, 1.878983600971, 3.950820571559, 3.894886274482, 10.080497151391]
    table = jd.summarize_estimates(jd.Logistic(), FRAME[50:], LABELS[50:], level=0.9)
    frame, z = table.to_frame(), np.divide(estimates, errors)
    assert frame["column"].tolist() == ["(intercept)", *COLUMNS]
    assert set(frame["class"]) == {"virginica"}
    expected = [estimates, errors, z, 2 * norm.sf(abs(z)), *norm.interval(0.9, estimates, errors)]
    assert_allclose(frame.iloc[:, 2:].T, expected, rtol=1e-5)
    assert all(text in str(table) for text in ("sandwich", "'versicolor'", "90% from", "-42.64"))


def test_rows_of_several_classes_pair_names_with_their_values():
    frame = jd.summarize_estimates(jd.LDA(), FRAME, LABELS).to_frame()
    row = frame.set_index(["class", "column"]).loc["virginica", "sw"]
    coef = jd.LDA().fit(X, Y).rule.coef
    assert row["estimate"] == pytest.approx(coef[1, 2] - coef[1, 0])
    assert row["standard_error"] == pytest.approx(jd.standard_errors(jd.LDA(), X, Y)[2, 1])


def test_the_default_of_qda_is_the_class_means_with_their_closed_form_errors():
    frame = jd.summarize_estimates(jd.QDA(), FRAME, LABELS).to_frame()
    table, grouped = frame.set_index(["class", "column"]), FRAME.groupby(LABELS)
    assert_allclose(table["estimate"].unstack()[COLUMNS], grouped.mean())
    expected = grouped.std(ddof=0) * (150 / 149 / 50) ** 0.5
    assert_allclose(table["standard_error"].unstack()[COLUMNS], expected)


@pytest.mark.parametrize(
    ("of", "headers", "first_names"),
    [
        (lambda fit: fit.means.T, ("column", "class"), [("sl", "setosa"), ("sl", "versicolor")]),
        (lambda fit: jnp.log(fit.means[1] / fit.means[0]), ("column",), [("sl",), ("sw",)]),
        # As many entries as classes, but they are columns, and reordered.
        (lambda fit: fit.means[0, :0:-1], ("column",), [("pw",), ("pl",)]),
        # As many entries as columns, but none belongs to one.
        (lambda fit: jnp.linalg.eigvalsh(fit.covariance), ("index",), [(0,), (1,)]),
        (lambda fit: fit.covariance, ("column", "column_2"), [("sl", "sl"), ("sl", "sw")]),
        (lambda fit: fit.scalings, ("column", "index"), [("sl", 0), ("sl", 1)]),
        (lambda fit: fit.priors[0], ("statistic",), [("value",)]),
        (
            lambda fit: {"gap": fit.means[1, 0] - fit.means[0, 0], "priors": fit.priors},
            ("statistic", "class"),
            [("gap", ""), ("priors", "setosa")],
        ),
    ],
)
def test_axes_are_named_by_what_they_depend_on(of, headers, first_names):
    table = jd.summarize_estimates(jd.LDA(), FRAME, LABELS, of=of)
    assert (table.headers, list(table.names[:2])) == (headers, first_names)


def test_a_constant_has_no_z_value():
    procedure = jd.LDA(priors=[0.2, 0.3, 0.5])
    table = jd.summarize_estimates(procedure, X, Y, of=lambda fit: fit.priors)
    assert np.isnan(table.z).all()
    assert_allclose(table.interval, [[0.2] * 2, [0.3] * 2, [0.5] * 2])


def test_summarize_estimates_rejects_invalid_arguments():
    with pytest.raises(ValueError, match="level must be between 0 and 1, got 95"):
        jd.summarize_estimates(jd.LDA(), X, Y, level=95)
    with pytest.raises(ValueError, match="no estimating equations"):
        jd.summarize_estimates(jd.Stepwise(), X, Y)
