"""Misclassification rates of a rule, and the matching of clusters to classes."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxdiscrim._data.costs import CostMatrix
from jaxdiscrim._distributions.base import Distribution
from jaxdiscrim._metrics.costs import compute_expected_cost
from jaxdiscrim._numerics.solvers.assignment import solve_assignment
from jaxdiscrim._rules.base import Rule

Matching = Int[ArrayLike, " c"]


def compute_min_error(
    rule: Rule, model: Distribution, costs: CostMatrix | None = None
) -> Float[Array, ""]:
    """The kernel of `error_rate`, for a rule whose classes are the model's, or clusters."""
    if costs is not None or not rule.clustering:
        return compute_matched_error(rule, model, match_clusters(rule, model), costs)
    table, _ = _tabulate_miss_rates(rule, model)
    return jnp.take_along_axis(table, solve_assignment(table)[:, None], axis=1).sum()


def match_clusters(rule: Rule, model: Distribution) -> Matching:
    """The rule's class code that is matched to each class, or -1 if there are too few clusters."""
    if not rule.clustering:
        return np.arange(model.n_classes, dtype=np.int32)
    table, choices = _tabulate_miss_rates(*jax.lax.stop_gradient((rule, model)))
    return jnp.asarray(choices)[solve_assignment(table)]


def compute_matched_error(
    rule: Rule, model: Distribution, matching: Matching, costs: CostMatrix | None = None
) -> Float[Array, ""]:
    """The error rate or expected cost, if the rule's code `matching[j]` is matched to class j."""
    if costs is not None:
        return compute_expected_cost(rule, model, matching, costs)
    return model.compute_miss_rates(rule, jnp.asarray(matching)[:, None]).sum()


def _tabulate_miss_rates(rule: Rule, model: Distribution) -> tuple[Float[Array, "c t"], np.ndarray]:
    """The miss rates of every class code, padded with -1 to at least one code per class."""
    choices = np.arange(max(rule.n_classes, model.n_classes), dtype=np.int32)
    choices[rule.n_classes :] = -1
    return model.compute_miss_rates(rule, jnp.tile(choices, (model.n_classes, 1))), choices
