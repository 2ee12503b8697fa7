"""The base class of the trimming procedures: their settings and the call to the search."""

import dataclasses
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxdiscrim._core.pytree import static
from jaxdiscrim._core.status import Status, find_first_failure
from jaxdiscrim._core.tracing import is_concrete
from jaxdiscrim._data.frames import Names, find_names, find_positions, is_named, is_record
from jaxdiscrim._data.tables import read_table
from jaxdiscrim._data.validation import read_count, read_floats, require_valid
from jaxdiscrim._distributions.base import Distribution
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._execution.custom_jvp import forbid_derivative_at_zero
from jaxdiscrim._execution.sharding import Shards
from jaxdiscrim._fitting.procedure import Procedure
from jaxdiscrim._numerics.kernels.gather import take_clipped, take_rows
from jaxdiscrim._procedures.clustering.fit import ClusterFit
from jaxdiscrim._trimming.concentration import Run, StoppingCriteria
from jaxdiscrim._trimming.criterion import Criterion
from jaxdiscrim._trimming.multistart.rival import Rival
from jaxdiscrim._trimming.multistart.search import (
    count_row_visits,
    refine_clusters,
    search_with_rival,
)
from jaxdiscrim._trimming.row_counts import (
    cast_row_count,
    count_trimmed,
    forbid_trimming_derivative,
)
from jaxdiscrim._trimming.rows import Rows

DEFAULT_ALPHA = 0.05
# Beside a known optimum, starts only find competing optima and allow for fractional weights.
_STARTS_WITH_OPTIMUM = 40
_DIVERGENCE_MESSAGE = (
    "At alpha = 0 the radius is infinite, and derivatives in alpha diverge; differentiate at a "
    "positive alpha."
)


class TrimmingProcedure[C: ClusterFit](Procedure[C]):
    """A clustering that excludes its highest-cost rows. See `TrimmedKMeans` for the settings.

    Attributes:
        objective: The name of the optimised quantity, and its sign as a sum of costs.
    """

    shardable = True
    objective: ClassVar[tuple[str, int]] = ("inertia", 1)

    n_clusters: int = static()
    alpha: Any = None
    _: dataclasses.KW_ONLY
    n_trimmed: Any = None
    n_init: int | None = static(default=None)
    max_iter: int = dataclasses.field(default=500, repr=False)
    tol: Any = dataclasses.field(default=1e-7, repr=False)
    init: Any = None
    init_columns: Names | None = static(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        self.read_missing(self.missing)
        self._store(
            n_clusters=read_count(self.n_clusters, "n_clusters"), tol=read_floats(self.tol, "tol")
        )
        require_valid(self.tol >= 0, self.tol, "tol", "zero or positive")
        if self.n_trimmed is None:
            alpha = read_floats(DEFAULT_ALPHA if self.alpha is None else self.alpha, "alpha")
            require_valid(
                (alpha >= 0) & (alpha < 1), alpha, "alpha", "a share in [0, 1), as 0.1 for 10%"
            )
            self._store(alpha=alpha)
        elif self.alpha is not None:
            raise ValueError(
                f"Pass alpha or n_trimmed, not both; got alpha={self.alpha} and "
                f"n_trimmed={self.n_trimmed}."
            )
        for name, minimum in (("n_trimmed", 0), ("n_init", 1), ("max_iter", 1)):
            value = getattr(self, name)
            if value is not None and (is_concrete(value) or name == "n_init"):
                self._store(**{name: read_count(value, name, minimum)})
        if self.init is not None:
            columns = None if is_record(self.init) else find_names(self.init)
            self._store(init=read_table(self.init, "init")[0].copy(), init_columns=columns)

    def _merge_arguments(self, changes: dict[str, Any]) -> dict[str, Any]:
        has_new_trimming = changes.get("alpha") is not None or changes.get("n_trimmed") is not None
        cleared = {"alpha": None, "n_trimmed": None} if has_new_trimming else {}
        return super()._merge_arguments(cleared | changes)

    def replace(self, **changes: Any) -> Self:
        """Copy the procedure with some settings changed.

        Args:
            **changes: New values of constructor arguments. Setting `alpha` clears `n_trimmed`,
                and setting `n_trimmed` clears `alpha`.

        Returns:
            A validated copy.
        """
        copy = super().replace(**changes)
        return copy if "init" in changes else copy.copy_with(init_columns=self.init_columns)

    @property
    def criterion(self) -> Criterion:
        raise NotImplementedError

    def choose_start_count(self, n_rows: int) -> int:
        k = self.n_clusters
        # More clusters have more local optima, but each start costs more too.
        return min(32 + k * (16 + k), max(10_000 // k, 48))

    def estimate_cpu_seconds(self, n_rows: int, n_features: int, n_classes: int) -> float:
        k, estimate_row_seconds = self.n_clusters, self.criterion.estimate_row_seconds
        n_init = 0 if self.init is not None else self.n_init or self.choose_start_count(n_rows)
        return count_row_visits(n_rows, k, n_init) * estimate_row_seconds(k, n_features)

    def prepare(self, distribution: Distribution) -> Self:
        if self.init_columns and is_named(columns := distribution.get_names()[0]):
            order = np.array(find_positions(self.init_columns, columns or (), "init"))
            return self.copy_with(init=self.init[:, order], init_columns=None).prepare(distribution)
        shape = (self.n_clusters, distribution.n_features)
        if self.init is not None and self.init.shape != shape:
            raise ValueError(
                f"init must hold one centre per row, with shape {shape}, got {self.init.shape}."
            )
        if np.ndim(self.alpha) or np.ndim(self.n_trimmed):
            raise ValueError(
                f"alpha must be one number, as must n_trimmed; got shapes {np.shape(self.alpha)} "
                f"and {np.shape(self.n_trimmed)}. Map over several values with `jax.vmap`."
            )
        if not isinstance(distribution, Sample):
            if self.alpha is None:
                raise ValueError(
                    "A population has no rows to count; give alpha, not n_trimmed "
                    f"(got n_trimmed={self.n_trimmed})."
                )
            return self.copy_with(alpha=forbid_derivative_at_zero(self.alpha, _DIVERGENCE_MESSAGE))
        size = distribution.size
        count = (
            count_trimmed(forbid_trimming_derivative(self.alpha), distribution)
            if self.n_trimmed is None
            else forbid_trimming_derivative(self.n_trimmed)
        )
        if is_concrete(size, count) and size - count < self.n_clusters:
            raise ValueError(
                f"n_clusters is {self.n_clusters}, but trimming {count:g} of {size:g} rows keeps "
                "fewer than that; lower n_clusters, alpha or n_trimmed."
            )
        return self.copy_with(n_trimmed=cast_row_count(distribution, count), alpha=count / size)

    def status(self, distribution: Distribution) -> Int[Array, ""]:
        alpha = self.alpha
        is_valid = (alpha >= 0) & (alpha < 1)
        if isinstance(distribution, Sample):
            is_valid = (alpha >= 0) & (distribution.size - self.n_trimmed >= self.n_clusters)
        return find_first_failure((is_valid, Status.BAD_SETTING))

    def find_centered(
        self, sample: Sample, key: PRNGKeyArray
    ) -> tuple[Run, Float[Array, " p"], Rival | None]:
        """The best run, the origin of its centres, and any competing optimum. No derivatives."""
        settings, sample = jax.lax.stop_gradient((self, sample))
        origin, limits = sample.center(), settings.get_stopping_criteria()
        criterion, rows = settings.prepare_search(sample, origin)
        rival = None
        if settings.init is None:
            n_init = self.n_init or self.choose_start_count(sample.n_rows)
            if self.n_init is None and criterion.can_solve(rows, self.n_clusters):
                n_init = _STARTS_WITH_OPTIMUM
            run, rival = search_with_rival(criterion, rows, self.n_clusters, n_init, limits, key)
        else:
            run = refine_clusters(
                criterion, rows, [criterion.start(settings.init - origin)], 0, limits, key
            )

        # An empty cluster becomes a higher-index copy of a nonempty one, so it receives no rows.
        clusters, is_nonempty = run.clusters, run.clusters.sizes > 0
        sort_keys = (clusters.centers * (1e-3 ** np.arange(len(origin))).astype(origin.dtype)).sum(
            1
        )
        order = jnp.argsort(
            jnp.where(is_nonempty, sort_keys if settings.init is None else 0, jnp.inf)
        )
        sizes = take_clipped(clusters.sizes, order)
        clusters = take_rows(clusters, jnp.where(sizes > 0, order, order[0]), Shards())
        clusters = clusters.copy_with(sizes=sizes)
        return run.copy_with(clusters=clusters), origin, rival

    def prepare_search(self, sample: Sample, origin: Float[Array, " p"]) -> tuple[Criterion, Rows]:
        """The criterion for this sample, and its rows measured from `origin`."""
        return self.criterion, Rows.from_sample(sample, self.n_trimmed, origin)

    def count_cells(self, masses: Float[Array, " k"], size: Any) -> dict[str, Any]:
        """The fields of a `ClusterFit` that comes from integrals over cells, not from a search."""
        counts = {"sizes": size * masses, "n_trimmed": size * jnp.asarray(self.alpha)}
        return counts | {"labels": None, "converged": jnp.bool_(True), "n_iter": jnp.int32(0)}

    def get_stopping_criteria(self) -> StoppingCriteria:
        return StoppingCriteria(jnp.asarray(self.max_iter, jnp.int32), jnp.asarray(self.tol))
