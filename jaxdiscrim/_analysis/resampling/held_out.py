"""Predicting each row by a fit without its fold: in closed form, in batches, or fold by fold."""

import dataclasses
from typing import Any, Protocol, runtime_checkable

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Bool, Float, Int

from jaxdiscrim._analysis.resampling.fold_fits import predict_folds, remove_fold
from jaxdiscrim._data.validation import KeyLike, read_key
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._execution.buckets import view_on_host
from jaxdiscrim._fitting.fit import Fit
from jaxdiscrim._fitting.posterior_fit import PosteriorFit
from jaxdiscrim._fitting.procedure import (
    HostProcedure,
    Procedure,
    SupportsLeaveOneOut,
    fit_without_warnings,
)


@runtime_checkable
class SupportsLeaveOneOutScores(Protocol):
    """A procedure whose closed form for leave-one-out also gives the posterior probabilities."""

    def score_leave_one_out(self, sample: Sample) -> tuple[Any, Any] | None:
        """Return the codes of `predict_leave_one_out`, and the log posteriors up to a constant."""


@dataclasses.dataclass
class HeldOut:
    """The predictions for one assignment of folds, filled in as they are computed.

    Attributes:
        codes: Each row's class under the fit without its fold, or -1.
        adjacent_codes: The same under the fit without the fold before its own.
        merged: Whether each row lies outside its predicted group, and outside the largest group.
        scores: The log posteriors, up to a constant per row, if they are kept and exist.
        has_merged: Whether some fit merged classes.
    """

    codes: Int[np.ndarray, " n"]
    adjacent_codes: Int[np.ndarray, " n"]
    merged: Bool[np.ndarray, "2 n"]
    scores: Float[np.ndarray, "n c"] | None = None
    has_merged: bool = False

    def store_rows(self, rows: Int[np.ndarray, " m"], codes: Any, scores: Any) -> None:
        self.codes[rows] = codes
        if scores is not None:
            if self.scores is None:
                self.scores = np.full((len(self.codes), scores.shape[1]), np.nan)
            self.scores[rows] = scores


def predict_held_out(
    procedure: Procedure,
    sample: Sample,
    fold_of: Int[np.ndarray, " n"],
    key: KeyLike,
    *,
    mesh: Mesh | None,
    is_one_row_per_fold: bool,
    keeps_scores: bool,
) -> HeldOut:
    """Predict every row that has a fold, by the fastest method that applies to that fold."""
    codes, adjacent_codes = np.full((2, sample.n_rows), -1, np.int32)
    held_out = HeldOut(codes, adjacent_codes, np.zeros((2, sample.n_rows), bool))
    if is_one_row_per_fold:
        _apply_closed_form(held_out, procedure, sample, fold_of, keeps_scores)
    pending = _find_pending_folds(fold_of, held_out.codes)
    if not isinstance(procedure, HostProcedure) and len(pending) > 1:
        batches = predict_folds(
            procedure, sample, fold_of, pending, read_key(key), mesh, keeps_scores
        )
        for rows, codes, scores, next_rows, next_codes in batches:
            held_out.store_rows(rows, codes, scores)
            held_out.adjacent_codes[next_rows] = next_codes
    for fold in _find_pending_folds(fold_of, held_out.codes):
        fit = _fit_without_fold(procedure, remove_fold(sample, fold_of, fold), key, fold)
        _apply_fit(held_out, fit, sample, fold_of, fold, keeps_scores)
    return held_out


def _apply_closed_form(
    held_out: HeldOut, procedure: Any, sample: Sample, fold_of: np.ndarray, keeps_scores: bool
) -> None:
    codes, scores = None, None
    if keeps_scores and isinstance(procedure, SupportsLeaveOneOutScores):
        codes, scores = procedure.score_leave_one_out(sample) or (None, None)
    if codes is None and isinstance(procedure, SupportsLeaveOneOut):
        codes = procedure.predict_leave_one_out(sample)
    if codes is not None:
        held_out.codes = np.where(fold_of < 0, -1, codes)
    if scores is not None:
        held_out.scores = np.require(scores, requirements="W")
        held_out.scores[fold_of < 0] = np.nan


def _apply_fit(
    held_out: HeldOut, fit: Fit, sample: Sample, fold_of: np.ndarray, fold: int, keeps_scores: bool
) -> None:
    rows = np.flatnonzero(fold_of == fold)
    next_rows = np.flatnonzero(fold_of == (fold + 1) % (fold_of.max() + 1))
    x = view_on_host(sample.x)[np.r_[rows, next_rows]]
    codes = np.asarray(fit.rule.anonymous().predict(x))
    scores = None
    if keeps_scores and isinstance(fit, PosteriorFit):
        scores = np.asarray(fit.get_scoring_rule().anonymous().scores(x))[: len(rows)]
    held_out.store_rows(rows, codes[: len(rows)], scores)
    held_out.adjacent_codes[next_rows] = codes[len(rows) :]
    if (class_groups := fit.get_class_groups()) is not None:
        held_out.merged[:, rows] = _find_group_errors(
            class_groups, sample, rows, codes[: len(rows)]
        )
        held_out.has_merged |= bool(np.bincount(class_groups + 1)[1:].max() > 1)


def _find_pending_folds(fold_of: np.ndarray, codes: np.ndarray) -> Int[np.ndarray, " f"]:
    """The folds that hold a row with no prediction yet."""
    return np.flatnonzero(np.bincount(fold_of[(codes < 0) & (fold_of >= 0)]))


def _fit_without_fold(procedure: Procedure, training: Sample, key: KeyLike, fold: int) -> Fit:
    try:
        return fit_without_warnings(procedure, training, key)
    except ValueError as error:
        raise ValueError(f"The fit without fold {fold} failed. {error}") from None


def _find_group_errors(
    class_groups: np.ndarray, sample: Sample, rows: np.ndarray, codes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Whether each row lies outside its predicted group, and outside the largest group."""
    true_groups = class_groups[sample.y]
    # Largest in the whole sample: among near equals, the held-out row's group is always smaller.
    largest_group = np.bincount(true_groups + 1, sample.host_weights)[1:].argmax()
    return true_groups[rows] != class_groups[codes], true_groups[rows] != largest_group
