"""The class shares, class means and pooled covariance, from which the linear rules follow."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxdiscrim._core.pytree import Pytree
from jaxdiscrim._core.status import Status, find_first_failure
from jaxdiscrim._core.tracing import is_concrete
from jaxdiscrim._distributions.base import Distribution
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._execution.blocks import evaluate_check_if
from jaxdiscrim._execution.compilation import jit
from jaxdiscrim._fitting.fit import is_float32_sufficient
from jaxdiscrim._numerics.linalg.whitening import Whitening

MAX_FEATURES = 10_000
MAX_CLASSES = 5000
_MAX_VARIANCE_ERROR = 2e-3


class ClassSummary(Pytree):
    """The first two moments of a labelled distribution.

    Attributes:
        shares: The probability of each class.
        means: The mean of each class; zero for a class with no rows.
        within: The pooled covariance within the classes.
    """

    shares: Float[Array, " c"]
    means: Float[Array, "c p"]
    within: Float[Array, "p p"]

    @property
    def present(self) -> Bool[Array, " c"]:
        return self.shares > 0

    @property
    def center(self) -> Float[Array, " p"]:
        """The overall mean, up to rounding error."""
        return self.shares @ self.means / self.shares.sum()

    @property
    def location(self) -> Float[Array, " p"]:
        """The largest absolute class mean of each column."""
        return abs(self.means).max(axis=0)

    @property
    def offsets(self) -> Float[Array, "c p"]:
        """The class means minus the overall mean."""
        offsets = self.means - self.center
        # Far from zero the centre is rounded, and these offsets must still average to zero.
        return (offsets - self.shares @ offsets) * self.present[:, None]

    @property
    def total(self) -> Float[Array, "p p"]:
        """The covariance of all classes together."""
        offsets = self.offsets
        return self.within + (self.shares * offsets.T) @ offsets

    def residuals(self, distribution: Distribution, inflation: ArrayLike = 1) -> "ClassSummary":
        """The estimating equations of `summarize_classes`, with the scatter times `inflation`."""
        moments = distribution.class_moments(self.means)
        return ClassSummary(
            moments.mass - self.shares,
            moments.first - self.means * ~self.present[:, None],
            moments.scatter * inflation - self.within,
        )

    def is_resolved(self) -> Bool[Array, ""]:
        """Whether rounding error is small relative to the within-class standard deviation."""
        spread = jnp.sqrt(jnp.maximum(self.within.diagonal(), 0))
        return is_float32_sufficient(spread, self.location, jnp.sqrt(self.total.diagonal().max()))


@jit
def summarize_classes(distribution: Distribution) -> ClassSummary:
    """The summary of any distribution, in one pass over a sample. Divisors are n."""
    if isinstance(distribution, Sample):
        origins = distribution.class_members()
    else:
        zeros = jnp.zeros(
            (distribution.n_classes, distribution.n_features), _get_float_dtype(distribution)
        )
        moments = distribution.class_moments(zeros)
        origins = moments.first / jnp.where(moments.mass > 0, moments.mass, 1)[:, None]
    # Moments about a point within each class do not cancel, however far the data are from zero.
    origins = jax.lax.stop_gradient(origins)
    moments = distribution.class_moments(origins)
    is_present = moments.mass[:, None] > 0
    shifts = moments.first / jnp.where(is_present, moments.mass[:, None], 1)
    within = moments.scatter - moments.first.T @ shifts
    return ClassSummary(moments.mass, (origins + shifts) * is_present, (within + within.T) / 2)


def check_whitening(
    distribution: Distribution | None, summary: ClassSummary, whitening: Whitening
) -> Int[Array, ""]:
    """`PRECISION_LOST` if the rows vary along a direction that their covariance cannot resolve.

    Squaring halves the significant digits, so distinguishing such a direction from a redundant
    one requires the rows.
    """
    if not isinstance(distribution, Sample):
        return jnp.int32(Status.OK)
    sample, summary, whitening = jax.lax.stop_gradient((distribution, summary, whitening))

    def sum_squared_residuals(x: Array, codes: Array, weights: Array) -> Array:
        residuals = jnp.where(weights > 0, (x - summary.means[codes]) @ whitening.weak, 0)
        return weights @ residuals**2

    def is_redundant() -> Array:
        within = sample.average(sum_squared_residuals, row_entries=sample.n_features)
        is_rounding = within <= whitening.weak_noise
        if sample.x.dtype != np.float64:
            return is_rounding
        # Sums of columns stored at lower precision also vary, but do not separate the classes.
        between = summary.shares @ (summary.offsets @ whitening.weak) ** 2
        return is_rounding | (sample.size * between <= (2 * sample.n_classes + 16) * within)

    is_valid = evaluate_check_if(whitening.weak.any(), is_redundant)
    # `summarize_classes` takes moments about one row of each class, which causes catastrophic
    # cancellation if that row is an outlier.
    shifts = (sample.class_members() - summary.means) * summary.present[:, None]
    excess = jnp.maximum(summary.shares @ shifts**2 - 16 * summary.within.diagonal(), 0)
    error = jnp.finfo(excess.dtype).eps * (excess @ whitening.matrix**2).max()
    return find_first_failure((is_valid & ~(error > _MAX_VARIANCE_ERROR), Status.PRECISION_LOST))


def check_shape(distribution: Distribution, name: str) -> None:
    """Raise if there are fewer than two classes, or too many classes or columns to store."""
    if distribution.n_classes < 2:
        raise ValueError(f"{name} needs at least two classes, but the labels hold only one class.")
    if distribution.n_classes > MAX_CLASSES:
        raise ValueError(
            f"{name} takes at most {MAX_CLASSES} classes, got {distribution.n_classes}; if y is "
            "continuous, discretize it into classes."
        )
    if distribution.n_features > MAX_FEATURES:
        raise ValueError(
            f"{name} takes at most {MAX_FEATURES} columns, got {distribution.n_features}; "
            "screen the columns or project them first."
        )


def require_replicates(sample: Distribution, remedy: str = "check that y holds classes") -> None:
    """Raise if `sample` is concrete and no class has more than one row."""
    if not isinstance(sample, Sample) or not is_concrete(sample.y, sample.size):
        return
    if sample.size <= sample.n_classes:
        codes = np.asarray(sample.y)[... if sample.weights is None else sample.weights > 0]
        if sample.size <= len(np.unique(codes)):
            raise ValueError(f"Every class has one row; add rows, or {remedy}.")


def _get_float_dtype(tree: Any) -> Any:
    return jnp.result_type(*jax.tree.leaves(tree))
