import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from sklearn.calibration import calibration_curve
from sklearn.metrics import roc_curve

import jaxdiscrim as jd
from jaxdiscrim import plot
from tests.procedures.oracles import X, Y

NOISY_X = X + np.random.default_rng(0).normal(size=X.shape)
LABELS = np.array(["$a^$", "<b>", "_c"])[Y]


@pytest.fixture
def ax():
    ax = Figure().subplots()
    yield ax
    ax.figure.draw_without_rendering()  # This raises if a name is parsed as mathtext.


def test_roc_draws_each_class_against_the_rest(ax):
    result = jd.cross_validate(jd.LDA(), NOISY_X, LABELS, folds=4)
    assert plot.roc(result, ax=ax) is ax
    expected = roc_curve(Y == 1, result.probabilities[:, 1], drop_intermediate=False)[:2]
    assert_allclose(ax.lines[1].get_data(), expected)
    texts = [text.get_text() for text in ax.get_legend().texts]
    assert texts[2] == f"_c, AUC {result.class_aucs[2]:.3f}"


def test_calibration_draws_each_procedure_that_has_probabilities(ax):
    procedures = [jd.LDA(), jd.IndicatorRegression(), jd.QDA()]
    comparison = jd.cross_validate(procedures, NOISY_X, LABELS, folds=4)
    plot.calibration(comparison, label="<b>", bins=5, ax=ax)
    expected = calibration_curve(
        Y == 1, comparison["QDA"].probabilities[:, 1], n_bins=5, strategy="uniform"
    )
    assert_allclose(ax.lines[1].get_data(), expected[::-1])
    assert [text.get_text() for text in ax.get_legend().texts] == ["LDA: <b>", "QDA: <b>"]
    with pytest.raises(ValueError, match="no held-out probabilities"):
        plot.roc(comparison[1])
    with pytest.raises(ValueError, match=r"label must be one of .* got 'd'"):
        plot.roc(comparison, label="d")
