"""The procedures as scikit-learn estimators, for pipelines, grid search and cloning.

Each takes the settings of the procedure of the same name. After `fit`, `result_` holds that
procedure's result, and each of its fields is an attribute with a trailing underscore.
"""

from jaxdiscrim._core.extras import require_extra

require_extra("sklearn", "sklearn")

from jaxdiscrim.sklearn._classifiers import (
    LDA,
    QDA,
    IndicatorRegression,
    Logistic,
    RobustLDA,
    Stepwise,
)
from jaxdiscrim.sklearn._clusterers import TClust, TrimmedKMeans
from jaxdiscrim.sklearn._scatter import MCD, SEstimator

__all__ = [
    "LDA",
    "MCD",
    "QDA",
    "IndicatorRegression",
    "Logistic",
    "RobustLDA",
    "SEstimator",
    "Stepwise",
    "TClust",
    "TrimmedKMeans",
]
