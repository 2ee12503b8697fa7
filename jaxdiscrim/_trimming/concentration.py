"""The concentration step: assign the rows, trim the highest costs, update the clusters."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxdiscrim._core.pytree import Pytree
from jaxdiscrim._execution.blocks import materialize_array
from jaxdiscrim._execution.platforms import is_gpu
from jaxdiscrim._numerics.kernels.reductions import sum_fused
from jaxdiscrim._trimming.criterion import Clusters, Criterion
from jaxdiscrim._trimming.partition import Changes, Partition
from jaxdiscrim._trimming.rows import Rows

# A run that converges within this many steps is taken to its exact fixed point, whatever `tol` is.
_EXACT_STEP_COUNT = 20
_EXACT_TOL = 1e-13
# With fewer data entries, incremental updates save less time than their compilation takes.
_MIN_INCREMENTAL_ENTRIES = 2**19
# The fraction of changed rows above which a full update is faster, for data with few columns.
_MAX_MOVED_SHARE = 0.06


class StoppingCriteria(Pytree):
    """The iteration limit and convergence tolerance of a run."""

    max_iter: Int[Array, ""]
    tol: Float[Array, ""]


class Run(Pytree):
    """The optimisation state of one start.

    Attributes:
        clusters: The current parameters.
        objective: The value before the last update, which cannot have raised it.
        drop: The decrease of the objective in the last step.
        threshold: The largest cost that was kept.
        rival: For the result of a search, the best run that ended far from it.
    """

    clusters: Clusters
    objective: Float[Array, ""]
    drop: Float[Array, ""]
    threshold: Float[Array, ""]
    n_iter: Int[Array, ""]
    converged: Bool[Array, ""]
    rival: "Run | None" = None

    @classmethod
    def from_clusters(cls, clusters: Clusters, threshold: Float[Array, ""]) -> "Run":
        infinity = jnp.full((), jnp.inf, clusters.centers.dtype)
        return cls(clusters, infinity, infinity, threshold, jnp.int32(0), jnp.bool_(False))


def run_concentration_step(
    criterion: Criterion, rows: Rows, run: Run, limits: StoppingCriteria
) -> Run:
    """Take one step. The objective never rises."""
    partition = _partition_rows(criterion, rows, run)
    labels, kept_weights = partition.members(rows)
    kept_weights = materialize_array(kept_weights)
    run = _update_objective(criterion, rows, run, limits, partition, kept_weights)
    clusters = criterion.update(run.clusters, rows, labels, kept_weights)
    is_fixed = (clusters.centers == run.clusters.centers).all() & (run.n_iter > 1)
    return run.copy_with(clusters=clusters, converged=run.converged | is_fixed)


def is_incremental(criterion: Criterion, rows: Rows) -> bool:
    """Whether `run_to_convergence` updates the clusters from only the rows that each step moves."""
    return (
        criterion.can_revise
        and rows.columns.size >= _MIN_INCREMENTAL_ENTRIES
        and rows.local_count < 2**31
    )


def run_to_convergence(
    criterion: Criterion,
    rows: Rows,
    run: Run,
    limits: StoppingCriteria,
    has_ended: Callable[[Run], Array],
) -> Run:
    """Step until the run has ended."""
    if not is_incremental(criterion, rows):
        run_step = functools.partial(run_concentration_step, criterion, rows, limits=limits)
        return lax.while_loop(lambda run: ~has_ended(run), run_step, run)

    def run_incremental_step(state: tuple[Run, Partition]) -> tuple[Run, Partition]:
        partition = _partition_rows(criterion, rows, state[0])
        run = _update_objective(
            criterion, rows, state[0], limits, partition, partition.members(rows)[1]
        )
        changes = Changes.from_partitions(rows, state[1], partition)
        n_changed = rows.shards.max(changes.marks.count)
        # The first and last steps are full updates, so the result has no accumulated rounding.
        is_last = run.converged | (run.n_iter >= limits.max_iter) | (n_changed == 0)
        is_first = run.n_iter == 1
        is_full_update = (
            is_first | is_last | (n_changed > _choose_max_moved_share(rows) * rows.local_count)
        )
        # Under `vmap` both branches run, and the unselected one must do little work.
        changes = changes.copy_with(marks=changes.marks.clear_if(is_full_update))
        clusters = lax.cond(
            is_full_update,
            lambda: criterion.update(run.clusters, rows, *partition.members(rows)),
            lambda: criterion.revise(run.clusters, rows, changes),
        )
        is_fixed = ~is_first & (n_changed == 0)
        return run.copy_with(clusters=clusters, converged=run.converged | is_fixed), partition

    placeholder = Partition.make_placeholder(rows, len(run.clusters.sizes))
    return lax.while_loop(
        lambda state: ~has_ended(state[0]), run_incremental_step, (run, placeholder)
    )[0]


def _choose_max_moved_share(rows: Rows) -> float:
    """On a CPU, gathering a wide row is fast relative to summing it, so the limit is higher."""
    width_factor = 1 if is_gpu() else min(max(rows.sample.n_features / 32, 1), 5)
    return _MAX_MOVED_SHARE * width_factor


def _partition_rows(criterion: Criterion, rows: Rows, run: Run) -> Partition:
    assignments = criterion.assign(run.clusters, rows)
    return Partition.from_costs(rows, assignments, run.threshold, is_repeated=True)


def _update_objective(
    criterion: Criterion,
    rows: Rows,
    run: Run,
    limits: StoppingCriteria,
    partition: Partition,
    kept_weights: Float[Array, " n"],
) -> Run:
    """The first half of a step, which leaves the clusters unchanged."""
    terms = jnp.where(kept_weights > 0, kept_weights * partition.argmin.costs, 0)
    # A running float32 sum would lose the small decreases of late steps.
    total = rows.shards.sum(sum_fused(terms) if terms.dtype == np.float64 else terms.sum())
    size = jnp.asarray(rows.sample.size - rows.n_trimmed, total.dtype)
    objective = total + size * criterion.baseline(run.clusters)
    decrease = run.objective - objective
    tol = lax.select(
        run.n_iter < _EXACT_STEP_COUNT, jnp.minimum(limits.tol, _EXACT_TOL), limits.tol
    )
    has_stalled = ~(decrease > tol * criterion.scale(objective, size)) & (run.n_iter > 0)
    threshold = partition.cut.threshold
    return Run(run.clusters, objective, decrease, threshold, run.n_iter + 1, has_stalled)
