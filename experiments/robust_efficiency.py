"""What robust estimators cost a linear discriminant, and how one outlier moves TCLUST's error.

    python -m experiments.robust_efficiency [figure.png] [--quick]

Every curve comes from the estimating equations. The markers and the table check it by `simulate`.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np

import jaxdiscrim as jd
from jaxdiscrim import plot

ESTIMATORS = {
    "raw MCD": jd.MCD(0.25, reweight=False),
    "reweighted MCD": jd.MCD(0.25),
    "S-estimator": jd.SEstimator(0.5),
}
CHECKED_DISTANCE = 2.0
CLUSTERS = jd.GaussianMixture([[-2, 0], [2, 0]], variances=[1, 2.25], priors=[0.4, 0.6])
TCLUST = jd.TClust(2, 0.1)


def make_model(p: int, distance: float) -> jd.GaussianMixture:
    return jd.GaussianMixture(np.outer([-0.5, 0.5], distance * np.eye(p)[0]))


def simulate_efficiency(procedure, model, n: int, n_replicates: int) -> tuple[float, float]:
    """The ratio of the mean excess errors of LDA and the procedure, and its standard error."""
    errors = jd.simulate([jd.LDA(), procedure], model, n, n_replicates).errors
    classical, robust = errors - jd.error_rate(jd.bayes_rule(model), model)
    ratio = classical.mean() / robust.mean()
    return ratio, (classical - ratio * robust).std() / robust.mean() / n_replicates**0.5


def draw_efficiencies(axes, estimators, dimensions, n: int, n_replicates: int) -> list[tuple]:
    """Efficiency against the dimension, and against the distance in the plane."""
    distances, checks = np.linspace(0.5, 5, 19), []
    for name, estimator in estimators.items():
        procedure = jd.RobustLDA(estimator=estimator)

        def compute_efficiency(p: int, distance: float, procedure=procedure) -> float:
            return jd.efficiency(procedure, make_model(p, distance), jd.LDA())

        by_dimension = [compute_efficiency(p, CHECKED_DISTANCE) for p in dimensions]
        (line,) = axes[0].plot(dimensions, by_dimension, ".-", label=name)
        axes[1].plot(distances, [compute_efficiency(2, d) for d in distances], label=name)
        simulated = simulate_efficiency(procedure, make_model(2, CHECKED_DISTANCE), n, n_replicates)
        for ax in axes:  # The dimension and the distance are both 2.
            ax.errorbar(2, simulated[0], 2 * simulated[1], fmt="o", mfc="white", c=line.get_color())
        checks.append((f"efficiency, {name}", compute_efficiency(2, CHECKED_DISTANCE), *simulated))
    axes[0].set(xlabel="Dimension, at distance 2", ylabel="Efficiency against LDA", ylim=(0, 1))
    axes[1].set(xlabel="Distance, in the plane", ylim=(0, 1))
    axes[0].legend(title="Circles: simulated")
    return checks


def draw_influence(axes, n: int, n_replicates: int) -> list[tuple]:
    """TCLUST's influence surfaces, and its error with 1% of the rows at one point."""
    grid = np.linspace(-6, 7, 201), np.linspace(-5, 5, 151)
    points = np.stack(np.meshgrid(*grid), axis=-1).reshape(-1, 2)
    for ax, max_ratio in zip(axes, (12, 1.5), strict=True):
        values = jd.influence(TCLUST.replace(max_ratio=max_ratio), CLUSTERS, points)
        plot.influence_surface(*grid, values.reshape(len(grid[1]), -1), ax=ax)
        ax.set_title(f"TCLUST, max_ratio = {max_ratio}")
    point, epsilon = [[-3.5, 0.0]], 0.01
    clean, dirty = (
        jd.simulate(TCLUST, CLUSTERS, n, n_replicates, jd.Contaminated(CLUSTERS, point, share))
        for share in (0, epsilon)
    )
    slopes = (dirty.errors - clean.errors) / epsilon
    influence = jd.influence(TCLUST, CLUSTERS, point)[0]
    # The influence is the slope at zero, and the error is already curved at this share.
    errors = [
        jd.error_rate(TCLUST.fit(jd.Contaminated(CLUSTERS, point, share)), CLUSTERS)
        for share in (0, 1e-5, epsilon)
    ]
    print(
        f"influence of TCLUST: {influence:.4f}; by differences {(errors[1] - errors[0]) / 1e-5:.4f}"
    )
    secant, standard_error = (errors[2] - errors[0]) / epsilon, slopes.std() / n_replicates**0.5
    return [("TCLUST's added error per unit share, at 1%", secant, slopes.mean(), standard_error)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="one estimator, in the plane only")
    parser.add_argument("output", nargs="?", default="robust-efficiency.png")
    options = parser.parse_args()
    figure, axes = plt.subplots(2, 2, figsize=(10, 7.5), layout="constrained")
    estimators = dict(list(ESTIMATORS.items())[-1:]) if options.quick else ESTIMATORS
    dimensions, n_replicates = ([2], 50) if options.quick else ([1, 2, 4, 8], 400)
    checks = draw_efficiencies(axes[0], estimators, dimensions, 4000, n_replicates)
    checks += draw_influence(axes[1], 4000, n_replicates)
    for name, expected, simulated, standard_error in checks:
        print(f"{name}: {expected:.4f}; simulated {simulated:.4f} +- {standard_error:.4f}")
    figure.savefig(options.output, dpi=110)


if __name__ == "__main__":
    main()
