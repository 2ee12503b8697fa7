"""Reading and checking the arguments of a `GaussianMixture`."""

import numbers
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Array, Float

from jaxdiscrim._core.tracing import get_array_module, is_concrete
from jaxdiscrim._data.frames import Names, get_index, is_record, order_by_name
from jaxdiscrim._data.labels import encode_labels
from jaxdiscrim._data.validation import read_floats, require_valid
from jaxdiscrim._numerics.linalg.covariances import VALIDATION_TOLERANCE, find_covariance_fault


def read_means(means: Any) -> Float[Array, "m p"]:
    means = read_floats(means, "means")
    if means.ndim not in (1, 2) or means.size == 0:
        raise ValueError(
            f"means must have one row per component, got shape {means.shape}; "
            "for a batch of models use `jax.vmap`."
        )
    require_valid(get_array_module(means).isfinite(means), means, "means", "finite")
    return means.reshape(len(means), -1)


def read_variances(variances: Any, means: Array) -> Float[Array, " m"]:
    variances = read_floats(variances, "variances")
    if variances.shape not in ((), means.shape[:1]):
        raise ValueError(
            f"variances must be one number, or one for each of {len(means)} components, got shape "
            f"{variances.shape}; pass matrices as `covariances`."
        )
    require_valid(
        (variances > 0) & (variances < np.inf), variances, "variances", "positive and finite"
    )
    if variances.ndim == 0 and is_concrete(variances):
        variances = np.asarray(variances, means.dtype if is_concrete(means) else float)
    return get_array_module(variances).broadcast_to(variances, len(means))


def read_covariances(covariances: Any, means: Array) -> Array:
    covariances = read_floats(covariances, "covariances")
    m, p = means.shape
    if covariances.shape not in ((p, p), (m, p, p)):
        raise ValueError(
            f"covariances must have shape {(p, p)} or {(m, p, p)} to go with means of shape "
            f"{means.shape}, got {covariances.shape}; pass single numbers as `variances=`."
        )
    matrices = get_array_module(covariances).broadcast_to(covariances, (m, p, p))
    if not is_concrete(matrices):
        return matrices[:, 0, 0] if p == 1 else matrices
    require_valid(np.isfinite(covariances), covariances, "covariances", "finite")
    for component, matrix in enumerate(matrices):
        if fault := find_covariance_fault(np.asarray(matrix), may_be_singular=False):
            location = f" of component {component}" if covariances.ndim == 3 else ""
            raise ValueError(f"The covariance{location} is not {fault}: {matrix.tolist()}.")
    is_spherical = np.array_equal(matrices, matrices[:, :1, :1] * np.eye(p))
    return matrices[:, 0, 0] if is_spherical else (matrices + matrices.mT) / 2


def read_priors(priors: Any, means: Array) -> Float[Array, " m"]:
    if priors is None:
        priors = np.full(len(means), 1 / len(means), means.dtype if is_concrete(means) else float)
    priors = read_floats(priors, "priors")
    if priors.shape != means.shape[:1]:
        raise ValueError(
            f"priors must hold one number for each of {len(means)} components, got shape "
            f"{priors.shape}."
        )
    require_valid(priors > 0, priors, "priors", "positive")
    total = priors.sum()
    require_valid(abs(total - 1) <= VALIDATION_TOLERANCE, total, "The sum of the priors", "1")
    return priors / total if is_concrete(priors) else priors


def find_component_labels(means: Any) -> Names | None:
    """The index of a frame or series of means, if it is text, as `groupby` returns it."""
    index = means.keys() if isinstance(means, Mapping) else get_index(means)
    is_text = index is not None and all(isinstance(label, str) for label in index)
    return tuple(index) if is_text else None


def order_components(values: Any, labels: Sequence[Hashable] | None, name: str) -> Any:
    """One value per component. A mapping or a series is matched to their labels."""
    if not is_record(values):
        return values
    keys = tuple(values.keys())
    if labels is None and all(isinstance(key, numbers.Real) for key in keys):
        return [values[key] for key in sorted(keys)]
    if labels is None or len(set(labels)) < len(labels):
        raise ValueError(
            f"{name} is named by {list(keys)}, but the components have no distinct names; give "
            "them `labels`, or pass a list in their order."
        )
    return order_by_name(values, labels, name)


def read_labels(labels: Any, n_components: int) -> tuple[tuple[int, ...], Names | None]:
    """The class code of each component, and the names of the classes unless they are 0, 1, ..."""
    if labels is None:
        return tuple(range(n_components)), None
    codes, names, _ = encode_labels(labels, name="labels", is_verbatim=True)
    if len(codes) != n_components:
        raise ValueError(
            f"labels must give each of {n_components} components a class, got {labels!r}."
        )
    if names == tuple(range(len(names))):
        return tuple(codes.tolist()), None
    order = list(dict.fromkeys(codes.tolist()))
    return tuple(map(order.index, codes.tolist())), tuple(names[code] for code in order)
