"""The input data of the concentration loop."""

from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxdiscrim._core.pytree import Pytree
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._execution.sharding import Shards
from jaxdiscrim._numerics.kernels.gather import find_rows_at, take_rows
from jaxdiscrim._numerics.kernels.monomials import Monomials
from jaxdiscrim._numerics.neighbors.nearest import Points


class Rows(Pytree):
    """Centred data, and the weight to trim from them.

    Attributes:
        sample: The uncentred data, from which single rows are gathered.
        origin: The point subtracted from every row.
        points: The centred data, for passes over all the rows.
        monomials: Of the centred data, if speed matters more than the last digits of the result.
    """

    sample: Sample
    origin: Float[Array, " p"]
    points: Points
    n_trimmed: Array
    monomials: Monomials | None = None

    @classmethod
    def from_sample(
        cls, sample: Sample, n_trimmed: Array, origin: Float[Array, " p"] | None = None
    ) -> Self:
        origin = jnp.zeros(sample.n_features, sample.x.dtype) if origin is None else origin
        return cls(sample, origin, Points.center(sample.x, origin), n_trimmed)

    @property
    def columns(self) -> Float[Array, "p n"]:
        return self.points.columns

    @property
    def local_count(self) -> int:
        """The number of rows on this device."""
        return len(self.sample.x)

    @property
    def shards(self) -> Shards:
        return self.sample.shards

    def take(self, indices: Int[Array, " m"]) -> Float[Array, "m p"]:
        """The rows at `indices`, centred and replicated on every device."""
        return take_rows(self.sample.x, indices, self.shards) - self.origin

    def draw(self, positions: Float[Array, " m"]) -> Float[Array, "m p"]:
        """The rows at these fractions of the total weight."""
        return self.take(
            find_rows_at(positions, self.sample.weights, self.sample.n_rows, self.shards)
        )

    def subsample(self, positions: Float[Array, " m"]) -> "Rows":
        """The rows at `positions`, unweighted, with the same fraction to trim."""
        m = len(positions)
        n_trimmed = jnp.minimum(
            jnp.ceil(jnp.asarray(self.n_trimmed, positions.dtype) * m / self.sample.size), m - 1
        )
        subsample = self.sample.copy_with(
            x=self.draw(positions), y=None, weights=None, shards=Shards()
        )
        return Rows.from_sample(subsample, n_trimmed.astype(jnp.int32))
