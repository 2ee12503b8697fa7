"""A point mass, and a model with an infinitesimal contamination by one."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from jaxdiscrim._core.pytree import static
from jaxdiscrim._distributions.base import (
    CellMoments,
    ConvexCombination,
    Distribution,
    Integrand,
)
from jaxdiscrim._distributions.cells import (
    CellIntegrals,
    Cells,
    find_winners,
    sum_points,
    weigh_points,
)


class PointMass(Distribution):
    """All the probability at one point of one class. Its integrals are cheap under `vmap`.

    A point on a bisector is assigned to the first of its centres, and one on the radius is kept.
    """

    x: Float[Array, " p"]
    code: Int[Array, ""]
    count: int = static()

    @property
    def n_features(self) -> int:
        return len(self.x)

    @property
    def n_classes(self) -> int:
        return self.count

    def cell_moments(self, centers: Float[Array, "k p"], radius: ArrayLike) -> CellMoments:
        offsets = self.x - jnp.asarray(centers)
        squares = (offsets**2).sum(axis=1)
        is_inside = find_winners(squares[:, None])[:, 0] & (squares <= jnp.square(radius))
        first = jnp.where(is_inside[:, None], offsets, 0)
        return CellMoments(is_inside.astype(first.dtype), first, jnp.where(is_inside, squares, 0))

    def integrate_cells(self, cells: Cells) -> CellIntegrals:
        offsets = (self.x - cells.centers)[..., None]
        weights, costs = weigh_points(cells, cells.compute_costs(offsets))
        is_kept = weights.astype(bool)  # The offset of a trimmed point may overflow when squared.
        return sum_points(offsets * is_kept[:, None], weights, jnp.where(is_kept, costs, 0))

    def select_class(self, code: int) -> "PointMass":
        # A constant in the other classes, so that their boundaries do not split its integrals.
        return PointMass(jnp.where(self.code == code, self.x, 0), jnp.int32(0), 1)

    def expect(self, integrand: Integrand, along: Float[Array, "p m"] | None = None) -> Any:
        return jax.tree.map(
            lambda value: value * self.x.dtype.type(1), integrand(self.x, self.code)
        )

    def mass_below(self, direction: ArrayLike, threshold: ArrayLike) -> Float[Array, "..."]:
        return (self.x @ jnp.asarray(direction) <= threshold).astype(self.x.dtype)


class PointContamination(ConvexCombination):
    """A model with a `PointMass` as its outliers, near epsilon = 0, where it is never split.

    Attributes:
        is_first_order: Whether only one derivative is taken in epsilon, at zero. The values of the
            integrals then ignore the point, so that all points share what is computed from them.
    """

    is_first_order: bool = static(default=True)

    def _mix_values[T](self, clean: T, outlying: T) -> T:
        if not self.is_first_order:
            return super()._mix_values(clean, outlying)
        return jax.tree.map(lambda a, b: _add_tangent(a, self.epsilon, b - a), clean, outlying)

    def _subtract_point(self, kept: ArrayLike, point_masses: Array) -> Array:
        """The mass that the model must keep beside the point."""
        kept, point_mass = jnp.asarray(kept, point_masses.dtype), point_masses.sum()
        return self._mix_values(kept, kept + (kept - point_mass) / (1 - self.epsilon))

    def trimmed_moments(
        self, centers: Float[Array, "k p"], radius: ArrayLike, kept: ArrayLike
    ) -> CellMoments:
        point_moments = self.outliers.cell_moments(centers, radius)
        model_mass = self._subtract_point(kept, point_moments.mass)
        return self._mix_values(
            self.model.trimmed_moments(centers, radius, model_mass), point_moments
        )

    def integrate_cells(self, cells: Cells) -> CellIntegrals:
        point_integrals = self.outliers.integrate_cells(cells)
        if cells.kept is not None and len(self.model.parts()) > 1:
            cells = cells.copy_with(kept=self._subtract_point(cells.kept, point_integrals.mass))
        return self._mix_values(self.model.integrate_cells(cells), point_integrals)


@jax.custom_jvp
def _add_tangent(value: Array, zero: Array, direction: Array) -> Array:
    """`value + zero * direction`, to first order in `zero`."""
    return value


@_add_tangent.defjvp
def _(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    return primals[0], tangents[0] + tangents[1] * primals[2]
