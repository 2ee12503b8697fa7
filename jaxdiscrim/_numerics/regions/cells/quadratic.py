"""Several quadratic cells, along rays from the mean of a standard normal vector z.

With y = (1, z), cell j has the cost y' forms[j] y, and points of positive cost are trimmed. Along a
ray the costs are parabolas, so the cells are intervals. In the plane the rays are also grouped
between the angles of tangents and corners, which makes every derivative exact.
"""

import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxdiscrim._core.status import mask_failed_result
from jaxdiscrim._numerics.linalg.factorizations import eigh
from jaxdiscrim._numerics.probability import polar
from jaxdiscrim._numerics.probability.quadrature import make_legendre_rule

MAX_FEATURES = 20
MAX_CELLS = 8
_ANGLE_GRID = np.linspace(0, np.pi, 385) + 0.1234
_ANGLE_PANEL_COUNT, _ANGLE_NODE_COUNT = 6, 16
_MIN_RAY_COUNT, _MIN_AXIAL_COUNT = 2**12, 2**6
_MIXTURE_GRID_POINT_COUNT = 24
_COARSE_NODE_COUNT = 4  # Per radial panel, where the directions limit the accuracy.


def is_exact(n_features: int, is_soft: bool) -> bool:
    """Whether the integrals and all their derivatives avoid quasi-Monte Carlo."""
    return n_features <= (1 if is_soft else 2)


def integrate_quadratic_cells(
    forms: Float[Array, "k q q"], power: int, is_soft: bool, degree: int = 5
) -> tuple[Float[Array, "k q q"], Float[Array, " k"]]:
    """E[y y' w] and E[cost w] in each cell, where w is the membership times (-cost)^power.

    Args:
        forms: The costs minus the threshold.
        power: The exponent of the weight.
        is_soft: Whether the cells are the components of a mixture with densities exp(-cost / 2).
        degree: That of the polynomials which are integrated exactly around the cells' axes.
    """
    p, dtype = forms.shape[1] - 1, forms.dtype

    def compute_boundary_levels(z: Array) -> Array:
        y = jnp.append(1, z)
        costs = jnp.append(lax.stop_gradient(forms) @ y @ y, 0)
        return costs - costs[costs.argmin()]

    origin = polar.choose_origin(compute_boundary_levels, p, dtype)
    shift = jnp.eye(p + 1, dtype=dtype).at[1:, 0].set(origin)
    forms = shift.T @ forms @ shift
    directions, weights = _choose_directions(forms, is_soft, degree)
    integrate_ray: Callable[..., Array] = functools.partial(_integrate_ray, power, is_soft)
    if p > 2:
        integrate_ray = functools.partial(_contract_jacobian, integrate_ray)
    parabolas = _restrict_to_rays(forms, directions)
    sums = jax.vmap(integrate_ray, (0, None, 0))(parabolas, origin, directions)
    mass, first, second, cost = jnp.moveaxis(sums, 0, -1) * weights
    first_row = jnp.c_[mass.sum(axis=1), first @ directions]
    second = directions.T * second[:, None] @ directions
    rows = jnp.concatenate([first_row[:, 1:, None], second], axis=2)
    return shift @ jnp.concatenate([first_row[:, None], rows], axis=1) @ shift.T, cost.sum(axis=1)


def _restrict_to_rays(
    forms: Float[Array, "k q q"], directions: Float[Array, "n p"]
) -> Float[Array, "n 3 k"]:
    """The coefficients of 1, t and t^2 in each cost along each ray."""
    linear = 2 * directions @ forms[:, 0, 1:].T
    square = ((directions @ forms[:, 1:, 1:]) * directions).sum(axis=2).T
    return jnp.stack([jnp.broadcast_to(forms[:, 0, 0], linear.shape), linear, square], axis=1)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _contract_jacobian(function: Callable[..., Array], point: Array, *constants: Array) -> Array:
    """`function(point, *constants)`, whose many tangents in `point` each cost only a product."""
    return function(point, *constants)


@_contract_jacobian.defjvp
def _(function: Callable[..., Array], primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    jacobian, value = jax.jacfwd(lambda *a: (function(*a),) * 2, has_aux=True)(*primals)
    return value, jnp.tensordot(jacobian, tangents[0], tangents[0].ndim)


def _integrate_ray(
    power: int, is_soft: bool, parabolas: Float[Array, "3 k"], origin: Array, direction: Array
) -> Float[Array, "4 k"]:
    """The integrals of 1, t, t^2 and the cost over each cell's part of a ray."""
    k, max_radius = parabolas.shape[1], polar.get_max_radius(len(origin))

    def compute_costs(t: Array) -> Array:
        return parabolas[0] + t[..., None] * (parabolas[1] + t[..., None] * parabolas[2])

    def compute_mixture_cost(t: Array) -> Array:
        return -2 * jax.nn.logsumexp(-compute_costs(t) / 2, axis=-1, keepdims=True)

    if is_soft:
        # A thin interval of high density contains the vertex of a parabola.
        vertices = jnp.clip(-parabolas[1] / parabolas[2] / 2, 0, max_radius)
        steps = np.linspace(0, max_radius, _MIXTURE_GRID_POINT_COUNT, dtype=origin.dtype)
        grid = jnp.sort(jnp.concatenate([vertices, steps]))
        breakpoints, _ = polar.find_sign_changes(compute_mixture_cost, grid, 2 * k)
        # The memberships change fastest where two costs cross.
        crossings = lax.stop_gradient(_find_envelope_roots(parabolas, max_radius))
        breakpoints = jnp.concatenate([breakpoints, crossings])
    else:
        breakpoints = _find_envelope_roots(jnp.pad(parabolas, ((0, 0), (0, 1))), max_radius)
    node_count = polar.RADIAL_NODE_COUNT if len(origin) <= 2 else _COARSE_NODE_COUNT
    t, weights = polar.make_radial_rule(breakpoints, origin, direction, node_count)
    costs = compute_costs(t)
    if is_soft:
        members, costs = jax.nn.softmax(-costs / 2, axis=1), compute_mixture_cost(t)
    else:
        members = (costs.argmin(axis=1)[:, None] == np.arange(k)).astype(t.dtype)
    members *= (costs <= 0) * (-costs) ** power
    return jnp.vstack(
        [jnp.stack([weights, weights * t, weights * t * t]) @ members, weights @ (members * costs)]
    )


def _find_envelope_roots(parabolas: Float[Array, "3 m"], max_radius: float) -> Float[Array, " r"]:
    """Where the lowest parabola changes, at most 2 (m - 1) times, padded with `max_radius`."""
    m = parabolas.shape[1]
    first, second = np.triu_indices(m, 1)
    c, b, a = parabolas[:, first] - parabolas[:, second]
    discriminant = b * b - 4 * a * c
    is_real = discriminant > 0
    half = -(b + jnp.where(b < 0, -1, 1) * jnp.sqrt(jnp.where(is_real, discriminant, 1))) / 2
    numerators, denominators = jnp.stack([c, half]), jnp.stack([half, a])
    is_root = is_real & (abs(numerators) < max_radius * abs(denominators))
    roots = numerators / jnp.where(is_root, denominators, 1)
    costs = parabolas[0] + roots[..., None] * (parabolas[1] + roots[..., None] * parabolas[2])
    lowest = costs.argmin(axis=-1)
    is_root &= (roots > 0) & ((lowest == first) | (lowest == second))
    return jnp.sort(jnp.where(is_root, roots, max_radius).ravel())[: 2 * (m - 1)]


def _choose_directions(
    forms: Float[Array, "k q q"], is_soft: bool, degree: int
) -> tuple[Float[Array, "n p"], Float[Array, " n"]]:
    k, p = len(forms), forms.shape[1] - 1
    if p == 2 and not is_soft:
        return _make_angle_rule(forms)
    n_axes = k - 1 if degree == 5 else k
    if p < n_axes + 3:
        rule = polar.make_direction_rule(p, _MIN_RAY_COUNT // (4 if p == 2 else 1))
        return jnp.asarray(rule[0], forms.dtype), jnp.asarray(rule[1], forms.dtype)
    design_size = 2 * (p - n_axes) ** (2 if degree == 5 else 1)
    count = max(_MIN_AXIAL_COUNT * min(n_axes, 4) ** 2, _MIN_RAY_COUNT // design_size)
    nodes, weights = polar.make_axial_rule(p, n_axes, 1 << (count - 1).bit_length(), degree)
    # The axes span the centres. The ramp orders the other eigenvectors, which would be arbitrary.
    slopes = lax.stop_gradient(forms[:, 0, 1:])
    gram = slopes.T @ slopes
    ramp = np.diag(np.linspace(0, 1e-4, p, dtype=forms.dtype))
    axes = eigh(-gram / jnp.maximum(gram.trace(), 1e-30) - ramp)[1]
    axes *= jnp.where(np.cos(np.arange(p), dtype=forms.dtype) @ axes < 0, -1, 1)
    return nodes.astype(forms.dtype) @ axes.T, jnp.asarray(weights, forms.dtype)


def _make_angle_rule(forms: Float[Array, "k 3 3"]) -> tuple[Float[Array, "n 2"], Array]:
    """Gauss-Legendre between the lines that touch a boundary, or pass through a corner."""
    m, dtype = len(forms) + 1, forms.dtype
    forms = jnp.pad(forms, ((0, 1), (0, 0), (0, 0)))
    first, second = np.triu_indices(m, 1)
    triples = np.array(list(itertools.combinations(range(m), 3)))

    scale, squares = lax.stop_gradient((abs(forms).max(), forms[triples, 1:, 1:]))
    # The resultant of two straight boundaries vanishes everywhere.
    curvatures, sizes = (
        abs(part).max(axis=(1, 2, 3)) for part in (squares - squares[:, :1], squares)
    )
    is_straight = curvatures <= jnp.finfo(dtype).eps ** 0.5 * sizes

    def compute_levels(angle: Array) -> Array:
        (parabolas,) = _restrict_to_rays(forms, _make_unit_vectors(angle[None]))
        c, b, a = parabolas[:, first] - parabolas[:, second]
        left, right = (parabolas[:, triples[:, 0]] - parabolas[:, triples[:, i]] for i in (1, 2))
        cross = jnp.cross(left / scale, right / scale, axis=0)
        resultants = jnp.where(is_straight, cross[2], cross[1] ** 2 - cross[0] * cross[2])
        # A straight boundary has no tangent, but its root diverges where b vanishes.
        return jnp.concatenate([b * b - 4 * a * c, b, resultants])

    max_count = 3 * len(first) + 4 * len(triples)
    grid = jnp.asarray(_ANGLE_GRID, dtype)
    angles, is_complete = polar.find_sign_changes(compute_levels, grid, max_count)
    fixed_edges = np.linspace(_ANGLE_GRID[0], _ANGLE_GRID[-1], _ANGLE_PANEL_COUNT + 1, dtype=dtype)
    edges = jnp.sort(jnp.concatenate([angles, fixed_edges]))
    # This substitution removes the square-root singularity at a tangent.
    u, weights = make_legendre_rule(
        jnp.zeros((), dtype), jnp.full((), np.pi, dtype), _ANGLE_NODE_COUNT
    )
    halves = jnp.diff(edges)[:, None] / 2
    directions = _make_unit_vectors((edges[:-1, None] + halves * (1 - jnp.cos(u))).ravel())
    weights = (halves * jnp.sin(u) * weights).ravel() / (2 * np.pi)
    return jnp.r_[directions, -directions], mask_failed_result(jnp.tile(weights, 2), is_complete)


def _make_unit_vectors(angles: Float[Array, " n"]) -> Float[Array, "n 2"]:
    return jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=1)
