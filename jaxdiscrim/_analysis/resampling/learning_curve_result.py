"""Held-out error against the training size, with its uncertainty and its extrapolation."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxdiscrim._core.formatting import format_table
from jaxdiscrim._core.pytree import Pytree
from jaxdiscrim._data.export import make_frame
from jaxdiscrim._data.typing import NumbersLike
from jaxdiscrim._data.validation import read_floats, require_valid
from jaxdiscrim._numerics.probability.normal import Z_95

# The slope in 1/n is fitted to the sizes above this share of the largest.
_MIN_FITTED_SHARE = 1 / 3

type Band = tuple[Float[np.ndarray, "..."], Float[np.ndarray, "..."]]


class LearningCurve(Pytree):
    """The result of `estimate_learning_curve`. With `costs`, each error is an expected cost.

    Attributes:
        sizes: The training row counts, in increasing order.
        errors: The mean error on held-out rows at each size.
        covariance: The estimated sampling covariance of `errors`, over data sets like this one.
        class_sizes: The training rows of each class at each size.
        deviations: Each refit's held-out error minus the mean over all refits for the same rows.
        n_rows: The number of rows of the data.
        max_error: The largest possible loss on one row: 1, or the largest cost.
    """

    sizes: Int[np.ndarray, " s"]
    errors: Float[np.ndarray, " s"]
    covariance: Float[np.ndarray, "s s"]
    class_sizes: Int[np.ndarray, "s c"]
    deviations: Float[np.ndarray, "s r"] = dataclasses.field(repr=False)
    n_rows: int
    max_error: float = 1.0

    @property
    def standard_errors(self) -> Float[np.ndarray, " s"]:
        """The standard error of each of `errors`."""
        return np.sqrt(self.covariance.diagonal())

    @property
    def interval(self) -> Band:
        """The lower and the upper ends of a 95% interval for the expected error at each size."""
        return self._compute_band(self.errors, np.eye(len(self.sizes)))

    @property
    def limit(self) -> float:
        """The extrapolated error with unlimited data."""
        return float(self.predict(np.inf))

    def predict(self, sizes: NumbersLike | float) -> Float[np.ndarray, "..."]:
        """Interpolate or extrapolate the expected error, linearly in 1/n.

        Beyond the largest size, the slope is that of the sizes above a third of it, and is zero if
        their errors rise.

        Args:
            sizes: Training row counts, from the smallest of the curve up to infinity.

        Returns:
            The expected error at each size.
        """
        errors = self.compute_weights(sizes) @ self.errors
        is_beyond = np.asarray(sizes) > self.sizes[-1]
        return np.where(is_beyond, np.clip(errors, 0, self.errors[-1]), errors)[()]

    def predict_interval(self, sizes: NumbersLike | float) -> Band:
        """Compute a 95% interval for `predict`. It assumes that the curve continues as 1/n.

        Args:
            sizes: Training row counts, from the smallest of the curve up to infinity.

        Returns:
            The lower ends and the upper ends.
        """
        return self._compute_band(self.predict(sizes), self.compute_weights(sizes))

    def compute_weights(self, sizes: NumbersLike | float) -> Float[np.ndarray, "... s"]:
        """Compute the linear combinations of `errors` that `predict` takes.

        Args:
            sizes: Training row counts, from the smallest of the curve up to infinity.

        Returns:
            For each size, one weight per entry of `errors`.
        """
        counts = np.asarray(read_floats(sizes, "sizes"), float)
        require_valid(counts >= self.sizes[0], counts, "sizes", f"at least {self.sizes[0]}")
        if len(self.sizes) < 2:
            raise ValueError(f"A prediction needs a curve of two or more sizes, got {self.sizes}.")
        knots, positions = -1 / self.sizes, -1 / counts
        weights = np.stack([np.interp(positions, knots, row) for row in np.eye(len(knots))], -1)
        is_fitted = self.sizes >= min(_MIN_FITTED_SHARE * self.sizes[-1], self.sizes[-2])
        offsets = (knots - knots[is_fitted].mean()) * is_fitted
        distances = np.maximum(positions - knots[-1], 0)
        return weights + distances[..., None] * offsets / (offsets @ offsets)

    def to_frame(self) -> Any:
        """Export the curve to a pandas frame, or to a polars frame if pandas is not installed.

        Returns:
            By size, the error, the ends of its interval and its standard error.
        """
        columns = self._tabulate_sizes() | {"standard_error": self.standard_errors}
        return make_frame(columns, self.sizes.tolist(), "size")

    def _compute_band(self, errors: Any, weights: np.ndarray) -> Band:
        """A score interval for a variance proportional to the error, so it is valid at zero."""
        variances, row_loss = (weights @ self.covariance * weights).sum(-1), self.max_error
        row_loss /= self.n_rows
        scale = Z_95**2 * (variances + row_loss**2) / (errors + row_loss)
        half_width = np.sqrt(scale * errors + scale**2 / 4)
        low, high = errors + scale / 2 - half_width, errors + scale / 2 + half_width
        symmetric_low = errors - Z_95 * np.sqrt(variances)
        return np.maximum(np.minimum(low, symmetric_low), 0), np.minimum(high, self.max_error)

    def _tabulate_sizes(self) -> dict[str, np.ndarray]:
        low, high = self.interval
        return {"error": self.errors, "low": low, "high": high}

    def __repr__(self) -> str:
        table = self._tabulate_sizes()
        lines = [
            f"Learning curve from {self.n_rows} rows, {self.deviations.shape[1]} refits a size, "
            "with 95% intervals",
            format_table(["rows", *table], zip(self.sizes, *table.values(), strict=True)),
        ]
        if len(self.sizes) > 1:
            low, high = self.predict_interval(np.inf)
            lines.append(f"With unlimited rows: {self.limit:.4g} ({low:.3g} to {high:.3g})")
        return "\n".join(lines)
