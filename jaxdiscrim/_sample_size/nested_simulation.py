"""Simulated errors at any sample size, with the same random numbers at every size."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxdiscrim._analysis.resampling import replicates
from jaxdiscrim._analysis.resampling.simulation import (
    SimulationDesign,
    draw_replicate,
    make_template_sample,
)
from jaxdiscrim._core.status import Status
from jaxdiscrim._distributions.models.qmc_samples import get_clean_mixture
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._execution.batching import iterate_batches
from jaxdiscrim._execution.precision import with_dtype_and_cost, with_working_dtype
from jaxdiscrim._fitting.kernel import fit_with_status
from jaxdiscrim._fitting.procedure import HostProcedure, Procedure, read_sample
from jaxdiscrim._sample_size.scoring import RuleScorer

CHUNK_SIZE = 125
_MIN_CAPACITY = 64

type _Job = tuple[Procedure, SimulationDesign, Bool[np.ndarray, " capacity"]]


class Outcomes(NamedTuple):
    """The error of each replicate, NaN if its fit failed, and whether that fit converged."""

    errors: Float[np.ndarray, " r"]
    converged: Bool[np.ndarray, " r"]


def allocate_rows(shares: Float[np.ndarray, " c"], n: int) -> Int[np.ndarray, " c"]:
    """Split n rows among the classes, as `Model.draw` does for fixed sizes."""
    return np.diff(np.r_[0, np.floor(np.cumsum(shares / shares.sum()) * n + 0.5)]).astype(int)


@dataclasses.dataclass(frozen=True)
class NestedSimulation:
    """A replicate of size n is the first n rows of a draw whose length is a power of two.

    The other rows get weight zero. Nearby sizes therefore share their rows, which makes the mean
    error a smooth function of n, and they share one compilation.
    """

    procedure: Procedure
    design: SimulationDesign
    scorer: RuleScorer
    cache: dict[tuple[int, int], Outcomes] = dataclasses.field(default_factory=dict)

    @property
    def shares(self) -> Float[np.ndarray, " c"]:
        """The class probabilities in training."""
        return np.asarray(get_clean_mixture(self.design.train).class_priors, float)

    def simulate(self, n: int, replicate_count: int) -> Outcomes:
        """The outcomes of the first replicates at size n. Earlier results are reused."""
        design, mask = self._select_rows(n)
        template = make_template_sample(design).reweighted(mask * 1.0)
        try:
            prepared = self.procedure.prepare(read_sample(self.procedure, template))
        except ValueError:  # The limit rule was fitted, so only the size can be at fault.
            return Outcomes(np.full(replicate_count, np.nan), np.ones(replicate_count, bool))
        design, chunks = design.anonymous(), []
        for (chunk,) in iterate_batches(-(-replicate_count // CHUNK_SIZE), 1, "chunk"):
            if (n, chunk) not in self.cache:
                indices = replicates.make_replicate_indices(CHUNK_SIZE, chunk * CHUNK_SIZE)
                if isinstance(prepared, HostProcedure):
                    self.cache[n, chunk] = self._simulate_on_host(design, template, indices)
                else:
                    rules, is_failed, converged = _fit_replicates((prepared, design, mask), indices)
                    errors = self.scorer.score_replicates(rules, indices)
                    self.cache[n, chunk] = Outcomes(np.where(is_failed, np.nan, errors), converged)
            chunks.append(self.cache[n, chunk])
        return Outcomes(
            *(np.concatenate(part)[:replicate_count] for part in zip(*chunks, strict=True))
        )

    def _select_rows(self, n: int) -> tuple[SimulationDesign, Bool[np.ndarray, " capacity"]]:
        capacity = max(1 << (n - 1).bit_length(), _MIN_CAPACITY)
        if not self.design.fixed_sizes:
            return self.design.copy_with(n=capacity), np.arange(capacity) < n
        capacities = np.ceil(self.shares * capacity).astype(int) + 1
        counts = allocate_rows(self.shares, n)
        masks = [np.arange(size) < count for size, count in zip(capacities, counts, strict=True)]
        return self.design.copy_with(n=tuple(capacities.tolist())), np.concatenate(masks)

    def _simulate_on_host(
        self, design: SimulationDesign, template: Sample, indices: np.ndarray
    ) -> Outcomes:
        errors, converged = np.full(len(indices), np.nan), np.ones(len(indices), bool)
        for position, index in enumerate(indices):
            draw, key = _draw_with_key_data(design, index)
            sample = read_sample(self.procedure, template.copy_with(x=draw.x, y=draw.y))
            if (fit := replicates.try_fit(self.procedure, sample, key)) is not None:
                rules = jax.tree.map(lambda leaf: np.asarray(leaf)[None], fit.rule.anonymous())
                (errors[position],) = self.scorer.score_replicates(rules, index[None])
                converged[position] = fit.has_converged()
        return Outcomes(errors, converged)


@with_working_dtype
def _draw_with_key_data(design: SimulationDesign, index: Any) -> tuple[Sample, Array]:
    sample, key = draw_replicate(design, index)
    return sample, jax.random.key_data(key)


def _estimate_seconds(job: _Job, indices: np.ndarray) -> float:
    procedure, design, mask = job
    shape = len(mask), design.train.n_features, design.train.n_classes
    return len(indices) * procedure.estimate_cpu_seconds(*shape)


@with_dtype_and_cost(_estimate_seconds)
def _fit_replicates(job: _Job, indices: np.ndarray) -> Any:
    shape = len(job[2]), job[1].train.n_features
    return replicates.map_fit_batches(
        _fit_batch, job, indices, job[0], shape, None, is_balanced=True
    )


def _fit_batch(job: _Job, indices: UInt32[Array, " b"]) -> tuple[Any, Array, Array]:
    procedure, design, mask = job

    def fit_replicate(index: Array) -> tuple[Any, Array, Array]:
        sample, key = design.draw(index)
        sample = read_sample(procedure, sample.copy_with(weights=mask.astype(sample.x.dtype)))
        fit = fit_with_status(procedure, sample, key)
        return fit.rule, fit.status != Status.OK, jnp.asarray(fit.has_converged())

    return jax.vmap(fit_replicate)(indices)
