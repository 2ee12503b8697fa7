"""Shapes and data on which a library tuned to one case would be slow."""

import numpy as np

from experiments.benchmarks.classification import make_lda_case, make_logistic_case
from experiments.benchmarks.clustering import (
    make_kmeans_case,
    make_tclust_case,
    make_trimmed_kmeans_case,
)
from experiments.benchmarks.data import make_groups, make_normal_classes
from experiments.benchmarks.harness import Case


def make_rows(n: int, p: int, k: int, **options: float) -> np.ndarray:
    return make_groups(n, p, k, seed=1, **options)[0]


def sort_by_first_column(x: np.ndarray) -> np.ndarray:
    return x[np.argsort(x[:, 0])]


def make_trimmed_case(
    n: int, p: int, k: int, alpha: float = 0.1, change=np.asarray, **options
) -> Case:
    return make_trimmed_kmeans_case(change(make_rows(n, p, k, **options)), k, alpha, 5)


def make_untrimmed_case(
    n: int, p: int, k: int, target: float = 2, change=np.asarray, **options
) -> Case:
    return make_kmeans_case(change(make_rows(n, p, k, outliers=0, **options)), k, target)


JOBS = {
    "Trimmed k-means, 50 x 3, k = 2": lambda: make_trimmed_case(50, 3, 2),
    "Trimmed k-means, 5,000 x 1, k = 4": lambda: make_trimmed_case(5000, 1, 4),
    "Trimmed k-means, 2,000 x 500, k = 3": lambda: make_trimmed_case(2000, 500, 3, gap=8),
    "Trimmed k-means, 4,000 x 4, k = 200": lambda: make_trimmed_case(4000, 4, 200),
    "Trimmed k-means, alpha = 0.5, 3,000 x 5": lambda: make_trimmed_case(3000, 5, 4, 0.5),
    "Trimmed k-means, sorted rows, 30,000 x 3": lambda: make_trimmed_case(
        30_000, 3, 6, change=sort_by_first_column
    ),
    "Trimmed k-means, heavy ties, 10,000 x 3": lambda: make_trimmed_case(
        10_000, 3, 4, change=lambda x: (x / 2).round()
    ),
    "Trimmed k-means, overlapping, 10,000 x 5, k = 8": lambda: make_trimmed_case(
        10_000, 5, 8, gap=0.5
    ),
    "TCLUST, 200 x 6, k = 2": lambda: make_tclust_case(make_rows(200, 6, 2), 2, 5),
    "TCLUST, 3,000 x 40, k = 3": lambda: make_tclust_case(make_rows(3000, 40, 3), 3, 5),
    "k-means, 1,000 x 4, k = 3": lambda: make_untrimmed_case(1000, 4, 3),
    "k-means, 20,000 x 500, k = 10": lambda: make_untrimmed_case(20_000, 500, 10, 1, gap=8),
    "k-means, 20,000 x 4, k = 200": lambda: make_untrimmed_case(20_000, 4, 200),
    "k-means, overlapping, 300,000 x 5, k = 8": lambda: make_untrimmed_case(300_000, 5, 8, gap=0.5),
    "k-means, float32, 300,000 x 20, k = 10": lambda: make_untrimmed_case(
        300_000, 20, 10, change=np.float32
    ),
    "k-means, 10,000,000 x 2, k = 3": lambda: make_untrimmed_case(10**7, 2, 3),
    "LDA, 50 x 1": lambda: make_lda_case(*make_normal_classes(50, 1, 2)),
    "LDA, 10,000,000 x 2": lambda: make_lda_case(*make_normal_classes(10**7, 2, 2)),
    "LDA, 20,000 x 500": lambda: make_lda_case(*make_normal_classes(20_000, 500, 5), 1),
    "LDA, 100,000 x 20, 200 classes": lambda: make_lda_case(*make_normal_classes(100_000, 20, 200)),
    "Logistic, 20,000 x 100, 5 classes": lambda: make_logistic_case(20_000, 100, 5),
}
