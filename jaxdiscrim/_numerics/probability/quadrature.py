"""Nodes and weights for integrals over an interval, and under the standard normal distribution."""

import functools

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdiscrim._numerics.probability.normal import (
    compute_normal_quantile,
)
from jaxdiscrim._numerics.probability.sobol import generate_sobol_points

NodesAndWeights = tuple[np.ndarray, np.ndarray]

# The step and the radius of the trapezoid rule, by the number of dimensions.
_LATTICES = {0: (1.0, 0.0), 1: (0.1, 12.0), 2: (0.2, 7.5), 3: (0.35, 6.5)}
MAX_LATTICE_DIMENSIONS = max(_LATTICES)
_SOBOL_POINT_COUNT = 2**13


def make_legendre_rule(lower: Array, upper: Array, n_nodes: int) -> tuple[Array, Array]:
    """Gauss-Legendre nodes and weights on each interval, along a new last axis."""
    nodes, weights = np.asarray(np.polynomial.legendre.leggauss(n_nodes), lower.dtype)
    half = (upper - lower)[..., None] / 2
    return lower[..., None] + half * (nodes + 1), half * weights


def generate_sobol_normals(n_features: int, n_points: int, dtype: np.dtype) -> Float[Array, "p n"]:
    """Low-discrepancy standard normal points, one per column."""
    return compute_normal_quantile(generate_sobol_points(n_features, n_points, dtype))


def make_smooth_rule(
    n_features: int, dtype: np.dtype
) -> tuple[Float[Array, "n p"], Float[Array, " n"]]:
    """For any smooth function: the trapezoid rule up to three dimensions, then Sobol points."""
    if n_features in _LATTICES:
        nodes, weights = _make_lattice_rule(n_features)
        return jnp.asarray(nodes, dtype), jnp.asarray(weights, dtype)
    points = generate_sobol_normals(n_features, _SOBOL_POINT_COUNT, dtype)
    cholesky_factor = jnp.linalg.cholesky(points @ points.T / _SOBOL_POINT_COUNT)
    points = jnp.linalg.solve(cholesky_factor, points).T  # Now exact for the first two moments.
    return jnp.concatenate([points, -points]), jnp.full(
        2 * _SOBOL_POINT_COUNT, 0.5 / _SOBOL_POINT_COUNT, dtype
    )


@functools.cache
def make_polynomial_rule(n_features: int) -> NodesAndWeights:
    """Stroud's 2 p^2 + 1 points, which are exact for polynomials up to degree 5."""
    p, axes = n_features, np.eye(n_features)
    i, j = np.triu_indices(p, 1)
    half = np.concatenate([axes, (axes[i] + axes[j]) / 2**0.5, (axes[i] - axes[j]) / 2**0.5])
    nodes = np.concatenate([np.zeros((1, p)), half, -half]) * (p + 2) ** 0.5
    weights = np.r_[np.full(p, (4 - p) / 2), np.ones(2 * len(i))] / (p + 2) ** 2
    return nodes, np.r_[2 / (p + 2), weights, weights]


@functools.cache
def _make_lattice_rule(n_features: int) -> NodesAndWeights:
    step, radius = _LATTICES[n_features]
    nodes_per_axis = 2 * int(radius / step) + 1
    counts = (
        np.indices((nodes_per_axis,) * n_features).reshape(n_features, nodes_per_axis**n_features).T
    )
    nodes = step * (counts - nodes_per_axis // 2)
    nodes = nodes[(nodes**2).sum(axis=1) <= radius**2]
    weights = np.exp(-(nodes**2).sum(axis=1) / 2)
    return nodes, weights / weights.sum()
