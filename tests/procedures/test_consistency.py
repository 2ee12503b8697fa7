import jax
import numpy as np
import pytest
from scipy.stats import chi2

from jaxdiscrim._procedures.covariance.consistency import tabulate_chi_squared


@pytest.mark.parametrize("n_features", [1, 3, 40, 2000])
def test_chi_squared_table_matches_scipy(n_features):
    degrees = np.arange(n_features + 1).clip(1)
    cutoff = chi2.ppf(0.975, degrees)
    expected = chi2.median(degrees), cutoff, 0.975 / chi2.cdf(cutoff, degrees + 2)
    with jax.enable_x64(True):
        np.testing.assert_allclose(tabulate_chi_squared(n_features, np.float64), expected, 1e-11)
