"""The solver through the estimators: the presolve, the cvxopt stage, and termination."""

from unittest.mock import patch

import cvxopt.solvers
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics.pairwise import rbf_kernel

from sklearn_perceptron_svm import KernelSVC
from sklearn_perceptron_svm._qp.interior_point import step_qp
from sklearn_perceptron_svm._qp.presolve import shrinking
from tests.helpers.datasets import generate_blobs
from tests.helpers.random_problems import draw_svm_problem
from tests.helpers.svm_reference import compute_svc_violations


def test_solver_stops_early_when_roundoff_dominates():
    model, *data = draw_svm_problem(1109)  # A cubic kernel on inner products near 1e7.
    with patch.object(shrinking, "run_smo", wraps=shrinking.run_smo) as smo, pytest.warns(ConvergenceWarning):
        model.fit(*data)
    assert smo.call_count < 1000


@pytest.mark.parametrize(
    ("shape", "parameters"),
    [
        ((300,), {}),
        ((1500, 5, 10), {"C": 10}),
        ((3000, 2, 100), {}),  # thousands of free multipliers
        ((30_000, 2, 10), {}),
        ((3000, 2, 10), {"kernel": "linear", "tol": 1e-6}),  # A proximal step can end far below presolve_tol.
    ],
)
def test_cvxopt_reduces_violation_left_by_presolve(shape, parameters):
    X, y = generate_blobs(*shape)

    def take_zero_step(system, variables, *_):
        return variables.beta.copy(), np.zeros(len(variables.beta) + system.n_auxiliary)

    with patch("cvxopt.solvers.qp", wraps=cvxopt.solvers.qp) as solve:
        violation = KernelSVC(**parameters).fit(X, y).kkt_violation_.max()
    with patch.object(step_qp, "solve_step_qp", take_zero_step), pytest.warns(ConvergenceWarning):
        presolve_violation = KernelSVC(max_iter=1, **parameters).fit(X, y).kkt_violation_.max()
    assert solve.called
    assert 5 * violation < presolve_violation < 3e-3
    assert violation < 1e-3


@pytest.mark.parametrize(
    ("shape", "parameters"),
    [
        ((5000, 2, 5), {"C": 10}),  # sampled working sets and shrinking
        ((3000, 2, 5), {"shrinking": False}),
        ((3000, 2, 120), {}),  # a row cache
        ((3000, 2, 120), {"cache_size": 16}),  # a row cache that evicts
        ((3000, 2, 120), {"cache_size": 0.01}),  # no cache
        ((3000, 6, 10), {"C": 10}),  # several batches of pairs
        ((4000, 3, 10), {"kernel": "linear", "C": 1000}),
    ],
)
def test_fit_meets_tol_with_every_cache_and_shrinking_strategy(shape, parameters):
    X, y = generate_blobs(*shape)
    with patch("cvxopt.solvers.qp", wraps=cvxopt.solvers.qp) as solve:
        model = KernelSVC(**parameters).fit(X, y)
    assert solve.called
    if model.kernel == "rbf":  # The reference in extended precision would be slow here.
        X = rbf_kernel(X, gamma=model.gamma_)
        model.kernel = "precomputed"
    assert_allclose(compute_svc_violations(model, X, y), model.kkt_violation_, atol=1e-8)
    assert model.kkt_violation_.max() <= 1e-3


def test_working_sets_do_not_alternate_when_free_multipliers_exceed_their_size():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(15_000, 10))
    y = rng.integers(2, size=15_000)
    with patch.object(shrinking, "select_working_sets", wraps=shrinking.select_working_sets) as select:
        assert KernelSVC(C=100).fit(X, y).kkt_violation_ < 1e-3
    assert select.call_count < 1000  # Alternating between two working sets needs four times as many.


def test_fit_without_presolve_gives_same_model():
    X, y = generate_blobs(900)
    model = KernelSVC(presolve=False, max_iter=1).fit(X, y)
    assert_allclose(model.decision_function(X), KernelSVC().fit(X, y).decision_function(X), atol=1e-6)
