"""The number of rows to trim from a sample, and their selection."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxdiscrim._core.tracing import get_array_module, is_concrete
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._execution.blocks import choose_block_rows, materialize_array, sum_blocks
from jaxdiscrim._execution.custom_jvp import forbid_derivative
from jaxdiscrim._execution.sharding import choose_count_dtype
from jaxdiscrim._numerics.kernels.selection import trim_costs
from jaxdiscrim._trimming.concentration import Run


def count_trimmed(alpha: Any, sample: Sample) -> Any:
    """floor(n alpha), corrected for rounding (100 * 0.29 is 28.999999999999996); -1 if invalid."""
    xp = get_array_module(alpha, sample.size)
    rounding_factor = 1 + 2 * float(jnp.finfo(alpha.dtype).eps)
    alpha = np.asarray(alpha, np.float64) if xp is np else alpha
    count = xp.where(
        (alpha >= 0) & (alpha < 1), xp.floor(sample.size * alpha * rounding_factor), -1
    )
    return cast_row_count(sample, count)


def forbid_trimming_derivative(setting: Any) -> Any:
    """Return `alpha` or `n_trimmed` of a fit to data, so that differentiating in it raises."""
    reason = (
        "A fit to data is a step function of alpha or n_trimmed, so its derivative would be a "
        "misleading zero; use finite differences, or differentiate the fit to a model."
    )
    return setting if is_concrete(setting) else forbid_derivative(setting, reason)


def cast_row_count(sample: Sample, count: Any) -> Any:
    dtype = choose_count_dtype(sample.n_rows) if sample.weights is None else sample.weights.dtype
    return get_array_module(count).asarray(count).astype(dtype)


def trim_rows(
    costs: Float[Array, " n"], labels: Int[Array, " n"], sample: Sample, n_trimmed: Any, run: Run
) -> tuple[Float[Array, " n"], Float[Array, ""], dict[str, Any]]:
    """The final kept weight of each row, the threshold, and fields of a `ClusterFit`."""
    kept_weights, threshold = trim_costs(
        costs, sample.weights, n_trimmed, sample.shards, guess=run.threshold
    )
    # A zero-weight row is labelled as `predict` would label it.
    is_kept = jnp.where(sample.row_weights > 0, kept_weights > 0, costs <= threshold)
    labels = materialize_array(jnp.where(is_kept, labels, -1))
    k = len(run.clusters.centers)

    def count_block(block: tuple[Array, Array], is_counted: Array) -> Array:
        is_member = (block[0] == jnp.arange(k, dtype=jnp.int32)[:, None]) & is_counted
        if sample.weights is None:
            return is_member.sum(axis=1, dtype=choose_count_dtype(sample.n_rows))
        return jnp.where(is_member, block[1], 0).sum(axis=1)

    sizes = sample.shards.sum(sum_blocks(count_block, (labels, kept_weights), choose_block_rows(k)))
    counts = {"labels": labels, "sizes": sizes, "n_trimmed": jnp.asarray(n_trimmed)}
    return kept_weights, threshold, {**counts, "converged": run.converged, "n_iter": run.n_iter}


def find_untrimmed_rows(fields: dict[str, Any], costs: Float[Array, " n"]) -> Bool[Array, " n"]:
    """The rows whose weight, even if it is zero, has a derivative in the fit."""
    return (fields["labels"] >= 0) & jnp.isfinite(costs)


def is_on_threshold(costs: Float[Array, " n"], threshold: Float[Array, ""]) -> Bool[Array, " n"]:
    """Whether each cost reaches the threshold, up to rounding error."""
    return costs >= threshold * (1 - 16 * jnp.finfo(costs.dtype).eps)


def average_on_threshold(
    values: Float[Array, " n"],
    kept_weights: Float[Array, " n"],
    is_at_threshold: Bool[Array, " n"],
    sample: Sample,
) -> Float[Array, ""]:
    """The mean over the kept rows that lie on the trimming threshold, and 0 if there are none."""
    threshold_weights = is_at_threshold * jax.lax.stop_gradient(kept_weights)
    total, weight = sample.shards.sum((threshold_weights @ values, threshold_weights.sum()))
    return total / jnp.where(weight > 0, weight, 1)
