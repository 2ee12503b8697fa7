"""The result of fitting a procedure."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxdiscrim._core.pytree import Pytree, declare_per_row, static
from jaxdiscrim._core.tracing import is_concrete
from jaxdiscrim._data.export import RowIndex, make_frame
from jaxdiscrim._data.frames import Names
from jaxdiscrim._data.labels import make_class_array
from jaxdiscrim._data.typing import ScalarLike, TableLike
from jaxdiscrim._data.validation import read_choice
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._execution.buckets import remove_padding
from jaxdiscrim._execution.precision import is_resolvable
from jaxdiscrim._rules.base import Rule
from jaxdiscrim._rules.rules import LinearRule


class Fit(Pytree):
    """The base class of all fits. Procedures add their own fields.

    Attributes:
        params: The parameters that solve the procedure's estimating equations.
        rule: The classification rule that they give.
        status: A `Status` code. An eager call raises instead of returning a failure.
        dropped: Which rows of the input were dropped for missing values. None if none was.
        index: The pandas index of the input, if the fit has results per row.
    """

    params: Any
    rule: Rule
    status: Int[Array, ""] = dataclasses.field(default=np.int32(0), kw_only=True)  # type: ignore[assignment]
    dropped: Bool[Array, " n"] | None = declare_per_row(default=None, kw_only=True, repr=False)
    index: RowIndex | None = static(default=None, kw_only=True, repr=False)

    @property
    def n_dropped(self) -> Any:
        """The number of rows that were dropped for their missing values."""
        return 0 if self.dropped is None else self.dropped.sum(axis=-1)

    @property
    def classes(self) -> np.ndarray:
        """The labels that the rule chooses among, in the order of its scores."""
        return make_class_array(self.rule.classes or tuple(range(self.rule.n_classes)))

    @property
    def columns(self) -> Names:
        """The names of the features, or their positions. A factor has one name per dummy."""
        return self.rule.columns or tuple(range(self.rule.n_features))

    def predict(self, x: TableLike) -> Any:
        """Predict the label of each row.

        Args:
            x: An array, nested list or frame with the features of the fit.

        Returns:
            One label per row.
        """
        return self.rule.predict(x)

    def to_frame(self, table: str | None = None) -> Any:
        """Export results to a pandas frame, or to a polars frame if pandas is not installed.

        Args:
            table: "rows" for the results per row of the input, with its index; or "classes" for
                the estimates per class or cluster. By default "rows", if the fit has such results.

        Returns:
            The frame.
        """
        if np.shape(self.status) != () or not is_concrete(self):
            raise ValueError("to_frame needs one concrete fit; call it outside jit and vmap.")
        rows = self.get_row_fields()
        default = "rows" if rows.keys() - {"dropped"} else "classes"
        choices = ("rows", "classes") if rows else ("classes",)
        if read_choice(table or default, "table", choices) == "classes":
            name = "cluster" if self.rule.clustering else "class"
            return make_frame(self.tabulate_classes(), self.classes.tolist(), name)
        return make_frame(rows, self.index)

    def tabulate_classes(self) -> list[tuple[Hashable, Any]]:
        """Return the header and the value per class of each column of `to_frame("classes")`."""
        rule = self.get_scoring_rule()
        if not isinstance(rule, LinearRule):
            raise NotImplementedError(f"{type(self).__name__} must define `tabulate_classes`.")
        return [("intercept", rule.intercept_at_zero), *zip(self.columns, rule.coef, strict=True)]

    def get_row_fields(self) -> dict[str, Any]:
        """Return the fields that have one entry per row, by name."""
        names = _find_row_field_names(cast(Hashable, type(self)))
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def remove_padding(self, sample: Sample) -> Self:
        """Convert a fit to `sample.pad_rows()` into the fit to `sample`.

        Args:
            sample: The sample before it was padded.

        Returns:
            The fit, whose results per row are those of `sample`.
        """
        fields = self.get_row_fields().items()
        return self.copy_with(
            **{name: remove_padding(rows, sample.n_rows) for name, rows in fields}
        )

    def named(self, columns: Names | None, classes: Names | None) -> Self:
        """Attach column and class names, which never enter a compiled kernel.

        Args:
            columns: The feature names, or None.
            classes: The class labels, or None.

        Returns:
            A copy whose rule has these names.
        """
        return self.copy_with(rule=self.rule.copy_with(columns=columns, classes=classes))

    def has_converged(self) -> Bool[ArrayLike, ""]:
        """Return whether the solver stopped before its iteration limit. By default it has none."""
        return np.True_

    def get_class_groups(self) -> Int[np.ndarray, " c"] | None:
        """Return the group of each class if the procedure can merge classes, and else None."""
        return None

    def get_row_labels(self) -> Int[Array, " n"] | None:
        """Return the cluster of each fitted row, -1 if trimmed, or None if that is not stored."""
        return None

    def get_scoring_rule(self) -> Rule:
        """The rule whose numbers an analysis measures by default, before any costs."""
        return self.rule.without_costs

    def make_sign_aligner(self) -> Callable[[Self], Self]:
        """A function that gives a refit the arbitrary signs, if any, that this fit has."""
        return lambda refit: refit

    def scale_sums(self, factor: ScalarLike) -> Self:
        """Scale the reported sums over rows, such as the inertia.

        Args:
            factor: The multiplier.

        Returns:
            The fit with those sums multiplied by `factor`.
        """
        return self

    def is_resolved(self, sample: Sample) -> Bool[Array, ""]:
        """Check that the rounding error is small relative to the spread that this fit depends on.

        It is called when a transformation may have narrowed the data to float32.

        Args:
            sample: The fitted sample.

        Returns:
            Whether the precision of `sample` is sufficient.
        """
        origin = sample.center()
        spread = sample.expect(lambda x, _: abs(x - origin))
        return is_float32_sufficient(spread, origin, spread.max())

    def caveats(self) -> list[str]:
        """Return the warning messages for this fit. An eager call issues each one."""
        return []

    def summary(self) -> str:
        """The text that a single, concrete fit prints."""
        return super().__repr__()

    def __repr__(self) -> str:
        if not is_concrete(self) or np.shape(self.status) != () or self.status != 0:
            return super().__repr__()
        lines = [self.summary()]
        if self.rule.cost_free is not None:
            lines.append("Predictions minimise the expected cost.")
        if self.dropped is not None and self.n_dropped:
            lines.append(
                f"{self.n_dropped} of {len(self.dropped)} rows were dropped for missing values."
            )
        return "\n".join([*lines, *(f"Note: {caveat}" for caveat in self.caveats())])


@functools.cache
def _find_row_field_names(fit_type: Any) -> list[str]:
    names = [field.name for field in dataclasses.fields(fit_type) if field.metadata.get("per_row")]
    return sorted(names, key="dropped".__eq__)


def is_float32_sufficient(
    spread: Float[Array, " p"], location: Float[Array, " p"], scale: Float[Array, ""]
) -> Bool[Array, ""]:
    """Whether every column varies by much more than its rounding error, or is truly constant.

    Narrowing can itself make a column constant. A constant column is therefore accepted only if
    variation of size 1, and of the size `scale` of the other columns, would be resolvable.
    """
    return is_resolvable(jnp.where(spread > 0, spread, jnp.minimum(scale, 1)), location).all()


def align_row_fields[F: Fit](fit: F, sample: Sample) -> F:
    """Align the per-row results of a fit to `sample.remove_dropped_rows()` with all the rows."""
    if sample.dropped is None and sample.index is None:
        return fit
    fields = fit.get_row_fields()
    if isinstance(sample.dropped, np.ndarray):
        rows = np.maximum(np.cumsum(~sample.dropped) - 1, 0)
        fields = jax.tree.map(lambda leaf: leaf[rows], fields)
    if not fields and sample.dropped is None:
        return fit
    fields = sample.mask_dropped_rows(fields)
    return fit.copy_with(**fields, dropped=sample.dropped, index=sample.index)
