"""The derivatives of a statistic in the weight of each row, by the estimating equations."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int

from jaxdiscrim._analysis.influence.statistic_gradients import Gradients, drop_zero_gradients
from jaxdiscrim._analysis.statistics import get_float_leaves
from jaxdiscrim._core.status import Status, find_first_failure, mask_failed_result
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._distributions.smoothed_sample import SmoothedSample
from jaxdiscrim._execution.blocks import choose_block_size, map_blocks
from jaxdiscrim._execution.buckets import pad_to_bucket
from jaxdiscrim._execution.compilation import jit
from jaxdiscrim._fitting.fit import Fit
from jaxdiscrim._fitting.procedure import Procedure, pad_sample
from jaxdiscrim._numerics.linalg.factorizations import invert_matrix
from jaxdiscrim._numerics.solvers.roots import compute_condition

_MAX_BATCH_SIZE = 32
_MAX_BATCH_ENTRIES = 2**25


def prepare_arguments(
    procedure: Procedure, sample: Sample, fit: Fit, gradients: Gradients
) -> tuple[Procedure, Sample, Any, Gradients]:
    """The leading arguments of `compute_row_effects`, with the rows padded if that is allowed."""
    prepared, gradients = procedure.prepare(sample), dict(drop_zero_gradients(gradients))
    padded = pad_sample(prepared, sample)
    if padded.n_rows != sample.n_rows:
        for path in gradients.keys() & {f".{name}" for name in fit.get_row_fields()}:
            gradients[path] = pad_to_bucket(gradients[path], 0, axis=1)
    return prepared, padded, fit.params, gradients


@functools.partial(jit, serial_if_small=True, static_argnums=4)
def compute_row_effects(
    procedure: Procedure,
    sample: Sample,
    params: Any,
    gradients: Gradients,
    per_row: bool,
    inverse: Float[Array, "m m"] | None,
) -> tuple[Float[Array, "*n q"], Int[Array, ""], Float[Array, "m m"]]:
    """The influence of each row, or the standard errors, by backward passes through the equations.

    It also returns the status and the inverse of the transposed Jacobian. Passing that of a similar
    sample as `inverse` saves the forward passes, and makes the result approximate.
    """
    root, unflatten = ravel_pytree(params)
    weights, total_weight = sample.row_weights, sample.size
    smoothed = SmoothedSample.from_sample(sample)
    batch_size = min(choose_block_size(sample.x.size, _MAX_BATCH_ENTRIES), _MAX_BATCH_SIZE)

    def map_directions(function: Callable[[Any], Array], directions: Any) -> Array:
        """The directions of a batch share one pass over the rows. The loop bounds the memory."""
        return map_blocks(jax.vmap(function), directions, batch_size)

    def evaluate_equations(flat: Array, distribution: Sample) -> Array:
        return ravel_pytree(procedure.equations(unflatten(flat), distribution))[0]

    def compute_report_fields(flat: Array, weights: Array) -> dict[str, Array]:
        fields = get_float_leaves(
            procedure.report(unflatten(flat), smoothed.copy_with(weights=weights))
        )
        return {path: field for path, field in fields.items() if path in gradients}

    def compute_jacobian_column(direction: Array) -> Array:
        return jax.jvp(lambda flat: evaluate_equations(flat, smoothed), (root,), (direction,))[1]

    is_regular = jnp.bool_(True)
    if inverse is None:
        transposed = map_directions(compute_jacobian_column, jnp.eye(len(root), dtype=root.dtype))
        inverse, _ = invert_matrix(transposed)
        is_regular = compute_condition(transposed, inverse) < jnp.finfo(root.dtype).eps ** -0.55
    fields, report_vjp = jax.vjp(compute_report_fields, root, weights)
    _, equations_vjp = jax.vjp(
        lambda w: evaluate_equations(root, smoothed.copy_with(weights=w)), weights
    )

    def compute_effects(field_gradient: Gradients) -> Array:
        parameter_gradient, direct_gradient = report_vjp(
            {path: field_gradient[path] for path in fields}
        )
        gradient = direct_gradient - equations_vjp(inverse @ parameter_gradient)[0]
        influence = total_weight * gradient - weights @ gradient
        squares = weights @ jnp.where(weights > 0, influence, 0) ** 2
        return influence if per_row else jnp.sqrt(squares / total_weight / (total_weight - 1))

    table = map_directions(compute_effects, gradients).T
    is_finite = jnp.isfinite(table).all()
    status = find_first_failure((is_regular, Status.SINGULAR), (is_finite, Status.OVERFLOW))
    return mask_failed_result(table, status == Status.OK), status, inverse
