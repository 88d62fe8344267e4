"""A partial Cholesky factorisation UᵀU ≈ P + D for each problem, and solves with it (Gondzio, 2012).

P is the problem's scaled block of the kernel matrix, and D is the interior-point method's diagonal barrier term. A
factor of rank r holds the first r rows of the upper triangular Cholesky factor. Its other rows are diagonal: the square
roots of the Schur complement's diagonal. At full rank, UᵀU equals P + D.

Only D changes between interior-point iterations, and it is negligible for multipliers far from their bounds. Those come
first, so their rows of U are computed once.

`scaling` defines P[i, j] = hessian_scale·(K[i, j] − shift[i] − shift[j]), whose diagonal is `hessian_diagonal`. Its
`jitter` is added to that diagonal against round-off. For i ≤ j, K[i, j] is `triangles.values[row_starts[i] + j]`.

`call_fortran` takes the arguments of a BLAS or LAPACK routine in their standard order.
"""

import math
from typing import NamedTuple

import numpy as np

from ..._kernels.stored_blocks import Triangles
from ..._numba.blas import LOWER, NO_TRANSPOSE, RIGHT, TRANSPOSE, call_fortran
from ..._numba.jit import get_index_range, jit, jit_subroutine
from ..._utils.tolerances import TINY
from ..._utils.typing import Floats, Ints
from ..tolerances import JITTER_GROWTH
from .scaling import BlockScaling

# A row of U is reused while its entry of D has changed by at most this fraction of the smallest Uᵢᵢ².
_BARRIER_RTOL = 0.003
# The number of rows of U that one call of `factor_panel` computes. Ctrl-C is handled between calls.
_PANEL_ROW_COUNT = 128
# The value of `n_valid_rows` for a factor that is entirely up to date, including its diagonal rows.
_UP_TO_DATE = -1


class CholeskyFactors(NamedTuple):
    """The factors U of several problems."""

    offsets: Ints  # Problem k has the multipliers from offsets[k] to offsets[k + 1].
    ranks: Ints  # per problem
    value_starts: Ints  # per problem: the index in `values` at which its factor starts
    values: Floats  # each factor as a row-major (rank, size) matrix, whose entries left of the diagonal are undefined
    n_valid_rows: Ints  # per problem: how many leading rows are up to date, or `_UP_TO_DATE`
    barrier: Floats  # per multiplier: the entry of D for which its row is computed
    inverse_pivots: Floats  # per multiplier: 1 / Uᵢᵢ


@jit
def invalidate_stale_rows(factors: CholeskyFactors, barrier: Floats) -> int:
    """Invalidate each factor from the first row whose D differs significantly from `barrier`, and store the new D.

    Return the number of factors that `factor_panel` must now update.
    """
    offsets = factors.offsets
    ranks = factors.ranks
    n_valid_rows = factors.n_valid_rows
    factored_barrier = factors.barrier
    inverse_pivots = factors.inverse_pivots

    n_stale = 0
    for problem in range(len(ranks)):
        start = offsets[problem]
        stop = offsets[problem + 1]
        max_squared_inverse_pivot = 0.0
        for k in get_index_range(offsets, problem):
            max_squared_inverse_pivot = max(max_squared_inverse_pivot, inverse_pivots[k] * inverse_pivots[k])
        tolerance = _BARRIER_RTOL / max_squared_inverse_pivot

        first_stale = start
        while first_stale < stop and abs(factored_barrier[first_stale] - barrier[first_stale]) <= tolerance:
            first_stale += 1
        for k in range(first_stale, stop):
            factored_barrier[k] = barrier[k]

        if first_stale < stop:
            n_valid_rows[problem] = min(first_stale - start, ranks[problem])
            n_stale += 1
        else:
            n_valid_rows[problem] = _UP_TO_DATE
    return n_stale


@jit
def factor_panel(factors: CholeskyFactors, triangles: Triangles, scaling: BlockScaling, lapack_info: Ints) -> int:
    """Compute the next panel of rows of each factor that is not up to date. Return how many remain incomplete.

    `triangles` and `scaling` define P. `lapack_info`, of shape (1,), is workspace for LAPACK's status.

    If P + D proves not to be positive definite, its factor restarts with more jitter on the diagonal. The step is
    then still a descent direction, so the method approaches a KKT point. Raise ArithmeticError if the jitter overflows.
    """
    offsets, ranks, value_starts, all_values, n_valid_rows, barrier, inverse_pivots = factors
    n_incomplete = 0
    for problem in range(len(ranks)):
        panel_start = n_valid_rows[problem]
        if panel_start == _UP_TO_DATE:
            continue
        start = offsets[problem]
        stop = offsets[problem + 1]
        size = stop - start
        rank = ranks[problem]
        panel_stop = min(panel_start + _PANEL_ROW_COUNT, rank)
        is_last_panel = panel_stop == rank
        values = all_values[value_starts[problem] :]

        # Write the panel's rows of P + D. `inverse_pivots` temporarily holds the diagonal of all the remaining rows.
        scale = scaling.hessian_scales[problem]
        shift = scaling.shift[start:]
        for k in range(start + panel_start, stop):
            inverse_pivots[k] = scaling.hessian_diagonal[k] + scaling.jitter[k] + barrier[k]
        for i in range(panel_start, panel_stop):
            kernel_row = triangles.values[triangles.row_starts[start + i] + start :]
            row = values[i * size :]
            # An unsigned index, here and below, removes numba's check for negative indices.
            for j in range(np.uint64(i), np.uint64(size)):
                row[j] = scale * (kernel_row[j] - (shift[i] + shift[j]))
            row[i] = inverse_pivots[start + i]

        # Turn them into rows of U. After the last panel, the diagonal rows are computed too.
        _eliminate_panel(values, size, panel_start, panel_stop, lapack_info)
        pivot_stop = size if is_last_panel else panel_stop
        is_definite = _invert_pivots(values, size, panel_start, panel_stop, pivot_stop, inverse_pivots[start:])

        if lapack_info[0] or not is_definite:
            for k in range(start, stop):
                scaling.jitter[k] *= JITTER_GROWTH
            if not scaling.jitter[start] < np.inf:
                raise ArithmeticError("No finite jitter makes the KKT matrix positive definite.")
            n_valid_rows[problem] = 0
            n_incomplete += 1
        elif is_last_panel:
            n_valid_rows[problem] = _UP_TO_DATE
        else:
            n_valid_rows[problem] = panel_stop
            n_incomplete += 1
    return n_incomplete


@jit_subroutine
def _eliminate_panel(values: Floats, size: int, panel_start: int, panel_stop: int, lapack_info: Ints) -> None:
    """Overwrite rows `panel_start` to `panel_stop` of P + D with those of U: one step of a blocked Cholesky method.

    `values` is row-major with `size` columns, and its earlier rows already hold U. Fortran sees the transpose, so it
    works on a lower triangle. `lapack_info[0]` becomes nonzero if the panel is not positive definite.
    """
    n_rows = panel_stop - panel_start
    n_right_columns = size - panel_stop
    # Each view starts at the first entry of a submatrix: the panel's square block on the diagonal, the block to its
    # right, and the earlier rows of U above each of the two.
    square = values[panel_start * size + panel_start :]
    right = square[n_rows:]
    above = values[panel_start:]
    above_right = above[n_rows:]

    # square ← cholesky(square − aboveᵀ·above)
    if panel_start:
        call_fortran("syrk", (LOWER, NO_TRANSPOSE, n_rows, panel_start, -1.0, above, size, 1.0, square, size))
    call_fortran("potrf", (LOWER, n_rows, square, size, lapack_info))

    # right ← square⁻ᵀ·(right − aboveᵀ·above_right)
    if n_right_columns:
        m, n, k = n_right_columns, n_rows, panel_start  # the dimensions, as BLAS names them
        call_fortran("gemm", (NO_TRANSPOSE, TRANSPOSE, m, n, k, -1.0, above_right, size, above, size, 1.0, right, size))
        # The fourth option is "N" for a diagonal that is not all ones.
        call_fortran("trsm", (RIGHT, LOWER, TRANSPOSE, NO_TRANSPOSE, m, n, 1.0, square, size, right, size))


@jit_subroutine
def _invert_pivots(
    values: Floats, size: int, panel_start: int, panel_stop: int, pivot_stop: int, inverse_pivots: Floats
) -> bool:
    """Write 1 / Uᵢᵢ for the rows from `panel_start` to `pivot_stop`. Return whether all are positive and finite.

    `values` holds the rows of U up to `panel_stop`, with `size` columns each. For later rows, `inverse_pivots` holds
    the diagonal of P + D on entry, and Uᵢᵢ is the square root of the Schur complement's diagonal.
    """
    schur_diagonal = inverse_pivots[panel_stop:pivot_stop]
    if len(schur_diagonal) > 0:
        for i in range(panel_stop):
            row = values[i * size + panel_stop :]
            for j in range(len(schur_diagonal)):
                schur_diagonal[j] -= row[j] * row[j]

    is_definite = True
    for i in range(panel_start, pivot_stop):
        pivot = values[i * size + i] if i < panel_stop else math.sqrt(inverse_pivots[i])
        inverse_pivots[i] = 1.0 / pivot
        is_definite &= 0 < inverse_pivots[i] < np.inf
    return is_definite


@jit
def solve_lower_triangular(factors: CholeskyFactors, vector: Floats) -> None:
    """Overwrite `vector` with U⁻ᵀ·vector, by forward substitution in each problem."""
    offsets, ranks, value_starts, values, _, _, inverse_pivots = factors
    for problem in range(len(ranks)):
        start = offsets[problem]
        size = offsets[problem + 1] - start
        for i in range(size):
            solution = vector[start + i] * inverse_pivots[start + i]
            vector[start + i] = solution
            if i < ranks[problem]:  # The later rows of U are diagonal.
                row_tail = values[value_starts[problem] + i * size + i + 1 :]
                vector_tail = vector[start + i + 1 :]
                for j in range(size - i - 1):
                    vector_tail[j] -= solution * row_tail[j]


@jit
def solve_upper_triangular(factors: CholeskyFactors, vector: Floats) -> None:
    """Overwrite `vector` with U⁻¹·vector, by back substitution in each problem."""
    offsets, ranks, value_starts, values, _, _, inverse_pivots = factors
    for problem in range(len(ranks)):
        start = offsets[problem]
        size = offsets[problem + 1] - start
        for i in range(size - 1, -1, -1):
            row_tail = values[value_starts[problem] + i * size + i + 1 :]
            vector_tail = vector[start + i + 1 :]
            tail_length = size - i - 1 if i < ranks[problem] else 0  # The later rows of U are diagonal.
            tail_product = 0.0
            for j in range(tail_length):
                tail_product += row_tail[j] * vector_tail[j]
            vector[start + i] = (vector[start + i] - tail_product) * inverse_pivots[start + i]


@jit
def project_onto_constraints(offsets: Ints, constraint_rows: Floats, vector: Floats, y: Floats) -> None:
    """Project each problem's slice of `vector` orthogonally onto the solutions v of Cv = y, in place.

    C is the problem's slice of `constraint_rows`, which has shape (n_constraints, len(vector)) with 1 or 2 rows. `y`
    has `n_constraints` consecutive entries per problem. The projection is vector − Cᵀλ, where (CCᵀ)λ = C·vector − y.
    `y` is overwritten with the Lagrange multipliers λ.
    """
    n_constraints = len(constraint_rows)
    # With one constraint, both names refer to the same row and the same entry of `y`, and `lambda_1` is 0.
    row_0 = constraint_rows[0]
    row_1 = constraint_rows[-1]
    for problem in range(len(offsets) - 1):
        gram_00 = gram_01 = gram_11 = rhs_0 = rhs_1 = 0.0
        for k in get_index_range(offsets, problem):
            gram_00 += row_0[k] * row_0[k]
            gram_01 += row_0[k] * row_1[k]
            gram_11 += row_1[k] * row_1[k]
            rhs_0 += row_0[k] * vector[k]
            rhs_1 += row_1[k] * vector[k]

        # Solve for λ by Gaussian elimination. TINY guards against a constraint that has no multipliers.
        index_0 = np.uint64(problem * n_constraints)
        index_1 = (problem + 1) * n_constraints - 1
        gram_00 += TINY
        rhs_0 -= y[index_0]
        rhs_1 -= y[index_1]
        if n_constraints == 2:
            lambda_1 = (rhs_1 - gram_01 / gram_00 * rhs_0) / (gram_11 - gram_01 / gram_00 * gram_01 + TINY)
        else:
            lambda_1 = 0.0
        y[index_1] = lambda_1
        lambda_0 = (rhs_0 - gram_01 * lambda_1) / gram_00
        y[index_0] = lambda_0

        for k in get_index_range(offsets, problem):
            vector[k] -= lambda_0 * row_0[k] + lambda_1 * row_1[k]
