"""The result of quadratic discriminant analysis."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxdiscrim._core.pytree import declare_per_row
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._fitting.fit import is_float32_sufficient
from jaxdiscrim._fitting.posterior_fit import PosteriorFit
from jaxdiscrim._procedures.covariance.incomplete import EM_CAVEAT

_MAX_LISTED_CLASSES = 10


class QDAFit(PosteriorFit):
    """The result of `QDA.fit`.

    Attributes:
        priors: The prior probability of each class.
        means: The mean of each class.
        covariances: The covariance of each class that the rule uses, after any regularisation.
        rank: The number of directions in which the data vary.
        shrinkage: The share by which the correlations were shrunk towards zero.
        pooling: For each class, the share of the pooled covariance in its covariance.
        too_wide: Whether the shrinkage was automatic, since n - c < 2 p.
        too_small: Whether each class was pooled automatically, since n_j - 1 < 2 p.
        singular: Whether each class was pooled automatically, since its covariance is singular.
        converged: Whether EM stopped before its iteration limit. None if no cell was missing.
        distances: With an `estimator`, the robust Mahalanobis distance of each row from its own
            class. Otherwise None.
        outliers: Whether each distance is beyond the 97.5% ellipsoid, or None.
    """

    priors: Float[Array, " c"]
    means: Float[Array, "c p"]
    covariances: Float[Array, "c p p"]
    rank: Int[Array, ""]
    shrinkage: Float[Array, ""]
    pooling: Float[Array, " c"]
    too_wide: Bool[Array, ""]
    too_small: Bool[Array, " c"]
    singular: Bool[Array, " c"]
    _: dataclasses.KW_ONLY
    converged: Bool[Array, ""] | None = None
    distances: Float[Array, " n"] | None = declare_per_row(default=None)
    outliers: Bool[Array, " n"] | None = declare_per_row(default=None)

    def tabulate_classes(self) -> list[tuple[Hashable, Any]]:
        return [("prior", self.priors), *zip(self.columns, self.means.T, strict=True)]

    def has_converged(self) -> Bool[ArrayLike, ""]:
        return np.True_ if self.converged is None else self.converged

    def is_resolved(self, sample: Sample) -> Bool[Array, ""]:
        variances = self.priors @ jnp.maximum(self.covariances.diagonal(0, 1, 2), 0)
        between = self.priors @ (self.means - self.priors @ self.means) ** 2
        scale = jnp.sqrt((variances + between).max())
        return is_float32_sufficient(jnp.sqrt(variances), abs(self.means).max(axis=0), scale)

    def caveats(self) -> list[str]:
        if not self.rank:
            return ["No column varies, so the rule always predicts the most probable class."]
        messages = [] if self.has_converged() else [EM_CAVEAT]
        if self.too_small.any():
            shrunk = f", and the correlations shrunk by {self.shrinkage:.3g}" * bool(self.too_wide)
            messages.append(
                "Some classes have under two rows per column (n_j - 1 < 2 p), so their "
                f"covariances were pooled by {self._format_pooling(self.too_small)}{shrunk}. "
                "Set `pooling` or `shrinkage` to override this."
            )
        if (is_singular := self.singular & ~self.too_small).any():
            messages.append(
                "Some classes have a singular covariance, as when a column is constant within "
                f"one, so they were pooled by {self._format_pooling(is_singular)}. "
                "Set a positive `pooling` to override this."
            )
        return messages

    def summary(self) -> str:
        c, p = self.means.shape
        details = f" of rank {self.rank}" * bool(self.rank < p)
        details += f", shrinkage {self.shrinkage:.3g}" * bool(self.shrinkage > 0)
        pooling = np.asarray(self.pooling)[np.asarray(self.params.shares) > 0].min()
        details += f", pooling {pooling:.3g}" * bool(pooling > 0)
        table = self.format_class_table("prior", self.priors, self.means)
        if self.outliers is not None:
            table += f"\n{np.sum(self.outliers)} rows are outliers in their class."
        return f"Quadratic discriminant analysis: {c} classes, {p} columns{details}\n{table}"

    def _format_pooling(self, is_listed: Bool[Array, " c"]) -> str:
        labels, shares = self.classes.tolist(), np.asarray(self.pooling)
        items = [f"{shares[j]:.3g} for {labels[j]!r}" for j in np.flatnonzero(is_listed)]
        return ", ".join(items[:_MAX_LISTED_CLASSES] + ["..."] * (len(items) > _MAX_LISTED_CLASSES))
