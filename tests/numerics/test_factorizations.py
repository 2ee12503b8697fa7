import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdiscrim._numerics.linalg.factorizations import cholesky, eigh, invert_lower, invert_matrix

FACTORS = np.random.default_rng(0).normal(size=(3, 15, 8, 16)).astype(np.float32) / 4
MATRICES = FACTORS @ FACTORS.mT + np.eye(8, dtype=np.float32)


def factorize_with_jaxdiscrim(matrix):
    values, vectors = eigh(matrix)
    inverse, log_determinant = invert_matrix(matrix)
    return invert_lower(cholesky(matrix)), inverse, values, vectors**2, log_determinant


def factorize_with_jax(matrix):
    values, vectors = jnp.linalg.eigh(matrix)
    _, log_determinant = jnp.linalg.slogdet(matrix)
    change = log_determinant - jax.lax.stop_gradient(log_determinant)
    inv = jnp.linalg.inv
    return inv(jnp.linalg.cholesky(matrix)), inv(matrix), values, vectors**2, change


def test_factorizations_and_their_derivatives_match_jax():
    def compute_results(function):
        return jax.jit(lambda a, b: jax.jvp(function, (a,), (b,)))(MATRICES[0, 0], MATRICES[0, 1])

    for actual, expected in zip(
        *(
            jax.tree.leaves(compute_results(f))
            for f in (factorize_with_jaxdiscrim, factorize_with_jax)
        ),
        strict=True,
    ):
        assert np.asarray(actual) == pytest.approx(np.asarray(expected), rel=1e-3, abs=1e-4)


def test_nested_batches_are_split_into_small_lapack_calls(on_cpu):
    compiled = jax.jit(jax.vmap(jax.vmap(cholesky))).lower(MATRICES).compile()
    np.testing.assert_allclose(compiled(MATRICES), np.linalg.cholesky(MATRICES), atol=1e-5)
    calls = [line for line in compiled.as_text().splitlines() if "custom_call_target" in line]
    assert 1 < max(int(re.search(r"f32\[(\d+),8,8\]", line)[1]) for line in calls) <= 16
