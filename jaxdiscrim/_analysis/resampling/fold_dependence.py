"""How much the dependence between held-out losses increases the variance of their mean."""

import numpy as np
from jaxtyping import Float, Int

# With no signal, the dependence between folds about doubles the variance of the estimate.
MAX_INFLATION = 1.48
_INSTABILITY_SCALE = 2.5


def estimate_inflation(
    disagreement: float, error: float, n_folds: int, effective_size: float
) -> float:
    """Held-out errors are correlated only as far as the rows of one fold change the others' rule.

    See Bates, Hastie and Tibshirani (2023), whose nested estimate takes hundreds of times the fits.

    Args:
        disagreement: The fraction of rows on which the fits without adjacent folds disagree.
        error: The misclassification rate.
        n_folds: The number of folds.
        effective_size: The number of independent rows.
    """
    # Two rows are added to each count, since a small sample may show no change by chance.
    variance = error * (1 - error) + 2 / effective_size
    instability = (disagreement + 2 / effective_size) * np.sqrt(n_folds) / (2 * variance)
    return float(1 + (MAX_INFLATION - 1) * min(_INSTABILITY_SCALE * instability, 1))


def estimate_effective_size(
    deviations: Float[np.ndarray, "r n"],
    variance: float,
    weights: Float[np.ndarray, " n"],
    group_codes: Int[np.ndarray, " n"] | None,
) -> float:
    """Kish's effective number of rows, divided by the design effect of the groups.

    Args:
        deviations: The loss of each row minus the mean loss, in each repeat.
        variance: The variance of the loss of one row.
        weights: The weight of each row, which is held out whole.
        group_codes: The group of each row, within which losses may be correlated.
    """
    squares = weights @ weights
    size = float(weights.sum() ** 2 / squares)
    if group_codes is None or variance <= 0:
        return size
    group_count = np.count_nonzero(np.bincount(group_codes, weights))
    totals = np.array([np.bincount(group_codes, weights * row) for row in deviations])
    between_variance = (totals**2).sum(axis=1).mean() * group_count / max(group_count - 1, 1)
    return size / max(float(between_variance / (variance * squares)), 1.0)
