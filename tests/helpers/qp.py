"""Generators of dual problems for `solve_dual`, and a dense reference implementation of its certificate."""

import cvxopt.solvers
import numpy as np
from numpy.testing import assert_allclose
from sklearn.metrics.pairwise import rbf_kernel

from sklearn_perceptron_svm._kernels.distances import EUCLIDEAN, INNER_PRODUCT
from sklearn_perceptron_svm._kernels.functions import EXP, KernelFunction
from sklearn_perceptron_svm._kernels.hybrid_matrix import ColumnLayout
from sklearn_perceptron_svm._kernels.operators import ComputedKernel, LinearKernel, PrecomputedKernel
from sklearn_perceptron_svm._qp.problem import DualProblems


def build_kernel_operator(kind, X, gamma=0.3):
    """Return a kernel operator of this `kind` ("linear", "precomputed" or "rbf") on X, and its dense matrix."""
    if kind == "linear":
        return LinearKernel(ColumnLayout.choose(X, INNER_PRODUCT, False, 1).transform(X, 1), True), X @ X.T
    K = rbf_kernel(X, gamma=gamma)
    if kind == "precomputed":
        return PrecomputedKernel(K), K
    hybrid_matrix = ColumnLayout.choose(X, EUCLIDEAN, True, gamma).transform(X, gamma)
    return ComputedKernel(KernelFunction(EXP, 2 * gamma), hybrid_matrix), K


def generate_dual_problems(rng, sizes, n_rows, n_constraints, box_scale=1.0):
    """Return problems of these `sizes`. Rows may repeat, bounds need not contain 0, and the start fixes the sums."""
    size = sum(sizes)
    lower = box_scale * rng.normal(size=size) * rng.integers(2, size=size)
    upper = lower + box_scale * rng.uniform(0.1, 2, size)
    start = np.where(rng.random(size) < 0.5, lower, rng.uniform(lower, upper))
    constraint_index = np.arange(size) % 2 == 1 if n_constraints == 2 else None
    return DualProblems(
        np.cumsum([0, *sizes]),
        rng.integers(n_rows, size=size),
        rng.normal(size=size),
        lower,
        upper,
        start,
        constraint_index,
    )


def build_svc_problem(signs, C=1.0):
    """Return the dual of one binary C-SVC with these labels ±1."""
    rows = np.arange(len(signs))
    signed_bound = C * signs
    return DualProblems(
        np.array([0, len(signs)]),
        rows,
        signs,
        np.minimum(signed_bound, 0),
        np.maximum(signed_bound, 0),
        0 * signed_bound,
    )


def iter_problems(problems, K):
    """Yield each problem's slice of the variables, its kernel matrix, and one variable mask for each equality."""
    for start, stop in zip(problems.offsets, problems.offsets[1:], strict=False):
        problem_slice = slice(start, stop)
        constraint_index = problems.constraint_index
        constraint_masks = (
            np.ones((1, stop - start), bool)
            if constraint_index is None
            else np.array([~constraint_index[problem_slice], constraint_index[problem_slice]])
        )
        yield problem_slice, K[np.ix_(problems.rows[problem_slice], problems.rows[problem_slice])], constraint_masks


def compute_dense_optimum(K, linear_term, lower, upper, constraint_masks, sums):
    """Return the maximum of pᵀβ − ½βᵀKβ within the bounds and equalities, with p = `linear_term`, from cvxopt."""
    identity = np.eye(len(K))
    arrays = (
        K,
        -linear_term,
        np.vstack([identity, -identity]),
        np.r_[upper, -lower],
        constraint_masks.astype(float),
        sums,
    )
    options = {"show_progress": False, "abstol": 1e-10, "reltol": 1e-11}
    return -cvxopt.solvers.qp(*map(cvxopt.matrix, arrays), options=options)["primal objective"]


def compute_certificate(problems, K, solution, X=None):
    """Assert feasibility, and return each problem's violation, objective and duality gap, from their definitions."""
    certificates = []
    for (problem_slice, block, constraint_masks), intercepts in zip(
        iter_problems(problems, K), solution.intercepts, strict=True
    ):
        beta, lower, upper, linear_term = (
            array[problem_slice] for array in (solution.beta, problems.lower, problems.upper, problems.linear_term)
        )
        assert (lower <= beta).all()
        assert (beta <= upper).all()
        sums = constraint_masks @ problems.start[problem_slice]
        assert_allclose(constraint_masks @ beta, sums, atol=1e-11 * abs(beta).sum())

        neg_gradient = linear_term - block @ beta
        weights = solution.weights.get(len(certificates))
        if weights is not None:  # The primal weights are more accurate than Xᵀβ, so they define the gradient.
            assert_allclose(beta @ X[problems.rows[problem_slice]], weights, atol=1e-6)
            neg_gradient = linear_term - X[problems.rows[problem_slice]] @ weights
        violation = max(
            neg_gradient[mask & (beta < upper)].max(initial=-np.inf)
            - neg_gradient[mask & (beta > lower)].min(initial=np.inf)
            for mask in constraint_masks
        )

        objective = linear_term @ beta - beta @ block @ beta / 2
        multipliers = intercepts[: len(constraint_masks)]
        excess = neg_gradient - multipliers @ constraint_masks
        primal = beta @ block @ beta / 2 + multipliers @ sums + np.maximum(lower * excess, upper * excess).sum()
        certificates.append((max(violation, 0), objective, primal - objective))
    return np.transpose(certificates)
