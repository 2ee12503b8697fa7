import jax
import numpy as np
import pytest

import jaxdiscrim as jd
from jaxdiscrim._planning.optimization.pilot import PilotDistance
from tests.planning.oracles import is_within_sampling_error, simulate_lda

PLAN = {"distance": 2.0, "n_features": 10, "excess": 0.01}


@pytest.mark.parametrize(
    ("options", "about"), [({}, 115), ({"known_covariance": True}, 60), ({"probability": 0.9}, 187)]
)
def test_sample_size_matches_simulated_fits(options, about):
    size = jd.sample_size(**PLAN, **options)
    assert size.n0 == size.n1 == pytest.approx(about, rel=0.02)
    errors = simulate_lda(2.0, 10, size.n0, size.n1, known="known_covariance" in options)
    assert is_within_sampling_error(size.error, errors) and is_within_sampling_error(
        size.probability, errors <= size.target
    )
    if "probability" in options:
        assert 0.9 <= size.probability < 0.905
    else:
        assert 0.0098 < size.error - size.bayes_error <= 0.01


def test_known_covariance_gives_the_minimum_size_by_the_exact_error():
    size = jd.sample_size(1.0, 10, error=0.3, prior1=0.3, ratio=0.5, known_covariance=True)
    n1 = np.array([size.n1 - 1, size.n1])
    smaller_size_error, expected_error = jd.exact_error(
        jd.Study(np.eye(10)[0], np.eye(10), None, 2 * n1, n1, 0.3)
    )
    assert size.n0 == 2 * size.n1 and smaller_size_error > 0.3 >= expected_error
    assert size.error == pytest.approx(expected_error, rel=1e-12)


@pytest.mark.parametrize("k", [1, 2, 12])
def test_sample_size_is_accurate_at_small_sizes(k):
    size = jd.sample_size(4.0, k, 0.1, prior1=0.7, ratio=2)
    assert size.n0 < 10
    errors = simulate_lda(4.0, k, size.n0, size.n1, 0.7, n_fits=20_000)
    assert is_within_sampling_error(size.error, errors) and is_within_sampling_error(
        size.probability, errors <= size.target
    )


def test_a_pilot_distance_is_unbiased():
    rng, y = np.random.default_rng(0), np.repeat(["a", "b"], [15, 25])
    pilots = rng.normal(size=(1500, 40, 10)) + 3 * np.outer(y == "b", np.eye(10)[0])
    distances = [PilotDistance.from_sample(jd.Sample(x, y)) for x in pilots]
    squares = np.array([distance.estimate_unbiased() ** 2 for distance in distances])
    low, high = np.transpose([distance.compute_interval() for distance in distances])
    assert is_within_sampling_error(0.025, low > 3) and is_within_sampling_error(0.025, high < 3)
    assert is_within_sampling_error(9, squares)
    size = jd.sample_size(pilot=(pilots[0] + 1e8, y), excess=0.01)
    assert size.distance**2 == pytest.approx(squares[0], rel=1e-6)
    assert size.n0 == jd.sample_size(size.distance, 10, 0.01).n0
    assert f"n0 = {size.n0}" in repr(size)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"excess": None, "error": 0.1}, "cannot be reached: the Bayes error"),
        ({"excess": 1e-13}, "cannot be reached within the limit"),
        ({"excess": 0}, "excess must be positive"),
        ({"error": 0.2}, "either `excess` or `error`"),
        ({"probability": 90}, "probability must be less than 1"),
        ({"distance": 0}, "distance must be positive"),
        ({"n_features": None}, "either `distance` and `n_features`"),
        (
            {"distance": None, "n_features": None, "pilot": ([1, 2, 3, 1, 2, 3], list("aaabbb"))},
            "no more than chance",
        ),
    ],
)
def test_sample_size_rejects_invalid_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        jd.sample_size(**{**PLAN, **change})


def test_sample_size_rejects_tracing():
    with pytest.raises(TypeError, match="cannot run under jit"):
        jax.jit(lambda: jd.sample_size(**PLAN))()
