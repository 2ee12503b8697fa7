"""The Jacobian of a statistic in the fields of a fit."""

from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Int

from jaxdiscrim._analysis.statistics import Statistic, get_float_leaves, get_rule_parameters
from jaxdiscrim._core.pytree import Pytree
from jaxdiscrim._core.tracing import is_concrete, is_eager
from jaxdiscrim._execution.compilation import jit
from jaxdiscrim._execution.precision import with_working_dtype
from jaxdiscrim._fitting.fit import Fit

type Gradients = dict[str, Array]  # By the path of a field. The values of the statistic lead.


class ColumnSlope(Pytree):
    """The statistic that is one slope of a linear rule, in its second class against the first."""

    position: Int[ArrayLike, ""]

    def __call__(self, fit: Any) -> Any:
        coef = fit.get_scoring_rule().coef
        return coef[self.position, 1] - coef[self.position, 0]


def is_rule_statistic(fit: Fit, of: Statistic) -> bool:
    """Whether the library defines `of`, and it reads only the parameters and the rule of `fit`."""
    is_library_statistic = of is get_rule_parameters or isinstance(of, ColumnSlope)
    return is_library_statistic and type(fit).get_scoring_rule is Fit.get_scoring_rule


@with_working_dtype
def differentiate_statistic(fit: Fit, of: Statistic, scale: Any = 1.0) -> tuple[Gradients, Any]:
    """The Jacobian of `of` in the fields of the fit that it may depend on, and its value.

    The Jacobian is in the sums of the fit divided by `scale`, as they are under rescaled weights.
    A user's function runs outside any kernel, so that a new one compiles little.
    """
    if is_rule_statistic(fit, of):
        statistic = of if isinstance(of, ColumnSlope) else Partial(of)
        return _differentiate_in_kernel(Fit(fit.params, fit.rule.anonymous()), statistic)
    return _compute_jacobian(
        fit.scale_sums(1 / scale),
        lambda rescaled: of(rescaled.scale_sums(scale)),
        _find_unused_row_paths(fit, of),
    )


def require_derivative(gradients: Gradients) -> None:
    """Raise if a concrete result of `differentiate_statistic` is zero in every field."""
    if is_concrete(gradients) and all(map(_is_zero, gradients.values())):
        raise ValueError(
            "`of` has no derivative in any field of the fit, as when it counts predictions; use "
            "`bootstrap`, or `error_rate` for the misclassification rate."
        )


def drop_zero_gradients(gradients: Gradients) -> Gradients:
    """Omit the fields with a concrete zero gradient, each of which may cost a pass over the rows.

    Those of the rule cost nothing. They stay, so that all statistics of a rule share a kernel.
    """
    if not is_concrete(gradients):
        return gradients
    return {
        path: gradient
        for path, gradient in gradients.items()
        if path.startswith(".rule.") or not _is_zero(gradient)
    } or gradients


def _is_zero(gradient: Array) -> bool:
    return not np.asarray(gradient).any()


def _compute_jacobian(
    fit: Fit, of: Statistic, constant_paths: tuple[str, ...] = ()
) -> tuple[Gradients, Any]:
    def evaluate_flat_statistic(floats: dict[str, Array]) -> tuple[Array, Any]:
        perturbed_fit = jax.tree.map_with_path(
            lambda path, leaf: floats.get(jax.tree_util.keystr(path), leaf), fit
        )
        value = of(perturbed_fit)
        return ravel_pytree(value)[0], value

    floats = {
        path: leaf for path, leaf in get_float_leaves(fit).items() if path not in constant_paths
    }
    return jax.jacrev(evaluate_flat_statistic, has_aux=True)(floats)


_differentiate_in_kernel = jit(_compute_jacobian, serial_if_small=True)


def _find_unused_row_paths(fit: Fit, of: Statistic) -> tuple[str, ...]:
    """The float fields per row, if NaN in them does not change `of`.

    Their zero gradients would otherwise be compiled for each row count.
    """
    fields = {
        name: np.full(rows.shape, np.nan, rows.dtype)
        for name, rows in fit.get_row_fields().items()
        if get_float_leaves(rows)
    }
    if not fields or not is_eager():
        return ()
    with np.errstate(invalid="ignore"):
        leaves = (jax.tree.leaves(of(each)) for each in (fit, fit.copy_with(**fields)))
        is_unused = all(map(np.array_equal, *leaves))
    return tuple(f".{name}" for name in fields) if is_unused else ()
