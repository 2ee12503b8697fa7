"""Heuchenne's (1981) brackets for when the true posterior probabilities are known."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxdiscrim._core.pytree import Pytree
from jaxdiscrim._core.status import Status, mask_failed_result
from jaxdiscrim._core.tracing import get_array_module
from jaxdiscrim._data.typing import NumbersLike, TableLike
from jaxdiscrim._data.validation import require_valid
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._execution.compilation import jit
from jaxdiscrim._execution.precision import with_working_dtype
from jaxdiscrim._metrics.score_bounds import Bracket

_SUM_TOLERANCE = 1e-5  # The allowed deviation of a sum of float32 probabilities from 1.


class PosteriorBounds(Pytree):
    """Sharp (lowest, highest) brackets. All but the first depend on the posterior only through v.

    Attributes:
        residual_variance: v = 1 - E sum_j eta_j^2, for the posterior eta.
        any_rule_success: The probability that an arbitrary rule is correct.
        worst_rule_success: The same for the rule that predicts the least probable class.
        bayes_success: The same for the rule that predicts the most probable class.
        bayes_error: The probability that this last rule is incorrect.
    """

    residual_variance: Float[Array, ""]
    any_rule_success: Bracket
    worst_rule_success: Bracket
    bayes_success: Bracket
    bayes_error: Bracket


def posterior_bounds(
    posteriors: TableLike, *, weights: NumbersLike | None = None
) -> PosteriorBounds:
    """Brackets on the best and worst rules, from the true P(class | x) at each row.

    They are invalid for fitted scores or estimated probabilities: use `score_bounds` for those.

    Args:
        posteriors: One row per point and one column per class.
        weights: Row frequencies.

    Returns:
        The residual variance, and the brackets on the success and error probabilities.

    Raises:
        ValueError: If a row is not a vector of probabilities. Traced, the result is NaN.

    Example:
        >>> import jaxdiscrim as jd
        >>> jd.posterior_bounds([[0.75, 0.25], [0.25, 0.75]]).bayes_error.tolist()
        [0.25, 0.375]
    """
    sample = Sample(posteriors, weights=weights)
    if sample.n_features < 2:
        raise ValueError("posteriors must have a column for each of at least two classes, got 1.")
    table = get_array_module(sample.x).asarray(sample.x)
    require_valid(table >= 0, table, "posteriors", "probabilities")
    totals = table.sum(axis=1)
    require_valid(
        abs(totals - 1) <= _SUM_TOLERANCE, totals, "The sum of each row of posteriors", "1"
    )
    return _compute_posterior_bounds(sample.pad_rows())


@with_working_dtype
@jit
def _compute_posterior_bounds(sample: Sample) -> PosteriorBounds:
    c = sample.n_features
    extremes, excess = sample.expect(
        lambda eta, _: (jnp.stack([eta.min(), eta.max()]), ((eta - 1 / c) ** 2).sum())
    )
    r, s = excess + 1 / c, jnp.sqrt(c * (c - 1) * excess)
    best = jnp.minimum(jnp.stack([r, (1 + s) / c]), 1)
    worst = jnp.maximum(jnp.stack([(1 - s) / c, (1 - r) / (c - 1)]), 0)
    is_valid = (sample.x >= 0).all() & (abs(sample.x.sum(axis=1) - 1) <= _SUM_TOLERANCE).all()
    bounds = PosteriorBounds(1 - best[0], extremes, worst, best, 1 - best[::-1])
    return mask_failed_result(bounds, is_valid & (sample.status() == Status.OK))
