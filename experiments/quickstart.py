"""The three headline jobs, in under a minute: python experiments/quickstart.py [figure.png]"""

import sys

import jax
import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_iris
from sklearn.metrics import adjusted_rand_score

import jaxdiscrim as jd
from jaxdiscrim import plot


def cluster_real_data(ax: plt.Axes) -> None:
    iris = load_iris()
    outliers = np.random.default_rng(0).normal([12, 9, 11, 7], 1.5, (8, 4))
    x = np.vstack([iris.data, outliers])
    print("\nFisher's irises with 8 planted outliers: agreement with the species")
    for name, n_trimmed in [("k-means", 0), ("trimmed k-means", 8)]:
        fit = jd.TrimmedKMeans(3, n_trimmed=n_trimmed).fit(x)
        agreement = adjusted_rand_score(iris.target, fit.rule.predict(iris.data))
        caught = (fit.labels[150:] < 0).sum()
        print(f"  {name:16} adjusted Rand index {agreement:.2f}, outliers trimmed {caught}")
    plot.clusters(fit, x, ax=ax).set_title("Trimming keeps outliers from taking a centre")


def trace_influence(ax: plt.Axes) -> None:
    model = jd.GaussianMixture([-1.5, 1.5], variances=1.0, priors=[0.3, 0.7])
    x = np.linspace(-8, 8, 801)
    print("\nInfluence of one added point in [-8, 8] on the error rate of 2-means")
    curves = {}
    for name, alpha in [("no trimming", 0.0), ("5% trimmed", 0.05)]:
        curves[name] = curve = jd.influence(jd.TrimmedKMeans(2, alpha), model, x)
        print(f"  {name:16} largest {abs(curve).max():.2f}, at x = 8 {curve[-1]:+.2f}")
    plot.influence_curve(x, curves, ax=ax).set_title("Trimming bounds the influence")


def sweep_designs(ax: plt.Axes) -> None:
    angles, correlations = np.linspace(0, 180, 60), np.linspace(0.05, 0.9, 40)
    mu = 1.5 * np.column_stack([np.cos(np.radians(angles)), np.sin(np.radians(angles))])
    sigma = (np.eye(2) + np.multiply.outer(correlations, 1 - np.eye(2)))[:, None]
    studies = {
        "complete rows": jd.Study(mu, sigma, sigma, n0=40, n1=40),
        "each coordinate apart": jd.Study(mu, sigma, sigma * np.eye(2), n0=40, n1=40),
    }
    errors = {name: jd.expansion_error(study) for name, study in studies.items()}
    n_settings = sum(error.size for error in errors.values())
    print(f"\nExpected error of the linear discriminant in {n_settings:,} settings")
    for name, study in studies.items():
        gap = abs(jd.monte_carlo_error(study, 2000).mean - errors[name]).max()
        best_fraction = (errors[name] == np.min(list(errors.values()), axis=0)).mean()
        print(f"  {name:22} best in {best_fraction:.0%}; expansion within {gap:.0e} of Monte Carlo")
    labels = {"xlabel": "direction of the mean difference, degrees", "ylabel": "correlation"}
    plot.design_map(angles, correlations, errors, ax=ax, **labels).set_title("The better design")


def main(path: str = "quickstart.png") -> None:
    print(f"jaxdiscrim {jd.__version__} on {jax.devices()[0].device_kind}, jax {jax.__version__}")
    figure, panels = plt.subplots(1, 3, figsize=(14, 4.2), layout="constrained")
    for job, ax in zip((cluster_real_data, trace_influence, sweep_designs), panels, strict=True):
        job(ax)
    figure.savefig(path, dpi=100)
    print(f"\nWrote {path}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
