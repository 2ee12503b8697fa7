"""Ruwet and Haesbroeck on trimmed 2-means: each claim of their abstract, shown to hold or not.

Usage: python experiments/ruwet_haesbroeck.py [figure.png]
"""

import sys

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from scipy import optimize

import jaxdiscrim as jd
from jaxdiscrim import plot

TWO_MEANS, TRIMMED_TWO_MEANS = jd.TrimmedKMeans(2, 0.0), jd.TrimmedKMeans(2, 0.05)
PROCEDURES = {
    "2-means": TWO_MEANS,
    "5% trimmed": TRIMMED_TWO_MEANS,
    "10% trimmed": jd.TrimmedKMeans(2, 0.1),
}


def make_two_groups(distance: float) -> jd.GaussianMixture:
    return jd.GaussianMixture([-distance / 2, distance / 2])


def compute_efficiency(alpha: float, distance: float) -> float:
    return float(
        jd.efficiency(jd.TrimmedKMeans(2, alpha), make_two_groups(distance), reference=TWO_MEANS)
    )


def report_claim(claim: str, holds: bool, evidence: str) -> None:
    print(f"{'holds' if holds else 'FAILS'}  {claim}\n       {evidence}")


def check_bounded_influence(ax: Axes) -> None:
    x = np.append(np.linspace(-5, 5, 400), [1e2, 1e3])
    curves = {
        name: jd.influence(procedure, make_two_groups(2), x, order=2)
        for name, procedure in PROCEDURES.items()
    }
    plot.influence_curve(x[:-2], {name: curve[:-2] for name, curve in curves.items()}, ax=ax)
    ax.set(title="Influence on the error, distance 2", ylabel="Second-order influence")
    plain, trimmed = curves["2-means"], curves["5% trimmed"]
    report_claim(
        "Trimming bounds the influence on the error rate.",
        trimmed[-2:].max() <= trimmed[:-2].max() and plain[-1] > 50 * plain[-2],
        f"At x = 100 and 1000, 2-means has {plain[-2]:.3g} and {plain[-1]:.3g}; with 5% trimmed "
        f"the largest is {trimmed.max():.2f}.",
    )


def check_optimality() -> None:
    heavy_tailed = jd.GaussianMixture(
        [-1, -1, 1, 1], variances=[1, 9, 1, 9], priors=[0.45, 0.05, 0.45, 0.05], labels=[0, 0, 1, 1]
    )
    unbalanced = jd.GaussianMixture([-1, 1], priors=[0.3, 0.7])
    normal, heavy, uneven = (
        jd.error_rate(TRIMMED_TWO_MEANS.fit(model), model)
        - jd.error_rate(jd.bayes_rule(model), model)
        for model in (make_two_groups(2), heavy_tailed, unbalanced)
    )
    report_claim(
        "Trimmed 2-means attains the Bayes error for two balanced spherical groups.",
        max(abs(normal), abs(heavy)) < 1e-7,
        f"It exceeds it by {abs(normal):.7f} for normal groups and {abs(heavy):.7f} for "
        f"heavy-tailed ones. With priors 0.3 and 0.7 the gap is {uneven:.4f}.",
    )


def plot_efficiency_against_distance(ax: Axes) -> None:
    distances = np.linspace(0.25, 7, 55)
    curves = {
        f"alpha = {alpha}": [compute_efficiency(alpha, distance) for distance in distances]
        for alpha in (0.01, 0.05, 0.1)
    }
    plot.efficiency_curves(distances, curves, xlabel="Distance between the means", ax=ax)
    ax.set_title("Efficiency against 2-means")
    nearest = distances[np.argmin(curves["alpha = 0.05"])]
    minimum = optimize.minimize_scalar(
        lambda distance: compute_efficiency(0.05, distance), bounds=(nearest - 0.2, nearest + 0.2)
    )
    report_claim(
        "At alpha = 0.05 the loss of efficiency is always below 50%.",
        minimum.fun > 0.5,
        f"The lowest efficiency is {minimum.fun:.6f}, at distance {minimum.x:.4f}. The excess "
        f"error there grows by {1 / minimum.fun - 1:.0%}.",
    )


def plot_efficiency_against_alpha(ax: Axes) -> None:
    alphas = np.linspace(0, 0.2, 41)
    curves = {
        f"distance {d}": [compute_efficiency(alpha, d) for alpha in alphas] for d in (2, 3, 4)
    }
    plot.efficiency_curves(alphas, curves, xlabel="Share trimmed", ax=ax)
    ax.set_title("Efficiency against 2-means")
    report_claim(
        "The loss of efficiency grows with alpha.",
        bool((np.diff(list(curves.values())) < 0).all()),
        f"That is the trend, but at distance 4 the efficiency is {compute_efficiency(0.03, 4):.5f} "
        f"for alpha = 0.03 and {compute_efficiency(0.04, 4):.5f} for 0.04.",
    )


def plot_simulated_errors(ax: Axes) -> None:
    model = make_two_groups(2)
    clean, contaminated = (
        jd.simulate(PROCEDURES, model, 100, train=jd.Contaminated(model, [15], share))
        for share in (0, 0.02)
    )
    bayes = float(jd.error_rate(jd.bayes_rule(model), model))
    plot.simulated_errors({"clean": clean, "2% at x = 15": contaminated}, bayes_error=bayes, ax=ax)
    ax.set_title("1,000 samples of 100 rows")
    cost, gain = (
        clean.difference("5% trimmed", "2-means"),
        contaminated.difference("2-means", "5% trimmed"),
    )
    report_claim(
        "Trimming costs little beside the protection that it gives.",
        gain.mean > 10 * cost.mean,
        f"It adds {cost.mean:.4f} +- {cost.standard_error:.4f} to the error on clean samples, and "
        f"saves {gain.mean:.3f} +- {gain.standard_error:.3f} with 2% of outliers.",
    )


def plot_maximum_error(ax: Axes) -> None:
    shares = np.array([0, 0.01, 0.02, 0.04, 0.06, 0.08, 0.12])
    worst = {
        name: jd.worst_contamination(procedure, make_two_groups(2), shares)
        for name, procedure in PROCEDURES.items()
    }
    plot.maximum_error(worst, ax=ax)
    ax.set(title="Outliers at the worst point", xlim=(-0.005, 0.17))


def plot_breakdown(ax: Axes) -> None:
    alphas = np.linspace(0, 0.3, 7)
    curves = {}
    for sizes in (50, 50), (15, 85):
        x = make_two_groups(6).draw(0, sizes).x
        points = [jd.breakdown_point(jd.TrimmedKMeans(2, alpha), x) for alpha in alphas]
        curves["groups of {} and {}".format(*sizes)] = points
    plot.breakdown_curves(alphas, curves, ax=ax)
    ax.set_title("Breakdown, distance 6")
    balanced, unbalanced = curves.values()
    report_claim(
        "One row breaks 2-means; the trimmed method has a positive breakdown point.",
        balanced[0] == unbalanced[0] == 0.01 < min(balanced[1:] + unbalanced[1:]),
        f"On 100 rows it is {balanced[0]} untrimmed. With 10% trimmed it is {balanced[2]} for "
        f"equal groups and {unbalanced[2]} for groups of 15 and 85.",
    )


def main(path: str = "ruwet-haesbroeck.png") -> None:
    figure, axes = plt.subplots(2, 3, figsize=(13, 7.5), layout="constrained")
    check_optimality()
    panels = (
        *(check_bounded_influence, plot_efficiency_against_distance, plot_efficiency_against_alpha),
        *(plot_simulated_errors, plot_maximum_error, plot_breakdown),
    )
    for draw, ax in zip(panels, axes.flat, strict=True):
        draw(ax)
    figure.savefig(path, dpi=92)
    print(f"Wrote {path}")


if __name__ == "__main__":
    main(*sys.argv[1:])
