import gc

import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdiscrim._execution import compilation


def test_executables_for_old_shapes_are_released(monkeypatch):
    monkeypatch.setattr(compilation, "_MAX_CACHED_SHAPES", 2)
    double = compilation.jit(lambda x: 2 * x)

    def count_programs():
        gc.collect()
        return len(jax.extend.backend.get_backend().live_executables())

    before = count_programs()
    for n in range(1, 12):
        np.testing.assert_array_equal(double(np.ones(n, np.float32)), np.full(n, 2))
    assert count_programs() <= before + 2


@pytest.mark.skipif(not compilation.count_memory_maps(), reason="only Linux limits memory maps")
def test_programs_are_released_near_the_limit_on_memory_maps(monkeypatch):
    kernels = [
        compilation.jit(lambda x, power=power: jnp.cumsum(x**power)) for power in range(2, 6)
    ]
    for kernel in kernels[:3]:
        kernel(np.arange(100.0))
    map_count = compilation.count_memory_maps()
    monkeypatch.setattr(compilation, "_MAX_MEMORY_MAPS", 0)
    assert kernels[3](np.arange(100.0))[2] == 33
    assert compilation.count_memory_maps() < map_count
    assert kernels[0](np.arange(100.0))[2] == 5
