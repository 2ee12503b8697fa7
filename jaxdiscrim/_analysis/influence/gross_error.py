"""The largest influence that any one point can have."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxdiscrim._analysis.influence.maximization import (
    Objective,
    SearchConfig,
    compute_model_extent,
    count_searches,
    run_searches,
    select_maximum,
)
from jaxdiscrim._analysis.influence.population import check_request
from jaxdiscrim._analysis.influence.von_mises import FlatStatistic, VonMisesExpansion
from jaxdiscrim._analysis.statistics import Statistic
from jaxdiscrim._core.status import Status, mask_failed_result, raise_if_failed
from jaxdiscrim._distributions.base import Distribution
from jaxdiscrim._distributions.models.qmc_samples import (
    compute_typical_deviation,
    generate_test_points,
    get_clean_mixture,
)
from jaxdiscrim._distributions.point_mass import PointMass
from jaxdiscrim._execution.compilation import jit
from jaxdiscrim._execution.custom_jvp import attach_surrogate_derivatives, forbid_second_derivative
from jaxdiscrim._execution.precision import with_working_dtype
from jaxdiscrim._fitting.population import Solution, prepare_for_model, solve_population
from jaxdiscrim._fitting.procedure import Procedure
from jaxdiscrim._numerics.probability.switches import Switches

_SEARCH_CONFIG = SearchConfig(64, 16, 400)
_SEARCH_RADIUS = 1e3
# A maximum within this many standard deviations of a boundary is attributed to that boundary.
_BOUNDARY_TOLERANCE = 1e-3


def gross_error_sensitivity(
    procedure: Procedure, model: Distribution, *, order: int = 1, of: Statistic | None = None
) -> Float[Array, ""]:
    """The supremum of the norm of `influence` over all points and labels; infinite if unbounded.

    For several values the norm is the Euclidean norm. At a Bayes rule the first-order influence of
    the error vanishes, and the result is 0: pass `order=2`. The supremum is found by search, to
    about four digits, and has a first derivative in the settings and the model.

    Args:
        procedure: A procedure that has estimating equations.
        model: A `GaussianMixture` or a `Contaminated`.
        order: 1 or 2, for the first-order or second-order influence.
        of: A pure function of the fit, to differentiate instead of the error rate.

    Returns:
        The supremum, a scalar.

    Example:
        >>> import jaxdiscrim as jd
        >>> model = jd.GaussianMixture([-1, 1])
        >>> print(f"{jd.gross_error_sensitivity(jd.TrimmedKMeans(2, 0.05), model, order=2):.2f}")
        8.26
    """
    check_request(order, of)
    sensitivity, status = _solve_sensitivity(*prepare_for_model(procedure, model), order, of)
    raise_if_failed(status, "gross_error_sensitivity")
    return sensitivity


@with_working_dtype
def _solve_sensitivity(
    procedure: Procedure, model: Distribution, order: int, of: Statistic | None
) -> tuple[Array, Array]:
    return _find_supremum(solve_population(procedure, model), order, of)


@functools.partial(jit, serial_if_small=True, static_argnums=(1, 2))
def _find_supremum(solution: Solution, order: int, of: Statistic | None) -> tuple[Array, Array]:
    expansion = VonMisesExpansion.from_solution(FlatStatistic.at(solution, of), order)
    detached = lax.stop_gradient(expansion)
    model = detached.quantity.solution.model
    n_codes = model.n_classes if solution.procedure.supervised else 1
    influence_norm = functools.partial(_compute_influence_norm, detached)
    indices = np.arange(count_searches(n_codes))
    maximum = select_maximum(
        run_searches(influence_norm, model, indices, _SEARCH_RADIUS, _SEARCH_CONFIG)
    )
    value = attach_surrogate_derivatives(
        _evaluate_at_maximum, maximum.value, expansion, maximum.x, maximum.code
    )
    value = jnp.where(_is_unbounded(influence_norm, model, n_codes), jnp.inf, value)
    if order == 1 and (of is None or solution.describe_integrals().has_second_derivatives):
        # Rounding error in a zero derivative would be mistaken for an unbounded influence.
        is_flat = detached.quantity.is_flat(*detached.quantity.curvature()).all()
        value = jnp.where(is_flat & (_compute_direct_effect(detached.quantity) == 0), 0, value)
    return mask_failed_result(value, expansion.status == Status.OK), expansion.status


def _compute_influence_norm(expansion: VonMisesExpansion, x: Array, code: Array) -> Array:
    values = expansion(PointMass(x, code, expansion.quantity.solution.model.n_classes))
    return abs(values[0]) if len(values) == 1 else jnp.linalg.norm(values)


def _compute_direct_effect(statistic: FlatStatistic) -> Array:
    """The effect of typical points on the statistic, with the parameters fixed."""
    solution = statistic.solution
    differentiate_statistic = functools.partial(
        solution.differentiate_toward, lambda model: statistic(solution.point, model)
    )
    return abs(jax.vmap(differentiate_statistic)(generate_test_points(solution.model))).sum()


def _is_unbounded(influence_norm: Objective, model: Distribution, n_codes: int) -> Bool[Array, ""]:
    """Whether the influence still grows beyond the search radius."""
    origin = get_clean_mixture(model).means[0]
    offsets = generate_test_points(model).x - origin
    directions = offsets / jnp.linalg.norm(offsets, axis=1, keepdims=True)
    distances = np.array([_SEARCH_RADIUS, 100 * _SEARCH_RADIUS], origin.dtype)[
        :, None, None
    ] * compute_model_extent(model)
    x = (origin + distances * directions).reshape(-1, len(origin))
    norms = jax.vmap(jax.vmap(influence_norm, (None, 0)), (0, None))(
        x, jnp.arange(n_codes, dtype=jnp.int32)
    )
    inner_max, outer_max = norms.reshape(2, -1).max(axis=1)
    return ~(outer_max <= 1.25 * inner_max)


def _evaluate_at_maximum(expansion: VonMisesExpansion, x: Array, code: Array) -> Array:
    """The maximum value, with its point constrained to move with any active boundary."""
    expansion = forbid_second_derivative(
        expansion, "gross_error_sensitivity has one derivative; take finite differences of that."
    )
    solution, x = expansion.quantity.solution, lax.stop_gradient(x)
    levels, normals = _evaluate_boundaries(solution, x, code)
    normals = lax.stop_gradient(normals)
    lengths = jnp.linalg.norm(normals, axis=1)
    is_active = (
        abs(levels) < _BOUNDARY_TOLERANCE * compute_typical_deviation(solution.model) * lengths
    )
    level_changes = jnp.where(is_active, levels - lax.stop_gradient(levels), 0)
    return _compute_influence_norm(
        expansion, x - jnp.linalg.pinv(normals * is_active[:, None]) @ level_changes, code
    )


def _evaluate_boundaries(
    solution: Solution, x: Array, code: Array
) -> tuple[Float[Array, " b"], Float[Array, "b p"]]:
    """The value and gradient at x of functions that vanish where the influence is discontinuous."""

    def evaluate_psi(x: Array) -> Array:
        return solution.evaluate_psi(solution.point, PointMass(x, code, solution.model.n_classes))

    switches = Switches.from_function(evaluate_psi, x)
    if not switches.switches:
        return jnp.ones(1, x.dtype), jnp.zeros_like(x[None])
    return switches.compute_levels(x), jax.jacfwd(switches.compute_levels)(x)
