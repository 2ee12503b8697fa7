"""Fitting a procedure without each fold, a batch of folds at a time."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxdiscrim._analysis.resampling import replicates
from jaxdiscrim._core.pytree import Pytree, static
from jaxdiscrim._core.status import Status, mask_failed_result
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._execution.precision import with_dtype_and_cost
from jaxdiscrim._fitting.kernel import estimate_fit_seconds, fit_with_status
from jaxdiscrim._fitting.posterior_fit import PosteriorFit
from jaxdiscrim._fitting.procedure import Procedure, pad_sample

# Each fold's prepared procedure, its index, and the offsets of it and the next fold in `order`.
type Items = tuple[Procedure, Any, Any]
type Predictions = tuple[Int[Array, "f 2 width"], Float[Array, "f width c"] | None]


class _Split(Pytree):
    """A sample and its folds.

    Attributes:
        fold_of: The fold of each row.
        order: The rows sorted by fold, and then `width` entries of padding.
        width: An upper bound on the row count of a fold.
        keeps_scores: Whether to return the log posteriors, if the fits have them.
    """

    sample: Sample
    fold_of: Int[np.ndarray, " n"]
    order: Int[np.ndarray, " n+width"]
    key: PRNGKeyArray
    width: int = static()
    keeps_scores: bool = static()


def remove_fold(sample: Sample, fold_of: Int[np.ndarray, " n"], fold: int) -> Sample:
    """The training sample of a fold, whose own rows get weight zero."""
    return sample.reweighted(sample.host_weights * (fold_of != fold))


def predict_folds(
    procedure: Procedure,
    sample: Sample,
    fold_of: Int[np.ndarray, " n"],
    folds: Int[np.ndarray, " f"],
    key: PRNGKeyArray,
    mesh: Mesh | None,
    keeps_scores: bool,
) -> Iterator[tuple[Any, ...]]:
    """For each fold: its rows, their codes and scores; and the next fold's rows and their codes.

    All come from the fit without the first fold. A code is -1, or the fold is omitted, wherever an
    unbatched fit is needed, to predict or to report a failure.
    """
    procedures = _prepare_folds(procedure, sample, fold_of, folds)
    if procedures is None:
        return
    fold_of, folds = fold_of.astype(np.int32), folds.astype(np.int32)
    # NumPy sorts the narrowest integers by radix.
    order = np.argsort(fold_of.astype(np.min_scalar_type(-fold_of.max() - 1)), kind="stable")
    pairs = np.column_stack([folds, (folds + 1) % (fold_of.max() + 1)])
    starts, stops = (np.searchsorted(fold_of[order], pairs, side) for side in ("left", "right"))
    padded = pad_sample(procedure, sample)
    padding = padded.n_rows - sample.n_rows
    # Folds of equal size then have one width for all the row counts in a bucket.
    even_width = -(-padded.n_rows // int(fold_of.max() + 1))
    width = even_width << (-(-int((stops - starts).max()) // even_width) - 1).bit_length()
    padded_order = np.pad(order.astype(np.int32), (0, padding + width))
    split = _Split(padded, np.pad(fold_of, (0, padding)), padded_order, key, width, keeps_scores)
    codes, scores = _sweep_folds(split, (procedures, folds, starts.astype(np.int32)), mesh)
    for index in range(len(folds)):
        rows, next_rows = (order[a:b] for a, b in zip(starts[index], stops[index], strict=True))
        yield (
            rows,
            codes[index, 0, : len(rows)],
            None if scores is None else scores[index, : len(rows)],
            next_rows,
            codes[index, 1, : len(next_rows)],
        )


def _prepare_folds(
    procedure: Procedure, sample: Sample, fold_of: np.ndarray, folds: np.ndarray
) -> Procedure | None:
    """The prepared procedures, stacked; None if one raises, or they differ in structure."""
    try:
        prepared = [procedure.prepare(remove_fold(sample, fold_of, fold)) for fold in folds]
        return jax.tree.map(lambda *leaves: np.stack(leaves), *prepared)
    except ValueError:
        return None


def _estimate_seconds(split: _Split, items: Items, _: Any) -> float:
    return len(items[1]) * estimate_fit_seconds(items[0], split.sample)


@with_dtype_and_cost(_estimate_seconds)
def _sweep_folds(split: _Split, items: Items, mesh: Mesh | None) -> Predictions:
    return replicates.map_fit_batches(
        _predict_batch, split, items, items[0], split.sample.x.shape, mesh
    )


def _predict_batch(split: _Split, items: Items) -> Predictions:
    sample = split.sample

    def predict_fold(procedure: Procedure, fold: Array, starts: Array) -> Any:
        training = sample.reweighted(sample.row_weights * (split.fold_of != fold))
        fit = fit_with_status(procedure, training, split.key, eager=True)
        rows = split.order[starts[:, None] + np.arange(split.width, dtype=np.int32)]
        codes = fit.rule.choose(sample.x[rows.ravel()]).reshape(rows.shape)
        scores = None
        if split.keeps_scores and isinstance(fit, PosteriorFit):
            scores = fit.get_scoring_rule().score_observed(sample.x[rows[0]])
        return mask_failed_result(codes, fit.status == Status.OK), scores

    return jax.vmap(predict_fold)(*items)
