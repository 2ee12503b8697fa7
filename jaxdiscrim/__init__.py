"""How often will this classification rule be wrong, and what does that depend on?"""

from jaxdiscrim._execution import provenance as _provenance  # First: it records the source files.

# isort: split
from jaxdiscrim._analysis.error.bayes import bayes_rule
from jaxdiscrim._analysis.error.error_rate import error_rate
from jaxdiscrim._analysis.error.posterior_bounds import posterior_bounds
from jaxdiscrim._analysis.influence.efficiency import efficiency, excess_error
from jaxdiscrim._analysis.influence.empirical import empirical_influence, standard_errors
from jaxdiscrim._analysis.influence.estimates import summarize_estimates
from jaxdiscrim._analysis.influence.gross_error import gross_error_sensitivity
from jaxdiscrim._analysis.influence.influential_rows import find_influential_rows
from jaxdiscrim._analysis.influence.population import influence
from jaxdiscrim._analysis.influence.procedure_check import check_procedure
from jaxdiscrim._analysis.influence.variance import compute_asymptotic_variance
from jaxdiscrim._analysis.influence.worst_case import worst_contamination
from jaxdiscrim._analysis.resampling.bootstrap import bootstrap
from jaxdiscrim._analysis.resampling.cross_validation import cross_validate
from jaxdiscrim._analysis.resampling.learning_curve import estimate_learning_curve
from jaxdiscrim._analysis.resampling.robustness import breakdown_point, sensitivity_curve
from jaxdiscrim._analysis.resampling.simulation import simulate
from jaxdiscrim._analysis.resampling.simulation_result import Simulation
from jaxdiscrim._core.pytree import Pytree, static
from jaxdiscrim._core.status import FitWarning, Status
from jaxdiscrim._distributions.base import CellMoments, ClassMoments, Distribution
from jaxdiscrim._distributions.cells import CellIntegrals, Cells
from jaxdiscrim._distributions.models.base import Model
from jaxdiscrim._distributions.models.contaminated import Contaminated
from jaxdiscrim._distributions.models.gaussian_mixture import GaussianMixture
from jaxdiscrim._distributions.models.student_mixture import StudentMixture
from jaxdiscrim._distributions.sample import Sample
from jaxdiscrim._fitting.fit import Fit
from jaxdiscrim._fitting.procedure import HostProcedure, Procedure
from jaxdiscrim._metrics.score_bounds import score_bounds
from jaxdiscrim._model_selection.cluster_choice import choose_clusters
from jaxdiscrim._planning.designs.comparison import compare_designs, paradox_threshold
from jaxdiscrim._planning.designs.designs import (
    brailovsky_design,
    overlap_design,
    pattern_design,
    supplement_design,
)
from jaxdiscrim._planning.designs.estimators import estimate_means
from jaxdiscrim._planning.expected_error.exact import exact_error
from jaxdiscrim._planning.expected_error.expansion import (
    expansion_error,
    expansion_terms,
    okamoto_error,
)
from jaxdiscrim._planning.expected_error.monte_carlo import MonteCarloError, monte_carlo_error
from jaxdiscrim._planning.optimization.allocation import optimize_design
from jaxdiscrim._planning.study.study import Study
from jaxdiscrim._procedures.clustering.tclust import TClust
from jaxdiscrim._procedures.clustering.trimmed_kmeans import TrimmedKMeans
from jaxdiscrim._procedures.covariance.mcd import MCD
from jaxdiscrim._procedures.covariance.s_estimator import SEstimator
from jaxdiscrim._procedures.discriminant.indicator import IndicatorRegression
from jaxdiscrim._procedures.discriminant.lda import LDA
from jaxdiscrim._procedures.discriminant.qda import QDA
from jaxdiscrim._procedures.discriminant.robust_lda import RobustLDA
from jaxdiscrim._procedures.logistic.procedure import Logistic
from jaxdiscrim._procedures.stepwise.procedure import Stepwise
from jaxdiscrim._rules.base import Rule
from jaxdiscrim._rules.rules import LinearRule, NearestCenterRule, QuadraticRule
from jaxdiscrim._sample_size.sample_size import sample_size
from jaxdiscrim._serialization.pickling import load_pickle

__version__ = "0.1.0"

__all__ = [  # noqa: RUF022
    # Clustering
    "TrimmedKMeans",
    "TClust",
    "choose_clusters",
    # Robust location and scatter
    "MCD",
    "SEstimator",
    # Classification
    "LDA",
    "QDA",
    "RobustLDA",
    "Logistic",
    "IndicatorRegression",
    "Stepwise",
    "cross_validate",
    "summarize_estimates",
    "score_bounds",
    "posterior_bounds",
    # Distributions and rules
    "Sample",
    "GaussianMixture",
    "StudentMixture",
    "Contaminated",
    "LinearRule",
    "NearestCenterRule",
    "QuadraticRule",
    "bayes_rule",
    "error_rate",
    # Any procedure, on a model
    "influence",
    "gross_error_sensitivity",
    "worst_contamination",
    "excess_error",
    "efficiency",
    "compute_asymptotic_variance",
    "simulate",
    # Any procedure, on data
    "empirical_influence",
    "standard_errors",
    "bootstrap",
    "sensitivity_curve",
    "breakdown_point",
    "find_influential_rows",
    "estimate_learning_curve",
    # Planning a study
    "Study",
    "exact_error",
    "monte_carlo_error",
    "expansion_error",
    "expansion_terms",
    "okamoto_error",
    "sample_size",
    "optimize_design",
    "brailovsky_design",
    "overlap_design",
    "supplement_design",
    "pattern_design",
    "estimate_means",
    "compare_designs",
    "paradox_threshold",
    # Writing a procedure or a model
    "Procedure",
    "HostProcedure",
    "Distribution",
    "Model",
    "ClassMoments",
    "CellMoments",
    "Cells",
    "CellIntegrals",
    "Rule",
    "Fit",
    "Pytree",
    "static",
    "check_procedure",
    # Stored results
    "load_pickle",
    # Failures
    "Status",
    "FitWarning",
    # Results that can be joined from pieces; `jaxdiscrim.results` has the other types
    "MonteCarloError",
    "Simulation",
]

_provenance.record_namespaces()
