"""The elementwise factorizations, against LAPACK."""

import jax
import numpy as np
import pytest

from jaxdiscrim._numerics.linalg import factorizations, small_matrices


def make_matrices(k, dtype):
    """Regular ones; and ones of low rank, with graded or tied eigenvalues, diagonal, or zero."""
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(400, k, 2 * k))
    rotations, ranks = np.linalg.qr(factors[..., :k]).Q, np.arange(k)
    spectra = [ranks == 0, 1e-3**ranks, 1 + ranks // 2, 1 + 1e-6 * ranks]
    special = [rotations * values @ rotations.mT for values in spectra]
    special.append([np.eye(k), np.diag(ranks[::-1]), np.ones((k, k)), np.zeros((k, k))])
    return (factors @ factors.mT + np.eye(k)).astype(dtype), np.concatenate(special, dtype=dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("k", range(1, factorizations.MAX_JACOBI_ORDER + 1))
def test_eigenpairs_match_lapack(k, dtype):
    matrices, eps = np.concatenate(make_matrices(k, dtype)), np.finfo(dtype).eps
    with jax.enable_x64(dtype == np.float64):
        values, vectors = jax.device_get(jax.jit(small_matrices.compute_eigenpairs)(matrices))
    limits = 16 * eps * abs(matrices).sum(axis=2).max(axis=1)[:, None]
    assert (abs(values - np.linalg.eigvalsh(matrices.astype(float))) <= limits).all()
    assert (abs(matrices @ vectors - vectors * values[:, None]).max(axis=1) <= limits).all()
    assert abs(vectors.mT @ vectors - np.eye(k)).max() <= 16 * eps


@pytest.mark.parametrize("k", [1, 2, factorizations.MAX_UNROLLED_ORDER])
def test_cholesky_and_its_inverse_match_lapack(k):
    matrices, _ = make_matrices(k, np.float64)
    expected = np.linalg.cholesky(matrices)
    with jax.enable_x64(True):
        factors = jax.jit(small_matrices.compute_cholesky)(matrices)
        inverses = jax.jit(small_matrices.compute_lower_inverse)(expected + np.tri(k, k, -1).T)
    np.testing.assert_allclose(factors, expected, atol=1e-13)
    np.testing.assert_allclose(inverses, np.linalg.inv(expected), atol=1e-13)


@pytest.mark.parametrize("diagonal", [[0, 1, 1], [1, -1, 1], [1, 1, 0], [1, np.nan, 1]])
def test_cholesky_is_nan_unless_positive_definite(diagonal):
    factor = jax.jit(small_matrices.compute_cholesky)(np.diag(np.float32(diagonal)))
    np.testing.assert_array_equal(np.isnan(factor), np.tri(3, dtype=bool))


def test_eigenvalues_of_nan_are_nan():
    values, _ = jax.jit(small_matrices.compute_eigenpairs)(np.diag(np.float32([1, np.nan, 2])))
    assert np.isnan(values).all()
