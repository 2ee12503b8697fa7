"""A fixed set of scrambled Sobol points, small enough to embed in a kernel."""

import functools

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

_BITS = 23  # So that the points are the same in both precisions, and never 0 or 1.
_BLOCK = 256


def generate_sobol_points(n_features: int, n_points: int, dtype: np.dtype) -> Float[Array, "p n"]:
    """Points in the open unit cube, one per column. `n_points` is a power of 2, at least 256."""
    starts, steps = _compute_generators(n_features, n_points)
    digits = (jnp.asarray(starts)[:, :, None] ^ steps[:, None, :]).reshape(n_features, n_points)
    return (digits.astype(dtype) + 0.5) * 2.0**-_BITS


@functools.cache
def _compute_generators(n_features: int, n_points: int) -> tuple[np.ndarray, np.ndarray]:
    """The first point of each block, and the bits by which every block differs from its first."""
    from scipy.stats import qmc  # Deferred to keep `import jaxdiscrim` fast.

    points = qmc.Sobol(n_features, bits=_BITS, rng=0).random(n_points)
    digits = (points.T * 2**_BITS).astype(np.uint32)
    return digits[:, ::_BLOCK].copy(), digits[:, :_BLOCK] ^ digits[:, :1]
