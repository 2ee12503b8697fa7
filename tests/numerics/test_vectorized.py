import math

import jax
import numpy as np
import pytest

from jaxdiscrim._numerics.probability.vectorized import compute_erfc, compute_rsqrt

pytestmark = pytest.mark.usefixtures("on_cpu")


def test_erfc_matches_libm_down_to_the_smallest_normal_number():
    z = np.arange(-7 * 1024, 26.5 * 1024) / 1024  # The squares are exact.
    with jax.enable_x64(True):
        np.testing.assert_allclose(jax.jit(compute_erfc)(z), list(map(math.erfc, z)), rtol=3e-15)
        limits = jax.jit(compute_erfc)(np.array([-np.inf, -30, 30, np.inf, np.nan]))
        np.testing.assert_array_equal(limits, [2, 2, 0, 0, np.nan])


@pytest.mark.parametrize(
    ("function", "x", "second_derivative"),
    [
        (compute_erfc, -0.5, -2 * np.exp(-0.25) / np.pi**0.5),
        (compute_erfc, 0.0, 0),
        (compute_rsqrt, 4.0, 0.75 / 32),
    ],
)
def test_second_derivatives_match_their_closed_forms(function, x, second_derivative):
    with jax.enable_x64(True):
        assert float(jax.hessian(function)(np.float64(x))) == pytest.approx(second_derivative)


def test_rsqrt_is_accurate_at_any_magnitude():
    x = np.logspace(-300, 300, 601)
    with jax.enable_x64(True):
        np.testing.assert_allclose(jax.jit(compute_rsqrt)(x), x**-0.5, rtol=5e-16)
