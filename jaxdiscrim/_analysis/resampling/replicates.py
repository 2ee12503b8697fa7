"""Utilities for analyses that fit a procedure repeatedly."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, UInt32

from jaxdiscrim._core.status import Status, warn_user
from jaxdiscrim._core.tracing import get_array_module, is_concrete
from jaxdiscrim._data.validation import read_count, require_eager
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._execution.batching import Kernel, count_workers, map_batches
from jaxdiscrim._execution.blocks import choose_block_size
from jaxdiscrim._execution.platforms import is_gpu
from jaxdiscrim._fitting.fit import Fit
from jaxdiscrim._fitting.procedure import HostProcedure, Procedure, fit_without_warnings
from jaxdiscrim._numerics.probability.threefry import fold_in

_MAX_REPLICATES = 2**30
_CELLS_PER_BATCH = 2**19  # So that a batch stays in cache.
_GPU_CELLS_FACTOR = 2
_STARTS_AT_ONCE = 8
_MIN_SEARCH_PASSES = 30


def require_procedure(procedure: Any) -> None:
    """Raise `TypeError` for anything but a procedure."""
    if not isinstance(procedure, Procedure):
        raise TypeError(f"procedure must be a procedure, such as LDA(), got {procedure!r}.")


def require_supervised(procedure: Any) -> None:
    """Raise `TypeError` for anything but a supervised procedure."""
    require_procedure(procedure)
    if not procedure.supervised:
        raise TypeError(
            "procedure must be a supervised procedure, such as `LDA()`, to be scored on held-out "
            "labels, got "
            f"{type(procedure).__name__}; for clustering, use `simulate` or a `model`."
        )


def is_untraceable(procedure: Procedure) -> bool:
    """Return whether this is a `HostProcedure`, which raises under a transformation."""
    if isinstance(procedure, HostProcedure):
        require_eager(type(procedure).__name__)
    return isinstance(procedure, HostProcedure)


def make_replicate_indices(n_replicates: int, start: int = 0) -> UInt32[np.ndarray, " r"]:
    """The validated indices from which the replicates derive their keys."""
    start = read_count(start, "start", 0)
    stop = start + read_count(n_replicates, "n_replicates")
    if stop > _MAX_REPLICATES:
        raise ValueError(f"start + n_replicates must be at most {_MAX_REPLICATES}, got {stop}.")
    return np.arange(start, stop, dtype=np.uint32)


def derive_replicate_keys(key: PRNGKeyArray, index: UInt32[Array, ""]) -> PRNGKeyArray:
    """A key for the data of a replicate, and one for its fit."""
    return jax.vmap(fold_in, (None, 0))(key, 2 * index + np.arange(2, dtype=np.uint32))


def map_fit_batches(
    kernel: Kernel,
    job: Any,
    items: Any,
    procedure: Procedure,
    shape: tuple[int, ...],
    mesh: Mesh | None,
    *,
    is_balanced: bool = False,
) -> Any:
    """`map_batches` over fits of this procedure, each to data of this shape.

    Balanced batches waste little on padding and split evenly over threads, but they compile anew
    for each number of items.
    """
    n, p = shape
    # A procedure that costs many passes over the rows holds several starts, or large temporaries.
    pass_count = procedure.estimate_cpu_seconds(n, p, 2) / Procedure().estimate_cpu_seconds(n, p, 2)
    start_count = _STARTS_AT_ONCE if pass_count > _MIN_SEARCH_PASSES else 1
    entry_count = _GPU_CELLS_FACTOR * _CELLS_PER_BATCH if is_gpu() else _CELLS_PER_BATCH
    batch_size = choose_block_size((n + p) * (p + 8), entry_count // start_count)
    if is_balanced:
        item_count, thread_count = len(jax.tree.leaves(items)[0]), count_workers(mesh)
        step_count = -(-item_count // (batch_size * thread_count))
        batch_size = -(-item_count // (step_count * thread_count))
    return map_batches(kernel, job, items, batch_size=batch_size, mesh=mesh, unit="fit")


def try_fit(procedure: Procedure, sample: Sample, key: Any) -> Fit | None:
    """An eager fit without warnings, or None if it fails."""
    try:
        return fit_without_warnings(procedure, sample, key)
    except ValueError:
        return None


def report_failures(status: ArrayLike, converged: Bool[ArrayLike, " r"], name: str) -> None:
    """Warn of replicates that failed or stopped early, and raise if all failed."""
    if not is_concrete(status, converged):
        return
    codes, is_unconverged = np.asarray(status), ~np.asarray(converged)
    if n_failed := np.count_nonzero(codes):
        reason = Status(codes[codes != 0][0]).message
        if n_failed == len(codes):
            raise ValueError(f"Every fit of {name} failed: {reason}.")
        warn_user(f"{n_failed} of {len(codes)} fits of {name} failed, and are left out: {reason}.")
    if n_unconverged := np.count_nonzero(is_unconverged & (codes == 0)):
        warn_user(
            f"{n_unconverged} of {len(codes)} fits of {name} stopped at max_iter; increase it."
        )


def compute_mean_and_deviation(
    values: Float[Array, "..."], axis: int
) -> tuple[Array, Array, Array]:
    """The mean, standard deviation and number of the values that are not NaN."""
    xp = get_array_module(values)
    is_counted = ~xp.isnan(values)
    count = is_counted.sum(axis=axis, dtype=values.dtype)
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = xp.where(is_counted, values, 0).sum(axis=axis) / count
        squares = xp.where(is_counted, values - xp.expand_dims(mean, axis), 0) ** 2
        return mean, xp.sqrt(squares.sum(axis=axis) / xp.maximum(count - 1, 0)), count
