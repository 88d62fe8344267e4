"""Preconditioned conjugate gradients (PCG), projected onto equality constraints (Gould, Hribar and Nocedal, 2001).

They solve (P + D)x + Aᵀy = rhs with Ax = 0, where P is the QP's Hessian, D is diagonal, and each row of A sums some of
the variables. The caller owns the loop, since it provides the matrices. One iteration is:

1. Solve [M, Aᵀ; A, 0]·[preconditioned_residual; y_step] = [residual; 0], for a preconditioner M ≈ P + D.
2. Call `update_direction`, and stop if it returns False.
3. Multiply `direction` by P.
4. Call `update_iterate`.
"""

from typing import NamedTuple, Self

import numpy as np

from ..._numba.jit import jit
from ..._utils.tolerances import TINY
from ..._utils.typing import Floats, Ints

# The forcing term of the inexact Newton method: PCG stops at this fraction of the first residual's norm.
FORCING_TERM = 0.03
# The lower limit of PCG's tolerance, as a fraction of `target_tol`, the relative KKT violation to reach.
MIN_TOL_FRACTION = 2e-3
# The iteration limit of one solve with a preconditioner that cannot be improved.
MAX_PCG_ITER = 300


class PCGState(NamedTuple):
    """The system and the iterate. Scalars that change are arrays of shape (1,), so they can be updated in place."""

    sum_indices: Ints  # the row of A whose sum contains each variable
    diagonal: Floats  # D
    residual_weights: Floats  # Convergence is tested on the root mean square of the weighted residual.
    min_tol: float
    rhs: Floats
    x: Floats
    y: Floats
    residual: Floats  # rhs − (P + D)x − Aᵀy
    direction: Floats
    tol: Floats  # shape (1,). While it is NaN, the next `update_direction` derives it from the residual.
    # Shape (1,): residual · preconditioned_residual. Setting it to infinity discards the previous search direction.
    residual_product: Floats

    @classmethod
    def create(cls, sum_indices: Ints, n_sums: int, curvature: Floats, diagonal: Floats, min_tol: float) -> Self:
        """Return the state at x = 0 and y = 0, with rhs = 0. A has `n_sums` rows, and `curvature` is about diag(P)."""
        # A variable near a bound has a large D and so a small weight. In this norm the error in x shrinks with the
        # slacks, so that it does not shorten the interior-point step.
        residual_weights = np.sqrt(curvature / np.maximum(curvature + diagonal, TINY))
        rhs, x, residual, direction = np.zeros((4, len(diagonal)))
        tol, residual_product = np.full((2, 1), np.nan)
        return cls(
            sum_indices=sum_indices,
            diagonal=diagonal,
            residual_weights=residual_weights,
            min_tol=min_tol,
            rhs=rhs,
            x=x,
            y=np.zeros(n_sums),
            residual=residual,
            direction=direction,
            tol=tol,
            residual_product=residual_product,
        )

    def set_rhs(self, rhs: Floats) -> None:
        """Change the right-hand side. x is kept as a warm start, as cvxopt's two in an iteration are similar."""
        self.residual[:] += rhs - self.rhs
        self.rhs[:] = rhs
        self.reset_direction()

    def reset_direction(self) -> None:
        """Restart the recurrence: the next search direction is the preconditioned residual alone."""
        self.residual_product[0] = np.inf


@jit
def update_direction(pcg_state: PCGState, preconditioned_residual: Floats, y_step: Floats) -> bool:
    """Add `y_step` to y, and compute the next conjugate search direction. Return whether to continue iterating.

    Both arrays come from the preconditioner's solve with the current residual.
    """
    sum_indices = pcg_state.sum_indices
    residual_weights = pcg_state.residual_weights
    y = pcg_state.y
    residual = pcg_state.residual
    direction = pcg_state.direction
    tol = pcg_state.tol

    for sum_index in range(len(y)):
        y[sum_index] += y_step[sum_index]

    residual_product = 0.0
    sum_of_squares = 0.0
    for k in range(len(residual)):
        # An unsigned index removes numba's check for negative indices.
        residual[k] -= y_step[np.uint64(sum_indices[k])]
        residual_product += residual[k] * preconditioned_residual[k]
        sum_of_squares += (residual_weights[k] * residual[k]) ** 2
    residual_norm = np.sqrt(sum_of_squares / len(residual))
    if np.isnan(tol[0]):
        tol[0] = max(pcg_state.min_tol, FORCING_TERM * residual_norm)

    conjugacy_coefficient = residual_product / pcg_state.residual_product[0]
    pcg_state.residual_product[0] = residual_product
    for k in range(len(residual)):
        direction[k] = preconditioned_residual[k] + conjugacy_coefficient * direction[k]
    # With a definite preconditioner, a product that is not positive means that only round-off is left.
    return bool(residual_norm > tol[0] and residual_product > 0)


@jit
def update_iterate(pcg_state: PCGState, product: Floats) -> None:
    """Move x to the minimum along the search direction. `product` holds P·direction, and is overwritten."""
    diagonal = pcg_state.diagonal
    x = pcg_state.x
    residual = pcg_state.residual
    direction = pcg_state.direction

    curvature = 0.0
    for k in range(len(x)):
        product[k] += diagonal[k] * direction[k]
        curvature += direction[k] * product[k]

    if curvature > 0:
        step_length = pcg_state.residual_product[0] / curvature
    else:
        # P + D is not positive definite. Keep x, and make the next convergence test succeed.
        step_length = 0.0
        pcg_state.tol[0] = np.inf

    for k in range(len(x)):
        x[k] += step_length * direction[k]
        residual[k] -= step_length * product[k]
