"""The errors of many simulated rules: by the model's integrals where cheap, else on test points."""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxdiscrim._analysis.error.bayes import bayes_rule
from jaxdiscrim._core.pytree import Pytree
from jaxdiscrim._data.costs import CostMatrix
from jaxdiscrim._distributions.base import Distribution
from jaxdiscrim._distributions.models.base import Model
from jaxdiscrim._distributions.models.gaussian_error import count_error_entries
from jaxdiscrim._distributions.models.gaussian_mixture import GaussianMixture
from jaxdiscrim._execution.batching import map_batches
from jaxdiscrim._execution.blocks import choose_block_size
from jaxdiscrim._execution.compilation import jit
from jaxdiscrim._execution.platforms import is_gpu
from jaxdiscrim._execution.precision import with_working_dtype
from jaxdiscrim._fitting.posterior_fit import compute_posteriors
from jaxdiscrim._metrics.misclassification import compute_min_error
from jaxdiscrim._rules.base import Rule

# In the units of `count_error_entries`. Other models integrate over many normal components.
_MAX_NORMAL_ENTRIES = 2**15
_MAX_OTHER_ENTRIES = 2**9
# A drawn label is much noisier than the posterior probabilities.
_POSTERIOR_POINT_COUNT = 2**17
_LABELLED_POINT_COUNT = 2**19
_MAX_POINT_CELLS = 2**24
# A mean averages the noise of the slices away, but a quantile needs each error to be accurate.
_SLICE_COUNT_FOR_MEAN = 125
_SLICE_COUNT_FOR_QUANTILE = 16
_ENTRIES_PER_BATCH = 2**20
_TEST_KEY_INDEX = 2**32 - 1  # No replicate has this index.


class _TestPoints(Distribution):
    """Equally likely points, each with the probability of each class."""

    x: Float[Array, "*slices m p"]
    probabilities: Float[Array, "*slices c m"]

    @property
    def n_features(self) -> int:
        return self.x.shape[-1]

    @property
    def n_classes(self) -> int:
        return self.probabilities.shape[-2]

    def compute_miss_rates(self, rule: Rule, choices: Int[Array, "c t"]) -> Float[Array, "c t"]:
        is_missed = (rule.choose(self.x) != choices[..., None]) | (choices[..., None] < 0)
        return (is_missed * self.probabilities[:, None]).mean(axis=2)


class RuleScorer(Pytree):
    """Computes the error of each replicate's rule.

    Without cheap integrals, each rule is scored on one slice of a pool of test points. A reference
    rule, whose error is known, is the control variate: only rows where the two differ add noise.

    Attributes:
        points: The slices, or None to use the integrals of `model`.
        offsets: The error of the reference rule, minus its error on each slice.
    """

    model: Model
    costs: CostMatrix | None
    points: _TestPoints | None = None
    offsets: Float[Array, " slices"] | None = None

    @classmethod
    def from_reference(
        cls,
        reference: Rule,
        model: Model,
        costs: CostMatrix | None,
        key: PRNGKeyArray,
        for_quantile: bool,
    ) -> Self:
        """Choose the method for rules of the same kind as `reference`."""
        is_normal = isinstance(model, GaussianMixture)
        try:
            error = _compute_error(reference, model, costs)
        except NotImplementedError:  # A user's model need not have the integrals.
            error = None
        max_entries = _MAX_NORMAL_ENTRIES if is_normal else _MAX_OTHER_ENTRIES
        if error is not None and count_error_entries(reference) <= max_entries:
            return cls(model, costs)
        slice_count = _SLICE_COUNT_FOR_QUANTILE if for_quantile else _SLICE_COUNT_FOR_MEAN
        point_count = _POSTERIOR_POINT_COUNT if is_normal else _LABELLED_POINT_COUNT
        slice_size = min(point_count, _MAX_POINT_CELLS // model.n_features) // slice_count
        posterior_rule = bayes_rule(model) if isinstance(model, GaussianMixture) else None
        points = _draw_points(model, posterior_rule, key, slice_count, slice_size)
        slice_errors = np.asarray(_score_slices(reference, points, costs))
        offsets = (slice_errors.mean() if error is None else error) - slice_errors
        return cls(model, costs, points, offsets)

    def score_rule(self, rule: Rule) -> float:
        """The error of one rule, on all the test points."""
        if self.points is None or self.offsets is None:
            return float(_compute_error(rule, self.model, self.costs))
        return float(np.mean(_score_slices(rule, self.points, self.costs) + self.offsets))

    @with_working_dtype
    def score_replicates(self, rules: Rule, indices: np.ndarray) -> Float[np.ndarray, " r"]:
        """The error of each of a batch of rules, whose replicate indices select their slices."""
        entry_count = count_error_entries(rules) if self.points is None else self.points.x[0].size
        batch_size = choose_block_size(entry_count, _ENTRIES_PER_BATCH)
        if self.points is not None and not is_gpu():
            batch_size = min(batch_size, 25)
        return map_batches(_score_batch, self, (rules, indices), batch_size=batch_size, unit="rule")


_compute_error = with_working_dtype(jit(compute_min_error))


def _score_batch(scorer: RuleScorer, items: tuple[Rule, Array]) -> Float[Array, " r"]:
    def score_replicate(item: tuple[Rule, Array]) -> Array:
        rule, index = item
        if scorer.offsets is None:
            return compute_min_error(rule, scorer.model, scorer.costs)
        position = index % len(scorer.offsets)
        points = jax.tree.map(lambda leaf: leaf[position], scorer.points)
        return compute_min_error(rule, points, scorer.costs) + scorer.offsets[position]

    if is_gpu() or scorer.points is None:
        return jax.vmap(score_replicate)(items)
    return jax.lax.map(score_replicate, items)  # One slice at a time stays in a CPU's cache.


@with_working_dtype
@jit
def _score_slices(rule: Rule, points: _TestPoints, costs: CostMatrix | None) -> Array:
    return jax.lax.map(lambda part: compute_min_error(rule, part, costs), points)


@with_working_dtype
@functools.partial(jit, static_argnums=(3, 4))
def _draw_points(
    model: Model, posterior_rule: Rule | None, key: PRNGKeyArray, slice_count: int, slice_size: int
) -> _TestPoints:
    sample = model.draw(
        jax.random.fold_in(key, np.uint32(_TEST_KEY_INDEX)), slice_count * slice_size
    )
    x = sample.x.reshape(slice_count, slice_size, -1)
    probabilities: Any
    if posterior_rule is None:
        probabilities = jax.nn.one_hot(sample.codes.reshape(x.shape[:2]), model.n_classes)
    else:
        probabilities = jax.lax.map(functools.partial(compute_posteriors, posterior_rule), x)
    return _TestPoints(x, jnp.asarray(probabilities, x.dtype).mT)
