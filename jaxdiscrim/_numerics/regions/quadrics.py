"""The standard normal mass where some quadratic, c + b . z + z' A z, is positive."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Complex, Float

from jaxdiscrim._execution.custom_jvp import attach_surrogate_derivatives
from jaxdiscrim._numerics.linalg.factorizations import eigh, invert_matrix
from jaxdiscrim._numerics.probability.normal import (
    MAX_DEVIATIONS,
    compute_normal_tail,
)
from jaxdiscrim._numerics.regions.polytopes import break_ties
from jaxdiscrim._numerics.regions.slice_quadrature import FRAME, integrate_slices

_STEP = 0.08
_RADII = np.exp(np.arange(-24, 32, _STEP))
_ANGLES = np.array([3, 5]) * np.pi / 8
_NEGLIGIBLE = -70.0  # A log modulus below which terms are negligible for derivatives too.


class Quadrics(NamedTuple):
    """The coefficients c, b and symmetric A of m quadratics."""

    constant: Float[Array, "*m"]
    linear: Float[Array, "*m p"]
    square: Float[Array, "*m p p"]


def integrate_outside_on_line(quadrics: Quadrics) -> Float[Array, ""]:
    """For p = 1, in closed form."""
    c, b, a = _rescale_quadrics(quadrics)
    return _integrate_between_roots(c, b[:, 0], a[:, 0, 0])


def integrate_outside_in_plane(quadrics: Quadrics) -> Float[Array, ""]:
    """For p = 2, to 1e-7. Its derivatives are not accurate."""
    c, b, a = _rescale_quadrics(quadrics)
    frame = FRAME.astype(c.dtype)
    (b_along, b_across), a = (b @ frame).T, frame.T @ a @ frame
    a_along, a_mixed, a_across = a[:, 0, 0], a[:, 0, 1], a[:, 1, 1]

    def compute_slice_mass(v: Array) -> Array:
        return _integrate_between_roots(
            c + v * (b_across + v * a_across), b_along + 2 * v * a_mixed, a_along
        )

    # The slice through the centre of an ellipse meets it, however small it is.
    centres = (a_mixed * b_along - a_along * b_across) / (2 * (a_along * a_across - a_mixed**2))
    return integrate_slices(compute_slice_mass, jnp.nan_to_num(centres))


def integrate_outside_quadric(quadric: Quadrics) -> Float[Array, ""]:
    """For one quadratic Q in any dimension, to 1e-7, by inverting M(s) = E exp(s Q).

    Along a ray at the angle t, P(Q > 0) = (t + int Im M(s) d log |s|) / pi. On the imaginary axis
    M oscillates and decays slowly; tilted to the correct side, it decays exponentially.
    `Contour` would diverge on some nearly flat quadrics, whose correct side it cannot predict.
    """
    c, b, a = lax.stop_gradient(quadric)
    eigenvalues, axes = eigh(a)
    size = jnp.sqrt((c + eigenvalues.sum()) ** 2 + b @ b + 2 * eigenvalues @ eigenvalues)
    rays = (np.exp(1j * _ANGLES)[:, None] * _RADII).astype(jnp.result_type(c, 1j))
    rays /= jnp.where(size > 0, size, 1)
    s = rays[..., None]
    pivots = 1 - 2 * s * eigenvalues
    logs = rays * c + (s * (b @ axes) ** 2 * (s / pivots) - jnp.log(pivots)).sum(axis=-1) / 2

    # Beyond its minimum modulus M can grow again, from an eigenvalue that is nearly zero.
    moduli = jnp.maximum(jnp.nan_to_num(logs.real, nan=jnp.inf), _NEGLIGIBLE)
    is_kept = np.arange(len(_RADII)) <= moduli.argmin(axis=1, keepdims=True)
    terms = jnp.where(is_kept, jnp.exp(logs).imag, 0)
    roughness = abs(terms[:, ::2].sum(axis=1) - terms[:, 1::2].sum(axis=1))
    ray = jnp.nan_to_num(roughness + jnp.exp(moduli.min(axis=1)), nan=jnp.inf).argmin()

    points, logs = jnp.where(is_kept, rays, 0)[ray], jnp.where(is_kept, logs, 0)[ray]
    logs = attach_surrogate_derivatives(_compute_log_mgf, logs, points, quadric)
    angle = jnp.asarray(_ANGLES, c.dtype)[ray]
    return jnp.clip((angle + _STEP * jnp.exp(logs).imag.sum()) / np.pi, 0, 1)


@functools.partial(jax.vmap, in_axes=(0, None))
def _compute_log_mgf(s: Complex[Array, ""], quadric: Quadrics) -> Complex[Array, ""]:
    """Up to a constant. Eigenvectors would have no derivatives at repeated eigenvalues."""
    c, b, a = quadric
    inverse, log_determinant = invert_matrix(jnp.eye(len(b), dtype=a.dtype) - 2 * s * a)
    return s * c + (s * b @ inverse @ (s * b) - log_determinant) / 2


def _rescale_quadrics(quadrics: Quadrics) -> Quadrics:
    c, b, a = quadrics
    size = lax.stop_gradient(abs(c) + abs(b).sum(axis=1) + abs(a).sum(axis=(1, 2)))
    return Quadrics(break_ties(c / size), b / size[:, None], a / size[:, None, None])


def _integrate_between_roots(
    c: Float[Array, " m"], b: Float[Array, " m"], a: Float[Array, " m"]
) -> Array:
    """Starting at zero, each root at which membership changes adds or subtracts its tail mass."""
    discriminant = b * b - 4 * a * c
    is_real = discriminant > 0
    half = -(b + jnp.where(b < 0, -1, 1) * jnp.sqrt(jnp.where(is_real, discriminant, 1))) / 2
    numerators, denominators = jnp.stack([c, half]), jnp.stack([half, a])
    has_root = is_real & (abs(numerators) < MAX_DEVIATIONS * abs(denominators))
    roots = jnp.where(has_root, numerators / jnp.where(has_root, denominators, 1), MAX_DEVIATIONS)
    points = roots[..., None]
    is_on_boundary = ((c + points * (b + points * a) <= 0) | np.eye(len(c), dtype=bool)).all(
        axis=-1
    )
    is_exit = jnp.stack([c <= 0, a > 0])
    # By the sign that the root has or would have, so a root at zero has the correct derivative.
    is_left = (jnp.stack([c <= 0, a < 0]) & (half > 0)) | (jnp.stack([c > 0, a > 0]) & (half < 0))
    tails = compute_normal_tail(jnp.where(is_left, -roots, roots)) * (has_root & is_on_boundary)
    return (c > 0).any() + jnp.where(is_exit, tails, -tails).sum()
