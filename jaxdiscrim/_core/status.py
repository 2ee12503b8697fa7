"""Failures: an exception when the call is eager; a status code, NaN and label -1 when traced."""

import enum
import sys
import warnings
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int

from jaxdiscrim._core.formatting import find_first_index
from jaxdiscrim._core.pytree import publish_in
from jaxdiscrim._core.tracing import is_concrete


@publish_in("jaxdiscrim")
class FitWarning(UserWarning):
    """A result was computed, but it deviates from the request or has a caveat."""


@publish_in("jaxdiscrim")
class Status(enum.IntEnum):
    """The `status` field of a result. Anything but `OK` comes with NaN values and labels of -1."""

    OK = 0
    BAD_DATA = 1
    BAD_SETTING = 2
    BAD_MODEL = 3
    PRECISION_LOST = 4
    OVERFLOW = 5
    SINGULAR = 6
    NO_ROOT = 7
    NOT_BAYES = 8
    UNSUPPORTED = 9
    NOT_INTEGRABLE = 10
    COMPETING_OPTIMUM = 11
    EXACT_FIT = 12

    @property
    def message(self) -> str:
        """The cause of the failure and a suggested fix."""
        return _MESSAGES[self]


_MESSAGES = {
    Status.OK: "the computation succeeded",
    Status.BAD_DATA: "the data hold NaN, infinity, a negative weight or an unknown label, or too "
    "few rows; drop or correct those rows",
    Status.BAD_SETTING: "a setting is out of range; the call names it outside `jit` and `vmap`",
    Status.BAD_MODEL: "the model needs symmetric positive definite covariances, and priors that "
    "sum to 1",
    Status.PRECISION_LOST: "float32 cannot tell the rows apart, or the working precision cannot "
    "resolve nearly collinear columns or an extreme row; centre the data, replace such columns by "
    "their differences, drop such a row, or wrap the outer call in `jax.enable_x64(True)`",
    Status.OVERFLOW: "the result is not finite; rescale the data, or trim or drop extreme rows",
    Status.SINGULAR: "a matrix that must be inverted is singular, so the answer is not unique; "
    "look for classes or centres that coincide",
    Status.NO_ROOT: "the estimating equations have no root near any start; try other starts",
    Status.NOT_BAYES: "the rule is not the Bayes rule at this model, so its error does not tend "
    "to the Bayes error; use `simulate`",
    Status.UNSUPPORTED: "this quantity cannot be computed correctly at this model; use `simulate` "
    "or finite differences",
    Status.NOT_INTEGRABLE: "an integral under the model is not finite, as when its tails are too "
    "heavy for the moments that the procedure needs, or the integrand has too many kinks and "
    "jumps; use a robust procedure, or `simulate`",
    Status.EXACT_FIT: "most rows of a class lie in one hyperplane, as with a factor or a column of "
    "mostly ties, so its robust covariance is singular; drop that column, or use `RobustLDA` with "
    "no `estimator`",
    Status.COMPETING_OPTIMUM: "the search found a distant optimum whose objective is within "
    "sampling noise of the best, so another sample could reach it and a local standard error would "
    "be far too small; use `bootstrap`",
}


def find_first_failure(*checks: tuple[ArrayLike, Status] | ArrayLike) -> Int[Array, "..."]:
    """Return the code of the first failed check: an `(is_valid, code)` pair, or a status."""
    status = jnp.int32(Status.OK)
    for check in reversed(checks):
        is_valid, code = check if isinstance(check, tuple) else (check == Status.OK, check)
        status = jnp.where(is_valid, status, jnp.int32(code))
    return status


def has_nan(tree: Any) -> Bool[Array, ""]:
    return jnp.array([jnp.isnan(leaf).any() for leaf in jax.tree.leaves(tree)]).any()


def mask_failed_result[T](result: T, is_valid: ArrayLike) -> T:
    """Where `is_valid` is False, set floats to NaN, integers to -1 and booleans to False."""

    def mask_leaf(leaf: Any) -> Array:
        leaf = jnp.asarray(leaf)
        if jnp.issubdtype(leaf.dtype, jnp.floating):
            # Multiplication propagates NaN to the gradient; `jnp.where` would give zero.
            return leaf * jnp.where(is_valid, 1, jnp.nan).astype(leaf.dtype)
        return leaf & is_valid if leaf.dtype == bool else jnp.where(is_valid, leaf, -1)

    return jax.tree.map(mask_leaf, result)


def raise_if_failed(status: ArrayLike, operation: str) -> None:
    """Raise `ValueError` for a concrete failure. A traced one is reported by its status field."""
    if is_concrete(status) and (codes := np.asarray(status)).any():
        index, location = find_first_index(codes)
        raise ValueError(f"{operation} failed{location}: {Status(codes[index]).message}.")


def warn_user(message: str) -> None:
    """Issue a `FitWarning` that points at the first caller outside the package."""
    package_directory = str(Path(__file__).parents[1])
    stack_level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(package_directory):
        stack_level, frame = stack_level + 1, frame.f_back
    warnings.warn(message, FitWarning, stacklevel=stack_level)
