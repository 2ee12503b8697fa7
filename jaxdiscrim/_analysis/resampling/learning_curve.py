"""The error of a procedure against the training size, estimated from subsamples of the data."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxdiscrim._analysis.resampling import replicates, subsample_fits
from jaxdiscrim._analysis.resampling.learning_curve_result import LearningCurve
from jaxdiscrim._analysis.resampling.replicates import require_supervised
from jaxdiscrim._data.costs import CostsLike, read_costs
from jaxdiscrim._data.typing import LabelsLike, NumbersLike, TableLike
from jaxdiscrim._data.validation import KeyLike, read_count, read_key, require_eager, require_valid
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._fitting.procedure import Procedure, read_sample
from jaxdiscrim._metrics.costs import prepare_costs

_MAX_REPEATS = 20
_MAX_ROWS_TIMES_REPEATS = 10**5
_MAX_EXPANDED_ROWS = 10**7
_MAX_SMALL_SIZE_COUNT = 10
_MIN_ROWS_PER_CLASS = 5
_MAX_FAILED_SHARE = 0.05


class _SizeSummary(NamedTuple):
    """The losses of the refits at one size, on the rows that each held out."""

    row_means: Float[np.ndarray, " n"]
    row_variances: Float[np.ndarray, " n"]
    deviations: Float[np.ndarray, " r"]


def estimate_learning_curve(
    procedure: Procedure,
    x: TableLike | Sample,
    y: LabelsLike | None = None,
    *,
    sizes: NumbersLike | None = None,
    repeats: int | None = None,
    costs: CostsLike | None = None,
    weights: NumbersLike | None = None,
    key: KeyLike = 0,
    classes: LabelsLike | None = None,
) -> LearningCurve:
    """Estimate the error on new rows against the number of training rows.

    The whole procedure is fitted to random subsamples with the class shares of the data, and
    scored on the other rows. The subsamples of successive sizes are nested, so the curve is smooth.

    Args:
        procedure: A supervised procedure, not a fit.
        x: An array, nested list or frame; or a labelled `Sample`.
        y: The labels.
        sizes: The training row counts, up to 90% of the rows. By default they fall from there to
            about five rows a class, or to the last size at which the procedure can be fitted.
        repeats: The number of random orders of the rows, each of which gives 10 refits a size. By
            default 20, and fewer above 5,000 rows.
        costs: `costs[true, predicted]`, or a frame by class name, to measure the expected cost.
        weights: Whole-number row frequencies. Each row counts as that many separate rows.
        key: A JAX key or an integer, for the subsamples and for any random starts.
        classes: The possible labels, in order.

    Returns:
        The sizes, errors and 95% intervals, with `predict` to extrapolate in 1/n.

    Raises:
        TypeError: Under a JAX transformation. The subsamples are drawn on the host.
        ValueError: For invalid input, or if every fit at one of `sizes` fails.

    Example:
        >>> import jaxdiscrim as jd
        >>> sample = jd.GaussianMixture([[0, 0], [2, 0]]).draw(0, 200)
        >>> curve = jd.estimate_learning_curve(jd.LDA(), sample, sizes=[10, 40, 160])
        >>> bool(curve.errors[0] > curve.errors[-1] > curve.predict(1000))
        True
    """
    require_eager("estimate_learning_curve")
    require_supervised(procedure)
    sample = expand_rows(read_sample(procedure, x, y, weights=weights, classes=classes))
    return compute_learning_curve(
        procedure, sample, sizes=sizes, repeats=repeats, costs=costs, key=key
    )


def has_whole_weights(sample: Sample) -> bool:
    """Return whether `expand_rows` accepts the sample."""
    weights = sample.host_weights
    return sample.weights is None or bool(
        np.allclose(weights, weights.round(), rtol=1e-9) and weights.sum() <= _MAX_EXPANDED_ROWS
    )


def expand_rows(sample: Sample) -> Sample:
    """An unweighted sample on the host, in which each row is repeated as often as its weight."""
    sample = sample.fetch_unless_on_one_device()
    if sample.weights is None:
        return sample
    if not has_whole_weights(sample):
        raise ValueError(
            f"weights must be whole numbers with a sum of at most {_MAX_EXPANDED_ROWS}, since "
            f"subsamples count rows, got {np.array2string(sample.host_weights, threshold=8)}."
        )
    rows = np.repeat(np.arange(sample.n_rows), sample.host_weights.round().astype(int))
    unweighted = sample.copy_with(weights=None, given_weights=None, dropped=None, index=None)
    return jax.tree.map(lambda leaf: leaf[rows], unweighted)


def compute_learning_curve(
    procedure: Procedure,
    sample: Sample,
    *,
    sizes: Any = None,
    repeats: int | None = None,
    costs: CostsLike | None = None,
    key: KeyLike = 0,
    shares: Float[np.ndarray, " c"] | None = None,
    priors: Float[np.ndarray, " c"] | None = None,
    min_size: int = 0,
) -> LearningCurve:
    """The curve of an unweighted sample.

    `shares` are those of the classes in training, and `priors` in testing; by default both are the
    sample's own. `min_size` bounds the default sizes.
    """
    codes = np.asarray(sample.y)
    class_counts = np.bincount(codes, minlength=sample.n_classes)
    draws = _order_draws(sample, class_counts, shares)
    size_list = _read_sizes(sizes, int(np.count_nonzero(class_counts)), len(draws), min_size)
    if repeats is None:
        repeats = int(np.clip(_MAX_ROWS_TIMES_REPEATS // len(codes), 1, _MAX_REPEATS))
    ranks = subsample_fits.draw_class_ranks(codes, read_count(repeats, "repeats"), read_key(key))
    cost_matrix = prepare_costs(read_costs(costs), sample)
    loss_table = (
        1 - np.eye(sample.n_classes) if cost_matrix is None else np.asarray(cost_matrix.matrix)
    )
    priors = class_counts / len(codes) if priors is None else priors
    row_weights = priors[codes] / class_counts[codes]
    summaries: list[_SizeSummary] = []
    class_sizes, statuses, convergence = [], [], []
    for size in size_list[::-1]:
        counts = np.bincount(draws[:size], minlength=sample.n_classes)
        masks, is_optional = ranks < counts[codes], sizes is None and len(summaries) >= 2
        try:
            predicted, status, converged = subsample_fits.predict_from_subsamples(
                procedure, sample, masks, read_key(key)
            )
        except ValueError as error:
            if is_optional:
                break
            raise ValueError(f"The fits to {size} rows failed. {error}") from None
        if is_optional and np.mean((status != 0) | ~converged) > _MAX_FAILED_SHARE:
            break
        if status.all():
            replicates.report_failures(
                status, converged, f"{type(procedure).__name__} ({size} rows)"
            )
        is_scored = ~masks & (status == 0)[:, None]
        summaries.append(_summarize_losses(loss_table[codes, predicted], is_scored, row_weights))
        class_sizes.append(counts)
        statuses.append(status)
        convergence.append(converged)
    replicates.report_failures(
        np.concatenate(statuses),
        np.concatenate(convergence),
        type(procedure).__name__,
    )
    curve = _assemble_curve(summaries[::-1], np.array(class_sizes[::-1]), row_weights)
    return curve.copy_with(max_error=float(loss_table.max()))


def _order_draws(sample: Sample, class_counts: np.ndarray, shares: np.ndarray | None) -> np.ndarray:
    """The class of each successive training row, up to the largest size."""
    if np.count_nonzero(class_counts) < 2 or (class_counts == 1).any():
        raise ValueError(
            "A learning curve needs two or more classes, each with a row to fit and one to hold "
            f"out, got {dict(zip(sample.classes or (), class_counts.tolist(), strict=True))}; add "
            "rows, or merge classes."
        )
    max_counts = subsample_fits.count_trainable_rows(class_counts)
    if shares is None:
        return subsample_fits.order_class_draws(class_counts / class_counts.sum(), max_counts)
    max_size = max(int((max_counts / shares).min() + 1e-9), len(shares))
    return subsample_fits.order_class_draws(shares, max_counts)[:max_size]


def _read_sizes(sizes: Any, class_count: int, max_size: int, min_size: int) -> np.ndarray:
    if sizes is not None:
        counts = np.array([read_count(size, "sizes", class_count) for size in np.ravel(sizes)])
        require_valid(len(counts) > 0, len(counts), "The length of sizes", "positive")
        limit = f"at most {max_size}, which leaves a tenth of each class to hold out"
        require_valid(counts <= max_size, counts, "sizes", limit)
        return np.unique(counts)
    smallest = max(min(_MIN_ROWS_PER_CLASS * class_count, max_size // 2), min_size, class_count + 1)
    # The sizes that the extrapolation uses are evenly spaced, however wide the range is.
    large = max_size / 2 ** (np.arange(4) / 2)
    step_count = int(np.clip(2 * np.log2(large[-1] / smallest), 0, _MAX_SMALL_SIZE_COUNT))
    small = np.geomspace(smallest, large[-1], step_count + 1)
    return np.unique(np.clip(np.r_[small, large].round(), smallest, max_size).astype(int))


def _summarize_losses(
    losses: Float[np.ndarray, "r n"], is_scored: Bool[np.ndarray, "r n"], row_weights: np.ndarray
) -> _SizeSummary:
    counts, totals = is_scored.sum(axis=0), (losses * is_scored).sum(axis=0)
    # Where fits failed, a row may have no prediction. It then takes the mean loss.
    means = np.where(counts > 0, totals / np.maximum(counts, 1), totals.sum() / counts.sum())
    residuals = (losses - means) * is_scored
    variances = np.einsum("rn,rn->n", residuals, residuals) / np.maximum(counts - 1, 1)
    with np.errstate(invalid="ignore"):  # A failed fit has no deviation.
        return _SizeSummary(means, variances, residuals @ row_weights / (is_scored @ row_weights))


def _assemble_curve(
    summaries: list[_SizeSummary], class_sizes: Int[np.ndarray, "s c"], row_weights: np.ndarray
) -> LearningCurve:
    """A row affects the curve as a test row, through its mean loss, and as a training row.

    The second effect grows with the share of the rows in training, and with how much the refits
    differ: in their true errors, and row by row. The factor 2 makes the total about twice the
    binomial variance for large training sets with no signal, as in `cross_validate`.
    """
    means, variances, deviations = map(np.array, zip(*summaries, strict=True))
    sizes, errors = class_sizes.sum(axis=1), means @ row_weights
    test_effects = (means - errors[:, None]) * row_weights
    shares, row_noise = sizes / len(row_weights), variances @ row_weights**2
    refit_variances = np.nanvar(deviations, axis=1)
    error_variances = np.maximum(refit_variances - row_noise / (1 - shares), 0)
    instability = np.sqrt(shares * (2 * row_noise + error_variances))
    overlap = np.minimum.outer(sizes, sizes) / np.maximum.outer(sizes, sizes)
    covariance = test_effects @ test_effects.T + np.outer(instability, instability) * overlap**0.5
    covariance += np.diag(refit_variances / deviations.shape[1])
    return LearningCurve(sizes, errors, covariance, class_sizes, deviations, len(row_weights))
