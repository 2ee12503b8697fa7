"""The rule with the minimum error rate under a model."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxdiscrim._core.pytree import static
from jaxdiscrim._core.status import Status, find_first_failure, mask_failed_result
from jaxdiscrim._core.tracing import is_concrete
from jaxdiscrim._data.costs import CostMatrix, CostsLike, read_costs
from jaxdiscrim._distributions.models.gaussian_mixture import GaussianMixture
from jaxdiscrim._distributions.models.student_mixture import StudentMixture
from jaxdiscrim._execution.compilation import jit
from jaxdiscrim._execution.precision import with_working_dtype
from jaxdiscrim._metrics.costs import check_costs, prepare_costs
from jaxdiscrim._numerics.linalg.factorizations import invert_lower
from jaxdiscrim._rules.base import Rule
from jaxdiscrim._rules.costs import apply_costs
from jaxdiscrim._rules.rules import LinearRule, QuadraticRule

_MAX_LOG_SCALE = 30  # For a class whose errors cost nothing.


class MixtureRule(Rule):
    """Scores each class by the log of the summed densities of its components."""

    components: QuadraticRule
    labels: tuple[int, ...] = static()

    @property
    def n_features(self) -> int:
        return self.components.n_features

    @property
    def n_classes(self) -> int:
        return max(self.labels) + 1

    def find_resolved_rows(self, x: Float[Array, "n p"]) -> Bool[Array, "1"]:
        return self.components.find_resolved_rows(x)

    def score_rows(self, x: Float[Array, "n p"]) -> Float[Array, "n c"]:
        is_member = np.arange(self.n_classes)[:, None] == self.labels
        scores = jnp.where(is_member, self.components.score_rows(x)[:, None], -jnp.inf)
        return jax.nn.logsumexp(scores, axis=2)


def bayes_rule(model: GaussianMixture | StudentMixture, *, costs: CostsLike | None = None) -> Rule:
    """The rule that predicts the most probable class, and so minimizes the error rate.

    It is a `LinearRule` if the classes are known to share one covariance, and a `QuadraticRule`
    if they differ or are traced. Where a class has several components it is neither, and scores
    the log of each class's density. The linear or quadratic scores for Student classes are not
    log densities, but have the same boundaries.

    Args:
        model: The class distributions and priors.
        costs: `costs[true, predicted]` in the class order of `model`, or a frame by class name.
            The rule then minimises the expected cost. It stays linear or quadratic for two
            classes, and if the cost of an error depends only on the true class.

    Returns:
        The Bayes rule, with the class and column names of `model`.

    Example:
        >>> import jaxdiscrim as jd
        >>> model = jd.GaussianMixture([-1, 1], priors=[0.3, 0.7])
        >>> print(f"{jd.error_rate(jd.bayes_rule(model), model):.6f}")
        0.138749
    """
    if not isinstance(model, GaussianMixture | StudentMixture):
        raise TypeError(
            f"model must be a GaussianMixture or a StudentMixture, got {type(model).__name__}; of "
            "a Contaminated, pass the clean `.model`."
        )
    normal = model.match_mixture()
    # Unequal priors or costs bend the boundaries between Student classes.
    shared = (normal.spread,) if model is normal else (normal.spread, normal.priors)
    is_linear = is_concrete(shared) and all((a == a[0]).all() for a in map(np.asarray, shared))
    is_linear &= model is normal or costs is None
    rule = _compute_bayes_rule(
        model.anonymous(), prepare_costs(read_costs(costs), model), is_linear
    )
    return rule.copy_with(classes=normal.classes, columns=normal.columns)


@with_working_dtype
@functools.partial(jit, static_argnums=2)
def _compute_bayes_rule(
    model: GaussianMixture | StudentMixture, costs: CostMatrix | None, is_linear: bool
) -> Rule:
    is_valid = find_first_failure(model.status(), check_costs(costs)) == Status.OK
    normal, is_student = model.match_mixture(), isinstance(model, StudentMixture)
    rule: Any
    if len(normal.labels) > model.n_classes or (is_student and costs and not costs.is_per_class):
        normal = model.expand_mixture() if isinstance(model, StudentMixture) else normal
        rule = MixtureRule(_make_quadratic_rule(normal), normal.labels)
        return mask_failed_result(apply_costs(rule, costs), is_valid)
    normal = jax.tree.map(lambda leaf: leaf[np.argsort(normal.labels)], normal)
    rule = apply_costs((_make_linear_rule if is_linear else _make_quadratic_rule)(normal), costs)
    if isinstance(model, StudentMixture) and not is_linear:
        # The density to the power -2 / (df + p) is proportional to df plus a squared distance.
        degrees, shortfalls = model.degrees_of_freedom, rule.intercept.max() - rule.intercept
        log_scales = jnp.minimum(2 * shortfalls / (degrees + model.n_features), _MAX_LOG_SCALE)
        factors = rule.factors * jnp.exp(log_scales / 2)[:, None, None]
        rule = QuadraticRule(rule.centers, factors, -degrees * jnp.expm1(log_scales) / 2)
    return mask_failed_result(rule, is_valid)


def _make_linear_rule(model: GaussianMixture) -> LinearRule:
    origin = model.priors @ model.means
    offsets = (model.means - origin).T
    whitener = invert_lower(model.factors[0])
    coef = whitener.T @ (whitener @ offsets)
    return LinearRule(coef, jnp.log(model.priors) - (offsets * coef).sum(axis=0) / 2, origin)


def _make_quadratic_rule(model: GaussianMixture) -> QuadraticRule:
    factors = model.factors
    intercept = jnp.log(model.priors) - jnp.log(factors.diagonal(0, 1, 2)).sum(axis=1)
    return QuadraticRule(model.means, jax.vmap(invert_lower)(factors), intercept)
