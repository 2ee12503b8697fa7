"""The probability that a rule predicts the wrong class."""

import functools
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxdiscrim._core.status import (
    Status,
    find_first_failure,
    has_nan,
    mask_failed_result,
    raise_if_failed,
)
from jaxdiscrim._core.tracing import get_array_module, is_concrete, is_eager
from jaxdiscrim._data.costs import CostMatrix, CostsLike, order_costs, read_costs
from jaxdiscrim._data.factors import select_columns
from jaxdiscrim._data.labels import sort_unnamed_classes
from jaxdiscrim._distributions.base import Distribution
from jaxdiscrim._distributions.models.base import Model
from jaxdiscrim._distributions.models.qmc_samples import get_clean_mixture
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._execution.compilation import jit
from jaxdiscrim._execution.custom_jvp import forbid_derivative
from jaxdiscrim._execution.precision import with_working_dtype
from jaxdiscrim._fitting.fit import Fit
from jaxdiscrim._metrics.costs import check_costs, prepare_costs
from jaxdiscrim._metrics.misclassification import (
    Matching,
    compute_matched_error,
    compute_min_error,
    match_clusters,
)
from jaxdiscrim._metrics.smoothed_error import compute_smoothed_error
from jaxdiscrim._rules.base import Rule, check_resolution


def error_rate(
    rule: Rule | Fit, model: Distribution, *, costs: CostsLike | None = None
) -> Float[Array, ""]:
    """The misclassification probability: sum_j P(class j, rule does not predict j).

    The clusters of a clustering rule are matched one to one with the classes, by minimum error.
    All points of an unmatched cluster or class count as errors. A trimmed fit assigns every point
    to its best cluster. Supervised rules are never permuted.

    Under normal classes the result is exact to 1e-6, and differentiable in the rule and the model,
    for two classes; for linear rules with up to four classes or three features; and for quadratic
    rules with one feature. With two features a quadratic rule is still exact. Other cases use
    quasi-Monte Carlo, to about 1e-4 for linear rules and 1e-3 for the rest.

    On a test sample the value is the fraction of misclassified rows. Its derivative in the rule is
    a kernel estimate of that of the true error, so `standard_errors` can use it.

    Args:
        rule: A rule, or a fit that holds one.
        model: A `Model`, such as a `GaussianMixture`, or a labelled test `Sample`.
        costs: `costs[true, predicted]` in the order of the classes, or a frame by class name.
            They score the rule, and change neither it nor the matching of clusters.

    Returns:
        The error rate, a scalar in [0, 1]. With `costs`, the expected cost of one prediction.

    Raises:
        ValueError: If the rule and the model are incompatible, or for a derivative that cannot
            be computed correctly. Traced invalid values give NaN.

    Example:
        >>> import jaxdiscrim as jd
        >>> model = jd.GaussianMixture([-1, 1])
        >>> print(f"{jd.error_rate(jd.NearestCenterRule([[3.0], [-3.0]]), model):.6f}")
        0.158655
    """
    rule = rule.rule if isinstance(rule, Fit) else rule
    if not isinstance(rule, Rule):
        raise TypeError(f"rule must be a rule or a fit, got {rule!r}; fit a procedure first.")
    distribution, matching = read_test_distribution(rule, model)
    error, status = _compute_error_and_status(
        rule.anonymous(),
        distribution.pad_rows() if isinstance(distribution, Sample) else distribution,
        matching,
        _order_test_costs(read_costs(costs), rule, model, matching),
        not is_eager(),
    )
    if is_concrete(status) and status == Status.OVERFLOW:
        raise ValueError(
            f"The rule contains NaN or infinity, or overflows on this model: {rule!r}."
        )
    raise_if_failed(status, "error_rate")
    return error


def read_test_distribution(rule: Rule, model: Any) -> tuple[Distribution, Matching | None]:
    """The model without its names, and a supervised rule's choice for each of its classes."""
    if not isinstance(model, Model | Sample):
        raise TypeError(
            "model must be a Model, such as a GaussianMixture, or a labelled Sample, got "
            f"{type(model).__name__}; for test data pass `Sample(x, y)`."
        )
    if isinstance(model, Sample) and model.classes is None:
        raise ValueError("A test sample needs labels; pass `Sample(x, y)`.")
    if isinstance(model, Sample):
        model = _fill_unused_columns(rule, model)
        if model.has_missing and rule.missing != "marginalize":
            model = model.replace(missing=rule.missing)
    name = "The test sample" if isinstance(model, Sample) else "The model"
    labels, distribution = (
        model.get_names()[1],
        model.align_names(rule.columns, None, name).anonymous(),
    )
    if distribution.n_features != rule.n_features:
        raise ValueError(
            f"The rule takes {rule.n_features} features, but model has {distribution.n_features}."
        )
    if rule.clustering:
        return distribution, None
    rule_classes = rule.classes or tuple(range(rule.n_classes))
    if labels is None or (rule.classes is None and not isinstance(model, Sample)):
        labels = tuple(range(distribution.n_classes))
        if not set(labels) <= set(rule_classes) and len(labels) == len(rule_classes):
            labels = sort_unnamed_classes(rule_classes, "The rule") or ()
    if not set(labels) <= set(rule_classes):
        raise ValueError(
            f"The rule chooses among {rule_classes}, but the model has the classes {labels}."
        )
    return distribution, np.array([rule_classes.index(label) for label in labels], np.int32)


def _fill_unused_columns(rule: Rule, test: Sample) -> Sample:
    """Give the columns that the rule ignores the value zero, whether or not `test` has them."""
    if not (rule.unused_columns and rule.columns and test.columns):
        return test
    indices = np.delete(np.arange(rule.n_features), rule.unused_columns)
    used = tuple(rule.columns[index] for index in indices)
    x = select_columns(test.x, test.columns, used, "The test sample") if used else test.x[:, :0]
    positions = np.zeros(rule.n_features, int)
    positions[indices] = 1 + np.arange(len(indices))
    padded = get_array_module(x).pad(x, ((0, 0), (1, 0)))
    return test.copy_with(x=padded[:, positions], columns=rule.columns)


def _order_test_costs(
    costs: CostMatrix | None, rule: Rule, model: Distribution, matching: Matching | None
) -> CostMatrix | None:
    """The costs in the class order of a supervised rule, or of the model for a clustering rule."""
    if costs is None or matching is None:
        return prepare_costs(costs, model)
    labels = model.get_names()[1]
    if rule.classes is None and len(labels or ()) == rule.n_classes and costs.labels is not None:
        return prepare_costs(costs, model)
    classes = rule.classes or tuple(range(rule.n_classes))
    is_reordered = not isinstance(model, Sample) and (np.diff(matching) < 0).any()
    if is_reordered and costs.labels is None and costs.depends_on_order():
        raise ValueError(
            f"costs is given by position, but the rule orders the classes as {classes} and the "
            f"model as {tuple(classes[code] for code in np.asarray(matching))}; pass a frame "
            "that names the classes."
        )
    return order_costs(costs, classes, model.declared_order if isinstance(model, Sample) else None)


@with_working_dtype
@functools.partial(jit, static_argnums=4)
def _compute_error_and_status(
    rule: Rule,
    model: Distribution,
    matching: Matching | None,
    costs: CostMatrix | None,
    may_be_narrowed: bool,
) -> tuple[Array, ...]:
    error = (
        compute_min_error(rule, model, costs)
        if matching is None
        else compute_matched_error(rule, model, matching, costs)
    )
    if isinstance(model, Sample):
        error = _attach_kernel_derivative(error, rule, model, matching, costs)
    is_resolved = not may_be_narrowed or error.dtype != np.float32 or _is_resolved(rule, model)
    checks = (~has_nan((rule, error)), Status.OVERFLOW), (is_resolved, Status.PRECISION_LOST)
    status = find_first_failure(model.status(), check_costs(costs), *checks)
    return mask_failed_result(error, status == Status.OK), status


def _is_resolved(rule: Rule, model: Distribution) -> Bool[Array, ""]:
    """Whether float32 resolves the clean rows or classes relative to the rule's boundaries."""
    _, clean = model.parts()[0]
    if isinstance(clean, Sample):
        return (check_resolution(rule, clean.x) | (clean.row_weights == 0)).all()
    mixture = get_clean_mixture(model)
    return mixture.is_resolved() & check_resolution(rule, mixture.means).all()


@jax.custom_jvp
def _attach_kernel_derivative(
    error: Array, rule: Rule, test: Sample, matching: Matching | None, costs: CostMatrix | None
) -> Array:
    """Replace the derivative of the error count, a step function whose own derivative is zero."""
    return error


@_attach_kernel_derivative.defjvp
def _differentiate_by_kernel(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    error, rule, test, matching, costs = primals
    matching = match_clusters(rule, test) if matching is None else matching
    guarded_rule = forbid_derivative(
        rule, "The error on a test sample has only a first derivative; pass a GaussianMixture."
    )
    _, derivative = jax.jvp(
        lambda perturbed_rule: compute_smoothed_error(perturbed_rule, test, matching, costs),
        (guarded_rule,),
        tangents[1:2],
    )
    return error, tangents[0] + derivative
