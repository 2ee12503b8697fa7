"""The loss of logistic discrimination. Scores have a row per class, which vectorises."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxdiscrim._core.pytree import Pytree
from jaxdiscrim._distributions.base import Distribution
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._numerics.kernels.segment_sums import multiply_upper_blocks, sum_outer_products
from jaxdiscrim._numerics.solvers.minimization import QuadraticModel
from jaxdiscrim._procedures.covariance.class_summary import ClassSummary


class LogOdds(Pytree):
    """The log odds of each later class against the first: `intercept + (x - origin) @ coef`."""

    coef: Float[Array, "p c-1"]
    intercept: Float[Array, " c-1"]
    origin: Float[Array, " p"]

    def scores(self, x: Float[Array, "n p"]) -> Float[Array, "c n"]:
        return _prepend_reference_class(self.intercept[:, None] + self.coef.T @ (x - self.origin).T)

    def compute_loss_and_gradient(
        self, distribution: Distribution
    ) -> tuple[Float[Array, ""], "LogOdds"]:
        """The mean label-smoothed loss and its gradient, whose `origin` is the mean offset."""
        # A derivative in the origin is applied to the sums, where it costs nothing per row.
        anchor = jax.lax.stop_gradient(self.origin)
        shift = self.origin - anchor
        anchored = LogOdds(self.coef, self.intercept - shift @ self.coef, anchor)

        def sum_rows(x: Array, codes: Array, weights: Array) -> tuple[Array, LogOdds]:
            losses, residuals, _ = _evaluate_rows(anchored.scores(x), codes)
            offsets, residuals = x - anchor, residuals * weights
            gradient = LogOdds(
                sum_outer_products(residuals, offsets).T, residuals.sum(axis=1), weights @ offsets
            )
            return weights @ losses, gradient

        loss, sums = _average_rows(distribution, sum_rows, self.coef)
        coef = sums.coef - jnp.outer(shift, sums.intercept)
        return loss, LogOdds(coef, sums.intercept, sums.origin - shift)

    def log_loss(self, distribution: Distribution) -> Float[Array, ""]:
        """Minus the mean log probability of the true class, without label smoothing."""

        def sum_rows(x: Array, codes: Array, weights: Array) -> Array:
            members = jax.nn.one_hot(codes, distribution.n_classes, dtype=x.dtype, axis=0)
            return -(members * jax.nn.log_softmax(self.scores(x), axis=0)).sum(axis=0) @ weights

        return _average_rows(distribution, sum_rows, self.coef)


class WhitenedLogLoss(Pytree):
    """The penalised loss in whitened coordinates, where Newton's method is well conditioned.

    A point holds the intercept and then the slopes of each later class in turn.
    """

    sample: Sample
    origin: Float[Array, " p"]
    basis: Float[Array, "p p"]
    kept: Bool[Array, " p"]
    penalty: Float[Array, ""]

    def log_odds(self, point: Array) -> LogOdds:
        table = point.reshape(-1, len(self.origin) + 1)
        return LogOdds(self.basis @ table[:, 1:].T, table[:, 0], self.origin)

    def start(self, moments: ClassSummary) -> Array:
        """LDA with the total covariance, whose scores are moderate even under separation."""
        whitened, shares = (
            moments.offsets @ self.basis,
            moments.shares + get_label_smoothing(self.origin.dtype),
        )
        table = jnp.c_[jnp.log(shares) - (whitened**2).sum(axis=1) / 2, whitened]
        return (table[1:] - table[0]).ravel()

    def compute_smoothing_gradient(self, moments: ClassSummary) -> Array:
        """The contribution of label smoothing to the gradient, from the classes that have rows."""
        shares, present = moments.shares, moments.present
        whitened = moments.offsets @ self.basis
        excess = shares - present / present.sum()
        return (
            get_label_smoothing(whitened.dtype)
            * jnp.c_[excess, shares[:, None] * whitened][1:].ravel()
        )

    def slope(self, point: Array) -> tuple[Float[Array, ""], Array]:
        """The value and gradient from unwhitened rows: faster but less accurate than `expand`."""
        value, raw_gradient = self.log_odds(point).compute_loss_and_gradient(self.sample)
        gradient, ridge = (
            jnp.c_[raw_gradient.intercept, raw_gradient.coef.T @ self.basis].ravel(),
            self._ridge,
        )
        return value + point @ ridge @ point / 2, gradient + ridge @ point

    def expand(self, point: Array) -> QuadraticModel:
        c, width = self.sample.n_classes, len(self.origin) + 1
        table = point.reshape(c - 1, width)

        def sum_rows(x: Array, codes: Array, weights: Array) -> QuadraticModel:
            design = jnp.pad(
                self.basis.T @ (x - self.origin).T, ((1, 0), (0, 0)), constant_values=1
            )
            losses, residuals, probabilities = _evaluate_rows(
                _prepend_reference_class(table @ design), codes
            )
            earlier, later = (
                (part[:, None] * design).reshape(-1, len(x))
                for part in (probabilities[:-1] * weights, probabilities[1:])
            )
            pairs = multiply_upper_blocks(earlier, later.T, (c - 1) // 2 * width)
            gradient = sum_outer_products(residuals * weights, design.T)
            return QuadraticModel(weights @ losses, gradient.ravel(), pairs)

        sums, ridge = self.sample.average(sum_rows, row_entries=2 * point.size), self._ridge
        return QuadraticModel(
            sums.value + point @ ridge @ point / 2,
            sums.gradient + ridge @ point,
            _assemble_hessian(sums.hessian, c) + ridge,
        )

    @property
    def least_inverse_hessian(self) -> Array:
        """From Böhning's (1992) bound on the curvature, which holds at every point."""
        slopes = jnp.pad(self.penalty * (self.basis**2).sum(axis=0) + ~self.kept, (1, 0))
        inverse_centring = jnp.eye(self.sample.n_classes - 1, dtype=slopes.dtype) + 1
        return jnp.kron(inverse_centring, jnp.diag(1 / (0.5 + slopes)))

    @property
    def _ridge(self) -> Array:
        slopes = self.penalty * self.basis.T @ self.basis + jnp.diag(~self.kept)
        return jnp.kron(
            make_centering_matrix(self.sample.n_classes, slopes.dtype), jnp.pad(slopes, (1, 0))
        )


def get_label_smoothing(dtype: np.dtype) -> float:
    """The share of each label that is spread over all the classes."""
    return 1e-12 if dtype == np.float64 else 2e-6


def make_centering_matrix(c: int, dtype: np.dtype) -> np.ndarray:
    """The quadratic form, in the later classes, of the squares about the mean of all c."""
    return (np.eye(c - 1) - 1 / c).astype(dtype)


def _evaluate_rows(
    scores: Float[Array, "c n"], codes: Int[Array, " n"]
) -> tuple[Float[Array, " n"], Float[Array, "c-1 n"], Float[Array, "c n"]]:
    """Each row's loss, its probabilities minus their targets, and its probabilities."""
    is_own_class, share = (
        codes == jnp.arange(len(scores))[:, None],
        get_label_smoothing(scores.dtype),
    )
    targets = (1 - share) * is_own_class.astype(scores.dtype) + share / len(scores)
    log_probabilities, probabilities = (
        jax.nn.log_softmax(scores, axis=0),
        jax.nn.softmax(scores, axis=0),
    )
    # The residual of the true class is minus the sum of the others, which avoids cancellation.
    other_residuals = jnp.where(is_own_class, 0, probabilities - targets)
    return (
        -(targets * log_probabilities).sum(axis=0),
        (other_residuals - is_own_class * other_residuals.sum(axis=0))[1:],
        probabilities,
    )


def _assemble_hessian(pairs: Array, c: int) -> Array:
    """The Hessian from the blocks E[p_j p_k z z'], j < k.

    Summing these for a diagonal block avoids p_j - p_j^2, which cancels under separation.
    """
    width = len(pairs) // (c - 1)
    blocks = pairs.reshape(c - 1, width, c - 1, width).swapaxes(1, 2)
    blocks = jnp.where(np.tri(c - 1, dtype=bool).T[..., None, None], blocks, 0)
    blocks = jnp.pad(blocks, ((0, 1), (1, 0), (0, 0), (0, 0)))
    blocks += blocks.swapaxes(0, 1)
    diagonal = jnp.where(np.eye(c, dtype=bool)[..., None, None], blocks.sum(axis=0), 0)
    return (diagonal - blocks)[1:, 1:].swapaxes(1, 2).reshape(pairs.shape)


def _average_rows(distribution: Distribution, sum_rows: Callable[..., Any], along: Array) -> Any:
    """The mean of the terms that `sum_rows` sums. A sample uses blocked matrix products."""
    if isinstance(distribution, Sample):
        return distribution.average(sum_rows, row_entries=sum(along.shape))
    one = np.ones(1, along.dtype)
    return distribution.expect(lambda x, code: sum_rows(x[None], code[None], one), along)


def _prepend_reference_class(odds: Float[Array, "c-1 n"]) -> Float[Array, "c n"]:
    return jnp.pad(odds, ((1, 0), (0, 0)))
