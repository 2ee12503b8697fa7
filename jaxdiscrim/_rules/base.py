"""The base class of rules: reading new rows, scoring them and choosing a class."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxdiscrim._core.pytree import Pytree, static
from jaxdiscrim._core.status import mask_failed_result
from jaxdiscrim._core.tracing import get_array_module, is_concrete, is_eager
from jaxdiscrim._data.encoding import encode_like
from jaxdiscrim._data.factors import find_factors
from jaxdiscrim._data.frames import Names
from jaxdiscrim._data.labels import decode_labels
from jaxdiscrim._data.missing import check_missing_cells, fill_incomplete_rows, mask_rows
from jaxdiscrim._data.row_map import RowFunction, map_rows
from jaxdiscrim._data.tables import is_finite_matrix
from jaxdiscrim._data.typing import TableLike
from jaxdiscrim._execution.blocks import choose_block_rows, map_blocks


class Rule(Pytree):
    """Selects the class with the largest score, and the first such class in a tie.

    Args:
        clustering: Whether the classes are clusters, whose order is arbitrary. `error_rate` then
            matches them to the true classes.
        classes: The labels that `predict` returns. By default 0, 1, ...
        columns: The names by which the columns of a frame are matched.
        cost_free: The rule to which misclassification costs were applied, if any were.
        missing: The treatment of a row with a missing cell: "raise", "drop" or "marginalize".
        marginals: The rule that scores such a row under "marginalize".
        unused_columns: The indices of the features that new rows may lack.
    """

    clustering: bool = static(default=False, kw_only=True)
    classes: Names | None = static(default=None, kw_only=True)
    columns: Names | None = static(default=None, kw_only=True)
    cost_free: "Rule | None" = dataclasses.field(default=None, kw_only=True, repr=False)
    missing: str = static(default="raise", kw_only=True, repr=False)
    marginals: Any = dataclasses.field(default=None, kw_only=True, repr=False)
    unused_columns: tuple[int, ...] = static(default=(), kw_only=True, repr=False)

    @property
    def without_costs(self) -> "Rule":
        """This rule before any misclassification costs were applied."""
        if self.cost_free is None:
            return self
        return self.cost_free.copy_with(**get_table_fields(self))

    @property
    def n_features(self) -> int:
        raise NotImplementedError

    @property
    def n_classes(self) -> int:
        raise NotImplementedError

    def score_rows(self, x: Float[Array, "n p"]) -> Float[Array, "n c"]:
        """Compute the scores of validated rows. This is the kernel of `scores`.

        Args:
            x: A validated matrix with one row per observation.

        Returns:
            The score of each class at each row.
        """
        raise NotImplementedError

    def score_observed(self, x: Float[Array, "n p"]) -> Float[Array, "n c"]:
        """Compute `score_rows`, except that `marginals` scores the rows that hold NaN.

        Args:
            x: A validated matrix with one row per observation.

        Returns:
            The score of each class at each row.
        """
        if self.marginals is None:
            return self.score_rows(x)
        is_missing = jnp.isnan(x)
        scores, is_incomplete = self.score_rows(jnp.where(is_missing, 0, x)), is_missing.any(axis=1)
        return jax.lax.cond(
            is_incomplete.any(),
            lambda: jnp.where(is_incomplete[:, None], self.marginals.score_rows(x), scores),
            lambda: scores,
        )

    def choose(self, x: Float[Array, "n p"]) -> Int[Array, " n"]:
        """Classify validated rows. This is the kernel of `predict`.

        Args:
            x: A validated matrix with one row per observation.

        Returns:
            The class code of each row, or -1 where a score is NaN.
        """

        def choose_block(block: Array) -> Array:
            scores = self.score_observed(block)
            return jnp.where(
                jnp.isnan(scores).any(axis=1), -1, jax.lax.argmax(scores, 1, jnp.int32)
            )

        return map_blocks(choose_block, x, choose_block_rows(self.n_classes + self.n_features))

    def scores(self, x: TableLike) -> Float[Array, "n c"]:
        """Compute the class scores.

        Args:
            x: One row per observation. A frame's columns are matched to `columns` by name.

        Returns:
            The score of each class at each row of `x`.
        """
        return self.map_rows(type(self).score_observed, x, self.anonymous())

    def predict(self, x: TableLike) -> Any:
        """Predict the class labels.

        Args:
            x: One row per observation. A frame's columns are matched to `columns` by name.

        Returns:
            The label with the largest score at each row of `x`.
        """
        return decode_labels(self.map_rows(type(self).choose, x, self.anonymous()), self.classes)

    def read(self, x: TableLike) -> Float[Array, "n p"]:
        """Convert new data to a validated matrix.

        Args:
            x: One row per observation. A frame's columns are matched to `columns` by name.

        Returns:
            The matrix, with a frame's columns encoded and ordered as in the fit. It holds NaN only
            if `missing` allows that.
        """
        matrix, names = self._read_numbers(x)
        check_missing_cells(matrix, names, self.missing)
        return matrix

    def map_rows(self, function: RowFunction, x: TableLike, *parameters: Any) -> Any:
        """Evaluate `function(*parameters, self.read(x))`.

        Args:
            function: A module-level function that processes each row independently.
            x: One row per observation. A frame's columns are matched to `columns` by name.
            *parameters: The leading arguments of `function`.

        Returns:
            The output of `function`, with one entry per row of `x`.
        """
        matrix, names = self._read_numbers(x)
        may_hold_nan = self.missing != "raise" and check_missing_cells(matrix, names, self.missing)
        is_dropped = None
        if may_hold_nan and self.missing == "drop":
            matrix, is_dropped = fill_incomplete_rows(matrix)
        results = map_rows(function, parameters, matrix, names, may_hold_nan)
        if not is_eager():
            is_resolved = map_rows(check_resolution, (self.anonymous(),), matrix, names, True)
            results = jax.vmap(mask_failed_result)(results, is_resolved)
        return results if is_dropped is None else mask_rows(results, is_dropped)

    def find_resolved_rows(self, x: Float[Array, "n p"]) -> Bool[Array, "#n"]:
        """Find the rows whose class is unaffected by rounding the rows and the rule to float32.

        Args:
            x: A validated matrix with one row per observation.

        Returns:
            One boolean per row, or a single boolean that applies to all rows.
        """
        return jnp.ones(1, bool)

    def anonymous(self) -> "Rule":
        """Return a copy without names, so that new names do not trigger recompilation."""
        cost_free = self.cost_free and self.cost_free.anonymous()
        return self.copy_with(classes=None, columns=None, unused_columns=(), cost_free=cost_free)

    def _read_numbers(self, x: Any) -> tuple[Float[Array, "n p"], Names | None]:
        matrix, names = encode_like(x, self.columns, self.unused_columns)
        if matrix.shape[1] != self.n_features:
            raise ValueError(
                f"x has {matrix.shape[1]} columns, but the rule takes {self.n_features}. "
                "A 1-D array is one column; write a single row as [row]."
                + " A rule with factors takes a frame."
                * bool(find_factors(self.columns))
            )
        if self.unused_columns and not (is_concrete(matrix) and is_finite_matrix(matrix)):
            is_unused = np.isin(np.arange(self.n_features), self.unused_columns)
            matrix = get_array_module(matrix).where(is_unused, 0, matrix)
        return matrix, names


def get_table_fields(rule: Rule) -> dict[str, Any]:
    """The fields by which a rule reads new rows and names its predictions."""
    return {
        name: getattr(rule, name) for name in ("classes", "columns", "missing", "unused_columns")
    }


def check_resolution(rule: Rule, x: Float[Array, "n p"]) -> Bool[Array, " n"]:
    """Apply `find_resolved_rows` if `x` is float32, to which JAX may have downcast the inputs."""
    is_float32 = x.dtype == np.float32
    fixed_rule, fixed_x = jax.lax.stop_gradient((rule, x))
    if rule.missing == "marginalize":
        fixed_x = jnp.nan_to_num(fixed_x)
    return jnp.broadcast_to(fixed_rule.find_resolved_rows(fixed_x) if is_float32 else True, len(x))
