import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxdiscrim as jd
from jaxdiscrim._planning.study.grid import Grid, map_grid
from tests.planning.oracles import MU, SIGMA, get_reference, make_reference_study


def test_bayes_error_matches_the_reference():
    np.testing.assert_allclose(
        make_reference_study().bayes_error, get_reference("bayes"), rtol=1e-12
    )


def test_defaults_follow_a_replaced_sigma_and_survive_pickling():
    study = pickle.loads(pickle.dumps(jd.Study(MU, SIGMA).replace(sigma=np.eye(2), n0=[5, 6])))
    assert study.shape == (2,)
    assert (study.lam == np.eye(2)).all() and (study.lam1 == np.eye(2)).all()
    assert "given" not in repr(study)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sigma": [SIGMA, [[1, 1], [1, 1]]]}, "sigma is not positive definite at index 1"),
        ({"sigma": [[1, 0.5], [0.2, 1]]}, "sigma is not symmetric"),
        ({"sigma": np.eye(3)}, r"sigma must have shape \(..., 2, 2\)"),
        ({"lam": [[1, 2], [2, 1]]}, "lam is not positive semidefinite"),
        ({"lam1": [[np.nan, 0], [0, 1]]}, "lam1 must be finite"),
        ({"mu": [1, np.inf]}, "mu must be finite"),
        ({"n0": [3, 0]}, "n0 must be positive and finite, got 0.0 at index 1"),
        ({"prior1": 50}, "prior1 must be between 0 and 1"),
        ({"n0": [1, 2], "n1": [1, 2, 3]}, "must broadcast"),
        ({"n0": []}, "not empty"),
        ({"known_covariance": False, "lam": SIGMA}, "complete rows"),
        ({"known_covariance": False, "n0": 1, "n1": 2}, "at least 4"),
    ],
)
def test_study_rejects_invalid_values(change, message):
    with pytest.raises(ValueError, match=message):
        jd.Study(MU, SIGMA).replace(**change)


@pytest.mark.parametrize(
    "method",
    [jd.expansion_error, jd.exact_error, lambda study: jd.monte_carlo_error(study, 100).mean],
)
def test_traced_invalid_values_give_nan_only_in_their_own_setting(method):
    sigma, lam, n0, prior1 = (
        np.tile(SIGMA, (6, 1, 1)),
        np.tile(SIGMA, (6, 1, 1)),
        [20] * 6,
        [0.5] * 6,
    )
    sigma[1, 0, 1], sigma[2], lam[3], n0[4], prior1[5] = 0.1, 1, -SIGMA, -1, 2
    compute = jax.jit(jax.vmap(lambda s, lam, n0, p: method(jd.Study(MU, s, lam, n0, 20, p))))
    errors = compute(sigma, lam, np.array(n0), np.array(prior1))
    assert errors[0] == pytest.approx(0.07035, abs=1e-4)
    assert np.isnan(errors[1:]).all()


def test_exact_error_is_invariant_to_feature_units():
    study = make_reference_study()
    units = np.geomspace(1e-9, 1e9, study.n_features)
    squares = np.outer(units, units)
    scaled = study.replace(
        mu=study.mu * units, sigma=study.sigma * squares, lam=study.lam * squares
    )
    np.testing.assert_allclose(jd.exact_error(scaled), get_reference("exact"), rtol=1e-10)


def test_singular_float32_design_is_accepted_with_float64_arguments():
    vector = np.float32([0.3, 0.7])
    lam = np.outer(vector, vector) - np.float32(3e-8) * np.eye(2, dtype=np.float32)
    exact = jd.exact_error(jd.Study(MU, SIGMA, np.outer([0.3, 0.7], [0.3, 0.7])))
    assert jd.exact_error(jd.Study(MU, SIGMA, lam)) == pytest.approx(exact, abs=1e-6)


def test_named_features_take_the_order_of_sigma():
    sigma = pd.DataFrame(SIGMA, columns=["a", "b"])
    assert jd.Study(pd.Series({"b": 0, "a": 1}), sigma).mu.tolist() == [1, 0]
    with pytest.raises(ValueError, match=r"mu lacks the entries \['b'\]"):
        jd.Study(pd.Series({"c": 0, "a": 1}), sigma)


def scale_vector(setting):
    vector, number = setting
    return vector * number


@pytest.mark.parametrize("tile_size", [1, 4, 13, 1000])
def test_tiled_evaluation_equals_broadcasting(tile_size):
    rng = np.random.default_rng(0)
    vectors, numbers = rng.random((3, 1, 5, 2), np.float32), rng.random((7, 1), np.float32)
    result = map_grid(scale_vector, (vectors, numbers), (1, 0), tile_size)
    np.testing.assert_array_equal(result, vectors * numbers[..., None])


@given(st.lists(st.integers(1, 40), max_size=3), st.integers(1, 300))
def test_tiles_cover_the_grid_within_their_size(shape, tile_size):
    grid = Grid.cut(np.empty(shape), (0,), tile_size)
    assert grid.tile_size <= tile_size
    assert np.prod(shape) <= grid.n_tiles * grid.tile_size < 2 * np.prod(shape)


def test_a_million_settings_take_bounded_memory():
    def measure_scratch_bytes(n_sigmas):
        mu = jax.ShapeDtypeStruct((10**6, 8), np.float32)
        sigma = jax.ShapeDtypeStruct((n_sigmas, 8, 8), np.float32)
        compute = jax.jit(lambda mu, sigma: jd.expansion_error(jd.Study(mu, sigma)))
        return compute.lower(mu, sigma).compile().memory_analysis().temp_size_in_bytes

    matrices = 10**6 * 8 * 8 * 4
    assert measure_scratch_bytes(1) < matrices / 16
    assert measure_scratch_bytes(10**6) < matrices / 4


def test_kernels_lower_for_cuda():
    def compute_errors(study):
        return jd.exact_error(study), jd.expansion_error(study), jd.monte_carlo_error(study).mean

    study = jd.Study(MU, SIGMA, np.tile(SIGMA, (2000, 1, 1)))
    text = jax.export.export(jax.jit(compute_errors), platforms=["cuda"])(study).mlir_module()
    assert "callback" not in text
    assert all("HIGHEST" in line for line in text.splitlines() if "stablehlo.dot_general" in line)
