import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.extend.random import threefry_2x32
from scipy import special, stats

import jaxdiscrim as jd
from jaxdiscrim._numerics.probability.threefry import draw_normals, fold_in

WORDS = st.integers(0, 2**32 - 1).map(np.uint32)
draw_compiled = jax.jit(draw_normals, static_argnums=1)
fold_compiled = jax.jit(fold_in)


@given(WORDS, WORDS, WORDS)
def test_keys_and_normals_equal_those_of_jax(first, second, index):
    key = jax.random.wrap_key_data(np.array([first, second]))
    assert fold_compiled(key, index) == jax.random.fold_in(key, index)
    expected = jax.random.normal(key, (50, 3))
    np.testing.assert_allclose(draw_compiled(key, (20, 3), 30), expected[30:], rtol=1e-6)


def test_counters_carry_into_their_high_word():
    key, first_row = jax.random.key(7), 2**33 // 5 - 1
    high, low = np.array(divmod(5 * first_row + np.arange(20), 2**32), np.uint32)
    assert set(high) == {1, 2}
    words = np.asarray(threefry_2x32(jax.random.key_data(key), np.stack([high, low])))
    expected = special.ndtri(((words[0] ^ words[1]) >> 9) / 2**23)
    np.testing.assert_allclose(draw_normals(key, (4, 5), first_row).ravel(), expected, atol=1e-4)


@pytest.mark.parametrize("fixed_sizes", [False, True])
def test_draw_in_several_blocks_transforms_the_normals_of_its_key(on_cpu, fixed_sizes):
    rng, n, p, priors = np.random.default_rng(0), 2001, 30, np.arange(1, 21) / 210
    means, factors = rng.normal(size=(20, p)), np.tril(rng.random((20, p, p))) / p + np.eye(p)
    model = jd.GaussianMixture(means, factors @ factors.mT, priors=priors)
    sample = model.draw(3, n, fixed_sizes=fixed_sizes)
    normals = np.asarray(jax.random.normal(jax.random.key(3), (n, p + 1)), float)
    levels = (np.arange(n) + 0.5) / n if fixed_sizes else stats.norm.sf(normals[:, 0])
    codes = np.searchsorted(priors.cumsum(), levels)
    np.testing.assert_array_equal(sample.y, codes)
    expected = means[codes] + np.matvec(factors[codes], normals[:, 1:])
    np.testing.assert_allclose(sample.x, expected, atol=1e-5)


def test_draw_in_several_blocks_is_differentiable_and_batches(on_cpu):
    def sum_squares(scale, key):
        model = jd.GaussianMixture(np.zeros((20, 30), np.float32), scale * jnp.eye(30))
        return (model.draw(key, 1000).x ** 2).sum()

    keys = jax.random.split(jax.random.key(0))
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(sum_squares), (None, 0)))(2.0, keys)
    expected = [(jax.random.normal(key, (1000, 31))[:, 1:] ** 2).sum() for key in keys]
    np.testing.assert_allclose([values / 2, slopes], [expected, expected], rtol=1e-4)
