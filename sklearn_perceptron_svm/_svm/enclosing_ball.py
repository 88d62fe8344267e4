"""The minimum enclosing ball of the samples in feature space, whose radius enters the bound on the VC dimension."""

import math

import numpy as np

from .._kernels.matrix import KernelMatrix
from .._kernels.operators import KernelOperator
from .._qp.problem import DualProblems, SolverOptions
from .._qp.solver import solve_dual

# The KKT violation to accept, relative to an estimate of the squared radius.
_RADIUS_TOL = 1e-8


def compute_enclosing_radius(kernel_operator: KernelOperator) -> float:
    """Return the ball's radius R, from the dual problem for the kernel matrix K:

        R² = max Σᵢ βᵢKᵢᵢ − βᵀKβ    subject to    Σβ = 1,    β ≥ 0

    The solver maximizes half of that objective.
    """
    diagonal = kernel_operator.diagonal
    row_count = len(diagonal)
    rows = np.arange(row_count)
    offsets = np.array([0, row_count])  # a single problem that has all the rows

    # The largest squared distance from the first sample lies between R² and 4R².
    max_squared_distance = float(KernelMatrix(kernel_operator, rows, offsets).compute_distances_from_first().max())
    # All samples coincide in feature space if it is 0.
    if max_squared_distance <= 0:
        return 0.0

    lower = np.zeros(row_count)
    upper = np.full(row_count, 2.0)  # Never active, since Σβ = 1.
    start = np.zeros(row_count)
    start[0] = 1
    linear_term = diagonal / 2
    # The solver divides the KKT violation by the first element. The other two are coefficients of the Lagrange
    # multipliers of up to two equality constraints, and are 0 so that the divisor is constant.
    violation_scale = (max_squared_distance, 0.0, 0.0)
    problems = DualProblems(offsets, rows, linear_term, lower, upper, start, scale=violation_scale)
    result = solve_dual(kernel_operator, problems, SolverOptions(tol=_RADIUS_TOL))
    return math.sqrt(max(2 * result.objective[0], 0))
