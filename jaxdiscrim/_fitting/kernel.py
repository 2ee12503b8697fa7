"""The compiled fit to one sample: its status checks, its dtype and its sharding."""

import functools
from typing import Any, ClassVar, Protocol

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Int, PRNGKeyArray

from jaxdiscrim._core.status import (
    Status,
    find_first_failure,
    has_nan,
    mask_failed_result,
)
from jaxdiscrim._core.tracing import is_eager
from jaxdiscrim._distributions.base import Distribution
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._execution.compilation import jit
from jaxdiscrim._execution.precision import with_dtype_and_cost
from jaxdiscrim._execution.sharding import (
    Shards,
    get_row_axes,
    get_row_sharding,
    make_partition_specs,
)
from jaxdiscrim._fitting.fit import Fit


class SupportsFitSample[F: Fit](Protocol):
    """The members of `Procedure` that the kernel uses."""

    shardable: ClassVar[bool]

    @property
    def missing(self) -> str: ...

    def fit_sample(self, sample: Sample, key: PRNGKeyArray) -> F: ...
    def status(self, distribution: Distribution) -> Int[Array, ""]: ...
    def estimate_cpu_seconds(self, n_rows: int, n_features: int, n_classes: int) -> float: ...


def attach_missing_policy[F: Fit](fit: F, procedure: SupportsFitSample[F]) -> F:
    """Make the fit's rule treat missing cells as the procedure does."""
    if fit.rule.missing == procedure.missing:
        return fit
    return fit.copy_with(rule=fit.rule.copy_with(missing=procedure.missing))


def fit_with_status[F: Fit](
    procedure: SupportsFitSample[F], sample: Sample, key: PRNGKeyArray, *, eager: bool = False
) -> F:
    """`fit_sample` for a prepared procedure, with the status of its data, settings and solution.

    A failed fit is masked, except in an `eager` call, whose caller must read the status. Its rows
    were checked when they were read, and if they are float32 that was the caller's own choice.
    Otherwise JAX may have narrowed them.
    """
    fit = attach_missing_policy(procedure.fit_sample(sample, key), procedure)
    is_checked = eager and not sample.shards.axes  # Other processes may hold invalid labels.
    codes = () if is_checked else (sample.status(rows_checked=eager),)
    is_resolved = eager or sample.x.dtype != jnp.float32 or fit.is_resolved(sample)
    status = find_first_failure(
        *codes,
        procedure.status(sample),
        fit.status,
        (is_resolved, Status.PRECISION_LOST),
        (~has_nan(fit.rule), Status.OVERFLOW),
    )
    return (fit if eager else mask_failed_result(fit, status == Status.OK)).copy_with(status=status)


def estimate_fit_seconds(procedure: SupportsFitSample, sample: Sample, *_: Any) -> float:
    """`estimate_cpu_seconds` for a call whose first arguments are `procedure` and `sample`."""
    return procedure.estimate_cpu_seconds(sample.n_rows, sample.n_features, sample.n_classes)


@with_dtype_and_cost(estimate_fit_seconds)
def dispatch_fit[F: Fit](procedure: SupportsFitSample[F], sample: Sample, key: PRNGKeyArray) -> F:
    """Run the kernel of a prepared procedure, on the devices that hold the rows."""
    sharding = get_row_sharding(sample.x)
    if sharding is not None and not procedure.shardable:
        sample, sharding = jax.device_put(sample, sharding.update(spec=PartitionSpec())), None
    elif sharding is not None:
        sample = jax.device_put(sample, sharding)
    return _run_fit_kernel(procedure, sample, key, sharding, is_eager())


@functools.partial(jit, serial_if_small=True, static_argnums=(3, 4))
def _run_fit_kernel[F: Fit](
    procedure: SupportsFitSample[F],
    sample: Sample,
    key: PRNGKeyArray,
    sharding: NamedSharding | None,
    eager: bool,
) -> F:
    def run_fit(procedure: SupportsFitSample[F], sample: Sample, key: PRNGKeyArray) -> F:
        return fit_with_status(procedure, sample, key, eager=eager)

    if sharding is None:
        return run_fit(procedure, sample, key)
    replicated_spec = PartitionSpec()
    return jax.shard_map(
        run_fit,
        mesh=sharding.mesh,
        in_specs=(replicated_spec, sharding.spec, replicated_spec),
        out_specs=make_partition_specs(
            jax.eval_shape(run_fit, procedure, _drop_sharding(sample), key), sharding.spec
        ),
        check_vma=False,
    )(procedure, sample.copy_with(shards=Shards(get_row_axes(sharding))), key)


def _drop_sharding(sample: Sample) -> Sample:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), sample)
