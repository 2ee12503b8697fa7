"""Closed-form leave-one-out predictions of the linear rules, and what they share with QDA's."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxdiscrim._core.pytree import Pytree, static
from jaxdiscrim._data.costs import CostMatrix
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._execution.blocks import choose_block_rows, map_blocks
from jaxdiscrim._execution.buckets import remove_padding
from jaxdiscrim._fitting.fit import Fit
from jaxdiscrim._fitting.procedure import Procedure
from jaxdiscrim._numerics.kernels.argmin import PackedArgmin
from jaxdiscrim._numerics.linalg.whitening import has_variation
from jaxdiscrim._numerics.neighbors.distances import compute_squared_distances, sum_squares
from jaxdiscrim._procedures.covariance.class_summary import ClassSummary
from jaxdiscrim._rules.rules import LinearRule

MIN_DEGREES_PER_COLUMN = 2  # With fewer, LDA shrinks by default.


# Each row's class code, or -1 if a refit is required; and its log posteriors, up to a constant.
type LeftOut = tuple[Int[Array, " n"], Float[Array, "n c"] | None]


class DowndatingProcedure[F: Fit](Procedure[F]):
    """A procedure whose fit without one row follows in closed form from its fit to all rows."""

    def predict_leave_one_out(self, sample: Sample) -> Int[Array, " n"] | None:
        """Predict the class of each row from a fit without that row, in closed form.

        Args:
            sample: The labelled training sample.

        Returns:
            The class code of each row, or -1 where a refit is required. None if every row requires
            a refit, as for a subclass or with explicit shrinkage.
        """
        left_out = self._leave_one_out(sample, keeps_scores=False)
        return None if left_out is None else left_out[0]

    def score_leave_one_out(self, sample: Sample) -> LeftOut | None:
        """Compute `predict_leave_one_out` together with the posteriors.

        Args:
            sample: The labelled training sample.

        Returns:
            The class codes, and the log posteriors up to a constant per row; or None.
        """
        return self._leave_one_out(sample, keeps_scores=True)

    def _leave_one_out(self, sample: Sample, keeps_scores: bool) -> LeftOut | None:
        left_out = self._downdate(sample, sample.pad_rows().widen(), keeps_scores)
        return jax.tree.map(lambda leaf: remove_padding(leaf, sample.n_rows), left_out)

    def _downdate(self, sample: Sample, padded: Sample, keeps_scores: bool) -> LeftOut | None:
        """The results for the rows of `padded`, which is `sample` as a kernel takes it."""
        raise NotImplementedError


class Decision(Pytree):
    """The last step of a closed form: from the posteriors of a block of rows to its `LeftOut`.

    Attributes:
        costs: The misclassification costs of the procedure.
        is_fitted: Whether the fit to all rows succeeded.
        keeps_scores: Whether to return the log posteriors.
    """

    costs: CostMatrix | None
    is_fitted: Bool[Array, ""]
    keeps_scores: bool = static()

    def __call__(self, surprisals: Float[Array, "c n"], is_valid: Bool[Array, " n"]) -> LeftOut:
        """`surprisals` are minus the log posteriors, shifted per row to be nonnegative."""
        losses = surprisals
        if self.costs is not None:
            losses = self.costs.regrets.T @ jax.nn.softmax(-surprisals, axis=0)
        codes = jnp.where(is_valid & self.is_fitted, PackedArgmin.from_costs(losses).labels, -1)
        return codes, -surprisals.T if self.keeps_scores else None


def compute_left_out_scores(
    rule: LinearRule,
    whitener: Float[Array, "p p"],
    x: Float[Array, "n p"],
    codes: Int[Array, " n"],
    shares: Float[Array, " n"],
) -> tuple[Float[Array, "n c"], Float[Array, "n c"], Bool[Array, " n"]]:
    """The least-squares scores of rows, the same without each row, and where those are defined.

    Leaving a row out divides its residual by 1 - H, where its leverage H is its share of the
    weight times one plus its squared whitened distance from the mean.
    """
    scores = rule.score_rows(x)
    squared_norms = sum_squares(whitener.T @ ((x - rule.origin) * (shares > 0)[:, None]).T)
    remainder = 1 - shares * (1 + squared_norms)
    is_defined = _is_downdatable(remainder)
    residuals = jax.nn.one_hot(codes, rule.n_classes, dtype=x.dtype) - scores
    return (
        scores,
        scores - residuals * (1 / jnp.where(is_defined, remainder, 1) - 1)[:, None],
        is_defined,
    )


def predict_left_out_lda(
    sample: Sample,
    summary: ClassSummary,
    whitener: Float[Array, "p p"],
    priors: Float[Array, " c"] | None,
    is_covariance_known: bool,
    may_shrink: bool,
    decide: Decision,
) -> LeftOut:
    """The prediction for each row by LDA without it.

    Without a row of weight w and offset r from its class mean, that mean moves by `-g r`, where
    `g = w / (class weight - w)`, and the scatter loses `w (1 + g) r r'`. The new distances follow
    by Sherman and Morrison's formula.
    """
    size, n_present = sample.size, summary.present.sum()
    class_sizes = size * summary.shares
    counts = jnp.zeros(sample.n_classes, jnp.int32).at[sample.codes].add(sample.row_weights > 0)
    centers = summary.offsets @ whitener
    center_distances = compute_squared_distances(centers.T, centers)

    def predict_block(block: tuple[Array, Array, Array]) -> LeftOut:
        x, codes, weights = block
        is_own_class = codes == jnp.arange(sample.n_classes)[:, None]
        whitened = whitener.T @ (x - summary.means[codes]).T
        squared_norm, projections = sum_squares(whitened), centers @ whitened
        projections = jnp.take_along_axis(projections, codes[None], 0) - projections
        is_last = (counts[codes] == 1) & (weights > 0)
        offset_scale = class_sizes[codes] / jnp.where(is_last, np.inf, class_sizes[codes] - weights)
        distances = jnp.where(
            is_own_class,
            offset_scale**2 * squared_norm,
            squared_norm + 2 * projections + center_distances[:, codes],
        )
        remainder = jnp.ones_like(squared_norm)
        if not is_covariance_known:
            degrees = size - n_present
            downdate_weight = weights * offset_scale / degrees
            remainder -= downdate_weight * squared_norm
            distances += (
                downdate_weight
                / remainder
                * jnp.where(is_own_class, offset_scale * squared_norm, squared_norm + projections)
                ** 2
            )
            # Weights are rescaled to total at least the number of rows.
            remaining_size = jnp.maximum(size - weights, counts.sum() - (weights > 0))
            remaining_degrees = (
                (remaining_size - n_present + is_last) * (size - weights) / remaining_size
            )
            distances *= remaining_degrees / degrees
            p = has_variation(summary.within.diagonal(), summary.location).sum()
            remainder *= (MIN_DEGREES_PER_COLUMN if may_shrink else 1) * p <= remaining_degrees
        log_priors = jnp.log(summary.shares if priors is None else priors * summary.present)
        costs = distances / 2 - log_priors[:, None]
        if priors is None:
            costs += is_own_class * jnp.log(jnp.where(is_last, 1, offset_scale))
        costs = jnp.where(is_own_class & is_last, np.inf, jnp.maximum(costs, 0))
        return decide(costs, _is_downdatable(remainder))

    rows = sample.x, sample.codes, sample.row_weights
    return map_blocks(
        predict_block, rows, choose_block_rows(4 * (sample.n_features + sample.n_classes))
    )


def _is_downdatable(remainder: Array) -> Array:
    """Whether enough scatter remains along a removed row for a stable rank-one downdate."""
    return remainder > np.finfo(remainder.dtype).eps ** 0.5
