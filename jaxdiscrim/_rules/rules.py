"""The linear, nearest-centre and quadratic rules."""

from typing import Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxdiscrim._core.pytree import declare_per_cluster, static
from jaxdiscrim._data.validation import read_floats
from jaxdiscrim._execution.precision import is_resolvable
from jaxdiscrim._numerics.neighbors.distances import (
    compute_squared_distances,
    compute_squared_mahalanobis,
)
from jaxdiscrim._numerics.neighbors.nearest import find_nearest_center
from jaxdiscrim._numerics.neighbors.observed import compute_observed_distances
from jaxdiscrim._rules.base import Rule

# The score of a class that is never predicted. Minus infinity would make score differences NaN.
ABSENT_CLASS_SCORE = -1e30
_MAX_SCORE_ERROR = 1 / 16


@runtime_checkable
class SupportsLinear(Protocol):
    """A rule whose boundaries are hyperplanes."""

    def linear(self) -> "LinearRule":
        """Return the same boundaries as a `LinearRule`."""


class LinearRule(Rule):
    """Scores `intercept + (x - origin) @ coef`.

    An origin near the data keeps the scores accurate when the data lie far from zero. `coef` and
    `intercept_at_zero` give the same rule in the textbook form.

    Args:
        coef: The coefficients, with one row per feature and one column per class.
        intercept: The score of each class at `origin`.
        origin: The point that is subtracted from each row. By default zero.
        clustering: Whether the classes are clusters, which `error_rate` matches to the true
            classes.
        classes: The labels that `predict` returns. By default 0, 1, ...
        columns: The names by which the columns of a frame are matched.

    Example:
        >>> import jaxdiscrim as jd
        >>> jd.LinearRule([[0.0, 1.0]], [0.0, -3.0]).predict([2.0, 4.0]).tolist()
        [0, 1]
    """

    coef: Float[Array, "p c"] = declare_per_cluster(1)
    intercept: Float[Array, " c"] = declare_per_cluster()
    origin: Float[Array, " p"] = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        coef, intercept = read_floats(self.coef, "coef"), read_floats(self.intercept, "intercept")
        if coef.ndim != 2 or intercept.shape != coef.shape[1:]:
            raise ValueError(
                "coef must have shape (features, classes) and intercept (classes,), "
                f"got {coef.shape} and {intercept.shape}."
            )
        origin = np.zeros(len(coef), coef.dtype) if self.origin is None else self.origin
        self._store(coef=coef, intercept=intercept, origin=read_floats(origin, "origin"))

    @property
    def n_features(self) -> int:
        return self.coef.shape[-2]

    @property
    def n_classes(self) -> int:
        return self.coef.shape[-1]

    @property
    def intercept_at_zero(self) -> Float[Array, " c"]:
        """The b of scores `b + x @ coef`."""
        return self.intercept - (self.origin[..., None] * self.coef).sum(axis=-2)

    def score_rows(self, x: Float[Array, "n p"]) -> Float[Array, "n c"]:
        return self.intercept + (x - self.origin) @ self.coef

    def find_resolved_rows(self, x: Float[Array, "n p"]) -> Bool[Array, " n"]:
        slopes = self.coef - self.coef.mean(axis=1, keepdims=True)
        constants = jnp.where(self.intercept > ABSENT_CLASS_SCORE / 2, abs(self.intercept), 0)
        error = jnp.finfo(x.dtype).eps * (abs(self.origin) @ abs(slopes) + constants).max()

        def has_margin() -> Array:
            scores = self.score_rows(x)
            is_close = scores >= scores.max(axis=1, keepdims=True) - error / _MAX_SCORE_ERROR
            return is_close.sum(axis=1) == 1

        return jax.lax.cond(error <= _MAX_SCORE_ERROR, lambda: jnp.ones(len(x), bool), has_margin)

    def linear(self) -> "LinearRule":
        """The rule itself; every rule with linear boundaries has this method."""
        return self


class NearestCenterRule(Rule):
    """Selects the nearest centre. Scores are minus half the squared distances.

    Args:
        centers: One row per centre.
        clustering: Whether the classes are clusters, which `error_rate` matches to the true
            classes. True by default.
        classes: The labels that `predict` returns. By default 0, 1, ...
        columns: The names by which the columns of a frame are matched.
    """

    centers: Float[Array, "k p"] = declare_per_cluster()
    clustering: bool = static(default=True, kw_only=True)

    def __post_init__(self) -> None:
        centers = read_floats(self.centers, "centers")
        if centers.ndim != 2:
            raise ValueError(f"centers must have shape (clusters, features), got {centers.shape}.")
        self._store(centers=centers)

    @property
    def n_features(self) -> int:
        return self.centers.shape[-1]

    @property
    def n_classes(self) -> int:
        return self.centers.shape[-2]

    def score_rows(self, x: Float[Array, "n p"]) -> Float[Array, "n k"]:
        return -compute_squared_distances(x.T, self.centers).T / 2

    def score_observed(self, x: Float[Array, "n p"]) -> Float[Array, "n k"]:
        if self.missing != "marginalize":
            return self.score_rows(x)
        return -compute_observed_distances(x, self.centers).T / 2

    def choose(self, x: Float[Array, "n p"]) -> Int[Array, " n"]:
        if self.missing == "marginalize":
            return super().choose(x)
        distances, labels = find_nearest_center(x, self.centers)
        return jnp.where(jnp.isnan(distances + self.centers.sum()), -1, labels)

    def find_resolved_rows(self, x: Float[Array, "n p"]) -> Bool[Array, "1"]:
        def is_separated(center: Array) -> Array:
            differences = abs(self.centers - center)
            # Rounding to float32 can merge centres. Equal centres are accepted as true duplicates
            # where a difference of 1 would be resolvable.
            differences = jnp.where(differences.any(axis=1, keepdims=True), differences, 1)
            relative_differences = differences / differences.max(axis=1, keepdims=True)
            return is_resolvable(
                (relative_differences * differences).sum(axis=1), relative_differences @ abs(center)
            )

        is_pair_resolved = jax.lax.map(is_separated, self.centers, batch_size=64)
        return (is_pair_resolved | np.eye(self.n_classes, dtype=bool)).all()[None]

    def linear(self) -> LinearRule:
        """The same boundaries as a `LinearRule`."""
        origin = self.centers.mean(axis=0)
        offsets = self.centers - origin
        intercept = -(offsets**2).sum(axis=1) / 2
        return LinearRule(offsets.T, intercept, origin, clustering=self.clustering)


class QuadraticRule(Rule):
    """Scores `intercept_j - |factors_j @ (x - centers_j)|^2 / 2`.

    With `factors_j' factors_j` the inverse covariance of class j, and `intercept_j` its log prior
    plus `log |det factors_j|`, this is the Bayes rule for normal classes.

    Args:
        centers: One row per class.
        factors: One whitening matrix per class, in shape (c, p, p).
        intercept: The score of each class at its centre.
        clustering: Whether the classes are clusters, which `error_rate` matches to the true
            classes.
        classes: The labels that `predict` returns. By default 0, 1, ...
        columns: The names by which the columns of a frame are matched.
    """

    centers: Float[Array, "c p"] = declare_per_cluster()
    factors: Float[Array, "c p p"] = declare_per_cluster()
    intercept: Float[Array, " c"] = declare_per_cluster()

    def __post_init__(self) -> None:
        names = ("centers", "factors", "intercept")
        self._store(**{name: read_floats(getattr(self, name), name) for name in names})
        shapes = self.centers.shape, self.factors.shape, self.intercept.shape
        if shapes[1:] != (shapes[0] + shapes[0][1:], shapes[0][:1]):
            raise ValueError(f"{names} must have shapes (c, p), (c, p, p) and (c,), got {shapes}.")

    @property
    def n_features(self) -> int:
        return self.centers.shape[-1]

    @property
    def n_classes(self) -> int:
        return self.centers.shape[-2]

    def score_rows(self, x: Float[Array, "n p"]) -> Float[Array, "n c"]:
        return self.intercept - compute_squared_mahalanobis(x.T, self.centers, self.factors).T / 2

    def find_resolved_rows(self, x: Float[Array, "n p"]) -> Bool[Array, "1"]:
        return is_resolvable(1, abs(self.factors) @ abs(self.centers)[..., None]).all()[None]
