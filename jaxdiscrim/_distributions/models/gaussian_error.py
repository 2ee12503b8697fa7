"""The probability that a rule does not predict a given class, for a normal point."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdiscrim._execution.custom_jvp import forbid_derivative
from jaxdiscrim._numerics.probability.quadrature import generate_sobol_normals
from jaxdiscrim._numerics.regions import polytopes, quadrics, slice_quadrature
from jaxdiscrim._rules.base import Rule
from jaxdiscrim._rules.rules import NearestCenterRule, QuadraticRule, SupportsLinear

Method = Callable[[Any, Float[Array, " p"], Float[Array, "p p"], Int[Array, ""]], Float[Array, ""]]

_MAX_CLASSES = 32  # Above this, only quasi-Monte Carlo integration is fast enough.
_MAX_DIFFERENTIABLE_CLASSES = 6
_MAX_BATCH_SIZE = 4
_SOBOL_POINT_COUNT = 2**17


def compute_normal_miss_rates(
    rule: Rule,
    means: Float[Array, "m p"],
    factors: Float[Array, "m p p"],
    choices: Int[Array, "m t"],
) -> Float[Array, "m t"]:
    """P(the rule does not predict choices[i, t]) for x = means[i] + factors[i] @ z."""
    if rule.n_classes == 1:
        return jnp.zeros(choices.shape, means.dtype)
    method, is_differentiable = _choose_method(rule)
    if not is_differentiable:
        rule, means, factors = forbid_derivative(
            (rule, means, factors),
            f"The error of a {type(rule).__name__} with {rule.n_classes} classes and "
            f"{rule.n_features} features has no accurate derivative here; use `simulate`, or "
            "finite differences of `error_rate`.",
        )
    compute_rates = jax.vmap(functools.partial(method, rule), (None, None, 0))
    if is_differentiable and rule.n_classes <= _MAX_BATCH_SIZE:
        return jax.vmap(compute_rates)(means, factors, choices)
    return jax.lax.map(lambda component: compute_rates(*component), (means, factors, choices))


def count_error_entries(rule: Rule) -> int:
    """Estimate the array entries that one error rate allocates, for choosing batch sizes."""
    k, p = rule.n_classes, rule.n_features
    method, is_differentiable = _choose_method(rule)
    if method is _integrate_by_counting:
        return _SOBOL_POINT_COUNT * (k + p)
    if k == 2 or p == 1:
        return 4 * k**4 + (0 if method is _integrate_polytope else 2**13 * p)
    return k**4 * 2**6 if is_differentiable and min(k - 1, p) <= 3 else k**2 * 2**14


def _choose_method(rule: Rule) -> tuple[Method, bool]:
    k, p = rule.n_classes, rule.n_features
    if k > _MAX_CLASSES:
        return _integrate_by_counting, False
    if isinstance(rule, SupportsLinear):
        return (
            _integrate_polytope,
            p <= polytopes.MAX_EXACT_DIMENSIONS or k <= _MAX_DIFFERENTIABLE_CLASSES,
        )
    if isinstance(rule, QuadraticRule) and (k == 2 or p <= 2):
        return _integrate_quadrics, k == 2 or p == 1
    return (_integrate_by_bisection if p <= 2 else _integrate_by_counting), False


def _integrate_polytope(rule: Any, mean: Array, factor: Array, choice: Int[Array, ""]) -> Array:
    other_classes = _list_other_classes(rule, choice)
    if isinstance(rule, NearestCenterRule):
        # Pairwise, so that a distant centre causes no precision loss at the other boundaries.
        chosen_center, other_centers = rule.centers[choice], rule.centers[other_classes]
        slopes = other_centers - chosen_center
        score_differences = (slopes * ((mean - other_centers) + (mean - chosen_center))).sum(
            axis=1
        ) / 2
    else:
        linear = rule.linear()
        slopes = linear.coef.T[other_classes] - linear.coef.T[choice]
        score_differences = (
            linear.intercept[other_classes]
            - linear.intercept[choice]
            + slopes @ (mean - linear.origin)
        )
    score_differences = _break_score_ties(
        score_differences, (slopes == 0).all(axis=1), other_classes < choice
    )
    return polytopes.compute_mass_outside(slopes @ factor, -score_differences)


def _integrate_quadrics(
    rule: QuadraticRule, mean: Array, factor: Array, choice: Int[Array, ""]
) -> Array:
    shifts = (rule.factors @ (mean - rule.centers)[..., None])[..., 0]
    transforms = rule.factors @ factor
    # An empty cluster has an intercept of minus infinity.
    constants = jnp.maximum(rule.intercept - (shifts * shifts).sum(axis=1) / 2, -1e18)
    scores = constants, -(shifts[:, None] @ transforms)[:, 0], -transforms.mT @ transforms / 2
    other_classes = _list_other_classes(rule, choice)
    c, b, a = (part[other_classes] - part[choice] for part in scores)
    is_constant = (b == 0).all(axis=1) & (a == 0).all(axis=(1, 2))
    score_differences = quadrics.Quadrics(
        _break_score_ties(c, is_constant, other_classes < choice), b, a
    )
    if rule.n_features == 1:
        return quadrics.integrate_outside_on_line(score_differences)
    if rule.n_classes == 2:
        return quadrics.integrate_outside_quadric(
            jax.tree.map(lambda part: part[0], score_differences)
        )
    return quadrics.integrate_outside_in_plane(score_differences)


def _integrate_by_bisection(
    rule: Rule, mean: Array, factor: Array, choice: Int[Array, ""]
) -> Array:
    def integrate_line(origin: Array, direction: Array) -> Array:
        def is_misclassified(steps: Array) -> Array:
            return rule.choose(origin + steps[:, None] * direction) != choice

        return slice_quadrature.compute_mass_by_bisection(is_misclassified, mean.dtype)

    if rule.n_features == 1:
        return integrate_line(mean, factor[0])
    direction, transverse_direction = (factor @ slice_quadrature.FRAME.astype(mean.dtype)).T
    return slice_quadrature.integrate_slices(
        lambda v: integrate_line(mean + v * transverse_direction, direction), mean[:0]
    )


def _integrate_by_counting(rule: Rule, mean: Array, factor: Array, choice: Int[Array, ""]) -> Array:
    noise = generate_sobol_normals(len(mean), _SOBOL_POINT_COUNT, mean.dtype)
    return (rule.choose(mean + (factor @ noise).T) != choice).mean(dtype=mean.dtype)


def _list_other_classes(rule: Rule, choice: Int[Array, ""]) -> Int[Array, " r"]:
    return (choice + np.arange(1, rule.n_classes, dtype=np.int32)) % rule.n_classes


def _break_score_ties(score_differences: Array, is_constant: Array, is_earlier: Array) -> Array:
    """Resolve identical score functions in favour of the class with the lower index."""
    return jnp.where(
        is_constant & (score_differences == 0), jnp.where(is_earlier, 1, -1), score_differences
    )
