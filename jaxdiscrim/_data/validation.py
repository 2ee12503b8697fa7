"""Reading and checking settings. An error names the argument, the value and the fix."""

import functools
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxdiscrim._core.formatting import find_first_index
from jaxdiscrim._core.memory import copy_aligned
from jaxdiscrim._core.tracing import is_concrete, is_eager
from jaxdiscrim._data.frames import restore_mask
from jaxdiscrim._execution.placement import get_host_device

KeyLike = int | np.integer | Array

_GENERATOR = "threefry2x32"


def read_floats(value: Any, name: str) -> Float[Array, "..."]:
    """`value` as a float array. Lists and integers become float64, and nothing is narrowed."""
    if not is_concrete(value):
        value = jnp.asarray(value)
        return value if jnp.issubdtype(value.dtype, jnp.floating) else value.astype(float)
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.floating):
        return value
    value = restore_mask(value)
    try:
        array: Any = np.asarray(
            np.ma.filled(value.astype(float), np.nan) if np.ma.isMA(value) else value
        )
        if array.dtype.kind not in "fiubO":
            raise TypeError
        return copy_aligned(array, array.dtype if array.dtype.kind == "f" else np.float64)  # type: ignore[return-value]
    except (TypeError, ValueError):
        raise ValueError(
            f"{name} must be a number or an array of numbers, got {value!r}."
        ) from None


def read_scalar(value: Any, name: str) -> Float[Array, ""]:
    """A setting that is one float, and may be traced."""
    number = read_floats(value, name)
    if number.ndim:
        raise ValueError(
            f"{name} must be one number, got shape {number.shape}; map over several with "
            "`jax.vmap` or a loop."
        )
    return number


def read_count(value: Any, name: str, minimum: int = 1) -> int:
    """Read an integer that determines a shape, and so cannot be traced."""
    if not is_concrete(value):
        raise TypeError(f"{name} fixes a shape and cannot be traced; pass a Python integer.")
    number = value.item() if getattr(value, "shape", None) == () else value
    is_number = isinstance(number, numbers.Real) and not isinstance(number, bool)
    if not is_number or number % 1 != 0 or number < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, got {value!r}.")
    return int(number)


def read_choice(value: Any, name: str, choices: tuple[str, ...]) -> str:
    """One of a few named options."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {choices}, got {value!r}.")
    return value


def read_key(key: KeyLike) -> PRNGKeyArray:
    """A typed threefry key from a seed, a raw key or a typed key.

    Under `vmap`, the draws of JAX's other generators depend on the rest of the batch.
    """
    if isinstance(key, int | np.integer):
        return _make_seed_key(int(key))
    dtype = getattr(key, "dtype", None)
    is_typed = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key)
    if is_typed and jax.random.key_impl(key) == _GENERATOR:
        return key
    if dtype is None or not (is_typed or jnp.issubdtype(dtype, jnp.integer)):
        raise TypeError(f"key must be an integer or a JAX random key, got {key!r}.")
    if not is_typed and np.ndim(key) == 0:
        return jax.random.key(key, impl=_GENERATOR)
    words = jax.random.key_data(key) if is_typed else key
    base_key = jax.random.wrap_key_data(jnp.resize(words, (2,)), impl=_GENERATOR)
    return functools.reduce(jax.random.fold_in, words[2:], base_key)


@functools.lru_cache(maxsize=16)
def _make_seed_key(seed: int) -> PRNGKeyArray:
    """Build the key data directly: it is identical in both precisions, and nothing compiles."""
    words: Any = np.array(divmod(seed % 2**64, 2**32), np.uint32)
    with jax.core.eval_context(), jax.default_device(get_host_device()):
        return jax.random.wrap_key_data(words, impl=_GENERATOR)


def require_valid(is_valid: ArrayLike, value: ArrayLike, name: str, requirement: str) -> None:
    """Raise "`name` must be `requirement`" at the first False of a concrete `is_valid`."""
    if is_concrete(is_valid, value) and not np.all(is_valid):
        index, location = find_first_index(~np.asarray(is_valid))
        raise ValueError(f"{name} must be {requirement}, got {np.asarray(value)[index]}{location}.")


def require_one_per_row(values: Any, name: str, n_rows: int) -> None:
    if len(values) != n_rows:
        raise ValueError(
            f"{name} has {len(values)} entries but x has {n_rows} rows; give one per row."
        )


def require_eager(name: str, suggestion: str = "call it outside them") -> None:
    """Raise `TypeError` under a JAX transformation, for a call with host control flow."""
    if not is_eager():
        raise TypeError(
            f"{name} uses host control flow and cannot run under jit, vmap or grad; {suggestion}."
        )
