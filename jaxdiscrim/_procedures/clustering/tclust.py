"""TCLUST (García-Escudero, Gordaliza, Matrán and Mayo-Iscar, 2008)."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxdiscrim._core.pytree import static
from jaxdiscrim._core.status import Status, find_first_failure
from jaxdiscrim._data.validation import read_choice, read_floats, require_valid
from jaxdiscrim._distributions.base import Distribution
from jaxdiscrim._distributions.cells import Cells
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._execution.blocks import map_blocks
from jaxdiscrim._execution.buckets import choose_bucket_size
from jaxdiscrim._execution.custom_jvp import attach_surrogate_derivatives
from jaxdiscrim._numerics.linalg.factorizations import cholesky, invert_lower
from jaxdiscrim._procedures.clustering.base import TrimmingProcedure
from jaxdiscrim._procedures.clustering.population_search import find_class_order
from jaxdiscrim._procedures.clustering.tclust_fit import (
    TClustFit,
    TClustParams,
    bound_log_density,
    compute_costs,
)
from jaxdiscrim._rules.rules import QuadraticRule
from jaxdiscrim._trimming.criterion import Clusters
from jaxdiscrim._trimming.elliptical import (
    EllipticalCriterion,
    choose_cluster_block_rows,
    restrict_scatters,
)
from jaxdiscrim._trimming.row_counts import (
    average_on_threshold,
    find_untrimmed_rows,
    is_on_threshold,
    trim_rows,
)
from jaxdiscrim._trimming.rows import Rows


class TClust(TrimmingProcedure[TClustFit]):
    """Trimmed clustering with a covariance and a weight for each cluster.

    It maximises the sum over the kept rows of `log w_j N(x; m_j, S_j)`, with j the row's cluster,
    under a constraint on the ratio between the scatters. Without it the sum is unbounded.
    `jax.grad` of a fit holds the assignments fixed, and raises for the mixture likelihood.

    Args:
        n_clusters: The number of clusters, k.
        alpha: The fraction of the weight to trim, 0.05 by default.
        n_trimmed: The number of rows to trim, instead of `alpha`.
        n_init: The number of starts. The default is that of `TrimmedKMeans`, times 1.75 for at
            most 4096 rows.
        max_iter: The maximum number of iterations per start.
        init: Initial centres, shape (k, p), instead of a search.
        max_ratio: The upper bound on the ratio of the largest to the smallest eigenvalue or
            determinant, across all clusters.
        restrict: What `max_ratio` limits: "eigenvalues", or "determinants", which leaves the
            shapes free and does not depend on the units of the columns.
        likelihood: "hard", or "mixture" for the sum of `log sum_j w_j N(x; m_j, S_j)`.
        equal_weights: Whether every w_j is 1/k, rather than estimated.
        tol: A start that has not converged after 20 iterations stops when an iteration raises
            the log-likelihood by less than `tol` per row.

    Example:
        >>> import jaxdiscrim as jd
        >>> fit = jd.TClust(2, n_trimmed=1).fit([1, 2, 3, 20, 22, 24, 100])
        >>> fit.covariances.ravel().round(3).tolist(), fit.labels.tolist()
        ([0.667, 2.667], [0, 0, 0, 1, 1, 1, -1])
    """

    objective = ("log-likelihood", -1)

    _: dataclasses.KW_ONLY
    max_ratio: Any = 12.0
    restrict: str = static(default="eigenvalues")
    likelihood: str = static(default="hard")
    equal_weights: bool = static(default=False)
    tol: Any = dataclasses.field(default=1e-9, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        ratio = read_floats(self.max_ratio, "max_ratio")
        require_valid((ratio >= 1) & (ratio < np.inf), ratio, "max_ratio", "finite and at least 1")
        read_choice(self.restrict, "restrict", ("eigenvalues", "determinants"))
        read_choice(self.likelihood, "likelihood", ("hard", "mixture"))
        self._store(max_ratio=ratio, equal_weights=bool(self.equal_weights))

    @property
    def criterion(self) -> EllipticalCriterion:
        by_determinant, mixture = self.restrict == "determinants", self.likelihood == "mixture"
        return EllipticalCriterion(self.max_ratio, by_determinant, self.equal_weights, mixture)

    def choose_start_count(self, n_rows: int) -> int:
        # Free covariances on small samples have the most local optima, and a start is fast there.
        return (
            super().choose_start_count(n_rows)
            * (7 if choose_bucket_size(n_rows) <= 4096 else 4)
            // 4
        )

    def status(self, distribution: Distribution) -> Int[Array, ""]:
        is_valid = (super().status(distribution) == Status.OK) & (self.max_ratio >= 1)
        return find_first_failure((is_valid, Status.BAD_SETTING))

    def rule(self, params: TClustParams) -> QuadraticRule:
        cholesky_factors = jax.vmap(cholesky)(params.covariances)
        factors = jax.vmap(invert_lower)(cholesky_factors)
        log_volumes = jnp.log(jnp.diagonal(cholesky_factors, axis1=1, axis2=2)).sum(axis=1)
        is_nonempty = params.priors > 0
        log_priors = jnp.where(
            is_nonempty, jnp.log(jnp.where(is_nonempty, params.priors, 1)), -jnp.inf
        )
        intercept = (
            log_priors - log_volumes - cholesky_factors.shape[-1] / 2 * math.log(2 * math.pi)
        )
        return QuadraticRule(params.centers, factors, intercept, clustering=True)

    def equations(self, params: Any, distribution: Distribution) -> TClustParams:
        cells = distribution.integrate_cells(self._make_cells(params))
        scatters = cells.second / cells.mass[:, None, None]
        covariances = restrict_scatters(self.criterion, params.centers, cells.mass, scatters)
        # A constraint can fix an entry. Adding another equation gives its residual a scale.
        deviations = lax.stop_gradient(jnp.sqrt(params.covariances.diagonal(0, 1, 2)))
        drift = (cells.first / deviations).mean(axis=1)[:, None, None]
        covariances += drift * deviations[:, None] * deviations[..., None]
        shares = 1 / self.n_clusters if self.equal_weights else cells.mass / cells.mass.sum()
        excess_mass = jnp.where(self.alpha > 0, cells.mass.sum() - (1 - self.alpha), params.cutoff)
        return TClustParams(
            cells.first, covariances - params.covariances, shares - params.priors, excess_mass
        )

    def approximate(self, model: Distribution) -> TClustParams:
        params = super().approximate(model)
        if self.init is not None:
            return params
        order = find_class_order(params.centers, model)
        return jax.tree.map(lambda leaf: leaf[order] if leaf.ndim else leaf, params)

    def report(self, params: TClustParams, distribution: Distribution) -> TClustFit:
        cells = self._make_cells(params)
        integrals = distribution.integrate_cells(cells)
        size = distribution.size if isinstance(distribution, Sample) else 1
        return TClustFit(
            params,
            self.rule(params),
            centers=params.centers,
            **self.count_cells(integrals.mass, size),
            covariances=params.covariances,
            priors=params.priors,
            log_likelihood=-size * integrals.cost.sum() / 2,
            cutoff=-jnp.asarray(cells.threshold) / 2,
            mixture=cells.soft,
        )

    def _make_cells(self, params: Any) -> Cells:
        """The cells whose cost is -2 times the log density."""
        rule, threshold = self.rule(params), jnp.where(self.alpha > 0, -2 * params.cutoff, np.inf)
        return Cells(
            rule.centers,
            rule.factors,
            -2 * rule.intercept,
            threshold,
            kept=1 - self.alpha,
            soft=self.criterion.mixture,
        )

    def solve(self, sample: Sample, key: PRNGKeyArray) -> TClustParams:
        return TClust.fit_sample(self, sample, key).params

    def fit_sample(self, sample: Sample, key: PRNGKeyArray) -> TClustFit:
        run, origin, rival = self.find_centered(sample, key)
        (detached, x), mixture = lax.stop_gradient((self, sample.x)), self.criterion.mixture
        covariances = detached.criterion.recover_covariances(run.clusters)
        params = self._make_params(run.clusters, covariances, origin)
        rule = self.rule(params)
        costs, labels = map_blocks(
            lambda block: compute_costs(rule, block, mixture)[:2],
            x,
            choose_cluster_block_rows(rule.centers),
        )
        kept_weights, threshold, fields = trim_rows(costs, labels, sample, self.n_trimmed, run)
        total = sample.shards.sum(
            jnp.where(kept_weights > 0, kept_weights * (bound_log_density(rule) - costs), 0).sum()
        )
        params, log_likelihood, cutoff = attach_surrogate_derivatives(
            TClust._fit_to_assignments,
            (params, total, bound_log_density(rule) - threshold),
            self,
            sample,
            run.clusters,
            origin,
            labels,
            kept_weights,
            find_untrimmed_rows(fields, costs),
            is_on_threshold(costs, threshold),
        )
        params = params.copy_with(cutoff=jnp.where(jnp.isinf(threshold), 0, cutoff))
        return TClustFit(
            params,
            self.rule(params),
            centers=params.centers,
            **fields,
            rival=rival,
            covariances=params.covariances,
            priors=params.priors,
            log_likelihood=log_likelihood,
            cutoff=cutoff,
            mixture=mixture,
            status=find_first_failure((jnp.isfinite(log_likelihood), Status.OVERFLOW)),
        )

    def _make_params(
        self, clusters: Clusters, covariances: Float[Array, "k p p"], origin: Float[Array, " p"]
    ) -> TClustParams:
        prior_weights = jnp.ones_like(clusters.sizes) if self.equal_weights else clusters.sizes
        priors = prior_weights * (clusters.sizes > 0) / prior_weights.sum()
        return TClustParams(clusters.centers + origin, covariances, priors)

    def _fit_to_assignments(
        self,
        sample: Sample,
        clusters: Clusters,
        origin: Float[Array, " p"],
        labels: Int[Array, " n"],
        kept_weights: Float[Array, " n"],
        is_untrimmed: Bool[Array, " n"],
        is_at_threshold: Bool[Array, " n"],
    ) -> tuple[TClustParams, Float[Array, ""], Float[Array, ""]]:
        """The results as smooth functions of the data, with the assignments fixed."""
        if self.criterion.mixture:
            raise NotImplementedError(
                "A mixture fit has no fixed assignments to differentiate through; use "
                'likelihood="hard", or `bootstrap` for its variability.'
            )
        x, kept_weights = (
            jnp.where(is_untrimmed[:, None], sample.x, origin),
            kept_weights * is_untrimmed,
        )
        rows = Rows.from_sample(sample.copy_with(x=x), self.n_trimmed, origin)
        updated = self.criterion.update(clusters, rows, labels, kept_weights)
        params = self._make_params(updated, self.criterion.covariances(updated), origin)
        scores = jnp.take_along_axis(self.rule(params).score_rows(x), labels[:, None], axis=1)[:, 0]
        return (
            params,
            sample.shards.sum(kept_weights @ scores),
            average_on_threshold(scores, kept_weights, is_at_threshold, sample),
        )
