"""A kernel estimate of the error on a sample, which has a derivative in the rule."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxdiscrim._data.costs import CostMatrix
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._distributions.smoothed_sample import choose_relative_bandwidth, compute_quantiles
from jaxdiscrim._metrics.costs import tabulate_costs
from jaxdiscrim._metrics.misclassification import Matching
from jaxdiscrim._numerics.probability.normal import compute_normal_tail
from jaxdiscrim._rules.base import Rule

_QUARTILE_RANGE = 1.349  # Of the standard normal distribution.


def compute_smoothed_error(
    rule: Rule, sample: Sample, matching: Matching, costs: CostMatrix | None = None
) -> Float[Array, ""]:
    """Compute the error rate or the expected cost, with the score margins smoothed by a kernel."""
    scores = jnp.maximum(rule.score_observed(sample.x), -1e30)
    if costs is None:
        matched_codes = jnp.asarray(matching)[sample.codes]
        probabilities = _smooth_predictions(scores, sample, matched_codes)
        return 1 - (sample.row_weights * (matched_codes >= 0)) @ probabilities / sample.size
    probabilities = lax.map(
        lambda code: _smooth_predictions(scores, sample, jnp.full(len(scores), code)),
        jnp.arange(rule.n_classes),
    ).T
    # Where three classes nearly tie, the products of pairwise probabilities sum to less than 1.
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    row_costs = (probabilities * tabulate_costs(rule, matching, costs)[sample.codes]).sum(axis=1)
    return sample.row_weights @ row_costs / sample.size


def _smooth_predictions(
    scores: Float[Array, "n k"], sample: Sample, matched_codes: Int[Array, " n"]
) -> Float[Array, " n"]:
    """The smoothed indicator that each row's score of `matched_codes` exceeds all its others."""
    margins = jnp.take_along_axis(scores, matched_codes[:, None], axis=1) - scores

    def estimate_class_deviation(code: Array) -> Array:
        weights = sample.row_weights * (sample.codes == code)
        quartiles = jax.vmap(compute_quantiles, (1, None, None))(
            lax.stop_gradient(margins), weights, jnp.array([0.25, 0.75])
        )
        return (quartiles[:, 1] - quartiles[:, 0]) / _QUARTILE_RANGE

    bandwidths = (
        choose_relative_bandwidth(sample)
        * lax.map(estimate_class_deviation, jnp.arange(sample.n_classes))[sample.codes]
    )
    # A class's margin over itself has zero bandwidth, and so contributes probability 1.
    pairwise_probabilities = jnp.where(
        bandwidths > 0,
        compute_normal_tail(-margins / jnp.where(bandwidths > 0, bandwidths, 1)),
        margins >= 0,
    )
    return pairwise_probabilities.prod(axis=1)
