"""The products of pairs of columns, in which quadratic forms and second moments are linear.

Many clusters then share one matrix product, with no temporary per cluster and column. The price is
cancellation, which `estimate_cancellation` bounds.
"""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdiscrim._core.pytree import Pytree
from jaxdiscrim._execution.blocks import materialize_array
from jaxdiscrim._numerics.kernels.gather import take_clipped


class Monomials(Pytree):
    """For each row x, the upper triangle of the outer product of (x, 1) with itself."""

    values: Float[Array, "q n"]

    @classmethod
    def from_columns(cls, columns: Float[Array, "p n"]) -> Self:
        limit = float(jnp.finfo(columns.dtype).max) ** 0.45  # So that the products stay finite.
        extended = jnp.pad(jnp.clip(columns, -limit, limit), ((0, 1), (0, 0)), constant_values=1)
        left, right = np.triu_indices(len(extended))
        return cls(materialize_array(extended[left] * extended[right]))

    def compute_squared_mahalanobis(
        self, centers: Float[Array, "k p"], factors: Float[Array, "k p p"]
    ) -> Float[Array, "k n"]:
        """`|factors_j @ (x - centers_j)|^2` for every centre j. Rounding may make it negative."""
        shifts = -(factors * centers[:, None]).sum(axis=2, keepdims=True)
        extended = jnp.concatenate([factors, shifts], axis=2)
        order = extended.shape[2]
        left, right = np.triu_indices(order)
        forms = (extended.mT @ extended).reshape(len(centers), -1)
        coefficients = take_clipped(forms.T, jnp.asarray(left * order + right, np.int32)).T
        return (coefficients * (1 + (left != right)).astype(centers.dtype)) @ self.values

    def sum_moments(
        self, members: Float[Array, "k n"], p: int
    ) -> tuple[Float[Array, " k"], Float[Array, "k p"], Float[Array, "k p p"]]:
        """Each group's total weight, and its first and second moments about zero."""
        indices = np.zeros((p + 1, p + 1), np.int32)
        indices[np.triu_indices(p + 1)] = np.arange(len(self.values))
        sums = take_clipped(
            (members @ self.values.T).T, jnp.asarray(np.maximum(indices, indices.T))
        )
        sums = jnp.moveaxis(sums, 2, 0)
        return sums[:, -1, -1], sums[:, :-1, -1], sums[:, :-1, :-1]


def count_monomials(p: int) -> int:
    """The number of entries of `Monomials` for each row."""
    return (p + 1) * (p + 2) // 2


def estimate_cancellation(
    centers: Float[Array, "k p"], scatters: Float[Array, "k p p"], factors: Float[Array, "k p p"]
) -> Float[Array, " k"]:
    """The rounding error of a typical squared distance from `Monomials`, in each cluster."""
    squares = centers**2 + scatters.diagonal(0, 1, 2)
    return jnp.finfo(centers.dtype).eps * (factors**2 * squares[:, None]).sum(axis=(1, 2))
