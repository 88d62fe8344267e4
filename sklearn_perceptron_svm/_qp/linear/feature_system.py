"""cvxopt's KKT system for one problem with the kernel matrix K = XXᵀ, at O(nd²) an iteration for X of shape (n, d).

For a step δ in the multipliers, the step in the weight vector, u = Xᵀδ, becomes d auxiliary variables. The quadratic
term δᵀKδ is then ‖u‖², so K is never formed, and cvxopt's u stays accurate where the sum Xᵀδ would cancel.

cvxopt's variables are x = [δ / step_scale; u / weight_scale]. In its KKT matrix [P + D, Aᵀ; A, 0], D is the diagonal
barrier term, which is 0 for u, and

    P = [0, 0; 0, I]        A = [Eᵀ, 0; Zᵀ, −diag(coupling)]

E has an indicator column for each sum of multipliers that must stay constant. Z is X with centred and standardised
columns, so that the units of the features do not matter. The second block row of A states that u = Xᵀδ.

If X has more than `MAX_EXPLICIT_FEATURES` columns, only its large-scale columns are explicit in this way. Those are a
limited number of dense columns whose largest entry exceeds 100 times the typical magnitude in the smallest column, so
that they would dominate the round-off in K. The kernel matrix of the remaining columns is then the upper left block of
P.

Fields of the system, the variables and the state record:

- `curvature`: about the change in a multiplier's scaled gradient per unit of its x.
- `violation_scale`: the typical size of a gradient. The QP's gradients are divided by it.
- `target_tol`: the relative KKT violation that the solver tries to reach, which is at most the caller's `tol`.
- `n_stalls`: the number of consecutive outer iterations that stalled, usually because the presolve stopped above its
  tolerance.
- `error_scale`: the round-off in K[i, j] is about machine epsilon times √(error_scale[i]·error_scale[j]).
"""

from contextlib import suppress

import numpy as np
import scipy.linalg

from ..._kernels.features import Features
from ..._kernels.hybrid_matrix import estimate_column_medians
from ..._kernels.matrix import KernelMatrix
from ..._kernels.operators import LinearKernel
from ..._kernels.stored_blocks import StoredBlocks
from ..._utils.parallel import map_in_parallel, raise_if_cancelled
from ..._utils.typing import Floats, Ints
from ..cost_model import MAX_EXPLICIT_FEATURES
from ..interior_point.block_system import BlockSystem
from ..interior_point.kkt_system import KKTSystem
from ..interior_point.pcg import FORCING_TERM, MAX_PCG_ITER, PCGState, update_direction, update_iterate
from ..interior_point.scaling import choose_step_scale
from ..state import JITTERS, DualVariables, States

# The number of rows of the remaining columns' kernel matrix, and of its Cholesky factor, that are stored until the
# problem stalls.
_INITIAL_STORED_ROW_COUNT = 200
# A result is rejected if an entry of Ax exceeds this fraction of 1 + ‖δ / step_scale‖₁, as u has drifted from Xᵀδ.
_MAX_DRIFT_RTOL = 1e-7
# The number of matrix entries that one task copies while it forms the normal equations.
_CHUNK_ENTRY_COUNT = 2**18


class FeatureSystem(KKTSystem):
    """Solves the KKT system through its normal equations, whose size is the number of rows of A."""

    def __init__(self, features: Features, variables: DualVariables, states: States, n_constraints: int) -> None:
        """`features` is X, with a row for each multiplier in `variables`. `states` has shape (1,)."""
        self._features = features
        self._n_multipliers = len(variables.beta)
        super().__init__(np.array([0, self._n_multipliers]), variables.constraint_index, n_constraints)
        # `FORCING_TERM` is the fraction to which conjugate gradients (PCG) normally reduce a residual.
        self._pcg_tol = FORCING_TERM * states["target_tol"][0]

        self._explicit_columns: Ints
        self._block_system: BlockSystem | None = None  # for the columns that are not explicit, if there are any
        if features.n_features <= MAX_EXPLICIT_FEATURES:
            self._explicit_columns = np.arange(features.n_features)
            X = features.to_array()
        else:
            self._explicit_columns = features.large_scale_columns
            X = features.points.dense[:, self._explicit_columns]
            self._block_system = self._build_block_system(variables, states)
        self.n_auxiliary = X.shape[1]

        self._design = np.empty((len(X), n_constraints + self.n_auxiliary), order="F")  # [E, Z]
        self._design[:, :n_constraints] = self.sum_indices[:, None] == np.arange(n_constraints)
        column_scales, typical_column_scale = _standardize_columns(X, out=self._design[:, n_constraints:])

        violation_scale = states["violation_scale"][0]
        if self._block_system is not None:
            self.step_scales = self._block_system.step_scales
            self.curvature = self._block_system.curvature
        else:
            typical_squared_norm = typical_column_scale**2 * max(self.n_auxiliary, 1)
            box_widths = variables.upper - variables.lower
            step_scale = choose_step_scale(violation_scale / typical_squared_norm, box_widths.min(), box_widths.max())
            self.step_scales = np.array([step_scale])
            self.curvature = np.ones(len(X))
        # This scale makes the weights' block of P the identity matrix.
        self._weight_scale = np.sqrt(self.step_scales[0] * violation_scale)
        self._coupling = self._weight_scale / (column_scales * self.step_scales[0])

    def _build_block_system(self, variables: DualVariables, states: States) -> BlockSystem:
        """Return the KKT system for the kernel matrix of X with its explicit columns set to 0."""
        remaining_features = self._features.scale_columns(self._explicit_columns, factors=0)
        kernel_operator = LinearKernel(remaining_features.points, has_features=False)
        matrix = KernelMatrix(kernel_operator, np.arange(self._n_multipliers), self.offsets)
        # The original `error_scale` includes the large-scale columns, and would add far too much jitter to this block.
        block_variables = variables._replace(error_scale=kernel_operator.error_scale)

        # Until the problem stalls, few rows are stored, and products with the others go through the features.
        row_bytes = np.dtype(np.float64).itemsize * self._n_multipliers
        max_bytes = np.inf if states["n_stalls"][0] else _INITIAL_STORED_ROW_COUNT * row_bytes
        blocks = StoredBlocks(matrix, np.float64, max_bytes)
        return BlockSystem(blocks, block_variables, states, self.n_constraints, max_bytes)

    def compute_weight_step(self, x: Floats, step: Floats) -> Floats:
        """Return Xᵀ·step, with the more accurate values in cvxopt's solution `x` for the explicit columns."""
        weight_step = self._features.rmatvec(step)
        weight_step[self._explicit_columns] = x[self._n_multipliers :] * self._weight_scale
        return weight_step

    def add_hessian_product(self, x: Floats, out: Floats) -> None:
        """Add Px to `out`."""
        n = self._n_multipliers
        out[n:] += x[n:]
        if self._block_system is not None:
            self._block_system.add_hessian_product(x[:n], out[:n])

    def apply_constraints(self, x: Floats) -> Floats:
        """Return Ax."""
        product = x[: self._n_multipliers] @ self._design
        product[self.n_constraints :] -= self._coupling * x[self._n_multipliers :]
        return product

    def apply_constraints_transposed(self, y: Floats) -> Floats:
        """Return Aᵀy."""
        return np.concatenate([self._design @ y, -self._coupling * y[self.n_constraints :]])

    def aggregate_objective_terms(self, x: Floats, terms: Floats) -> Floats:
        """Add the weights' terms of the objective to the first multiplier's, in place, and return `terms`.

        If `x` violates Ax = 0, the objective becomes infinite, so that the result is rejected. No later check would
        detect that u has drifted from Xᵀδ.
        """
        max_violation = _MAX_DRIFT_RTOL * (1 + abs(x[: self._n_multipliers]).sum())
        if abs(self.apply_constraints(x)).max() <= max_violation:
            terms[0] += terms[self._n_multipliers :].sum()
        else:
            terms[0] += np.inf
        return terms

    def factor(self, barrier: Floats) -> None:
        """Factor the normal matrix A(P + D)⁻¹Aᵀ, which remains when δ and u are eliminated from the KKT system."""
        self._barrier = barrier
        if self._block_system is not None:
            self._block_system.factor(barrier)
            normal_matrix = np.array([self._solve_multiplier_block(column) @ self._design for column in self._design.T])
        else:
            normal_matrix = self._compute_weighted_gram(1 / np.sqrt(barrier))

        # A sum that contains no multiplier has a row of zeros, so it gets a 1 on the diagonal.
        is_empty_sum = ~self._design[:, : self.n_constraints].any(axis=0)
        diagonal = np.concatenate([is_empty_sum, self._coupling**2])
        self._normal_factor = _factor_with_jitter(normal_matrix + np.diag(diagonal))

    def solve(self, x: Floats, y: Floats) -> None:
        """Overwrite the right-hand side [x; y] with the solution of the KKT system."""
        rhs = x.copy()
        self._solve_normal_equations(x, y)
        if self._block_system is not None:  # Its factor may be partial, so the solution is only approximate.
            self._refine_solution(rhs, x, y)

    def _refine_solution(self, rhs: Floats, x: Floats, y: Floats) -> None:
        """Improve `x` and `y` in place, as a solution of (P + D)x + Aᵀy = rhs, without changing Ax.

        The method is projected conjugate gradients, with `_solve_normal_equations` as the preconditioner.
        """
        diagonal = np.pad(self._barrier, (0, self.n_auxiliary))
        curvature = np.pad(self.curvature, (0, self.n_auxiliary))
        # `PCGState` supports only constraints that are sums. It gets a single dummy one, whose multiplier stays 0, and
        # the loop below updates y itself.
        dummy_sum_indices = np.zeros(len(x), dtype=np.int64)
        dummy_y_step = np.zeros(1)
        pcg_state = PCGState.create(
            dummy_sum_indices, n_sums=1, curvature=curvature, diagonal=diagonal, min_tol=self._pcg_tol
        )
        # The first residual can be far larger than `rhs`, so the tolerance must not be relative to it.
        pcg_state.tol[0] = self._pcg_tol

        product = diagonal * x
        self.add_hessian_product(x, product)
        pcg_state.set_rhs(rhs - product - self.apply_constraints_transposed(y))

        for _ in range(MAX_PCG_ITER):
            raise_if_cancelled()
            preconditioned_residual = pcg_state.residual.copy()
            y_step = np.zeros(len(y))
            self._solve_normal_equations(preconditioned_residual, y_step)
            y += y_step
            pcg_state.residual[:] -= self.apply_constraints_transposed(y_step)
            # `update_direction` and `update_iterate` advance `pcg_state` in place. The first returns False at the end.
            if not update_direction(pcg_state, preconditioned_residual, dummy_y_step):
                break

            product = np.zeros(len(x))
            self.add_hessian_product(pcg_state.direction, product)
            update_iterate(pcg_state, product)
        x += pcg_state.x

    def _solve_normal_equations(self, x: Floats, y: Floats) -> None:
        """Solve the KKT system in place by block elimination. It is exact if `_solve_multiplier_block` is."""
        multiplier_step = x[: self._n_multipliers]
        weight_step = x[self._n_multipliers :]
        constraint_rhs = y.copy()

        # Start from the solution without constraints, and correct it until Ax = constraint_rhs.
        multiplier_step[:] = self._solve_multiplier_block(multiplier_step)
        y[:] = 0
        # The second pass is iterative refinement. It recovers the digits that cancel where the barrier is tiny, without
        # which u would drift from Xᵀδ.
        for _ in range(2):
            constraint_residual = self.apply_constraints(x) - constraint_rhs
            y_step = scipy.linalg.lapack.dpotrs(self._normal_factor.T, constraint_residual)[0]
            multiplier_step -= self._solve_multiplier_block(self._design @ y_step)
            weight_step += self._coupling * y_step[self.n_constraints :]
            y += y_step

    def _solve_multiplier_block(self, vector: Floats) -> Floats:
        """Solve with the multipliers' block of P + D: exactly if that is D alone, otherwise by its preconditioner."""
        if self._block_system is not None:
            return self._block_system.apply_preconditioner(vector)
        return vector / self._barrier

    def _compute_weighted_gram(self, row_weights: Floats) -> Floats:
        """Return MᵀM for M = diag(row_weights)·[E, Z], summed in parallel over chunks of rows."""
        n_columns = self._design.shape[1]
        chunk_size = max(_CHUNK_ENTRY_COUNT // n_columns, 2 * n_columns)

        def compute_chunk_gram(start: int) -> Floats:
            stop = start + chunk_size
            rows = self._design[start:stop] * row_weights[start:stop, None]
            return rows.T @ rows

        return np.sum(map_in_parallel(compute_chunk_gram, range(0, self._n_multipliers, chunk_size)), axis=0)


def _standardize_columns(X: Floats, out: Floats) -> tuple[Floats, float]:
    """Write `X` to `out`, with each column centred at its estimated median and scaled to a root mean square of 1.

    Return the columns' scales, and the median of the positive ones. A constant column gets that median as its scale.
    """
    np.subtract(X, estimate_column_medians(X), out=out)
    scales = np.sqrt(np.einsum("ij,ij->j", out, out) / len(X))
    typical_scale = np.median(scales[scales > 0]) if scales.any() else 1.0
    scales[scales == 0] = typical_scale
    out /= scales
    return scales, typical_scale


def _factor_with_jitter(matrix: Floats) -> Floats:
    """Return the lower Cholesky factor of `matrix`, its diagonal raised by the first of `JITTERS` that suffices.

    `JITTERS` are fractions of the diagonal, which grow geometrically from the float64 round-off to nearly 1.
    """
    for jitter in JITTERS:
        with suppress(np.linalg.LinAlgError):
            return np.linalg.cholesky(matrix + np.diag(jitter * matrix.diagonal()))
    raise ArithmeticError(f"The normal matrix is not positive definite with a relative jitter of {JITTERS[-1]:.1g}.")
