"""NumPy arrays that XLA can read without a copy.

XLA shares a buffer only if it is 64-byte aligned, which NumPy allocations rarely are. It copies
any other buffer into newly allocated pages, six times slower than NumPy would.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

ALIGNMENT = 64
_MIN_ALIGNED_BYTES = 2**20  # Below this size, the cost of a copy is negligible.


def allocate_aligned(shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """`np.empty`, aligned to `ALIGNMENT` bytes if it is large."""
    n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    if n_bytes < _MIN_ALIGNED_BYTES:
        return np.empty(shape, dtype)
    buffer = np.empty(n_bytes + ALIGNMENT, np.uint8)
    return buffer[-buffer.ctypes.data % ALIGNMENT :][:n_bytes].view(dtype).reshape(shape)


def copy_aligned(array: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """`array.astype(dtype)`, aligned to `ALIGNMENT` bytes if `array` is large."""
    if array.nbytes < _MIN_ALIGNED_BYTES:
        return array.astype(dtype)
    copy = allocate_aligned(array.shape, dtype)
    copy[...] = array
    return copy


def align_buffer(leaf: Any) -> Any:
    """Return an aligned copy of a large unaligned or non-contiguous array, else `leaf` itself."""
    if not isinstance(leaf, np.ndarray) or leaf.nbytes < _MIN_ALIGNED_BYTES:
        return leaf
    is_aligned = leaf.flags.c_contiguous and leaf.ctypes.data % ALIGNMENT == 0
    return leaf if is_aligned else copy_aligned(leaf, leaf.dtype)
