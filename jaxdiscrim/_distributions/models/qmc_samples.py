"""Deterministic point sets that approximate a model, for initial values and scale estimates."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxdiscrim._core.pytree import Pytree
from jaxdiscrim._distributions.base import Distribution
from jaxdiscrim._distributions.models.base import Model, select_by_share
from jaxdiscrim._distributions.models.gaussian_mixture import GaussianMixture
from jaxdiscrim._distributions.models.student_mixture import StudentMixture
from jaxdiscrim._distributions.point_mass import PointMass
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._numerics.probability.normal import compute_normal_tail
from jaxdiscrim._numerics.probability.quadrature import generate_sobol_normals

_GOLDEN_RATIO_FRACTION = (5**0.5 - 1) / 2


class Components(Pytree):
    """A model as a flat list of normal distributions. A point is one with zero covariance.

    Attributes:
        codes: The class of each, or -1 for outliers that take the class of the row they replace.
    """

    weights: Float[Array, " m"]
    means: Float[Array, "m p"]
    factors: Float[Array, "m p p"]
    codes: Int[Array, " m"]

    @classmethod
    def from_model(cls, model: Distribution) -> "Components":
        field_groups = []
        part: Any
        for share, part in model.parts():
            if isinstance(part, Sample):
                factors = jnp.zeros((*part.x.shape, part.n_features), part.x.dtype)
                fields = share * part.row_weights / part.size, part.x, factors
            else:
                part = part.match_mixture()
                fields = share * part.priors, part.means, part.factors
            codes = part.codes if isinstance(part, Sample) else jnp.array(part.labels, jnp.int32)
            is_labelled = part.n_classes == model.n_classes
            field_groups.append((*fields, codes if is_labelled else jnp.full_like(codes, -1)))
        return cls(*(jnp.concatenate(column) for column in zip(*field_groups, strict=True)))


def get_clean_mixture(model: Distribution) -> GaussianMixture:
    """Return the mixture that matches the uncontaminated model."""
    _, part = model.parts()[0]
    if not isinstance(part, Model):
        raise TypeError(
            "model must be a Model, such as a GaussianMixture, or one that is Contaminated, got "
            f"{type(part).__name__}. For data use `empirical_influence` or `standard_errors`."
        )
    return part.match_mixture()


def list_mixtures(model: Distribution) -> list[GaussianMixture]:
    """List the matching mixture of each part of the model that is not a set of points."""
    return [part.match_mixture() for _, part in model.parts() if isinstance(part, Model)]


def compute_typical_deviation(model: Distribution) -> Float[Array, ""]:
    """The geometric mean of the clean components' standard deviations."""
    clean = get_clean_mixture(model)
    return jnp.exp(clean.priors @ jnp.log(clean.variances) / 2)


def generate_test_points(model: Distribution, per_component: int = 16) -> PointMass:
    """A batch of points around each clean component, from its centre to its tail."""
    clean = get_clean_mixture(model)
    m, p = clean.means.shape
    directions = np.random.default_rng(0).normal(size=(per_component // 2, p))
    lengths = np.linspace(0.2137, p**0.5 + 2.1, len(directions))
    half_noise = directions * (lengths / np.linalg.norm(directions, axis=1))[:, None]
    noise = np.concatenate([half_noise, -half_noise]).astype(clean.means.dtype)
    if clean.is_round:
        offsets = jnp.sqrt(clean.spread)[:, None, None] * noise
    else:
        offsets = noise @ clean.factors.mT
    x = (clean.means[:, None] + offsets).reshape(m * per_component, p)
    return PointMass(x, jnp.array(np.repeat(clean.labels, per_component)), model.n_classes)


def generate_qmc_sample(
    model: Distribution, n: int, variant: ArrayLike = 0, n_variants: int = 1
) -> Sample:
    """Generate variant `variant` of a labelled quasi-Monte Carlo sample of `n` rows.

    Every component gets a row, however rare it is. The weights correct for this oversampling, and
    are near 1 for the other components.
    """
    components = Components.from_model(model)
    m, p = components.means.shape
    dtype = components.means.dtype
    row_indices = jnp.arange(n, dtype=dtype)
    component_indices = jnp.searchsorted(
        _accumulate_shares(components.weights + min(1.5, n / 8 / m) / n), (row_indices + 0.5) / n
    )
    component_indices = jnp.minimum(component_indices, m - 1)
    weights = (
        n
        * (components.weights / jnp.maximum(jnp.bincount(component_indices, length=m), 1))[
            component_indices
        ]
    )
    parts = [part for _, part in model.parts()]
    width = p + any(isinstance(part, StudentMixture) for part in parts)
    noise = generate_sobol_normals(width, n * n_variants, dtype).reshape(width, -1, n)[:, variant]
    if width > p:
        scales = _compute_tail_scales(parts, compute_normal_tail(noise[p]))
        noise = noise[:p] * scales[component_indices, np.arange(n)]
    x = components.means[component_indices] + jnp.einsum(
        "nij,jn->ni", components.factors[component_indices], noise
    )
    inherited_codes = select_by_share(
        row_indices * _GOLDEN_RATIO_FRACTION % 1, get_clean_mixture(model).class_priors
    )
    codes = jnp.where(
        components.codes[component_indices] < 0,
        inherited_codes,
        components.codes[component_indices],
    )
    return Sample(x).copy_with(y=codes, weights=weights, classes=tuple(range(model.n_classes)))


def _compute_tail_scales(parts: list[Any], levels: Float[Array, " n"]) -> Float[Array, "m n"]:
    """For each component, the quantiles of the factor that gives normal noise its tails."""
    scales = []
    for part in parts:
        is_heavy = isinstance(part, StudentMixture)
        quantiles = part.compute_scale_quantiles(levels) if is_heavy else jnp.ones_like(levels)
        count = len(part.x if isinstance(part, Sample) else part.match_mixture().means)
        scales.append(jnp.broadcast_to(quantiles, (count, len(levels))))
    return jnp.concatenate(scales)


def _accumulate_shares(shares: Float[Array, " m"]) -> Float[Array, " m"]:
    return jnp.cumsum(shares) / shares.sum()
