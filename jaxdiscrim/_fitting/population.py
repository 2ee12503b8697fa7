"""Solving a procedure's equations on a model, and linearising them at the solution."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, Protocol, Self

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int

from jaxdiscrim._core.pytree import Pytree
from jaxdiscrim._core.status import Status, find_first_failure, mask_failed_result
from jaxdiscrim._distributions.base import Distribution
from jaxdiscrim._distributions.models.qmc_samples import generate_test_points, get_clean_mixture
from jaxdiscrim._distributions.point_mass import PointContamination, PointMass
from jaxdiscrim._execution.compilation import jit
from jaxdiscrim._execution.precision import with_working_dtype
from jaxdiscrim._fitting.boundaries import Boundaries, find_boundaries
from jaxdiscrim._fitting.fit import Fit
from jaxdiscrim._numerics.solvers.roots import (
    Vector,
    attach_inverse_derivatives,
    attach_root_derivatives,
    find_root,
)
from jaxdiscrim._rules.base import Rule

_MAX_PARAMETERS = 4096
_MAX_RAY_SENSITIVITY = 50


class SupportsEquations(Protocol):
    """The methods of `Procedure` that a population fit calls."""

    supervised: ClassVar[bool]

    def prepare(self, distribution: Distribution) -> Self: ...
    def status(self, distribution: Distribution) -> Int[Array, ""]: ...
    def approximate(self, model: Distribution) -> Any: ...
    def equations(self, params: Any, distribution: Distribution) -> Any: ...
    def rule(self, params: Any) -> Rule: ...
    def report(self, params: Any, distribution: Distribution) -> Fit: ...


class Problem(Pytree):
    """A prepared procedure's equations on a model, as a function of one flat vector.

    Attributes:
        template: Any parameters of the right shapes.
    """

    procedure: SupportsEquations
    model: Distribution
    template: Any

    def unflatten(self, point: Vector) -> Any:
        return ravel_pytree(self.template)[1](point)

    def residuals(self, point: Vector, distribution: Distribution) -> Vector:
        values = ravel_pytree(self.procedure.equations(self.unflatten(point), distribution))[0]
        if values.shape != point.shape:
            raise ValueError(
                f"{type(self.procedure).__name__}.equations gives {len(values)} residuals for "
                f"{len(point)} parameters; return one per parameter."
            )
        return values

    def differentiate_toward(
        self, function: Callable[[Distribution], Any], towards: PointMass
    ) -> Any:
        """The derivative of `function(model)` in the mass of a contamination at `towards`."""
        zero = jnp.zeros((), towards.x.dtype)
        return jax.jvp(
            lambda e: function(PointContamination(self.model, towards, e)), (zero,), (zero + 1,)
        )[1]

    def evaluate_psi(self, point: Vector, towards: PointMass) -> Vector:
        """One observation's contribution to the equations: the psi function of an M-estimator."""
        return self.differentiate_toward(lambda model: self.residuals(point, model), towards)

    def describe_integrals(self) -> Boundaries:
        """Record the integrals of the equations abstractly. Only the flags may be used."""
        records: list[Boundaries] = []

        def record_integrals(problem: Problem) -> None:
            equations = functools.partial(problem.procedure.equations, problem.template)
            records.append(find_boundaries(equations, problem.model))

        jax.eval_shape(record_integrals, Problem(self.procedure, self.model, self.template))
        return records[0]

    def sizes(self, point: Vector) -> Vector:
        """The magnitude of a typical observation's contribution to each equation."""
        return abs(
            jax.vmap(self.evaluate_psi, (None, 0))(point, generate_test_points(self.model))
        ).mean(axis=0)


class Solution(Problem):
    """The root, and the inverse Jacobian there. Both are differentiable in the other fields.

    Attributes:
        is_root: Whether the equations are solved, though perhaps not uniquely.
    """

    point: Vector
    inverse: Float[Array, "n n"]
    status: Int[Array, ""]
    is_root: Bool[Array, ""]

    @property
    def params(self) -> Any:
        return self.unflatten(self.point)

    def compute_parameter_influence(self, towards: PointMass) -> Vector:
        """The first-order influence of a point on the flat parameters."""
        return -self.inverse @ self.evaluate_psi(self.point, towards)


def prepare_for_model[P: SupportsEquations, D: Distribution](procedure: P, model: D) -> tuple[P, D]:
    """The procedure with its settings checked against a model; and the model without its names."""
    if not isinstance(model, Distribution):
        raise TypeError(
            f"model must be a Model, such as a GaussianMixture, got {type(model).__name__}. "
            "For data use `empirical_influence` or `standard_errors`."
        )
    get_clean_mixture(model)
    return procedure.prepare(model), model.anonymous()


@with_working_dtype
def fit_population(procedure: SupportsEquations, model: Distribution) -> Any:
    return _report_solution(solve_population(procedure, model))


@functools.partial(jit, serial_if_small=True)
def solve_population(procedure: SupportsEquations, model: Distribution) -> Solution:
    """Refine the procedure's approximation by Newton's method, and check the root."""
    fixed_procedure, fixed_model = jax.lax.stop_gradient((procedure, model))
    template = fixed_procedure.approximate(fixed_model)
    fixed = Problem(fixed_procedure, fixed_model, template)
    start = ravel_pytree(template)[0].astype(get_clean_mixture(model).means.dtype)
    if len(start) > _MAX_PARAMETERS:
        raise ValueError(
            f"A population fit takes at most {_MAX_PARAMETERS} parameters, but "
            f"{type(procedure).__name__} has {len(start)} here; use fewer features, or `simulate`."
        )
    root = find_root(lambda point: fixed.residuals(point, fixed_model), start, fixed.sizes(start))
    is_regular = root.is_regular
    if model.n_features > 2 and not fixed.describe_integrals().has_second_derivatives:
        # The error of the rays would make a singular Jacobian look regular.
        is_regular &= root.compute_sensitivity() < _MAX_RAY_SENSITIVITY

    problem = Problem(procedure, model, template)
    point = attach_root_derivatives(_compute_residuals, root.point, root.inverse, problem)
    inverse = attach_inverse_derivatives(_compute_residuals, point, root.inverse, problem)
    codes = fixed_model.status(), fixed_procedure.status(fixed_model)
    status = find_first_failure(
        *codes,
        (get_clean_mixture(fixed_model).is_resolved(), Status.PRECISION_LOST),
        (root.is_finite, Status.NOT_INTEGRABLE),
        (is_regular, Status.SINGULAR),
        (root.is_found, Status.NO_ROOT),
    )
    is_root = (status == Status.OK) | ((status == Status.SINGULAR) & root.is_found)
    return Solution(procedure, model, template, point, inverse, status, is_root)


def _compute_residuals(point: Vector, problem: Problem) -> Vector:
    return problem.residuals(point, problem.model)


@jit
def _report_solution(solution: Solution) -> Any:
    fit = solution.procedure.report(solution.params, solution.model)
    status = find_first_failure(solution.status, fit.status)
    return mask_failed_result(fit, status == Status.OK).copy_with(status=status)
