"""One setting of a study, in coordinates where the covariance within a class is the identity."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxdiscrim._core.pytree import Pytree, static
from jaxdiscrim._core.status import mask_failed_result
from jaxdiscrim._numerics.linalg.covariances import compute_whitener, factor_covariance
from jaxdiscrim._planning.study.bayes_boundary import BayesBoundary, get_square_tolerance

Matrices = tuple[Float[Array, "k k"], Float[Array, "k k"]]
Sizes = tuple[Float[Array, ""], Float[Array, ""]]


class Setting(Pytree):
    """The input of every method that computes the error. Pairs are for classes 0 and 1.

    Attributes:
        difference: z, the difference of the class means.
        designs: L_j, n_j times the covariance of each estimated mean.
        roots: Factors A_j with A_j A_j' = L_j.
        has_two_classes: Whether neither prior is 0. If one is, `boundary` is a placeholder.
        is_valid: Whether the values are in range, which cannot raise when traced.
        shares_design: Whether L_0 and L_1 are one matrix.
    """

    difference: Float[Array, " k"]
    designs: Matrices
    roots: Matrices
    sizes: Sizes
    boundary: BayesBoundary
    has_two_classes: Bool[Array, ""]
    is_valid: Bool[Array, ""]
    shares_design: bool = static()
    known_covariance: bool = static()

    @classmethod
    def whiten(
        cls,
        mu: Array,
        sigma: Array,
        lams: tuple[Array | None, Array | None],
        sizes: Sizes,
        prior1: Array,
        known_covariance: bool,
    ) -> Self:
        inverse, is_valid = compute_whitener(sigma)
        first = _whiten_design(lams[0], inverse)
        second = first if lams[1] is None else _whiten_design(lams[1], inverse)
        designs, roots, are_valid = zip(first, second, strict=True)
        difference = inverse @ mu
        squared_distance = difference @ difference
        is_valid &= are_valid[0] & are_valid[1] & (prior1 >= 0) & (prior1 <= 1)
        is_valid &= (jnp.minimum(*sizes) > 0) & jnp.isfinite(squared_distance + sum(sizes))
        if not known_covariance:
            is_valid &= sum(sizes) >= len(mu) + 2
        has_two_classes = (prior1 > 0) & (prior1 < 1)
        boundary = BayesBoundary.from_distance(
            squared_distance, jnp.where(has_two_classes, prior1, 0.5)
        )
        return cls(
            difference,
            designs,
            roots,
            sizes,
            boundary,
            has_two_classes,
            is_valid,
            shares_design=lams[1] is None,
            known_covariance=known_covariance,
        )

    @property
    def direction(self) -> Float[Array, " k"]:
        """u = z / D, or zero if the classes coincide."""
        return self.difference / self.boundary.distance

    @property
    def covariances(self) -> Matrices:
        """The covariances of the two estimated means."""
        return self.designs[0] / self.sizes[0], self.designs[1] / self.sizes[1]

    @property
    def noise(self) -> Float[Array, ""]:
        """The expected squared error of the estimated difference."""
        return self.designs[0].trace() / self.sizes[0] + self.designs[1].trace() / self.sizes[1]

    @property
    def is_noiseless(self) -> Bool[Array, ""]:
        return self.noise <= get_square_tolerance(self.difference)

    @property
    def mean_squared_misalignment(self) -> Float[Array, ""]:
        """The expected squared misalignment, which is the excess error over the curvature."""
        across, along = self.variances()
        total = across + along
        if not self.known_covariance:
            tilts = len(self.difference) - 1 + 2 * self.boundary.offset**2
            total += self.boundary.distance**2 * tilts / (sum(self.sizes) - 2)
        return total

    def variances(self) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """R_0 + R_1, and the sum of the S_j, each weighted by its squared boundary distance."""
        u, gaps = self.direction, self.boundary.squared_gaps
        along0, along1 = (u @ L @ u / n for L, n in zip(self.designs, self.sizes, strict=True))
        across = self.noise - along0 - along1
        # Only the value is clipped at zero, so that the derivative there stays correct.
        across -= jax.lax.stop_gradient(jnp.minimum(across, 0))
        return across, along0 * gaps[0] + along1 * gaps[1]

    def report[T](self, errors: T) -> T:
        """Errors as returned to callers: zero with one class, and NaN for an invalid setting."""
        errors = jax.tree.map(lambda leaf: jnp.where(self.has_two_classes, leaf, 0), errors)
        return mask_failed_result(errors, self.is_valid)


def _whiten_design(lam: Array | None, inverse: Array) -> tuple[Array, Array, Any]:
    if lam is None:
        identity = jnp.eye(len(inverse), dtype=inverse.dtype)
        return identity, identity, True
    root, is_valid = factor_covariance(lam)
    return inverse @ ((lam + lam.T) / 2) @ inverse.T, inverse @ root, is_valid
