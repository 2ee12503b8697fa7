"""The global search for trimmed k-means on a model: Lloyd's steps on its exact integrals."""

import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxdiscrim._core.pytree import select_tree
from jaxdiscrim._distributions.base import Distribution
from jaxdiscrim._distributions.models.qmc_samples import (
    Components,
    compute_typical_deviation,
    get_clean_mixture,
    list_mixtures,
)
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._execution.blocks import materialize_array
from jaxdiscrim._execution.platforms import is_gpu
from jaxdiscrim._numerics.regions.cells import is_one_dimensional
from jaxdiscrim._numerics.solvers.assignment import solve_assignment

_MAX_ENUMERATED_STARTS = 64
_MAX_STEPS = 1000
# Newton's method refines the result. It needs a closer start where point masses make the
# equations non-smooth.
_MIN_GAIN, _MIN_GAIN_WITH_POINTS = 1e-5, 1e-9
_INITIAL_GAIN = 0.01  # It sets the tolerance of the radius before the first step of the centres.


class _Run(NamedTuple):
    """The state of one start. Bracketed secant steps on the log radius alternate with Lloyd's."""

    centers: Float[Array, "k p"]
    log_radius: Array
    below: Array
    above: Array
    slope: Array
    last_log_radius: Array
    last_surplus: Array
    objective: Array
    gain: Array
    n_left: Int[Array, ""]


class _Candidate(NamedTuple):
    centers: Float[Array, "k p"]
    log_radius: Array
    objective: Array


def enumerate_starts(model: Distribution, n_centers: int) -> Float[Array, "s k p"] | None:
    """All assignments of the centres to components, or None if evaluating them is too slow."""
    components = Components.from_model(model)
    m, p = components.means.shape
    if not is_one_dimensional(n_centers, p, all(part.is_round for part in list_mixtures(model))):
        return None
    if math.comb(m + n_centers - 1, n_centers) > _MAX_ENUMERATED_STARTS:
        return None
    component_indices = np.array(list(itertools.combinations_with_replacement(range(m), n_centers)))
    # Two centres on one point mass do not lower the objective, and converge slowly.
    is_on_point = _is_point(model)[component_indices[:, 1:]]
    component_indices = component_indices[
        ~(is_on_point & (np.diff(component_indices) == 0)).any(axis=1)
    ]
    means = components.means[component_indices]
    deviations = jnp.maximum(components.factors[:, 0, 0], 1e-3 * compute_typical_deviation(model))
    deviations = deviations[component_indices][..., None]

    # Centres on one component are offset along the axis between the classes, and also randomly.
    noise = np.random.default_rng(0).normal(size=means.shape).astype(means.dtype) / p**0.5
    axis = components.means[-1] - components.means[0] + 1e-6 * deviations[0, 0] * noise[0, 0]
    ranks = np.linspace(-0.5, 0.6, n_centers, dtype=means.dtype)[:, None]
    collinear_starts = means + deviations * ranks * (axis / jnp.linalg.norm(axis))
    return (
        collinear_starts
        if p == 1
        else jnp.concatenate([collinear_starts, means + deviations * noise])
    )


def find_best_solution(
    starts: Float[Array, "s k p"], model: Distribution, alpha: Array | None
) -> tuple[Float[Array, "k p"], Array]:
    """The centres and radius of the start that reaches the lowest objective. None trims nothing."""
    log_radius = jnp.log(compute_typical_deviation(model) * (model.n_features**0.5 + 0.6))

    def run_batch(best: _Candidate, inputs: tuple[Array, Any]) -> tuple[_Candidate, None]:
        """The refinement of the best start shares this loop, so that the steps compile once."""
        batch, is_last = inputs
        initial_log_radius = jnp.where(is_last, best.log_radius, log_radius)
        min_gain = jnp.where(is_last, _MIN_GAIN_WITH_POINTS, _MIN_GAIN).astype(starts.dtype)

        def run_start(centers: Array) -> _Candidate:
            run = _run_lloyd_steps(centers, initial_log_radius, model, alpha, min_gain)
            objective = jnp.where(jnp.isnan(run.objective), jnp.inf, run.objective)
            return _Candidate(run.centers, run.log_radius, objective)

        batch = jnp.where(is_last, best.centers, batch)
        if is_gpu():
            runs = jax.vmap(run_start)(batch)
            candidate = jax.tree.map(lambda field: field[runs.objective.argmin()], runs)
        else:
            candidate = run_start(batch)
        return select_tree(is_last | (candidate.objective < best.objective), candidate, best), None

    # Under vmap every start takes as many steps as the slowest, which only a GPU can afford.
    batches = starts[None] if is_gpu() else starts
    indices = np.arange(len(batches) + _is_point(model).any())
    initial = _Candidate(starts[0], log_radius, jnp.full_like(log_radius, jnp.inf))
    best, _ = lax.scan(
        run_batch, initial, (batches[indices % len(batches)], indices == len(batches))
    )
    return best.centers, jnp.exp(best.log_radius)


def find_class_order(centers: Float[Array, "k p"], model: Distribution) -> Int[Array, " k"]:
    """Match centre j to class j if their counts are equal; otherwise sort by the first column."""
    if len(centers) != model.n_classes:
        return jnp.argsort(centers[:, 0])
    clean_mixture = get_clean_mixture(model)
    origin = clean_mixture.means[0]
    means = (
        (clean_mixture.membership * clean_mixture.priors)
        @ (clean_mixture.means - origin)
        / clean_mixture.class_priors[:, None]
    )
    # The squared distances, minus terms that are the same for every matching.
    return solve_assignment(-means @ (centers - origin).T)


def _is_point(model: Distribution) -> Bool[np.ndarray, " m"]:
    parts: list[Any] = [part for _, part in model.parts()]
    is_sample = [isinstance(part, Sample) for part in parts]
    counts = [
        len(part.x if is_sample_part else part.match_mixture().means)
        for part, is_sample_part in zip(parts, is_sample, strict=True)
    ]
    return np.repeat(is_sample, counts)


def _run_lloyd_steps(
    centers: Float[Array, "k p"],
    log_radius: Array,
    model: Distribution,
    share: Array | None,
    min_gain: Array,
) -> _Run:
    alpha = jnp.zeros_like(log_radius) if share is None else share
    is_trimming = alpha > 0
    trimmed_fraction = jnp.where(is_trimming, alpha, 1)
    min_gain = jnp.maximum(min_gain, 16 * jnp.finfo(centers.dtype).eps)

    def run_iteration(run: _Run) -> _Run:
        radius = jnp.exp(run.log_radius)
        cell_radius = np.inf if share is None else jnp.where(is_trimming, radius, jnp.inf)
        # XLA would otherwise repeat each stage of this step for every field of the state.
        cells = materialize_array(model.trimmed_moments(run.centers, cell_radius, 1 - alpha))
        excess = jnp.where(is_trimming, cells.mass.sum() - (1 - alpha), 0)
        residual = -jnp.log(jnp.maximum(1 - excess / trimmed_fraction, 1e-3))
        # The error of the objective is quadratic in the residual, and need only be below the gain.
        tolerance = 6 * jnp.sqrt(jnp.maximum(run.gain, min_gain)) * (1 - alpha)
        adjusted, is_radius_converged = _adjust_radius(
            run, *materialize_array((residual, tolerance))
        )

        # Subtracting radius**2 per unit of excess mass leaves only a second-order error.
        objective = cells.inertia.sum() - radius**2 * excess
        is_nonempty = cells.mass[:, None] > 0
        shifts = is_nonempty * cells.first / jnp.where(is_nonempty, cells.mass[:, None], 1)
        gain = jnp.maximum(abs(run.objective - objective), (shifts * cells.first).sum())
        has_stalled = (gain <= min_gain * objective) & (run.gain <= 4 * min_gain)
        is_finished = (is_radius_converged & has_stalled) | jnp.isnan(objective)
        is_radius_converged, is_finished, shifts, objective = materialize_array(
            (is_radius_converged, is_finished, shifts, objective)
        )
        moved = adjusted._replace(
            centers=run.centers + shifts,
            below=jnp.full_like(radius, -jnp.inf),
            above=jnp.full_like(radius, jnp.inf),
            last_surplus=jnp.full_like(radius, jnp.nan),
            objective=objective,
            gain=jnp.minimum((shifts * cells.first).sum() / objective, run.gain),
        )
        next_run = select_tree(is_radius_converged, moved, adjusted)._replace(n_left=run.n_left - 1)
        return select_tree(
            is_finished, run._replace(objective=objective, n_left=0 * run.n_left), next_run
        )

    one = jnp.ones((), centers.dtype)
    bracket, previous_iterate = (-jnp.inf * one, jnp.inf * one), (log_radius, jnp.nan * one)
    run = _Run(
        centers,
        log_radius,
        *bracket,
        3 * one,
        *previous_iterate,
        jnp.inf * one,
        _INITIAL_GAIN * one,
        jnp.int32(_MAX_STEPS),
    )
    return lax.while_loop(lambda run: run.n_left > 0, run_iteration, run)


def _adjust_radius(run: _Run, residual: Array, tolerance: Array) -> tuple[_Run, Bool[Array, ""]]:
    """Take one secant step on the radius, and report whether it was already within tolerance."""
    log_radius = run.log_radius
    secant = (residual - run.last_surplus) / (log_radius - run.last_log_radius)
    slope = jnp.where(jnp.isfinite(secant), jnp.maximum(secant, 0), run.slope)
    lower_bound = jnp.where(residual < 0, log_radius, run.below)
    upper_bound = jnp.where(residual > 0, log_radius, run.above)
    is_radius_converged = (abs(residual) <= tolerance) | (
        upper_bound - lower_bound <= 64 * jnp.finfo(log_radius.dtype).eps
    )
    # Limit the step of a converged radius, which would be large where the mass is flat.
    max_step = jnp.where(is_radius_converged, 0.05, 2)
    proposal = log_radius - jnp.clip(residual / jnp.maximum(slope, 1e-9), -max_step, max_step)
    margin = jnp.where(jnp.isfinite(upper_bound - lower_bound), (upper_bound - lower_bound) / 16, 0)
    is_accepted = is_radius_converged | (
        (proposal >= lower_bound + margin) & (proposal <= upper_bound - margin)
    )
    proposal = jnp.where(is_accepted, proposal, (lower_bound + upper_bound) / 2)
    return _Run(
        run.centers, proposal, lower_bound, upper_bound, slope, log_radius, residual, *run[-3:]
    ), is_radius_converged
