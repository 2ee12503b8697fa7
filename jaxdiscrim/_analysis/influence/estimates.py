"""A table of estimates with their sandwich standard errors, by column and class name."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jaxdiscrim._analysis.influence.empirical import compute_standard_errors, require_equations
from jaxdiscrim._analysis.influence.estimate_names import name_entries
from jaxdiscrim._analysis.statistics import Statistic, read_statistic
from jaxdiscrim._core.formatting import format_table
from jaxdiscrim._core.pytree import Pytree, static
from jaxdiscrim._data.export import make_frame
from jaxdiscrim._data.frames import Names
from jaxdiscrim._data.typing import LabelsLike, NumbersLike, TableLike
from jaxdiscrim._data.validation import KeyLike, read_scalar, require_eager, require_valid
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._fitting.procedure import Procedure, read_sample


class Estimates(Pytree):
    """The result of `summarize_estimates`, with one entry per estimate.

    Attributes:
        estimate: The values of the statistic, flattened.
        standard_error: Their sandwich standard errors.
        level: The confidence level of `interval`.
        names: For each estimate, one name per entry of `headers`.
        headers: What those names are, such as ("class", "column").
        title: What was estimated.
    """

    estimate: Float[np.ndarray, " q"]
    standard_error: Float[np.ndarray, " q"]
    level: float
    names: tuple[Names, ...] = static()
    headers: tuple[str, ...] = static()
    title: str = static()

    @property
    def z(self) -> Float[np.ndarray, " q"]:
        """Each estimate over its standard error, or NaN where the standard error is zero."""
        return self.estimate / np.where(self.standard_error > 0, self.standard_error, np.nan)

    @property
    def p_value(self) -> Float[np.ndarray, " q"]:
        """The two-sided normal probability of a larger `z`, if the true value is zero."""
        from scipy.special import ndtr  # Deferred to keep `import jaxdiscrim` fast.

        return 2 * ndtr(-abs(self.z))

    @property
    def interval(self) -> Float[np.ndarray, "q 2"]:
        """The lower and upper end of each normal confidence interval."""
        from scipy.special import ndtri

        half_widths = ndtri((1 + self.level) / 2) * self.standard_error
        return np.column_stack([self.estimate - half_widths, self.estimate + half_widths])

    def to_frame(self) -> Any:
        """Export one row per estimate, with its names in the leading columns.

        Returns:
            A pandas frame, or a polars frame if pandas is not installed.
        """
        names = dict(zip(self.headers, map(list, zip(*self.names, strict=True)), strict=True))
        return make_frame(names | self._tabulate_values())

    def __repr__(self) -> str:
        percent = f"{100 * self.level:g}%"
        header = [*self.headers, "estimate", "standard error", "z", "p", f"{percent} from", "to"]
        rows = (
            [*names, *(f"{value:.4g}" for value in values)]
            for names, *values in zip(self.names, *self._tabulate_values().values(), strict=True)
        )
        table = format_table(header, rows)
        if table.count("\n") < len(self.names) or table.endswith("..."):
            table += f"\n`to_frame()` has all {len(self.names)} estimates."
        note = "Standard errors are sandwich estimates: they assume independent rows, but no model."
        return f"{self.title}\n{table}\n{note}"

    def _tabulate_values(self) -> dict[str, np.ndarray]:
        return {
            "estimate": self.estimate,
            "standard_error": self.standard_error,
            "z": self.z,
            "p_value": self.p_value,
            "low": self.interval[:, 0],
            "high": self.interval[:, 1],
        }


def summarize_estimates(
    procedure: Procedure,
    x: TableLike | Sample,
    y: LabelsLike | None = None,
    *,
    of: Statistic | None = None,
    level: float = 0.95,
    weights: NumbersLike | None = None,
    key: KeyLike = 0,
    classes: LabelsLike | None = None,
) -> Estimates:
    """Tabulate estimates with their standard errors, z values and intervals, by name.

    The standard errors are the sandwich ones of `standard_errors`. They differ from the
    model-based ones that R's `glm` prints, and stay valid if the model is wrong.

    Args:
        procedure: A procedure that has estimating equations.
        x: An array, nested list or frame; or a `Sample`.
        y: The labels, for a supervised procedure.
        of: A differentiable function of the fit, which returns an array or a dict of them. By
            default the centres; or for a linear rule, the intercept and slopes of each later class
            against the first. An axis that follows the columns or the classes gets their names.
        level: The confidence level of the intervals.
        weights: Row frequencies.
        key: A JAX key or an integer, for random starts.
        classes: The possible labels, in order.

    Returns:
        The table, which prints as text and has `to_frame()`.

    Raises:
        TypeError: Under a JAX transformation; use `standard_errors` there.

    Example:
        >>> import jaxdiscrim as jd
        >>> x, y = [0, 2, 6, 8], list("aabb")
        >>> table = jd.summarize_estimates(jd.LDA(), x, y, of=lambda fit: fit.means)
        >>> table.names, table.standard_error.round(3).tolist()
        ((('a', 0), ('b', 0)), [0.816, 0.816])
    """
    require_eager("summarize_estimates", "use `standard_errors`")
    require_equations(procedure)
    confidence = read_scalar(level, "level")
    require_valid((confidence > 0) & (confidence < 1), confidence, "level", "between 0 and 1")
    sample = read_sample(procedure, x, y, weights=weights, classes=classes)
    statistic, fit = read_statistic(of), procedure.fit(sample, key=key)
    errors = compute_standard_errors(procedure, sample, fit, statistic)
    entries = name_entries(fit, statistic, "class" if procedure.supervised else "cluster")
    flat_errors = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(errors)])
    return Estimates(
        entries.values[entries.order],
        flat_errors[entries.order],
        float(confidence),
        tuple(entries.names[index] for index in entries.order),
        entries.headers,
        f"{type(procedure).__name__}: {entries.description}",
    )
