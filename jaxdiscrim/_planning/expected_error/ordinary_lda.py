"""The error of LDA with an estimated covariance, from seven random numbers whatever n and k are.

Let d be the estimated difference and S the pooled covariance, on nu degrees of freedom. Given d,

    S^-1 d = nu |d| / chi2(nu - k + 1) * (d / |d| + t),

where the tilt t is a standard normal vector across d, divided by the root of an independent
chi2(nu - k + 2). By symmetry only a few lengths and angles of d and t matter.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxdiscrim._core.pytree import Pytree
from jaxdiscrim._planning.study.bayes_boundary import BayesBoundary, get_square_tolerance

Draws = Float[Array, " draws"]

_MIN_SHAPE_FOR_STIRLING = 16


class LdaDraws(Pytree):
    """Independent draws. The first five are standard normal.

    Attributes:
        along: For the error of d along the true difference.
        midpoint: For the error of the grand mean along the rule's direction.
        length: For chi2(nu - k + 1).
        tilt_size: For chi2(nu - k + 2).
        tilt: For the part of t in the plane of d and the true difference; zero if k = 1.
        squared_across: A chi2(k - 1), for the rest of the error of d.
        other_tilts: A chi2(k - 2), for the rest of t.
    """

    along: Draws
    midpoint: Draws
    length: Draws
    tilt_size: Draws
    tilt: Draws
    squared_across: Draws
    other_tilts: Draws

    def mirror(self) -> "LdaDraws":
        """The antithetic draws, which have the same `compute_squared_misalignment`."""
        odd = ("along", "midpoint", "length", "tilt_size")
        return self.copy_with(**{name: -getattr(self, name) for name in odd})


class OrdinaryLda(Pytree):
    """The rule from the class means and pooled covariance of n0 and n1 complete rows."""

    boundary: BayesBoundary
    n0: Float[Array, ""]
    n1: Float[Array, ""]
    n_features: Float[Array, ""] | float

    def errors(self, draws: LdaDraws, known_covariance: bool = False) -> tuple[Draws, Draws]:
        """The error of the rule at each draw, and the draw's importance weight, with mean 1."""
        boundary, total = self.boundary, self.n0 + self.n1
        if known_covariance:
            shrinkage = weights = jnp.ones_like(draws.along)
            tilt_scale = jnp.zeros_like(draws.along)
        else:
            degrees_of_freedom = total - 1 - self.n_features
            length, length_weights = draw_chi_squared(degrees_of_freedom, draws.length)
            tilt_size, tilt_weights = draw_chi_squared(degrees_of_freedom + 1, draws.tilt_size)
            shrinkage, tilt_scale = length / (total - 2), lax.rsqrt(tilt_size)
            weights = length_weights * tilt_weights
        distance = boundary.distance * boundary.is_apart
        along = distance + self._deviation * draws.along
        across = self._deviation * jnp.sqrt(draws.squared_across)
        norm = jnp.sqrt(jnp.maximum(along**2 + across**2, get_square_tolerance(along)))
        cosine = lax.rsqrt(1 + tilt_scale**2 * (draws.tilt**2 + draws.other_tilts))
        separation = distance * (along - across * draws.tilt * tilt_scale) * cosine / norm
        # The midpoint, relative to class 0 along the rule's direction.
        midpoint = self.n1 / total * separation + self._imbalance * norm * cosine
        midpoint += draws.midpoint * lax.rsqrt(total)
        score0 = boundary.log_odds * shrinkage * cosine / norm - midpoint
        return boundary.error(score0, separation), weights

    def compute_weighted_excess(self, draws: LdaDraws) -> Draws:
        """Terms whose mean is the expected error minus the Bayes error."""
        errors, weights = self.errors(draws)
        return weights * (errors - self.boundary.bayes_error)

    def compute_squared_misalignment(self, draws: LdaDraws) -> Draws:
        """The squared misalignment, including the first-order term of the estimated covariance."""
        total = self.n0 + self.n1
        covariance_scale = self.boundary.distance * lax.rsqrt(total - 2)
        across = self._deviation * jnp.sqrt(draws.squared_across) + covariance_scale * draws.tilt
        along = self._deviation * draws.along
        return self.boundary.compute_squared_misalignment(
            across**2 + covariance_scale**2 * draws.other_tilts,
            along - covariance_scale * 2**0.5 * draws.length,
            self._imbalance * along + draws.midpoint * lax.rsqrt(total),
        )

    @property
    def _deviation(self) -> Float[Array, ""]:
        return jnp.sqrt(1 / self.n0 + 1 / self.n1)

    @property
    def _imbalance(self) -> Float[Array, ""]:
        return (self.n0 - self.n1) / (self.n0 + self.n1) / 2


def draw_chi_squared(degrees_of_freedom: Array, normals: Draws) -> tuple[Draws, Draws]:
    """Chi-squared draws as smooth functions of normal ones, and weights that make them exact.

    This is Marsaglia and Tsang's cube of a normal, with their acceptance probability as a weight
    instead of a rejection. So settings can share draws, and sizes can be differentiated.
    """
    shape = degrees_of_freedom / 2
    center = shape - 1 / 3
    step = normals * lax.rsqrt(9 * center)
    is_inside = step > -1
    step = jnp.where(is_inside, step, 0)
    log_weights = 3 * center * (jnp.log1p(step) - step + step**2 / 2 - step**3 / 3)
    log_constant = (
        (shape - 0.5) * jnp.log1p(-1 / (3 * shape)) + 1 / 3 - _compute_stirling_remainder(shape)
    )
    weights = jnp.where(is_inside, jnp.exp(log_weights + log_constant), 0)
    return 2 * center * (1 + step) ** 3, weights


def _compute_stirling_remainder(x: Array) -> Array:
    """log Gamma(x) minus Stirling's formula, by its series where the two would cancel."""
    direct = lax.lgamma(x) - (x - 0.5) * jnp.log(x) + x - float(np.log(2 * np.pi)) / 2
    inverse = 1 / x
    series = inverse / 12 - inverse**3 / 360 + inverse**5 / 1260
    return jnp.where(x < _MIN_SHAPE_FOR_STIRLING, direct, series)
