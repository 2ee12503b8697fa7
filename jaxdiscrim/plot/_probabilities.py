"""Plots of held-out probabilities: how well they rank the rows, and whether they are calibrated."""

from collections.abc import Hashable, Iterator

import numpy as np
from matplotlib.axes import Axes

from jaxdiscrim._analysis.resampling.comparison import CrossValidationComparison
from jaxdiscrim._analysis.resampling.cross_validation_result import CrossValidation
from jaxdiscrim._analysis.resampling.roc import compute_roc_curve
from jaxdiscrim._data.validation import read_count
from jaxdiscrim.plot._style import GREY, escape_text, get_axes, get_line_style, get_point_style

# A legend entry; and the probabilities, outcomes and weights of the rows of all repeats.
type _Series = tuple[str, np.ndarray, np.ndarray, np.ndarray]


def roc(
    result: CrossValidation | CrossValidationComparison,
    *,
    label: Hashable | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The ROC curve of the held-out probabilities, for a class against the rest.

    Args:
        result: A result of `cross_validate`. A comparison gives curves for each procedure that has
            probabilities. Repeats are pooled.
        label: The positive class. By default the second of two classes, or else each in turn.
        ax: The axes to draw on.

    Returns:
        The axes that were drawn on.
    """
    all_series = list(_iterate_series(result, label))
    ax = get_axes(ax)
    for index, (name, *rows) in enumerate(all_series):
        false_rates, true_rates = compute_roc_curve(*rows)
        text = f"{name}, AUC {np.trapezoid(true_rates, false_rates):.3f}"
        ax.plot(false_rates, true_rates, label=text, **get_line_style(index))
    return _finish_square(ax, "false positive rate", "true positive rate", "lower right")


def calibration(
    result: CrossValidation | CrossValidationComparison,
    *,
    label: Hashable | None = None,
    bins: int = 10,
    ax: Axes | None = None,
) -> Axes:
    """The observed frequency of a class against its mean held-out probability, in bins.

    Calibrated probabilities lie on the diagonal. The area of a marker grows with its bin's weight.

    Args:
        result: A result of `cross_validate`. A comparison gives curves for each procedure that has
            probabilities. Repeats are pooled.
        label: The class. By default the second of two classes, or else each in turn.
        bins: The number of bins of equal width. Empty bins are omitted.
        ax: The axes to draw on.

    Returns:
        The axes that were drawn on.
    """
    bin_count, all_series = read_count(bins, "bins"), list(_iterate_series(result, label))
    ax = get_axes(ax)
    for index, (name, probabilities, is_positive, weights) in enumerate(all_series):
        bin_of = np.searchsorted(np.linspace(0, 1, bin_count + 1)[1:-1], probabilities)
        sums = np.array([np.bincount(bin_of, weights * v) for v in (1, probabilities, is_positive)])
        totals, predicted, observed = sums[:, sums[0] > 0]
        points, style = (predicted / totals, observed / totals), get_point_style(index)
        ax.plot(*points, linewidth=1, label=name, markersize=4, **get_line_style(index) | style)
        ax.scatter(*points, s=10 + 200 * totals / totals.sum(), **style)
    return _finish_square(ax, "mean held-out probability", "observed frequency", "upper left")


def _iterate_series(
    result: CrossValidation | CrossValidationComparison, label: Hashable | None
) -> Iterator[_Series]:
    if isinstance(result, CrossValidationComparison):
        members = [
            (f"{name}: ", each) for name, each in zip(result.names, result.results, strict=True)
        ]
    elif isinstance(result, CrossValidation):
        members = [("", result)]
    else:
        raise TypeError(f"result must come from `cross_validate`, got {type(result).__name__}.")
    if all(member.scores is None for _, member in members):
        raise ValueError(
            "result has no held-out probabilities; cross-validate a procedure that has "
            "`predict_proba`, such as LDA, QDA or Logistic."
        )
    for prefix, member in members:
        if member.scores is None:
            continue
        probabilities, true_codes, weights = member.select_scored_rows(member.probabilities)
        for code in _select_classes(member, label):
            yield (
                escape_text(f"{prefix}{member.classes[code]}"),
                probabilities[..., code].ravel(),
                np.tile(true_codes == code, len(probabilities)),
                np.tile(weights, len(probabilities)),
            )


def _select_classes(result: CrossValidation, label: Hashable | None) -> list[int]:
    if label is None:
        codes = np.flatnonzero(result.confusion.sum(axis=1)).tolist()
        return codes[1:] if len(codes) == 2 else codes
    if label not in result.classes:
        raise ValueError(f"label must be one of the classes {result.classes}, got {label!r}.")
    return [result.classes.index(label)]


def _finish_square(ax: Axes, xlabel: str, ylabel: str, legend_location: str) -> Axes:
    # Explicit handles keep the entry of a name that starts with an underscore.
    lines = [line for line in ax.lines if not str(line.get_label()).startswith("_child")]
    ax.legend(lines, [line.get_label() for line in lines], loc=legend_location)  # type: ignore[call-overload]
    ax.plot([0, 1], [0, 1], color=GREY, linestyle=":", zorder=0)
    ax.set(xlabel=xlabel, ylabel=ylabel, xlim=(-0.03, 1.03), ylim=(-0.03, 1.03), aspect="equal")
    return ax
