import pickle

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxdiscrim as jd
from jaxdiscrim import plot
from tests.analysis.oracles import make_balanced_mixture

TWO_MEANS, TRIMMED_TWO_MEANS = jd.TrimmedKMeans(2, 0), jd.TrimmedKMeans(2, 0.05)


def compute_contaminated_error(procedure, model, x, epsilon, y=None):
    return jd.error_rate(procedure.fit(jd.Contaminated(model, [x], epsilon, y=y)), model)


def test_one_percent_contamination_raises_two_means_error_to_one_half():
    assert_allclose(
        jd.worst_contamination(TWO_MEANS, make_balanced_mixture(2), 0.01).error, 0.5, atol=1e-3
    )


def test_worst_error_is_attained_and_no_lower_than_a_grid_search():
    model = jd.GaussianMixture([-1, 2], variances=[1, 0.6], priors=[0.4, 0.6])
    worst = pickle.loads(
        pickle.dumps(jd.worst_contamination(TRIMMED_TWO_MEANS, model, [0.01, 0.04, 0.08]))
    )
    for epsilon, x, error in zip(worst.epsilon, worst.x, worst.error, strict=True):
        assert_allclose(
            compute_contaminated_error(TRIMMED_TWO_MEANS, model, x, epsilon), error, atol=1e-9
        )
        grid = [
            compute_contaminated_error(TRIMMED_TWO_MEANS, model, location, epsilon)
            for location in np.linspace(-9, 9, 181)
        ]
        assert error >= max(grid) - 1e-9
    assert "Worst contamination" in repr(worst)


@pytest.mark.optimized
def test_worst_error_in_the_plane_is_attained_and_no_lower_than_a_search_along_the_axis():
    model = jd.GaussianMixture([[-1.5, 0], [1.5, 0]], priors=[0.3, 0.7])
    worst = jd.worst_contamination(TRIMMED_TWO_MEANS, model, 0.03)
    attained, *grid = (
        compute_contaminated_error(TRIMMED_TWO_MEANS, model, x, 0.03)
        for x in [worst.x, *np.outer(np.linspace(-4, 4, 201), [1, 0])]
    )
    assert_allclose(attained, worst.error, atol=1e-9)
    assert worst.error >= max(grid)


def test_worst_contamination_under_jit_has_the_shape_of_epsilon_and_masks_an_invalid_one():
    model, epsilon = jd.GaussianMixture([-1, 1], priors=[0.3, 0.7]), np.array([[0.02], [1.5]])
    worst = jax.jit(lambda epsilon: jd.worst_contamination(jd.LDA(), model, epsilon))(epsilon)
    assert worst.x.shape == (2, 1, 1) and np.isnan(worst.error[1, 0])
    assert_allclose(worst.error[0], jd.worst_contamination(jd.LDA(), model, 0.02).error, rtol=1e-4)


def test_worst_contamination_selects_the_worst_label():
    model, procedure = jd.GaussianMixture([-1, 1], priors=[0.3, 0.7]), jd.LDA()
    worst = jd.worst_contamination(procedure, model, 0.02)
    locations = np.r_[-np.geomspace(1, 300, 30), np.geomspace(1, 300, 30)]
    grid = [
        compute_contaminated_error(procedure, model, x, 0.02, y) for x in locations for y in (0, 1)
    ]
    assert worst.error >= max(grid) - 1e-9
    assert_allclose(
        compute_contaminated_error(procedure, model, worst.x, 0.02, worst.y), worst.error
    )


def test_worst_contamination_rejects_invalid_epsilon_and_differentiation():
    with pytest.raises(ValueError, match=r"epsilon must be a share in \[0, 1\)"):
        jd.worst_contamination(TWO_MEANS, make_balanced_mixture(2), [0.1, 10])
    with pytest.raises(ValueError, match="finite differences"):
        jax.grad(
            lambda epsilon: (
                jd.worst_contamination(TWO_MEANS, make_balanced_mixture(2), epsilon).error
            )
        )(0.1)


def compute_influence_at_radius(alpha):
    """The second-order influence just inside the outer end of a cell, where it is largest."""
    procedure = jd.TrimmedKMeans(2, alpha)
    fit = procedure.fit(make_balanced_mixture(2))
    return jd.influence(
        procedure, make_balanced_mixture(2), fit.centers[1] + fit.radius - 1e-12, order=2
    )[0]


def test_gross_error_sensitivity_is_bounded_by_trimming():
    assert jd.gross_error_sensitivity(TWO_MEANS, make_balanced_mixture(2), order=2) == np.inf
    assert jd.gross_error_sensitivity(TWO_MEANS, make_balanced_mixture(2)) == 0
    assert (
        jd.gross_error_sensitivity(TWO_MEANS, jd.GaussianMixture([-1, 1], priors=[0.4, 0.6]))
        == np.inf
    )
    value = jd.gross_error_sensitivity(TRIMMED_TWO_MEANS, make_balanced_mixture(2), order=2)
    assert_allclose(value, compute_influence_at_radius(0.05), rtol=1e-4)


def test_gross_error_gradient_matches_the_influence_at_the_radius():
    def compute_sensitivity(alpha):
        return jd.gross_error_sensitivity(
            jd.TrimmedKMeans(2, alpha), make_balanced_mixture(2), order=2
        )

    alphas = np.array([0.05, 0.2])
    expected = [
        (compute_influence_at_radius(a + 1e-5) - compute_influence_at_radius(a - 1e-5)) / 2e-5
        for a in alphas
    ]
    assert_allclose(jax.jit(jax.vmap(jax.grad(compute_sensitivity)))(alphas), expected, rtol=2e-3)


@pytest.fixture
def ax():
    figure, ax = plt.subplots()
    yield ax
    plt.close(figure)


def test_influence_curve_breaks_at_jumps_and_keeps_names_as_text(ax):
    x = np.linspace(-3, 3, 200)
    plot.influence_curve(x, {"$x^$": np.where(abs(x) < 2, x**2, 0), "_smooth": x**2}, ax=ax)
    ax.figure.canvas.draw()
    assert [np.isnan(line.get_ydata()).sum() for line in ax.lines[:2]] == [2, 0]
    assert [text.get_text() for text in ax.get_legend().texts] == [r"\$x^\$", "_smooth"]


def test_surface_centres_its_colours_and_checks_its_shape(ax):
    x0, x1 = np.linspace(-1, 2, 4), np.linspace(0, 1, 3)
    plot.influence_surface(x0, x1, np.meshgrid(x0, x1)[0].ravel(), ax=ax)
    assert ax.collections[0].get_clim() == (-2, 2)
    with pytest.raises(ValueError, match="meshgrid"):
        plot.influence_surface(x0, x1, np.zeros((4, 3)), ax=ax)


def test_efficiency_and_maximum_error_curves_plot_the_given_values(ax):
    worst = jd.worst_contamination(TWO_MEANS, make_balanced_mixture(2), [0.01, 0])
    assert plot.maximum_error(worst, ax=ax) is ax
    assert_allclose(ax.lines[0].get_xydata(), [[0, 0.158655], [0.01, 0.5]], atol=1e-6)
    plot.efficiency_curves([2, 1], [0.5, 0.6], ax=ax)
    assert ax.lines[1].get_xydata().tolist() == [[1, 0.6], [2, 0.5]]
