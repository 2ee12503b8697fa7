import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import jaxdiscrim as jd
from jaxdiscrim import plot
from tests.datasets import make_blobs


@pytest.mark.parametrize(
    ("procedure", "p"),
    [(jd.TrimmedKMeans, 1), (jd.TrimmedKMeans, 2), (jd.TClust, 2), (jd.TrimmedKMeans, 4)],
)
def test_clusters_shows_every_row_once(procedure, p):
    x = pd.DataFrame(make_blobs(p=p)[0], columns=["$x^$", "<b>", "c", "d"][:p])
    fit, given_ax = procedure(3).fit(x), plt.subplots()[1]
    ax = plot.clusters(fit, x, ax=given_ax)
    ax.figure.canvas.draw()  # A name parsed as mathtext would raise here.
    assert ax is given_ax
    drawn = {c.get_label(): c.get_offsets() for c in ax.collections}
    assert [len(drawn[f"cluster {j}"]) for j in range(3)] == fit.sizes.tolist()
    assert len(drawn["trimmed"]) == 10
    if p > 1:  # The plane contains the three centres, so it preserves their distances.
        center_distances = np.linalg.norm(np.diff(drawn["centres"], axis=0), axis=1)
        np.testing.assert_allclose(
            center_distances, np.linalg.norm(np.diff(fit.centers, axis=0), axis=1), 1e-4
        )


def test_cluster_choice_draws_a_curve_for_each_k():
    choice = jd.choose_clusters(jd.TrimmedKMeans(1, n_init=32), make_blobs(400)[0], n_resamples=4)
    for show in ("objective", "bic"):
        ax = plot.cluster_choice(choice, show)
        np.testing.assert_array_equal(
            [line.get_ydata() for line in ax.lines], getattr(choice, show)
        )
        assert ax.collections[0].get_offsets()[0, 0] == choice.alpha
