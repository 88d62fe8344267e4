"""The solvers for the linear kernel, which work in feature space and must not form the kernel matrix."""

import pickle
from unittest.mock import patch

import cvxopt.solvers
import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from sklearn_perceptron_svm import KernelOneClassSVM, KernelSVC, theory
from sklearn_perceptron_svm._kernels.matrix import KernelMatrix
from sklearn_perceptron_svm._qp.linear import coordinate_descent, feature_space, proximal_point, sparse_system
from sklearn_perceptron_svm._qp.problem import SolverOptions
from sklearn_perceptron_svm._qp.solver import solve_dual
from sklearn_perceptron_svm._qp.state import Batch
from tests.helpers.datasets import generate_blobs, generate_documents
from tests.helpers.memory import measure_peak_megabytes
from tests.helpers.qp import build_kernel_operator, compute_certificate, generate_dual_problems
from tests.helpers.svm_reference import compute_svc_violations


def compute_relative_gap(model, X, y):
    """Return the relative duality gap of a linear `KernelSVC`, from its weights, scores and multipliers."""
    half_norm = (model.coef_**2).sum() / 2
    hinge = np.maximum(0, 1 - (2 * y - 1) * model.decision_function(X))
    return 1 - (abs(model.dual_coef_).sum() - half_norm) / (half_norm + model.C * hinge.sum())


def record_cvxopt_sizes(function):
    """Call `function`, and return the number of variables in each QP that it passed to cvxopt."""
    with patch("cvxopt.solvers.qp", wraps=cvxopt.solvers.qp) as qp:
        function()
    return [len(call.kwargs["h"]) // 2 for call in qp.call_args_list]


def generate_problems_with_fixed_variables(seed, n_constraints, X):
    """Return two random problems in which a tenth of the variables have equal bounds."""
    rng = np.random.default_rng(seed)
    problems = generate_dual_problems(rng, [400, 350], len(X), n_constraints, 10.0 ** rng.uniform(-3, 0.5))
    is_fixed = rng.random(750) < 0.1
    lower, upper = (np.where(is_fixed, problems.start, bound) for bound in (problems.lower, problems.upper))
    return problems._replace(lower=lower, upper=upper, rows=np.r_[rng.permutation(400), :350])


def generate_features(kind, seed):
    rng = np.random.default_rng(seed)
    if kind == "text":
        return generate_documents(400, 2500, seed)[0].toarray()
    X = rng.normal(size=(400, 5)) * 10.0 ** rng.uniform(-1, 1, 5)
    return X if kind == "dense" else np.c_[X, rng.random((400, 33)) < 0.04]


@settings(max_examples=20)
@given(st.integers(0, 2**32), st.sampled_from(["dense", "mixed", "text"]), st.sampled_from([1, 2]))
def test_linear_presolves_converge_on_general_problems(seed, kind, n_constraints):
    X = generate_features(kind, seed)
    kernel_operator, K = build_kernel_operator("linear", X)
    problems = generate_problems_with_fixed_variables(seed, n_constraints, X)
    batch = Batch(kernel_operator, problems, SolverOptions(), kernel_operator.typical_diagonal)
    if kind == "text":
        assert all(coordinate_descent.run_coordinate_descent(batch, problem)[1] for problem in range(2))
    else:
        assert proximal_point.run_proximal_point(batch, np.ones(2, dtype=bool))[1].all()
    solution = solve_dual(kernel_operator, problems, SolverOptions())
    assert compute_certificate(problems, K, solution, kernel_operator.features.to_array())[0].max() < 1e-7
    assert compute_certificate(problems, K, solution._replace(beta=batch.variables.beta, weights={}))[0].max() < 0.05


@pytest.mark.parametrize("data", [generate_blobs(20_000, n_features=10), generate_documents(800, 3000)])
def test_cvxopt_solves_small_subproblem_after_linear_presolve(data):
    model = KernelSVC(kernel="linear", max_iter=1)
    (size,) = record_cvxopt_sizes(lambda: model.fit(*data))
    assert np.count_nonzero(abs(model.dual_coef_) < 1) <= size < 800
    assert compute_svc_violations(model, *data) < 1e-6
    with patch("cvxopt.solvers.qp", side_effect=ArithmeticError), pytest.warns(match="violation|cvxopt failed"):
        model.set_params(tol=1e-6).fit(*data)
    assert 1e-5 < compute_svc_violations(model, *data) < 0.01


@pytest.mark.parametrize("kind", ["timestamp", "sentinel"])
def test_large_scale_dense_feature_keeps_cvxopt_subproblem_small(kind):
    X, y = generate_blobs(10_000, n_features=10)
    X[:, -1] = 1.7e9 + 1e7 * X[:, -1] if kind == "timestamp" else np.where(X[:, -1] > 1, 1e9, X[:, -1])
    model = KernelSVC(kernel="linear")
    assert max(record_cvxopt_sizes(lambda: model.fit(X, y))) < 500
    assert abs(compute_relative_gap(model, X, y)) < 1e-7
    assert compute_svc_violations(model, X, y) < 1e-7


@pytest.mark.parametrize("n_rows", [600, 6000])
@pytest.mark.parametrize("kind", ["rare", "three rows", "many sizes"])
def test_fit_converges_on_sparse_data_with_rare_large_scale_feature(kind, n_rows):
    rng = np.random.default_rng(1)
    documents, y = generate_documents(n_rows, 10_000)
    large_scale_columns = {
        "rare": (rng.random((n_rows, 1)) < 0.05) * rng.normal(1.7e9, 1e8, (n_rows, 1)),
        "three rows": (np.arange(n_rows) < 3)[:, None] * 1.7e9,
        "many sizes": (rng.random((n_rows, 3)) < 0.02) * 10 ** rng.uniform(3, 10, (n_rows, 3)),
    }[kind]
    X = sp.hstack([documents, large_scale_columns], format="csr")
    model = KernelSVC(kernel="linear")
    model.fit(X[:400], y[:400])  # Exclude compilation from the peak.
    assert measure_peak_megabytes(lambda: model.fit(X, y)) < 100
    assert compute_svc_violations(model, X, y) < (1e-6 if n_rows < 1000 else 1e-3)
    assert abs(compute_relative_gap(model, X, y)) < 1e-4


def test_small_scale_feature_changes_neither_strategy_nor_model():
    X, y = generate_blobs(300, n_classes=3, n_features=5)
    X_extended = np.c_[X, 1e-12 * np.random.default_rng(0).normal(size=300)]
    with patch.object(feature_space, "solve_in_feature_space", side_effect=AssertionError):
        scores = KernelSVC(kernel="linear").fit(X_extended, y).decision_function(X_extended)
    assert_allclose(scores, KernelSVC(kernel="linear").fit(X, y).decision_function(X), atol=1e-6)


def test_small_scale_feature_can_define_hard_margin():
    X, y = generate_blobs(300, n_features=5, gap=0)
    X[:, -1] = 1e-8 * y
    assert KernelSVC(kernel="linear", C=np.inf).fit(X, y).score(X, y) == 1


@pytest.mark.parametrize("kernel_name", ["linear", "rbf"])
def test_memory_of_wide_sparse_fit_depends_on_stored_entries(kernel_name):
    documents, y = generate_documents(500, 3000)
    column_indices = np.sort(np.random.default_rng(0).choice(2**26, 3000, replace=False))
    X_hashed = sp.csr_array((documents.data, column_indices[documents.indices], documents.indptr), shape=(500, 2**26))
    model = KernelSVC(kernel=kernel_name, gamma=0.1)
    expected = model.fit(documents, y).decision_function(documents)
    model.fit(X_hashed, y).predict(X_hashed)  # Exclude compilation from the peak.
    assert measure_peak_megabytes(lambda: pickle.loads(pickle.dumps(model.fit(X_hashed, y))).predict(X_hashed)) < 20
    assert len(pickle.dumps(model)) < 1e6
    assert_allclose(model.decision_function(X_hashed), expected, atol=1e-6)


@pytest.mark.parametrize("is_separable", [True, False])
def test_is_linearly_separable_solves_small_subproblems_on_sparse_data(is_separable):
    X, y = generate_documents(2000, 400)
    y = y if is_separable else y ^ (np.arange(2000) % 5 == 0)

    def check_separability():
        assert theory.is_linearly_separable(X, y) == is_separable

    assert max(record_cvxopt_sizes(check_separability), default=0) < 1000


def test_sparse_fit_computes_no_kernel_block():
    X, y = generate_documents(800, 3000)
    with patch.object(KernelMatrix, "compute_blocks", side_effect=AssertionError):
        model = KernelSVC(kernel="linear").fit(X, y)
    assert compute_svc_violations(model, X, y) < 1e-6
    assert abs(compute_relative_gap(model, X, y)) < 1e-6


def test_sparse_fit_falls_back_to_kernel_block_when_pcg_fails():
    X, y = generate_documents(800, 3000)
    with patch.object(sparse_system, "_MAX_MATVEC_COUNT", 0):
        model = KernelSVC(kernel="linear").fit(X, y)
    assert model.n_iter_[0] > 1
    assert compute_svc_violations(model, X, y) < 1e-6


@pytest.mark.parametrize("sentinel", [1e9, 1e12])
@pytest.mark.parametrize("seed", range(8))
def test_linear_one_class_reaches_optimum_with_sentinel_values(sentinel, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(2, size=(400, 3))
    X[rng.random(400) < 0.05, 0] = sentinel
    model = KernelOneClassSVM(kernel="linear", nu=0.5).fit(X)
    w = model.coef_[0]
    scores = model.decision_function(X)
    primal = w @ w / 2 + 200 * model.intercept_[0] + np.maximum(-scores, 0).sum()
    assert_allclose([primal, model.dual_objective_[0]], [w @ w / -2] * 2, rtol=1e-5)
