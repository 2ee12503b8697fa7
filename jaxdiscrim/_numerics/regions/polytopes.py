"""The standard normal mass outside a polytope, {z: normals @ z <= offsets}.

Value and derivatives both reduce to the masses of the faces, which are polytopes of one dimension
less. Nothing is inverted, so the constraints may be parallel, repeated, or more than the
dimensions.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxdiscrim._numerics.probability.normal import (
    MAX_DEVIATIONS,
    compute_normal_density,
    compute_normal_quantile,
    compute_normal_tail,
)
from jaxdiscrim._numerics.probability.sobol import generate_sobol_points

Normals = Float[Array, "m p"]
Offsets = Float[Array, " m"]

MAX_EXACT_DIMENSIONS = 3

_NEAR = 1e-10
_MAX_EXACT_FACES = 9  # In three dimensions, where the cost grows with their cube.
_NODE_COUNT = 80
_SOBOL_POINT_COUNT = 2**13


def compute_mass_outside(normals: Normals, offsets: Offsets) -> Float[Array, ""]:
    """P(some constraint fails), to 1e-9 in up to three dimensions, else by quasi-Monte Carlo.

    A constraint with a zero normal holds if its offset is not negative.
    """
    scale = lax.stop_gradient(abs(normals).max(axis=1))
    scale = jnp.where(scale > 0, scale, 1)
    normals, offsets = _normalize_constraints(normals / scale[:, None], offsets / scale)
    return _integrate_outside(normals, break_ties(offsets), min(normals.shape))


def break_ties(offsets: Offsets) -> Offsets:
    """Perturb `offsets` beyond rounding error, so no two boundaries coincide nor three meet."""
    if len(offsets) == 1:
        return offsets
    perturbations = float(jnp.finfo(offsets.dtype).eps) ** 0.75 * np.sin(
        2.4 * np.arange(len(offsets)) + 1
    )
    return offsets + perturbations.astype(offsets.dtype)


def _integrate_outside(normals: Normals, offsets: Offsets, rank: int) -> Array:
    """For unit normals that span at most `rank` dimensions."""
    if rank == 0:
        return (offsets < 0).any().astype(offsets.dtype)
    if len(offsets) == 1:
        return compute_normal_tail(offsets[0])
    return _integrate_outside_several(normals, offsets, rank)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _integrate_outside_several(normals: Normals, offsets: Offsets, rank: int) -> Array:
    if rank > MAX_EXACT_DIMENSIONS or (rank == 3 and len(offsets) > _MAX_EXACT_FACES):
        return _integrate_by_sobol(normals, offsets)
    return _integrate_face_cones(normals, offsets, rank)


@_integrate_outside_several.defjvp
def _differentiate_faces(
    rank: int, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple:
    """A face contributes its mass to the offset derivative, and its moment to the normal's."""
    (normals, offsets), (normal_tangents, offset_tangents) = primals, tangents
    faces = _project_onto_faces(normals, offsets)
    face_fluxes = offset_tangents * _compute_face_masses(*faces, rank - 1)
    if rank > 1:
        ridges = jax.vmap(
            lambda *face: _compute_face_masses(*_project_onto_faces(*face), rank - 2)
        )(*faces)
        moments = -((compute_normal_density(faces[1]) * ridges)[:, :, None] * faces[0]).sum(axis=1)
        face_fluxes -= (normal_tangents * moments).sum(axis=1)
    return _integrate_outside_several(normals, offsets, rank), -compute_normal_density(
        offsets
    ) @ face_fluxes


def _compute_face_masses(
    normals: Float[Array, "f m p"], offsets: Float[Array, "f m"], rank: int
) -> Array:
    return 1 - jax.vmap(functools.partial(_integrate_outside, rank=rank))(normals, offsets)


def _project_onto_faces(normals: Normals, offsets: Offsets) -> tuple[Array, Array]:
    """For each constraint, the others restricted to its plane, about its point nearest zero."""
    m = len(offsets)
    others = (np.arange(m)[:, None] + np.arange(1, m)) % m
    cosines = (normals[:, None] * normals[others]).sum(axis=-1)
    return _normalize_constraints(
        normals[others] - cosines[..., None] * normals[:, None],
        offsets[others] - cosines * offsets[:, None],
    )


def _normalize_constraints(normals: Array, offsets: Array) -> tuple[Array, Array]:
    """Unit normals. One that is only rounding error becomes zero, with its plane far away."""
    squares = (normals * normals).sum(axis=-1)
    is_degenerate = squares <= (8 * jnp.finfo(squares.dtype).eps) ** 2
    inverse_norms = jnp.where(is_degenerate, 0, lax.rsqrt(jnp.where(is_degenerate, 1, squares)))
    offsets = jnp.where(
        is_degenerate,
        jnp.where(offsets < 0, -MAX_DEVIATIONS, MAX_DEVIATIONS),
        offsets * inverse_norms,
    )
    return normals * inverse_norms[..., None], jnp.clip(offsets, -MAX_DEVIATIONS, MAX_DEVIATIONS)


def _integrate_face_cones(normals: Normals, offsets: Offsets, rank: int) -> Array:
    """Add or subtract the mass beyond each face within its cone from the origin.

    The cross-section of a cone at distance u is the face itself, scaled by u / |offset|.
    """
    face_normals, face_offsets = _project_onto_faces(normals, offsets)
    distances = jnp.maximum(abs(offsets), _NEAR)
    if rank == 1:
        cone_masses = compute_normal_tail(abs(offsets)) * _compute_face_masses(
            face_normals, face_offsets, 0
        )
    else:
        # Nodes spaced in log u resolve a face at any distance from the origin.
        spans = jnp.log1p(50 / distances**2) / 2

        def integrate_section(node: Array, weight: Array) -> Array:
            scale = jnp.exp(node * spans)
            scaled_offsets = jnp.clip(
                scale[:, None] * face_offsets, -MAX_DEVIATIONS, MAX_DEVIATIONS
            )
            lengths = weight * spans * scale * distances * compute_normal_density(scale * distances)
            return lengths * _compute_face_masses(face_normals, scaled_offsets, rank - 1)

        nodes, weights = np.polynomial.legendre.leggauss(_NODE_COUNT)
        rule = jnp.asarray((nodes + 1) / 2, offsets.dtype), jnp.asarray(weights / 2, offsets.dtype)
        section_masses = (
            jax.vmap(integrate_section)(*rule)
            if rank == 2
            else lax.map(lambda pair: integrate_section(*pair), rule)
        )
        cone_masses = section_masses.sum(axis=0)
    return (offsets < 0).any() + jnp.where(offsets < 0, -cone_masses, cone_masses).sum()


def _integrate_by_sobol(normals: Normals, offsets: Offsets) -> Array:
    """Genz's separation of variables, with the tightest constraints first.

    After a rotation constraint t involves only the first t + 1 variables, so it bounds the last of
    those given the others. Constraints beyond the dimension all bound the final variable.
    """
    order = jnp.argsort(offsets)
    slopes = jnp.linalg.qr(normals[order].T, mode="r")
    rank, m = slopes.shape
    eps = jnp.finfo(offsets.dtype).eps
    is_bounding = np.minimum(np.arange(m), rank - 1) == np.arange(rank)[:, None]

    def sample_variable(
        state: tuple[Array, Array], variable: tuple
    ) -> tuple[tuple[Array, Array], None]:
        (slack, mass), (slope, bounds, uniform) = state, variable
        limits = slack / jnp.where(abs(slope) < eps, eps, slope)[:, None]
        is_lower = (slope <= -eps)[:, None]
        lower = jnp.where(bounds[:, None] & is_lower, limits, -MAX_DEVIATIONS).max(axis=0)
        upper = jnp.where(bounds[:, None] & ~is_lower, limits, MAX_DEVIATIONS).min(axis=0)
        below = compute_normal_tail(-lower)
        width = jnp.maximum(compute_normal_tail(-upper) - below, 0)
        z = compute_normal_quantile(jnp.clip(below + uniform * width, eps / 2, 1 - eps / 2))
        return (slack - slope[:, None] * z, mass * width), None

    uniforms = generate_sobol_points(rank, _SOBOL_POINT_COUNT, offsets.dtype)
    start = (
        jnp.broadcast_to(offsets[order, None], (m, _SOBOL_POINT_COUNT)),
        jnp.ones_like(uniforms[0]),
    )
    return 1 - lax.scan(sample_variable, start, (slopes, is_bounding, uniforms))[0][1].mean()
