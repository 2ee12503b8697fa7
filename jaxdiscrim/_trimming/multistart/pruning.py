"""Running starts in parallel, and pruning those that are not expected to improve on the best."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxdiscrim._core.pytree import select_tree
from jaxdiscrim._execution.blocks import materialize_array
from jaxdiscrim._numerics.kernels.gather import take_clipped
from jaxdiscrim._numerics.kernels.packing import create_packers, stack_scalars
from jaxdiscrim._numerics.kernels.reductions import accumulate_values
from jaxdiscrim._trimming.concentration import (
    Run,
    StoppingCriteria,
    is_incremental,
    run_concentration_step,
    run_to_convergence,
)
from jaxdiscrim._trimming.criterion import Clusters, Criterion
from jaxdiscrim._trimming.multistart.perturbation import (
    draw_move_uniforms,
    find_relocation_candidates,
    perturb_clusters,
)
from jaxdiscrim._trimming.multistart.rival import find_rival_index
from jaxdiscrim._trimming.rows import Rows

_STEPS_PER_BATCH = 4
# A run is pruned if this many steps at its last decrease would not reach the best objective. With
# overlapping clusters runs cross long plateaus, and incremental steps are fast enough to allow it.
_PRUNING_LOOKAHEAD_STEPS, _INCREMENTAL_LOOKAHEAD_STEPS = 10, 200


class _State(NamedTuple):
    """The packed runs of a multistart.

    Attributes:
        counters: The starts so far, their budget, the index of the first move, the starts that
            the last iteration added, the moves that returned to the best objective, and whether
            any lane is running.
    """

    lanes: Float[Array, "lanes d"]
    best: Float[Array, " d"]
    rival: Float[Array, " d"] | None
    counters: Int[Array, "6"]


def run_pruned_multistart(
    criterion: Criterion,
    rows: Rows,
    starts: Run,
    n_lanes: int,
    n_moves: Int[Array, ""] | int,
    limits: StoppingCriteria,
    key: PRNGKeyArray,
    *,
    keeps_rival: bool = False,
    max_repeats: Int[Array, ""] | int | None = None,
) -> Run:
    """The best run from a batch of `starts`, and then from `n_moves` moves of the best so far.

    A lane whose run has ended takes the next start, so memory does not depend on their number. A
    move that improves on the best adds one move to the budget, and the centre of an empty cluster
    is moved regardless of `n_moves`. With more lanes than starts the moves run in few batches, so
    an improvement adds `n_lanes // 2` moves. With `keeps_rival` the result has a `rival`.
    The moves of a single lane stop once `max_repeats` of them have returned to the best objective.
    """
    n_starts, (k, _) = len(starts.objective), starts.clusters.centers.shape[1:]
    dtype = starts.objective.dtype
    # Each run is stored as one vector, so that selecting a run is one kernel, not one per leaf.
    pack_run, unpack_run = create_packers(starts, dtype)
    packed_starts = materialize_array(pack_run(starts))
    lookahead_steps = (
        _INCREMENTAL_LOOKAHEAD_STEPS
        if n_lanes == 1 and is_incremental(criterion, rows)
        else _PRUNING_LOOKAHEAD_STEPS
    )
    kept_size = jnp.asarray(rows.sample.size - rows.n_trimmed, dtype)
    moves_per_gain = n_lanes // 2 if n_lanes > n_starts else 1

    def has_ended(run: Run, best: Run) -> Bool[Array, "..."]:
        is_pruned = run.objective - best.objective > lookahead_steps * run.drop
        return run.converged | is_pruned | (run.n_iter >= limits.max_iter)

    def map_lanes(function: Callable[..., Array], *lanes: Array) -> Array:
        if n_lanes > 1:
            return jax.vmap(function)(*lanes)
        return function(*(lane[0] for lane in lanes))[None]

    def run_step_batch(packed: Array, packed_best: Array) -> Array:
        def run_step(packed: Array, _: None) -> tuple[Array, None]:
            run = unpack_run(packed)
            stepped = pack_run(run_concentration_step(criterion, rows, run, limits))
            return lax.select(has_ended(run, unpack_run(packed_best)), packed, stepped), None

        if n_lanes > 1:
            return lax.scan(jax.vmap(run_step), packed, length=_STEPS_PER_BATCH)[0]
        is_done = functools.partial(has_ended, best=unpack_run(packed_best))
        run = run_to_convergence(criterion, rows, unpack_run(packed[0]), limits, is_done)
        return pack_run(run)[None]

    def generate_next_starts(
        best: Run, start_indices: Int[Array, " lanes"], first_move_index: Int[Array, ""]
    ) -> Array:
        def pack_start(clusters: Clusters) -> Array:
            return pack_run(Run.from_clusters(clusters, best.threshold))

        if criterion.can_propose:
            moved = map_lanes(
                lambda index: pack_start(criterion.propose(rows, best.clusters, index, key)),
                start_indices,
            )
        else:
            uniforms = map_lanes(
                lambda index: draw_move_uniforms(key, index - n_starts, k, dtype), start_indices
            )
            candidates = find_relocation_candidates(criterion, rows, best, uniforms[-1])
            moved = map_lanes(
                lambda *move: pack_start(perturb_clusters(best.clusters, candidates, *move)),
                start_indices - first_move_index,
                uniforms,
            )
        if n_starts <= n_lanes:
            return moved
        return select_tree(
            start_indices < n_starts, take_clipped(packed_starts, start_indices), moved
        )

    def run_iteration(state: _State) -> _State:
        started_count, start_budget, first_move_index, _, repeat_count, _ = jnp.unstack(
            state.counters
        )
        previous = unpack_run(state.best)
        lanes = run_step_batch(state.lanes, state.best)
        runs = unpack_run(lanes)
        is_finished = materialize_array(has_ended(runs, previous))
        is_candidate = is_finished & (runs.objective < jnp.inf)  # NaN would win the argmin.
        winner = take_clipped(lanes, jnp.where(is_candidate, runs.objective, jnp.inf).argmin())
        finished = unpack_run(winner)
        margin = limits.tol * 1e-4 * criterion.scale(finished.objective, kept_size)
        has_improved = materialize_array(
            has_ended(finished, previous) & (finished.objective + margin < previous.objective)
        )
        packed_best, rival = lax.select(has_improved, winner, state.best), state.rival
        best = unpack_run(packed_best)
        if rival is not None:
            # The first entry is selected if no other qualifies.
            pool = jnp.concatenate([no_run[None], lanes, state.best[None], rival[None]])
            is_ended = jnp.pad(is_finished, (1, 2), constant_values=True)
            rival = take_clipped(
                pool, find_rival_index(criterion, best, unpack_run(pool), is_ended)
            )
        start_budget += (has_improved & (started_count > n_starts)) * moves_per_gain
        # One missing cluster suggests another, so the best estimated swap comes next.
        if n_lanes == 1:
            first_move_index = jnp.where(
                has_improved, jnp.maximum(started_count, n_starts), first_move_index
            )

        if max_repeats is not None:
            is_repeat = (started_count > n_starts) & (finished.objective <= best.objective + margin)
            repeat_count = jnp.where(has_improved, 0, repeat_count + is_repeat)
            is_settled = repeat_count >= max_repeats
            start_budget = jnp.where(
                is_settled, jnp.minimum(start_budget, started_count), start_budget
            )

        finished_ranks = accumulate_values(is_finished.astype(np.int32))
        is_exact_fit = criterion.scale(best.objective, 1) <= 0
        start_limit = jnp.where(
            best.objective < jnp.inf, start_budget + k * best.clusters.idle.any(), n_starts
        )
        new_count = (
            lax.clamp(np.int32(0), start_limit - started_count, finished_ranks[-1]) * ~is_exact_fit
        )
        is_running = ((new_count > 0) | (finished_ranks[-1] < n_lanes)) & ~is_exact_fit
        counts = (
            started_count + new_count,
            start_budget,
            first_move_index,
            new_count,
            repeat_count,
            is_running,
        )
        counters = materialize_array(stack_scalars([count.astype(np.int32) for count in counts]))

        def start_runs() -> Array:
            next_index, _, first_move_index, new_count, *_ = jnp.unstack(counters)
            start_indices = next_index - new_count + finished_ranks - 1
            next_starts = generate_next_starts(
                unpack_run(packed_best), start_indices, first_move_index
            )
            return select_tree(is_finished & (finished_ranks <= new_count), next_starts, lanes)

        return _State(
            lax.cond(counters[3] > 0, start_runs, lambda: lanes), packed_best, rival, counters
        )

    no_run = np.full(packed_starts.shape[1], np.inf, dtype)
    initial = _State(
        jnp.tile(packed_starts, (-(-n_lanes // n_starts), 1))[:n_lanes],
        packed_starts[0],
        jnp.asarray(no_run) if keeps_rival else None,
        jnp.array([min(n_lanes, n_starts), n_starts + n_moves, n_starts, 0, 0, 1], np.int32),
    )
    state = lax.while_loop(lambda state: state.counters[-1] > 0, run_iteration, initial)
    return unpack_run(state.best).copy_with(
        rival=None if state.rival is None else unpack_run(state.rival)
    )
