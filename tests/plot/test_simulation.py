import matplotlib.figure
import numpy as np
import pytest

import jaxdiscrim as jd
from jaxdiscrim import plot


@pytest.fixture
def ax():
    return matplotlib.figure.Figure().subplots()


def test_simulated_errors_marks_the_means_and_shows_names_verbatim(ax):
    errors = np.array([[0.1, 0.3, np.nan], [0.2, 0.4, 0.6]])
    result = jd.Simulation(errors, np.isnan(errors) * 1, np.arange(3), 0, ("$x^$", "<b>"))
    plot.simulated_errors(
        {"_$y^$": result}, bayes_error=0.05, ax=ax
    ).figure.draw_without_rendering()
    assert ax.lines[0].get_ydata() == pytest.approx([0.2, 0.4])
    assert len(ax.get_legend().get_texts()) == 2


def test_row_influence_labels_the_most_influential_rows(ax):
    plot.row_influence([1, -9, 2, 5], n_labelled=2, ax=ax)
    assert [text.get_text() for text in ax.texts] == ["1", "3"]


def test_breakdown_curves_draws_each_data_set(ax):
    plot.breakdown_curves([0, 0.1], {"a": [0.01, 0.11], "b": [0.01, 0.07]}, ax=ax)
    assert ax.lines[-1].get_ydata() == pytest.approx([0.01, 0.07])
