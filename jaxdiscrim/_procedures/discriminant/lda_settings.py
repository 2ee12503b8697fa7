"""Reading the priors, known covariance and shrinkage of discriminant analysis."""

from typing import Any

import numpy as np
from jaxtyping import Array, Float

from jaxdiscrim._core.tracing import is_concrete
from jaxdiscrim._data.frames import Names
from jaxdiscrim._data.labels import require_unambiguous_order
from jaxdiscrim._data.validation import (
    read_floats,
    read_scalar,
    require_valid,
)
from jaxdiscrim._distributions.base import Distribution
from jaxdiscrim._distributions.models.gaussian_mixture import GaussianMixture
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._numerics.linalg.covariances import VALIDATION_TOLERANCE


def order_priors(
    priors: Float[Array, " c"] | None, labels: Names | None, distribution: Distribution
) -> Float[Array, " c"] | None:
    """The priors in the class order of `distribution`. `labels` names them, or is None."""
    classes = distribution.get_names()[1] or tuple(range(distribution.n_classes))
    if priors is None:
        return None
    if labels is not None:
        if set(labels) != set(classes):
            raise ValueError(f"priors must name exactly the classes {classes}, got {labels}.")
        return priors[np.array([labels.index(label) for label in classes])]
    if len(priors) != len(classes):
        raise ValueError(
            f"priors must hold one number for each of the classes {classes}, got {len(priors)}."
        )
    may_differ = not is_concrete(priors) or np.ptp(priors) > 0
    if may_differ and isinstance(distribution, Sample):
        require_unambiguous_order(
            distribution.declared_order, "priors", "pass a mapping from labels"
        )
    return priors


def read_priors(priors: Any) -> Float[Array, " c"] | None:
    if priors is None:
        return None
    priors = read_floats(priors, "priors")
    if priors.ndim != 1:
        raise ValueError(f"priors must hold one number per class, got shape {priors.shape}.")
    require_valid(priors >= 0, priors, "priors", "zero or positive")
    require_valid(
        abs(priors.sum() - 1) <= VALIDATION_TOLERANCE, priors.sum(), "The sum of the priors", "1"
    )
    return priors


def read_covariance(covariance: Any) -> Float[Array, "p p"] | None:
    if covariance is None:
        return None
    matrix = read_floats(covariance, "covariance")
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"covariance must be a square matrix, got shape {matrix.shape}.")
    make_noise_model(matrix)
    return matrix


def make_noise_model(covariance: Float[Array, "p p"]) -> GaussianMixture:
    """The distribution of a row about its class mean, whose constructor checks the covariance."""
    return GaussianMixture(np.zeros((1, len(covariance)), covariance.dtype), covariance)


def read_shrinkage(shrinkage: Any) -> Float[Array, ""] | None:
    if shrinkage is None:
        return None
    share = read_scalar(shrinkage, "shrinkage")
    require_valid((share >= 0) & (share <= 1), share, "shrinkage", 'a share from 0 to 1, or "auto"')
    return share
