"""Maximization of a function of one outlier that has discontinuities and plateaus.

A grid search finds the starting points. The maximum is often at a discontinuity, which autodiff
ignores, so Optax then follows a rank-based gradient estimate from a shrinking population of points.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from jaxdiscrim._core.pytree import select_tree
from jaxdiscrim._distributions.base import Distribution
from jaxdiscrim._distributions.models.qmc_samples import (
    compute_typical_deviation,
    get_clean_mixture,
)

Objective = Callable[[Float[Array, " p"], Int[Array, ""]], Float[Array, ""]]

_LOCAL_SEARCH_COUNT = 4
_SHRINKAGE = 2e-5  # The ratio of the last step's sampling radius to the first step's.


class SearchConfig(NamedTuple):
    """The evaluation budget of each local search.

    Attributes:
        population_size: The number of points evaluated per step.
        iteration_count: The number of grid search steps.
        n_steps: The number of gradient ascent steps that follow.
    """

    population_size: int
    iteration_count: int
    n_steps: int


class Maximum(NamedTuple):
    """The best point and its class, its value, and the fraction of the grid that gave NaN."""

    x: Float[Array, " p"]
    code: Int[Array, ""]
    value: Float[Array, ""]
    failed: Float[Array, ""]


def count_searches(n_codes: int) -> int:
    """Count the independent local searches for points of `n_codes` classes."""
    return _LOCAL_SEARCH_COUNT * n_codes


def run_searches(
    objective: Objective,
    model: Distribution,
    indices: Int[ArrayLike, " s"],
    max_radius: ArrayLike,
    config: SearchConfig,
) -> Maximum:
    """Run the local searches at `indices`, out to `max_radius` times the extent of the model."""
    shape = _LOCAL_SEARCH_COUNT, config.iteration_count, config.population_size
    subgrids = _make_search_grid(model, max_radius, math.prod(shape)).reshape(*shape, -1)
    codes, subgrid_indices = jnp.divmod(jnp.asarray(indices, jnp.int32), _LOCAL_SEARCH_COUNT)
    return jax.vmap(
        lambda subgrid, code: _run_local_search(objective, model, subgrid, code, config.n_steps)
    )(subgrids[subgrid_indices], codes)


def select_maximum(maxima: Maximum) -> Maximum:
    """Combine the results of `run_searches`, which lie along the first axis."""
    best = jax.tree.map(lambda leaf: leaf[maxima.value.argmax()], maxima)
    return best._replace(failed=maxima.failed.mean())


def compute_model_extent(model: Distribution) -> Float[Array, ""]:
    """A length that spans the classes and their spread."""
    mixture = get_clean_mixture(model)
    spans = jnp.linalg.norm(mixture.means - mixture.means[0], axis=1)
    return spans.max() + jnp.sqrt(mixture.variances.max() * mixture.n_features)


def _make_search_grid(model: Distribution, max_radius: ArrayLike, n: int) -> Float[Array, "n p"]:
    """Points around each component, dense within it and sparser beyond, sorted by projection."""
    mixture = get_clean_mixture(model)
    (m, p), dtype = mixture.means.shape, mixture.means.dtype
    rng, rows = np.random.default_rng(0), np.arange(n)
    components, levels = rows % m, ((rows + 0.5) / n).astype(dtype)
    # Among many features random directions would all miss the line towards another class.
    other_components = (components + 1 + rng.integers(max(m - 1, 1), size=n)) % m
    noise = rng.normal(size=(n, p)).astype(dtype)
    deviations = jnp.sqrt(mixture.variances)[components]
    axial = _normalize_vector(
        mixture.means[other_components]
        - mixture.means[components]
        + 1e-6 * deviations[:, None] * noise
    )
    angles = (np.pi * np.clip(rows // m * 0.618034 % 1 * 1.2 - 0.1, 0, 1))[:, None].astype(dtype)
    orthogonal = (
        _normalize_vector(noise - axial * (axial * noise).sum(axis=1, keepdims=True))
        if p > 1
        else 0
    )
    directions = _normalize_vector(np.cos(angles) * axial + np.sin(angles) * orthogonal)
    inner_radii = (p**0.5 + 4) * deviations
    outer_radii = inner_radii * (max_radius * compute_model_extent(model) / inner_radii) ** (
        4 * levels - 3
    )
    x = (
        mixture.means[components]
        + jnp.where(levels < 0.75, inner_radii * levels / 0.75, outer_radii)[:, None] * directions
    )
    return x[jnp.argsort((x - mixture.means[0]) @ axial[0])]


def _run_local_search(
    objective: Objective, model: Distribution, grid: Array, code: Array, n_steps: int
) -> Maximum:
    """One loop runs the grid search and then the ascent, so the objective is compiled once."""
    import optax  # Imported lazily, to keep `import jaxdiscrim` fast.

    (iteration_count, population_size, p), dtype = grid.shape, grid.dtype
    optimizer = optax.sgd(1.0, momentum=0.5)
    half_offsets = (
        np.random.default_rng(0).normal(size=(iteration_count + n_steps, population_size // 2, p))
        / p**0.5
    )
    step_offsets = np.concatenate([half_offsets, -half_offsets], axis=1).astype(dtype)
    means = get_clean_mixture(model).means

    def run_step(state: tuple[Maximum, Array, Any], inputs: Any) -> tuple[Any, Array]:
        (best, center, momentum), (step_index, offsets) = state, inputs
        is_grid_step = step_index < iteration_count
        distance = jnp.linalg.norm(center - means, axis=1).min()
        radius = jnp.maximum(compute_typical_deviation(model), distance / 3) / 3
        radius *= (
            _SHRINKAGE
            ** (jnp.maximum(step_index - iteration_count, 0).astype(dtype) / n_steps)
            ** 2
        )
        x = jnp.where(
            is_grid_step,
            grid[jnp.minimum(step_index, iteration_count - 1)],
            center + radius * offsets,
        )
        values = jax.vmap(objective, (0, None))(x, code)
        is_failed, values = jnp.isnan(values), jnp.where(jnp.isnan(values), -jnp.inf, values)
        best_index = values.argmax()
        candidate = Maximum(x[best_index], code, values[best_index], best.failed)
        best = select_tree(candidate.value > best.value, candidate, best)
        is_greater = (values[:, None] > values).astype(dtype)
        gradient = (is_greater - is_greater.T).mean(axis=1) @ offsets / population_size
        update, momentum = optimizer.update(jnp.where(is_grid_step, 0, -gradient), momentum)
        return (
            best,
            jnp.where(is_grid_step, best.x, center + radius * update),
            momentum,
        ), is_failed

    start = Maximum(grid[0, 0], code, jnp.full((), -jnp.inf, dtype), jnp.zeros((), dtype))
    state = start, start.x, optimizer.init(start.x)
    (best, _, _), is_failed = lax.scan(
        run_step, state, (np.arange(len(step_offsets), dtype=np.int32), step_offsets)
    )
    return best._replace(failed=is_failed[:iteration_count].mean(dtype=dtype))


def _normalize_vector(vectors: Float[Array, "n p"]) -> Float[Array, "n p"]:
    return vectors / jnp.linalg.norm(vectors, axis=1, keepdims=True)
