"""Levels and columns that only a few rows support."""

import numpy as np
import pandas as pd
import pytest

import jaxdiscrim as jd

Y = np.arange(400) % 2
X = np.random.default_rng(0).normal(size=(400, 2)) + 2 * Y[:, None]
FRAME = pd.DataFrame({"x": X[:, 0], "s": np.where((np.arange(400) < 6) & (Y == 1), "yes", "no")})


def test_standard_errors_refuse_a_rare_level():
    with pytest.raises(ValueError, match=r"levels \['yes'\] of 's' have fewer than 5 rows"):
        jd.summarize_estimates(jd.LDA(), FRAME, Y)


def test_the_row_search_keeps_a_row_of_every_level():
    result = jd.find_influential_rows(jd.LDA(), FRAME, Y, of="s[yes]", target=0)
    assert not {1, 3, 5} <= set(result.rows)


def test_qda_pools_a_class_that_rarely_observes_a_column():
    x = X.copy()
    x[6::2, 1] = np.nan
    with pytest.warns(jd.FitWarning):
        fit = jd.QDA(missing="marginalize").fit(x, Y)
    assert fit.too_small.tolist() == [True, False]
    assert (fit.predict(X) != Y).mean() < 0.2
