import numpy as np
import pytest

import jaxdiscrim as jd
from jaxdiscrim._planning.optimization.integer_search import IntegerDesignProblem
from tests.planning.oracles import MU, SIGMA

PRECISIONS = np.array([np.linalg.inv(SIGMA), np.eye(2)])


def compute_design_errors(counts, mu, prior1, precisions=PRECISIONS):
    lams = np.linalg.inv(np.tensordot(counts, precisions, 1))
    lam, lam1 = np.moveaxis(lams, -3, 0)
    return jd.exact_error(jd.Study(mu, SIGMA, lam, 1, 1, prior1, lam1=lam1))


def enumerate_maximal_designs(costs, budget):
    """Every design whose remaining budget cannot pay for one more partial row of class 1."""
    costs = np.ravel(costs)
    counts = np.indices((budget / costs[:-1] + 1).astype(int)).reshape(len(costs) - 1, -1).T
    counts = np.c_[counts, (budget - counts @ costs[:-1]) // costs[-1]].reshape(len(counts), 2, -1)
    return counts[(counts >= 0).all(axis=(1, 2)) & counts.any(axis=2).all(axis=1)]


def get_row_counts(allocation):
    return np.c_[allocation.n_complete, allocation.n_partial]


@pytest.mark.parametrize(
    ("mu", "prior1", "costs", "budget"),
    [(MU, 0.3, [[7, 3], [11, 4]], 200), ([0.3, 0.4], 0.8, [[2, 1.5], [3, 1]], 50)],
)
def test_optimize_design_is_no_worse_than_brute_force(mu, prior1, costs, budget):
    costs = np.array(costs)
    cost_options = {"complete_cost": costs[:, 0], "partial_cost": costs[:, 1:]}
    best = jd.optimize_design(SIGMA, mu, budget=budget, prior1=prior1, **cost_options)
    assert best.n_complete.dtype.kind == "i"
    assert best.cost == (get_row_counts(best) * costs).sum() <= budget
    assert best.error == pytest.approx(
        compute_design_errors(get_row_counts(best), mu, prior1), rel=1e-12
    )
    assert best.error == pytest.approx(jd.exact_error(best.study), rel=1e-12)
    designs = np.resize(
        enumerate_maximal_designs(costs, budget), (8192, 2, 2)
    )  # One shape compiles once.
    assert len(enumerate_maximal_designs(costs, budget)) <= len(designs)
    assert best.error <= compute_design_errors(designs, mu, prior1).min() * (1 + 1e-12)


def test_worst_direction_is_no_worse_than_brute_force():
    angles = np.linspace(0, np.pi, 16, endpoint=False)
    values, vectors = np.linalg.eigh(SIGMA)
    mu = 2.5 * np.c_[np.cos(angles), np.sin(angles)] * np.sqrt(values) @ vectors.T
    best = jd.optimize_design(
        SIGMA, distance=2.5, budget=60, complete_cost=5, partial_cost=3, prior1=0.3
    )
    designs = np.concatenate(
        [get_row_counts(best)[None], enumerate_maximal_designs([5, 3, 5, 3], 60)]
    )
    worst = compute_design_errors(designs[:, None], mu, 0.3).max(axis=1)
    assert best.error == pytest.approx(worst[0], rel=1e-10)
    assert best.error == pytest.approx(worst.min(), rel=1e-10)
    assert "expected error" in repr(best)


def test_large_budget_allocation_matches_the_first_order_formula():
    best = jd.optimize_design(SIGMA, MU, budget=1e5, partial_cost=10, prior1=0.1)
    c = np.log(1 / 9) / 3
    ratio = np.sqrt((1 + (1.5 + c) ** 2) / (1 + (1.5 - c) ** 2))
    assert best.n_complete[1] / best.n_complete[0] == pytest.approx(ratio, rel=1e-3)
    assert not best.n_partial.any()


def test_partial_rows_must_cover_every_feature():
    options = {"complete_cost": 100, "partial_cost": [1, 2], "observed": np.eye(2)}
    best = jd.optimize_design(SIGMA, MU, budget=6, **options)
    assert best.n_partial.tolist() == [[1, 1], [1, 1]]
    with pytest.raises(ValueError, match=r"too small.*costs 6"):
        jd.optimize_design(SIGMA, MU, budget=5, **options)


def test_costs_that_are_not_exact_in_binary_use_the_whole_budget():
    problem = IntegerDesignProblem(np.full((2, 1), 0.1), np.ones((1, 1), bool), 0.6)
    best = problem.search(lambda designs: (1 / designs).sum(axis=(1, 2)), np.ones((2, 1)))
    assert best.tolist() == [[3], [3]]
