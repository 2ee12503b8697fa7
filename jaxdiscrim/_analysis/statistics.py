"""The statistic of an analysis: `of(fit)`, as a pytree of floats."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdiscrim._core.tracing import get_array_module, is_concrete
from jaxdiscrim._fitting.fit import Fit
from jaxdiscrim._rules.base import Rule
from jaxdiscrim._rules.rules import ABSENT_CLASS_SCORE, LinearRule, NearestCenterRule, QuadraticRule

Statistic = Callable[[Any], Any]


def read_statistic(of: Statistic | None) -> Statistic:
    """Validate `of`, a function of a fit. The default returns the parameters of the rule."""
    if of is None:
        return get_rule_parameters
    if not callable(of):
        raise TypeError(
            f"of must be a function of a fit, as `lambda fit: fit.centers`, got {of!r}."
        )
    return of


def is_location_rule(rule: Rule) -> bool:
    """Whether the rule only holds a location and scatter, and so has no error rate."""
    return isinstance(rule, QuadraticRule) and rule.n_classes == 1 and not rule.clustering


def get_rule_parameters(fit: Fit) -> Any:
    """The centres; or the intercept and slopes of each later class against the first."""
    rule = fit.get_scoring_rule()
    if isinstance(rule, QuadraticRule) and is_location_rule(rule):
        return rule.centers[0]
    if not isinstance(rule, LinearRule):
        return rule.centers if isinstance(rule, NearestCenterRule | QuadraticRule) else fit.params
    if (
        is_concrete(rule)
        and (is_absent := np.asarray(rule.intercept) <= ABSENT_CLASS_SCORE / 2).any()
    ):
        raise ValueError(
            f"The class {fit.classes[is_absent].tolist()[0]!r} has no rows or a prior of zero, so "
            "it has no intercept; pass another statistic as `of`."
        )
    xp = get_array_module(rule)
    intercept = rule.intercept_at_zero * xp.where(
        rule.intercept > ABSENT_CLASS_SCORE / 2, 1, np.nan
    ).astype(rule.coef.dtype)
    table = xp.concatenate([intercept[None], rule.coef])
    return table[:, 1:] - table[:, :1]


def get_float_leaves(tree: Any) -> dict[str, Any]:
    """The leaves that can have derivatives, by their paths."""
    return {
        jax.tree_util.keystr(path): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
        if jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
    }
