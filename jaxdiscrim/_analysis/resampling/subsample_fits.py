"""Fitting a procedure to nested, stratified subsamples, and predicting every row from each."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxdiscrim._analysis.resampling import replicates
from jaxdiscrim._core.status import Status
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._execution.batching import iterate_batches
from jaxdiscrim._execution.precision import with_dtype_and_cost
from jaxdiscrim._fitting.kernel import estimate_fit_seconds, fit_with_status
from jaxdiscrim._fitting.procedure import HostProcedure, Procedure, pad_sample

ROTATION_COUNT = 10

type _Job = tuple[Procedure, Sample, PRNGKeyArray]
type Predictions = tuple[Int[np.ndarray, "r n"], Int[np.ndarray, " r"], Bool[np.ndarray, " r"]]


def count_trainable_rows(class_counts: Int[np.ndarray, " c"]) -> Int[np.ndarray, " c"]:
    """The most rows of each class that leave every row held out in some rotation."""
    return class_counts - -(-class_counts // ROTATION_COUNT)


def order_class_draws(
    shares: Float[np.ndarray, " c"], max_counts: Int[np.ndarray, " c"]
) -> Int[np.ndarray, " m"]:
    """A sequence of classes in which each prefix has every class, in proportion to `shares`."""
    classes = np.repeat(np.arange(len(shares)), max_counts)
    ranks = np.concatenate([np.arange(count) for count in max_counts])
    return classes[np.argsort((ranks + 0.5) / shares[classes] * (ranks > 0), kind="stable")]


def draw_class_ranks(
    codes: Int[np.ndarray, " n"], repeats: int, key: PRNGKeyArray
) -> Int[np.ndarray, "r n"]:
    """For each replicate, the rank of each row in its class; a subsample takes the lowest ranks.

    Each random order is used in all its rotations, so that the rows are held out equally often.
    """
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    ranks = np.empty((repeats, ROTATION_COUNT, len(codes)), np.int32)
    for code in np.unique(codes):
        rows = np.flatnonzero(codes == code)
        orders = rng.permuted(np.tile(np.arange(len(rows), dtype=np.int32), (repeats, 1)), axis=1)
        shifts = np.arange(ROTATION_COUNT) * len(rows) // ROTATION_COUNT
        ranks[..., rows] = (orders[:, None] + shifts[:, None]) % len(rows)
    return ranks.reshape(-1, len(codes))


def predict_from_subsamples(
    procedure: Procedure, sample: Sample, masks: Bool[np.ndarray, "r n"], key: PRNGKeyArray
) -> Predictions:
    """For the fit to each mask's rows: the class codes of all rows, its status and convergence.

    The masks have equal class counts, and act as weights, so that all sizes share a compilation.

    Raises:
        ValueError: If the procedure rejects a sample of this size.
    """
    prepared = procedure.prepare(sample.reweighted(masks[0] * 1.0))
    if isinstance(procedure, HostProcedure):
        codes, is_pending = np.zeros(masks.shape, np.int32), np.ones(len(masks), bool)
        status, converged = np.zeros(len(masks), np.int32), np.ones(len(masks), bool)
    else:
        padded = pad_sample(prepared, sample)
        padded_masks = np.pad(masks, ((0, 0), (0, padded.n_rows - sample.n_rows)))
        codes, status, converged = _predict_on_device((prepared, padded, key), padded_masks)
        codes = codes[:, : sample.n_rows]
        is_pending = status == Status.PRECISION_LOST  # A single fit can recover from that.
    pending = np.flatnonzero(is_pending)
    for (position,) in iterate_batches(len(pending), 1, "fit") if len(pending) else ():
        index = pending[position]
        fit = replicates.try_fit(procedure, sample.reweighted(masks[index] * 1.0), key)
        status[index] = Status.BAD_DATA if fit is None else Status.OK
        if fit is not None:
            codes[index] = fit.rule.anonymous().predict(sample.x)
            converged[index] = fit.has_converged()
    return codes, status, converged


def _estimate_seconds(job: _Job, masks: np.ndarray) -> float:
    return len(masks) * estimate_fit_seconds(job[0], job[1])


@with_dtype_and_cost(_estimate_seconds)
def _predict_on_device(job: _Job, masks: Bool[np.ndarray, "r n"]) -> Any:
    return replicates.map_fit_batches(
        _predict_batch, job, masks, job[0], job[1].x.shape, None, is_balanced=True
    )


def _predict_batch(job: _Job, masks: Bool[Array, "r n"]) -> tuple[Array, Array, Array]:
    procedure, sample, key = job

    def predict_rows(mask: Array) -> tuple[Array, Array, Array]:
        training = sample.copy_with(weights=mask.astype(sample.x.dtype))
        fit = fit_with_status(procedure, training, key, eager=True)
        return fit.rule.choose(sample.x), fit.status, jnp.asarray(fit.has_converged())

    return jax.vmap(predict_rows)(masks)
