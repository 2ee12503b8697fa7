import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdiscrim._core.status import mask_failed_result
from jaxdiscrim._core.tracing import is_eager
from jaxdiscrim._data.validation import read_key
from jaxdiscrim._execution.precision import with_working_dtype


@with_working_dtype
@jax.jit
def add_offset(x, by):
    return x + by


def test_float64_is_kept_with_x64_off():
    result = add_offset(np.array([1e8]), 0.25)
    assert isinstance(result, np.ndarray)
    assert result[0] == 1e8 + 0.25
    assert not jax.config.jax_enable_x64


def test_arrays_and_not_scalars_determine_the_working_dtype():
    assert add_offset(np.float32([1]), np.float64(2)).dtype == np.float32
    assert add_offset(np.float32([1]), np.array([2.0])).dtype == np.float64
    with jax.enable_x64(True):
        assert add_offset(jnp.float32([1]), 2.0).dtype == np.float32


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, jax.jacrev, jax.jacfwd])
def test_is_eager_detects_a_transformation_from_a_closure(transform):
    observations = []

    def record_is_eager(x):
        observations.append((is_eager(), add_offset(np.array([1.0]), 2.0).dtype))
        return x

    transform(record_is_eager)(jnp.ones(2))
    assert observations == [(False, np.float32)]
    assert is_eager()


def test_mask_failed_result_propagates_nan_to_the_gradient():
    assert np.isnan(jax.grad(lambda x: mask_failed_result(x, False))(1.0))
    assert jax.grad(lambda x: mask_failed_result(x, True))(1.0) == 1


def test_read_key_gives_the_same_key_for_every_seed_type():
    expected = jax.random.key_data(jax.random.key(7))
    for key in (7, np.int64(7), jnp.int32(7), jax.random.PRNGKey(7), jax.random.key(7)):
        np.testing.assert_array_equal(jax.random.key_data(read_key(key)), expected)
    with pytest.raises(TypeError, match="key must be"):
        read_key(0.5)
