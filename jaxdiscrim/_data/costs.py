"""Reading a matrix of misclassification costs, and ordering it by class name."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Array, Bool, Float

from jaxdiscrim._core.pytree import Pytree, static
from jaxdiscrim._core.tracing import get_array_module, is_concrete
from jaxdiscrim._data.frames import Names, get_index, is_frame, is_named
from jaxdiscrim._data.labels import require_unambiguous_order
from jaxdiscrim._data.tables import read_numbers
from jaxdiscrim._data.typing import NumbersLike
from jaxdiscrim._data.validation import read_floats, require_valid


class CostMatrix(Pytree):
    """The cost of each prediction (column) for each true class (row).

    Attributes:
        matrix: The costs.
        labels: The classes of the rows and of the columns, or None if they are positional.
        is_per_class: Whether the cost of an error is known to depend only on the true class.
    """

    matrix: Float[Array, "c c"]
    labels: Names | None = static()
    is_per_class: bool = static(repr=False)

    @property
    def regrets(self) -> Float[Array, "c c"]:
        """The costs in excess of a correct prediction's, which alone determine the decisions."""
        return self.matrix - self.matrix.diagonal()[:, None]

    def is_valid(self) -> Bool[Array, ""]:
        """Repeat the checks of `read_costs`, for traced values."""
        is_finite = ((self.matrix >= 0) & (self.matrix < np.inf)).all()
        return is_finite & (self.regrets >= 0).all() & (self.regrets > 0).any()

    def depends_on_order(self) -> bool:
        """Whether permuting the classes could change the matrix."""
        if not is_concrete(self):
            return True
        matrix = np.asarray(self.matrix)
        is_diagonal = np.eye(len(matrix), dtype=bool)
        return bool(np.ptp(matrix[is_diagonal]) or np.ptp(matrix[~is_diagonal]))


type CostsLike = NumbersLike | CostMatrix
"""`costs[true, predicted]`: an array or nested list in class order, or a frame by class name."""


def read_costs(costs: CostsLike | None) -> CostMatrix | None:
    """Check the `costs` argument, as far as is possible without the classes."""
    if costs is None or isinstance(costs, CostMatrix):
        return costs
    if isinstance(costs, Mapping):
        raise ValueError(
            f"costs must be a matrix or a frame, got the mapping {costs!r}; pass a frame whose "
            "index holds the true classes, and whose columns hold the predicted classes."
        )
    matrix, labels = _read_frame(costs) if is_frame(costs) else (read_floats(costs, "costs"), None)
    if matrix.ndim != 2 or not matrix.shape[0] == matrix.shape[1] > 1:
        raise ValueError(
            "costs must be a square matrix with one row per true class and one column per "
            f"predicted class, got shape {matrix.shape}."
        )
    if not is_concrete(matrix):
        return CostMatrix(matrix, labels, len(matrix) == 2)
    values = np.asarray(matrix)
    require_valid((values >= 0) & (values < np.inf), values, "costs", "finite and not negative")
    regrets = values - values.diagonal()[:, None]
    require_valid(regrets >= 0, values, "costs", "at least the diagonal entry of the same row")
    if not regrets.any():
        raise ValueError(f"costs must exceed its diagonal for some error, got {values.tolist()}.")
    errors = regrets[~np.eye(len(values), dtype=bool)].reshape(len(values), -1)
    return CostMatrix(matrix, labels, not np.ptp(errors, axis=1).any())


def order_costs(
    costs: CostMatrix | None, classes: Names, declared_order: Names | None = None
) -> CostMatrix | None:
    """Return positional costs in the order of `classes`.

    Args:
        costs: The result of `read_costs`.
        classes: The labels in the order of their codes.
        declared_order: Another order that positional costs could be meant to follow.
    """
    if costs is None:
        return None
    if costs.labels is not None and set(costs.labels) == set(classes):
        order = np.array([costs.labels.index(label) for label in classes])
        matrix = get_array_module(costs).asarray(costs.matrix)
        return costs.copy_with(matrix=matrix[order][:, order], labels=None)
    if is_named(costs.labels):
        raise ValueError(f"costs must name exactly the classes {classes}, got {costs.labels}.")
    if len(costs.matrix) != len(classes):
        raise ValueError(
            f"costs must have one row and one column for each of the classes {classes}, got "
            f"shape {costs.matrix.shape}."
        )
    if declared_order is not None and costs.depends_on_order():
        require_unambiguous_order(declared_order, "costs", "pass a frame that names the classes")
    return costs.copy_with(labels=None)


def _read_frame(frame: Any) -> tuple[Any, Names]:
    """The matrix with its rows in the order of its columns, and the names of the columns."""
    matrix, columns = read_numbers(frame, "costs")
    labels, index = columns or (), get_index(frame)
    rows = None if index is None else tuple(index)
    if rows is not None and len(rows) == len(labels) and set(rows) == set(labels):
        return matrix[np.array([rows.index(label) for label in labels])], labels
    if is_named(rows):
        raise ValueError(
            f"The index and the columns of costs must name the same classes, got {rows} and "
            f"{labels}."
        )
    return matrix, labels
