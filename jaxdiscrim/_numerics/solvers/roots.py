"""Scale-invariant Newton's method, and the derivatives of the root that it finds."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxdiscrim._core.pytree import select_tree
from jaxdiscrim._numerics.linalg.factorizations import invert_matrix

Vector = Float[Array, " n"]
Matrix = Float[Array, "n n"]
Residuals = Callable[[Vector, Any], Vector]

_MAX_ITERATIONS = 80
_MIN_STEP_LENGTH = 2.0**-7


class Root(NamedTuple):
    """The state of Newton's method.

    Attributes:
        point: The best point so far.
        inverse: The inverse of the Jacobian at `point`.
        step: The full Newton step from `point`.
        residual_norm: The norm of the residuals, each divided by the scale of its equation.
        condition: A scale-invariant condition number of the Jacobian; at least 1.
        is_finite: Whether any residuals so far were finite.
    """

    point: Vector
    jacobian: Matrix
    inverse: Matrix
    step: Vector
    residual_norm: Float[Array, ""]
    condition: Float[Array, ""]
    is_finite: Bool[Array, ""]

    def compute_sensitivity(self) -> Float[Array, ""]:
        """About one over the relative change of its entries that makes the Jacobian singular.

        It is the spectral radius of |inverse| |Jacobian| (Bauer, 1963), by power iteration.
        """

        def multiply_vector(vector: Vector, _: None) -> tuple[Vector, Array]:
            product = abs(self.inverse) @ (abs(self.jacobian) @ vector)
            return product / product.sum(), product.sum()

        return lax.scan(multiply_vector, abs(self.inverse).sum(axis=1), length=12)[1][-1]

    @property
    def is_found(self) -> Bool[Array, ""]:
        return self.residual_norm <= _get_tolerance(self.point)

    @property
    def is_regular(self) -> Bool[Array, ""]:
        return self.condition <= 0.25 / _get_tolerance(self.point)


def compute_condition(matrix: Matrix, inverse: Matrix) -> Float[Array, ""]:
    """Compute a condition number that is at least 1, and invariant to a change of units."""
    return abs(inverse * matrix.T).sum() / len(matrix)


def find_root(residuals: Callable[[Vector], Vector], start: Vector, sizes: Vector) -> Root:
    """Damped Newton steps down to rounding error. `sizes` gives the scale of each equation."""
    eps, tolerance = jnp.finfo(start.dtype).eps, _get_tolerance(start)

    def evaluate_point(point: Vector) -> Root:
        jacobian, values = jax.jacfwd(lambda x: (residuals(x),) * 2, has_aux=True)(point)
        # Far from zero, the rounding of the point itself sets how small a residual can get.
        scales = sizes + 64 * eps / tolerance * abs(jacobian) @ abs(point)
        scales = jnp.where(scales > 0, scales, 1)
        inverse = invert_matrix(jacobian / scales[:, None])[0] / scales
        condition = compute_condition(jacobian, inverse)
        norm, is_finite = jnp.linalg.norm(values / scales), jnp.isfinite(values).all()
        return Root(point, jacobian, inverse, inverse @ values, norm, condition, is_finite)

    def run_iteration(state: tuple[Root, Array, Array]) -> tuple[Root, Array, Array]:
        best, step_length, remaining_iterations = state
        trial = evaluate_point(best.point - step_length * best.step)
        # Backtracking alone never crosses a kink, so a short step may increase the residual norm.
        allowance = jnp.where(
            step_length > 0.25, 0, jnp.where(step_length > _MIN_STEP_LENGTH, 0.1, jnp.inf)
        )
        is_accepted = trial.residual_norm < best.residual_norm + allowance
        is_improving = (trial.residual_norm < best.residual_norm / 4) & (
            trial.residual_norm > 64 * eps
        )
        is_finite = best.is_finite | trial.is_finite
        best = select_tree(is_accepted, trial, best)._replace(is_finite=is_finite)
        step_length = jnp.where(is_accepted, 1, step_length / 2)
        is_finished = (best.is_found & ~is_improving) | (step_length < _MIN_STEP_LENGTH)
        return best, step_length, jnp.where(is_finished, 0, remaining_iterations - 1)

    one = jnp.ones((), start.dtype)
    zeros = jnp.outer(start, start) * 0
    initial_root = Root(start, zeros, zeros, zeros[0], one * jnp.inf, one, jnp.bool_(False))
    state = initial_root, one, jnp.int32(_MAX_ITERATIONS)
    return lax.while_loop(lambda state: state[2] > 0, run_iteration, state)[0]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def attach_root_derivatives(
    residuals: Residuals, point: Vector, inverse: Matrix, args: Any
) -> Vector:
    """`point`, with the derivatives, of every order, of the root of `residuals(., args)`."""
    return point


@attach_root_derivatives.defjvp
def _differentiate_root(
    residuals: Residuals, primals: tuple, tangents: tuple
) -> tuple[Vector, Vector]:
    _, inverse, args = primals
    point = attach_root_derivatives(residuals, *primals)
    _, residual_tangent = jax.jvp(functools.partial(residuals, point), (args,), (tangents[2],))
    return point, -attach_inverse_derivatives(residuals, point, inverse, args) @ residual_tangent


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def attach_inverse_derivatives(
    residuals: Residuals, point: Vector, inverse: Matrix, args: Any
) -> Matrix:
    """`inverse`, with the derivatives of the inverse Jacobian of `residuals` at `point`."""
    return inverse


@attach_inverse_derivatives.defjvp
def _differentiate_inverse(
    residuals: Residuals, primals: tuple, tangents: tuple
) -> tuple[Matrix, Matrix]:
    inverse = attach_inverse_derivatives(residuals, *primals)
    _, jacobian_tangent = jax.jvp(jax.jacfwd(residuals), primals[::2], tangents[::2])
    return inverse, -inverse @ jacobian_tangent @ inverse


def _get_tolerance(point: Vector) -> float:
    return float(jnp.finfo(point.dtype).eps) ** 0.55
