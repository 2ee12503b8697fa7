import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import jaxdiscrim as jd
import jaxdiscrim.plot
from tests.procedures.oracles import EXAMPLE, fit_ignoring_warnings

FRAME = pd.DataFrame(EXAMPLE["x"], columns=["$x^$", "g2", "g3", "g4", "g5"])
LABELS = np.array(["$a^$", "<b>", "c", "d"])[EXAMPLE["labels"]]


@pytest.fixture
def ax():
    ax = Figure().subplots()
    yield ax
    ax.figure.draw_without_rendering()  # This raises if a name is parsed as mathtext.


def test_the_path_shows_the_bound_after_each_move(ax):
    assert jd.plot.stepwise_path(fit_ignoring_warnings(jd.Stepwise(), FRAME, LABELS), ax=ax) is ax
    expected = [1.4] + [2 * step["v"] for step in EXAMPLE["paths"]["greedy"]]
    assert_allclose(ax.lines[0].get_ydata(), expected)
    assert ax.get_xticklabels()[2].get_text() == "merge <b> + c"


def test_tree_plot_merges_common_moves(ax):
    paths = [0], [1, 3], [1, 4]
    jd.plot.stepwise_tree(
        [fit_ignoring_warnings(jd.Stepwise(1, force=p), FRAME, LABELS) for p in paths], ax=ax
    )
    texts = [text.get_text() for text in ax.texts]
    assert len(texts) == 5
    assert "add g4\n0.588 (0.1)" in texts


def test_confusion_plot_annotates_cells_with_their_bounds(ax):
    fit = fit_ignoring_warnings(jd.IndicatorRegression(), FRAME, LABELS)
    jd.plot.confusion(fit, ax=ax)
    assert_allclose(ax.images[0].get_array(), fit.bounds.confusion)
    assert ax.texts[1].get_text().endswith(f"≤ {fit.bounds.one_way[0, 1]:.3f}")


def test_cross_validated_confusion_has_no_bounds(ax):
    jd.plot.confusion(jd.cross_validate(jd.Stepwise(), FRAME, LABELS, folds=2), ax=ax)
    assert ax.images[0].get_array().sum() == pytest.approx(1)
    assert not any("≤" in text.get_text() for text in ax.texts)
