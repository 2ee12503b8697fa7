"""The von Mises expansion of a statistic of a population fit under point contamination.

With G the equations and Q the statistic, both functions of the parameters t and the fraction e, let
L = Q - (dQ/dt) J^-1 G. Along the root L equals Q, and it is stationary in t at the clean model. So
the first derivative of Q is L_e, and the second is L_tt(t', t') + 2 L_te t' + L_ee. No second
derivative of the root is needed, and nothing is solved point by point.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float

from jaxdiscrim._analysis.statistics import Statistic, get_rule_parameters, is_location_rule
from jaxdiscrim._core.pytree import Pytree, static
from jaxdiscrim._core.status import Status, find_first_failure
from jaxdiscrim._data.costs import CostMatrix
from jaxdiscrim._distributions.base import Distribution
from jaxdiscrim._distributions.models.qmc_samples import (
    compute_typical_deviation,
    generate_test_points,
    get_clean_mixture,
)
from jaxdiscrim._distributions.point_mass import PointContamination, PointMass
from jaxdiscrim._execution.compilation import jit
from jaxdiscrim._fitting.population import Solution
from jaxdiscrim._metrics.misclassification import Matching, compute_matched_error, match_clusters
from jaxdiscrim._numerics.solvers.roots import Vector

_QMC_TOLERANCE = 0.02


class FlatStatistic(Pytree):
    """A function of the fit as a flat vector; by default, the error with the clean matching."""

    solution: Solution
    matching: Matching
    of: Statistic | None = static()
    costs: CostMatrix | None = None

    @classmethod
    def at(cls, solution: Solution, of: Statistic | None) -> "FlatStatistic":
        rule = solution.procedure.rule(solution.params)
        if of is None and is_location_rule(rule):
            of = get_rule_parameters
        if of is not None:
            return cls(solution, jnp.zeros(0, jnp.int32), of)
        return cls(solution, match_clusters(rule, solution.model), of)

    def tree(self, point: Vector, distribution: Distribution) -> Any:
        procedure, params = self.solution.procedure, self.solution.unflatten(point)
        if self.of is None:
            return compute_matched_error(
                procedure.rule(params), self.solution.model, self.matching, self.costs
            )
        values = self.of(procedure.report(params, distribution))
        leaves = jax.tree.leaves(values)
        if not leaves or not all(jnp.issubdtype(jnp.result_type(v), jnp.floating) for v in leaves):
            raise TypeError(f"`of` must return floats, as fit.centers does, got {values!r}.")
        return values

    def __call__(self, point: Vector, distribution: Distribution) -> Float[Array, " q"]:
        return _evaluate_flat(self, point, distribution)

    def unflatten(self, values: Float[Array, " q"]) -> Any:
        return ravel_pytree(self.tree(self.solution.point, self.solution.model))[1](values)

    def slopes(self) -> Float[Array, "q n"]:
        return jax.jacfwd(self)(self.solution.point, self.solution.model)

    def curvature(self) -> tuple[Float[Array, "q n n"], Float[Array, "q n"]]:
        """The Hessian and the Jacobian in the parameters."""
        compute_derivatives = jax.jacfwd(
            lambda *arguments: (jax.jacrev(self)(*arguments),) * 2, has_aux=True
        )
        return compute_derivatives(self.solution.point, self.solution.model)

    def is_flat(self, hessian: Array, jacobian: Array) -> Bool[Array, " q"]:
        """Whether the first-order influence is rounding error relative to the second-order one."""
        parameter_influences = jax.vmap(self.solution.compute_parameter_influence)(
            generate_test_points(self.solution.model)
        )
        first_order = abs(jacobian @ parameter_influences.T).sum(axis=-1)
        second_order = abs(
            (parameter_influences @ hessian * parameter_influences).sum(axis=-1)
        ).sum(axis=-1)
        return first_order <= estimate_root_tolerance(self.solution) * second_order


@jit
def _evaluate_flat(statistic: FlatStatistic, point: Vector, distribution: Distribution) -> Array:
    return ravel_pytree(statistic.tree(point, distribution))[0]


class VonMisesExpansion(Pytree):
    """The terms of the influence that do not depend on the point.

    Attributes:
        multipliers: -(dQ/dt) J^-1.
        hessian: L_tt, for the second order.
    """

    quantity: FlatStatistic
    multipliers: Float[Array, "q n"]
    hessian: Float[Array, "q n n"] | None
    status: Array

    @classmethod
    def from_solution(cls, statistic: FlatStatistic, order: int) -> "VonMisesExpansion":
        solution = statistic.solution
        if order == 2 and not solution.describe_integrals().has_second_derivatives:
            # The Hessian of the equations is unavailable, but cancels if the Jacobian of Q is zero.
            hessian, jacobian = statistic.curvature()
            is_flat = statistic.is_flat(hessian, jacobian).all()
            status = find_first_failure(solution.status, (is_flat, Status.UNSUPPORTED))
            return cls(statistic, jnp.zeros_like(jacobian), hessian, status)
        first_order = cls(statistic, -statistic.slopes() @ solution.inverse, None, solution.status)
        if order == 1:
            return first_order
        hessian, _ = jax.hessian(first_order.evaluate_lagrangian, has_aux=True)(
            solution.point, solution.model
        )
        return first_order.copy_with(hessian=hessian)

    def evaluate_lagrangian(
        self, point: Vector, distribution: Distribution
    ) -> tuple[Array, Vector]:
        """L, and the equations within it."""
        residuals = self.quantity.solution.residuals(point, distribution)
        return self.quantity(point, distribution) + self.multipliers @ residuals, residuals

    def __call__(self, point_mass: PointMass) -> Float[Array, " q"]:
        """The influence of one point."""
        solution = self.quantity.solution
        zero = jnp.zeros((), point_mass.x.dtype)

        def compute_epsilon_derivatives(
            point: Vector, epsilon: Array
        ) -> tuple[Float[Array, " q"], Vector]:
            def evaluate_contaminated(epsilon: Array) -> tuple[Array, Vector]:
                return self.evaluate_lagrangian(
                    point,
                    PointContamination(solution.model, point_mass, epsilon, self.hessian is None),
                )

            return jax.jvp(evaluate_contaminated, (epsilon,), (zero + 1,))[1]

        if self.hessian is None:
            return compute_epsilon_derivatives(solution.point, zero)[0]
        # In reverse mode, the model's integrals are differentiated once for all points.
        (cross, direct), psi = jax.jacrev(compute_epsilon_derivatives, (0, 1), has_aux=True)(
            solution.point, zero
        )
        parameter_influence = -solution.inverse @ psi
        return (self.hessian @ parameter_influence + 2 * cross) @ parameter_influence + direct


def estimate_root_tolerance(solution: Solution) -> Array:
    """How far, in standard deviations, rounding or quasi-Monte Carlo may have moved the root."""
    eps = jnp.finfo(solution.point.dtype).eps
    relative_offset = abs(
        get_clean_mixture(solution.model).means
    ).max() / compute_typical_deviation(solution.model)
    return 8 * eps * relative_offset + (
        eps**0.4 if solution.describe_integrals().is_exact else _QMC_TOLERANCE
    )
