"""Custom JVP rules where autodiff would be wrong: surrogate derivatives, or an error."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxdiscrim._core.status import mask_failed_result
from jaxdiscrim._core.tracing import is_concrete


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def attach_surrogate_derivatives[T](formula: Callable[..., T], value: T, *args: Any) -> T:
    """`value`, differentiated as `formula(*args)`. The formula runs only under differentiation."""
    return value


@attach_surrogate_derivatives.defjvp
def _differentiate_surrogate[T](
    formula: Callable[..., T], primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[T, T]:
    return attach_surrogate_derivatives(formula, *primals), jax.jvp(
        formula, primals[1:], tangents[1:]
    )[1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def forbid_derivative[T](tree: T, reason: str) -> T:
    """`tree`, through which differentiation raises a `ValueError` that gives the reason."""
    return tree


@forbid_derivative.defjvp
def _raise_in_jvp(reason: str, primals: Any, tangents: Any) -> Any:
    raise ValueError(reason)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def forbid_second_derivative[T](tree: T, reason: str) -> T:
    """`tree`, differentiable once. A second derivative raises `ValueError(reason)`."""
    return tree


@forbid_second_derivative.defjvp
def _differentiate_once(reason: str, primals: Any, tangents: Any) -> Any:
    return forbid_derivative(primals[0], reason), tangents[0]


def forbid_derivative_at_zero(value: Any, reason: str) -> Any:
    """`value`, whose derivative at zero raises a `ValueError`, or is NaN if the value is traced."""
    return value if is_concrete(value) else _raise_if_zero(value, reason)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _raise_if_zero(value: Any, reason: str) -> Any:
    return value


@_raise_if_zero.defjvp
def _(reason: str, primals: Any, tangents: Any) -> Any:
    (value,), (tangent,) = primals, tangents
    if is_concrete(value) and value == 0:
        raise ValueError(reason)
    return _raise_if_zero(value, reason), mask_failed_result(tangent, value != 0)
