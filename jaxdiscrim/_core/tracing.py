"""Distinguishing concrete values from traced ones."""

from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from jax.tree_util import default_registry

_TRACER = jax.core.Tracer
with jax.core.eval_context():
    _EAGER_STATE = jax.extend.core.get_opaque_trace_state()


def is_eager() -> bool:
    """Whether no JAX transformation is active. Checking arguments would miss a closure."""
    return bool(jax.extend.core.get_opaque_trace_state() == _EAGER_STATE)


def is_concrete(*trees: Any) -> bool:
    """Whether every leaf has a value that the host can read."""
    leaf_types = set(map(type, default_registry.flatten(trees)[0]))
    return not any(issubclass(leaf_type, _TRACER) for leaf_type in leaf_types)


def get_array_module(*trees: Any) -> Any:
    """NumPy for concrete values, which keeps float64 and compiles nothing; else `jax.numpy`."""
    return np if is_concrete(*trees) else jnp


def is_infinite(value: Any) -> bool:
    """Whether a number is known to be plus infinity before any tracing."""
    return is_concrete(value) and bool(np.asarray(value) == np.inf)
