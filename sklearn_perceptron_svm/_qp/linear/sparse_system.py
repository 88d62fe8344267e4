"""cvxopt's KKT system for one linear-kernel problem whose samples X are high-dimensional and sparse.

The KKT matrix is [P + D, Aᵀ; A, 0]. P is a multiple of XXᵀ, D is the diagonal barrier term, and each row of A sums some
of the variables. P is never formed: a product with it takes two passes over the rows of X. Such rows are nearly
orthogonal, so preconditioned conjugate gradients (PCG) converge with a diagonal preconditioner.

cvxopt's variables are the steps in the multipliers divided by `step_scales[0]`, and its gradients are divided by
`violation_scale`, their typical size. `curvature` is the diagonal of P, kept positive. `target_tol` is the relative KKT
violation that the solver tries to reach.
"""

from typing import NamedTuple

import numpy as np

from ..._kernels.features import Features
from ..._numba.jit import jit, jit_subroutine
from ..._utils.cost_model import MAX_TASK_COST
from ..._utils.parallel import raise_if_cancelled
from ..._utils.sparse_rows import SparseRows, add_row, dot_row
from ..._utils.tolerances import SUMMATION_RTOL, TINY, ZERO_RTOL
from ..._utils.typing import Floats, Ints
from ..interior_point.kkt_system import KKTSystem
from ..interior_point.pcg import MIN_TOL_FRACTION, PCGState, update_direction, update_iterate
from ..interior_point.scaling import choose_step_scale
from ..state import DualVariables, States

# The largest number of PCG iterations, each one product with P, in all the solves of one QP. If more are needed, the
# rows of X are too close to linear dependence, and the next outer iteration uses a block of the kernel matrix instead.
_MAX_MATVEC_COUNT = 1000


class _ImplicitHessian(NamedTuple):
    """P = scale · XXᵀ, where X consists of the `dense` columns followed by the `sparse` ones."""

    dense: Floats
    sparse: SparseRows | None
    scale: float
    workspace: Floats  # an entry per column of X


class SparseSystem(KKTSystem):
    """Solves the KKT system by PCG, through products with X and Xᵀ."""

    def __init__(self, features: Features, variables: DualVariables, states: States, n_constraints: int) -> None:
        """`features` is X, with a row for each multiplier in `variables`. `states` has shape (1,)."""
        super().__init__(np.array([0, len(variables.beta)]), variables.constraint_index, n_constraints)
        points = features.points
        squared_norms = points.squared_norms
        violation_scale = states["violation_scale"][0]

        box_widths = variables.upper - variables.lower
        max_step = violation_scale / max(squared_norms.max(), TINY)
        self.step_scales = np.array([choose_step_scale(max_step, box_widths.min(), box_widths.max())])
        hessian_scale = self.step_scales[0] / violation_scale
        self.curvature = hessian_scale * np.maximum(squared_norms, ZERO_RTOL * squared_norms.mean())
        self._hessian = _ImplicitHessian(points.dense, points.sparse, hessian_scale, np.empty(features.n_features))

        # PCG's tolerance is relative to its first residual, but never below this fraction of `target_tol`.
        self._min_pcg_tol = MIN_TOL_FRACTION * states["target_tol"][0]
        self._remaining_matvecs = _MAX_MATVEC_COUNT
        # Ctrl-C is handled only between compiled calls. A product takes about a nanosecond per stored entry of X.
        self._matvecs_per_call = 1 + int(MAX_TASK_COST // features.size)

    def add_hessian_product(self, x: Floats, out: Floats) -> None:
        """Add Px to `out`."""
        _add_matvec(self._hessian, x, out)

    def factor(self, barrier: Floats) -> None:
        """Compute the diagonal preconditioner for D = diag(barrier), and reset PCG."""
        self._inverse_diagonal = 1 / (self.curvature + barrier)
        # P is singular if rows of X are dependent, so a jitter at the level of round-off keeps P + D definite.
        jittered_barrier = barrier + SUMMATION_RTOL * self.curvature
        self._pcg_state = PCGState.create(
            self.sum_indices, self.n_sums, self.curvature, jittered_barrier, self._min_pcg_tol
        )

    def solve(self, x: Floats, y: Floats) -> None:
        """Overwrite the right-hand side [x; y] with the solution. PCG takes `y` to be 0, as the iterates keep Ax = 0.

        Raise ArithmeticError once the QP has used `_MAX_MATVEC_COUNT` products.
        """
        pcg_state = self._pcg_state
        pcg_state.set_rhs(x)
        while self._remaining_matvecs > 0:
            raise_if_cancelled()
            max_iter = min(self._matvecs_per_call, self._remaining_matvecs)
            # `pcg_state` has copied the right-hand side, so `x` and `y` can serve as workspace.
            n_iter = _run_pcg(self._hessian, pcg_state, self._inverse_diagonal, x, y, max_iter)
            self._remaining_matvecs -= n_iter
            if n_iter < max_iter:
                x[:] = pcg_state.x
                y[:] = pcg_state.y
                return
        raise ArithmeticError(f"Conjugate gradients did not converge in {_MAX_MATVEC_COUNT} matrix-vector products.")


@jit
def _add_matvec(hessian: _ImplicitHessian, x: Floats, out: Floats) -> None:
    """Add Px to `out`, as X(scale · Xᵀx)."""
    dense, sparse, scale, weights = hessian
    for j in range(len(weights)):
        weights[j] = 0
    for k in range(len(x)):
        add_row(dense, sparse, k, scale * x[k], weights)
    for k in range(len(x)):
        out[k] += dot_row(dense, sparse, k, weights)


@jit
def _run_pcg(
    hessian: _ImplicitHessian,
    pcg_state: PCGState,
    inverse_diagonal: Floats,
    workspace: Floats,
    y_step: Floats,
    max_iter: int,
) -> int:
    """Advance `pcg_state`, and return the number of iterations, which is below `max_iter` only if PCG has finished.

    `workspace` and `y_step` are overwritten. They have the shapes of `pcg_state.x` and `pcg_state.y`.
    """
    for n_iter in range(max_iter):
        _apply_preconditioner(pcg_state.residual, inverse_diagonal, pcg_state.sum_indices, workspace, y_step)
        # `update_direction` and `update_iterate` advance `pcg_state` in place. The first returns False at the end.
        if not update_direction(pcg_state, workspace, y_step):
            return n_iter

        for k in range(len(workspace)):
            workspace[k] = 0
        _add_matvec(hessian, pcg_state.direction, workspace)
        update_iterate(pcg_state, workspace)
    return max_iter


@jit_subroutine
def _apply_preconditioner(
    residual: Floats, inverse_diagonal: Floats, sum_indices: Ints, out: Floats, y_step: Floats
) -> None:
    """Solve [M, Aᵀ; A, 0]·[out; y_step] = [residual; 0], where M⁻¹ = diag(inverse_diagonal).

    A has one or two rows, and row `sum_indices[k]` contains variable k. Each entry of `y_step` is therefore the mean of
    `residual` over its row's variables, weighted by `inverse_diagonal`.
    """
    for sum_index in range(len(y_step)):
        weighted_sum = 0.0
        total_weight = 0.0
        for k in range(len(out)):
            weight = inverse_diagonal[k] if sum_indices[k] == sum_index else 0.0
            weighted_sum += weight * residual[k]
            total_weight += weight
        y_step[sum_index] = weighted_sum / total_weight if total_weight else 0.0

    first_y_step = y_step[0]
    last_y_step = y_step[-1]
    for k in range(len(out)):
        out[k] = inverse_diagonal[k] * (residual[k] - (last_y_step if sum_indices[k] else first_y_step))
