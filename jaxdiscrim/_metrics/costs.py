"""Costs for the classes of a distribution, and the expected cost of a rule under it."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxdiscrim._core.status import Status, find_first_failure, mask_failed_result
from jaxdiscrim._data.costs import CostMatrix, order_costs
from jaxdiscrim._distributions.base import Distribution
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._rules.base import Rule


def prepare_costs(costs: CostMatrix | None, distribution: Distribution) -> CostMatrix | None:
    """Check `costs` against the classes of `distribution`, and put them in its class order."""
    if costs is None:
        return None
    classes = distribution.get_names()[1] or tuple(range(distribution.n_classes))
    declared_order = distribution.declared_order if isinstance(distribution, Sample) else None
    return order_costs(costs, classes, declared_order)


def check_costs(costs: CostMatrix | None) -> Int[Array, ""]:
    """The `Status` of costs that may be traced."""
    return find_first_failure((costs is None or costs.is_valid(), Status.BAD_SETTING))


def tabulate_costs(
    rule: Rule, matching: Int[ArrayLike, " c"], costs: CostMatrix
) -> Float[Array, "c k"]:
    """The cost of each class code of `rule` (column) for each class of a model (row).

    `costs` follows the classes of a supervised rule, and of the model for a clustering rule.
    """
    if rule.clustering and rule.n_classes != len(costs.matrix):
        raise ValueError(
            f"costs needs one cluster per class, got {rule.n_classes} clusters and "
            f"{len(costs.matrix)} classes; an unmatched cluster has no cost."
        )
    matrix = mask_failed_result(costs.matrix, costs.is_valid())
    return matrix[:, jnp.argsort(matching)] if rule.clustering else matrix[matching]


def compute_expected_cost(
    rule: Rule, model: Distribution, matching: Int[ArrayLike, " c"], costs: CostMatrix
) -> Float[Array, ""]:
    """The sum over classes j and predictions k of cost[j, k] P(class j, `rule` predicts k)."""
    table, k = tabulate_costs(rule, matching, costs), rule.n_classes
    correct = jnp.asarray(matching)[:, None]
    wrong = (correct + np.arange(1, k, dtype=np.int32)) % k
    # The code -1 gives the priors. The last wrong code's probability follows from the others.
    rates = model.compute_miss_rates(rule, jnp.c_[correct * 0 - 1, correct, wrong[:, :-1]])
    priors, errors = rates[:, :1], rates[:, 1:2]
    confusion = priors - rates[:, 2:]
    probabilities = jnp.c_[priors - errors, confusion, errors - confusion.sum(1, keepdims=True)]
    return (probabilities * jnp.take_along_axis(table, jnp.c_[correct, wrong], axis=1)).sum()
