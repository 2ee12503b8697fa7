"""The interface between the concentration loop and a cluster model."""

from typing import Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxdiscrim._core.pytree import Pytree
from jaxdiscrim._numerics.kernels.argmin import PackedArgmin
from jaxdiscrim._trimming.partition import Changes
from jaxdiscrim._trimming.rows import Rows


class Clusters(Pytree):
    """The parameters of k clusters. The first axis of every leaf is the cluster axis.

    A centre at infinity is inactive, so one compiled search serves every smaller k too.
    """

    centers: Float[Array, "k p"]
    sizes: Float[Array, " k"]
    shapes: Any = None

    @property
    def active(self) -> Bool[Array, " k"]:
        return self.centers[:, 0] < jnp.inf

    @property
    def idle(self) -> Bool[Array, " k"]:
        return self.active & (self.sizes <= 0)


class Criterion(Pytree):
    """An objective that sums a cost over the kept rows.

    Attributes:
        is_quadratic: Whether it reads `Rows.monomials`. Its shapes are then `Ellipsoids`.
        can_vary: Whether it implements `vary`.
        can_revise: Whether it implements `revise`.
        can_propose: Whether `propose` replaces the seeding and the moves of centres.
    """

    is_quadratic: ClassVar[bool] = False
    can_vary: ClassVar[bool] = False
    can_revise: ClassVar[bool] = False
    can_propose: ClassVar[bool] = False

    def start(self, centers: Float[Array, "k p"]) -> Clusters:
        """Clusters that assign rows to the nearest of these centres."""
        return Clusters(centers, (centers[:, 0] < jnp.inf).astype(centers.dtype))

    def can_solve(self, rows: Rows, k: int) -> bool:
        """Whether `solve` applies to rows of this shape, and is about as fast as a search."""
        return False

    def solve(self, rows: Rows, k: int, n_active: Int[Array, ""]) -> Float[Array, "k p"]:
        """The centres of the global optimum with `n_active` clusters."""
        raise NotImplementedError

    def vary(self, points: Float[Array, "k m p"], is_active: Bool[Array, " k"]) -> Clusters:
        """A start from a few random rows per cluster, to reach optima that `start` misses."""
        raise NotImplementedError

    def propose(
        self, rows: Rows, best: Clusters | None, index: Int[Array, ""], key: PRNGKeyArray
    ) -> Clusters:
        """The start of this index, given the best clusters so far."""
        raise NotImplementedError

    def compute_separations(
        self, clusters: Clusters, objective: Float[Array, ""], offsets: Float[Array, "k p m"]
    ) -> Float[Array, "k m"]:
        """The squared lengths of offsets from each centre, in standard deviations of a feature."""
        return (offsets**2).sum(axis=1) * offsets.shape[1] * clusters.sizes.sum() / objective

    def assign(self, clusters: Clusters, rows: Rows) -> PackedArgmin:
        """The best cluster for each row, and the row's cost in it minus the `baseline`."""
        raise NotImplementedError

    def baseline(self, clusters: Clusters) -> Float[Array, ""] | float:
        """The cost term common to all rows, chosen so that the remainder is non-negative."""
        return 0.0

    def update(
        self, clusters: Clusters, rows: Rows, labels: Int[Array, " n"], kept: Float[Array, " n"]
    ) -> Clusters:
        """The best clusters for these rows. An empty cluster keeps its centre."""
        raise NotImplementedError

    def revise(self, clusters: Clusters, rows: Rows, changes: Changes) -> Clusters:
        """`update` up to rounding error, computed from only the rows changed since the last one."""
        raise NotImplementedError

    def estimate_row_seconds(self, k: int, p: int) -> float:
        """The approximate time that a step spends on each row, on one CPU core."""
        return 1e-9 * (6 + p / 2 + k + k * p / 30)

    def scale(self, objective: Float[Array, ""], size: ArrayLike) -> Float[Array, ""]:
        """The reference for relative changes in the objective, for rows of total weight `size`."""
        return objective
