"""Fitting a procedure to many variants of one sample, with clusters in the order of its own fit."""

import contextlib
import operator
from collections.abc import Iterable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from jaxdiscrim._analysis.resampling import replicates
from jaxdiscrim._analysis.resampling.cluster_alignment import (
    match_clusters_by_rows,
    reorder_clusters,
)
from jaxdiscrim._analysis.statistics import Statistic, get_rule_parameters
from jaxdiscrim._core.pytree import Pytree
from jaxdiscrim._core.status import Status, find_first_failure, mask_failed_result
from jaxdiscrim._core.tracing import is_eager
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._execution.batching import iterate_batches
from jaxdiscrim._execution.blocks import choose_block_size
from jaxdiscrim._execution.compilation import jit
from jaxdiscrim._execution.custom_jvp import forbid_derivative
from jaxdiscrim._execution.platforms import is_gpu
from jaxdiscrim._execution.precision import with_dtype_and_cost, with_working_dtype
from jaxdiscrim._fitting.fit import Fit
from jaxdiscrim._fitting.kernel import estimate_fit_seconds, fit_with_status
from jaxdiscrim._fitting.procedure import Procedure, pad_sample
from jaxdiscrim._rules.base import Rule

_MAX_HOST_MEASUREMENTS = 500


class Variants(Pytree):
    """A sample, and a way to vary it."""

    sample: Sample
    key: PRNGKeyArray

    def vary(self, item: Any) -> tuple[Sample, PRNGKeyArray]:
        """One variant, and the key of its fit."""
        raise NotImplementedError

    def template(self) -> Sample:
        """A sample with the size and names of every variant."""
        return self.sample

    def anonymize(self, procedure: Procedure) -> Self:
        """The same variants for a kernel: without names, and padded if `procedure` allows it."""
        return self.copy_with(sample=pad_sample(procedure, self.sample))


def refit_variants(
    procedure: Procedure, fit: Fit, variants: Variants, items: Any, of: Statistic, mesh: Mesh | None
) -> tuple[Any, Any, Int[Array, " r"]]:
    """`of(fit)`; `of` for the fit to each variant, NaN where that fails; and each status."""
    estimate, fits = of(fit), None
    status: Any
    converged: Any
    if not replicates.is_untraceable(procedure):
        prepared = procedure.prepare(variants.template())
        anonymous_variants = variants.anonymize(prepared)
        fits, orders = _refit_on_device(
            prepared, fit.rule.anonymous(), anonymous_variants, items, mesh
        )
        # A single fit can recover from lost precision, which a batch cannot.
        if is_eager() and (fits.status == Status.PRECISION_LOST).any():
            fits = None
    if fits is None:
        host_fits, status = _refit_on_host(procedure, fit, variants, items)
        values = _measure_on_host(of, estimate, host_fits)
        converged = np.array([refit is None or refit.has_converged() for refit in host_fits])
    else:
        fits = fits.scale_sums(variants.sample.weight_scale).named(
            fit.rule.columns, fit.rule.classes
        )
        fits = fits if orders is None else reorder_clusters(fits, _drop_row_fields(fit), orders)
        values, status = _measure_fits(of, estimate, fit, fits), fits.status
        converged = fits.has_converged() & (status == Status.OK)
    replicates.report_failures(status, converged, type(procedure).__name__)
    return estimate, values, status


def _estimate_seconds(
    procedure: Procedure, _: Rule, variants: Variants, items: Any, *__: Any
) -> float:
    return len(jax.tree.leaves(items)[0]) * estimate_fit_seconds(procedure, variants.sample)


@with_dtype_and_cost(_estimate_seconds)
def _refit_on_device(
    procedure: Procedure, rule: Rule, variants: Variants, items: Any, mesh: Mesh | None
) -> tuple[Fit, Array | None]:
    job, items = forbid_derivative(
        ((procedure, rule, variants), items),
        "Refits have no derivative, as assignments are discontinuous; use `empirical_influence`.",
    )
    return replicates.map_fit_batches(
        _fit_variants, job, items, procedure, variants.sample.x.shape, mesh
    )


def _measure_fits(of: Statistic, estimate: Any, original: Fit, fits: Fit) -> Any:
    """`of` for each of a batch of refits, as the caller would get it from that fit alone."""
    fit_count, align = len(fits.status), original.make_sign_aligner()
    # Traced, text labels are predicted as codes. A few host calls are also faster than compiling.
    has_text = original.classes.dtype.kind not in "fiub"
    if not is_eager():
        return _measure_on_device(lambda fit: of(align(fit)), fits)
    if fit_count > _MAX_HOST_MEASUREMENTS and (of is get_rule_parameters or not has_text):
        # `of` has run on a concrete fit, so any error here comes from tracing it.
        with contextlib.suppress(Exception):
            return _measure_on_device(lambda fit: of(align(fit)), fits)
    leaves, structure = jax.tree.flatten(jax.device_get(fits))
    host_fits = (jax.tree.unflatten(structure, row) for row in zip(*leaves, strict=True))
    return _measure_on_host(of, estimate, (None if fit.status else align(fit) for fit in host_fits))


@with_working_dtype
def _measure_on_device(of: Statistic, fits: Fit) -> Any:
    dtype = jnp.result_type(*jax.tree.leaves(fits.rule))

    def measure_fit(fit: Fit) -> Any:
        as_float = jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), of(fit))
        return mask_failed_result(as_float, fit.status == Status.OK)

    return jax.lax.map(measure_fit, fits, batch_size=choose_block_size(1, 1) if is_gpu() else None)


def _measure_on_host(of: Statistic, estimate: Any, fits: Iterable[Fit | None]) -> Any:
    def fill_nan(leaf: Any) -> np.ndarray:
        return np.full(np.shape(leaf), np.nan, np.promote_types(np.asarray(leaf).dtype, np.float32))

    nan_values = jax.tree.map(fill_nan, estimate)
    values = [nan_values if fit is None else jax.device_get(of(fit)) for fit in fits]
    return jax.tree.map(
        lambda template, *leaves: np.array(leaves, template.dtype), nan_values, *values
    )


def _fit_variants(job: tuple[Procedure, Rule, Variants], items: Any) -> tuple[Fit, Array | None]:
    procedure, rule, variants = job

    def fit_variant(item: Any) -> tuple[Fit, Array | None]:
        sample, key = variants.vary(item)
        fit = _drop_row_fields(fit_with_status(procedure, sample, key))
        has_every_class = _has_every_class(sample, variants.sample)
        order = match_clusters_by_rows(fit.rule, rule, variants.sample) if rule.clustering else None
        return fit.copy_with(
            status=find_first_failure(fit.status, (has_every_class, Status.BAD_DATA))
        ), order

    return jax.vmap(fit_variant)(items)


def _refit_on_host(
    procedure: Procedure, original: Fit, variants: Variants, items: Any
) -> tuple[list[Fit | None], Int[np.ndarray, " r"]]:
    """The aligned fit to each variant, or None where it fails; and each status."""
    align = original.make_sign_aligner()

    def fit_variant(row: int) -> Fit | None:
        sample, key, has_every_class = _make_variant(
            variants, jax.tree.map(lambda leaf: leaf[row], items)
        )
        fit = replicates.try_fit(procedure, sample, key) if has_every_class else None
        return fit and align(_drop_row_fields(fit))

    fits = [
        fit_variant(row) for (row,) in iterate_batches(len(jax.tree.leaves(items)[0]), 1, "fit")
    ]
    successful_fits = {row: fit for row, fit in enumerate(fits) if fit is not None}
    if original.rule.clustering and successful_fits:
        orders: Any = np.array(
            [
                _match_clusters(fit.rule, original.rule, variants.sample)
                for fit in successful_fits.values()
            ]
        )
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *successful_fits.values())
        stacked = reorder_clusters(stacked, _drop_row_fields(original), orders)
        for index, row in enumerate(successful_fits):
            fits[row] = jax.tree.map(operator.itemgetter(index), stacked)
    return fits, np.array([Status.BAD_DATA if fit is None else Status.OK for fit in fits], np.int32)


_match_clusters = with_working_dtype(jit(match_clusters_by_rows))


@with_working_dtype
@jit
def _make_variant(variants: Variants, item: Any) -> tuple[Sample, Array, Bool[Array, ""]]:
    sample, key = variants.vary(item)
    return sample, jax.random.key_data(key), _has_every_class(sample, variants.sample)


def _has_every_class(variant: Sample, sample: Sample) -> Bool[Array, ""]:
    """Whether no class lost all its rows, which would leave its estimates undefined."""
    classes = np.arange(sample.n_classes, dtype=np.int32)[:, None]
    is_in_variant, is_in_sample = (
        ((s.codes == classes) & (s.row_weights > 0)).any(1) for s in (variant, sample)
    )
    return (is_in_variant | ~is_in_sample).all()


def _drop_row_fields(fit: Fit) -> Fit:
    return fit.copy_with(**dict.fromkeys(fit.get_row_fields()))
