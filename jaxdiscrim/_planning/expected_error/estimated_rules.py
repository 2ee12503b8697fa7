"""The error of rules estimated from standard normal draws, an antithetic pair at a time.

The error of a rule depends on a few inner products of the estimated means. Each is linear in the
draws and their products, so with draws shared by all settings it is one small matrix product. The
odd and even parts serve both members of a pair.
"""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxdiscrim._core.pytree import Pytree
from jaxdiscrim._numerics.probability.vectorized import compute_rsqrt
from jaxdiscrim._planning.expected_error.ordinary_lda import LdaDraws, OrdinaryLda
from jaxdiscrim._planning.study.bayes_boundary import BayesBoundary, get_square_tolerance
from jaxdiscrim._planning.study.setting import Setting

Pairs = Float[Array, " pairs"]


class EstimatedRule(Pytree):
    """The rules that one setting gives."""

    @classmethod
    def from_setting(cls, setting: Setting) -> Self:
        raise NotImplementedError

    @staticmethod
    def n_normals(n_features: int) -> int:
        """The number of standard normal draws per rule."""
        return 2 * n_features

    @staticmethod
    def expand(normals: Float[Array, "normals pairs"]) -> Any:
        """The terms of the draws that `evaluate` takes, which are the same for every setting."""
        raise NotImplementedError

    def evaluate(self, draws: Any) -> tuple[Pairs, Pairs]:
        """The mean excess error of each pair, and its squared misalignment."""
        raise NotImplementedError


class SharedDesign(EstimatedRule):
    """Both means have one design.

    The error w of their difference is then independent of their weighted mean h, and the error of
    their midpoint is `imbalance` w + h.
    """

    boundary: BayesBoundary
    bayes_error: Float[Array, ""]
    linear: Float[Array, " k"]
    quadratic: Float[Array, " products"]
    imbalance: Float[Array, ""]
    mean_scale: Float[Array, ""]  # The standard deviation of h over that of w.

    @classmethod
    def from_setting(cls, setting: Setting) -> Self:
        (n0, n1), root, boundary = setting.sizes, setting.roots[0], setting.boundary
        variance = 1 / n0 + 1 / n1
        return cls(
            boundary,
            boundary.bayes_error,
            linear=jnp.sqrt(variance) * (setting.difference @ root),
            quadratic=variance * _pack_coefficients(root.T @ root),
            imbalance=(n0 - n1) / (n0 + n1) / 2,
            mean_scale=lax.rsqrt(variance * (n0 + n1)),
        )

    @staticmethod
    def expand(normals: Array) -> tuple[Array, Array, Array, Array]:
        first, second = jnp.split(normals, 2)
        mixed = (_compute_pair_products(first, second) + _compute_pair_products(second, first)) / 2
        return first, second, _compute_pair_products(first, first), mixed

    def evaluate(self, draws: tuple[Array, Array, Array, Array]) -> tuple[Pairs, Pairs]:
        first, second, squares, mixed = draws
        zw, ww = self.linear @ first, self.quadratic @ squares
        zm = self.imbalance * zw + self.mean_scale * (self.linear @ second)
        wm = self.imbalance * ww + self.mean_scale * (self.quadratic @ mixed)
        return _evaluate_pair(self.boundary, self.bayes_error, zw, zm, ww, wm)


class TwoDesigns(EstimatedRule):
    """Each mean has its own design. The fields are the coefficients of z'w, z'm, w'w and w'm."""

    boundary: BayesBoundary
    bayes_error: Float[Array, ""]
    linear: tuple[Array, Array]
    quadratic: tuple[Array, Array]

    @classmethod
    def from_setting(cls, setting: Setting) -> Self:
        e0, e1 = (root * lax.rsqrt(n) for root, n in zip(setting.roots, setting.sizes, strict=True))
        w, m, z = jnp.hstack([-e0, e1]), jnp.hstack([e0, e1]) / 2, setting.difference
        quadratic = _pack_coefficients(w.T @ w), _pack_coefficients(w.T @ m)
        return cls(setting.boundary, setting.boundary.bayes_error, (z @ w, z @ m), quadratic)

    @staticmethod
    def expand(normals: Array) -> tuple[Array, Array]:
        return normals, _compute_pair_products(normals, normals)

    def evaluate(self, draws: tuple[Array, Array]) -> tuple[Pairs, Pairs]:
        normals, products = draws
        zw, zm = (row @ normals for row in self.linear)
        ww, wm = (row @ products for row in self.quadratic)
        return _evaluate_pair(self.boundary, self.bayes_error, zw, zm, ww, wm)


class EstimatedCovariance(EstimatedRule):
    """Complete rows and their pooled covariance."""

    lda: OrdinaryLda

    @classmethod
    def from_setting(cls, setting: Setting) -> Self:
        return cls(OrdinaryLda(setting.boundary, *setting.sizes, len(setting.difference)))

    @staticmethod
    def n_normals(n_features: int) -> int:
        return 4 + 2 * (n_features - 1)

    @staticmethod
    def expand(normals: Array) -> LdaDraws:
        along, midpoint, length, tilt_size = normals[:4]
        across, tilts = jnp.split(normals[4:], 2)
        squares = (across**2).sum(axis=0), (tilts[1:] ** 2).sum(axis=0)
        return LdaDraws(along, midpoint, length, tilt_size, tilts[:1].sum(axis=0), *squares)

    def evaluate(self, draws: LdaDraws) -> tuple[Pairs, Pairs]:
        first, second = map(self.lda.compute_weighted_excess, (draws, draws.mirror()))
        return (first + second) / 2, self.lda.compute_squared_misalignment(draws)


def _evaluate_pair(
    boundary: BayesBoundary, bayes_error: Array, zw: Pairs, zm: Pairs, ww: Pairs, wm: Pairs
) -> tuple[Pairs, Pairs]:
    """From the inner products of the true difference z, its error w, and the midpoint's error m."""
    zz = boundary.squared_distance

    def compute_error(sign: int) -> Pairs:
        inverse_length = compute_rsqrt(
            jnp.maximum(zz + ww + 2 * sign * zw, get_square_tolerance(zz))
        )
        score0 = boundary.log_odds - zz / 2 - wm - sign * (zw / 2 + zm)
        return boundary.error(score0 * inverse_length, (zz + sign * zw) * inverse_length)

    inverse_distance = 1 / boundary.distance
    misalignment = boundary.compute_squared_misalignment(
        ww - (zw * inverse_distance) ** 2, zw * inverse_distance, zm * inverse_distance
    )
    return (compute_error(1) + compute_error(-1)) / 2 - bayes_error, misalignment


def _compute_pair_products(left: Array, right: Array) -> Array:
    rows, columns = np.triu_indices(len(left))
    return left[rows] * right[columns]


def _pack_coefficients(matrix: Array) -> Array:
    """The coefficients of `_compute_pair_products` in the quadratic form of `matrix`."""
    rows, columns = np.triu_indices(len(matrix))
    return (matrix + matrix.T)[rows, columns] * np.where(rows == columns, 0.5, 1).astype(
        matrix.dtype
    )
