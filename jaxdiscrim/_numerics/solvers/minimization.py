"""The minimum of a smooth convex function, with implicit derivatives."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxdiscrim._core.pytree import select_tree
from jaxdiscrim._numerics.linalg.factorizations import cholesky, invert_lower
from jaxdiscrim._numerics.solvers.roots import attach_root_derivatives

_MAX_STEP_LENGTH = 2  # As a multiple of the distance from zero, plus one.
_MAX_BFGS_STEPS, _MAX_BFGS_DISTANCE = 60, 10


class QuadraticModel(NamedTuple):
    """A function near a point, to second order."""

    value: Float[Array, ""]
    gradient: Float[Array, " m"]
    hessian: Float[Array, "m m"]


class Minimum(NamedTuple):
    """The final state of Newton's method.

    Attributes:
        factor: `factor.T @ factor` inverts the Hessian at `point`.
        flat: Whether it stopped on a plateau, where the point is not well determined.
    """

    point: Float[Array, " m"]
    factor: Float[Array, "m m"]
    converged: Bool[Array, ""]
    flat: Bool[Array, ""]
    n_iter: Int[Array, ""]


class _NewtonState(NamedTuple):
    point: Array
    value: Array
    factor: Array
    step: Array
    decrement: Array
    n_iter: Array
    flat: Array


def minimize_convex(
    expand: Callable[[Any, Array], QuadraticModel],
    problem: Any,
    start: Float[Array, " m"],
    *,
    tol: float,
    plateau_tolerance: Callable[[Array], Array],
    max_iter: int,
) -> Minimum:
    """The minimum of `expand(problem, point).value`, differentiable in the pytree `problem`.

    It stops when the predicted decrease of the next step is less than `tol`. On a plateau,
    where convergence is not quadratic, it stops at the looser tolerance `plateau_tolerance(point)`.
    """
    constant_problem, eps = lax.stop_gradient(problem), np.finfo(start.dtype).eps

    def run_iteration(state: _NewtonState) -> _NewtonState:
        point = state.point + state.step
        value, gradient, hessian = expand(constant_problem, point)
        factor = _compute_inverse_factor(hessian)
        step = -(factor @ gradient) @ factor
        max_step_length = _MAX_STEP_LENGTH * (1 + jnp.linalg.norm(point))
        clipped = step * jnp.minimum(1, max_step_length / jnp.linalg.norm(step))
        accepted = _NewtonState(point, value, factor, clipped, -gradient @ clipped, *state[5:])
        backtracked = state._replace(step=state.step / 4, decrement=state.decrement / 4)
        is_better = (value <= state.value + 16 * eps * abs(value)) & jnp.isfinite(step).all()
        new_state = select_tree(is_better | (state.n_iter == 0), accepted, backtracked)
        is_slow = new_state.decrement > state.decrement / 10
        is_flat = is_slow & (new_state.decrement < plateau_tolerance(new_state.point))
        return new_state._replace(n_iter=state.n_iter + 1, flat=is_flat)

    def is_unfinished(state: _NewtonState) -> Array:
        return (state.decrement > tol) & ~state.flat & (state.n_iter < max_iter)

    start, infinity = lax.stop_gradient(start), jnp.array(np.inf, start.dtype)
    identity = jnp.eye(len(start), dtype=start.dtype)
    initial_state = _NewtonState(
        start, infinity, identity, jnp.zeros_like(start), infinity, jnp.int32(0), jnp.bool_(False)
    )
    final_state = lax.while_loop(is_unfinished, run_iteration, initial_state)
    is_within_tolerance = final_state.decrement <= tol
    point = attach_root_derivatives(
        lambda point, problem: expand(problem, point).gradient,
        final_state.point + is_within_tolerance * final_state.step,
        final_state.factor.T @ final_state.factor,
        problem,
    )
    return Minimum(
        point,
        final_state.factor,
        is_within_tolerance | final_state.flat,
        final_state.flat,
        final_state.n_iter,
    )


def run_bfgs(
    value_and_gradient: Callable[[Array], tuple[Array, Array]],
    start: Float[Array, " m"],
    inverse: Float[Array, "m m"],
    tol: float,
) -> Float[Array, " m"]:
    """A starting point for `minimize_convex`, by BFGS from the inverse Hessian estimate `inverse`.

    The result has no derivative, and may be far from the minimum. `optax.lbfgs` takes no such
    estimate, and makes a wide logistic fit about 1.4 times slower.
    """

    def run_iteration(state: tuple[Array, ...]) -> tuple[Array, ...]:
        point, value, gradient, inverse, step, step_count = state
        new_value, new_gradient = value_and_gradient(point + step)
        gradient_change = new_gradient - gradient
        curvature, inverse_times_change = step @ gradient_change, inverse @ gradient_change
        # The initial estimate is too small in most directions, so the first steps rescale it.
        scale = jnp.where(
            step_count < 3, jnp.clip(curvature / (gradient_change @ inverse_times_change), 1, 4), 1
        )
        correction = (
            1 + scale * gradient_change @ inverse_times_change / curvature
        ) * step / 2 - scale * inverse_times_change
        updated_inverse = (
            scale * inverse
            + (jnp.outer(correction, step) + jnp.outer(step, correction)) / curvature
        )
        inverse = jnp.where(curvature > 0, updated_inverse, inverse)
        accepted = point + step, new_value, new_gradient, inverse, -inverse @ new_gradient
        backtracked = point, value, gradient, inverse, step / 4
        # A minimum may not exist, and only Newton's method has a stopping criterion for that case.
        is_far = abs(point + step).max() > _MAX_BFGS_DISTANCE
        step_count = jnp.where(is_far & (new_value < value), _MAX_BFGS_STEPS, step_count + 1)
        return *select_tree((new_value < value) & ~is_far, accepted, backtracked), step_count

    def is_unfinished(state: tuple[Array, ...]) -> Array:
        _, _, gradient, _, step, step_count = state
        return (step_count == 0) | ((-gradient @ step > tol / 10) & (step_count < _MAX_BFGS_STEPS))

    start, inverse = lax.stop_gradient((start, inverse))
    zeros, infinity = jnp.zeros_like(start), jnp.array(np.inf, start.dtype)
    initial_state: tuple[Array, ...] = start, infinity, zeros, inverse, zeros, jnp.int32(0)
    return lax.while_loop(is_unfinished, run_iteration, initial_state)[0]


def _compute_inverse_factor(hessian: Float[Array, "m m"]) -> Float[Array, "m m"]:
    """Damping restores the definiteness that a nearly singular Hessian can lose to rounding."""
    eps, diagonal = np.finfo(hessian.dtype).eps, hessian.diagonal()
    return invert_lower(cholesky(hessian + jnp.diag(8 * eps * diagonal + eps**2)))
