"""A robust estimator applied to each class separately."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from jaxdiscrim._core.status import Status, find_first_failure
from jaxdiscrim._core.tracing import is_concrete
from jaxdiscrim._distributions.base import Distribution
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._procedures.covariance.scatter import (
    Estimate,
    ScatterEstimator,
    count_required_rows,
    find_independent_robustly,
    standardize_rows,
)


def require_estimator(estimator: Any) -> None:
    """Raise `TypeError` for anything but a robust estimator of location and scatter."""
    if not isinstance(estimator, ScatterEstimator):
        raise TypeError(f"estimator must be `MCD()` or `SEstimator()`, got {estimator!r}.")


def require_class_rows(estimator: ScatterEstimator, distribution: Distribution) -> ScatterEstimator:
    """Raise if a class of a concrete sample has too few rows, and prepare the estimator."""
    if isinstance(distribution, Sample) and is_concrete(distribution.y, distribution.weights):
        sizes = np.bincount(np.asarray(distribution.y), distribution.host_weights)
        p = distribution.n_features
        for label, size in zip(distribution.classes or (), sizes, strict=False):
            if 0 < size < count_required_rows(p):
                raise ValueError(
                    f"{type(estimator).__name__} needs at least {count_required_rows(p)} rows in "
                    f"each class for {p} columns, but the class {label!r} has {size:g}; drop "
                    "columns, or leave out `estimator`."
                )
    return estimator.prepare(distribution)


def check_classes(estimator: ScatterEstimator, distribution: Distribution) -> Int[Array, ""]:
    """The status of the estimator's settings in every class."""
    if not isinstance(distribution, Sample):
        return estimator.status(distribution)
    codes = jax.vmap(lambda code: estimator.status(distribution.select_class(code)))(
        jnp.arange(distribution.n_classes)
    )
    return find_first_failure((~codes.any(), Status.BAD_SETTING))


def fit_by_class(estimator: ScatterEstimator, sample: Sample, key: PRNGKeyArray) -> Estimate:
    """The parameters of each class, stacked. A class with no rows gets those of all the rows."""
    return jax.lax.map(
        lambda code: estimator.solve(sample.select_class(code), key), jnp.arange(sample.n_classes)
    )


def check_exact_fits(estimates: Estimate, sample: Sample) -> Int[Array, ""]:
    """`EXACT_FIT` if an estimate has no variance in a direction in which its class varies.

    A classifier would trust that direction alone, and misclassify every row off the hyperplane.
    """

    def has_full_rank(pair: tuple[Estimate, Array]) -> Array:
        rows, *_ = standardize_rows(sample.select_class(pair[1]), jnp.int32(0))
        return pair[0].rank >= find_independent_robustly(rows).sum()

    estimates, sample = jax.lax.stop_gradient((estimates, sample))
    is_regular = jax.lax.map(has_full_rank, (estimates, jnp.arange(sample.n_classes)))
    is_absent = sample.compute_class_shares() == 0
    return find_first_failure(((is_regular | is_absent).all(), Status.EXACT_FIT))


def compute_class_residuals(
    estimator: ScatterEstimator, params: Estimate, distribution: Distribution
) -> Estimate:
    """The estimating equations of `fit_by_class`."""
    residuals = [
        estimator.equations(
            jax.tree.map(lambda leaf, code=code: leaf[code], params),
            distribution.select_class(code),
        )
        for code in range(distribution.n_classes)
    ]
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *residuals)
