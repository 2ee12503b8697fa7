"""Heuchenne (1981): the worked example, and the comparison on real data that he left for later.

Usage: python experiments/heuchenne.py [figure.png]
"""

import sys
import warnings

import matplotlib.pyplot as plt
import pandas as pd
from sklearn import datasets

import jaxdiscrim as jd
import jaxdiscrim.plot

# Table A of the paper: the five one-digit predictors of each of the 20 rows, and its class.
ROWS = """36497 82970 58545 65628 42644 19568 81536 83759 06285 59302
          90845 45985 29489 90654 46837 27698 84260 74905 29816 91663"""
CLASSES = "34241344324334231424"

PATHS = {
    "greedy": ["g1", {2, 3}],
    "two groups": ["g2", {2, 3}, {1, 4}],
    "three groups": ["g2", "g4", {1, 4}],
    "no merging": ["g2", "g4", "g5", "g1"],
}

PROCEDURES = {
    "indicator": jd.IndicatorRegression(),
    "LDA": jd.LDA(),
    "logistic": jd.Logistic(),
    "stepwise LDA": jd.Stepwise(0, merge=False, max_features=5, final="lda"),
}


def run_worked_example():
    """Print the four paths. Return the greedy search, and a fit for every node of the tree."""
    rows = [list(map(int, row)) for row in ROWS.split()]
    x, y = pd.DataFrame(rows, columns=["g1", "g2", "g3", "g4", "g5"]), list(map(int, CLASSES))
    greedy = jd.Stepwise().fit(x, y)
    nodes = [greedy]
    for name, moves in PATHS.items():
        # A target of 1 is met at once, so only the forced moves are made.
        nodes += [jd.Stepwise(1, force=moves[:k]).fit(x, y) for k in range(len(moves) + 1)]
        fit = nodes[-1]
        print(f"{name}\n{fit.steps}\n{fit.bounds.headline()}\n{fit.left_out.headline()}\n")
    cross_validated = jd.cross_validate(jd.Stepwise(), x, y, folds="loo")
    print(f"The greedy search, repeated without each row\n{cross_validated}\n")
    return greedy, nodes


def compare_on_real_data():
    """Print the ten-fold error of each procedure, beside the indicator rule's bounds."""
    table = {}
    for name in ("iris", "wine", "breast_cancer"):
        x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
        fit = jd.IndicatorRegression().fit(x, y)
        results = {label: jd.cross_validate(p, x, y) for label, p in PROCEDURES.items()}
        table[name] = {"in-sample 2v": f"{fit.bounds.error:.3f}"} | {
            label: f"{result.error:.3f} ± {result.standard_error:.3f}"
            for label, result in results.items()
        }
    print(f"Ten-fold error, with its standard error\n{pd.DataFrame(table).T.to_string()}")


def main(path="heuchenne.png"):
    warnings.simplefilter("ignore", jd.FitWarning)  # The short paths mask classes, as expected.
    greedy, nodes = run_worked_example()
    compare_on_real_data()
    iris = datasets.load_iris()
    fit = jd.IndicatorRegression().fit(iris.data, iris.target_names[iris.target])
    layout = [["tree", "path"], ["tree", "iris"]]
    figure, panels = plt.subplot_mosaic(
        layout, figsize=(11, 7), width_ratios=[1.4, 1], layout="constrained"
    )
    jd.plot.stepwise_tree(nodes, ax=panels["tree"]).set_title("The worked example: four paths")
    jd.plot.stepwise_path(greedy, ax=panels["path"]).set_title("The greedy path")
    jd.plot.confusion(fit, ax=panels["iris"]).set_title("Iris: confusion and its bounds")
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
