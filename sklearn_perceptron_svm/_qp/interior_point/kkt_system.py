"""The scaled QP that cvxopt solves, and the interface of the linear algebra that it needs.

β holds the multipliers of one or more independent dual problems, K is their block-diagonal kernel matrix, and g is the
negative gradient at β. cvxopt solves for a step δ from β, in the form

    minimise ½xᵀPx + qᵀx    subject to    Ax = 0,    Gx ≤ h

Each problem is scaled so that its numbers are near 1: x = δ / step_scale, P = K · step_scale / violation_scale, and
q = (intercept − g) / violation_scale. A has a row of ones for each sum of multipliers that must stay constant, and
Gx ≤ h is the box.

`violation_scale` is the typical size of g, to which the tolerances are relative. The intercept is the current estimate
of the Lagrange multiplier of a sum. Auxiliary variables are the steps in the weight vector w, which a QP of a linear or
low-rank kernel appends to x.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple, cast

import numpy as np

from ..._utils.typing import Floats, Ints, Mask
from ..state import DualVariables, States


class ScaledProblems(NamedTuple):
    """The problems of one cvxopt call and their scales, as compiled code takes them."""

    variables: DualVariables
    offsets: Ints  # Problem k has the multipliers from offsets[k] to offsets[k + 1], which may be none.
    states: States
    step_scales: Floats  # as in `KKTSystem`
    curvature: Floats  # as in `KKTSystem`


class KKTSystem(ABC):
    """Products with P and A, and solves with the KKT matrix [P + D, Aᵀ; A, 0].

    D is the diagonal barrier term, which changes in each interior-point iteration. A subclass for a single problem may
    append auxiliary variables to x, and one row to A for each of them.
    """

    step_scales: Floats  # shape (n_problems,): δ = step_scale · x
    curvature: Floats  # shape (n_multipliers,): about Pᵢᵢ, the change in gradient entry i per unit of xᵢ
    n_auxiliary = 0  # the number of auxiliary variables

    def __init__(self, offsets: Ints, constraint_index: Mask, n_constraints: int) -> None:
        """Problem k has the multipliers from `offsets[k]` to `offsets[k + 1]`, and `n_constraints` (1 or 2) sums.

        `constraint_index[i]` is the sum, within its problem, that contains multiplier i.
        """
        self.offsets = offsets
        self.n_constraints = n_constraints
        self.n_sums = n_constraints * (len(offsets) - 1)
        # Shape (n_constraints, n_multipliers): the rows of A, with those of all problems side by side.
        self.constraint_masks = constraint_index == np.arange(n_constraints)[:, None]
        # Shape (n_multipliers,): the row of A whose sum contains each multiplier.
        first_sum_indices = np.arange(0, self.n_sums, n_constraints)
        self.sum_indices = first_sum_indices.repeat(offsets[1:] - offsets[:-1]) + constraint_index

    @abstractmethod
    def add_hessian_product(self, x: Floats, out: Floats) -> None:
        """Add Px to `out`."""

    def apply_constraints(self, x: Floats) -> Floats:
        """Return Ax."""
        return cast(Floats, np.bincount(self.sum_indices, x, self.n_sums))

    def apply_constraints_transposed(self, y: Floats) -> Floats:
        """Return Aᵀy."""
        return y[self.sum_indices]

    def aggregate_objective_terms(self, x: Floats, terms: Floats) -> Floats:
        """Return terms whose sum over each problem's multipliers is that problem's objective at `x`.

        `terms` has an entry for each variable, and may be overwritten. Only auxiliary variables require a change.
        """
        return terms

    @abstractmethod
    def factor(self, barrier: Floats) -> None:
        """Prepare to solve with D = diag(barrier), or raise ArithmeticError. `barrier` has an entry per multiplier."""

    @abstractmethod
    def solve(self, x: Floats, y: Floats) -> None:
        """Solve the KKT system for the right-hand side [x; y], and overwrite `x` and `y` with the solution."""
