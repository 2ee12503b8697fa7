"""Barra (1981): the expansion against the exact error, sampling designs, and the paradox.

Usage: python experiments/barra.py [figure.png]
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from scipy.optimize import brentq

import jaxdiscrim as jd
import jaxdiscrim.plot

# Brailovsky's example: correlation 0.8, the classes apart along an axis, and distance 3.
EXAMPLE = jd.Study([1.8, 0.0], [[1.0, 0.8], [0.8, 1.0]], n0=20, n1=20)


def compare_expansion_with_exact(known_ax: Axes, estimated_ax: Axes) -> None:
    study = jd.Study(2 * np.eye(10)[0], np.eye(10))
    jd.plot.learning_curve(study, np.geomspace(2, 500, 48), ax=known_ax)
    known_ax.set_title("10 features, D = 2, covariance known")
    lda = study.replace(known_covariance=False)
    jd.plot.learning_curve(lda, np.geomspace(6, 500, 48), ax=estimated_ax)
    estimated_ax.set_title("The same with the covariance estimated")

    sizes = np.array([3, 10, 30, 100])
    study = study.replace(n0=sizes, n1=sizes)
    terms, simulated = jd.expansion_terms(study), jd.monte_carlo_error(study)
    print(f"10 features, D = 2, Bayes error {terms.bayes_error[0]:.5f}")
    print("    n    exact  Monte Carlo (s.e.)  expansion")
    for i, exact in enumerate(jd.exact_error(study)):
        estimate = f"{simulated.mean[i]:.5f} ({simulated.standard_error[i]:.0e})"
        expansion = f"{terms.error[i]:.5f}{'' if terms.valid[i] else '  out of range'}"
        print(f"{sizes[i]:5}  {exact:.5f}  {estimate}     {expansion}")
    for label, options in {
        "covariance known": {"known_covariance": True},
        "covariance estimated": {},
        "estimated, with probability 0.9": {"probability": 0.9},
    }.items():
        size = jd.sample_size(distance=2, n_features=10, excess=0.01, **options)
        print(f"Rows per class for an excess of 0.01, {label}: {size.n0}")


def plot_best_designs(ax: Axes) -> None:
    """Every design measures each feature 20 times a class; they differ in how units overlap."""
    degrees, rho = np.linspace(-90, 90, 91), np.linspace(0.02, 0.95, 48)
    sigma = np.eye(2) + rho[:, None, None, None] * (1 - np.eye(2))
    direction = np.c_[np.cos(np.radians(degrees)), np.sin(np.radians(degrees))]
    length = np.sqrt(np.einsum("...i,...ij,...j", direction, np.linalg.inv(sigma), direction))
    study = jd.Study(3 * direction / length[..., None], sigma, n0=20, n1=20)
    designs = {
        "complete rows": sigma,
        "a) separate units": jd.brailovsky_design(sigma),
        "b) half overlap, GLS": jd.overlap_design(sigma, 2),
    }
    errors = {name: jd.exact_error(study.replace(lam=lam)) for name, lam in designs.items()}
    labels = {"xlabel": "direction of mu (degrees)", "ylabel": "correlation"}
    jd.plot.design_map(degrees, rho, errors, ax=ax, **labels)
    ax.set_title("20 measurements of each of 2 features, D = 3")
    best_indices = np.argmin(list(errors.values()), axis=0)
    shares = (f"{name} {np.mean(best_indices == j):.0%}" for j, name in enumerate(designs))
    print(f"\nShare of the map won: {'; '.join(shares)}")


def compute_error_with_extra_rows(gamma: np.ndarray | float, estimator: str) -> np.ndarray:
    lam = jd.supplement_design(EXAMPLE.sigma, gamma, estimator=estimator)
    return jd.exact_error(EXAMPLE.replace(lam=lam))


def plot_paradox(ax: Axes) -> None:
    gamma, dropped = np.linspace(0, 3, 61), compute_error_with_extra_rows(0.0, "mean")
    errors = {
        "extra rows dropped": dropped,
        "pooled means": compute_error_with_extra_rows(gamma, "mean"),
        "estimator (7)": compute_error_with_extra_rows(gamma, "gls"),
    }
    jd.plot.design_curves(gamma, errors, xlabel="extra rows per complete row, gamma", ax=ax)
    ax.set_title("Brailovsky's paradox, and its cure")

    pooled, weighted = (
        compute_error_with_extra_rows(0.5, estimator) for estimator in ("mean", "gls")
    )
    print(f"\nAt gamma = 0.5: dropped {dropped:.6f}, pooled {pooled:.6f}, (7) {weighted:.6f}")
    break_even = brentq(
        lambda gamma: compute_error_with_extra_rows(gamma, "mean") - dropped, 0.5, 3
    )
    threshold = jd.paradox_threshold(EXAMPLE)
    print(f"Pooling hurts up to gamma = {break_even:.4f}; to first order, {threshold:.4f}")
    gls_study = EXAMPLE.replace(lam=jd.supplement_design(EXAMPLE.sigma, 0.5))
    verdict = jd.compare_designs(gls_study).verdict_at_any_distance
    print(f"Estimator (7) against dropping the rows, to first order and for any mu: {verdict}")


def main(path: Path) -> None:
    figure, axes = plt.subplots(2, 2, figsize=(11, 8), layout="constrained")
    compare_expansion_with_exact(*axes[0])
    plot_best_designs(axes[1, 0])
    plot_paradox(axes[1, 1])
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)
    print(f"\nFigure: {path}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "barra.png"))
