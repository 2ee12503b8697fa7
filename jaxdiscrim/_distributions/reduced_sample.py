"""A large host sample, reduced to its class moments by NumPy before any kernel runs.

XLA would first copy the rows to aligned memory, and its float64 products are a quarter as fast as
BLAS's symmetric update. The kernel that follows does not depend on the row count either.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdiscrim._core.status import mask_failed_result
from jaxdiscrim._core.tracing import is_eager
from jaxdiscrim._distributions.base import ClassMoments
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._execution.sharding import Shards
from jaxdiscrim._numerics.kernels.group_scatters import Scatters

_MIN_ENTRIES = 2**18
_MIN_FEATURES = 8  # NumPy's cost per row exceeds XLA's for narrower data.
_BLOCK_ENTRIES, _MIN_BLOCK_ROWS = 2**16, 1024


class ReducedSample(Sample):
    """One row per class with its total weight, and the moments of the class about that row.

    Every other integral is NaN, so a fit that needs the rows fails, and must be repeated on them.

    Attributes:
        first: The sum of the weighted offsets of each class.
        second: The sum of their products: in each class, or one sum over all classes.
        positive_count: The number of rows that had a positive weight.
        subsample: Some of those rows, their codes and their weights, if the procedure keeps any.
    """

    _: dataclasses.KW_ONLY
    first: Float[Array, "c p"]
    second: Float[Array, "#c p p"]
    positive_count: Int[Array, ""]
    subsample: tuple[Array, Array, Array] | None = None

    @property
    def n_positive(self) -> Any:
        return self.positive_count

    def class_members(self) -> Float[Array, "c p"]:
        return self.x

    def class_moments(self, origins: Float[Array, "c p"]) -> ClassMoments:
        mass, first, second = self.compute_class_scatters(origins)
        return ClassMoments(mass, first, second.sum(axis=0))

    def compute_class_scatters(self, origins: Float[Array, "c p"]) -> Scatters:
        means = self.row_weights / self.size, self.first / self.size, self.second / self.size
        return mask_failed_result(means, (origins == self.x).all())

    def average(self, total: Callable[[Array, Array, Array], Any], **_: Any) -> Any:
        shapes = jax.eval_shape(total, self.x, self.codes, self.row_weights)
        return jax.tree.map(lambda shape: jnp.full_like(shape, jnp.nan), shapes)


def is_reducible(sample: Sample) -> bool:
    """Whether `reduce_sample` applies, and is faster than a kernel on the CPU."""
    x = sample.x
    is_on_host = all(isinstance(leaf, np.ndarray) for leaf in (x, sample.y))
    if not (is_on_host and x.size >= _MIN_ENTRIES and x.shape[1] >= _MIN_FEATURES):
        return False
    return x.dtype == np.float64 and not sample.has_missing and is_eager()


@np.errstate(over="ignore", invalid="ignore")  # The status of the fit reports overflow.
def reduce_sample(sample: Sample, *, is_pooled: bool) -> ReducedSample:
    """Sum the moments of each class, in blocks that stay in cache."""
    x, c, p = np.asarray(sample.x), sample.n_classes, sample.n_features
    weights = None if sample.weights is None else sample.host_weights
    # NumPy sorts the narrowest integers by radix.
    order = np.argsort(np.asarray(sample.y, np.min_scalar_type(c)), kind="stable")
    members = np.split(order, np.bincount(sample.codes, minlength=c).cumsum()[:-1])
    origins = x[[_find_heaviest_row(rows, weights) for rows in members]]
    block_rows = max(_BLOCK_ENTRIES // p, _MIN_BLOCK_ROWS)
    ones = np.ones(block_rows)
    mass, first, second = np.zeros(c), np.zeros((c, p)), np.zeros((1 if is_pooled else c, p, p))
    # BLAS has threads of its own, which more threads here would only contend with.
    for code, class_rows in enumerate(members):
        for start in range(0, len(class_rows), block_rows):
            rows = class_rows[start : start + block_rows]
            offsets = x.take(rows, axis=0) if x.flags.c_contiguous else x[rows]
            offsets -= origins[code]
            factors = ones[: len(rows)]
            if weights is not None:
                factors = np.sqrt(weights[rows])
                offsets *= factors[:, None]
            mass[code] += len(rows) if weights is None else weights[rows].sum()
            first[code] += factors @ offsets
            second[0 if is_pooled else code] += offsets.T @ offsets
    return ReducedSample.assemble(
        x=origins,
        y=np.arange(c, dtype=np.int32),
        weights=mass,
        classes=tuple(range(c)),
        columns=None,
        shards=Shards(),
        first=first,
        second=second,
        positive_count=np.int64(sample.n_positive),
    )


def _find_heaviest_row(rows: Int[np.ndarray, " m"], weights: np.ndarray | None) -> int:
    """The first of `rows` with the maximum weight; for an empty class, any row."""
    if not len(rows):
        return 0
    return rows[0 if weights is None else weights[rows].argmax()]
