"""Reading and checking the arguments that the planning calls share."""

from typing import Any

import numpy as np
from jaxtyping import Array, Float

from jaxdiscrim._data.frames import Names, order_by_name
from jaxdiscrim._data.validation import (
    read_floats,
    read_scalar,
    require_valid,
)
from jaxdiscrim._numerics.linalg.covariances import read_covariance


def read_difference(mu: Any, columns: Names | None) -> Float[Array, "... k"]:
    """The difference of the class means. A number is one feature."""
    mu = read_floats(order_by_name(mu, columns, "mu"), "mu")
    if mu.size == 0:
        raise ValueError(f"mu must hold at least one number, got shape {mu.shape}.")
    require_valid(abs(mu) < np.inf, mu, "mu", "finite")
    return mu if mu.ndim else mu.reshape(1)


def read_design(
    lam: Any, name: str, n_features: int, columns: Names | None
) -> Float[Array, "... k k"] | None:
    """The covariance of an estimated mean, if one is given."""
    return (
        None
        if lam is None
        else read_covariance(lam, name, n_features, columns=columns, may_be_singular=True)
    )


def read_positive(value: Any, name: str) -> Float[Array, "..."]:
    """Sizes, costs or distances."""
    value = read_floats(value, name)
    require_valid((value > 0) & (value < np.inf), value, name, "positive and finite")
    return value


def read_prior(prior1: Any) -> Float[Array, "..."]:
    """The probability of class 1."""
    prior1 = read_floats(prior1, "prior1")
    require_valid((prior1 >= 0) & (prior1 <= 1), prior1, "prior1", "between 0 and 1")
    return prior1


def read_number(value: Any, name: str, below: float = np.inf) -> float:
    """One concrete positive number."""
    number = read_positive(read_scalar(value, name), name)
    require_valid(number < below, number, name, f"less than {below:g}")
    return float(number)
