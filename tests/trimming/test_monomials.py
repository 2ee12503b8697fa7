import jax
import numpy as np
import pytest

import jaxdiscrim as jd
from jaxdiscrim._numerics.kernels.monomials import Monomials
from jaxdiscrim._trimming.multistart import search


def test_distances_and_moments_match_numpy():
    rng = np.random.default_rng(0)
    x, centers, factors = (rng.normal(size=shape) for shape in ((50, 3), (2, 3), (2, 3, 3)))
    members = rng.random((2, 50))

    @jax.jit
    def evaluate(x, centers, factors, members):
        monomials = Monomials.from_columns(x.T)
        squares = monomials.compute_squared_mahalanobis(centers, factors)
        return squares, *monomials.sum_moments(members, 3)

    expected = (
        np.square((x - centers[:, None]) @ factors.mT).sum(axis=2),
        members.sum(axis=1),
        members @ x,
        np.einsum("kn,na,nb->kab", members, x, x),
    )
    with jax.enable_x64(True):
        for actual, reference in zip(evaluate(x, centers, factors, members), expected, strict=True):
            np.testing.assert_allclose(actual, reference, atol=1e-12)


@pytest.mark.parametrize("distance", [50, 1e5, 1e9])
def test_tclust_is_accurate_for_clusters_far_from_the_origin(distance):
    """At the largest distance the monomials keep no digit of the two far clusters."""
    groups = np.repeat([0, 1, 2], [600, 200, 200])
    assert len(groups) >= search._MIN_EXPANDED_ROWS
    centers = np.array([[0, 0], [distance, distance], [distance, distance + 20]])
    x = centers[groups] + np.random.default_rng(0).normal(size=(len(groups), 2))
    fit = jd.TClust(3, n_trimmed=1).fit(np.r_[x, [[1e200, -1e200]]])
    assert fit.labels[-1] == -1
    for group in range(3):
        (label,) = set(fit.labels[:-1][groups == group].tolist())
        expected = np.cov(x[groups == group].T, bias=True)
        np.testing.assert_allclose(fit.covariances[label], expected, atol=1e-6)
