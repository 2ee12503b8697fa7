"""The bootstrap of any procedure, with clusters matched across resamples."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Int, PRNGKeyArray, UInt32

from jaxdiscrim._analysis.resampling import replicates
from jaxdiscrim._analysis.resampling.refits import Variants, refit_variants
from jaxdiscrim._analysis.statistics import Statistic, read_statistic
from jaxdiscrim._core.pytree import Pytree
from jaxdiscrim._core.status import warn_user
from jaxdiscrim._core.tracing import get_array_module, is_concrete
from jaxdiscrim._data.export import make_frame
from jaxdiscrim._data.factors import decode_factors
from jaxdiscrim._data.typing import LabelsLike, NumbersLike, TableLike
from jaxdiscrim._data.validation import KeyLike, read_floats, read_key, require_valid
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._fitting.procedure import Procedure, read_sample


class Bootstrap(Pytree):
    """The result of `bootstrap`.

    Attributes:
        estimate: `of(fit)` on the data.
        values: The same on each resample, along a leading axis, and NaN where the fit failed.
        status: The `Status` of each fit.
    """

    estimate: Any
    values: Any
    status: Int[Array, " r"]

    @property
    def standard_error(self) -> Any:
        """The standard deviation over the resamples."""
        return jax.tree.map(
            lambda leaf: replicates.compute_mean_and_deviation(leaf, self._axis)[1], self.values
        )

    @property
    def n_failed(self) -> Int[Array, ""]:
        """The number of resamples that could not be fitted."""
        return (self.status != 0).sum(axis=-1)

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """The percentile interval.

        Args:
            level: The confidence level, in (0, 1).

        Returns:
            The lower and upper bounds, each with the structure of `estimate`.
        """
        confidence = read_floats(level, "level")
        require_valid(
            (confidence > 0) & (confidence < 1),
            confidence,
            "level",
            "a share in (0, 1), as 0.95 for 95%",
        )
        xp = get_array_module(self.values, confidence)

        def compute_quantile(q: Array) -> Any:
            return jax.tree.map(lambda leaf: xp.nanquantile(leaf, q, axis=self._axis), self.values)

        return compute_quantile((1 - confidence) / 2), compute_quantile((1 + confidence) / 2)

    def to_frame(self, level: float = 0.95) -> Any:
        """Export the estimates with their standard errors and percentile intervals.

        Args:
            level: The confidence level, in (0, 1).

        Returns:
            A frame with one row per entry of `estimate`, labelled by its path, such as "[2, 0]".
        """
        names = [
            jax.tree_util.keystr(path) + (str(list(index)) if index else "")
            for path, leaf in jax.tree.leaves_with_path(self.estimate)
            for index in np.ndindex(np.shape(leaf))
        ]
        trees = self.estimate, self.standard_error, *self.interval(level)
        columns = (np.concatenate([*map(np.ravel, jax.tree.leaves(tree))]) for tree in trees)
        headers = "estimate", "standard_error", "lower", "upper"
        return make_frame(zip(headers, columns, strict=True), names, "entry")

    @property
    def _axis(self) -> int:
        return self.status.ndim - 1

    def __repr__(self) -> str:
        if not is_concrete(self) or self._axis:
            return super().__repr__()
        with np.printoptions(precision=4, threshold=60):
            return (
                f"Bootstrap of {len(self.status)} resamples, {self.n_failed} failed\n"
                f"estimate\n{self.estimate}\nstandard error\n{self.standard_error}"
            )


class _Resamples(Variants):
    """Resamples of a sample. `row_count` excludes the padding, and is None if it has weights."""

    row_count: Int[ArrayLike, ""] | None

    def vary(self, item: UInt32[Array, ""]) -> tuple[Sample, PRNGKeyArray]:
        data_key, fit_key = replicates.derive_replicate_keys(self.key, item)
        sample = self.sample
        if self.row_count is not None:
            rows = jax.random.randint(data_key, (sample.n_rows,), 0, self.row_count, jnp.int32)
            resample = jax.tree.map(lambda leaf: leaf[rows], sample)
            return resample.copy_with(weights=sample.weights), fit_key
        # Weights are frequencies, so the resample draws observations rather than rows.
        total, dtype = jnp.round(sample.size), sample.row_weights.dtype
        shares = sample.row_weights / sample.size
        counts = jax.random.multinomial(data_key, total, shares, dtype=dtype)
        return sample.copy_with(weights=counts * (sample.size / total)), fit_key


def bootstrap(
    procedure: Procedure,
    x: TableLike | Sample,
    y: LabelsLike | None = None,
    *,
    of: Statistic | None = None,
    n_replicates: int = 200,
    weights: NumbersLike | None = None,
    key: KeyLike = 0,
    classes: LabelsLike | None = None,
    mesh: Mesh | None = None,
) -> Bootstrap:
    """Refit a procedure to rows drawn with replacement, and collect `of(fit)`.

    It needs no estimating equations and no derivative of `of`. The clusters of each refit are put
    in the order that agrees best with the fit to the data. A resample that lacks a class counts
    as failed.

    Args:
        procedure: Any procedure.
        x: An array, nested list or frame; or a `Sample`.
        y: The labels, for a supervised procedure.
        of: A function of a fit, with the default of `empirical_influence`. Refits have no fields
            per row, such as `labels`.
        n_replicates: The number of resamples.
        weights: Row frequencies.
        key: A JAX key or an integer.
        classes: The possible labels. Needed only when `y` is traced.
        mesh: Devices to shard the resamples over.

    Returns:
        `of(fit)` on the data and on each resample, with the status of each refit.

    Example:
        >>> import jaxdiscrim as jd
        >>> sample = jd.GaussianMixture([[-1, 0], [1, 0]]).draw(0, 300)
        >>> result = jd.bootstrap(jd.LDA(), sample, of=lambda fit: fit.means[:, 0])
        >>> result.standard_error.round(1).tolist()
        [0.1, 0.1]
    """
    replicates.require_procedure(procedure)
    of, indices = read_statistic(of), replicates.make_replicate_indices(n_replicates)
    sample = read_sample(procedure, x, y, weights=weights, classes=classes)
    sample = sample.remove_dropped_rows()
    fit = procedure.fit(sample, key=key)
    _report_rare_levels(sample, len(indices))
    row_count = np.int32(sample.n_rows) if sample.weights is None else None
    resamples = _Resamples(sample, read_key(key), row_count)
    return Bootstrap(*refit_variants(procedure, fit, resamples, indices, of, mesh))


def _report_rare_levels(sample: Sample, replicate_count: int) -> None:
    """Warn of the levels of factors that some resample is expected to lack."""
    if not is_concrete(sample):
        return
    rare_levels = [
        (factor.name, factor.levels[code])
        for factor, codes in decode_factors(sample.x, sample.columns).items()
        for code, weight in enumerate(np.bincount(codes + 1, sample.host_weights)[1:])
        if replicate_count * max(1 - weight / sample.size, 0) ** sample.size >= 0.5
    ]
    if rare_levels:
        warn_user(
            f"Some resamples lack the rare (factor, level) pairs {rare_levels}. The dummy of such "
            "a level contributes zero there, which distorts its standard error; merge rare levels."
        )
