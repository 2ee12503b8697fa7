"""Linear discriminant analysis (Fisher, 1936; Rao, 1948)."""

import functools
from typing import Any, ClassVar, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxdiscrim._core.pytree import static
from jaxdiscrim._core.status import Status, find_first_failure
from jaxdiscrim._core.tracing import is_concrete
from jaxdiscrim._data.costs import CostMatrix, CostsLike, read_costs
from jaxdiscrim._data.frames import Names, find_names, find_positions, is_named, order_by_name
from jaxdiscrim._data.typing import NumbersLike, ScalarLike
from jaxdiscrim._data.validation import (
    read_choice,
)
from jaxdiscrim._distributions.base import Distribution
from jaxdiscrim._distributions.reduced_sample import ReducedSample, reduce_sample
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._execution.compilation import jit
from jaxdiscrim._execution.precision import with_working_dtype
from jaxdiscrim._metrics.costs import check_costs, prepare_costs
from jaxdiscrim._numerics.linalg.covariances import VALIDATION_TOLERANCE
from jaxdiscrim._numerics.linalg.whitening import (
    compute_whitening,
    find_independent_columns,
    has_variation,
)
from jaxdiscrim._procedures.covariance.class_summary import (
    ClassSummary,
    check_shape,
    check_whitening,
    require_replicates,
    summarize_classes,
)
from jaxdiscrim._procedures.covariance.incomplete import (
    compute_expected_moments,
    estimate_by_em,
    has_missing_cells,
    require_observed_columns,
)
from jaxdiscrim._procedures.discriminant.lda_fit import LDAFit
from jaxdiscrim._procedures.discriminant.lda_settings import (
    make_noise_model,
    order_priors,
    read_covariance,
    read_priors,
    read_shrinkage,
)
from jaxdiscrim._procedures.discriminant.leave_one_out import (
    MIN_DEGREES_PER_COLUMN,
    Decision,
    DowndatingProcedure,
    LeftOut,
    predict_left_out_lda,
)
from jaxdiscrim._rules.base import Rule
from jaxdiscrim._rules.costs import apply_costs
from jaxdiscrim._rules.marginal import attach_marginals
from jaxdiscrim._rules.rules import ABSENT_CLASS_SCORE, LinearRule

_TYPICAL_EM_PASSES = 100


class LDA(DowndatingProcedure[LDAFit]):
    """The Bayes rule for normal classes with one covariance, at the estimated parameters.

    Class j scores `log prior_j - (x - m_j)' S^-1 (x - m_j) / 2`, where S is the pooled covariance
    with divisor n - c. Constant and redundant columns are ignored.

    Args:
        priors: The probability of each class, in sorted order or as a mapping from labels. By
            default the shares in the data. Priors move only the intercepts.
        covariance: The common covariance, shape (p, p), if it is known.
        shrinkage: The share, from 0 to 1, by which to shrink the correlations towards zero, or
            "auto" for the oracle approximating share of Chen et al. (2010). The default is none,
            unless n - c < 2 p, where it is "auto"; p counts the columns that are not redundant.
        costs: `costs[true, predicted]` in sorted class order, or a frame by class name. The rule
            then minimises the expected cost; the estimates and probabilities do not change.
        missing: "raise" for a missing value; "drop" to fit the complete rows; or "marginalize" to
            fit every observed cell by EM, and predict each row from its observed cells.

    Example:
        >>> import jaxdiscrim as jd
        >>> fit = jd.LDA().fit([0, 2, 4, 6, 8], ["a", "a", "b", "b", "b"])
        >>> fit.predict([3.22, 3.23]).tolist()
        ['a', 'b']
    """

    supervised: ClassVar[bool] = True
    shardable: ClassVar[bool] = True
    can_marginalize: ClassVar[bool] = True

    priors: Float[Array, " c"] | None
    covariance: Float[Array, "p p"] | None
    shrinkage: Float[Array, ""] | None
    always_shrinks: bool = static(repr=False)
    prior_labels: Names | None = static()
    size: Float[Array, ""] | None
    covariance_columns: Names | None = static(default=None, repr=False)
    may_be_wide: bool = static(default=True, repr=False)
    costs: CostMatrix | None = None

    def __init__(
        self,
        *,
        priors: NumbersLike | None = None,
        covariance: NumbersLike | None = None,
        shrinkage: ScalarLike | str | None = None,
        costs: CostsLike | None = None,
        missing: str = "raise",
    ) -> None:
        if covariance is not None and shrinkage is not None:
            raise ValueError("A known covariance is not shrunk; give covariance or shrinkage.")
        is_auto = isinstance(shrinkage, str) and bool(
            read_choice(shrinkage, "shrinkage", ("auto",))
        )
        raw_priors: Any = priors
        priors_by_label = dict(raw_priors.items()) if hasattr(raw_priors, "items") else None
        self._store(
            priors=read_priors(
                priors if priors_by_label is None else list(priors_by_label.values())
            ),
            covariance=read_covariance(
                order_by_name(covariance, None, "covariance", is_square=True)
            ),
            covariance_columns=find_names(covariance),
            shrinkage=None if is_auto else read_shrinkage(shrinkage),
            always_shrinks=is_auto,
            prior_labels=None if priors_by_label is None else tuple(priors_by_label),
            size=None,
            costs=read_costs(costs),
            missing=self.read_missing(missing),
        )

    def _merge_arguments(self, changes: dict[str, Any]) -> dict[str, Any]:
        priors: Any = self.priors
        if self.prior_labels is not None:
            priors = dict(zip(self.prior_labels, priors, strict=True))
        shrinkage = "auto" if self.always_shrinks else self.shrinkage
        arguments = {"priors": priors, "covariance": self.covariance, "shrinkage": shrinkage}
        arguments |= {} if self.costs is None else {"costs": self.costs}
        return arguments | ({} if self.missing == "raise" else {"missing": self.missing}) | changes

    def replace(self, **changes: Any) -> Self:
        """Copy the procedure with some settings changed.

        Args:
            **changes: New values of the constructor's arguments, by name.

        Returns:
            A new procedure, validated by the constructor.
        """
        copy = super().replace(**changes)
        is_kept = "covariance" not in changes
        return copy.copy_with(covariance_columns=self.covariance_columns) if is_kept else copy

    def prepare(self, distribution: Distribution) -> Self:
        check_shape(distribution, "LDA")
        require_observed_columns(distribution)
        p, columns = distribution.n_features, distribution.get_names()[0]
        if self.covariance is not None and self.covariance_columns and is_named(columns):
            order = np.array(find_positions(self.covariance_columns, columns or (), "covariance"))
            ordered = self.covariance[order][:, order]
            return self.copy_with(covariance=ordered, covariance_columns=None).prepare(distribution)
        if self.covariance is not None and self.covariance.shape != (p, p):
            raise ValueError(
                f"covariance must have shape {(p, p)} to match {p} columns, "
                f"got {self.covariance.shape}."
            )
        if self.covariance is None:
            require_replicates(distribution, "pass a known `covariance`")
        size = 1.0 * distribution.size if isinstance(distribution, Sample) else None
        # Most samples have enough rows to omit the n - c < 2 p test from the kernel, even after
        # RobustLDA has rejected half of them.
        has_enough_rows = (
            size is not None
            and is_concrete(size)
            and size / 2 - distribution.n_classes >= MIN_DEGREES_PER_COLUMN * p
        )
        return self.copy_with(
            priors=order_priors(self.priors, self.prior_labels, distribution),
            prior_labels=None,
            size=size,
            costs=prepare_costs(self.costs, distribution),
            may_be_wide=not has_enough_rows,
        )

    def status(self, distribution: Distribution) -> Int[Array, ""]:
        is_valid = jnp.bool_(True)
        if self.priors is not None:
            is_valid &= (self.priors >= 0).all() & (
                abs(self.priors.sum() - 1) <= VALIDATION_TOLERANCE
            )
        if self.shrinkage is not None:
            is_valid &= (self.shrinkage >= 0) & (self.shrinkage <= 1)
        if self.covariance is not None:
            is_valid &= make_noise_model(self.covariance).status() == Status.OK
        return find_first_failure((is_valid, Status.BAD_SETTING), check_costs(self.costs))

    def solve(self, sample: Distribution, key: PRNGKeyArray | None = None) -> ClassSummary:
        return self._estimate_moments(sample)[0]

    def fit_sample(self, sample: Sample, key: PRNGKeyArray) -> LDAFit:
        if not sample.has_missing:
            return super().fit_sample(sample, key)
        summary, estimate = self._estimate_moments(sample)
        fit = self.report(summary, sample)
        status = find_first_failure(estimate.status, fit.status)
        return fit.copy_with(converged=estimate.converged, status=status)

    def approximate(self, distribution: Distribution) -> ClassSummary:
        return self.solve(distribution)

    def equations(self, params: ClassSummary, distribution: Distribution) -> ClassSummary:
        correction = self._compute_bias_correction(params)
        if not has_missing_cells(distribution):
            return params.residuals(distribution, correction)
        covariance = params.within / correction if self.covariance is None else self.covariance
        moments = compute_expected_moments(
            cast(Sample, distribution), params.means, covariance[None]
        )
        return ClassSummary(
            moments.mass - params.shares,
            moments.first - params.means * ~params.present[:, None],
            moments.scatter[0] * correction - params.within,
        )

    def rule(self, params: ClassSummary) -> Rule:
        return self.report(params).rule

    def report(self, params: ClassSummary, distribution: Distribution | None = None) -> LDAFit:
        """Build the fit from estimates of the class moments.

        Args:
            params: The class shares, class means and pooled covariance, from any estimator.
            distribution: The source of the estimates. A sample is checked for precision loss.

        Returns:
            The fit, with its linear rule and its status.
        """
        priors = params.shares if self.priors is None else self.priors
        shrinkage, is_too_wide, is_used = self._choose_shrinkage(params)
        origin = params.center
        offsets = (params.means - origin) * params.present[:, None]
        status: Any = Status.OK
        if self.covariance is None:
            covariance = params.within * (1 - shrinkage * ~np.eye(len(origin), dtype=bool))
            between = jnp.sqrt(params.shares)[:, None] * offsets * is_used
            whitening = compute_whitening(
                covariance * jnp.outer(is_used, is_used), params.location, between
            )
            if not has_missing_cells(distribution):
                status = check_whitening(distribution, params, whitening)
        else:
            covariance = self.covariance
            whitening = compute_whitening(covariance, jnp.zeros_like(origin))
        whitened = offsets @ whitening.matrix
        is_possible = params.present & (priors > 0)
        intercept = jnp.log(jnp.where(is_possible, priors, 1)) - (whitened**2).sum(axis=1) / 2
        has_rows = self.covariance is not None or self._count_degrees(params) > 0
        rule: Rule = LinearRule(
            whitening.matrix @ whitened.T,
            jnp.where(is_possible, intercept, ABSENT_CLASS_SCORE),
            origin,
        )
        if self.missing == "marginalize":
            used = covariance * jnp.outer(is_used, is_used)
            means = jnp.where(is_used, params.means, 0)
            rule = attach_marginals(rule, priors * params.present, means, used[None])
        return LDAFit(
            params,
            apply_costs(rule, self.costs),
            priors=priors * params.present,
            means=params.means,
            covariance=covariance,
            whitener=whitening.matrix,
            rank=whitening.kept.sum(dtype=jnp.int32),
            shrinkage=shrinkage,
            too_wide=is_too_wide,
            status=find_first_failure((has_rows, Status.BAD_DATA), status),
        )

    def reduce_sample(self, sample: Sample) -> ReducedSample:
        """Reduce a large host sample to the moments that the fit depends on.

        Args:
            sample: The labelled sample.

        Returns:
            The class sums and the pooled scatter.
        """
        return reduce_sample(sample, is_pooled=True)

    def _downdate(self, sample: Sample, padded: Sample, keeps_scores: bool) -> LeftOut | None:
        # A subclass may use a different estimator, for which the closed form is invalid.
        if not self._has_closed_form(sample) or type(self) is not LDA:
            return None
        return _predict_left_out(self.prepare(sample), padded, keeps_scores)

    def _has_closed_form(self, sample: Sample) -> bool:
        is_unshrunk = self.shrinkage is None or (is_concrete(self) and self.shrinkage == 0)
        return bool(is_unshrunk) and not self.always_shrinks and not sample.has_missing

    def _estimate_moments(self, distribution: Distribution) -> tuple[ClassSummary, Any]:
        """The moments with divisor n - c, and the `EMEstimate` if cells are missing."""
        estimate = None
        if has_missing_cells(distribution):
            estimate = estimate_by_em(cast(Sample, distribution), True, self.covariance)
            summary = ClassSummary(estimate.shares, estimate.means, estimate.covariances[0])
        else:
            summary = summarize_classes(distribution)
        within = summary.within * self._compute_bias_correction(summary)
        return summary.copy_with(within=within), estimate

    def estimate_cpu_seconds(self, n_rows: int, n_features: int, n_classes: int) -> float:
        pass_count = _TYPICAL_EM_PASSES if self.missing == "marginalize" else 1
        return pass_count * super().estimate_cpu_seconds(n_rows, n_features, n_classes)

    def _count_degrees(self, params: ClassSummary) -> Any:
        """n - c, where c counts the classes that have rows."""
        return np.inf if self.size is None else self.size - params.present.sum()

    def _compute_bias_correction(self, params: ClassSummary) -> Any:
        degrees = self._count_degrees(params)
        return 1 if self.size is None else self.size / jnp.where(degrees > 0, degrees, 1)

    def _choose_shrinkage(
        self, params: ClassSummary
    ) -> tuple[Float[Array, ""], Array, Bool[Array, " p"]]:
        """The shrinkage, whether n - c < 2 p triggered it, and the mask of usable columns."""
        all_columns = jnp.ones(len(params.within), bool)
        if self.shrinkage is not None:
            return self.shrinkage, jnp.bool_(False), all_columns
        is_estimated = self.size is not None and self.covariance is None
        if not (is_estimated and (self.always_shrinks or self.may_be_wide)):
            return jnp.zeros((), params.within.dtype), jnp.bool_(False), all_columns
        degrees, variances = self._count_degrees(params), params.within.diagonal()
        # Shrinkage would give a redundant column a nonzero coefficient. With p >= n - c, any
        # column may appear redundant.
        is_used = find_independent_columns(params.total, params.location)
        is_used |= is_used.sum() >= degrees
        is_counted = is_used & has_variation(variances, params.location)
        scales = is_counted * jax.lax.rsqrt(jnp.where(is_counted, variances, 1))
        p, squares = is_counted.sum(), ((params.within * jnp.outer(scales, scales)) ** 2).sum()
        numerator = (1 - 2 / jnp.maximum(p, 2)) * squares + p**2.0
        denominator = (degrees + 1 - 2 / jnp.maximum(p, 2)) * (squares - p)
        share = (numerator / jnp.maximum(denominator, jnp.maximum(numerator, 1))).astype(
            variances.dtype
        )
        if self.always_shrinks:
            return share, jnp.bool_(False), is_used
        is_too_wide = (degrees < MIN_DEGREES_PER_COLUMN * p) & (p > 1)
        return share * is_too_wide, is_too_wide, is_used | ~is_too_wide


@with_working_dtype
@functools.partial(jit, static_argnums=2)
def _predict_left_out(procedure: LDA, sample: Sample, keeps_scores: bool) -> LeftOut:
    fit = procedure.fit_sample(sample, None)  # type: ignore[arg-type]
    is_known, may_shrink = procedure.covariance is not None, procedure.shrinkage is None
    decide = Decision(procedure.costs, fit.status == Status.OK, keeps_scores)
    return predict_left_out_lda(
        sample, fit.params, fit.whitener, procedure.priors, is_known, may_shrink, decide
    )
