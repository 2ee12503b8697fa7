"""The numbers of `jax.random`, from a Threefry-2x32 block cipher that XLA fuses into one loop.

On a CPU, JAX runs the 20 rounds as a loop over whole arrays, which is three times slower and
compiles a dozen kernels. The cipher is that of Salmon et al. (2011), "Parallel random numbers:
as easy as 1, 2, 3".
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, UInt32

from jaxdiscrim._execution.blocks import materialize_array

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_KEY_PARITY = np.uint32(0x1BD11BDA)
_MIN_UNIFORM = np.nextafter(np.float32(-1), np.float32(0))
_BITS_OF_ONE = np.float32(1).view(np.uint32)


def fold_in(key: PRNGKeyArray, index: UInt32[Array, ""]) -> PRNGKeyArray:
    """`jax.random.fold_in` for a threefry key."""
    words = materialize_array(_encrypt_counters(key, np.uint32(0), index))
    return jax.random.wrap_key_data(jnp.stack(words), impl=jax.random.key_impl(key))


def draw_normals(
    key: PRNGKeyArray, shape: tuple[int, ...], first_row: ArrayLike = 0
) -> Float[Array, "..."]:
    """The rows of `jax.random.normal` from `first_row` on, for a threefry key.

    They are float32, so that a key gives the same numbers in both precisions.
    """
    row, row_size = jnp.asarray(first_row, np.uint32), np.uint32(math.prod(shape[1:]))
    low = row * row_size + lax.iota(np.uint32, math.prod(shape))
    high = lax.mulhi(row, row_size) + (low < row * row_size)
    bits = lax.bitwise_xor(*_encrypt_counters(key, high, low))
    fraction = lax.bitcast_convert_type((bits >> 9) | _BITS_OF_ONE, np.float32) - 1
    # Without the barriers, XLA repeats the cipher in every consumer and stops vectorising.
    uniform = materialize_array(2 * fraction + _MIN_UNIFORM)
    return materialize_array(2**0.5 * lax.erf_inv(uniform)).reshape(shape)


@jax.jit
def _encrypt_counters(key: PRNGKeyArray, high: Array, low: Array) -> tuple[Array, Array]:
    """The two output words for each 64-bit counter."""
    first, second = jax.random.key_data(key)
    subkeys = first, second, first ^ second ^ _KEY_PARITY
    left, right = high + first, low + second
    for step in range(1, 6):
        for rotation in _ROTATIONS[(step - 1) % 2]:
            left += right
            right = ((right << rotation) | (right >> (32 - rotation))) ^ left
        left += subkeys[step % 3]
        right += subkeys[(step + 1) % 3] + np.uint32(step)
    return left, right
