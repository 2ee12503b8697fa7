"""Hash-based random numbers for initialization. Simulations use Threefry instead."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray


def draw_uniforms(
    key: PRNGKeyArray, stream: ArrayLike, shape: tuple[int, ...], dtype: np.dtype
) -> Float[Array, "..."]:
    """Numbers in [0, 1) from a hash of the key, the stream and the position.

    The hash fuses with its consumer, where each `jax.random` call compiles a dozen CPU kernels.
    The numbers have 24 bits, so they are the same in both precisions.
    """
    words = jax.random.key_data(key)
    state = _mix_bits(_mix_bits(words[-1] + _mix_bits(words[0])) + jnp.asarray(stream, np.uint32))
    bits = _mix_bits(_mix_bits(lax.iota(np.uint32, math.prod(shape))) ^ state)
    return ((bits >> 8).astype(dtype) * 2.0**-24).reshape(shape)


@jax.jit
def _mix_bits(bits: Array) -> Array:
    """MurmurHash3's finaliser, after an offset that moves its fixed point off zero."""
    bits += np.uint32(0x9E3779B9)
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
