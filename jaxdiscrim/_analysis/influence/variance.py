"""The asymptotic variance of a population fit: the mean square of its influence function."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxdiscrim._analysis.influence.von_mises import FlatStatistic, VonMisesExpansion
from jaxdiscrim._analysis.statistics import Statistic, read_statistic
from jaxdiscrim._core.status import Status, find_first_failure, mask_failed_result, raise_if_failed
from jaxdiscrim._distributions.base import CellMoments, Distribution, DistributionWrapper
from jaxdiscrim._distributions.cells import Cells
from jaxdiscrim._distributions.models.gaussian_mixture import GaussianMixture
from jaxdiscrim._distributions.models.student_mixture import StudentMixture
from jaxdiscrim._distributions.point_mass import PointMass
from jaxdiscrim._execution.compilation import jit
from jaxdiscrim._execution.precision import with_working_dtype
from jaxdiscrim._fitting.boundaries import Boundaries, find_boundaries
from jaxdiscrim._fitting.population import Solution, prepare_for_model, solve_population
from jaxdiscrim._fitting.procedure import Procedure


def compute_asymptotic_variance(
    procedure: Procedure, model: Distribution, *, of: Statistic | None = None
) -> Any:
    """The limit of n times the variance of `of(fit)`, for a fit to n random rows of the model.

    Args:
        procedure: A procedure that has estimating equations.
        model: A `Model`, such as a `GaussianMixture`, a `StudentMixture` or a `Contaminated`.
        of: A pure function of the fit, with the default of `empirical_influence`.

    Returns:
        The variance of each value, with the structure and shape of `of(fit)`.

    Raises:
        ValueError: If the population fit fails, or the variance is infinite. Traced, it is NaN.

    Example:
        >>> import jaxdiscrim as jd
        >>> model = jd.GaussianMixture([-1, 1])
        >>> jd.compute_asymptotic_variance(jd.LDA(), model, of=lambda fit: fit.means[0, 0]).round(6)
        np.float64(2.0)
    """
    variances, status = _solve_variances(*prepare_for_model(procedure, model), read_statistic(of))
    raise_if_failed(status, f"The asymptotic variance of {type(procedure).__name__}")
    return variances


@with_working_dtype
def _solve_variances(procedure: Procedure, model: Distribution, of: Statistic) -> tuple[Any, Array]:
    return _compute_variances(solve_population(procedure, model), of)


@functools.partial(jit, serial_if_small=True, static_argnums=1)
def _compute_variances(solution: Solution, of: Statistic) -> tuple[Any, Array]:
    statistic = FlatStatistic.at(solution, of)
    expansion = VonMisesExpansion.from_solution(statistic, 1)
    boundaries = find_boundaries(
        lambda model: expansion.evaluate_lagrangian(solution.point, model), solution.model
    )
    variances = _integrate_points(lambda point: expansion(point) ** 2, solution.model, boundaries)
    is_finite = jnp.isfinite(variances).all()
    status = find_first_failure(solution.status, (is_finite, Status.NOT_INTEGRABLE))
    return statistic.unflatten(mask_failed_result(variances, status == Status.OK)), status


def integrate_squared_psi(
    solution: Solution, projection: Float[Array, "r n"], weight: Float[Array, "r r"]
) -> tuple[Float[Array, ""], Bool[Array, ""]]:
    """E u' weight u for u = projection @ psi, and whether the method suits the equations."""
    model = solution.model
    boundaries = find_boundaries(functools.partial(solution.residuals, solution.point), model)
    is_one_partition = len(boundaries.cells) == 1 and not boundaries.n_others
    is_elliptical = isinstance(model, GaussianMixture | StudentMixture)
    if is_one_partition and is_elliptical and not boundaries.is_nested:
        covariance, is_affine = _compute_cell_covariance(solution, *boundaries.cells[0])
        return (weight * (projection @ covariance @ projection.T)).sum(), is_affine

    def compute_square(point: PointMass) -> Array:
        projected = projection @ solution.evaluate_psi(solution.point, point)
        return projected @ weight @ projected

    return _integrate_points(compute_square, model, boundaries), jnp.bool_(True)


def _integrate_points(
    function: Callable[[PointMass], Array], model: Distribution, boundaries: Boundaries
) -> Array:
    """The mean of a function of psi, whose jumps `expect` finds by itself."""
    along = None
    if boundaries.scores and not boundaries.cells and not boundaries.is_nested:
        along = jnp.concatenate(boundaries.scores, axis=1)
    return model.expect(lambda x, code: function(PointMass(x, code, model.n_classes)), along)


class _GivenCells(DistributionWrapper):
    moments: CellMoments

    def cell_moments(self, centers: Float[Array, "k p"], radius: ArrayLike) -> CellMoments:
        return self.moments


def _compute_cell_covariance(
    solution: Solution, centers: Array, radius: ArrayLike
) -> tuple[Float[Array, "n n"], Bool[Array, ""]]:
    """Unless the equations use the inertia, psi is affine on each cell, and two moments suffice."""
    model = solution.model
    mass, first, second, inertia = jax.tree.leaves(
        model.integrate_cells(Cells.from_radius(centers, radius))
    )
    jacobian = jax.jacfwd(
        lambda moments: solution.residuals(solution.point, _GivenCells(model, moments))
    )(CellMoments(mass, first, inertia))
    affine = jnp.concatenate([jacobian.mass[..., None], jacobian.first], axis=-1)
    first_row = jnp.concatenate([mass[:, None], first], axis=1)
    products = jnp.concatenate(
        [first_row[:, None], jnp.concatenate([first[..., None], second], 2)], 1
    )
    mean = jnp.tensordot(affine, first_row, 2)
    covariance = jnp.einsum("akp,kpq,bkq->ab", affine, products, affine) - jnp.outer(mean, mean)
    return covariance, (jacobian.inertia == 0).all()
