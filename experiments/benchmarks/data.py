"""Simulated data for the benchmarks."""

import numpy as np


def make_groups(n: int, p: int, k: int, *, outliers: float = 0.05, gap: float = 4.0, seed: int = 0):
    """Unit normal groups at least `gap` apart, the first rows replaced by uniform outliers."""
    rng = np.random.default_rng(seed)
    centers = rng.normal(size=(k, p)) if p > 2 else rng.permutation(np.arange(k * p)).reshape(k, p)
    distances = np.linalg.norm(centers[:, None] - centers, axis=2)
    centers = centers * gap / distances[distances > 0].min()
    labels = rng.integers(k, size=n)
    x = rng.normal(size=(n, p))
    for column, coordinates in zip(x.T, centers.T, strict=True):
        column += coordinates[labels]
    m = round(n * outliers)
    x[:m] = rng.uniform(centers.min(axis=0) - 10, centers.max(axis=0) + 10, (m, p))
    return x, labels


def make_normal_classes(n: int, p: int, c: int, informative: int | None = None):
    """Unit normal classes whose means differ in the first `informative` columns."""
    rng = np.random.default_rng(0)
    means = rng.normal(size=(c, p))
    means[:, informative or p :] = 0
    y = rng.integers(c, size=n)
    return means[y] + rng.normal(size=(n, p)), y
