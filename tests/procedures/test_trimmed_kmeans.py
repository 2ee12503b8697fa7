import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import datasets
from sklearn.cluster import KMeans

import jaxdiscrim as jd
from tests.datasets import make_blobs

X, GROUPS = make_blobs()

# Data set, k, rows trimmed, and the median inertia of tclust 2.1.2's tkmeans at its defaults.
TKMEANS_CASES = [
    ("iris", 3, 15, 48.95948717948718),
    ("breast_cancer", 5, 57, 5827634.2563854335),
    ("diabetes", 6, 45, 4.04501038641301),
]


def compute_inertia(x, labels):
    return sum(((x[labels == j] - x[labels == j].mean(0)) ** 2).sum() for j in set(labels) - {-1})


@pytest.mark.parametrize(("name", "k", "n_trimmed", "reference"), TKMEANS_CASES)
def test_inertia_is_no_worse_than_r_tkmeans(name, k, n_trimmed, reference):
    x = getattr(datasets, f"load_{name}")().data
    for key in range(3):
        fit = jd.TrimmedKMeans(k, n_trimmed=n_trimmed).fit(x, key=key)
        assert (fit.labels < 0).sum() == n_trimmed
        assert fit.inertia == pytest.approx(compute_inertia(x, fit.labels), rel=1e-12)
        assert fit.inertia <= reference * (1 + 1e-9)


def test_fit_without_trimming_equals_k_means():
    fit, peer = jd.TrimmedKMeans(3, 0).fit(X), KMeans(3, n_init=20, tol=0, random_state=0).fit(X)
    assert fit.inertia == pytest.approx(peer.inertia_, rel=1e-12)
    assert fit.radius == np.inf
    assert fit.predict([[1e6, 1e6]]) >= 0


@given(st.lists(st.integers(-50, 50), min_size=10, max_size=10, unique=True), st.integers(0, 3))
def test_one_column_matches_brute_force(values, n_trimmed):
    x = np.sort(values).astype(float)
    best = min(
        np.var(x[a:b]) * (b - a) + np.var(x[c:d]) * (d - c)
        for a, b, c, d in itertools.combinations_with_replacement(range(11), 4)
        if a < b and c < d and b - a + d - c == 10 - n_trimmed
    )
    assert jd.TrimmedKMeans(2, n_trimmed=n_trimmed).fit(values).inertia == pytest.approx(best)


def test_a_row_on_its_centre_is_kept():
    fit = jd.TrimmedKMeans(2, 0.1).fit([1, 2, 2, 3, 11, 12, 12, 12, 13, 100])
    assert fit.centers.tolist() == [[2], [12]]
    assert (fit.inertia, fit.radius, fit.sizes.tolist()) == (4, 1, [4, 5])
    assert fit.predict([3, 3.01, 100]).tolist() == [0, -1, -1]
    assert fit.rule.predict([3, 3.01, 100]).tolist() == [0, 0, 1]
    assert fit.score([2, 4, 12, 12, 12, 12, 12, 12, 15, 50]) == -13
    assert "inertia 4" in repr(fit)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("n", "alpha", "count"), [(90, 0.3, 27), (100, 0.29, 29), (100, 0.07, 7)])
def test_trimmed_count_is_the_floor_of_alpha_times_n_in_exact_arithmetic(n, alpha, count, dtype):
    sample = jd.Sample(X[:n].astype(dtype))

    def get_trimmed_count(alpha):
        return jd.TrimmedKMeans(2, alpha).prepare(sample).n_trimmed

    assert (
        get_trimmed_count(alpha)
        == get_trimmed_count(dtype(alpha))
        == jax.jit(get_trimmed_count)(alpha)
        == count
    )


@pytest.mark.optimized
@pytest.mark.parametrize(("k", "p"), [(1, 3), (3, 2), (2, 7)])
def test_fit_and_predict_trim_exactly_n_trimmed_rows(k, p):
    x = make_blobs(120, p=p)[0]
    for n_trimmed in range(1, 80):
        fit = jd.TrimmedKMeans(k, n_trimmed=n_trimmed).fit(x)
        assert (fit.labels < 0).sum() == n_trimmed
        np.testing.assert_array_equal(fit.predict(x), fit.labels)


def test_ties_at_the_radius_are_broken_by_row_order():
    x = [0, 0, -1, 1, -1, 1, -1, 1, 50, 50]
    fit = jd.TrimmedKMeans(2, n_trimmed=2, init=[0, 50]).fit(x)
    assert fit.labels.tolist() == [0, 0, 0, 0, 0, 0, -1, -1, 1, 1]


def test_float32_fit_resolves_small_differences_at_a_large_offset():
    fit = jd.TrimmedKMeans(2, 0).fit(np.float32([65536, 65537, 65540, 65541]))
    assert (fit.centers.ravel().tolist(), fit.inertia) == ([65536.5, 65540.5], 1)


def test_float32_inertia_is_accurate_for_compact_distant_groups():
    x = (0.02 * X + 1e4 * (GROUPS % 3)[:, None] * [1, -1]).astype(np.float32)
    fit = jd.TrimmedKMeans(3, 0).fit(x)
    assert fit.inertia == pytest.approx(compute_inertia(x.astype(float), GROUPS % 3), rel=1e-3)


def test_fit_warns_if_distinct_rows_are_fewer_than_clusters():
    with pytest.warns(jd.FitWarning, match="Only 2 distinct clusters"):
        fit = jd.TrimmedKMeans(3, 0).fit([4] * 5 + [9] * 5)
    assert (fit.centers.ravel().tolist(), fit.inertia, fit.converged) == ([4, 9, 4], 0, True)


def test_init_sets_the_centre_order_and_empty_clusters_are_relocated():
    best = jd.TrimmedKMeans(3).fit(X)
    fit = jd.TrimmedKMeans(3, init=best.centers[::-1] + 0.5).fit(X)
    np.testing.assert_allclose(fit.centers, best.centers[::-1])
    for init in (np.zeros((3, 2)), [best.centers[0], best.centers[1], [1e3, 1e3]]):
        assert jd.TrimmedKMeans(3, init=init).fit(X).inertia == pytest.approx(best.inertia)


def test_weights_equal_repeated_and_deleted_rows():
    fit = jd.TrimmedKMeans(2, 0).fit([0, 2, 10, 12, 500], weights=[1, 3, 1, 1, 0])
    assert fit.centers.ravel().tolist() == [1.5, 11]


def test_row_at_the_radius_is_partially_trimmed():
    fit = jd.TrimmedKMeans(2, n_trimmed=1).fit([0, 3, 10, 10, 10], weights=[4, 3, 1, 1, 1])
    assert (fit.centers.ravel().tolist(), fit.labels.tolist()) == ([1, 10], [0, 0, 1, 1, 1])


@pytest.mark.optimized
def test_a_small_distant_cluster_among_many_rows_is_found():
    x, _ = make_blobs(200_000, k=2, outliers=0)
    x[777:977] += 300
    for key, alpha in enumerate([0, 0.0005, 0.0009]):
        fit = jd.TrimmedKMeans(3, alpha).fit(x, key=key)
        assert np.linalg.norm(fit.centers - 300, axis=1).min() < 5


def test_memory_does_not_grow_with_the_starts(on_cpu):
    def measure_temporary_bytes(n_init):
        x = jax.ShapeDtypeStruct((200_000, 30), np.float32)
        fit = jax.jit(lambda x: jd.TrimmedKMeans(10, n_init=n_init).fit(x).centers)
        return fit.lower(x).compile().memory_analysis().temp_size_in_bytes

    assert measure_temporary_bytes(5000) <= 2 * 200_000 * 30 * 4


@pytest.mark.optimized
def test_counts_are_exact_in_float32_past_two_to_the_24():
    n = 2**24 + 11
    x = np.arange(n, dtype=np.float32) % 7
    fit = jd.TrimmedKMeans(1, n_trimmed=4, init=np.float32([3]), tol=1).fit(x)
    assert (np.asarray(fit.labels) < 0).sum() == 4
    assert int(fit.sizes[0]) == n - 4


def test_vmap_over_data_keys_and_alpha_equals_a_loop():
    xs = np.stack([make_blobs(seed=seed)[0] for seed in range(4)]).astype(np.float32)
    keys, alphas = jax.random.split(jax.random.key(0), 4), jnp.array([0, 0.07, 0.2, 10])
    fits = jax.vmap(lambda x, key, a: jd.TrimmedKMeans(3, a).fit(x, key=key))(xs, keys, alphas)
    for i in range(3):
        fit = jd.TrimmedKMeans(3, alphas[i]).fit(xs[i], key=keys[i])
        np.testing.assert_array_equal(fits.labels[i], fit.labels)
    assert fits.status[3] == jd.Status.BAD_SETTING
    assert np.isnan(fits.centers[3]).all()
    assert (fits.labels[3] == -1).all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jd.TrimmedKMeans(2.5), "n_clusters must be a whole number.*2.5"),
        (lambda: jd.TrimmedKMeans(2, alpha=10), r"alpha must be a share in \[0, 1\).*10"),
        (lambda: jd.TrimmedKMeans(2, 0.1, n_trimmed=3), "not both"),
        (lambda: jd.TrimmedKMeans(2, n_trimmed=-1), "n_trimmed must be"),
        (lambda: jd.TrimmedKMeans(3, 0.5).fit([1, 2, 3, 4]), "n_clusters is 3.*2 of 4"),
        (lambda: jd.TrimmedKMeans(3, init=[[0, 0]]).fit(X), r"init.*\(3, 2\)"),
        (lambda: jd.TrimmedKMeans(3, [0.1, 0.2]).fit(X), "vmap"),
        (lambda: jd.TClust(2, max_ratio=0.5), "max_ratio must be.*0.5"),
        (lambda: jd.TClust(2, likelihood="soft"), "likelihood must be one of"),
    ],
)
def test_invalid_settings_are_rejected(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.optimized
def test_wide_rows_with_outliers_reach_the_inertia_of_scikit_learn():
    """On a subsample, each outlier seems worth a centre of its own."""
    generator = np.random.default_rng(0)
    x = generator.normal(size=(40_000, 64))
    x += 0.5 * generator.normal(size=(40, 64))[np.arange(len(x)) % 40]
    x[:2000] = generator.uniform(-11, 11, (2000, 64))
    expected = np.median([KMeans(40, random_state=seed).fit(x).inertia_ for seed in range(3)])
    assert jd.TrimmedKMeans(40, alpha=0).fit(x).inertia <= expected
