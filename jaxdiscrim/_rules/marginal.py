"""Scoring rows with missing cells by the marginal normal densities of their observed cells."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxdiscrim._execution.blocks import map_blocks
from jaxdiscrim._numerics.linalg.conditioning import (
    MissingBlocks,
    choose_conditioning_rows,
    dispatch_by_missing_count,
    whiten_covariances,
)
from jaxdiscrim._numerics.linalg.whitening import has_variation
from jaxdiscrim._rules.base import Rule
from jaxdiscrim._rules.rules import ABSENT_CLASS_SCORE


class MarginalRule(Rule):
    """Scores `intercept` plus the log density of a row's observed cells, up to a constant per row.

    Attributes:
        intercept: The log prior of each class.
        means: The mean of each class.
        scales: The factor that standardises each column; zero for a constant column.
        whiteners: Factors of the inverse standardised covariances: one in all, or one per class.
    """

    intercept: Float[Array, " c"]
    means: Float[Array, "c p"]
    scales: Float[Array, " p"]
    whiteners: Float[Array, "g p p"]

    @property
    def n_features(self) -> int:
        return self.means.shape[-1]

    @property
    def n_classes(self) -> int:
        return self.means.shape[-2]

    def score_rows(self, x: Float[Array, "n p"]) -> Float[Array, "n c"]:
        return self._map_blocks(lambda block: self._condition_block(block)[0], x)

    def impute_rows(self, x: Float[Array, "n p"]) -> Float[Array, "n p"]:
        """Replace each NaN by its expectation given the observed cells, over all the classes."""

        def impute_block(block: Array) -> Array:
            scores, offsets = self._condition_block(block)
            deviations = jnp.where(
                self.scales > 0, 1 / jnp.where(self.scales > 0, self.scales, 1), 0
            )
            imputed = self.means[:, None] + offsets * deviations
            expectations = (jax.nn.softmax(scores, axis=1).T[..., None] * imputed).sum(axis=0)
            return jnp.where(jnp.isnan(block), expectations, block)

        return self._map_blocks(impute_block, x)

    def _map_blocks(self, function: Callable[[Array], Array], x: Array) -> Array:
        row_count = choose_conditioning_rows(self.n_features, self.n_classes)
        return map_blocks(function, x, row_count)

    def _condition_block(self, x: Array) -> tuple[Float[Array, "n c"], Float[Array, "c n p"]]:
        """The scores, and the standardised offsets from each mean with the missing ones imputed."""
        is_missing, (g, p, _) = jnp.isnan(x), self.whiteners.shape
        offsets = jnp.where(is_missing, 0, jnp.nan_to_num(x) - self.means[:, None]) * self.scales

        def condition_group(width: int, group: tuple[Array, Array]) -> tuple[Array, Array]:
            whitener, offsets = group
            precision = whitener.T @ whitener
            blocks = MissingBlocks.from_precisions(precision[None], jnp.int32(0), is_missing, width)
            imputed = jax.vmap(blocks.impute)(offsets, offsets @ precision)
            log_determinants = 2 * jnp.log(whitener.diagonal()).sum() + blocks.log_determinants
            return (log_determinants - ((imputed @ whitener.T) ** 2).sum(axis=2)) / 2, imputed

        groups = self.whiteners, offsets.reshape(g, -1, len(x), p)
        log_densities, imputed = dispatch_by_missing_count(
            lambda width: jax.lax.map(functools.partial(condition_group, width), groups), is_missing
        )
        return self.intercept + log_densities.reshape(-1, len(x)).T, imputed.reshape(offsets.shape)


def attach_marginals(
    rule: Rule,
    priors: Float[Array, " c"],
    means: Float[Array, "c p"],
    covariances: Float[Array, "g p p"],
) -> Rule:
    """Let the Bayes rule for these normal classes also score rows that hold NaN.

    Args:
        rule: The rule for complete rows, before any costs.
        priors: The prior of each class; zero for a class without rows.
        means: The class means.
        covariances: One covariance for all the classes, or one for each.
    """
    is_possible = priors > 0
    weights, location = priors / priors.sum(), abs(means).max(axis=0)
    variances = weights @ jnp.broadcast_to(covariances.diagonal(0, 1, 2), means.shape)
    # A column that varies only between the classes separates them, and must keep a scale.
    is_varying = has_variation(variances, location)
    variances = jnp.where(is_varying, variances, weights @ (means - weights @ means) ** 2)
    is_used = has_variation(variances, location)
    scales = jax.lax.stop_gradient(is_used * jax.lax.rsqrt(jnp.where(is_used, variances, 1)))
    standardized = covariances * jnp.outer(scales * is_varying, scales * is_varying)
    marginals = MarginalRule(
        jnp.where(is_possible, jnp.log(jnp.where(is_possible, priors, 1)), ABSENT_CLASS_SCORE),
        means,
        scales,
        whiten_covariances(standardized + jnp.diag(~is_used)),
    )
    return rule.copy_with(marginals=marginals, missing="marginalize")
