"""Restricting the eigenvalues of scatter matrices (Fritz, García-Escudero and Mayo-Iscar, 2013)."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jaxdiscrim._numerics.linalg.factorizations import find_tied_eigenvalues


def restrict_ratio(
    values: Float[Array, "k p"], sizes: Float[Array, " k"], max_ratio: ArrayLike, floor: Array
) -> Float[Array, "k p"]:
    """The maximum-likelihood variances whose largest is at most `max_ratio` times their smallest.

    They are the values clipped to [m, max_ratio m]. The likelihood's slope in m has the sign of a
    decreasing piecewise linear function, so the best m is a weighted mean on the piece where that
    function crosses zero. m is at least `floor`, as otherwise repeated rows would make it zero.
    """
    weights = jnp.repeat(sizes, values.shape[1])
    lower_knots, upper_knots = values.ravel(), values.ravel() / max_ratio

    fixed_weights, lower, upper = lax.stop_gradient((weights, lower_knots, upper_knots))

    def is_too_low(m: Array) -> Array:
        return (fixed_weights * (jnp.maximum(upper - m, 0) - jnp.maximum(m - lower, 0))).sum() >= 0

    knots = jnp.concatenate([lower, upper])
    is_knot_too_low = lax.map(is_too_low, knots, batch_size=min(len(knots), 256))
    knot = jnp.where(is_knot_too_low, knots, 0).max()
    below, above = weights * (lower_knots <= knot), weights * (upper_knots > knot)
    m = jnp.maximum((below @ lower_knots + above @ upper_knots) / (below + above).sum(), floor)
    # Not `clip`, which halves the derivative of a value that lies exactly on a limit.
    # If no value is above the range, m is the smallest one, and may exceed its ties by rounding.
    is_bound = above.any() | (m == floor) | (sizes[:, None] == 0)
    return jnp.where(
        ((values < m) & is_bound) | (max_ratio == 1),
        m,
        jnp.where(values / max_ratio > m, max_ratio * m, values),
    )


def replace_eigenvalues(
    matrices: Float[Array, "k p p"],
    eigen: tuple[Float[Array, "k p"], Float[Array, "k p p"]],
    new_values: Float[Array, "k p"],
    slopes: Float[Array, "k p"],
) -> Float[Array, "k p p"]:
    """The matrices with their eigenvalues replaced, differentiable where those are tied.

    `slopes` is the derivative of each new value in its old one. Between tied eigenvectors the
    rotated matrix is zero in value, and its derivative is the term that `eigh` omits.
    """
    values, vectors = eigen
    diagonal = jnp.eye(values.shape[1], dtype=bool)
    rotated = vectors.mT @ matrices @ vectors
    within_ties = jnp.where(
        jax.vmap(find_tied_eigenvalues)(values),
        slopes[:, None] * (rotated - lax.stop_gradient(rotated)),
        0,
    )
    result = vectors @ jnp.where(diagonal, new_values[:, None], within_ties) @ vectors.mT
    return (result + result.mT) / 2
