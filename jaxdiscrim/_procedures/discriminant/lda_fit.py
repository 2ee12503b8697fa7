"""The result of linear discriminant analysis, with its discriminant coordinates."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxdiscrim._data.typing import TableLike
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._execution.compilation import jit
from jaxdiscrim._execution.precision import with_working_dtype
from jaxdiscrim._fitting.posterior_fit import PosteriorFit
from jaxdiscrim._procedures.covariance.incomplete import EM_CAVEAT

_TIE_TOLERANCE = 1e-6


class LDAFit(PosteriorFit):
    """The result of `LDA.fit`.

    Attributes:
        priors: The prior probability of each class.
        means: The mean of each class.
        covariance: The common covariance that the rule uses, after any shrinkage.
        whitener: A factor of its inverse: `x @ whitener` has unit covariance within the classes.
        rank: The number of directions in which the data vary.
        shrinkage: The share by which the correlations were shrunk towards zero.
        too_wide: Whether that was automatic, since there are few rows for the columns.
        orientation: For a refit, vectors with which the `scalings` have positive products.
        converged: Whether EM stopped before its iteration limit. None if no cell was missing.
    """

    priors: Float[Array, " c"]
    means: Float[Array, "c p"]
    covariance: Float[Array, "p p"]
    whitener: Float[Array, "p p"]
    rank: Int[Array, ""]
    shrinkage: Float[Array, ""]
    too_wide: Bool[Array, ""]
    orientation: Float[Array, "p d"] | None = dataclasses.field(default=None, kw_only=True)
    converged: Bool[Array, ""] | None = dataclasses.field(default=None, kw_only=True)

    @property
    def scalings(self) -> Float[Array, "p d"]:
        """The min(p, c - 1) discriminant directions, best first, with unit variance in a class."""
        return _compute_directions(self.priors, self.means, self.whitener, self.orientation)[0]

    @property
    def explained_variance_ratio(self) -> Float[Array, " d"]:
        """The share of the variance between the classes that lies along each of `scalings`.

        All are zero if the class means coincide.
        """
        return _compute_directions(self.priors, self.means, self.whitener, self.orientation)[1]

    def transform(self, x: TableLike) -> Float[Array, "n d"]:
        """Project each row onto the discriminant directions.

        Args:
            x: The observations, shape (n, p), with the columns of the training data.

        Returns:
            The coordinates about the prior-weighted mean, shape (n, min(p, c - 1)). Under
            `missing="marginalize"`, their expectation given the observed cells.
        """
        parameters = self.rule.without_costs.marginals, self.priors, self.means, self.scalings
        return self.rule.map_rows(_project_rows, x, *parameters)

    def tabulate_classes(self) -> list[tuple[Hashable, Any]]:
        return [("prior", self.priors), *zip(self.columns, self.means.T, strict=True)]

    def has_converged(self) -> Bool[ArrayLike, ""]:
        return np.True_ if self.converged is None else self.converged

    def make_sign_aligner(self) -> Callable[[Self], Self]:
        orientation = _compute_orientation(self.priors, self.means, self.whitener, self.covariance)
        return lambda refit: refit.copy_with(orientation=orientation)

    def is_resolved(self, sample: Sample) -> Bool[Array, ""]:
        return self.params.is_resolved()

    def caveats(self) -> list[str]:
        if not self.rank:
            return ["No column varies, so the rule always predicts the most probable class."]
        notes = [] if self.has_converged() else [EM_CAVEAT]
        if not self.too_wide:
            return notes
        return [
            *notes,
            "There are under two rows per column (n - c < 2 p), so the correlations were "
            f"shrunk by {self.shrinkage:.3g}. Set `shrinkage` to override this value.",
        ]

    def summary(self) -> str:
        c, p = self.means.shape
        details = f" of rank {self.rank}" * bool(self.rank < p)
        details += f", shrinkage {self.shrinkage:.3g}" * bool(self.shrinkage > 0)
        table = self.format_class_table("prior", self.priors, self.means)
        return f"Linear discriminant analysis: {c} classes, {p} columns{details}\n{table}"


@with_working_dtype
@jit
def _compute_directions(
    priors: Array, means: Array, whitener: Array, orientation: Array | None
) -> tuple[Array, Array]:
    """The principal axes of the whitened class means, and their shares of the variance."""
    whitened = (means - priors @ means / priors.sum()) @ whitener
    left, singular_values, right = jnp.linalg.svd(
        priors[:, None] ** 0.5 * whitened, full_matrices=False
    )
    # Sign convention: on each axis, the class with the largest absolute loading is positive.
    signs = jnp.where(left.max(axis=0) >= -left.min(axis=0) * (1 - _TIE_TOLERANCE), 1, -1)
    d = len(means) - 1
    scalings = (whitener @ right.T * signs)[:, :d]
    if orientation is not None:
        scalings *= jnp.where((scalings * orientation).sum(axis=0) < 0, -1, 1)
    rounding_error = (
        4 * jnp.finfo(means.dtype).eps * jnp.linalg.norm(abs(means).max(axis=0) @ abs(whitener))
    )
    has_distinct_means = singular_values[0] > rounding_error
    return scalings, (
        has_distinct_means
        * singular_values
        / jnp.where(has_distinct_means, jnp.linalg.norm(singular_values), 1)
    )[:d] ** 2


@with_working_dtype
@jit
def _compute_orientation(priors: Array, means: Array, whitener: Array, covariance: Array) -> Array:
    """The covariance of the columns with each discriminant coordinate, within the classes."""
    return covariance @ _compute_directions(priors, means, whitener, None)[0]


def _project_rows(
    marginals: Any, priors: Array, means: Array, scalings: Array, x: Array
) -> Float[Array, "n d"]:
    x = x if marginals is None else marginals.impute_rows(x)
    return (x - priors @ means / priors.sum()) @ scalings
