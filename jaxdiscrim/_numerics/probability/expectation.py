"""The mean of a piecewise smooth function of a normal vector."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdiscrim._core.status import mask_failed_result
from jaxdiscrim._execution.blocks import choose_block_rows
from jaxdiscrim._execution.custom_jvp import forbid_second_derivative
from jaxdiscrim._numerics.linalg.factorizations import eigh
from jaxdiscrim._numerics.probability import polar
from jaxdiscrim._numerics.probability.quadrature import (
    MAX_LATTICE_DIMENSIONS,
    make_polynomial_rule,
    make_smooth_rule,
)
from jaxdiscrim._numerics.probability.switches import Switches

type Function = Callable[[Float[Array, " p"]], Any]

_MAX_NODES = 2**21
_MIN_RAY_COUNTS = {1: 2, 2: 256}, 1024  # By the number of scores, and for more.
_GRID_POINT_COUNTS = {1: 256}, 48
_MAX_BREAKPOINTS = {1: 48}, 16
_LINE_ORIGIN = 0.012345  # Off the mean, where symmetric functions have their kinks.
_NO_SECOND_DERIVATIVE = (
    "An integrand that jumps in several scores has no accurate second derivative; write it with "
    "`integrate_cells`, or take finite differences with steps near 0.01."
)


def count_scores(switches: Switches, n_features: int, along: Float[Array, "p m"] | None) -> int:
    """The number of directions in which the function is not a polynomial."""
    if along is not None:
        return min(along.shape[1], n_features)
    return 0 if switches.is_polynomial and not switches.switches else n_features


def is_exact_expectation(switches: Switches, n_scores: int) -> bool:
    """Whether the rule converges exponentially, rather than as quasi-Monte Carlo does."""
    return n_scores <= (1 if switches.switches else MAX_LATTICE_DIMENSIONS)


def compute_normal_expectation(
    function: Function,
    mean: Float[Array, " p"],
    factor: Float[Array, "p p"],
    along: Float[Array, "p m"] | None,
) -> Any:
    """E function(x), for a function of `x @ along` times a polynomial of degree 5 or less.

    A fine rule covers the few directions that the scores depend on, and a coarse rule the rest.
    """
    p, switches = len(mean), Switches.from_function(function, mean)
    n_scores = count_scores(switches, p, along)
    if along is not None and n_scores < p:
        # Fixed axes are valid for derivatives too: each raises the polynomial's degree by one.
        scores = jax.lax.stop_gradient(factor.T @ along)
        scores /= jnp.maximum(abs(scores).max(axis=0), jnp.finfo(scores.dtype).tiny)
        factor = factor @ eigh(-scores @ scores.T)[1]
    coarse, coarse_weights = (
        jnp.asarray(part, mean.dtype) for part in make_polynomial_rule(p - n_scores)
    )
    base_points, axes = mean + coarse @ factor[:, n_scores:].T, factor[:, :n_scores]
    if switches.switches:
        return _integrate_piecewise(function, switches, base_points, coarse_weights, axes)
    fine, fine_weights = make_smooth_rule(n_scores, mean.dtype)
    _require_node_count(len(fine) * len(coarse) * max(p / 64, 1), n_scores, p)

    def sum_shifted(offset: Array) -> Any:
        return _sum_weighted(coarse_weights, jax.vmap(function)(base_points + offset))

    return _sum_in_blocks(sum_shifted, fine @ axes.T, fine_weights, len(coarse) * 4 * p)


def _integrate_piecewise(
    function: Function,
    switches: Switches,
    base_points: Float[Array, "n p"],
    base_weights: Float[Array, " n"],
    axes: Float[Array, "p d"],
) -> Any:
    """Integrate along rays in the span of `axes`, between the roots of the switches' levels."""
    (p, d), dtype, is_jump = axes.shape, axes.dtype, switches.is_jump
    ray_count, grid_count, max_count = (
        by_dimension.get(d, default)
        for by_dimension, default in (_MIN_RAY_COUNTS, _GRID_POINT_COUNTS, _MAX_BREAKPOINTS)
    )
    max_count = min(max_count, 3 * len(is_jump))
    directions, weights = (jnp.asarray(a, dtype) for a in polar.make_direction_rule(d, ray_count))
    node_count = (max_count + polar.RADIAL_PANEL_COUNT) * polar.RADIAL_NODE_COUNT
    _require_node_count(len(directions) * len(base_points) * node_count, d, p)
    grid = jnp.asarray(polar.get_max_radius(d) * np.linspace(0, 1, grid_count) ** 2, dtype)
    origin = jnp.full(1, _LINE_ORIGIN, dtype)
    if d > 1:
        origin = polar.choose_origin(
            lambda z: switches.compute_levels(base_points[0] + axes @ z)[is_jump], d, dtype
        )

    def integrate_ray(ray: tuple[Array, Array]) -> Any:
        base_point, direction = ray
        start, step = base_point + axes @ origin, axes @ direction
        roots, is_complete = polar.find_sign_changes(
            lambda t: switches.compute_levels(start + t * step), grid, max_count
        )
        if d > 1 and is_jump.any():
            roots = forbid_second_derivative(roots, _NO_SECOND_DERIVATIVE)
        t, radial_weights = polar.make_radial_rule(roots, origin, direction)
        values = jax.vmap(function)(start + t[:, None] * step)
        return _sum_weighted(mask_failed_result(radial_weights, is_complete), values)

    rays = jnp.repeat(base_points, len(directions), 0), jnp.tile(directions, (len(base_points), 1))
    ray_weights = jnp.outer(base_weights, weights).ravel()
    return _sum_in_blocks(integrate_ray, rays, ray_weights, node_count * (4 * p + p * p))


def _sum_in_blocks(
    function: Callable[[Any], Any], items: Any, weights: Float[Array, " n"], entries_each: int
) -> Any:
    """The weighted sum of `function` over the items, in bounded memory under `grad` too."""

    @jax.checkpoint
    def sum_block(block: tuple[Any, Array]) -> Any:
        return _sum_weighted(block[1], jax.vmap(function)(block[0]))

    count = len(weights)
    n_blocks = min(-(-count * entries_each // choose_block_rows(1)), count)
    if n_blocks == 1:
        return sum_block((items, weights))
    indices = np.arange(count + -count % n_blocks).reshape(n_blocks, -1)
    blocks = jax.tree.map(lambda leaf: leaf[indices.clip(max=count - 1)], (items, weights))
    sums = jax.lax.map(sum_block, (blocks[0], blocks[1] * (indices < count)))
    return jax.tree.map(lambda value: value.sum(axis=0), sums)


def _sum_weighted(weights: Float[Array, " n"], values: Any) -> Any:
    return jax.tree.map(lambda value: jnp.tensordot(weights, value, 1), values)


def _require_node_count(node_count: float, n_scores: int, n_features: int) -> None:
    if node_count > _MAX_NODES:
        raise ValueError(
            f"An expectation over {n_scores} scores and {n_features} features needs more than the "
            f"limit of {_MAX_NODES} nodes; use fewer features, or `simulate`."
        )
