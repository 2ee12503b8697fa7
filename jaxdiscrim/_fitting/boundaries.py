"""Recording which integrals of a model a procedure's equations evaluate, and how accurately."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxdiscrim._core.pytree import static
from jaxdiscrim._core.tracing import is_infinite
from jaxdiscrim._distributions.base import (
    CellMoments,
    ClassMoments,
    Distribution,
    DistributionWrapper,
    Integrand,
)
from jaxdiscrim._distributions.cells import CellIntegrals, Cells
from jaxdiscrim._distributions.models import gaussian_cells
from jaxdiscrim._distributions.models.gaussian_mixture import GaussianMixture
from jaxdiscrim._distributions.models.student_mixture import StudentMixture
from jaxdiscrim._numerics.probability.expectation import count_scores, is_exact_expectation
from jaxdiscrim._numerics.probability.switches import Switches
from jaxdiscrim._numerics.regions import cells as nearest_cells


@dataclasses.dataclass(eq=False)
class Boundaries:
    """The integrals in one evaluation of the equations.

    Attributes:
        cells: The centres and radius of each `cell_moments` of the whole model.
        scores: Directions whose span holds all that the other integrands depend on, beyond
            polynomials.
        n_others: The number of other integrals.
        is_nested: Whether some arguments belong to an inner transformation, and cannot be used.
        is_exact: Whether every integral avoids quasi-Monte Carlo.
        has_second_derivatives: Whether every integral has accurate second derivatives.
    """

    cells: list[tuple[Array, Any]] = dataclasses.field(default_factory=list)
    scores: list[Array] = dataclasses.field(default_factory=list)
    n_others: int = 0
    is_nested: bool = False
    is_exact: bool = True
    has_second_derivatives: bool = True
    level: Any = dataclasses.field(default_factory=jax.extend.core.get_opaque_trace_state)

    def note(self, entries: list[Any], entry: Any, is_exact: bool, is_smooth: bool = False) -> None:
        entries.append(entry)
        self.is_nested |= bool(jax.extend.core.get_opaque_trace_state() != self.level)
        self.is_exact &= is_exact
        self.has_second_derivatives &= is_exact or is_smooth


def find_boundaries(equations: Callable[[Distribution], Any], model: Distribution) -> Boundaries:
    """Record the integrals that `equations(model)` evaluates."""
    boundaries = Boundaries()
    equations(_Recorder(model, boundaries))
    return boundaries


class _Recorder(DistributionWrapper):
    requests: Boundaries = static()

    def select_class(self, code: int) -> "_Recorder":
        self.requests.n_others += 1
        return _Recorder(self.model.select_class(code), self.requests)

    def class_moments(self, origins: Float[Array, "c p"]) -> ClassMoments:
        self.requests.n_others += 1
        return self.model.class_moments(origins)

    def cell_moments(self, centers: Float[Array, "k p"], radius: ArrayLike) -> CellMoments:
        is_exact = self._is_exact_for_nearest(len(centers), radius)
        self.requests.note(self.requests.cells, (jnp.asarray(centers), radius), is_exact)
        return self.model.cell_moments(centers, radius)

    def integrate_cells(self, cells: Cells) -> CellIntegrals:
        is_exact = gaussian_cells.is_exact(cells) or not self._list_mixtures()
        if cells.is_nearest_center and len(cells.centers) > 1:
            is_exact = self._is_exact_for_nearest(len(cells.centers), cells.threshold)
        self._note_scores(jnp.eye(self.n_features, dtype=cells.centers.dtype), is_exact)
        return self.model.integrate_cells(cells)

    def expect(self, integrand: Integrand, along: Float[Array, "p m"] | None = None) -> Any:
        mixtures, p = self._list_mixtures(), self.n_features
        if mixtures:
            point = mixtures[0].means[0]
            switches = Switches.from_function(integrand, point, jnp.int32(0))
            n_scores = count_scores(switches, p, along)
            scores = jnp.eye(p, n_scores, dtype=point.dtype) if along is None else along
            is_exact = is_exact_expectation(switches, n_scores)
            self._note_scores(scores, is_exact, is_smooth=not switches.switches)
        return self.model.expect(integrand, along)

    def mass_below(self, direction: ArrayLike, threshold: ArrayLike) -> Float[Array, "..."]:
        self._note_scores(jnp.asarray(direction)[:, None], True)
        return self.model.mass_below(direction, threshold)

    def _note_scores(self, scores: Array, is_exact: bool, is_smooth: bool = False) -> None:
        self.requests.n_others += 1
        self.requests.note(self.requests.scores, scores, is_exact, is_smooth)

    def _list_mixtures(self) -> list[GaussianMixture]:
        """The parts of the model that the library integrates itself."""
        parts = [part for _, part in self.model.parts()]
        return [p.match_mixture() for p in parts if isinstance(p, GaussianMixture | StudentMixture)]

    def _is_exact_for_nearest(self, n_centers: int, radius: ArrayLike) -> bool:
        return all(
            nearest_cells.is_exact(
                n_centers, self.n_features, part.is_round, not is_infinite(radius)
            )
            for part in self._list_mixtures()
        )
