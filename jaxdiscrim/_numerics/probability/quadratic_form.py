"""The probability that a quadratic function of normal variables is positive.

It is the integral of exp(psi(t)) / (2 pi i t) along any contour that crosses the real axis to the
right of 0, with psi the log moment function. On the usual straight line the integrand oscillates
and may decay as slowly as 1/t^2. This contour goes through the saddle point and bends towards where
the integrand decays; its node spacing grows exponentially.
"""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Complex, Float, Int

from jaxdiscrim._core.pytree import Pytree

Nodes = Complex[Array, " nodes"]

_BEND = np.pi / 12
_SPACING = 0.05
_NODES_PER_BLOCK = 32
_BLOCKS_PER_BYTE = 2.5  # 640 nodes in float64; 320 in float32, where t^4 must stay in range.
_BISECTION_COUNT = 48
_MAX_SADDLE = 1e8


class QuadraticForm(Pytree):
    """A random variable with log moment function

        psi(t) = drift t + sum_i [t^2 (variance_i - skew_i t) / Delta_i - log Delta_i] / 2,

    where Delta_i = 1 - trace_i t - spread_i t^2. Term i represents two eigenvalues of opposite
    signs, with sum `trace` and product `-spread`.
    """

    drift: Float[Array, ""]
    trace: Float[Array, " k"]
    spread: Float[Array, " k"]
    variance: Float[Array, " k"]
    skew: Float[Array, " k"]

    def compute_log_moment(self, t: Float[Array, ""]) -> Float[Array, ""]:
        delta = 1 - t * (self.trace + t * self.spread)
        terms = t**2 * (self.variance - t * self.skew) / delta - jnp.log(delta)
        return self.drift * t + terms.sum() / 2

    def moment(self, t: Nodes) -> Nodes:
        """exp(psi(t)). Complex logarithms are slow, so the roots' phases are multiplied instead."""

        def accumulate_term(
            state: tuple[Nodes, Nodes], term: tuple[Array, ...]
        ) -> tuple[tuple, None]:
            (exponent, phase), (trace, spread, variance, skew) = state, term
            delta = 1 - t * (trace + t * spread)
            squared_modulus = delta.real**2 + delta.imag**2
            inverse_modulus = lax.rsqrt(squared_modulus)
            unit_phase = delta.conj() * inverse_modulus
            # On the contour, the angle of delta is bounded away from pi.
            phase *= (1 + unit_phase) * lax.rsqrt(2 + 2 * unit_phase.real)
            exponent += t * (variance - t * skew) * (t * unit_phase * inverse_modulus) / 2
            return (exponent - jnp.log(squared_modulus) / 4, phase), None

        terms = self.trace, self.spread, self.variance, self.skew
        (exponent, phase), _ = lax.scan(accumulate_term, (self.drift * t, jnp.ones_like(t)), terms)
        return jnp.exp(exponent) * phase

    def saddle(self) -> Float[Array, ""]:
        """The minimizer of the convex function psi(t) - log t, below the first pole."""

        def bisect_interval(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bounds
            t = jnp.sqrt(low) * jnp.sqrt(high)
            is_above_saddle = t * jax.grad(self.compute_log_moment)(t) > 1
            return jnp.where(is_above_saddle, low, t), jnp.where(is_above_saddle, t, high)

        largest = ((self.trace + jnp.sqrt(self.trace**2 + 4 * self.spread)) / 2).max()
        pole = 1 / jnp.maximum(largest, 1 / _MAX_SADDLE)
        low, _ = lax.fori_loop(
            0, _BISECTION_COUNT, bisect_interval, (pole / _MAX_SADDLE**3, 0.9999 * pole)
        )
        return low


class Contour(Pytree):
    """The path t(x) = saddle + width (i cos(bend) sinh x - side sin(bend) (cosh x - 1)), x > 0."""

    form: QuadraticForm
    saddle: Float[Array, ""]
    width: Float[Array, ""]
    side: Float[Array, ""]

    @classmethod
    def from_saddle(cls, form: QuadraticForm, apex: Float[Array, ""]) -> Self:
        """`apex` is the form's stationary value, which determines the side that decays."""
        saddle = form.saddle()
        width = lax.rsqrt(jax.grad(jax.grad(form.compute_log_moment))(saddle) + 1 / saddle**2)
        return cls(form, saddle, width, jnp.where(apex >= 0, 1, -1).astype(width.dtype))

    def integrate(self) -> tuple[Float[Array, ""], Int[Array, ""]]:
        """The probability, and the number of node blocks until the terms are negligible."""
        tolerance = float(jnp.finfo(self.width.dtype).eps) ** 1.1

        def is_unfinished(state: tuple[Array, Array, Array]) -> Array:
            total, block, last_term = state
            return (block < self._n_blocks) & (last_term > tolerance * abs(total))

        def add_block(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            total, block, _ = state
            _, terms = self._compute_terms(block)
            return total + terms.imag.sum(), block + 1, abs(terms[-1].real) + abs(terms[-1].imag)

        start = jnp.zeros_like(self.width), jnp.int32(0), jnp.ones_like(self.width)
        total, n_blocks, _ = lax.while_loop(is_unfinished, add_block, start)
        return total, n_blocks

    def integrate_reweighted(
        self, ratio: Callable[[Nodes], Nodes], n_blocks: Array
    ) -> Float[Array, ""]:
        """The probability for a nearby form, from its moment function's `ratio` to `form`'s."""

        @jax.checkpoint
        def sum_block(block: Array) -> Array:
            t, terms = self._compute_terms(jnp.minimum(block, n_blocks - 1))
            return jnp.where(block < n_blocks, (terms * ratio(t)).imag.sum(), 0)

        return lax.map(sum_block, jnp.arange(self._n_blocks, dtype=jnp.int32)).sum()

    @property
    def _n_blocks(self) -> int:
        return int(_BLOCKS_PER_BYTE * self.width.dtype.itemsize)

    def _compute_terms(self, block: Array) -> tuple[Nodes, Nodes]:
        x = _SPACING * (np.arange(self._n_blocks * _NODES_PER_BLOCK) + 0.5)
        table = np.array([np.cosh(x) - 1, np.sinh(x)]).reshape(2, self._n_blocks, -1)
        cosh_minus_one, sinh = jnp.asarray(table, self.width.dtype)[:, block]
        real_scale, imaginary_scale = (
            -self.width * self.side * float(np.sin(_BEND)),
            self.width * float(np.cos(_BEND)),
        )
        t = lax.complex(self.saddle + real_scale * cosh_minus_one, imaginary_scale * sinh)
        path_derivative = lax.complex(real_scale * sinh, imaginary_scale * (cosh_minus_one + 1))
        return t, self.form.moment(t) * path_derivative * t.conj() * (
            _SPACING / np.pi / (t * t.conj()).real
        )
