"""`BlockSystem`, which factors and solves the KKT systems of the interior-point method."""

from unittest.mock import patch

import numpy as np
import pytest

from sklearn_perceptron_svm._kernels.stored_blocks import StoredBlocks
from sklearn_perceptron_svm._qp.interior_point import partial_cholesky
from sklearn_perceptron_svm._qp.interior_point.block_system import BlockSystem
from sklearn_perceptron_svm._qp.problem import DualProblems, SolverOptions
from sklearn_perceptron_svm._qp.state import Batch
from tests.helpers.qp import build_kernel_operator


def build_block_system(size, rng):
    """Return the KKT system of a problem whose multipliers are all free, and its quadratic term P."""
    kernel_operator, _ = build_kernel_operator("rbf", rng.normal(size=(size, 12)), gamma=0.1)
    ones = np.ones(size)
    batch = Batch(
        kernel_operator,
        DualProblems(np.array([0, size]), np.arange(size), ones, -ones, ones, 0 * ones),
        SolverOptions(),
        1.0,
    )
    batch.states["violation_scale"] = 1
    batch.states["n_free"] = size
    batch.states["target_tol"] = 1e-7
    system = BlockSystem(StoredBlocks(batch.matrix, np.float64, 1e9), batch.variables, batch.states, 1, 1e9)
    P = np.zeros((size, size))
    for unit_vector, row in zip(np.eye(size), P, strict=True):
        system.add_hessian_product(unit_vector, row)
    return system, P


def test_factor_reuses_panels_before_first_changed_barrier_term():
    rng = np.random.default_rng(0)
    system, P = build_block_system(400, rng)
    barrier = np.full(400, 1e-12)
    for first_changed, n_panels in [(0, 4), (350, 1), (200, 2), (400, 0)]:
        barrier = barrier * rng.uniform(0.5, 1, 400) ** (barrier < 1e-9)
        if 0 < first_changed < 400:
            barrier[first_changed] += 100
        with patch.object(partial_cholesky, "factor_panel", wraps=partial_cholesky.factor_panel) as factor_panel:
            system.factor(barrier)
        assert factor_panel.call_count == n_panels
        rhs = rng.normal(size=400)
        x = rhs.copy()
        system.solve(x, np.zeros(1))
        assert np.ptp(P @ x + barrier * x - rhs) < 1e-8  # The equality's multiplier adds a constant.
        assert abs(x.sum()) < 1e-9


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_factor_rejects_non_finite_barrier(value):
    system, _ = build_block_system(20, np.random.default_rng(0))
    with pytest.raises(ArithmeticError):
        system.factor(np.where(np.arange(20) == 7, value, 1.0))


def test_first_factorization_includes_tiny_barrier():
    # If P is nearly singular, as for a polynomial kernel far from the origin, only the barrier bounds the step.
    rng = np.random.default_rng(0)
    system, P = build_block_system(50, rng)
    system.factor(np.full(50, 1e-6))
    rhs = rng.normal(size=50)
    x = rhs.copy()
    system.solve(x, np.zeros(1))
    assert np.ptp(P @ x + 1e-6 * x - rhs) < 1e-9
