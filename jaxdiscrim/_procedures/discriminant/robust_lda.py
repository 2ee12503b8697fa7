"""Linear discriminant analysis on the rows that are not outliers."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxdiscrim._core.pytree import Pytree, declare_per_row
from jaxdiscrim._core.status import Status, find_first_failure
from jaxdiscrim._core.tracing import is_concrete
from jaxdiscrim._data.costs import CostsLike
from jaxdiscrim._data.typing import NumbersLike, ScalarLike
from jaxdiscrim._data.validation import read_floats, require_valid
from jaxdiscrim._distributions.base import Distribution
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._fitting.procedure import Procedure
from jaxdiscrim._numerics.regions.cells.moments import compute_safe_sqrt
from jaxdiscrim._procedures.covariance import by_class
from jaxdiscrim._procedures.covariance.class_summary import ClassSummary
from jaxdiscrim._procedures.covariance.consistency import tabulate_chi_squared
from jaxdiscrim._procedures.covariance.reweighted_mcd import flag_outliers
from jaxdiscrim._procedures.covariance.reweighting import ReweightedSummary
from jaxdiscrim._procedures.covariance.scatter import Estimate, ScatterEstimator
from jaxdiscrim._procedures.discriminant.lda import LDA, LDAFit
from jaxdiscrim._rules.base import Rule
from jaxdiscrim._trimming.row_counts import count_trimmed, forbid_trimming_derivative


class ClassEstimates(Pytree):
    """The class shares, and a robust estimator's parameters in each class."""

    shares: Float[Array, " c"]
    estimates: Estimate

    def pool(self) -> ClassSummary:
        means = self.estimates.location * (self.shares > 0)[:, None]
        within = jnp.tensordot(self.shares, self.estimates.covariance, 1) / self.shares.sum()
        return ClassSummary(self.shares, means, within)

    def is_resolved(self) -> Bool[Array, ""]:
        return self.pool().is_resolved()


type Params = ReweightedSummary | ClassEstimates


class RobustLDAFit(LDAFit):
    """The result of `RobustLDA.fit`: an `LDAFit`, and the rows that it leaves out.

    Attributes:
        outliers: Whether each row is left out. So are about 2.5% of the rows of normal data.
            None for a population.
        distances: The robust Mahalanobis distance of each row from its own class, or None.
    """

    outliers: Bool[Array, " n"] | None = declare_per_row()
    distances: Float[Array, " n"] | None = declare_per_row()

    def summary(self) -> str:
        if self.outliers is None:
            return super().summary()
        return f"{super().summary()}\n{np.sum(self.outliers)} outlying rows were left out."


class RobustLDA(Procedure[RobustLDAFit]):
    """LDA with robust estimates, by default of the reweighted minimum covariance determinant.

    The rows are pooled about their class medians, and the share 1 - alpha with the minimum
    covariance determinant is found. Rows within the 97.5% ellipsoid of their class then give the
    means and the covariance, which is scaled to be consistent for normal classes.
    `jax.grad` of a fit holds the set of outliers fixed.

    Args:
        alpha: The largest share of outliers to tolerate, at most 0.5 and by default 0.25.
            Outliers must be fewer than half of each class.
        estimator: An `MCD` or an `SEstimator`, instead of `alpha`. It is fitted to each class, and
            the covariances are pooled by the class shares.
        priors: As for `LDA`. By default the shares among all the rows.
        shrinkage: As for `LDA`.
        costs: As for `LDA`.
        missing: "raise" or "drop", for rows with missing values.

    Example:
        >>> import jaxdiscrim as jd
        >>> x = [1, 2, 3, 4, 9999, 11, 12, 13, 14, 15]
        >>> fit = jd.RobustLDA().fit(x, ["a"] * 5 + ["b"] * 5)
        >>> fit.means.ravel().tolist(), fit.outliers.nonzero()[0].tolist()
        ([2.5, 13.0], [4])
    """

    supervised: ClassVar[bool] = True
    shardable: ClassVar[bool] = True

    alpha: Float[Array, ""] | None
    lda: LDA
    n_trimmed: Any
    estimator: ScatterEstimator | None = None

    def __init__(
        self,
        alpha: ScalarLike | None = None,
        *,
        estimator: ScatterEstimator | None = None,
        priors: NumbersLike | None = None,
        shrinkage: ScalarLike | str | None = None,
        costs: CostsLike | None = None,
        missing: str = "raise",
    ) -> None:
        share = None
        if estimator is None:
            share = read_floats(0.25 if alpha is None else alpha, "alpha")
            require_valid((share >= 0) & (share <= 0.5), share, "alpha", "a share from 0 to 0.5")
        elif alpha is not None:
            raise ValueError(f"Pass alpha or estimator, not both; use `MCD({alpha})` to set alpha.")
        else:
            by_class.require_estimator(estimator)
        lda = LDA(priors=priors, shrinkage=shrinkage, costs=costs)
        self._store(missing=self.read_missing(missing))
        self._store(alpha=share, lda=lda, n_trimmed=None, estimator=estimator)

    def _merge_arguments(self, changes: dict[str, Any]) -> dict[str, Any]:
        settings = {"alpha": self.alpha, "estimator": self.estimator}
        if any(changes.get(name) is not None for name in settings):
            settings = dict.fromkeys(settings)
        arguments = self.lda._merge_arguments(settings | {"missing": self.missing} | changes)
        return {name: value for name, value in arguments.items() if name != "covariance"}

    def prepare(self, distribution: Distribution) -> Self:
        prepared = self.copy_with(lda=self.lda.prepare(distribution))
        if self.estimator is not None:
            estimator = by_class.require_class_rows(self.estimator, distribution)
            return prepared.copy_with(estimator=estimator)
        if not isinstance(distribution, Sample):
            return prepared
        count = count_trimmed(forbid_trimming_derivative(self.alpha), distribution)
        prepared = prepared.copy_with(n_trimmed=count)
        spare_row_count = prepared._count_spare_rows(distribution)
        if is_concrete(spare_row_count) and spare_row_count < 0:
            raise ValueError(
                f"RobustLDA needs more rows than columns and classes together, after trimming "
                f"(p > n): {distribution.size:g} rows are too few for {distribution.n_features} "
                "columns. Drop columns, lower alpha, or use LDA, which shrinks."
            )
        return prepared

    def status(self, distribution: Distribution) -> Int[Array, ""]:
        if self.estimator is not None:
            own_status = by_class.check_classes(self.estimator, distribution)
            return find_first_failure(own_status, self.lda.status(distribution))
        alpha: Any = self.alpha
        is_valid = (alpha >= 0) & (alpha <= 0.5)
        if isinstance(distribution, Sample):
            is_valid &= self._count_spare_rows(distribution) >= 0
        return find_first_failure((is_valid, Status.BAD_SETTING), self.lda.status(distribution))

    def estimate_cpu_seconds(self, n_rows: int, n_features: int, n_classes: int) -> float:
        fit_count = 1 if self.estimator is None else n_classes
        return 40 * fit_count * self.lda.estimate_cpu_seconds(n_rows, n_features, n_classes)

    def solve(self, sample: Sample, key: PRNGKeyArray) -> Params:
        return RobustLDA.fit_sample(self, sample, key).params

    def equations(self, params: Any, distribution: Distribution) -> Params:
        if self.estimator is not None:
            residuals = by_class.compute_class_residuals(
                self.estimator, params.estimates, distribution
            )
            return ClassEstimates(distribution.compute_class_shares() - params.shares, residuals)
        alpha: Any = self.alpha
        if isinstance(distribution, Sample):
            count = jnp.asarray(self.n_trimmed, params.shares.dtype)
            alpha = count / jax.lax.stop_gradient(distribution.size)
        return params.compute_residuals(distribution, jnp.asarray(1 - alpha, params.shares.dtype))

    def rule(self, params: Params) -> Rule:
        return self.lda.rule(params.pool() if isinstance(params, ClassEstimates) else params)

    def report(self, params: Params, distribution: Distribution) -> RobustLDAFit:
        fit = self.lda.report(params.pool() if isinstance(params, ClassEstimates) else params)
        outliers = distances = None
        if isinstance(distribution, Sample):
            whitened = (distribution.x - fit.means[distribution.codes]) @ fit.whitener
            squares = jnp.fmin((whitened**2).sum(axis=1), jnp.inf)
            cutoffs = tabulate_chi_squared(distribution.n_features, squares.dtype)[1]
            outliers, distances = squares > cutoffs[fit.rank], compute_safe_sqrt(squares)
        fields: dict[str, Any] = vars(fit) | {"params": params}
        return RobustLDAFit(**fields, outliers=outliers, distances=distances)

    def fit_sample(self, sample: Sample, key: PRNGKeyArray) -> RobustLDAFit:
        shares = sample.compute_class_shares()  # An outlying row is still a member of its class.
        if self.estimator is not None:
            estimates = by_class.fit_by_class(self.estimator, sample, key)
            pooled = self.report(ClassEstimates(shares, estimates), sample)
            status = by_class.check_exact_fits(estimates, sample)
            return pooled.copy_with(status=find_first_failure(status, pooled.status))
        flags = flag_outliers(*jax.lax.stop_gradient((sample, self.n_trimmed)), key)
        inliers = sample.copy_with(weights=sample.row_weights * ~flags.outlying)
        lda = self.lda.copy_with(size=inliers.size)
        summary = lda.solve(inliers)
        within = summary.within * jnp.outer(flags.stretch, flags.stretch)
        fit = lda.report(ReweightedSummary(shares, summary.means, within, flags.stages), inliers)
        return RobustLDAFit(**vars(fit), outliers=flags.outlying, distances=flags.distances)

    def _count_spare_rows(self, sample: Any) -> Any:
        return sample.size - self.n_trimmed - sample.n_classes - sample.n_features
