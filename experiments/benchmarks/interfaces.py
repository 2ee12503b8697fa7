"""One clustering and one classification through each interface, against the same peers."""

import dataclasses
import functools

import jax
import numpy as np
import pandas as pd
import polars as pl
from sklearn.compose import make_column_transformer
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import jaxdiscrim as jd
import jaxdiscrim.sklearn as js
from experiments.benchmarks.classification import make_lda_case, make_prediction_comparison
from experiments.benchmarks.clustering import make_trimmed_kmeans_case
from experiments.benchmarks.data import make_groups, make_normal_classes
from experiments.benchmarks.harness import Case, extrapolate_time

N_SETS = 8
INTERFACES = (
    "NumPy",
    "NumPy float32",
    "weights",
    "a pandas frame",
    "a polars frame",
    "the estimator",
    "a JAX array",
    "`jit`",
    f"`vmap` over {N_SETS} data sets",
)


def adapt_case_to_interface(
    interface: str, case: Case, procedure, estimator, x: np.ndarray, y
) -> Case:
    """Frames come with text labels, and JAX arrays are float32."""
    narrow, weights = x.astype(np.float32), np.ones(len(x))
    text_labels = None if y is None else np.array(["a", "b", "c", "d"], object)[y]
    in_pandas, in_polars, on_device = pd.DataFrame(x), pl.DataFrame(x), jax.device_put(narrow)
    stack = jax.device_put(np.stack([narrow * (1 + i / 100) for i in range(N_SETS)]))
    fit = functools.partial(procedure.fit, classes=None if y is None else range(4))
    jitted, mapped = jax.jit(fit), jax.jit(jax.vmap(fit, (0, None)))
    calls = [
        lambda: procedure.fit(x, y),
        lambda: procedure.fit(narrow, y),
        lambda: procedure.fit(x, y, weights=weights),
        lambda: procedure.fit(in_pandas, text_labels).named(None, None),
        lambda: procedure.fit(in_polars, text_labels).named(None, None),
        lambda: estimator.fit(x, y).result_,
        lambda: procedure.fit(on_device, y),
        lambda: jitted(on_device, y),
        lambda: jax.tree.map(lambda leaf: np.asarray(leaf)[0], mapped(stack, y)),
    ]
    repeats = N_SETS if interface == INTERFACES[-1] else 1
    peers = {name: extrapolate_time(peer, repeats) for name, peer in case.peers.items()}
    return dataclasses.replace(case, ours=calls[INTERFACES.index(interface)], peers=peers)


def make_clustering_case(interface: str) -> Case:
    x = make_groups(10_000, 6, 4, seed=1)[0]
    fitters = jd.TrimmedKMeans(4, 0.1), js.TrimmedKMeans(4, 0.1)
    return adapt_case_to_interface(
        interface, make_trimmed_kmeans_case(x, 4, 0.1, 5), *fitters, x, None
    )


def make_classification_case(interface: str) -> Case:
    x, y = make_normal_classes(300_000, 12, 4)
    return adapt_case_to_interface(interface, make_lda_case(x, y), jd.LDA(), js.LDA(), x, y)


def make_factor_case(n: int, dtype: str) -> Case:
    """Eight numeric columns and four factors of this pandas dtype, with 3 to 12 levels."""
    x, y = make_normal_classes(n, 12, 4)
    frame = pd.DataFrame(x[:, :8]).add_prefix("x")
    factor_names = [f"factor{index}" for index in range(4)]
    for name, column, level_count in zip(factor_names, x.T[8:], (3, 5, 8, 12), strict=True):
        levels = [f"level {code}" for code in range(level_count)]
        frame[name] = pd.qcut(column, level_count, levels).astype(dtype)

    def fit_pipeline(solver: str):
        encoder = OneHotEncoder(drop="first", sparse_output=False)
        columns = make_column_transformer((encoder, factor_names), remainder="passthrough")
        return make_pipeline(columns, LinearDiscriminantAnalysis(solver=solver)).fit(frame, y)

    peers = {
        f"OneHotEncoder and LDA ({solver})": functools.partial(fit_pipeline, solver)
        for solver in ("lsqr", "eigen", "svd")
    }
    return Case(lambda: jd.LDA().fit(frame, y), peers, 2, make_prediction_comparison(frame))


JOBS = {
    f"{job}, with {interface}": functools.partial(make, interface)
    for job, make in [
        ("Trimmed k-means, 10,000 x 6", make_clustering_case),
        ("LDA, 300,000 x 12", make_classification_case),
    ]
    for interface in INTERFACES
} | {
    f"LDA, {n:,} x 12, with four {kind} factors": functools.partial(make_factor_case, n, dtype)
    for n, kind, dtype in [
        (1000, "text", "str"),
        (300_000, "text", "str"),
        (300_000, "categorical", "category"),
    ]
}
