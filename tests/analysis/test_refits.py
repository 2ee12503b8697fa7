"""A refit is measured with the signs, labels and cluster order of the original fit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.datasets import load_iris

import jaxdiscrim as jd

X, CODES = load_iris(return_X_y=True)
Y = np.array(["setosa", "versicolor", "virginica"])[CODES]


@pytest.mark.parametrize("count", [100, 600])
def test_refit_scalings_keep_the_signs_of_the_original_fit(count):
    y = np.arange(200) % 2
    x = np.random.default_rng(0).normal(size=(200, 2)) + np.outer(y, [1, -1])
    result = jd.bootstrap(jd.LDA(), x, y, of=lambda fit: fit.scalings, n_replicates=count)
    assert (result.standard_error < 0.13).all()
    assert (np.sign(result.values) == np.sign(result.estimate)).all()
    coordinates = jd.bootstrap(
        jd.LDA(),
        x,
        y,
        of=lambda fit: fit.transform(x[:1] + 9 * y[1] * np.array([1, -1])),
        n_replicates=count,
    )
    assert (np.sign(coordinates.values) == np.sign(coordinates.estimate)).all()


@pytest.mark.parametrize("count", [100, 600])
@pytest.mark.parametrize(("y", "label"), [(Y, "setosa"), (CODES * 10 + 5, 5)])
def test_refits_predict_the_labels_of_the_sample(y, label, count):
    def compute_share(fit):
        return np.mean(fit.predict(X) == label)

    result = jd.bootstrap(jd.LDA(), X, y, of=compute_share, n_replicates=count)
    np.testing.assert_allclose(result.interval(), 1 / 3)


@pytest.mark.parametrize("count", [100, 600])
def test_bootstrap_accepts_an_untraceable_statistic(count):
    def get_width(fit):
        return float(dict(zip(fit.classes, fit.means, strict=True))[0][1])

    result = jd.bootstrap(jd.LDA(), X, CODES, of=get_width, n_replicates=count)
    assert result.standard_error == pytest.approx(X[:50, 1].std() / 50**0.5, rel=0.2)


def test_sensitivity_curve_accepts_an_untraceable_statistic():
    def get_length(fit):
        return float(fit.means[fit.classes == "setosa", 0][0])

    curve = jd.sensitivity_curve(jd.LDA(), X, Y, at=X[-2:], label="setosa", of=get_length)
    np.testing.assert_allclose(curve, 151 * (X[-2:, 0] - X[:50, 0].mean()) / 51)


class ShuffledSummaries(jd.Procedure):
    """Two clusters in a random order, with arrays whose shapes do not show the cluster axes."""

    def solve(self, sample, key):
        sides = jnp.stack([sample.x[:, 0] < 0, sample.x[:, 0] >= 0]) * sample.row_weights
        centers = jax.random.permutation(key, sides @ sample.x / sides.sum(axis=1, keepdims=True))
        mean = sample.row_weights @ sample.x / sample.size
        return {"centers": centers, "mean": mean, "columns": centers.T, "gram": centers @ centers.T}

    def rule(self, params):
        return jd.NearestCenterRule(params["centers"])


class HostShuffledSummaries(jd.HostProcedure, ShuffledSummaries):
    pass


@pytest.mark.parametrize(
    ("procedure", "p"),
    [(ShuffledSummaries(), 2), (ShuffledSummaries(), 3), (HostShuffledSummaries(), 2)],
)
def test_cluster_axes_are_not_inferred_from_shapes(procedure, p):
    centers = np.array([[-2, 3, 1], [4, 5, -1]])[:, :p]
    x = np.repeat(centers, 200, axis=0) + 0.3 * np.random.default_rng(0).normal(size=(400, p))
    result = jd.bootstrap(procedure, x, of=lambda fit: fit.params, n_replicates=40)
    for name, errors in result.standard_error.items():
        assert errors.max() < 0.5, name


@pytest.mark.parametrize("target", [0.2, 0.05])
def test_merged_classes_share_the_coefficients_of_their_group(target):
    procedure = jd.Stepwise(target)
    result = jd.bootstrap(procedure, X, Y, n_replicates=8)
    assert abs(result.values).max() < 100
    assert procedure.fit(X, Y).class_groups.tolist() == [0, 1, 1]
    np.testing.assert_array_equal(*result.estimate.T)
