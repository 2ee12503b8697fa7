import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxdiscrim._numerics.kernels.group_scatters import sum_by_masks, sum_by_tiles
from jaxdiscrim._numerics.kernels.segment_sums import GroupedRows

STRATEGIES = [jax.jit(strategy, static_argnums=(1, 2)) for strategy in (sum_by_masks, sum_by_tiles)]


@pytest.mark.parametrize("strategy", STRATEGIES, ids=["masks", "tiles"])
@pytest.mark.parametrize(("k", "has_binary_weights"), [(3, True), (40, False)])
@given(seed=st.integers(0, 2**32 - 1), concentration=st.sampled_from([0.05, 1, 100]))
def test_group_scatters_match_numpy(strategy, k, has_binary_weights, seed, concentration):
    # Small integers make the float32 sums exact. A low concentration leaves groups empty.
    random = np.random.default_rng(seed)
    labels = random.choice(k, 333, p=random.dirichlet([concentration] * k)).astype(np.int32)
    x, origins = (random.integers(-9, 9, (n, 2)).astype(np.float32) for n in (333, k))
    weights = random.integers(2 if has_binary_weights else 4, size=333).astype(np.float32)
    members, offsets = (labels == np.arange(k)[:, None]) * weights, x - origins[labels]
    second = np.einsum("kn,np,nq->kpq", members, offsets, offsets)
    sums = strategy(GroupedRows(x, labels, weights, origins), k, has_binary_weights)
    np.testing.assert_equal(jax.device_get(sums), (members.sum(axis=1), members @ offsets, second))
