"""A weighted sample as a distribution. All input data are validated through it."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxdiscrim._core.pytree import static
from jaxdiscrim._core.status import Status, find_first_failure
from jaxdiscrim._core.tracing import get_array_module, is_concrete
from jaxdiscrim._data.export import RowIndex, find_row_index
from jaxdiscrim._data.factors import select_columns
from jaxdiscrim._data.frames import Names, find_positions, require_aligned
from jaxdiscrim._data.labels import Labels, decode_labels
from jaxdiscrim._data.missing import MISSING_POLICIES, mask_rows, read_observations
from jaxdiscrim._data.typing import LabelsLike, NumbersLike, TableLike
from jaxdiscrim._data.validation import read_choice, require_one_per_row
from jaxdiscrim._data.weights import read_weights
from jaxdiscrim._distributions.base import CellMoments, ClassMoments, Distribution, Integrand
from jaxdiscrim._distributions.cells import (
    CellIntegrals,
    Cells,
    subtract_centers,
    sum_points,
    weigh_points,
)
from jaxdiscrim._execution.blocks import choose_block_rows, choose_block_size, sum_blocks
from jaxdiscrim._execution.buckets import can_pad, pad_to_bucket
from jaxdiscrim._execution.platforms import is_gpu
from jaxdiscrim._execution.precision import with_working_dtype
from jaxdiscrim._execution.sharding import Shards, get_row_sharding
from jaxdiscrim._numerics.kernels.gather import estimate_robust_center, take_rows
from jaxdiscrim._numerics.kernels.group_scatters import Scatters, sum_group_scatters
from jaxdiscrim._numerics.kernels.segment_sums import (
    GroupedRows,
    compute_weighted_gram,
    find_group_minima,
    sum_groups,
)
from jaxdiscrim._numerics.neighbors.nearest import find_nearest_center
from jaxdiscrim._rules.base import Rule

_BLOCK_ROWS = 2048


class Sample(Distribution):
    """Rows of data, with labels and weights if there are any.

    Args:
        x: An array, nested list, or pandas or polars frame. One dimension means one column.
            With `y`, the categorical and text columns of a frame are encoded as dummies.
        y: A label of any kind for each row.
        weights: Frequencies. They are rescaled to total at least the number of positive weights.
        classes: The possible labels, in order. Needed when `y` is traced.
        missing: For a missing value, "raise"; "drop", to give its row weight zero; or
            "marginalize", to keep a missing cell as NaN for the procedures that accept it.

    Attributes:
        x: The rows, as floats.
        y: The index of each row's label in `classes`, or None.
        weights: The rescaled weights, or None.
        classes: The labels, or None.
        columns: The column names of a frame, or None.
        given_weights: The weights before rescaling, or None.
        declared_order: The order of categorical labels, if it is not that of `classes`.
        dropped: Which rows were dropped, or None. They hold copies of the first kept row.
        has_missing: Whether `x` may hold NaN.
        index: The pandas index of the rows, or None if it is the default.
    """

    x: Float[Array, "n p"]
    y: Int[Array, " n"] | None
    weights: Float[Array, " n"] | None
    classes: Names | None = static()
    columns: Names | None = static()
    shards: Shards
    given_weights: Float[Array, " n"] | None = dataclasses.field(default=None, repr=False)
    declared_order: Names | None = static(default=None, repr=False)
    dropped: Bool[Array, " n"] | None = dataclasses.field(default=None, repr=False)
    has_missing: bool = static(default=False, repr=False)
    index: RowIndex | None = static(default=None, repr=False)

    def __init__(
        self,
        x: TableLike,
        y: LabelsLike | None = None,
        *,
        weights: NumbersLike | None = None,
        classes: LabelsLike | None = None,
        missing: str = "raise",
    ) -> None:
        require_aligned(x=x, y=y, weights=weights)
        classes = None if classes is None else tuple(classes)  # type: ignore[arg-type]
        rows = read_observations(x, y, classes, read_choice(missing, "missing", MISSING_POLICIES))
        self._store(x=rows.matrix, y=None, weights=None, classes=classes, columns=rows.columns)
        self._store(shards=Shards(), dropped=rows.dropped, has_missing=rows.has_missing)
        self._store(index=find_row_index(x))
        if rows.labels is not None:
            self._store(**vars(self.attach_labels(rows.labels)))
        if weights is not None or rows.dropped is not None:
            ones = np.ones(len(self.x), self.x.dtype)
            self._store(**vars(self.reweighted(ones if weights is None else weights)))

    def _merge_arguments(self, changes: dict[str, Any]) -> dict[str, Any]:
        weights = self.weights if self.given_weights is None else self.given_weights
        arguments: dict[str, Any] = {"x": self.mask_dropped_rows(self.x), "weights": weights}
        if self.has_missing or self.dropped is not None:
            arguments["missing"] = "marginalize" if self.has_missing else "drop"
        if "y" not in changes and self.y is not None:
            is_named = is_concrete(self.y)
            arguments |= {"y": decode_labels(self.y, self.classes) if is_named else self.y}
            arguments |= {"classes": self.classes if is_named else range(self.n_classes)}
        return arguments | changes

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with some constructor arguments replaced.

        Args:
            **changes: New values of constructor arguments, by name.

        Returns:
            The new sample.
        """
        copy = super().replace(**changes)
        if "x" not in changes:
            copy = copy.copy_with(columns=self.columns, index=self.index)
        if not changes.keys() & {"y", "classes"}:
            copy = copy.copy_with(classes=self.classes, declared_order=self.declared_order)
        return copy

    @property
    def n_features(self) -> int:
        return self.x.shape[-1]

    @property
    def n_classes(self) -> int:
        return 1 if self.classes is None else len(self.classes)

    @property
    def n_rows(self) -> int:
        """The number of rows on all devices together."""
        return self.x.shape[-2] * self.shards.count

    @property
    def size(self) -> Any:
        """The total weight, which replaces n in every formula."""
        if self.weights is None:
            return self.n_rows
        if isinstance(self.weights, np.ndarray):
            return self.weights.sum(dtype=np.float64).item()
        return self.shards.sum(self.weights.sum())

    @property
    def n_positive(self) -> Any:
        """The number of rows with a positive weight."""
        return self.n_rows if self.weights is None else self.shards.sum((self.weights > 0).sum())

    @property
    def row_weights(self) -> Float[Array, " n"]:
        """The weights, or ones if there are none."""
        return jnp.ones(len(self.x), self.x.dtype) if self.weights is None else self.weights

    @property
    def host_weights(self) -> Float[np.ndarray, " n"]:
        """`row_weights` of a concrete sample, in NumPy's float64."""
        return np.ones(len(self.x)) if self.weights is None else np.asarray(self.weights, float)

    @property
    def codes(self) -> Int[Array, " n"]:
        """The class of each row; an unlabelled sample is all class 0."""
        return jnp.zeros(len(self.x), jnp.int32) if self.y is None else self.y

    @property
    def weight_scale(self) -> Any:
        """The ratio of the given to the rescaled weights, which scales reported sums."""
        if self.given_weights is None:
            return 1.0
        return self.copy_with(weights=self.given_weights).size / self.size

    @property
    def n_dropped(self) -> Any:
        """The number of rows that were dropped for their missing values."""
        return 0 if self.dropped is None else self.dropped.sum()

    def remove_dropped_rows(self) -> Self:
        """Return the sample of the kept rows. Traced dropped rows stay, with weight zero."""
        if self.dropped is None or not isinstance(self.dropped, np.ndarray):
            return self
        rows = np.flatnonzero(~self.dropped)
        kept = jax.tree.map(lambda leaf: leaf[rows], self.copy_with(dropped=None, index=None))
        is_unweighted = is_concrete(kept.given_weights) and np.all(kept.given_weights == 1)
        return kept.copy_with(weights=None, given_weights=None) if is_unweighted else kept

    def pad_rows(self) -> Self:
        """Append zero-weight copies of the last row up to a bucket size, if `can_pad` allows it.

        Returns:
            An anonymous sample of the same distribution, whose shapes many row counts share.
        """
        sample = self.anonymous()
        if not can_pad(self.x):
            return sample
        weights = np.ones(len(self.x), self.x.dtype) if self.weights is None else self.weights
        y = None if self.y is None else pad_to_bucket(self.y)
        return sample.copy_with(x=pad_to_bucket(self.x), y=y, weights=pad_to_bucket(weights, 0))

    def mask_dropped_rows[T](self, results: T) -> T:
        """Mask the per-row results of the dropped rows.

        Args:
            results: A pytree of arrays with one entry per row along their first axis.

        Returns:
            The results, with NaN, -1 or False for each dropped row.
        """
        return results if self.dropped is None else mask_rows(results, self.dropped)

    def get_names(self) -> tuple[Names | None, Names | None]:
        return self.columns, self.classes

    def anonymous(self) -> Self:
        """Return a copy without names, so that new names do not trigger recompilation."""
        classes = None if self.classes is None else tuple(range(self.n_classes))
        return self.copy_with(
            classes=classes,
            columns=None,
            given_weights=None,
            declared_order=None,
            dropped=None,
            index=None,
        )

    def align_names(self, columns: Names | None, classes: Names | None, name: str) -> Self:
        sample = self
        if columns and self.columns not in (None, columns):
            x = select_columns(self.x, self.columns or (), columns, name)
            sample = sample.copy_with(x=x, columns=columns)
        if classes and self.y is not None and self.classes != classes:
            codes = np.array(
                find_positions(classes, self.classes or (), "The model", "classes"), np.int32
            )
            sample = sample.copy_with(
                y=get_array_module(self.y).asarray(codes)[self.y], classes=classes
            )
        return sample

    def fetch_unless_on_one_device(self) -> Self:
        """Copy the sample to the host, except for rows that are on a single device."""
        x = self.x if get_row_sharding(self.x) is None else jax.device_get(self.x)
        return jax.device_get(self.copy_with(x=None)).copy_with(x=x)

    def widen(self) -> Self:
        """Convert a concrete sample to float64."""
        if self.x.dtype == np.float64:
            return self
        with jax.enable_x64(True):
            return self.copy_with(x=self.x.astype(np.float64))

    def attach_labels(self, labels: Labels) -> Self:
        """Return a copy with the given labels.

        Args:
            labels: Encoded labels, one per row.

        Returns:
            The labelled sample.
        """
        require_one_per_row(labels.codes, "y", len(self.x))
        return self.copy_with(
            y=labels.codes, classes=labels.classes, declared_order=labels.declared_order
        )

    def reweighted(self, weights: NumbersLike) -> Self:
        """Return a copy with other weights, validated and rescaled as in the constructor.

        Args:
            weights: One non-negative frequency per row.

        Returns:
            The reweighted sample.
        """
        given_weights, rescaled_weights = read_weights(weights, self.x, self.dropped)
        return self.copy_with(weights=rescaled_weights, given_weights=given_weights)

    def center(self) -> Float[Array, " p"]:
        """Estimate a centre that is robust to outliers, to use as an origin."""
        x = jax.lax.stop_gradient(self.x)
        if not self.has_missing:
            return estimate_robust_center(x, self.weights, self.shards)

        def estimate_column_center(column: Array) -> Array:
            weights = self.row_weights * ~jnp.isnan(column)
            return estimate_robust_center(jnp.nan_to_num(column)[:, None], weights, self.shards)[0]

        return jax.lax.map(estimate_column_center, x.T)

    def class_members(self) -> Float[Array, "c p"]:
        """Return the first row of maximum weight in each class, to use as its origin."""
        row_indices = self.shards.get_row_indices(len(self.x))
        if self.weights is not None:
            weights = jax.lax.stop_gradient(self.weights)
            max_weights = -self.shards.min(find_group_minima(-weights, self.codes, self.n_classes))
            row_indices = jnp.where(weights == max_weights[self.codes], row_indices, self.n_rows)
        first_indices = self.shards.min(find_group_minima(row_indices, self.codes, self.n_classes))
        return take_rows(jax.lax.stop_gradient(self.x), first_indices, self.shards)

    def status(self, *, rows_checked: bool = False) -> Int[Array, ""]:
        is_valid_cell = (lambda x: ~jnp.isinf(x)) if self.has_missing else jnp.isfinite
        is_valid = (self.codes >= 0).all() & (rows_checked or is_valid_cell(self.x).all())
        is_valid &= (jnp.isfinite(self.row_weights) & (self.row_weights >= 0)).all()
        is_valid = (self.shards.min(is_valid.astype(jnp.int32)) > 0) & (self.size > 0)
        return find_first_failure((is_valid, Status.BAD_DATA))

    @with_working_dtype
    def class_moments(self, origins: Float[Array, "c p"]) -> ClassMoments:
        def sum_moments(x: Array, codes: Array, weights: Array) -> ClassMoments:
            rows = GroupedRows(x, codes, weights, jnp.asarray(origins))
            if self.weights is None:  # The weights are then 0 or 1, and equal their squares.
                scatter = compute_weighted_gram(rows.offsets * weights[:, None], None)
            else:
                scatter = compute_weighted_gram(rows.offsets, weights)
            return ClassMoments(*sum_groups(rows, self.n_classes), scatter)

        return self.average(sum_moments, row_entries=self.n_features)

    def compute_class_scatters(self, origins: Float[Array, "c p"]) -> Scatters:
        """Compute `class_moments` with one second moment per class.

        Args:
            origins: The point that each class is measured from.

        Returns:
            The mass of each class, and its first and second moments.
        """

        def sum_moments(x: Array, codes: Array, weights: Array) -> Scatters:
            rows = GroupedRows(x, codes, weights, origins)
            return sum_group_scatters(rows, len(origins), self.weights is None)

        return self.average(sum_moments, row_entries=origins.size)

    @with_working_dtype
    def cell_moments(self, centers: Float[Array, "k p"], radius: ArrayLike) -> CellMoments:
        def sum_moments(x: Array, _: Array, weights: Array) -> CellMoments:
            distances, labels = find_nearest_center(x, jnp.asarray(centers))
            is_inside = distances <= jnp.square(radius)
            offsets = jnp.where(is_inside[:, None], x - jnp.asarray(centers)[labels], 0)
            memberships = (
                jax.nn.one_hot(labels, len(centers), dtype=x.dtype, axis=0) * weights * is_inside
            )
            inertia = memberships @ (offsets**2).sum(axis=1)
            return CellMoments(memberships.sum(axis=1), memberships @ offsets, inertia)

        return self.average(sum_moments)

    @with_working_dtype
    def integrate_cells(self, cells: Cells) -> CellIntegrals:
        def sum_integrals(x: Array, _: Array, weights: Array) -> CellIntegrals:
            offsets = subtract_centers(x, cells.centers)
            memberships, costs = weigh_points(cells, cells.compute_costs(offsets))
            return sum_points(offsets, memberships * weights, costs)

        return self.average(sum_integrals)

    @with_working_dtype
    def select_class(self, code: ArrayLike) -> Self:
        weights = self.row_weights * (self.codes == code)
        is_present = self.shards.sum(weights.sum()) > 0
        weights = jnp.where(is_present, weights, self.row_weights)
        return self.copy_with(y=None, classes=None, weights=weights, given_weights=None)

    @with_working_dtype
    def expect(self, integrand: Integrand, along: Float[Array, "p m"] | None = None) -> Any:
        def sum_integrand(x: Array, codes: Array, weights: Array) -> Any:
            values = jax.vmap(integrand)(x, codes)
            return jax.tree.map(lambda value: jnp.tensordot(weights, value, 1), values)

        return self.average(sum_integrand)

    def compute_miss_rates(self, rule: Rule, choices: Int[Array, "c t"]) -> Float[Array, "c t"]:
        def sum_misclassified(x: Array, codes: Array, weights: Array) -> Array:
            expected = choices[codes]
            is_misclassified = (rule.choose(x)[:, None] != expected) | (expected < 0)
            memberships = jax.nn.one_hot(codes, len(choices), dtype=x.dtype, axis=0) * weights
            return memberships @ is_misclassified.astype(x.dtype)

        return self.average(sum_misclassified)

    def average(
        self, total: Callable[[Array, Array, Array], Any], *, row_entries: int | None = None
    ) -> Any:
        """Average over all rows the terms that `total(x, codes, weights)` sums per block.

        Args:
            total: A function of one block of rows that returns any pytree of sums.
            row_entries: The entries per row in the largest temporary of `total`. If given, a GPU
                uses larger blocks.

        Returns:
            The weighted means, with the pytree structure of the output of `total`.
        """

        def sum_block(block: tuple[Array, Array, Array], is_counted: Array) -> Any:
            x, codes, weights = block
            return total(x, codes, weights * is_counted)

        row_count = choose_block_size(1, _BLOCK_ROWS)
        if is_gpu() and row_entries:
            row_count = choose_block_rows(row_entries, 2**21)
        sums = sum_blocks(sum_block, (self.x, self.codes, self.row_weights), row_count)
        total_weight = self.size
        return jax.tree.map(lambda value: value / total_weight, self.shards.sum(sums))
