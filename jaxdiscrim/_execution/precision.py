"""The boundary at which a public call chooses its precision and device, with no global flag."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import default_registry

from jaxdiscrim._core.memory import copy_aligned
from jaxdiscrim._core.tracing import is_eager
from jaxdiscrim._execution.placement import leave_ambient_mesh, place_call

_MIN_ULPS_PER_SPREAD = 16
_ARRAY_TYPES = np.ndarray, np.generic, jax.Array
_NO_CONTEXT = contextlib.nullcontext()


def with_working_dtype[**P, R](
    function: Callable[P, R], estimate_seconds: Callable[..., float] = lambda *_, **__: 0
) -> Callable[P, R]:
    """Run `function` on one device, with every float leaf of its arguments in one working dtype.

    That dtype is float32 if every non-scalar float leaf is, and otherwise float64. With x64 off,
    float64 work runs in a local scope and comes back as NumPy arrays, since JAX arrays would be
    narrowed by the caller's next operation. Under a transformation the ambient mode stays: opening
    the scope there gives wrong gradients. Leaves that are not floats pass through unchanged.

    Args:
        function: The body of a public call.
        estimate_seconds: From the same arguments, its time on one CPU core. Without it, host
            data stay on the CPU. Their results come back to the host from either device.
    """

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        leaves, structure = default_registry.flatten((args, kwargs))
        float_leaves = {index: leaf for index, leaf in enumerate(leaves) if _is_float(leaf)}
        item_sizes = {
            leaf.dtype.itemsize for leaf in float_leaves.values() if getattr(leaf, "ndim", 0)
        }
        needs_float64 = not item_sizes or max(item_sizes) == 8
        is_x64_enabled = jax.enable_x64.value
        is_x64_scoped = needs_float64 and not is_x64_enabled and is_eager()
        dtype = np.dtype(
            np.float64 if needs_float64 and (is_x64_enabled or is_x64_scoped) else np.float32
        )
        with (
            jax.enable_x64(True) if is_x64_scoped else _NO_CONTEXT,
            jax.default_matmul_precision("highest"),  # A GPU's default has three digits.
            _reset_settings() if _has_custom_settings() else _NO_CONTEXT,
            place_call(leaves, lambda: estimate_seconds(*args, **kwargs)) as is_host_data,
        ):
            for index, leaf in float_leaves.items():
                leaves[index] = _cast_leaf(leaf, dtype)
            cast_args, cast_kwargs = structure.unflatten(leaves)
            result = function(*cast_args, **cast_kwargs)
            returns_numpy = is_x64_scoped or (is_host_data and not is_x64_enabled)
            # A pending kernel may still read the caller's arrays. Ctrl-C interrupts this wait.
            if returns_numpy:
                result_leaves, result_structure = default_registry.flatten(result)
                return result_structure.unflatten(map(_copy_to_host, result_leaves))
            if is_eager() and any(map(_is_host_array, leaves)):
                for leaf in jax.tree.leaves(result):
                    if isinstance(leaf, jax.Array):
                        leaf.block_until_ready()
            return result

    return wrapper


def with_dtype_and_cost[**P, R](
    estimate_seconds: Callable[..., float],
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """`with_working_dtype` as a decorator, for a call that may move host data to a GPU."""
    return functools.partial(with_working_dtype, estimate_seconds=estimate_seconds)


def is_resolvable(spread: Any, location: Any) -> Any:
    """Whether the float spacing near `location` resolves differences of size `spread`."""
    return spread >= _MIN_ULPS_PER_SPREAD * jnp.finfo(location.dtype).eps * abs(location)


def _has_custom_settings() -> bool:
    promotion = jax.numpy_rank_promotion.value, jax.numpy_dtype_promotion.value
    return promotion != ("allow", "standard") or not jax.sharding.get_abstract_mesh().empty


@contextlib.contextmanager
def _reset_settings() -> Iterator[None]:
    with (
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        leave_ambient_mesh(),
    ):
        yield


def _is_host_array(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.ndim > 0


def _is_float(leaf: Any) -> bool:
    if isinstance(leaf, _ARRAY_TYPES):
        return _is_floating(leaf.dtype)
    return isinstance(leaf, float)


@functools.cache
def _is_floating(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def _cast_leaf(leaf: Any, dtype: np.dtype) -> Any:
    if isinstance(leaf, jax.Array):
        return leaf if leaf.dtype == dtype and not leaf.weak_type else leaf.astype(dtype)
    if isinstance(leaf, np.ndarray) and leaf.dtype == dtype:
        return leaf
    with np.errstate(over="ignore"):  # Overflow gives infinity, which the status reports.
        return copy_aligned(np.asarray(leaf), dtype)


def _copy_to_host(leaf: Any) -> Any:
    if not isinstance(leaf, jax.Array):
        return leaf
    leaf.block_until_ready()
    return np.array(leaf)[()] if leaf.is_fully_addressable or leaf.is_fully_replicated else leaf
