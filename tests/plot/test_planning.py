import numpy as np
import pytest
from matplotlib.figure import Figure

import jaxdiscrim as jd
import jaxdiscrim.plot
from tests.planning.oracles import MU, SIGMA


@pytest.fixture
def ax():
    return Figure().subplots()


def get_legend_labels(ax):
    ax.figure.draw_without_rendering()
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_learning_curve_marks_where_the_expansion_fails(ax):
    study = jd.Study(MU / 3, SIGMA)
    assert jaxdiscrim.plot.learning_curve(study, [20, 2], ax=ax) is ax
    lines = {line.get_label(): line.get_ydata() for line in ax.lines}
    assert lines["exact"][1] == pytest.approx(jd.exact_error(study))
    assert np.isnan(lines["expansion"]).tolist() == [True, False]
    assert {"Monte Carlo", "expansion, out of range", "Bayes error"} <= set(get_legend_labels(ax))
    with pytest.raises(ValueError, match="one setting"):
        jaxdiscrim.plot.learning_curve(study.replace(n0=[1, 2]), ax=ax)


def test_design_curves_show_names_verbatim(ax):
    jaxdiscrim.plot.design_curves([1, 2], {"$x^$": [0.3, 0.2], "_flat": 0.25}, ax=ax)
    assert get_legend_labels(ax) == [r"\$x^\$", "_flat"]
    assert ax.lines[1].get_ydata().tolist() == [0.25, 0.25]


def test_design_map_fills_the_region_where_each_design_is_best(ax):
    x, y = np.linspace(0, 1, 11), np.linspace(0, 1, 5)
    jaxdiscrim.plot.design_map(x, y, {"left": x, "right": 0.35, "never": 2}, ax=ax)
    left, right = (region.get_paths()[0].get_extents() for region in ax.collections)
    assert (left.x0, left.x1, right.x0, right.x1) == pytest.approx((0, 0.35, 0.35, 1))
    assert get_legend_labels(ax) == ["left", "right", "never (nowhere)"]
    with pytest.raises(ValueError, match=r"shape \(5, 11\)"):
        jaxdiscrim.plot.design_map(x, y, {"a": y, "b": 1}, ax=ax)
