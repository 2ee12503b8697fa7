"""The Bayes boundary between two normal classes, and the excess error of misaligning it."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxdiscrim._core.pytree import Pytree
from jaxdiscrim._numerics.probability.vectorized import compute_erfc


class BayesBoundary(Pytree):
    """The quantities that depend only on the class distance D and on the priors.

    Attributes:
        squared_distance: D^2.
        distance: D, with 0 replaced by 1 so that formulas and derivatives stay finite.
        prior1: p1, strictly between 0 and 1.
        log_odds: beta = log(p1 / p0).
    """

    squared_distance: Float[Array, ""]
    distance: Float[Array, ""]
    prior1: Float[Array, ""]
    log_odds: Float[Array, ""]

    @classmethod
    def from_distance(cls, squared_distance: Array, prior1: Array) -> Self:
        distance = jnp.sqrt(
            jnp.where(squared_distance > get_square_tolerance(prior1), squared_distance, 1)
        )
        return cls(squared_distance, distance, prior1, jnp.log(prior1 / (1 - prior1)))

    @property
    def is_apart(self) -> Bool[Array, ""]:
        return self.squared_distance > get_square_tolerance(self.prior1)

    @property
    def priors(self) -> Float[Array, " 2"]:
        return jnp.stack([1 - self.prior1, self.prior1])

    @property
    def odds_against(self) -> Float[Array, " 2"]:
        """For each class, the log odds in favour of the other."""
        return jnp.stack([self.log_odds, -self.log_odds])

    @property
    def offset(self) -> Float[Array, ""]:
        """c = beta / D: how far the priors move the boundary from the midpoint."""
        return self.log_odds / self.distance

    @property
    def squared_gaps(self) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """The squared distance from each class mean to the boundary."""
        return (self.distance / 2 - self.offset) ** 2, (self.distance / 2 + self.offset) ** 2

    @property
    def density(self) -> Float[Array, ""]:
        """K: the density of either class on the boundary, times its prior."""
        exponent = -(self.distance**2) / 8 - self.offset**2 / 2
        return jnp.sqrt(self.prior1 * (1 - self.prior1) / (2 * np.pi)) * jnp.exp(exponent)

    @property
    def curvature(self) -> Float[Array, ""]:
        """K / (2 D): the excess error for each unit of `compute_squared_misalignment`."""
        return self.density / (2 * self.distance)

    @property
    def guessing_error(self) -> Float[Array, ""]:
        """The error of always choosing the likelier class."""
        return jnp.minimum(self.prior1, 1 - self.prior1)

    @property
    def bayes_error(self) -> Float[Array, ""]:
        """Barra's (1)."""
        error = self.error(self.offset - self.distance / 2, self.distance)
        return jnp.where(self.is_apart, error, self.guessing_error)

    def error(self, score0: Array, separation: Array) -> Array:
        """The error of a linear score with unit variance and these class means: Barra's (4)."""
        arguments = -score0 * 0.5**0.5, (score0 + separation) * 0.5**0.5
        twice_error0, twice_error1 = map(compute_erfc, arguments)
        return (1 - self.prior1) / 2 * twice_error0 + self.prior1 / 2 * twice_error1

    def compute_squared_misalignment(
        self, squared_across: Array, along: Array, midpoint: Array
    ) -> Array:
        """To second order, how much a rule rotates and translates the boundary.

        Args:
            squared_across: The squared error of the estimated difference, across the true one.
            along: Its error along the true one.
            midpoint: The error of the estimated midpoint, along the true difference.
        """
        return squared_across + (self.distance * midpoint + self.offset * along) ** 2


def get_square_tolerance(reference: Array) -> float:
    """The threshold for treating a square as zero. Its inverse root has finite derivatives."""
    return float(jnp.finfo(reference.dtype).tiny) ** 0.5
