"""`solve_dual` against a dense reference, with any linear term, any bounds, and one or two equalities."""

from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from sklearn_perceptron_svm._kernels.stored_blocks import StoredBlocks
from sklearn_perceptron_svm._qp.interior_point.block_system import BlockSystem
from sklearn_perceptron_svm._qp.problem import DualProblems, SolverOptions
from sklearn_perceptron_svm._qp.solver import solve_dual
from tests.helpers.qp import (
    build_kernel_operator,
    build_svc_problem,
    compute_certificate,
    compute_dense_optimum,
    generate_dual_problems,
    iter_problems,
)


def generate_degenerate_problem(rng, n_rows, n_features, n_constraints=1):
    """Return a kernel operator, its matrix, and a problem with random 15% positives: many nearly active bounds."""
    kernel_operator, K = build_kernel_operator("rbf", rng.normal(size=(n_rows, n_features)), 1 / n_features)
    signs = np.where(rng.random(n_rows) < 0.15, 1.0, -1.0)
    problems = build_svc_problem(signs)
    if n_constraints == 2:
        problems = problems._replace(start=signs / 2 / np.where(signs > 0, 1, 6), constraint_index=signs < 0)
    return kernel_operator, K, problems


@settings(max_examples=60)
@given(st.integers(0, 2**32), st.sampled_from(["rbf", "linear", "precomputed"]), st.sampled_from([1, 2]), st.booleans())
def test_solve_dual_matches_dense_reference(seed, kind, n_constraints, presolve):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(150, rng.choice([2, 10])))
    kernel_operator, K = build_kernel_operator(kind, X)
    sizes = rng.choice([6, 20, 120], size=rng.integers(1, 4))
    problems = generate_dual_problems(rng, sizes, len(K), n_constraints, 10.0 ** rng.uniform(-3, 2))
    solution = solve_dual(kernel_operator, problems, SolverOptions(presolve=presolve))
    violation, objective, _ = compute_certificate(problems, K, solution, X)
    assert violation.max() < 1e-7
    assert_allclose(solution.violation, violation, atol=1e-9)
    assert_allclose(solution.objective, objective, rtol=1e-8, atol=1e-12)
    for (problem_slice, block, constraint_masks), problem_objective in zip(
        iter_problems(problems, K), objective, strict=True
    ):
        arrays = problems.linear_term[problem_slice], problems.lower[problem_slice], problems.upper[problem_slice]
        assert problem_objective == pytest.approx(
            compute_dense_optimum(block, *arrays, constraint_masks, constraint_masks @ problems.start[problem_slice]),
            rel=1e-7,
            abs=1e-8,
        )


@pytest.mark.parametrize("n_constraints", [1, 2])
@pytest.mark.parametrize(
    ("n_features", "options"),
    [
        (3, {}),  # working sets and shrinking
        (3, {"shrinking": False}),
        (120, {}),  # a cache, and conjugate gradients in float32
        (120, {"cache_bytes": 4e6}),  # neither the columns nor the block fit
        (120, {"tol": 1e-8}),  # conjugate gradients in float64
    ],
)
def test_solve_dual_certificate_has_float64_accuracy_on_large_problems(n_features, options, n_constraints):
    rng = np.random.default_rng(0)
    kernel_operator, K = build_kernel_operator("rbf", rng.normal(size=(2500, n_features)), 1 / n_features)
    problems = generate_dual_problems(rng, [2500, 700], len(K), n_constraints, 3)
    problems = problems._replace(rows=np.r_[rng.permutation(2500), :700])
    solution = solve_dual(kernel_operator, problems, SolverOptions(**options))
    violation, objective, gap = compute_certificate(problems, K, solution)
    assert violation[0] < options.get("tol", 1e-3)
    assert violation[1] < 1e-7
    assert_allclose(solution.violation, violation, atol=1e-10)
    assert_allclose(solution.objective, objective, rtol=1e-11)
    assert_allclose(solution.gap, gap, atol=1e-7)


def test_solve_dual_certificate_is_unaffected_by_float32_roundoff():
    # The kernel is nearly constant, so float32 round-off accumulates with one sign and exceeds presolve_tol.
    rng = np.random.default_rng(0)
    X = rng.normal(size=(4000, 5))
    kernel_operator, K = build_kernel_operator("rbf", X, 1e-4)
    signs = np.sign(X[:, 0] + rng.normal(size=4000))
    rows = np.argsort(signs)
    problems = build_svc_problem(signs[rows], 100)._replace(rows=rows)
    solution = solve_dual(kernel_operator, problems, SolverOptions())
    violation, objective, _ = compute_certificate(problems, K, solution)
    assert violation < 1e-7
    assert_allclose(solution.violation, violation, atol=1e-9)
    assert_allclose(solution.objective, objective, rtol=1e-10)


def test_float32_roundoff_needs_no_second_outer_iteration():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2500, 100))
    kernel_operator, K = build_kernel_operator("rbf", X, 1e-3)
    problems = build_svc_problem(np.sign(X[:, 0] + rng.normal(size=2500)), 100)
    solution = solve_dual(kernel_operator, problems, SolverOptions())
    assert solution.n_outer_iterations == 1
    assert compute_certificate(problems, K, solution)[0] < 3e-4


def test_solve_dual_reaches_1e_7_with_a_thousand_free_multipliers():
    rng = np.random.default_rng(0)
    kernel_operator, K = build_kernel_operator("rbf", rng.normal(size=(1000, 8)), 0.5)
    problems = build_svc_problem(rng.choice([-1.0, 1.0], 1000), 100)
    solution = solve_dual(kernel_operator, problems, SolverOptions())
    assert np.count_nonzero(solution.beta % 100) > 900
    assert compute_certificate(problems, K, solution)[0] < 1e-7


@pytest.mark.parametrize(("n_features", "n_constraints"), [(1, 1), (2, 1), (3, 1), (2, 2)])
def test_solve_dual_solves_degenerate_problem_with_small_factorizations(n_features, n_constraints):
    kernel_operator, K, problems = generate_degenerate_problem(
        np.random.default_rng(0), 3000, n_features, n_constraints
    )
    with patch.object(BlockSystem, "factor", autospec=True, side_effect=BlockSystem.factor) as factor:
        solution = solve_dual(kernel_operator, problems, SolverOptions())
    assert compute_certificate(problems, K, solution)[0] < 1e-7
    assert sum(len(call.args[1]) ** 3 for call in factor.call_args_list) < 5 * 3000**3


# With cache_bytes=0, most of the kernel block is not stored.
@pytest.mark.parametrize(
    ("cluster_size", "max_matvec_count", "cache_bytes"), [(2, 150, 2e8), (6, 250, 2e8), (2, 450, 0)]
)
def test_pcg_needs_few_matvecs_on_tight_clusters(cluster_size, max_matvec_count, cache_bytes):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1800 // cluster_size, 10)).repeat(cluster_size, axis=0) + 0.01 * rng.normal(size=(1800, 10))
    kernel_operator, K = build_kernel_operator("rbf", X, 2.0)
    problems = build_svc_problem(rng.choice([-1.0, 1.0], 1800), 1e4)
    with patch.object(StoredBlocks, "add_product", autospec=True, side_effect=StoredBlocks.add_product) as matvec:
        solution = solve_dual(kernel_operator, problems, SolverOptions(cache_bytes=cache_bytes))
    assert compute_certificate(problems, K, solution)[0] < 1e-3
    assert matvec.call_count < max_matvec_count


@pytest.mark.parametrize("n_constraints", [1, 2])
def test_duality_gap_of_unconverged_problem_is_primal_minus_dual(n_constraints):
    rng = np.random.default_rng(0)
    kernel_operator, K = build_kernel_operator("rbf", rng.normal(size=(200, 5)))
    problems = generate_dual_problems(rng, [200], len(K), n_constraints)
    with patch("cvxopt.solvers.qp", side_effect=ArithmeticError):
        approximate = solve_dual(kernel_operator, problems, SolverOptions(max_outer_iterations=1))
    violation, objective, gap = compute_certificate(problems, K, approximate)
    assert_allclose([approximate.violation, approximate.gap], [violation, gap], rtol=1e-6)
    assert gap > solve_dual(kernel_operator, problems, SolverOptions()).objective - objective > 1e-8


def test_violation_scale_follows_intercept():
    kernel_operator, K = build_kernel_operator("rbf", np.random.default_rng(0).normal(size=(300, 2)))
    upper = np.full(300, 1e-6)
    problems = DualProblems(
        np.array([0, 300]),
        np.arange(300),
        0 * upper,
        0 * upper,
        upper,
        upper * (np.arange(300) < 30),
        scale=(0.0, 1.0, 0.0),
    )
    solution = solve_dual(kernel_operator, problems, SolverOptions())
    assert_allclose(solution.violation_scale, -solution.intercepts[:, 0], rtol=1e-6)
    assert compute_certificate(problems, K, solution)[0] < 1e-7 * solution.violation_scale


def test_solve_dual_flags_only_the_unbounded_problem():
    kernel_operator, _ = build_kernel_operator("rbf", np.array([[0.0], [1.0]]))
    signs = np.array([1.0, -1, 1, -1])
    lower = np.where(signs < 0, -np.inf, 0)
    upper = np.where(signs > 0, np.inf, 0)
    solution = solve_dual(
        kernel_operator,
        DualProblems(np.array([0, 2, 4]), np.array([0, 0, 0, 1]), signs, lower, upper, 0 * signs),
        SolverOptions(),
    )
    assert solution.is_unbounded.tolist() == [True, False]
    assert_allclose(solution.beta[2:], signs[2:] / (1 - np.exp(-0.3)))
