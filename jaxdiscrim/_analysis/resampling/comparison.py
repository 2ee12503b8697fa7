"""The result of cross-validating several procedures on the same folds."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxdiscrim._analysis.resampling.cross_validation_result import (
    Z_95,
    CrossValidation,
    get_loss_matrix,
)
from jaxdiscrim._analysis.resampling.fold_dependence import MAX_INFLATION, estimate_effective_size
from jaxdiscrim._core.formatting import format_table
from jaxdiscrim._core.pytree import Pytree, static
from jaxdiscrim._data.export import make_frame
from jaxdiscrim._data.frames import Names


class PairedDifference(Pytree):
    """The cross-validated error of one procedure minus that of another.

    Attributes:
        mean: The difference, on the rows that both predicted.
        standard_error: From the differences of the rows' losses, times 1.48 for the dependence
            between folds.
        interval: A 95% interval for the difference between the fits to all the rows.
    """

    mean: float
    standard_error: float
    interval: tuple[float, float]

    def __repr__(self) -> str:
        low, high = self.interval
        return f"Paired difference {self.mean:.4g} (95% interval {low:.3g} to {high:.3g})"


class CrossValidationComparison(Pytree):
    """The result of `cross_validate` for several procedures. Index it by name or position.

    Attributes:
        results: The `CrossValidation` of each procedure.
        names: The names of the procedures.
        group_codes: The group of each row, or None.
    """

    results: tuple[CrossValidation, ...]
    names: Names = static()
    group_codes: Int[np.ndarray, " n"] | None = dataclasses.field(default=None, repr=False)

    @property
    def error(self) -> Float[np.ndarray, " m"]:
        """The error of each procedure, or with `costs` its mean cost."""
        return np.array([result.error for result in self.results])

    @property
    def standard_error(self) -> Float[np.ndarray, " m"]:
        """The standard error of each entry of `error`."""
        return np.array([result.standard_error for result in self.results])

    def __getitem__(self, name: Hashable) -> CrossValidation:
        if self.names.count(name) == 1:
            return self.results[self.names.index(name)]
        if isinstance(name, int | np.integer):
            return self.results[name]
        raise ValueError(
            f"Select one of the procedures {self.names} by its index or by a unique name, "
            f"got {name!r}."
        )

    def difference(self, first: Hashable = 0, second: Hashable = 1) -> PairedDifference:
        """Estimate the error of one procedure minus that of another.

        Both predict the same rows from the same folds, so the interval is usually narrower than
        their separate intervals suggest.

        Args:
            first: The name or index of a procedure.
            second: The name or index of the procedure whose error is subtracted.

        Returns:
            The difference, with its standard error and a 95% interval.
        """
        return self._subtract_results(self[first], self[second])

    def to_frame(self) -> Any:
        """Export one row per procedure, with its paired difference from the best one.

        Returns:
            A pandas frame, or a polars frame if pandas is not installed.
        """
        return make_frame(self._tabulate_results(), self.names, "procedure")

    def __repr__(self) -> str:
        columns, first = self._tabulate_results(), self.results[0]
        header = {
            "error": "error" if first.costs is None else "mean cost",
            "log_loss": "log loss",
            "auc": "AUC",
            "difference": "minus best",
            "difference_low": "95% from",
            "difference_high": "to",
        } | ({"n_dropped": "dropped"} if columns["n_dropped"].any() else {})
        cells = (["" if np.isnan(v) else f"{v:.4g}" for v in columns[key]] for key in header)
        table = format_table(["procedure", *header.values()], zip(self.names, *cells, strict=True))
        if columns["n_dropped"].any():
            table += "\nDifferences are on the rows that neither procedure dropped."
        return f"Cross-validation, {first.format_design()}\n{table}"

    def _tabulate_results(self) -> dict[str, np.ndarray]:
        best = self.results[self.error.argmin()]
        rows = []
        for result in self.results:
            difference = self._subtract_results(result, best)
            low, high = (np.nan, np.nan) if result is best else difference.interval
            rows.append(
                {
                    "error": result.error,
                    "standard_error": result.standard_error,
                    "log_loss": np.nan if result.scores is None else result.log_loss,
                    "auc": np.nan if result.scores is None else result.auc,
                    "difference": difference.mean,
                    "difference_low": low,
                    "difference_high": high,
                    "n_dropped": result.n_dropped,
                }
            )
        return {name: np.array([row[name] for row in rows]) for name in rows[0]}

    def _subtract_results(
        self, first: CrossValidation, second: CrossValidation
    ) -> PairedDifference:
        codes = np.atleast_2d(first.codes), np.atleast_2d(second.codes)
        is_shared = (codes[0][0] >= 0) & (codes[1][0] >= 0)
        weights = is_shared * (1.0 if first.weights is None else first.weights)
        matrices = [get_loss_matrix(each.costs, len(each.classes)) for each in (first, second)]
        differences = (
            matrices[0][first.true_codes, codes[0]] - matrices[1][second.true_codes, codes[1]]
        )
        mean = float(np.average(differences, 1, weights).mean())
        variance = float(np.average((differences - mean) ** 2, 1, weights).mean())
        size = estimate_effective_size(differences - mean, variance, weights, self.group_codes)
        # One disagreeing row is added, since a small sample may show none by chance.
        padded_variance = variance + float(np.ptp(matrices[0])) ** 2 / size
        half_width = Z_95 * MAX_INFLATION * (padded_variance / size) ** 0.5
        return PairedDifference(
            mean, MAX_INFLATION * (variance / size) ** 0.5, (mean - half_width, mean + half_width)
        )
