"""cvxopt's KKT system [P + D, Aᵀ; A, 0], where P is made from stored blocks of the kernel matrix.

D is the diagonal barrier term, and the rows of A are the equality constraints. The system is solved directly if the
preconditioner is a complete Cholesky factor, and otherwise by preconditioned conjugate gradients (PCG).

Fields of the scaling and the state records:

- `step_scales`: the step in a multiplier that corresponds to x = 1, for each problem.
- `hessian_scales`, `shift`: P[i, j] = hessian_scale·(K[i, j] − shift[i] − shift[j]), for the kernel matrix K.
- `curvature`: about the diagonal of P.
- `jitter`: added to that diagonal, so that round-off does not make P indefinite.
- `target_tol`: the relative KKT violation that the solver tries to reach, which is at most the caller's `tol`.
"""

import numpy as np

from ..._kernels.stored_blocks import StoredBlocks
from ..._utils.parallel import raise_if_cancelled
from ..._utils.typing import Floats
from ..state import DualVariables, States
from .kkt_system import KKTSystem
from .pcg import MIN_TOL_FRACTION, PCGState, update_direction, update_iterate
from .preconditioner import Preconditioner
from .scaling import compute_block_scaling


class BlockSystem(KKTSystem):
    """The KKT system of one or more problems, with a block of the kernel matrix for each.

    It is fastest if each problem's multipliers are sorted by decreasing distance from their bounds. D is negligible for
    the first ones, so their rows of the Cholesky factor are reused between iterations. D dominates for the last ones,
    so a diagonal approximates them well.
    """

    def __init__(
        self, blocks: StoredBlocks, variables: DualVariables, states: States, n_constraints: int, max_bytes: float
    ) -> None:
        """Each problem has `n_constraints` equality constraints. `max_bytes` limits the size of the Cholesky factor."""
        super().__init__(blocks.matrix.offsets, variables.constraint_index, n_constraints)
        self._blocks = blocks
        self._scaling = compute_block_scaling(blocks, variables, states)
        self.step_scales = self._scaling.step_scales
        self.curvature = self._scaling.curvature

        # Only a large problem needs PCG. Its tolerance is never below `MIN_TOL_FRACTION` of that problem's target.
        largest_problem = blocks.matrix.sizes.argmax()
        self._min_pcg_tol = MIN_TOL_FRACTION * states["target_tol"][largest_problem]
        self._preconditioner = Preconditioner(blocks, self._scaling, self.constraint_masks, states, max_bytes)

    def add_hessian_product(self, x: Floats, out: Floats) -> None:
        """Add Px to `out`. The scaling's shifts are omitted: for Ax = 0 they change only y in the KKT system."""
        self._blocks.add_product(x, self._scaling.hessian_scales, out)

    def factor(self, barrier: Floats) -> None:
        """Update the preconditioner for D = diag(barrier), and reset PCG if it is needed."""
        self._barrier = barrier
        self._preconditioner.factor(barrier)
        if not self._preconditioner.is_exact:
            diagonal = barrier + self._scaling.jitter
            self._pcg_state = PCGState.create(
                self.sum_indices, self.n_sums, self.curvature, diagonal, self._min_pcg_tol
            )

    def apply_preconditioner(self, vector: Floats) -> Floats:
        """Return an approximation of (P + D)⁻¹·vector, without the constraints. It is exact for a complete factor."""
        solution = vector.copy()
        self._preconditioner.solve(solution, y=None)
        return solution

    def solve(self, x: Floats, y: Floats) -> None:
        """Overwrite the right-hand side [x; y] with the solution. PCG takes `y` to be 0, as the iterates keep Ax = 0.

        The preconditioner is upgraded whenever the iterations have cost as much as the upgrade would.
        """
        preconditioner = self._preconditioner
        if preconditioner.is_exact:
            preconditioner.solve(x, y)
            return

        pcg_state = self._pcg_state
        pcg_state.set_rhs(x)
        remaining_iterations = preconditioner.get_iteration_budget()
        while remaining_iterations > 0:
            raise_if_cancelled()
            preconditioned_residual = pcg_state.residual.copy()
            y_step = np.zeros(len(y))
            preconditioner.solve(preconditioned_residual, y_step)
            # `update_direction` and `update_iterate` advance `pcg_state` in place. The first returns False at the end.
            if not update_direction(pcg_state, preconditioned_residual, y_step):
                break

            product = np.zeros(len(x))
            self.add_hessian_product(pcg_state.direction, product)
            update_iterate(pcg_state, product)

            remaining_iterations -= 1
            if remaining_iterations <= 0 and preconditioner.can_upgrade:
                preconditioner.upgrade(self._barrier)
                pcg_state.reset_direction()
                remaining_iterations = preconditioner.get_iteration_budget()

        x[:] = pcg_state.x
        y[:] = pcg_state.y
