"""The result of a simulation: its means, paired differences and concatenation."""

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from jaxdiscrim._analysis.resampling import replicates
from jaxdiscrim._core.formatting import format_table
from jaxdiscrim._core.pytree import Pytree, publish_in, static
from jaxdiscrim._core.tracing import is_concrete
from jaxdiscrim._data.export import make_frame


@publish_in("jaxdiscrim.results")
class Difference(NamedTuple):
    """The mean of a paired difference of errors, and its standard error."""

    mean: Float[Array, ""]
    standard_error: Float[Array, ""]


class Simulation(Pytree):
    """The result of `simulate`. With several procedures, each field leads with one entry for each.

    Attributes:
        errors: The exact error rate of each replicate's rule, and NaN where the fit failed.
        status: The `Status` of each fit.
        replicates: The index of each replicate.
        checksum: A hash of the procedures, models, sizes and key, which `combine` compares.
        names: The names of the procedures.
        has_costs: Whether `errors` holds expected costs.
    """

    errors: Float[Array, "*m r"]
    status: Int[Array, "*m r"]
    replicates: UInt32[np.ndarray, " r"]
    checksum: UInt32[Array, ""]
    names: tuple[Hashable, ...] = static()
    has_costs: bool = static(default=False)

    @property
    def mean(self) -> Float[Array, "*m"]:
        """The mean error of the fits that succeeded."""
        return _average_errors(self.errors).mean

    @property
    def standard_error(self) -> Float[Array, "*m"]:
        """The standard error of `mean`."""
        return _average_errors(self.errors).standard_error

    @property
    def n_failed(self) -> Int[Array, "*m"]:
        """The number of fits that failed."""
        return (self.status != 0).sum(axis=-1)

    def difference(self, first: Hashable = 0, second: Hashable = 1) -> Difference:
        """The error of one procedure minus that of another, on the samples that both could fit.

        As the samples are paired, the standard error is usually well below those of the two means.

        Args:
            first: The name or index of a procedure.
            second: The name or index of the procedure whose error is subtracted.

        Returns:
            The mean difference and its standard error.
        """
        errors = [self.errors[..., self._find_index(name), :] for name in (first, second)]
        return _average_errors(errors[0] - errors[1])

    def to_frame(self) -> Any:
        """Return a frame of `errors`, with one row per replicate and one column per procedure."""
        columns = zip(self.names, np.atleast_2d(self.errors), strict=True)
        return make_frame(columns, np.asarray(self.replicates).tolist(), "replicate")

    @classmethod
    def combine(cls, pieces: Iterable[Self]) -> Self:
        """One result from runs that differ only in `start` and `n_replicates`.

        Args:
            pieces: The results of `simulate` to concatenate, in any order.

        Returns:
            A simulation with all the replicates, sorted by index.

        Raises:
            ValueError: If the pieces share replicates, or come from different simulations.
        """
        pieces = list(pieces)
        if len({(piece.names, int(piece.checksum)) for piece in pieces}) != 1:
            raise ValueError(
                "pieces must come from one release and share their procedures, models, sizes and "
                f"key, got the checksums {[int(piece.checksum) for piece in pieces]}."
            )
        concatenated = {
            name: np.concatenate([getattr(piece, name) for piece in pieces], axis=-1)
            for name in ("errors", "status", "replicates")
        }
        indices, order = np.unique(concatenated["replicates"], return_index=True)
        if len(indices) < len(concatenated["replicates"]):
            raise ValueError("The pieces share replicates; give each its own `start`.")
        return pieces[0].copy_with(
            **{name: values[..., order] for name, values in concatenated.items()}
        )

    def __repr__(self) -> str:
        if not is_concrete(self) or np.ndim(self.checksum):
            return super().__repr__()
        columns = map(np.atleast_1d, (self.mean, self.standard_error, self.n_failed))
        header = [
            "procedure",
            "mean cost" if self.has_costs else "mean error",
            "standard error",
            "failed",
        ]
        table = format_table(header, zip(self.names, *columns, strict=True))
        return f"Simulation of {len(self.replicates)} samples\n{table}"

    def _find_index(self, name: Hashable) -> int:
        if len(self.names) > 1 and self.names.count(name) == 1:
            return self.names.index(name)
        if len(self.names) > 1 and isinstance(name, int) and 0 <= name < len(self.names):
            return name
        raise ValueError(
            f"A difference needs two of the procedures {self.names}, each by its index or by a "
            f"unique name, got {name!r}."
        )


def _average_errors(values: Float[Array, "... r"]) -> Difference:
    mean, deviation, count = replicates.compute_mean_and_deviation(values, -1)
    return Difference(mean, deviation / count**0.5)
