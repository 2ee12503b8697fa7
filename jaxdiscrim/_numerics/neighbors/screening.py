"""The nearest centre by a matrix product, and where rounding could have changed the answer."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Float16, Int

from jaxdiscrim._core.pytree import Pytree
from jaxdiscrim._numerics.kernels.argmin import PackedArgmin
from jaxdiscrim._numerics.neighbors.distances import compute_squared_norms


class Screen(Pytree):
    """The inputs of a screening product for each centred row.

    Attributes:
        norms: The squared length of the row.
        directions: The normalised row, so that float16 cannot overflow. None for full precision.
    """

    norms: Float[Array, " n"]
    directions: Float16[Array, "n p"] | None

    @classmethod
    def prepare(cls, x: Float[Array, "n p"], is_half_precision: bool) -> Self:
        norms = compute_squared_norms(x)
        if not is_half_precision:
            return cls(norms, None)
        scales = jnp.where(norms > 0, lax.rsqrt(norms), 0)
        return cls(norms, (x * scales[:, None]).astype(np.float16))


def screen_rows(
    x: Float[Array, "n p"],
    centers: Float[Array, "k p"],
    origin: Float[Array, " p"] | int,
    screen: Screen,
) -> tuple[Int[Array, " n"], Bool[Array, " n"]]:
    """The centre with the smallest lower bound, and whether its upper bound is below the others.

    With x and c measured from `origin`, as `screen` is, `|x|^2 + |c|^2 - 2 x.c` is within
    `row_error |x|^2 + center_error |c|^2 + cross_error |x| |c|` of the squared distance.
    """
    (k, p), eps, norms = centers.shape, float(jnp.finfo(centers.dtype).eps), screen.norms
    row_error = (6 + p**0.5) * eps  # Centring, the final additions, and the recheck's own sum.
    center_error = row_error + p * eps / 2

    centers -= origin
    center_norms = compute_squared_norms(centers)
    is_active = center_norms < jnp.inf
    centers = jnp.where(is_active[:, None], centers, 0)
    row_lengths, lengths = jnp.sqrt(norms), jnp.sqrt(jnp.where(is_active, center_norms, 0))
    constants = jnp.where(is_active, (1 - center_error) * center_norms, jnp.inf)
    cross_error = p * eps
    if screen.directions is not None:
        # The rounding of both operands, their subnormals, and a float32 sum that may truncate.
        cross_error = 2 * (2**-10 + 2**-20 + 2**-24 * p**0.5 + 2**-22 * p)
        directions = screen.directions, Screen.prepare(centers, True).directions
        cosines = jnp.einsum(
            "np,kp->nk", *directions, precision="default", preferred_element_type=np.float32
        )
        cross = 2 * cosines * row_lengths[:, None] * lengths
    elif isinstance(origin, int):
        cross = x @ (2 * centers).T
    elif x.dtype == np.float64:  # Precise enough to avoid a centred copy of the rows.
        cross = x @ (2 * centers).T - 2 * (centers * origin).sum(axis=1)
        row_lengths += 3 * jnp.linalg.norm(origin)
    else:
        cross = (x - origin) @ (2 * centers).T

    # In place of |x|^2, a smaller shift that keeps the bounds positive preserves more precision.
    shifts = jnp.minimum((1 - row_error) * norms, 3 * row_lengths * lengths.max())
    cross += (cross_error * row_lengths)[:, None] * lengths
    # In either precision the bounds are compared in float32, whose minima are the fast ones.
    bounds, limits = (shifts[:, None] + constants - cross).astype(np.float32), jnp.finfo(np.float32)
    best, second_best = PackedArgmin.find_best_two(bounds)
    length = lengths.at[best.labels].get(mode="promise_in_bounds", wrap_negative_indices=False)
    error = row_error * norms + (cross_error * row_lengths + center_error * length) * length
    # The index has replaced the lowest bits of `best.costs`.
    packing_error = (2 ** (k - 1).bit_length() + 2) * float(limits.eps)
    upper = best.costs * (1 + packing_error) + 2 * error + float(p * limits.tiny / limits.eps)
    return best.labels, (second_best.costs > upper) & (upper + norms < limits.max / 16)
