"""The standard normal mass of a region of the plane, from its mass along parallel lines."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxdiscrim._numerics.probability.normal import compute_normal_density, compute_normal_tail

# Slices are taken in this frame, so that a model's axes are not parallel to them.
FRAME = np.array(
    [[0.8253356149096783, -0.5646424733950354], [0.5646424733950354, 0.8253356149096783]]
)

_HALF_WIDTH = 6.4  # Standard deviations, beyond which lies less than 2e-10.
_PANEL_COUNT = 256
_ROUND_COUNT = 9
_BOOLE_WEIGHTS = np.array([7, 32, 12, 32, 7]) / 90
_FOURTH_DIFFERENCE = np.array([1, -4, 6, -4, 1])
_GRID_POINT_COUNT = 512
_MAX_CROSSINGS = 8
_BISECTION_COUNT = 24


def integrate_slices(
    compute_slice_mass: Callable[[Array], Array], breakpoints: Float[Array, " l"]
) -> Array:
    """E compute_slice_mass(Z), for a function with kinks and jumps at unknown locations.

    Each round splits in four the quarter of the panels with the largest error estimate, and accepts
    the rest. A feature narrower than 0.0125 is detected only if it covers one of `breakpoints`.
    """
    dtype = breakpoints.dtype
    grid = np.linspace(-_HALF_WIDTH, _HALF_WIDTH, _PANEL_COUNT + 1 - len(breakpoints), dtype=dtype)
    edges = jnp.sort(jnp.concatenate([grid, jnp.clip(breakpoints, -_HALF_WIDTH, _HALF_WIDTH)]))

    def refine_panels(panels: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], tuple]:
        starts, widths = panels
        nodes = starts + np.linspace(0, 1, 5, dtype=dtype)[:, None] * widths
        heights = widths * compute_normal_density(nodes) * jnp.vectorize(compute_slice_mass)(nodes)
        areas = _BOOLE_WEIGHTS.astype(dtype) @ heights
        split_indices = lax.top_k(
            abs(_FOURTH_DIFFERENCE.astype(dtype) @ heights), _PANEL_COUNT // 4
        )[1]
        subpanels = nodes[:4, split_indices].ravel(), jnp.tile(widths[split_indices] / 4, 4)
        return subpanels, (areas.sum(), areas[split_indices].sum())

    _, (totals, split_areas) = lax.scan(
        refine_panels, (edges[:-1], jnp.diff(edges)), length=_ROUND_COUNT
    )
    return (totals - split_areas).sum() + split_areas[-1]


def compute_mass_by_bisection(
    predicate: Callable[[Array], Bool[Array, " n"]], dtype: np.dtype
) -> Array:
    """P(predicate(Z)) on the line. NaN if `predicate` changes more than eight times."""
    grid_points = jnp.linspace(-_HALF_WIDTH, _HALF_WIDTH, _GRID_POINT_COUNT, dtype=dtype)
    states = predicate(grid_points)
    is_crossing = states[1:] != states[:-1]
    counts = jnp.cumsum(is_crossing, dtype=jnp.int32)
    ranks = jnp.arange(_MAX_CROSSINGS, dtype=jnp.int32)
    crossing_indices = jnp.minimum((counts <= ranks[:, None]).sum(axis=1), _GRID_POINT_COUNT - 2)

    def bisect_interval(left: Array, step: Array) -> tuple[Array, None]:
        return jnp.where(
            predicate(left + step) == states[crossing_indices], left + step, left
        ), None

    steps = (grid_points[1] - grid_points[0]) * (0.5 ** np.arange(1, _BISECTION_COUNT + 1)).astype(
        dtype
    )
    tails = compute_normal_tail(
        lax.scan(bisect_interval, grid_points[crossing_indices], steps)[0]
    ) * (ranks < counts[-1])
    mass = states[0] + jnp.where(states[crossing_indices], -tails, tails).sum()
    return jnp.where(counts[-1] > _MAX_CROSSINGS, jnp.nan, mass)
