"""Fitting a trimming procedure over a grid of k and trimmed counts, and on resamples."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray, Real

from jaxdiscrim._core.pytree import Pytree, select_tree
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._execution.compilation import jit
from jaxdiscrim._execution.precision import with_dtype_and_cost
from jaxdiscrim._fitting.kernel import estimate_fit_seconds
from jaxdiscrim._numerics.probability.hash_random import draw_uniforms
from jaxdiscrim._procedures.clustering.base import TrimmingProcedure
from jaxdiscrim._trimming.concentration import Run, run_concentration_step
from jaxdiscrim._trimming.criterion import Clusters
from jaxdiscrim._trimming.elliptical import EllipticalCriterion
from jaxdiscrim._trimming.multistart.search import draw_stratified_uniforms, search_clusters
from jaxdiscrim._trimming.partition import Partition
from jaxdiscrim._trimming.rows import Rows

_STARTS_PER_CELL = 80  # Fewer than for one fit, since the neighbouring cells add warm starts.
_STARTS_PER_RESAMPLE = 48
_RESAMPLE_ROWS = 1000
_FREE_RATIO, _FREE_STEPS = 100.0, 10


class GridFit(Pytree):
    """One fit of the grid, with the sizes and scatters of two partitions of the rows.

    The first is the fit's own. The second refines it by a few steps with less constrained
    covariances: an elongated cluster splits into several spherical ones, so the first alone would
    overestimate k.
    """

    clusters: Clusters
    objective: Float[Array, ""]
    sizes: Float[Array, "2 k"]
    scatters: Float[Array, "2 k p p"]


@with_dtype_and_cost(estimate_fit_seconds)
@functools.partial(jit, serial_if_small=True)
def fit_grid(
    procedure: TrimmingProcedure,
    sample: Sample,
    ks: Int[Array | np.ndarray, " a"],
    counts: Real[Array, " b"],
    key: PRNGKeyArray,
) -> GridFit:
    """Cells with leading axes (a, b), for increasing `ks` up to `procedure.n_clusters`."""
    criterion, limits, k_max = (
        procedure.criterion,
        procedure.get_stopping_criteria(),
        procedure.n_clusters,
    )
    all_rows = Rows.from_sample(sample, counts[0], origin := sample.center())

    def fit_cell(
        k: Array, previous: Clusters, cell: tuple[Array, Clusters]
    ) -> tuple[Clusters, GridFit]:
        count, smaller_k_clusters = cell
        rows = all_rows.copy_with(n_trimmed=count)
        warm_starts = [_add_empty_clusters(smaller_k_clusters, k), _add_empty_clusters(previous, k)]
        n_init = procedure.n_init or _STARTS_PER_CELL
        run = search_clusters(
            criterion, rows, k_max, n_init, limits, key, n_active=k, rivals=warm_starts
        )

        partition = Partition.from_costs(rows, criterion.assign(run.clusters, rows), run.threshold)
        relaxed_criterion = EllipticalCriterion(_FREE_RATIO)
        fit_clusters = relaxed_criterion.update(
            relaxed_criterion.start(run.clusters.centers), rows, *partition.members(rows)
        )
        refined_clusters = lax.fori_loop(
            0,
            _FREE_STEPS,
            lambda _, run: run_concentration_step(relaxed_criterion, rows, run, limits),
            Run.from_clusters(fit_clusters, run.threshold),
        ).clusters
        sizes = jnp.stack([fit_clusters.sizes, refined_clusters.sizes])
        scatters = jnp.stack([fit_clusters.shapes.scatters, refined_clusters.shapes.scatters])
        return run.clusters, GridFit(run.clusters, run.objective, sizes, scatters)

    def fit_row(smaller_k_clusters: Clusters, k: Array) -> tuple[Clusters, GridFit]:
        first = jax.tree.map(lambda leaf: leaf[0], smaller_k_clusters)
        _, cells = lax.scan(functools.partial(fit_cell, k), first, (counts, smaller_k_clusters))
        return cells.clusters, cells

    single_cluster = criterion.start(
        jnp.full((k_max, len(origin)), jnp.inf, origin.dtype).at[0].set(0)
    )
    return lax.scan(fit_row, jax.vmap(lambda _: single_cluster)(counts), jnp.asarray(ks))[1]


@with_dtype_and_cost(estimate_fit_seconds)
@functools.partial(jit, serial_if_small=True)
def relabel_on_resamples(
    procedure: TrimmingProcedure,
    sample: Sample,
    fitted: Clusters,
    counts: Real[Array, " a"],
    resamples: Int[Array | np.ndarray, " r"],
    resample_size: np.int32,
    key: PRNGKeyArray,
) -> tuple[Int[Array, "a m"], Int[Array, "a r m"]]:
    """Labels of some rows under each fit (-1 if trimmed), and under its refits to resamples.

    The rows after the first `resample_size` are padding, and have the label -1 in the first result.
    """
    criterion, limits, dtype = (
        procedure.criterion,
        procedure.get_stopping_criteria(),
        sample.x.dtype,
    )
    all_rows = Rows.from_sample(sample, counts[0], sample.center())
    m = choose_resample_size(sample.n_rows, procedure.n_clusters)
    weights = (np.arange(m) < resample_size).astype(dtype)

    def draw_rows(rows: Rows, positions: Float[Array, " m"]) -> Rows:
        drawn = rows.subsample(jnp.where(weights > 0, positions, 0))
        n_trimmed = jnp.ceil(rows.n_trimmed * weights.sum() / sample.size)
        return drawn.copy_with(
            sample=drawn.sample.copy_with(weights=weights),
            n_trimmed=jnp.minimum(n_trimmed, weights.sum() - 1).astype(dtype),
        )

    def relabel_cell(cell: tuple[Clusters, Array]) -> tuple[Array, Array]:
        clusters, count = cell
        cell_rows = all_rows.copy_with(n_trimmed=count)
        positions = draw_stratified_uniforms(draw_uniforms(key, 0, (m,), dtype))
        test_rows = draw_rows(cell_rows, positions * m / weights.sum())

        def refit_resample(resample_index: Array) -> Array:
            resample_key = jax.random.fold_in(key, resample_index)
            rows = draw_rows(cell_rows, draw_uniforms(resample_key, 4, (m,), dtype))
            k, n_active = procedure.n_clusters, clusters.active.sum()
            run = search_clusters(
                criterion, rows, k, _STARTS_PER_RESAMPLE, limits, resample_key, n_active=n_active
            )
            return criterion.assign(run.clusters, test_rows).labels

        labels, kept_weights = Partition.from_costs(
            test_rows, criterion.assign(clusters, test_rows)
        ).members(test_rows)
        return jnp.where(kept_weights > 0, labels, -1), lax.map(refit_resample, resamples)

    return lax.map(relabel_cell, (fitted, counts))


def choose_resample_size(n_rows: int, k: int) -> int:
    """All the rows, up to a limit that bounds the time of the refits."""
    return min(n_rows, max(_RESAMPLE_ROWS, 100 * k))


def _add_empty_clusters(clusters: Clusters, k: Array) -> Clusters:
    """The same solution with k active clusters: the new ones are empty copies of the first."""
    is_new = ~clusters.active & (jnp.arange(len(clusters.sizes)) < k)
    copies = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf[0], leaf.shape), clusters)
    return select_tree(is_new, copies, clusters).copy_with(sizes=clusters.sizes)
