"""The error of a whole procedure on held-out rows."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict, Unpack, overload

import numpy as np
from jaxtyping import Float, Int

from jaxdiscrim._analysis.resampling import replicates
from jaxdiscrim._analysis.resampling.comparison import CrossValidationComparison
from jaxdiscrim._analysis.resampling.cross_validation_result import (
    MAX_STORED_SCORES,
    CrossValidation,
    compute_loss_variance,
    get_loss_matrix,
)
from jaxdiscrim._analysis.resampling.fold_dependence import (
    MAX_INFLATION,
    estimate_effective_size,
    estimate_inflation,
)
from jaxdiscrim._analysis.resampling.folds import assign_folds, read_groups
from jaxdiscrim._analysis.resampling.held_out import HeldOut, predict_held_out
from jaxdiscrim._analysis.resampling.simulation import read_procedures
from jaxdiscrim._core.status import warn_user
from jaxdiscrim._data.costs import CostsLike, read_costs
from jaxdiscrim._data.factors import find_unlearned_levels, is_in_one_fold
from jaxdiscrim._data.frames import Names, require_aligned
from jaxdiscrim._data.typing import LabelsLike, NumbersLike, TableLike
from jaxdiscrim._data.validation import KeyLike, require_eager
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._execution.sharding import get_row_sharding
from jaxdiscrim._fitting.procedure import Procedure, read_sample
from jaxdiscrim._metrics.costs import prepare_costs

type Procedures = Sequence[Procedure] | Mapping[Any, Procedure]


class _Options(TypedDict, total=False):
    folds: int | str
    repeats: int
    groups: LabelsLike | None
    weights: NumbersLike | None
    costs: CostsLike | None
    key: KeyLike
    classes: LabelsLike | None


@overload
def cross_validate(
    procedure: Procedure,
    x: TableLike | Sample,
    y: LabelsLike | None = None,
    **options: Unpack[_Options],
) -> CrossValidation: ...


@overload
def cross_validate(
    procedure: Procedures,
    x: TableLike | Sample,
    y: LabelsLike | None = None,
    **options: Unpack[_Options],
) -> CrossValidationComparison: ...


def cross_validate(
    procedure: Procedure | Procedures,
    x: TableLike | Sample,
    y: LabelsLike | None = None,
    *,
    folds: int | str = 10,
    repeats: int = 1,
    groups: LabelsLike | None = None,
    weights: NumbersLike | None = None,
    costs: CostsLike | None = None,
    key: KeyLike = 0,
    classes: LabelsLike | None = None,
) -> CrossValidation | CrossValidationComparison:
    """Estimate the error on new rows by repeating the whole fit without each fold in turn.

    Any selection of columns or merging of classes is repeated inside each fold. Held-out rows get
    weight zero, so all folds share one compilation. A weighted row is held out whole.

    Args:
        procedure: A supervised procedure, not a fit; or a list or dict of them, to compare on the
            same folds.
        x: An array, nested list or frame; or a labelled `Sample`.
        y: The labels.
        folds: The number of folds, stratified by class, or "loo" to leave out one row at a time.
            That takes a closed form where the procedure has one, and equals refitting.
        repeats: The number of random assignments of the folds to average over.
        groups: A label per row. Rows of one group stay in one fold, and "loo" leaves out a group.
        weights: Row frequencies.
        costs: `costs[true, predicted]`, as a matrix or a frame by name. The error is then the mean
            cost. The rule minimises that cost only if the procedure has the same `costs`.
        key: A JAX key or an integer, for the folds and for any random starts.
        classes: The possible labels, in order.

    Returns:
        The error with its interval, the confusion matrix, and the held-out predictions and
        probabilities. For a list or dict, a comparison that holds these for each procedure.

    Raises:
        TypeError: Under a JAX transformation. The folds are assigned on the host.
        ValueError: For invalid input, or if the fit fails without some fold.

    Example:
        >>> import jaxdiscrim as jd
        >>> x, y = [0, 1, 2, 8, 7, 9, 10, 11], list("aaaabbbb")
        >>> jd.cross_validate(jd.LDA(), x, y, folds="loo").error
        0.125
    """
    names, procedures = read_procedures(procedure)
    for member in procedures:
        replicates.require_supervised(member)
    require_eager("cross_validate", "call it in a loop, where new settings do not recompile")
    require_aligned(x=x, y=y, weights=weights, groups=groups)
    samples: dict[str, Sample] = {}
    mesh: Any = None
    for member in procedures:
        if member.missing not in samples:
            sample = read_sample(member, x, y, weights=weights, classes=classes)
            sharding = get_row_sharding(sample.x)
            mesh = None if sharding is None else sharding.mesh
            # Over a mesh, each device takes some folds.
            samples[member.missing] = sample.fetch_unless_on_one_device()
        member.prepare(samples[member.missing])
    cost_matrices = {name: _read_cost_matrix(costs, sample) for name, sample in samples.items()}
    # A procedure that drops incomplete rows uses a subset of the rows of one that does not.
    largest_sample = max(samples.values(), key=lambda sample: np.count_nonzero(sample.host_weights))
    group_codes = read_groups(groups, largest_sample.n_rows)
    assignments = assign_folds(largest_sample, folds, repeats, group_codes, key)
    is_leave_one_out, results = isinstance(folds, str), []
    for member in procedures:
        sample = samples[member.missing]
        fold_of = np.where(sample.host_weights > 0, assignments, -1)
        runs = [
            predict_held_out(
                member,
                sample,
                assignment,
                key,
                mesh=mesh,
                is_one_row_per_fold=is_leave_one_out and groups is None,
                keeps_scores=fold_of.size * sample.n_classes <= MAX_STORED_SCORES,
            )
            for assignment in fold_of
        ]
        results.append(
            _summarize_runs(
                runs, sample, fold_of, group_codes, cost_matrices[member.missing], is_leave_one_out
            )
        )
    _warn_of_unlearned(results)
    if isinstance(procedure, Procedure):
        return results[0]
    return CrossValidationComparison(tuple(results), names, group_codes)


def _read_cost_matrix(costs: Any, sample: Sample) -> Float[np.ndarray, "c c"] | None:
    ordered = prepare_costs(read_costs(costs), sample)
    return None if ordered is None else np.asarray(ordered.matrix, float)


def _summarize_runs(
    runs: list[HeldOut],
    sample: Sample,
    fold_of: Int[np.ndarray, "r n"],
    group_codes: Int[np.ndarray, " n"] | None,
    costs: Float[np.ndarray, "c c"] | None,
    is_leave_one_out: bool,
) -> CrossValidation:
    c, weights, true_codes = sample.n_classes, sample.host_weights, np.asarray(sample.y)
    total_weight, loss_matrix = weights.sum(), get_loss_matrix(costs, c)
    cells = true_codes * c + np.maximum([run.codes for run in runs], 0)
    confusion = np.mean([np.bincount(row, weights, c * c) for row in cells], 0).reshape(c, c)
    losses = loss_matrix.ravel()[cells]
    repeat_errors = (losses * weights).sum(axis=1) / total_weight
    error, variance = float(repeat_errors.mean()), compute_loss_variance(confusion, loss_matrix)
    effective_size = estimate_effective_size(losses - error, variance, weights, group_codes)
    inflation = MAX_INFLATION
    if not is_leave_one_out:
        disagreement = np.mean([weights @ (run.adjacent_codes != run.codes) for run in runs])
        rate = 1 - confusion.trace() / total_weight
        n_folds = fold_of.max() + 1
        inflation = estimate_inflation(disagreement / total_weight, rate, n_folds, effective_size)
    merged_errors = [None, None]
    if any(run.has_merged for run in runs):
        merged_errors = np.mean([run.merged @ weights / total_weight for run in runs], 0).tolist()
    scaled_confusion = confusion * sample.weight_scale
    is_unweighted = sample.weights is None or sample.remove_dropped_rows().weights is None
    return CrossValidation(
        error=error,
        standard_error=inflation * (variance / effective_size) ** 0.5,
        confusion=confusion.astype(int) if is_unweighted and len(runs) == 1 else scaled_confusion,
        baseline=float((confusion.sum(axis=1) @ loss_matrix).min() / total_weight),
        merged_error=merged_errors[0],
        merged_baseline=merged_errors[1],
        codes=_stack_repeats([run.codes for run in runs]),
        folds=_stack_repeats(list(fold_of)),
        effective_size=effective_size,
        classes=sample.classes or (),
        inflation=inflation,
        unlearned=_merge_names(_find_unlearned_classes(sample, row) for row in fold_of),
        unlearned_levels=_merge_names(
            find_unlearned_levels(sample.x, sample.columns, row) for row in fold_of
        ),
        repeat_errors=repeat_errors,
        scores=_stack_repeats([run.scores for run in runs]),
        true_codes=np.array(sample.mask_dropped_rows(true_codes)),
        weights=None if sample.weights is None else np.array(weights),
        costs=costs,
        n_dropped=int(sample.n_dropped),
        index=sample.index,
    )


def _stack_repeats(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 or values[0] is None else np.stack(values)


def _merge_names(name_lists: Iterable[Names]) -> Names:
    """The distinct names, in order of first appearance."""
    return tuple(dict.fromkeys(itertools.chain.from_iterable(name_lists)))


def _find_unlearned_classes(sample: Sample, fold_of: np.ndarray) -> Names:
    """The classes whose rows all lie in one fold."""
    is_unlearned = is_in_one_fold(np.asarray(sample.y), fold_of, sample.n_classes)
    return tuple(itertools.compress(sample.classes or (), is_unlearned))


def _warn_of_unlearned(results: list[CrossValidation]) -> None:
    if classes := _merge_names(result.unlearned for result in results):
        warn_user(
            f"All rows of the classes {list(classes)} lie in one fold, so the fit without it "
            "cannot predict them, and the error counts them as errors. Add rows, or merge classes."
        )
    if levels := _merge_names(result.unlearned_levels for result in results):
        warn_user(
            f"All rows of the (factor, level) pairs {list(levels)} lie in one fold, so those "
            "levels contribute zero to the fit without it. Merge rare levels to avoid this."
        )
