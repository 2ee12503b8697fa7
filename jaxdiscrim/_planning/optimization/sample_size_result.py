"""The target of a sample size calculation, and its result."""

import dataclasses
from typing import Any, Self

import numpy as np

from jaxdiscrim._core.pytree import Pytree, static
from jaxdiscrim._data.export import make_frame
from jaxdiscrim._data.frames import Names
from jaxdiscrim._data.validation import require_valid
from jaxdiscrim._planning.study.validation import read_number

MAX_ROWS = 10**9
_MAX_PROBABILITY = 0.999
_METHOD_TEXTS = {
    "simulation": "simulation",
    "learning_curve": "the pilot's learning curve",
}


class UnreachableTargetError(ValueError):
    """No sample size within the limits reaches the target."""


@dataclasses.dataclass(frozen=True)
class Target:
    """The error to reach, given in one of two ways, and the probability of reaching it."""

    excess: float | None
    error: float | None
    probability: float | None

    @classmethod
    def read(cls, excess: Any, error: Any, probability: Any, has_costs: bool) -> Self:
        """Validate the arguments of `sample_size`."""
        if (excess is None) == (error is None):
            raise ValueError(
                "Pass the target as either `excess` or `error`, such as excess=0.01; got "
                f"excess={excess}, error={error}."
            )
        if probability is not None:
            probability = read_number(probability, "probability", below=1)
            limit = f"at most the limit of {_MAX_PROBABILITY}"
            require_valid(probability <= _MAX_PROBABILITY, probability, "probability", limit)
        max_error = np.inf if has_costs else 1
        return cls(
            None if excess is None else read_number(excess, "excess", max_error),
            None if error is None else read_number(error, "error", max_error),
            probability,
        )

    def compute_error(self, baseline: float) -> float:
        """The error to reach, if `excess` is measured from `baseline`."""
        return baseline + (self.excess or 0) if self.error is None else self.error


class SampleSize(Pytree):
    """The result of `sample_size`. With `costs`, each error is an expected cost.

    Attributes:
        n0: The number of rows of class 0.
        n1: The number of rows of class 1.
        error: The expected error at these sizes.
        target: The error to reach.
        probability: The probability that the rule from one such sample reaches the target.
        bayes_error: The minimum error of any rule. NaN if it is not known.
        distance: The Mahalanobis distance planned for: the one given, or the pilot's, corrected.
            NaN unless `method` is "normal".
        other_sizes: The number of rows of each further class.
        bounds: The ends of `interval`, or None if the size has no uncertainty.
        limit_error: The error of the procedure with unlimited data, or None if that is
            `bayes_error` by assumption.
        procedure: The procedure that was simulated or refitted, or None.
        curve: The `LearningCurve` of the pilot, or None.
        method: "normal" for the law of LDA's error in two normal classes, "simulation" or
            "learning_curve".
        classes: The labels of the classes, or None.
        note: What the check of the normal model against the pilot found, or "".
    """

    n0: int
    n1: int
    error: float
    target: float
    probability: float
    bayes_error: float
    distance: float
    other_sizes: tuple[int, ...] = ()
    bounds: tuple[float, float] | None = None
    limit_error: float | None = None
    procedure: Pytree | None = None
    curve: Pytree | None = None
    method: str = static(default="normal")
    classes: Names | None = static(default=None)
    note: str = static(default="")

    @classmethod
    def from_class_sizes(cls, class_sizes: Any, **fields: Any) -> Self:
        """Create a result that assumes no Mahalanobis distance.

        Args:
            class_sizes: The number of rows of each class.
            **fields: The other fields, by name.

        Returns:
            The result.
        """
        n0, n1, *other_sizes = map(int, class_sizes)
        return cls(n0, n1, distance=np.nan, other_sizes=tuple(other_sizes), **fields)

    @property
    def class_sizes(self) -> tuple[int, ...]:
        """The rows of each class; their rounded expectations if the class sizes are random."""
        return self.n0, self.n1, *self.other_sizes

    @property
    def n(self) -> int:
        """The number of rows in all."""
        return sum(self.class_sizes)

    @property
    def interval(self) -> tuple[float, float]:
        """A 95% interval for `n`, from the pilot's or the simulation's sampling error.

        The upper end is infinite if the pilot cannot rule out that the target is out of reach.
        """
        return (self.n, self.n) if self.bounds is None else self.bounds

    def to_frame(self) -> Any:
        """Export the plan to a pandas frame, or to a polars frame if pandas is not installed.

        Returns:
            One row, so that the frames of several plans can be concatenated.
        """
        names = "method", "error", "target", "probability", "bayes_error"
        low, high = self.interval
        columns = {"n": self.n, "low": low, "high": high}
        columns |= {f"n{code}": size for code, size in enumerate(self.class_sizes)}
        columns |= {name: getattr(self, name) for name in names}
        return make_frame({name: [value] for name, value in columns.items()})

    def __repr__(self) -> str:
        if self.method == "normal":
            size = f"n0 = {self.n0}, n1 = {self.n1}, at distance {self.distance:.4g}"
            baseline = f"a Bayes error of {self.bayes_error:.6g}"
        else:
            size = f"n = {self.n}, by class {self.class_sizes}, from {_METHOD_TEXTS[self.method]}"
            baseline = f"{self.limit_error:.6g} with unlimited data"
        lines = [
            f"Sample size: {size}",
            f"Expected error {self.error:.6g}, against {baseline}",
            f"The error is at most {self.target:.6g} with probability {self.probability:.3f}",
        ]
        if self.bounds is not None:
            lines.append(f"95% interval for the rows in all: {self.bounds[0]} to {self.bounds[1]}")
        return "\n".join([*lines, *[self.note] * bool(self.note)])
