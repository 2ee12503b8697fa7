import numpy as np
import pandas as pd
import pytest

import jaxdiscrim as jd
from jaxdiscrim import plot
from tests.analysis.test_influential_rows import LABELS, make_table


def test_the_removal_path_shows_refits_and_labels_as_typed():
    frame = pd.DataFrame(make_table(0), index=[f"$x^{row}$" for row in range(20)])
    result = jd.find_influential_rows(jd.LDA(), frame, LABELS, of=0)
    ax = plot.removal_path(result)
    ax.figure.canvas.draw()
    np.testing.assert_array_equal(ax.lines[0].get_xydata(), np.c_[result.counts, result.values])
    assert ax.texts[0].get_text() == rf"\$x^{result.rows[0]}\$"
    with pytest.raises(TypeError, match="find_influential_rows"):
        plot.removal_path(result.values)


@pytest.mark.parametrize("sizes", [[10, 18], [18]])
def test_an_estimated_learning_curve_is_drawn_with_its_band(sizes):
    curve = jd.estimate_learning_curve(jd.LDA(shrinkage=0), make_table(0), LABELS, sizes=sizes)
    ax = plot.learning_curve(curve)
    np.testing.assert_array_equal(ax.lines[-1].get_xydata(), np.c_[curve.sizes, curve.errors])
    assert len(ax.collections) == 1 and len(ax.lines) == len(sizes)
