"""The two moves of the stepwise search, on the residual sums of products. This runs on the host."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
from jaxtyping import Bool, Float

from jaxdiscrim._numerics.linalg.whitening import get_variance_tolerance, has_variation
from jaxdiscrim._procedures.covariance.class_summary import ClassSummary

_MAX_MERGES = 1_000_000


@dataclasses.dataclass(frozen=True)
class Tableau:
    """The residuals of the columns and class indicators after regression on the chosen columns.

    Attributes:
        total: The covariance of the columns, which never changes.
        negligible: The residual variance below which a column is redundant.
        factor: A row per chosen column; `total - factor.T @ factor` is the residual covariance.
        variances: The diagonal of that.
        cross: The residual covariances of the columns with the indicators of the groups.
        products: The residual covariances of those indicators. Its trace is v.
        features: The chosen columns, in order.
        groups: The classes of each group.
    """

    total: Float[np.ndarray, "p p"]
    negligible: Float[np.ndarray, " p"]
    factor: Float[np.ndarray, "k p"]
    variances: Float[np.ndarray, " p"]
    cross: Float[np.ndarray, "p g"]
    products: Float[np.ndarray, "g g"]
    features: tuple[int, ...]
    groups: tuple[tuple[int, ...], ...]

    @classmethod
    def from_summary(cls, summary: ClassSummary) -> Self:
        """The initial tableau: no columns, and one group per class that has rows."""
        total, present = np.asarray(summary.total), np.flatnonzero(summary.present)
        shares = np.asarray(summary.shares, float)[present]
        # Each column that is regressed out adds its own rounding, hence the margin.
        negligible = 64 * get_variance_tolerance(total.dtype) * total.diagonal()
        negligible += (np.finfo(total.dtype).eps * summary.location) ** 2
        return cls(
            total=total.astype(float, copy=False),
            negligible=np.where(
                has_variation(total.diagonal(), summary.location), negligible, np.inf
            ),
            factor=np.zeros((0, len(total))),
            variances=total.diagonal().astype(float),
            cross=np.asarray(summary.offsets)[present].T * shares,
            products=np.diag(shares) - np.outer(shares, shares),
            features=(),
            groups=tuple((code,) for code in present.tolist()),
        )

    @property
    def residual_variance(self) -> float:
        return max(float(self.products.trace()), 0.0)

    def compute_column_gains(self) -> Float[np.ndarray, " p"]:
        """The decrease in v from adding each column alone."""
        pivots = np.where(self.variances > self.negligible, self.variances, np.inf)
        return (self.cross**2).sum(axis=1) / pivots

    def compute_merge_gains(
        self, size: int, cannot_merge: Bool[np.ndarray, "c c"]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Every set of `size` groups, and the decrease in v from merging it; zero if forbidden."""
        group_count = len(self.groups)
        if math.comb(group_count, size) > _MAX_MERGES:
            raise ValueError(
                f"Merging {size} of {group_count} classes at once has more than {_MAX_MERGES} "
                "candidates; lower `max_merged`."
            )
        candidates = np.array(list(itertools.combinations(range(group_count), size)), int).reshape(
            -1, size
        )
        members = self.membership(len(cannot_merge))
        is_forbidden = members.T @ cannot_merge @ members > 0
        first, second = (candidates[:, side] for side in np.triu_indices(size, 1))
        gains = -2 * self.products[first, second].sum(axis=1)
        return candidates, np.where(is_forbidden[first, second].any(axis=1), 0, gains)

    def membership(self, n_classes: int) -> Float[np.ndarray, "c g"]:
        """One where a class belongs to a group."""
        members = np.zeros((n_classes, len(self.groups)))
        for group, classes in enumerate(self.groups):
            members[classes, group] = 1
        return members

    def add(self, columns: Iterable[int]) -> Self:
        """Regress these columns out. A redundant column is only recorded in `features`."""
        tableau = self
        for k in columns:
            tableau = dataclasses.replace(tableau, features=(*tableau.features, k))
            if tableau.variances[k] > tableau.negligible[k]:
                pivot = np.sqrt(tableau.variances[k])
                column_loadings = (tableau.total[k] - tableau.factor[:, k] @ tableau.factor) / pivot
                group_loadings = tableau.cross[k] / pivot
                tableau = dataclasses.replace(
                    tableau,
                    factor=np.vstack([tableau.factor, column_loadings]),
                    variances=tableau.variances - column_loadings**2,
                    cross=tableau.cross - np.outer(column_loadings, group_loadings),
                    products=tableau.products - np.outer(group_loadings, group_loadings),
                )
        return tableau

    def merge(self, group_indices: Sequence[int]) -> Self:
        """Sum the indicators of these groups, at the index of the first."""
        first, *others = sorted(group_indices)
        merge_matrix = np.eye(len(self.groups))
        merge_matrix[others, first] = 1
        merge_matrix = np.delete(merge_matrix, others, axis=1)
        groups = tuple(
            tuple(
                sorted(code for index in np.flatnonzero(membership) for code in self.groups[index])
            )
            for membership in merge_matrix.T
        )
        return dataclasses.replace(
            self,
            cross=self.cross @ merge_matrix,
            products=merge_matrix.T @ self.products @ merge_matrix,
            groups=groups,
        )
