"""The share, mean and covariance of each class, from which the quadratic rule follows."""

from typing import cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxdiscrim._core.pytree import Pytree
from jaxdiscrim._distributions.base import Distribution
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._numerics.kernels.group_scatters import Scatters
from jaxdiscrim._procedures.covariance.class_summary import summarize_classes
from jaxdiscrim._procedures.covariance.incomplete import compute_expected_moments, has_missing_cells


class ClassCovariances(Pytree):
    """The first two moments of each class of a labelled distribution.

    Attributes:
        shares: The probability of each class.
        means: The mean of each class; zero for a class with no rows.
        covariances: The covariance of each class, with its total weight as the divisor.
    """

    shares: Float[Array, " c"]
    means: Float[Array, "c p"]
    covariances: Float[Array, "c p p"]

    @property
    def present(self) -> Bool[Array, " c"]:
        return self.shares > 0

    def compute_residuals(self, distribution: Distribution) -> "ClassCovariances":
        """The estimating equations of `estimate_class_covariances`, or with missing cells of EM."""
        if has_missing_cells(distribution):
            moments = compute_expected_moments(
                cast(Sample, distribution), self.means, self.covariances
            )
            mass, first, second = moments.mass, moments.first, moments.scatter
        else:
            mass, first, second = _integrate_moments(distribution, self.means)
        return ClassCovariances(
            mass - self.shares,
            first - self.means * ~self.present[:, None],
            second - self.covariances * jnp.where(self.present, mass, 1)[:, None, None],
        )


def estimate_class_covariances(distribution: Distribution) -> ClassCovariances:
    """The moments of any distribution, in one pass over a sample."""
    # Moments about a point within each class do not cancel, however far the data are from zero.
    if isinstance(distribution, Sample):
        origins = distribution.class_members()
    else:
        origins = jax.lax.stop_gradient(summarize_classes(distribution).means)
    mass, first, second = _integrate_moments(distribution, origins)
    is_present = mass[:, None] > 0
    divisors = jnp.where(is_present, mass[:, None], 1)
    shifts = first / divisors
    covariances = second / divisors[:, None] - shifts[:, :, None] * shifts[:, None]
    return ClassCovariances(
        mass, (origins + shifts) * is_present, (covariances + covariances.mT) / 2
    )


def _integrate_moments(distribution: Distribution, origins: Float[Array, "c p"]) -> Scatters:
    """The mass of each class, and its first and second moments about its origin."""
    origins = jnp.asarray(origins)

    def compute_terms(x: Array, code: Array) -> Scatters:
        membership, offset = jax.nn.one_hot(code, len(origins), dtype=x.dtype), x - origins[code]
        first = jnp.outer(membership, offset)
        return membership, first, first[:, :, None] * offset

    if isinstance(distribution, Sample):
        return distribution.compute_class_scatters(origins)
    return distribution.expect(compute_terms)
