"""Write one instance of everything that users store, with the `jaxdiscrim` that is on the path.

`version_0.pickle` comes from commit e64afb5, and `version_1.pickle` from the commit that added it:

    PYTHONPATH=CHECKOUT python tests/serialization/generate_fixture.py OUTPUT
"""

import dataclasses
import pickle
import sys
import warnings
from pathlib import Path

import numpy as np

import jaxdiscrim as jd
from jaxdiscrim import sklearn as estimators

CLUSTERERS = ["TrimmedKMeans", "TClust"]
CLASSIFIERS = ["LDA", "RobustLDA", "Logistic", "IndicatorRegression", "Stepwise"]


def describe_fields(value):
    """Convert a stored object to builtin containers and NumPy arrays, which any release opens."""
    if dataclasses.is_dataclass(value):
        return describe_fields(vars(value))
    if isinstance(value, dict):
        return {key: describe_fields(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return dict(enumerate(map(describe_fields, value)))
    return None if value is None else np.asarray(value)


def create_objects():
    model = jd.GaussianMixture([[-1, 0], [1, 0.5]])
    line = jd.GaussianMixture([-1, 1])
    skewed = jd.GaussianMixture([-1, 0, 1], variances=[1, 4, 2], labels=[0, 0, 1])
    study = jd.Study([1.0, 0.5], np.eye(2), n0=30, n1=30)
    x = np.asarray(model.draw(0, [30, 30]).x)
    y = np.repeat(["a", "b"], 30)
    procedures = {name: getattr(jd, name)(2) for name in CLUSTERERS}
    procedures |= {name: getattr(jd, name)() for name in CLASSIFIERS}
    fits = {name: procedure.fit(x, y) for name, procedure in procedures.items()}
    starts = 0, 1000
    return {
        "x": x,
        "y": y,
        "procedures": procedures,
        "fits": fits,
        "predictions": {name: np.asarray(fit.predict(x)) for name, fit in fits.items()},
        "estimators": {name: getattr(estimators, name)().fit(x, y) for name in procedures},
        "models": [model, skewed, jd.Contaminated(line, [5.0], 0.1, y=0)],
        "sample": jd.Sample(x, y, weights=np.arange(60) % 3),
        "study": study,
        "rules": [jd.bayes_rule(skewed), fits["TClust"].rule],
        "simulations": [jd.simulate(jd.LDA(), line, 20, 8, start=start) for start in starts],
        "monte_carlo": [jd.monte_carlo_error(study, 1000, start=start) for start in starts],
        "results": [
            jd.Status.OK,
            jd.TrimmedKMeans(2).fit(line),
            jd.simulate([jd.LDA(), jd.Logistic()], line, 40, 8).difference(),
            jd.bootstrap(jd.LDA(), x, y, n_replicates=8),
            jd.cross_validate(jd.LDA(), x, y),
            jd.choose_clusters(jd.TrimmedKMeans(2), x, ks=[1, 2]),
            jd.check_procedure(jd.LDA(), line),
            jd.worst_contamination(jd.LDA(), line, 0.05),
            jd.score_bounds(fits["LDA"].predict_proba(x), y),
            fits["IndicatorRegression"].bounds.two_class,
            jd.posterior_bounds(fits["LDA"].predict_proba(x)),
            jd.expansion_terms(study),
            jd.compare_designs(study),
            jd.sample_size(distance=2, n_features=2, excess=0.01),
            jd.optimize_design(np.eye(2), [1, 0.5], budget=40, partial_cost=0.4),
            jd.estimate_means(x, y, sigma=np.eye(2)),
        ],
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore", jd.FitWarning)
    objects = create_objects()
    Path(sys.argv[1]).write_bytes(pickle.dumps((objects, describe_fields(objects))))
