"""Quadratic discriminant analysis, with regularisation after Friedman (1989)."""

import functools
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxdiscrim._core.status import Status, find_first_failure
from jaxdiscrim._data.costs import CostsLike
from jaxdiscrim._data.typing import NumbersLike, ScalarLike
from jaxdiscrim._data.validation import read_scalar, require_valid
from jaxdiscrim._distributions.base import Distribution
from jaxdiscrim._distributions.reduced_sample import ReducedSample, reduce_sample
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._execution.compilation import jit
from jaxdiscrim._execution.precision import with_working_dtype
from jaxdiscrim._procedures.covariance import by_class
from jaxdiscrim._procedures.covariance.class_summary import (
    ClassSummary,
    check_shape,
    require_replicates,
)
from jaxdiscrim._procedures.covariance.incomplete import (
    EMEstimate,
    compute_observed_shares,
    estimate_by_em,
)
from jaxdiscrim._procedures.covariance.scatter import ScatterEstimator
from jaxdiscrim._procedures.discriminant.lda import LDA
from jaxdiscrim._procedures.discriminant.lda_fit import LDAFit
from jaxdiscrim._procedures.discriminant.leave_one_out import Decision, DowndatingProcedure, LeftOut
from jaxdiscrim._procedures.discriminant.qda_fit import QDAFit
from jaxdiscrim._procedures.discriminant.qda_leave_one_out import predict_left_out_qda
from jaxdiscrim._procedures.discriminant.qda_moments import (
    ClassCovariances,
    estimate_class_covariances,
)
from jaxdiscrim._procedures.discriminant.qda_pooling import (
    count_class_degrees,
    has_few_rows,
)
from jaxdiscrim._procedures.discriminant.qda_rule import (
    build_quadratic_fit,
    correct_bias,
    flag_class_outliers,
)
from jaxdiscrim._procedures.discriminant.robust_lda import ClassEstimates
from jaxdiscrim._rules.base import Rule
from jaxdiscrim._rules.costs import apply_costs
from jaxdiscrim._rules.marginal import attach_marginals

type Params = ClassCovariances | ClassEstimates

_MAX_COVARIANCE_ENTRIES = 2**27


class QDA(DowndatingProcedure[QDAFit]):
    """The Bayes rule for normal classes with unequal covariances, at the estimated parameters.

    Class j scores `log prior_j - log det(S_j) / 2 - (x - m_j)' S_j^-1 (x - m_j) / 2`, where S_j
    has divisor n_j - 1. Constant and redundant columns are ignored.

    A class whose covariance is singular is pooled by `p / (n_j - 1 + p)`, with a warning. So is a
    class with n_j - 1 < 2 p, unless `shrinkage` or a positive `pooling` is given.

    Args:
        priors: The probability of each class, in sorted order or as a mapping from labels. By
            default the shares in the data.
        shrinkage: The share, from 0 to 1, by which to shrink the correlations of every class
            towards zero, or "auto". That and the default choose the share as `LDA` does.
        pooling: The share, from 0 to 1, of the pooled covariance in that of each class. At 1 the
            rule is that of `LDA`.
        estimator: An `MCD` or an `SEstimator`, which is fitted to each class in place of its mean
            and covariance, and makes the rule robust.
        costs: As for `LDA`.
        missing: As for `LDA`. With an `estimator`, "marginalize" is not available.

    Example:
        >>> import jaxdiscrim as jd
        >>> fit = jd.QDA().fit([-1, 0, 1, -10, 0, 10], ["narrow"] * 3 + ["wide"] * 3)
        >>> fit.predict([-3, 0, 3]).tolist()
        ['wide', 'narrow', 'wide']
    """

    supervised: ClassVar[bool] = True
    shardable: ClassVar[bool] = True
    can_marginalize: ClassVar[bool] = True

    pooling: Float[Array, ""]
    lda: LDA
    estimator: ScatterEstimator | None = None

    def __init__(
        self,
        *,
        priors: NumbersLike | None = None,
        shrinkage: ScalarLike | str | None = None,
        pooling: ScalarLike = 0.0,
        estimator: ScatterEstimator | None = None,
        costs: CostsLike | None = None,
        missing: str = "raise",
    ) -> None:
        share = read_scalar(pooling, "pooling")
        require_valid((share >= 0) & (share <= 1), share, "pooling", "a share from 0 to 1")
        if estimator is not None:
            by_class.require_estimator(estimator)
            if missing == "marginalize":
                raise ValueError(
                    f'estimator={estimator!r} needs complete rows; pass missing="drop" instead of '
                    '"marginalize", or leave out `estimator`.'
                )
        lda = LDA(priors=priors, shrinkage=shrinkage, costs=costs)
        self._store(pooling=share, lda=lda, estimator=estimator, missing=self.read_missing(missing))

    def _merge_arguments(self, changes: dict[str, Any]) -> dict[str, Any]:
        settings = {"pooling": self.pooling, "estimator": self.estimator, "missing": self.missing}
        arguments = self.lda._merge_arguments(settings | changes)
        return {name: value for name, value in arguments.items() if name != "covariance"}

    def prepare(self, distribution: Distribution) -> Self:
        check_shape(distribution, "QDA")
        c, p = distribution.n_classes, distribution.n_features
        if c * p**2 > _MAX_COVARIANCE_ENTRIES:
            raise ValueError(
                f"QDA stores at most {_MAX_COVARIANCE_ENTRIES} covariance entries, but {c} "
                f"classes and {p} columns need {c * p**2}; drop columns, or use LDA."
            )
        require_replicates(distribution)
        estimator = self.estimator and by_class.require_class_rows(self.estimator, distribution)
        return self.copy_with(lda=self.lda.prepare(distribution), estimator=estimator)

    def status(self, distribution: Distribution) -> Int[Array, ""]:
        is_valid = (self.pooling >= 0) & (self.pooling <= 1)
        codes = [self.lda.status(distribution)]
        if self.estimator is not None:
            codes.append(by_class.check_classes(self.estimator, distribution))
        return find_first_failure((is_valid, Status.BAD_SETTING), *codes)

    def estimate_cpu_seconds(self, n_rows: int, n_features: int, n_classes: int) -> float:
        if self.estimator is not None:
            return n_classes * self.estimator.estimate_cpu_seconds(n_rows, n_features, 1)
        lda = self.lda.copy_with(missing=self.missing)
        return 2 * lda.estimate_cpu_seconds(n_rows, n_features, n_classes)

    def solve(self, sample: Sample, key: PRNGKeyArray) -> Params:
        return self._estimate_moments(sample, key)[0]

    def fit_sample(self, sample: Sample, key: PRNGKeyArray) -> QDAFit:
        params, estimate = self._estimate_moments(sample, key)
        fit = self.report(params, sample)
        if isinstance(params, ClassEstimates):
            status = by_class.check_exact_fits(params.estimates, sample)
            return fit.copy_with(status=find_first_failure(status, fit.status))
        if estimate is None:
            return fit
        status = find_first_failure(estimate.status, fit.status)
        return fit.copy_with(converged=estimate.converged, status=status)

    def approximate(self, model: Distribution) -> Params:
        if self.estimator is not None:
            return super().approximate(model)
        return estimate_class_covariances(model)

    def equations(self, params: Any, distribution: Distribution) -> Params:
        if self.estimator is None:
            return params.compute_residuals(distribution)
        residuals = by_class.compute_class_residuals(self.estimator, params.estimates, distribution)
        return ClassEstimates(distribution.compute_class_shares() - params.shares, residuals)

    def rule(self, params: Params) -> Rule:
        return self.report(params).rule

    def report(self, params: Params, distribution: Distribution | None = None) -> QDAFit:
        """Build the fit from estimates of the class moments.

        Args:
            params: The class shares, with the moments or robust estimates of each class.
            distribution: The source of the estimates. A sample is checked for precision loss.

        Returns:
            The fit, with its quadratic rule and its status.
        """
        if isinstance(params, ClassCovariances):
            linear = self._report_pooled(params, distribution)
            own = correct_bias(params, self.lda.size)
        else:
            linear, own = self.lda.report(params.pool()), params.estimates.covariance
        size: Any = self.lda.size
        if isinstance(distribution, Sample) and distribution.has_missing:
            size = size * compute_observed_shares(distribution)
        fit = build_quadratic_fit(
            linear, own, size, self.pooling, self._has_default_regularization()
        )
        rule = fit.rule
        if self.estimator is not None and isinstance(distribution, Sample):
            fit = flag_class_outliers(fit, distribution)
        if self.missing == "marginalize":
            is_used = linear.whitener.any(axis=1)
            covariances = fit.covariances * jnp.outer(is_used, is_used)
            rule = attach_marginals(rule, fit.priors, fit.means * is_used, covariances)
        return fit.copy_with(params=params, rule=apply_costs(rule, self.lda.costs))

    def reduce_sample(self, sample: Sample) -> ReducedSample | None:
        """Reduce a large host sample to the moments that the fit depends on.

        Args:
            sample: The labelled sample.

        Returns:
            The sums and the scatter of each class, or None if `estimator` needs the rows.
        """
        return None if self.estimator else reduce_sample(sample, is_pooled=False)

    def _downdate(self, sample: Sample, padded: Sample, keeps_scores: bool) -> LeftOut | None:
        # A subclass may use a different estimator, for which the closed form is invalid.
        if not self.lda._has_closed_form(sample) or type(self) is not QDA or self.estimator:
            return None
        return _predict_left_out(self.prepare(sample), padded, keeps_scores)

    def _estimate_moments(
        self, sample: Sample, key: PRNGKeyArray
    ) -> tuple[Params, EMEstimate | None]:
        if self.estimator is not None:
            estimates = by_class.fit_by_class(self.estimator, sample, key)
            return ClassEstimates(sample.compute_class_shares(), estimates), None
        if not sample.has_missing:
            return estimate_class_covariances(sample), None
        estimate = estimate_by_em(sample)
        return ClassCovariances(estimate.shares, estimate.means, estimate.covariances), estimate

    def _has_default_regularization(self) -> Any:
        """Return whether neither `shrinkage` nor a positive `pooling` was given."""
        return (self.pooling == 0) & (self.lda.shrinkage is None and not self.lda.always_shrinks)

    def _report_pooled(self, params: ClassCovariances, distribution: Distribution | None) -> LDAFit:
        """The LDA fit with the same class moments."""
        within = jnp.tensordot(params.shares, params.covariances, 1)
        summary = ClassSummary(params.shares, params.means, within)
        unbiased = within * self.lda._compute_bias_correction(summary)
        return self.lda.report(summary.copy_with(within=unbiased), distribution)


@with_working_dtype
def _predict_left_out(procedure: QDA, sample: Sample, keeps_scores: bool) -> LeftOut | None:
    fit, linear, has_closed_form, is_pooled = _fit_for_downdates(procedure, sample)
    if not has_closed_form:
        return None
    return _downdate_fit(procedure, sample, fit, linear, bool(is_pooled), keeps_scores)


@jit
def _fit_for_downdates(procedure: QDA, sample: Sample) -> tuple[QDAFit, LDAFit, Array, Array]:
    """The fits, whether they can be downdated, and whether a class is pooled without some row."""
    fit = procedure.report(estimate_class_covariances(sample), sample)
    linear = procedure._report_pooled(fit.params, None)
    # A direction that varies only between the classes has a variance that no downdate reproduces.
    within_rank = jnp.trace(linear.whitener.T @ linear.covariance @ linear.whitener)
    has_closed_form = ~fit.too_wide & (within_rank > fit.rank - 0.5)
    min_degrees = count_class_degrees(sample.size * fit.params.shares - sample.row_weights.max())
    is_pooled = procedure._has_default_regularization() & has_few_rows(min_degrees, fit.rank)
    return (
        fit,
        linear,
        has_closed_form,
        ((is_pooled | (fit.pooling > 0)) & fit.params.present).any(),
    )


@functools.partial(jit, static_argnums=(4, 5))
def _downdate_fit(
    procedure: QDA, sample: Sample, fit: QDAFit, linear: LDAFit, is_pooled: bool, keeps_scores: bool
) -> LeftOut:
    return predict_left_out_qda(
        sample,
        fit,
        linear,
        Decision(procedure.lda.costs, fit.status == Status.OK, keeps_scores),
        pooling=procedure.pooling,
        has_fixed_priors=procedure.lda.priors is not None,
        is_automatic=procedure._has_default_regularization(),
        may_shrink=procedure.lda.shrinkage is None,
        is_pooled=is_pooled,
    )
