"""Least squares of the class indicators, with bounds that need no model (Heuchenne, 1981)."""

from typing import Any, ClassVar, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxdiscrim._core.pytree import static
from jaxdiscrim._core.status import Status
from jaxdiscrim._data.costs import CostMatrix, CostsLike, read_costs
from jaxdiscrim._data.frames import Names, require_aligned
from jaxdiscrim._data.typing import LabelsLike, NumbersLike, TableLike
from jaxdiscrim._data.validation import read_count
from jaxdiscrim._distributions.base import Distribution
from jaxdiscrim._distributions.reduced_sample import ReducedSample, reduce_sample
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._execution.blocks import choose_block_rows, map_blocks, sum_blocks
from jaxdiscrim._execution.buckets import MAX_BUCKET_SIZE
from jaxdiscrim._execution.compilation import jit
from jaxdiscrim._execution.precision import with_working_dtype
from jaxdiscrim._fitting.fit import Fit
from jaxdiscrim._metrics.costs import check_costs, prepare_costs
from jaxdiscrim._metrics.score_bounds import Bounds, score_bounds, sum_bound_terms
from jaxdiscrim._numerics.kernels.gather import find_rows_at, take_rows
from jaxdiscrim._numerics.linalg.whitening import Whitening, compute_whitening
from jaxdiscrim._procedures.covariance.class_summary import (
    ClassSummary,
    check_shape,
    check_whitening,
    require_replicates,
    summarize_classes,
)
from jaxdiscrim._procedures.discriminant.leave_one_out import (
    DowndatingProcedure,
    LeftOut,
    compute_left_out_scores,
)
from jaxdiscrim._rules.costs import apply_costs_to_indicators
from jaxdiscrim._rules.rules import LinearRule

_TOLERANCE = 1e-6
_GOLDEN_RATIO_FRACTION = (5**0.5 - 1) / 2


class IndicatorFit(Fit):
    """The result of `IndicatorRegression.fit`.

    Attributes:
        residual_variance: v, the mean over rows of the summed squared residuals.
        rho_squared: Pillai's trace over c - 1. For the dummies of a factor, Cramér's V squared.
        bounds: The bounds on the error in this sample, or in the population of a model.
        left_out: The same from the scores that each row gets when it is left out. These estimate
            the bounds for new rows. NaN if some row alone determines a coefficient, and None for
            a population.
        masked: Which classes are never predicted, or have their own mean assigned elsewhere.
        rank: The number of directions in which the data vary.
        too_wide: Whether the columns span all the rows, so that v is 0 for any labels.
        n_checked: How many rows the observed errors and `left_out` come from, if not all.
    """

    rule: LinearRule
    residual_variance: Float[Array, ""]
    rho_squared: Float[Array, ""]
    bounds: Bounds
    left_out: Bounds | None
    masked: Bool[Array, " c"]
    rank: Int[Array, ""]
    too_wide: Bool[Array, ""]
    n_checked: int | None = static(default=None)

    def scores(self, x: TableLike) -> Float[Array, "n c"]:
        """Compute the fitted class indicators.

        Args:
            x: The observations, shape (n, p), with the columns of the training data.

        Returns:
            The score of each class, shape (n, c). Each row sums to 1, but the scores can lie
            outside [0, 1], so they are not probabilities.
        """
        return self.rule.without_costs.scores(x)

    def bounds_on(
        self, x: TableLike, y: LabelsLike, *, weights: NumbersLike | None = None
    ) -> Bounds:
        """Evaluate the error bounds of this rule on other rows.

        Args:
            x: The observations, shape (n, p), with the columns of the training data.
            y: The true label of each row.
            weights: The weight of each row. None gives equal weights.

        Returns:
            The error bounds and the observed confusion matrix on these rows.
        """
        require_aligned(x=x, y=y, weights=weights)
        return score_bounds(self.scores(x), y, weights=weights, classes=self.classes)

    def named(self, columns: Names | None, classes: Names | None) -> Self:
        fit = super().named(columns, classes)
        left_out = self.left_out and self.left_out.copy_with(classes=classes)
        return fit.copy_with(bounds=self.bounds.copy_with(classes=classes), left_out=left_out)

    def is_resolved(self, sample: Sample) -> Bool[Array, ""]:
        return self.params.is_resolved()

    def caveats(self) -> list[str]:
        notes = []
        bounds, left_out = jax.device_get((self.bounds, self.left_out))
        error = None if left_out is None else left_out.observed_error
        if self.too_wide:
            notes.append(
                "The columns span all the rows (p > n - 2), so any labels are fitted exactly and "
                "the bounds are uninformative; use LDA, which shrinks, or Stepwise with "
                "cross_validate."
            )
        elif error is not None and error > bounds.error + _TOLERANCE:
            notes.append(
                f"The rule is overfitted: its leave-one-out error, {error:.3g}, exceeds the "
                f"in-sample bound, {bounds.error:.3g}. Use fewer columns."
            )
        if masked := self.classes[np.asarray(self.masked)].tolist():
            notes.append(
                f"Least squares masks the classes {masked}: each is never predicted, or its own "
                "mean is assigned elsewhere. If it lies between others, use LDA or add squares of "
                "the columns; if it is rare, give it more weight."
            )
        return notes

    def summary(self) -> str:
        p, c = self.rule.coef.shape
        rank = f" of rank {self.rank}" * bool(self.rank < p)
        title = f"Indicator regression: {c} classes, {p} columns{rank}"
        return "\n".join([f"{title}, rho^2 = {self.rho_squared:.4g}", *self.format_error_lines()])

    def format_error_lines(self) -> list[str]:
        """Format the bounds with their observed errors, and the majority-class baseline."""
        lines = [bounds.headline() for bounds in (self.bounds, self.left_out) if bounds]
        lines.append(f"always naming the largest class: error {1 - self.bounds.shares.max():.4g}")
        if self.n_checked is not None:
            lines.append(f"Observed errors are estimated from {self.n_checked} of the rows.")
        if self.rule.cost_free is not None:
            lines.append("These errors and bounds concern the rule without costs.")
        return lines


class IndicatorRegression(DowndatingProcedure[IndicatorFit]):
    """Regress each class's 0/1 indicator on the columns, and select the largest fitted value.

    Class j scores `pi_j + pi_j (m_j - m)' V^-1 (x - m)`, where V is the total covariance. Whatever
    the distribution, the rule errs with probability at most twice the residual variance.

    Args:
        max_checked: The rule and its bounds use every row. The observed errors and the
            leave-one-out correction take a second pass, over this many evenly spread rows at
            most. None means all. `cross_validate(..., folds="loo")` is always exact.
        costs: `costs[true, predicted]` in sorted class order, or a frame by class name. The rule
            then minimises the expected cost, with the scores as probabilities. The bounds and
            the observed errors of the fit still concern the rule without costs.
        missing: "raise" for a missing value, or "drop" to fit the complete rows.

    Example:
        >>> import jaxdiscrim as jd
        >>> jd.IndicatorRegression().fit([0, 1, 2, 6, 7, 8], list("aaabbb"))
        Indicator regression: 2 classes, 1 columns, rho^2 = 0.931
        in-sample: v = 0.03448, error at most 0.06897, observed 0
        leave-one-out: v = 0.07401, error at most 0.148, observed 0
        always naming the largest class: error 0.5
    """

    supervised: ClassVar[bool] = True
    shardable: ClassVar[bool] = True

    max_checked: int | None = static()
    costs: CostMatrix | None = None

    def __init__(
        self,
        *,
        max_checked: int | None = 100_000,
        costs: CostsLike | None = None,
        missing: str = "raise",
    ) -> None:
        limit = None if max_checked is None else read_count(max_checked, "max_checked")
        self._store(max_checked=limit, costs=read_costs(costs), missing=self.read_missing(missing))

    def prepare(self, distribution: Distribution) -> Self:
        check_shape(distribution, "IndicatorRegression")
        require_replicates(distribution)
        # The kernel cannot compare `max_checked` with a row count that may include padding.
        row_count = distribution.n_rows if isinstance(distribution, Sample) else 0
        max_checked = self.max_checked if row_count > (self.max_checked or 0) else None
        costs = prepare_costs(self.costs, distribution)
        return self.copy_with(costs=costs, max_checked=max_checked)

    def status(self, distribution: Distribution) -> Int[Array, ""]:
        return check_costs(self.costs)

    def solve(self, sample: Distribution, key: PRNGKeyArray | None = None) -> ClassSummary:
        return summarize_classes(sample)

    def approximate(self, distribution: Distribution) -> ClassSummary:
        return summarize_classes(distribution)

    def equations(self, params: ClassSummary, distribution: Distribution) -> ClassSummary:
        return params.residuals(distribution)

    def rule(self, params: ClassSummary) -> LinearRule:
        return apply_costs_to_indicators(_regress_indicators(params)[0], self.costs)

    def report(self, params: ClassSummary, distribution: Distribution) -> IndicatorFit:
        rule, whitening = _regress_indicators(params)
        shares, whitened = params.shares, params.offsets @ whitening.matrix
        # The scores of class j at the mean of class k, from which all else follows.
        scores_at_means = shares * (1 + whitened @ whitened.T)
        products = jnp.diag(shares) - shares[:, None] * scores_at_means
        bounds = Bounds(shares, jnp.zeros_like(shares), products, None, basis="population")
        pillai = shares @ (whitened**2).sum(axis=1)
        fit = IndicatorFit(
            params,
            apply_costs_to_indicators(rule, self.costs),
            residual_variance=jnp.maximum(products.trace(), 0),
            rho_squared=jnp.minimum(pillai / jnp.maximum(params.present.sum() - 1, 1), 1),
            bounds=bounds,
            left_out=None,
            masked=params.present & (scores_at_means.max(axis=1) > scores_at_means.diagonal()),
            rank=whitening.kept.sum(dtype=jnp.int32),
            too_wide=jnp.bool_(False),
        )
        if not isinstance(distribution, Sample):
            return fit
        fit = fit.copy_with(status=check_whitening(distribution, params, whitening))
        return self._check_rows(fit, whitening.matrix, distribution)

    def reduce_sample(self, sample: Sample) -> ReducedSample | None:
        """Reduce a large host sample to its moments and the `max_checked` rows.

        Args:
            sample: The labelled sample.

        Returns:
            The reduced sample, or None if the sample is small enough to pad or to check in full.
        """
        if self.max_checked is None or sample.n_rows <= MAX_BUCKET_SIZE:
            return None
        # A table of no columns spares a copy of the rows.
        weighted = sample.anonymous().copy_with(x=sample.x[:, :0], y=None)
        indices = np.asarray(_select_rows_eagerly(weighted, self.max_checked))
        subsample = sample.x[indices], sample.codes[indices], sample.host_weights[indices]
        return reduce_sample(sample, is_pooled=True).copy_with(subsample=subsample)

    def _downdate(self, sample: Sample, padded: Sample, keeps_scores: bool) -> LeftOut | None:
        # A subclass may use a different estimator, and the scores are not posteriors.
        if type(self) is not IndicatorRegression or self.costs is not None or keeps_scores:
            return None
        return _predict_left_out(padded), None

    def _check_rows(self, fit: IndicatorFit, whitener: Array, sample: Sample) -> IndicatorFit:
        """Add the in-sample and leave-one-out errors, which the moments do not determine."""
        size, n_rows = sample.size, sample.n_positive

        def sum_block_terms(rows: tuple[Array, ...], is_counted: Array) -> Any:
            x, codes, row_weights, weights = rows
            weights *= is_counted
            scores, left_out, is_defined = compute_left_out_scores(
                cast(LinearRule, fit.rule.without_costs), whitener, x, codes, row_weights / size
            )
            return (
                sum_bound_terms(scores, codes, weights),
                sum_bound_terms(left_out, codes, weights),
                weights @ ~is_defined,
            )

        rows = sample.x, sample.codes, sample.row_weights
        block_rows = choose_block_rows(4 * (sample.n_features + sample.n_classes))
        subsample = sample.subsample if isinstance(sample, ReducedSample) else None
        if subsample is None and self.max_checked is not None and sample.n_rows > self.max_checked:
            indices = _select_systematic_rows(sample, self.max_checked)
            subsample = take_rows(rows, indices, sample.shards)
        is_partial = subsample is not None
        if subsample is not None:
            rows = subsample
            sums = sum_blocks(
                sum_block_terms, (*rows, jnp.ones_like(rows[2]) / len(rows[2])), block_rows
            )
        else:
            sums = sample.shards.sum(
                sum_blocks(sum_block_terms, (*rows, rows[2] / size), block_rows)
            )
        in_sample_sums, left_out_sums, undefined_weight = sums
        bounds = fit.bounds.copy_with(confusion=in_sample_sums.confusion, basis="in-sample")
        # Only the small change from leaving rows out is taken from the rows that were checked.
        left_out = jax.tree.map(
            lambda full_value, checked_value, left_out_value: jnp.where(
                undefined_weight > 0, jnp.nan, full_value - checked_value + left_out_value
            ),
            *(
                part.copy_with(basis="leave-one-out")
                for part in (bounds, in_sample_sums, left_out_sums)
            ),
        )
        is_never_predicted = (
            fit.params.present & (in_sample_sums.confusion.sum(axis=0) == 0) & (not is_partial)
        )
        return fit.copy_with(
            bounds=bounds,
            left_out=left_out,
            masked=fit.masked | is_never_predicted,
            too_wide=fit.rank >= n_rows - 1,
            n_checked=self.max_checked if is_partial else None,
        )


def _regress_indicators(summary: ClassSummary) -> tuple[LinearRule, Whitening]:
    whitening, origin = compute_whitening(summary.total, summary.location), summary.center
    coef = whitening.matrix @ (whitening.matrix.T @ summary.offsets.T) * summary.shares
    rounding = summary.shares @ (summary.means - origin)
    return LinearRule(coef, summary.shares - rounding @ coef, origin), whitening


def _select_systematic_rows(sample: Sample, count: Any) -> Int[Array, " count"]:
    """One row from each of `count` strata of equal weight, jittered to avoid aliasing."""
    steps = jnp.arange(count, dtype=sample.x.dtype)
    positions = (steps + steps * _GOLDEN_RATIO_FRACTION % 1) / count
    return find_rows_at(
        positions, jax.lax.stop_gradient(sample.weights), sample.n_rows, sample.shards
    )


_select_rows_eagerly = with_working_dtype(jit(_select_systematic_rows, static_argnums=1))


@with_working_dtype
@jit
def _predict_left_out(sample: Sample) -> Int[Array, " n"]:
    rule, whitening = _regress_indicators(summary := summarize_classes(sample))
    is_resolved = check_whitening(sample, summary, whitening) == Status.OK

    def predict_block(rows: tuple[Array, Array, Array]) -> Array:
        _, left_out, is_defined = compute_left_out_scores(rule, whitening.matrix, *rows)
        return jnp.where(is_defined & is_resolved, jax.lax.argmax(left_out, 1, jnp.int32), -1)

    rows = sample.x, sample.codes, sample.row_weights / sample.size
    return map_blocks(
        predict_block, rows, choose_block_rows(4 * (sample.n_features + sample.n_classes))
    )
