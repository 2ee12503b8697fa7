import jax
import numpy as np
import pytest

from jaxdiscrim._numerics.linalg.factorizations import cholesky, compute_eigenvalue_range


def make_symmetric_matrices(spectra):
    count, k = spectra.shape
    axes, _ = np.linalg.qr(np.random.default_rng(0).normal(size=(count, k, k)))
    return axes * spectra[:, None] @ axes.mT


@pytest.mark.parametrize(
    ("k", "dtype"), [(1, np.float64), (2, np.float32), (7, np.float32), (12, np.float64)]
)
def test_eigenvalue_range_of_a_large_stack_matches_numpy(k, dtype):
    rng = np.random.default_rng(k)
    spectra = rng.normal(size=(300, k))
    spectra[:100] = spectra[:100].round()  # Repeated and zero eigenvalues.
    matrices = make_symmetric_matrices(spectra)
    matrices[0], matrices[1], matrices[2] = 0, np.eye(k), np.diag(spectra[2])
    matrices[3:30] = np.eye(k) + matrices[3:30] * np.logspace(-30, -4, 27)[:, None, None]
    scales = 10.0 ** rng.integers(-25, 25, (300, 1))
    matrices = (matrices * scales[..., None]).astype(dtype)
    expected = np.linalg.eigvalsh(matrices.astype(float))[:, [0, -1]]
    matrices[-1, 0, -1] = expected[-1] = np.nan
    with jax.enable_x64(True):
        actual = np.asarray(jax.jit(jax.vmap(compute_eigenvalue_range))(matrices))
    np.testing.assert_allclose(actual / scales, expected / scales, atol=64 * np.finfo(dtype).eps)


def test_eigenvalue_range_has_the_outer_products_of_its_eigenvectors_as_gradients():
    matrices = make_symmetric_matrices(np.tile([-1.0, 0.5, 2], (256, 1))).astype(np.float32)
    gradients = jax.jit(jax.vmap(jax.jacrev(compute_eigenvalue_range)))(matrices)
    vectors = np.linalg.eigh(matrices)[1].mT[:, [0, -1]]
    np.testing.assert_allclose(gradients, vectors[..., None] * vectors[..., None, :], atol=1e-5)


@pytest.mark.parametrize("k", [1, 3, 12])
def test_cholesky_of_a_large_stack_matches_numpy_and_flags_indefinite_matrices(k):
    spectra = np.random.default_rng(k).uniform(1e-3, 1, (300, k))
    spectra[0, 0], spectra[1] = -1e-3, 0
    matrices = make_symmetric_matrices(spectra)
    with jax.enable_x64(True):
        factors = np.asarray(jax.jit(jax.vmap(cholesky))(matrices))
    np.testing.assert_allclose(factors[2:], np.linalg.cholesky(matrices[2:]), atol=1e-13)
    np.testing.assert_array_equal(np.isnan(factors[:2]), [np.tri(k, dtype=bool)] * 2)
