"""The cluster search: a pruned multistart on a subsample, then refinement on all the rows."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxdiscrim._execution.blocks import materialize_array
from jaxdiscrim._execution.buckets import choose_bucket_size
from jaxdiscrim._execution.platforms import is_gpu, target
from jaxdiscrim._numerics.kernels.monomials import Monomials, count_monomials, estimate_cancellation
from jaxdiscrim._numerics.probability.hash_random import draw_uniforms
from jaxdiscrim._trimming.concentration import Run, StoppingCriteria
from jaxdiscrim._trimming.criterion import Clusters, Criterion
from jaxdiscrim._trimming.multistart.pruning import run_pruned_multistart
from jaxdiscrim._trimming.multistart.rival import Rival, assess_rival
from jaxdiscrim._trimming.multistart.seeding import count_seed_candidates, seed_centers
from jaxdiscrim._trimming.rows import Rows

_LANE_COUNT = 16
_GPU_LANE_FACTOR = 4
_MIN_SUBSAMPLE_ROWS = 2048
_MIN_ROWS_PER_COORDINATE, _MAX_SEED_ROWS = 4, 2**14
_TYPICAL_STEPS = 10
_MIN_EXPANDED_ROWS, _MAX_MONOMIAL_ENTRIES = 768, 2**22
_MAX_CANCELLATION = 1e-6
# Moves on all the rows that return to the same optimum, after which it counts as isolated.
_MAX_REPEATS = 3


def search_clusters(
    criterion: Criterion,
    rows: Rows,
    n_clusters: int,
    n_init: int,
    limits: StoppingCriteria,
    key: PRNGKeyArray,
    *,
    n_active: ArrayLike | None = None,
    rivals: Sequence[Clusters] = (),
) -> Run:
    """The best of `n_init` starts: some seeded, the rest perturbations of the best so far.

    Args:
        criterion: The cluster model.
        rows: The data.
        n_clusters: The length of the cluster axis of the result.
        n_init: The number of starts.
        limits: The stopping criteria of each start.
        key: The source of all random choices.
        n_active: How many of the clusters to use, if not all. It may be traced.
        rivals: Warm starts, which the result is at least as good as.
    """
    return _search(criterion, rows, n_clusters, n_init, limits, key, n_active, rivals, False)[0]


def search_with_rival(
    criterion: Criterion,
    rows: Rows,
    n_clusters: int,
    n_init: int,
    limits: StoppingCriteria,
    key: PRNGKeyArray,
) -> tuple[Run, Rival]:
    """`search_clusters`, and the competing optimum that it found, if any."""
    best, searched = _search(criterion, rows, n_clusters, n_init, limits, key, None, (), True)
    return best.copy_with(rival=None), assess_rival(criterion, rows, best, searched)


def _search(
    criterion: Criterion,
    rows: Rows,
    k: int,
    n_init: int,
    limits: StoppingCriteria,
    key: PRNGKeyArray,
    n_active: ArrayLike | None,
    warm_starts: Sequence[Clusters],
    keeps_rival: bool,
) -> tuple[Run, Run]:
    """The best run on all the rows, and the best run on the subsample."""
    dtype = rows.columns.dtype
    # Static choices depend on the bucket alone, so that padding the rows cannot change the result.
    bucket_size = choose_bucket_size(rows.sample.n_rows)
    subsample_size = _choose_subsample_size(bucket_size, k)
    is_small = bucket_size <= 2 * subsample_size
    search_rows = (
        rows
        if is_small
        else rows.subsample(
            draw_stratified_uniforms(draw_uniforms(key, 0, (subsample_size,), dtype))
        )
    )

    # With few rows per coordinate of the centres, the best fit to a subsample follows its noise.
    coordinate_count = k * len(rows.columns)
    may_overfit = not is_small and subsample_size < _MIN_ROWS_PER_COORDINATE * coordinate_count
    may_overfit &= not criterion.is_quadratic
    seeded_count = min(n_init, 32 if k <= 32 else 8)
    is_active = jnp.arange(k) < (k if n_active is None else n_active)
    seed_row_count = min(bucket_size, max(64, 16 * k))
    starts = _draw_starts(criterion, search_rows, is_active, seeded_count, seed_row_count, key)
    if criterion.can_solve(rows, k):
        centers = criterion.solve(rows, k, is_active.sum(dtype=np.int32))
        optimum = criterion.start(jnp.where(is_active[:, None], centers, jnp.inf))
        clusters = jax.tree.map(lambda leaf, first: leaf.at[0].set(first), starts.clusters, optimum)
        starts = starts.copy_with(clusters=clusters)
    n_lanes = min(seeded_count, _LANE_COUNT)
    # A single large fit underutilises a GPU in the multistart, so it gets more lanes. Small fits
    # keep the lane count, and therefore the results, of a CPU.
    if is_gpu() and not is_small and not target.value.is_batched:
        n_lanes = min(_GPU_LANE_FACTOR * n_lanes, n_init)
    is_expanded = criterion.is_quadratic and _is_expansion_faster(search_rows)
    if is_expanded:
        search_rows = search_rows.copy_with(monomials=Monomials.from_columns(search_rows.columns))
    best = run_pruned_multistart(
        criterion,
        search_rows,
        starts,
        n_lanes,
        (n_init - seeded_count) // (3 if may_overfit else 1),
        limits,
        key,
        keeps_rival=keeps_rival,
    )
    if is_small and not warm_starts and not is_expanded:
        return best, best
    # Moves on all the rows look for clusters that the subsample missed.
    needs_moves = not is_small and not criterion.can_propose
    n_moves: Array | int = max(2, n_init * _MIN_SUBSAMPLE_ROWS // bucket_size) if needs_moves else 0
    max_repeats: Array | int = _MAX_REPEATS
    if is_expanded:  # If rounding could have misled the search, repeat it by moves without that.
        clusters = best.clusters
        errors = estimate_cancellation(
            clusters.centers, clusters.shapes.scatters, clusters.shapes.factors
        )
        is_reliable = ((errors <= _MAX_CANCELLATION) | (clusters.sizes == 0)).all()
        n_moves = jnp.where(is_reliable, n_moves, n_init)
        max_repeats = jnp.where(is_reliable, max_repeats, n_init)
    final_starts = [best.clusters, *warm_starts]
    if may_overfit:
        seed_row_count = min(bucket_size, _MAX_SEED_ROWS)
        fresh = _draw_starts(criterion, rows, is_active, 1, seed_row_count, key).clusters
        final_starts.append(jax.tree.map(lambda leaf: leaf[0], fresh))
    return refine_clusters(
        criterion, rows, final_starts, n_moves, limits, key, best.threshold, max_repeats
    ), best


def refine_clusters(
    criterion: Criterion,
    rows: Rows,
    starts: Sequence[Clusters],
    n_moves: Int[Array, ""] | int,
    limits: StoppingCriteria,
    key: PRNGKeyArray,
    threshold: ArrayLike = 1.0,
    max_repeats: Int[Array, ""] | int | None = None,
) -> Run:
    """Run a few starts and then a few moves, one at a time. `threshold` is an initial guess."""
    runs = [
        Run.from_clusters(start, jnp.asarray(threshold, rows.columns.dtype)) for start in starts
    ]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *runs)
    return run_pruned_multistart(
        criterion, rows, stacked, 1, n_moves, limits, key, max_repeats=max_repeats
    )


def count_row_visits(n_rows: int, k: int, n_init: int) -> int:
    """Rows times steps in a typical search. With no starts, in a typical `refine_clusters`."""
    subsample_size = _choose_subsample_size(n_rows, k)
    if n_init and n_rows <= 2 * subsample_size:
        return _TYPICAL_STEPS * n_init * n_rows
    return _TYPICAL_STEPS * (n_init * subsample_size + 3 * n_rows)


def _choose_subsample_size(n_rows: int, k: int) -> int:
    """Enough rows for each cluster, and more for large data, to rank near-tied optima."""
    return max(_MIN_SUBSAMPLE_ROWS, min(100 * k, 5000), 25 * k, min(n_rows // 40, 16_000))


def _is_expansion_faster(rows: Rows) -> bool:
    """Whether `Monomials` fit in a bounded block, and repay compiling a refinement after them."""
    row_count, p = choose_bucket_size(rows.sample.n_rows), len(rows.columns)
    is_bounded = row_count * count_monomials(p) <= _MAX_MONOMIAL_ENTRIES
    is_single_fit = not is_gpu() and not target.value.is_batched
    return (
        is_single_fit
        and rows.columns.dtype == np.float64
        and row_count >= _MIN_EXPANDED_ROWS
        and is_bounded
    )


def _draw_starts(
    criterion: Criterion,
    rows: Rows,
    is_active: Bool[Array, " k"],
    n_starts: int,
    seed_row_count: int,
    key: PRNGKeyArray,
) -> Run:
    k, p, dtype = len(is_active), len(rows.columns), rows.columns.dtype
    if criterion.can_propose:
        return jax.vmap(
            lambda index: Run.from_clusters(
                criterion.propose(rows, None, index, key), jnp.full((), p / 2, dtype)
            )
        )(jnp.arange(n_starts, dtype=jnp.int32))

    trial_count = count_seed_candidates(k)
    draw_counts = 1, k * trial_count, k * (p + 1)

    def seed_start(offset: Array, seed_uniforms: Array) -> Run:
        seed_rows = rows.subsample(
            draw_stratified_uniforms(jnp.broadcast_to(offset, seed_row_count))
        )
        centers, cap = seed_centers(
            seed_rows.columns, seed_rows.n_trimmed, seed_uniforms.reshape(k, trial_count)
        )
        return Run.from_clusters(
            criterion.start(jnp.where(is_active[:, None], centers, jnp.inf)), cap
        )

    def vary_start(positions: Array) -> Run:
        clusters = criterion.vary(rows.draw(positions).reshape(k, p + 1, p), is_active)
        return Run.from_clusters(clusters, jnp.full((), p / 2, dtype))

    varied_count = n_starts // 2 if criterion.can_vary else 0
    uniforms = draw_uniforms(key, 1, (n_starts - varied_count, sum(draw_counts)), dtype)
    offsets, seed_uniforms, positions = lax.split(materialize_array(uniforms), draw_counts, 1)
    seeded = jax.vmap(seed_start)(offsets, seed_uniforms)
    if not varied_count:
        return seeded
    varied = jax.vmap(vary_start)(positions[:varied_count])
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), seeded, varied)


def draw_stratified_uniforms(offsets: Float[Array, " m"]) -> Float[Array, " m"]:
    """One position in each of m equal subintervals of [0, 1)."""
    return (jnp.arange(len(offsets), dtype=offsets.dtype) + offsets) / len(offsets)
