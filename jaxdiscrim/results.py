"""The types of what the calls return, for annotations and for looking up their fields."""

from jaxdiscrim._analysis.error.posterior_bounds import PosteriorBounds
from jaxdiscrim._analysis.influence.estimates import Estimates
from jaxdiscrim._analysis.influence.influential_rows import InfluentialRows
from jaxdiscrim._analysis.influence.procedure_check import ProcedureCheck
from jaxdiscrim._analysis.influence.worst_case import WorstContamination
from jaxdiscrim._analysis.resampling.bootstrap import Bootstrap
from jaxdiscrim._analysis.resampling.comparison import CrossValidationComparison, PairedDifference
from jaxdiscrim._analysis.resampling.cross_validation_result import CrossValidation
from jaxdiscrim._analysis.resampling.learning_curve_result import LearningCurve
from jaxdiscrim._analysis.resampling.simulation_result import Difference
from jaxdiscrim._metrics.score_bounds import Bounds, TwoClassBrackets
from jaxdiscrim._model_selection.cluster_choice import ClusterChoice
from jaxdiscrim._planning.designs.comparison import DesignComparison
from jaxdiscrim._planning.designs.estimators import MeanEstimates
from jaxdiscrim._planning.expected_error.expansion import (
    ExpansionTerms,
)
from jaxdiscrim._planning.optimization.allocation import Allocation
from jaxdiscrim._planning.optimization.sample_size_result import SampleSize
from jaxdiscrim._procedures.clustering.tclust_fit import TClustFit
from jaxdiscrim._procedures.clustering.trimmed_kmeans import TrimmedKMeansFit
from jaxdiscrim._procedures.covariance.scatter import ScatterFit
from jaxdiscrim._procedures.discriminant.indicator import IndicatorFit
from jaxdiscrim._procedures.discriminant.lda_fit import LDAFit
from jaxdiscrim._procedures.discriminant.qda_fit import QDAFit
from jaxdiscrim._procedures.discriminant.robust_lda import RobustLDAFit
from jaxdiscrim._procedures.logistic.procedure import LogisticFit
from jaxdiscrim._procedures.stepwise.fit import StepwiseFit
from jaxdiscrim._procedures.stepwise.search import Step, Steps
from jaxdiscrim._trimming.multistart.rival import Rival

__all__ = [
    "Allocation",
    "Bootstrap",
    "Bounds",
    "ClusterChoice",
    "CrossValidation",
    "CrossValidationComparison",
    "DesignComparison",
    "Difference",
    "Estimates",
    "ExpansionTerms",
    "IndicatorFit",
    "InfluentialRows",
    "LDAFit",
    "LearningCurve",
    "LogisticFit",
    "MeanEstimates",
    "PairedDifference",
    "PosteriorBounds",
    "ProcedureCheck",
    "QDAFit",
    "Rival",
    "RobustLDAFit",
    "SampleSize",
    "ScatterFit",
    "Step",
    "Steps",
    "StepwiseFit",
    "TClustFit",
    "TrimmedKMeansFit",
    "TwoClassBrackets",
    "WorstContamination",
]
