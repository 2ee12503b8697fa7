"""How far the covariance of each class moves towards the pooled covariance."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxdiscrim._numerics.linalg.factorizations import cholesky
from jaxdiscrim._numerics.linalg.whitening import get_variance_tolerance
from jaxdiscrim._procedures.discriminant.leave_one_out import MIN_DEGREES_PER_COLUMN

# A class size is the product of a rounded share and the sample size.
DEGREES_TOLERANCE = 1e-3


def count_class_degrees(class_sizes: Array) -> Array:
    """The degrees of freedom n_j - 1 of each covariance, or zero if there are none."""
    return jnp.where(class_sizes > 1 + DEGREES_TOLERANCE, class_sizes - 1, 0)


def has_few_rows(degrees: Array, rank: Any) -> Array:
    """Whether n_j - 1 < 2 p. In one column, a variance needs only one degree of freedom."""
    return (degrees + DEGREES_TOLERANCE < MIN_DEGREES_PER_COLUMN * rank) & (rank > 1)


def choose_pooling(pooling: Any, degrees: Array, rank: Any, is_deficient: Array) -> Array:
    """`pooling`, raised in a deficient class to the weight of p rows beside its n_j - 1."""
    row_count = jnp.maximum(rank, 1).astype(degrees.dtype)
    automatic = jnp.maximum(row_count / (degrees + row_count), np.finfo(degrees.dtype).eps ** 0.5)
    return jnp.where(is_deficient, jnp.maximum(pooling, automatic), pooling)


def find_singular_classes(
    whitened: Float[Array, "c p p"],
    covariances: Float[Array, "c p p"],
    means: Float[Array, "c p"],
    whitener: Float[Array, "p p"],
) -> Bool[Array, " c"]:
    """Whether each whitened covariance has a variance that rounding error can account for."""
    whitened, covariances, means, whitener = jax.lax.stop_gradient(
        (whitened, covariances, means, whitener)
    )
    deviations = jnp.sqrt(abs(covariances.diagonal(0, 1, 2)))
    noise = get_variance_tolerance(whitened.dtype) * (deviations @ abs(whitener)) ** 2
    noise += (2 * np.finfo(whitened.dtype).eps * abs(means) @ abs(whitener)) ** 2
    factors = jax.vmap(cholesky)(whitened - jax.vmap(jnp.diag)(noise))
    return ~(factors.diagonal(0, 1, 2) > 0).all(axis=1)
