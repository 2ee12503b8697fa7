"""Logistic discrimination, for any number of classes."""

from typing import ClassVar, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxdiscrim._core.pytree import static
from jaxdiscrim._core.status import Status, find_first_failure
from jaxdiscrim._data.costs import CostMatrix, CostsLike, read_costs
from jaxdiscrim._data.typing import ScalarLike
from jaxdiscrim._data.validation import (
    KeyLike,
    read_count,
    read_scalar,
    require_valid,
)
from jaxdiscrim._distributions.base import Distribution
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._execution.blocks import evaluate_check_if
from jaxdiscrim._execution.compilation import jit
from jaxdiscrim._execution.precision import with_working_dtype
from jaxdiscrim._fitting.posterior_fit import PosteriorFit
from jaxdiscrim._fitting.procedure import Procedure, fit_unchecked
from jaxdiscrim._metrics.costs import check_costs, prepare_costs
from jaxdiscrim._numerics.linalg.whitening import compute_whitening
from jaxdiscrim._numerics.solvers.minimization import minimize_convex, run_bfgs
from jaxdiscrim._procedures.covariance.class_summary import (
    ClassSummary,
    check_shape,
    check_whitening,
    require_replicates,
    summarize_classes,
)
from jaxdiscrim._procedures.discriminant.lda import LDA
from jaxdiscrim._procedures.logistic.loss import (
    LogOdds,
    WhitenedLogLoss,
    get_label_smoothing,
    make_centering_matrix,
)
from jaxdiscrim._rules.base import Rule
from jaxdiscrim._rules.costs import apply_costs
from jaxdiscrim._rules.rules import LinearRule

_MAX_COEFFICIENTS = 5000
_MAX_PLATEAU_TOLERANCE = 1e-5
_EXTREME_DEVIATIONS = 100
_SATURATED_LOG_ODDS = 60
_MIN_BFGS_COEFFICIENTS = 64  # From this count, a Hessian costs many gradient evaluations.


class LogisticFit(PosteriorFit):
    """The result of `Logistic.fit`. The scores of `rule` are log odds against the first class.

    Attributes:
        log_loss: Minus the mean log probability of the true class, in the sample.
        separated: Whether some class can be separated without error. The likelihood then has no
            maximum, and the magnitude of the coefficients is arbitrary.
        too_wide: Whether the columns span all the rows, so that any labels would be separated.
        converged: Whether Newton's method stopped before `max_iter`.
        n_iter: The number of Newton iterations.
        moments: The class shares, means and pooled covariance.
    """

    log_loss: Float[Array, ""]
    separated: Bool[Array, ""]
    too_wide: Bool[Array, ""]
    converged: Bool[Array, ""]
    n_iter: Int[Array, ""]
    moments: ClassSummary

    def is_resolved(self, sample: Sample) -> Bool[Array, ""]:
        return self.moments.is_resolved()

    def has_converged(self) -> Bool[Array, ""]:
        return self.converged

    def caveats(self) -> list[str]:
        cause = ", as any labels are when p > n - 2" * bool(self.too_wide)
        notes = {
            f"Some classes are perfectly separated{cause}. The rule is finite and separates them, "
            "but its probabilities are overconfident; set `penalty`, or use LDA.": self.separated,
            "Logistic stopped at `max_iter` before converging; increase it.": not self.converged,
        }
        return [note for note, applies in notes.items() if applies]

    def summary(self) -> str:
        rule = cast(LinearRule, self.get_scoring_rule())
        table = self.format_class_table("intercept", rule.intercept_at_zero, rule.coef.T)
        return f"Logistic discrimination: log loss where fitted {self.log_loss:.6g}\n{table}"


class Logistic(Procedure[LogisticFit]):
    """Linear log odds between the classes, by maximum likelihood.

    Label smoothing of 1e-12 (2e-6 in float32) is applied. It leaves an ordinary fit unchanged, and
    keeps the rule finite when classes are perfectly separated. Constant and redundant columns are
    ignored.

    Args:
        penalty: Adds `penalty / 2` times the squared slopes, taken about their mean over the
            classes, to the mean log loss. A penalised fit depends on the units of x.
        max_iter: The maximum number of Newton iterations.
        costs: `costs[true, predicted]` in sorted class order, or a frame by class name. The rule
            then minimises the expected cost; the estimates and probabilities do not change.
        missing: "raise" for a missing value, or "drop" to fit the complete rows.

    Example:
        >>> import jaxdiscrim as jd
        >>> fit = jd.Logistic().fit([0, 0, 0, 0, 1, 1, 1, 1], list("aaababbb"))
        >>> fit.predict_proba([0, 1]).round(6).tolist()
        [[0.75, 0.25], [0.25, 0.75]]
    """

    supervised: ClassVar[bool] = True
    shardable: ClassVar[bool] = True

    penalty: Float[Array, ""]
    max_iter: int = static()
    accepts_extremes: bool = static(default=False, repr=False)
    costs: CostMatrix | None = None

    def __init__(
        self,
        *,
        penalty: ScalarLike = 0.0,
        max_iter: int = 200,
        costs: CostsLike | None = None,
        missing: str = "raise",
    ) -> None:
        value = read_scalar(penalty, "penalty")
        require_valid((value >= 0) & (value < np.inf), value, "penalty", "zero or positive")
        self._store(
            penalty=value,
            max_iter=read_count(max_iter, "max_iter"),
            costs=read_costs(costs),
            missing=self.read_missing(missing),
        )

    def prepare(self, distribution: Distribution) -> Self:
        check_shape(distribution, "Logistic")
        require_replicates(distribution)
        coefficient_count = (distribution.n_features + 1) * (distribution.n_classes - 1)
        if coefficient_count > _MAX_COEFFICIENTS:
            raise ValueError(
                f"Logistic takes at most {_MAX_COEFFICIENTS} coefficients, (p + 1)(c - 1), but "
                f"this needs {coefficient_count}; use LDA or fewer columns."
            )
        return self.copy_with(costs=prepare_costs(self.costs, distribution))

    def status(self, distribution: Distribution) -> Int[Array, ""]:
        return find_first_failure(
            ((self.penalty >= 0) & (self.penalty < np.inf), Status.BAD_SETTING),
            check_costs(self.costs),
        )

    def estimate_cpu_seconds(self, n_rows: int, n_features: int, n_classes: int) -> float:
        coefficient_count = (n_features + 1) * (n_classes - 1)
        return (
            1e-9 * n_rows * (200 * n_classes + 20 * coefficient_count + coefficient_count**2 / 20)
        )

    def solve(self, sample: Sample, key: PRNGKeyArray | None = None) -> LogOdds:
        return Logistic.fit_sample(self, sample, key).params

    def approximate(self, distribution: Distribution) -> LogOdds:
        """Approximate the parameters by LDA.

        Args:
            distribution: The labelled model or sample.

        Returns:
            The log odds of LDA, which are exact for normal classes with one covariance.
        """
        rule = cast(LinearRule, LDA().rule(summarize_classes(distribution)))
        coef, intercept = (a[..., 1:] - a[..., :1] for a in (rule.coef, rule.intercept))
        return LogOdds(coef, intercept, rule.origin)

    def equations(self, params: LogOdds, distribution: Distribution) -> LogOdds:
        _, gradient = params.compute_loss_and_gradient(distribution)
        ridge = (
            self.penalty
            * params.coef
            @ make_centering_matrix(distribution.n_classes, params.coef.dtype)
        )
        return gradient.copy_with(coef=gradient.coef + ridge)

    def rule(self, params: LogOdds) -> Rule:
        coef, intercept = jnp.pad(params.coef, ((0, 0), (1, 0))), jnp.pad(params.intercept, (1, 0))
        return apply_costs(LinearRule(coef, intercept, params.origin), self.costs)

    def report(self, params: LogOdds, distribution: Distribution) -> LogisticFit:
        return LogisticFit(
            params,
            self.rule(params),
            log_loss=params.log_loss(distribution),
            separated=jnp.bool_(False),
            too_wide=jnp.bool_(False),
            converged=jnp.bool_(True),
            n_iter=jnp.int32(0),
            moments=summarize_classes(distribution),
        )

    def refit_precisely(self, sample: Sample, key: KeyLike) -> LogisticFit:
        """Refit in float64, omitting the extreme rows whose loss is zero.

        Args:
            sample: The labelled sample whose fit lost precision.
            key: A random key or integer seed. The fit is deterministic.

        Returns:
            The fit, with any failure in `status`. The omitted rows do not affect the estimates.
        """
        sample = jax.device_get(sample).widen()
        weights, procedure = sample.host_weights, self.copy_with(accepts_extremes=True)
        is_left_out = np.array(_find_extreme_rows(sample.pad_rows()))[: sample.n_rows]
        while True:
            retained = sample.copy_with(weights=weights * ~is_left_out)
            penalty = self.penalty * sample.size / retained.size
            fit = fit_unchecked(procedure.copy_with(penalty=penalty), retained, key)
            rows = np.flatnonzero(is_left_out & (weights > 0))
            if not len(rows) or fit.status != Status.OK:
                return fit
            scores = fit.rule.without_costs.scores(sample.x[rows])
            margins = scores[np.arange(len(rows)), np.asarray(sample.y)[rows]][:, None] - scores
            is_saturated = (margins > _SATURATED_LOG_ODDS).sum(axis=1) == sample.n_classes - 1
            if is_saturated.all():
                moments = with_working_dtype(summarize_classes)(sample.pad_rows())
                return fit.copy_with(
                    log_loss=fit.log_loss * retained.size / sample.size, moments=moments
                )
            is_left_out[rows[~is_saturated]] = False

    def fit_sample(self, sample: Sample, key: PRNGKeyArray | None) -> LogisticFit:
        moments = summarize_classes(sample)
        fixed_moments = lax.stop_gradient(moments)
        whitening = compute_whitening(fixed_moments.total, fixed_moments.location)
        loss = WhitenedLogLoss(
            sample, fixed_moments.center, whitening.matrix, whitening.kept, self.penalty
        )
        smoothing_gradient, start = (
            loss.compute_smoothing_gradient(fixed_moments),
            loss.start(fixed_moments),
        )
        tol = get_label_smoothing(start.dtype) / 100 / sample.n_classes
        if len(start) >= _MIN_BFGS_COEFFICIENTS:
            start = run_bfgs(lax.stop_gradient(loss).slope, start, loss.least_inverse_hessian, tol)
        minimum = minimize_convex(
            WhitenedLogLoss.expand,
            loss,
            start,
            tol=tol,
            # The contribution of label smoothing to the loss, which one extreme row can inflate.
            plateau_tolerance=lambda point: jnp.minimum(
                abs(smoothing_gradient @ point), _MAX_PLATEAU_TOLERANCE
            ),
            max_iter=self.max_iter,
        )
        odds = loss.log_odds(minimum.point)
        shift = (moments.center - odds.origin) @ odds.coef  # Zero, but its derivative is not.
        params = LogOdds(odds.coef, odds.intercept + shift, moments.center)
        # Under separation, removing label smoothing would lower the loss by about its magnitude.
        gain = ((minimum.factor @ smoothing_gradient) ** 2).sum()
        is_separated = minimum.flat | (gain > tol)
        # The smoothing term of one extreme row can dominate the other rows and mimic separation.
        is_suspect = (is_separated | ~minimum.converged) & (not self.accepts_extremes)
        rows = lax.stop_gradient(sample)
        is_reliable = evaluate_check_if(
            is_suspect, lambda: rows.shards.sum(_find_extreme_rows(rows).sum()) == 0
        )
        status = check_whitening(sample, fixed_moments, whitening)
        return self.report(params, sample).copy_with(
            status=find_first_failure(status, (is_reliable, Status.PRECISION_LOST)),
            separated=is_separated,
            too_wide=whitening.kept.sum() >= sample.n_positive - 1,
            converged=minimum.converged,
            n_iter=minimum.n_iter,
            moments=moments,
        )


@with_working_dtype
@jit
def _find_extreme_rows(sample: Sample) -> Bool[Array, " n"]:
    """The rows with a cell far beyond the typical distance from the median of its column."""
    deviations = abs(sample.x - sample.center())
    # The mean logarithm resists a few extreme cells, and leaves out the ties of a sparse column.
    weights = sample.row_weights[:, None] * (deviations > 0)
    logs = jnp.log(jnp.where(weights > 0, deviations, 1))
    totals, sizes = sample.shards.sum(((weights * logs).sum(axis=0), weights.sum(axis=0)))
    typical_deviations = jnp.exp(totals / jnp.where(sizes > 0, sizes, 1))
    return (deviations > _EXTREME_DEVIATIONS * typical_deviations).any(axis=1) & (
        sample.row_weights > 0
    )
