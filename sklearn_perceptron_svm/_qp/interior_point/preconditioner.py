"""The preconditioner for cvxopt's KKT matrix [P + D, Aᵀ; A, 0] on blocks of the kernel matrix.

P is the scaled kernel block, D is the diagonal barrier term, and the rows of A are the equality constraints.

A problem is stalled (`n_stalls` > 0) if its presolve, the approximate solve before cvxopt, stopped above its tolerance
or was ineffective. `scaling.curvature` is about the diagonal of P, and `blocks.n_stored` is the number of kernel rows
in memory. `CholeskyFactors.inverse_pivots` holds each 1 / Uᵢᵢ.
"""

import numpy as np

from ..._kernels.stored_blocks import StoredBlocks
from ..._utils.parallel import raise_if_cancelled
from ..._utils.typing import Floats, Ints, Mask
from ..state import States
from . import partial_cholesky
from .partial_cholesky import CholeskyFactors
from .pcg import MAX_PCG_ITER
from .scaling import BlockScaling
from .sparse_inverse import SparseInverseFactor

# The largest number of multipliers in a problem that gets a complete Cholesky factor from the start.
MAX_DIRECT_SOLVE_SIZE = 1200
# The rank of a larger problem's first partial factor.
_INITIAL_RANK = 32
# The cost of building the sparse inverse factor, in conjugate-gradient iterations.
_SPARSE_INVERSE_COST = 10
# A factor of rank r on n multipliers costs r² / n / this many conjugate-gradient iterations, in each of the several
# solves that use it.
_FACTOR_COST_DIVISOR = 64


class Preconditioner:
    """An approximation UᵀU of P + D, with U upper triangular, at one of three levels of cost and accuracy.

    1. A partial Cholesky factor of low rank, and a diagonal for its Schur complement.
    2. The same factor, and a sparse approximate inverse for the Schur complement.
    3. A Cholesky factor of the highest rank that fits in memory. If that is the full rank, `is_exact` is true.

    Small problems and stalled problems start at level 3. Only small problems share a preconditioner, so the first two
    levels apply to a single problem.
    """

    def __init__(
        self, blocks: StoredBlocks, scaling: BlockScaling, constraint_masks: Mask, states: States, max_bytes: float
    ) -> None:
        """`constraint_masks` holds the rows of A, with all problems side by side. `max_bytes` limits the rank."""
        self._blocks = blocks
        self._scaling = scaling
        self._constraint_masks = constraint_masks
        self._size = int(blocks.matrix.sizes.max())
        max_rank_in_memory = max_bytes / blocks.dtype().itemsize / self._size + 1
        self._max_rank = int(min(max_rank_in_memory, self._size, blocks.n_stored))

        # The product with the sizes ignores stalled problems that have no multipliers in these blocks.
        if self._size <= MAX_DIRECT_SOLVE_SIZE or np.count_nonzero(states["n_stalls"] * blocks.matrix.sizes):
            self._allocate_factors(self._max_rank)
        else:
            self._allocate_factors(min(_INITIAL_RANK, self._max_rank))

    def _allocate_factors(self, rank: int) -> None:
        """Replace the preconditioner by Cholesky factors of at most `rank` rows, which `factor` will compute."""
        matrix = self._blocks.matrix
        ranks: Ints = np.minimum(matrix.sizes, rank)
        entry_counts = ranks * matrix.sizes
        value_stops = entry_counts.cumsum()
        self._factors = CholeskyFactors(
            offsets=matrix.offsets,
            ranks=ranks,
            value_starts=value_stops - entry_counts,
            values=np.empty(value_stops[-1], self._blocks.dtype),
            n_valid_rows=np.zeros(len(ranks), ranks.dtype),
            barrier=np.full(len(matrix), np.nan),  # NaN matches no barrier, so every row is stale.
            inverse_pivots=self._scaling.curvature**-0.5,  # an estimate, until the first factorisation
        )
        self._rank = rank
        self.is_exact = rank == self._size
        self._sparse_inverse: SparseInverseFactor | None = None

    def factor(self, barrier: Floats) -> None:
        """Update U for D = diag(barrier), recomputing only the rows on which the change in D has an effect."""
        factors = self._factors
        lapack_info = np.zeros(1, np.int64)
        # The test for stale rows is relative to the smallest pivot, so it is repeated with the new pivots.
        while partial_cholesky.invalidate_stale_rows(factors, barrier):
            while partial_cholesky.factor_panel(factors, self._blocks.triangles, self._scaling, lapack_info):
                raise_if_cancelled()
        if self._sparse_inverse is not None:
            self._sparse_inverse.update_weights(factors.inverse_pivots)

        self._transformed_constraints = self._constraint_masks.astype(np.float64)  # It becomes AU⁻¹.
        for constraint in range(len(self._transformed_constraints)):
            self._solve_lower(self._transformed_constraints[constraint])

    def _solve_lower(self, x: Floats) -> None:
        """Overwrite `x` with U⁻ᵀx."""
        partial_cholesky.solve_lower_triangular(self._factors, x)
        if self._sparse_inverse is not None:
            self._sparse_inverse.multiply(x, transpose=False)

    def solve(self, x: Floats, y: Floats | None) -> None:
        """Solve with [UᵀU, Aᵀ; A, 0] for the right-hand side [x; y], in place. If `y` is None, solve with UᵀU alone."""
        self._solve_lower(x)
        if y is not None:
            partial_cholesky.project_onto_constraints(self._factors.offsets, self._transformed_constraints, x, y)
        if self._sparse_inverse is not None:
            self._sparse_inverse.multiply(x, transpose=True)
        partial_cholesky.solve_upper_triangular(self._factors, x)

    @property
    def can_upgrade(self) -> bool:
        """Whether there is a more accurate level."""
        return self._rank != self._max_rank

    def get_iteration_budget(self) -> float:
        """Return how many conjugate-gradient iterations cost as much as `upgrade`, or their limit at the last level."""
        if not self.can_upgrade:
            return MAX_PCG_ITER
        if self._sparse_inverse is None:
            return _SPARSE_INVERSE_COST
        return _SPARSE_INVERSE_COST + self._max_rank**2 / self._size / _FACTOR_COST_DIVISOR

    def upgrade(self, barrier: Floats) -> None:
        """Move to the next level, and factor it for D = diag(barrier). This requires `can_upgrade`."""
        if self._sparse_inverse is None:
            self._sparse_inverse = SparseInverseFactor(self._blocks.triangles, self._scaling, self._factors)
        else:
            self._allocate_factors(self._max_rank)
        self.factor(barrier)
