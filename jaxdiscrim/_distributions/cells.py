"""Cells with quadratic boundaries, and the integrals over them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxdiscrim._core.pytree import Pytree, static
from jaxdiscrim._core.tracing import is_infinite
from jaxdiscrim._data.validation import read_count, read_floats, read_scalar


class CellIntegrals(Pytree):
    """Integrals over each cell j, weighted by w_j: the membership times any power of the depth.

    Args:
        mass: E[w_j].
        first: E[w_j (x - m_j)], about the centre m_j.
        second: E[w_j (x - m_j)(x - m_j)'].
        cost: E[w_j cost(x)].
    """

    mass: Float[Array, " k"]
    first: Float[Array, "k p"]
    second: Float[Array, "k p p"]
    cost: Float[Array, " k"]


class Cells(Pytree):
    """Cell j holds the points whose cost `|F_j (x - m_j)|^2 + o_j` is the least, up to a threshold.

    A point on the threshold is kept, and a tie goes to the first cell. With the default factors
    and offsets these are the nearest-centre cells, and `threshold` is their squared radius.

    Args:
        centers: The m_j, one per row.
        factors: The F_j, shape (k, p, p), such as inverse Cholesky factors. By default identities.
        offsets: The o_j. By default zero.
        threshold: The largest cost that is kept.
        kept: The total mass that `threshold` is meant to keep, if any. A point mass on the
            threshold is then kept in part.
        power: Weights each point by its depth, `threshold - cost`, to this power.
        soft: Whether a point belongs to every cell, in proportion to exp(-cost_j / 2). Its cost
            is then -2 log sum_j exp(-cost_j / 2).

    Example:
        >>> import jaxdiscrim as jd
        >>> disc = jd.Cells([[0.0, 0.0]], threshold=2.0)
        >>> print(f"{jd.GaussianMixture([[0, 0]]).integrate_cells(disc).mass[0]:.6f}")
        0.632121
    """

    centers: Float[Array, "k p"]
    factors: Float[Array, "k p p"] | None = None
    offsets: Float[Array, " k"] | None = None
    threshold: Float[ArrayLike, ""] = np.inf
    _: dataclasses.KW_ONLY
    kept: Float[ArrayLike, ""] | None = None
    power: int = static(default=0)
    soft: bool = static(default=False)

    def __post_init__(self) -> None:
        centers = read_floats(self.centers, "centers")
        if centers.ndim != 2:
            raise ValueError(f"centers must have shape (cells, features), got {centers.shape}.")
        k, p = centers.shape
        for name, shape in (("factors", (k, p, p)), ("offsets", (k,))):
            if (value := getattr(self, name)) is not None:
                self._store(**{name: (value := read_floats(value, name))})
                if value.shape != shape:
                    raise ValueError(f"{name} must have shape {shape}, got {value.shape}.")
        self._store(centers=centers, threshold=read_scalar(self.threshold, "threshold"))
        self._store(power=read_count(self.power, "power", 0), soft=bool(self.soft))

    @classmethod
    def from_radius(cls, centers: Float[Array, "k p"], radius: ArrayLike) -> "Cells":
        """Make nearest-centre cells.

        Args:
            centers: One row per cell.
            radius: The trimming radius, which may be infinite.

        Returns:
            The cells, whose threshold has a zero derivative where it is infinite.
        """
        return cls(centers, threshold=raise_unless_infinite(radius, 2))

    @property
    def is_nearest_center(self) -> bool:
        """Whether these are plain nearest-centre cells, by structure."""
        return self.factors is None and self.offsets is None and not (self.power or self.soft)

    def whiten(self, offsets: Float[Array, "k p n"]) -> Float[Array, "k p n"]:
        """Apply each cell's factor.

        Args:
            offsets: For each cell, vectors as columns.

        Returns:
            The products F_j @ offsets[j].
        """
        return offsets if self.factors is None else self.factors @ offsets

    def compute_costs(self, offsets: Float[Array, "k p n"]) -> Float[Array, "k n"]:
        """Compute the cost of points in each cell.

        Args:
            offsets: For each cell, the points minus its centre, as columns.

        Returns:
            One row per cell.
        """
        squares = (self.whiten(offsets) ** 2).sum(axis=1)
        return squares if self.offsets is None else squares + self.offsets[:, None]


def raise_unless_infinite(value: ArrayLike, exponent: float) -> ArrayLike:
    """`value ** exponent`, with no NaN in the derivative at infinity."""
    if is_infinite(value):
        return np.inf
    is_finite = jnp.isfinite(value)
    return jnp.where(is_finite, jnp.where(is_finite, value, 1.0) ** exponent, value)


def subtract_centers(x: Float[Array, "n p"], centers: Float[Array, "k p"]) -> Float[Array, "k p n"]:
    """The offsets of rows, clipped so that the cost of an extreme outlier is finite."""
    limit = float(jnp.finfo(x.dtype).max) ** 0.3
    return jnp.clip(x.T - centers[:, :, None], -limit, limit)


def assign_points(cells: Cells, costs: Float[Array, "k n"]) -> tuple[Float[Array, "k n"], Array]:
    """The memberships before trimming, and the costs that are compared with the threshold."""
    if cells.soft:
        mixture_costs = -2 * jax.nn.logsumexp(-costs / 2, axis=0, keepdims=True)
        return jax.nn.softmax(-costs / 2, axis=0), mixture_costs
    return find_winners(costs).astype(costs.dtype), costs


def find_winners(costs: Float[Array, "k n"]) -> Array:
    """Whether each cost is the first minimum, by comparisons that `Switches` can locate."""
    k = len(costs)
    first, second = np.triu_indices(k, 1)
    if k == 1:
        return jnp.ones(costs.shape, bool)
    pair_indices = np.zeros((k, k), np.int32)
    pair_indices[first, second] = pair_indices[second, first] = np.arange(len(first))
    others = (np.arange(k)[:, None] + np.arange(1, k)) % k
    is_first_lower = (costs[first] <= costs[second])[pair_indices[np.arange(k)[:, None], others]]
    return (is_first_lower == (np.arange(k)[:, None] < others)[..., None]).all(axis=1)


def weigh_points(cells: Cells, costs: Float[Array, "k n"]) -> tuple[Float[Array, "k n"], Array]:
    """The weight w_j of each point in each cell, and the costs of `assign_points`."""
    memberships, costs = assign_points(cells, costs)
    is_kept = costs <= cells.threshold
    depths = jnp.where(is_kept, cells.threshold - costs, 0) if cells.power else 1
    return memberships * is_kept * depths**cells.power, costs


def sum_points(
    offsets: Float[Array, "k p n"], weights: Float[Array, "k n"], costs: Float[Array, "#k n"]
) -> CellIntegrals:
    """The integrals over weighted points, from their offsets from each centre."""
    weighted = offsets * weights[:, None]
    return CellIntegrals(
        weights.sum(axis=1), weighted.sum(axis=2), weighted @ offsets.mT, (weights * costs).sum(1)
    )
