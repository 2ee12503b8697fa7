import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import adjusted_rand_score

import jaxdiscrim as jd
from jaxdiscrim._model_selection.criteria import compute_adjusted_rand
from tests.compilations import record_compilations
from tests.datasets import make_blobs


@pytest.mark.parametrize("procedure", [jd.TrimmedKMeans, jd.TClust])
@pytest.mark.optimized
def test_choose_clusters_finds_k_and_alpha_of_simulated_groups(procedure):
    correct_count = 0
    for seed, share in enumerate(np.linspace(0, 0.15, 10)):
        k = 2 + seed % 4
        x, _ = make_blobs(400, k=k, outliers=share, seed=seed)
        choice = jd.choose_clusters(procedure(1, n_init=32), x, n_resamples=4)
        correct_count += choice.n_clusters == k and abs(choice.alpha - share) <= 0.03
        gains = np.diff(choice.objective, axis=0) * (1 if procedure is jd.TClust else -1)
        assert (gains >= 0).all()
        assert (gains[: k - 1] > 0).all()
    assert correct_count >= 9


def test_choose_clusters_stores_the_fits_and_excludes_a_spurious_cluster():
    x, _ = make_blobs(400, k=2, outliers=0)
    x[:12] = x[:12] / 20 + 30
    choice = jd.choose_clusters(jd.TrimmedKMeans(1, n_init=32), x, n_resamples=4)
    assert (choice.n_clusters, choice.alpha) == (2, 0.05)
    assert "a few outlying rows" in repr(choice)
    assert choice.objective[1, 2] == pytest.approx(choice.procedure.fit(x).inertia)
    assert choice.objective[0, 0] == pytest.approx(((x - x.mean(axis=0)) ** 2).sum())
    assert choice.stability[1] > 0.99 > 0.9 > choice.stability[5]


def test_choose_clusters_selects_one_cluster_for_one_group():
    x = np.random.default_rng(0).normal(size=(400, 2)) * [5, 1]
    assert jd.choose_clusters(jd.TrimmedKMeans(1, n_init=32), x, n_resamples=4).n_clusters == 1


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 4)), min_size=2))
def test_adjusted_rand_equals_scikit_learns(pairs):
    first, second = np.array(pairs).T
    assert compute_adjusted_rand(first, second) == pytest.approx(adjusted_rand_score(first, second))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"alphas": [5]}, "alphas must be"), ({"ks": [0]}, "ks must be"), ({"ks": []}, "pairs")],
)
def test_choose_clusters_rejects_invalid_grids(options, message):
    with pytest.raises(ValueError, match=message):
        jd.choose_clusters(jd.TClust(2), make_blobs()[0], **options)


def test_a_new_row_count_compiles_no_grid_or_score():
    x, _ = make_blobs(400, k=2, outliers=0)
    procedure = jd.TrimmedKMeans(1, n_init=32)
    fit = jd.TrimmedKMeans(2, 0).fit(x)

    def choose_and_score(row_count):
        choice = jd.choose_clusters(procedure, x[:row_count], n_resamples=4)
        return choice.n_clusters, fit.score(x[:row_count])

    choose_and_score(400)
    with record_compilations() as compilations:
        k, score = choose_and_score(390)
    assert not compilations
    assert k == 2
    costs = np.square(x[:390, None] - fit.centers).sum(axis=2).min(axis=1)
    assert score == pytest.approx(-costs.sum())
