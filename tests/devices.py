"""Devices that several test modules share."""

import jax
import pytest
from jax.sharding import AxisType

requires_gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="JAX finds no GPU")


def make_cpu_mesh(shape=(4,), names=("rows",), kind=AxisType.Explicit):
    """A mesh of the four CPU devices, which a machine with one GPU has too."""
    return jax.make_mesh(shape, names, (kind,) * len(shape), devices=jax.devices("cpu"))
