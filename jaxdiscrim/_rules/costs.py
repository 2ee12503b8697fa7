"""Rules that minimise the expected cost under the posterior probabilities of another rule."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxdiscrim._data.costs import CostMatrix
from jaxdiscrim._rules.base import Rule, get_table_fields
from jaxdiscrim._rules.rules import ABSENT_CLASS_SCORE, LinearRule, QuadraticRule


class MinimumCostRule(Rule):
    """Scores minus the log of each prediction's expected cost, in excess of a correct one's.

    Attributes:
        regrets: The cost of each prediction (column) for each true class (row), minus the cost of
            the correct prediction.
    """

    regrets: Float[Array, "c c"]

    @property
    def n_features(self) -> int:
        return self.without_costs.n_features

    @property
    def n_classes(self) -> int:
        return self.regrets.shape[-1]

    def score_rows(self, x: Float[Array, "n p"]) -> Float[Array, "n c"]:
        return self._score_posteriors(self.without_costs.score_rows(x))

    def score_observed(self, x: Float[Array, "n p"]) -> Float[Array, "n c"]:
        return self._score_posteriors(self.without_costs.score_observed(x))

    def find_resolved_rows(self, x: Float[Array, "n p"]) -> Bool[Array, "#n"]:
        return self.without_costs.find_resolved_rows(x)

    def _score_posteriors(self, log_posteriors: Float[Array, "n c"]) -> Float[Array, "n c"]:
        expected_regrets = jax.nn.softmax(log_posteriors, axis=1) @ self.regrets
        return -jnp.log(expected_regrets + jnp.finfo(expected_regrets.dtype).tiny)


def apply_costs(rule: Rule, costs: CostMatrix | None) -> Rule:
    """The rule of minimum expected cost, if the scores of `rule` are log posterior probabilities.

    Costs that depend only on the true class act as priors. The rule then keeps its type, and with
    it the exact integrals and derivatives of its error.
    """
    if costs is None:
        return rule
    regrets = jnp.asarray(costs.regrets)
    if not (costs.is_per_class and isinstance(rule, LinearRule | QuadraticRule)):
        return MinimumCostRule(regrets, cost_free=rule).copy_with(**get_table_fields(rule))
    weights = regrets.sum(axis=1) / (len(regrets) - 1)
    shifts = jnp.where(weights > 0, jnp.log(jnp.where(weights > 0, weights, 1)), ABSENT_CLASS_SCORE)
    marginals = rule.marginals and rule.marginals.copy_with(
        intercept=rule.marginals.intercept + shifts
    )
    return rule.copy_with(intercept=rule.intercept + shifts, marginals=marginals, cost_free=rule)


def apply_costs_to_indicators(rule: LinearRule, costs: CostMatrix | None) -> LinearRule:
    """The rule of minimum expected cost, if the scores of `rule` estimate the probabilities."""
    if costs is None:
        return rule
    gains = -costs.regrets
    return rule.copy_with(coef=rule.coef @ gains, intercept=rule.intercept @ gains, cost_free=rule)
