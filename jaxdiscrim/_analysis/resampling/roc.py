"""The receiver operating characteristic of weighted predictions, and the area under it."""

import numpy as np
from jaxtyping import Bool, Float


def compute_roc_curve(
    scores: Float[np.ndarray, " n"],
    is_positive: Bool[np.ndarray, " n"],
    weights: Float[np.ndarray, " n"],
) -> tuple[Float[np.ndarray, " t"], Float[np.ndarray, " t"]]:
    """The false and true positive rates at each distinct threshold; NaN if a side has no rows."""
    order = np.argsort(-scores)
    is_last_of_tie = np.r_[np.diff(scores[order]) != 0, True]
    totals = np.cumsum(np.stack([~is_positive, is_positive])[:, order] * weights[order], axis=1)
    with np.errstate(invalid="ignore"):
        rates = np.pad(totals[:, is_last_of_tie], ((0, 0), (1, 0))) / totals[:, -1:]
    return rates[0], rates[1]


def compute_auc(
    scores: Float[np.ndarray, " n"],
    is_positive: Bool[np.ndarray, " n"],
    weights: Float[np.ndarray, " n"],
) -> float:
    """The probability that a positive row outscores a negative one, with ties counting half."""
    false_rates, true_rates = compute_roc_curve(scores, is_positive, weights)
    return float(np.trapezoid(true_rates, false_rates))
