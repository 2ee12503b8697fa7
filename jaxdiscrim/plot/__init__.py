"""Figures, on Matplotlib. Each function takes `ax=` and returns the axes that it drew on."""

from jaxdiscrim._core.extras import require_extra

require_extra("matplotlib", "plot")

from jaxdiscrim.plot._classification import confusion, stepwise_path, stepwise_tree
from jaxdiscrim.plot._clustering import cluster_choice, clusters
from jaxdiscrim.plot._planning import design_curves, design_map, learning_curve
from jaxdiscrim.plot._probabilities import calibration, roc
from jaxdiscrim.plot._scatter import distances
from jaxdiscrim.plot._sensitivity import (
    efficiency_curves,
    influence_curve,
    influence_surface,
    maximum_error,
)
from jaxdiscrim.plot._simulation import (
    breakdown_curves,
    removal_path,
    row_influence,
    simulated_errors,
)

__all__ = [
    "breakdown_curves",
    "calibration",
    "cluster_choice",
    "clusters",
    "confusion",
    "design_curves",
    "design_map",
    "distances",
    "efficiency_curves",
    "influence_curve",
    "influence_surface",
    "learning_curve",
    "maximum_error",
    "removal_path",
    "roc",
    "row_influence",
    "simulated_errors",
    "stepwise_path",
    "stepwise_tree",
]
