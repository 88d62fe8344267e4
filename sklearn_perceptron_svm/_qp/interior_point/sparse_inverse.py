"""A factorised sparse approximate inverse of the Schur complement of a partial Cholesky factor.

The method is that of Zhao, Xu, Huang, Chow and Xi (2024). The partial factor covers the first `rank` variables of
P + D, the scaled kernel block plus the diagonal barrier term. S is the Schur complement on the other variables, scaled
to a unit diagonal. The sparse lower triangular G satisfies GᵀG ≈ S⁻¹: its row i regresses variable i on its nearest
earlier neighbours in the kernel's feature space. That resolves tight clusters of samples, whose tiny eigenvalues no
low-rank factor would capture.

`pattern`, of shape (size, _NEIGHBOUR_COUNT + 1), holds the column indices of G's entries: in row i, the neighbours from
nearest to farthest, and then i itself. A missing neighbour is also stored as i. The first `rank` rows are unused.

`scaling` defines P[i, j] = hessian_scale·(K[i, j] − shift[i] − shift[j]), for the kernel matrix K. `triangles` holds
the stored rows of K: for i ≤ j, K[i, j] is `triangles.values[row_starts[i] + j]`. `factors.values` holds the partial
factor U as a row-major (rank, size) matrix.
"""

import math

import numpy as np

from ..._kernels.stored_blocks import Triangles, get_entry
from ..._numba.jit import jit, jit_subroutine
from ..._utils.tolerances import SUMMATION_RTOL
from ..._utils.typing import Floats, Ints
from .partial_cholesky import CholeskyFactors
from .scaling import BlockScaling

# The number of off-diagonal entries in a row of G.
_NEIGHBOUR_COUNT = 7
_ENTRIES_PER_ROW = _NEIGHBOUR_COUNT + 1


class SparseInverseFactor:
    """G, for blocks in which only one problem has variables. `update_weights` must be called before `multiply`."""

    def __init__(self, triangles: Triangles, scaling: BlockScaling, factors: CholeskyFactors) -> None:
        """Find the sparsity pattern of G, and the off-diagonal entries of the Schur complement that G depends on."""
        rank = int(factors.ranks.max())
        size = len(factors.inverse_pivots)
        dtype = triangles.values.dtype
        self._rank = rank
        self._weights = np.empty((size, _ENTRIES_PER_ROW))  # the entries of G

        self._pattern = np.arange(size, dtype=np.uint32).repeat(_ENTRIES_PER_ROW).reshape(size, _ENTRIES_PER_ROW)
        half_diagonal = (scaling.kernel_diagonal / 2).astype(dtype)
        similarities = np.full((_NEIGHBOUR_COUNT, size), -np.inf, dtype)
        _find_neighbours(triangles, half_diagonal, rank, self._pattern, similarities)

        # The first `rank` columns are not copied, because their entries left of the diagonal are undefined.
        factor_columns = np.zeros((size, rank))
        factor_columns[rank:] = factors.values.reshape(rank, size)[:, rank:].T
        # Keep only the scale of the one problem that has variables, so that it has index 0.
        problem_scaling = scaling._replace(hessian_scales=scaling.hessian_scales[factors.ranks > 0])
        self._schur_blocks = np.empty((size, _ENTRIES_PER_ROW, _ENTRIES_PER_ROW))
        _fill_schur_blocks(triangles, problem_scaling, factor_columns, self._pattern, self._schur_blocks)

    def update_weights(self, inverse_pivots: Floats) -> None:
        """Recompute G for a new D. `inverse_pivots`, the partial factor's 1 / Uᵢᵢ, scale S to a unit diagonal."""
        workspace = np.empty_like(self._schur_blocks[0])
        _compute_weights(self._schur_blocks, inverse_pivots, self._rank, self._pattern, workspace, self._weights)

    def multiply(self, vector: Floats, transpose: bool) -> None:
        """Multiply `vector[rank:]` by G, or by Gᵀ if `transpose`, in place."""
        _multiply_in_place(self._pattern, self._weights, self._rank, transpose, vector)


@jit
def _find_neighbours(
    triangles: Triangles, half_diagonal: Floats, rank: int, pattern: Ints, similarities: Floats
) -> None:
    """Write to `pattern[i]` the nearest variables j with rank ≤ j < i, among the stored rows of the kernel matrix K.

    The similarity of j to i is Kᵢⱼ − Kⱼⱼ/2, which for a fixed i falls as their distance in feature space grows.
    `half_diagonal` is Kⱼⱼ/2. `similarities[:, i]` starts at −∞, and is kept sorted in the order of `pattern[i]`.
    """
    lowest_similarities = similarities[-1]
    for j in range(rank, len(triangles.row_starts)):
        kernel_row = triangles.values[triangles.row_starts[j] :]
        # An unsigned index removes numba's check for negative indices.
        for i in range(np.uint64(j + 1), np.uint64(len(pattern))):
            similarity = kernel_row[i] - half_diagonal[j]
            if similarity > lowest_similarities[i]:
                # One step of an insertion sort, which drops the farthest neighbour.
                position = len(similarities) - 1
                while position > 0 and similarities[position - 1, i] < similarity:
                    similarities[position, i] = similarities[position - 1, i]
                    pattern[i, position] = pattern[i, position - 1]
                    position -= 1
                similarities[position, i] = similarity
                pattern[i, position] = j


@jit
def _fill_schur_blocks(
    triangles: Triangles, scaling: BlockScaling, factor_columns: Floats, pattern: Ints, schur_blocks: Floats
) -> None:
    """Write to `schur_blocks[i]` the strict lower triangle of the unscaled Schur complement among `pattern[i]`.

    Entry (u, v) is P[u, v] minus the inner product of columns u and v of the partial factor, which are rows of
    `factor_columns`, of shape (size, rank). D is diagonal, so these entries are computed only once.
    """
    rank = factor_columns.shape[1]
    for i in range(rank, len(pattern)):
        for row, u in enumerate(pattern[i]):
            for column, v in enumerate(pattern[i, :row]):
                entry = 0.0
                if v != i:  # Otherwise v is a missing neighbour.
                    entry = scaling.hessian_scales[0] * (
                        get_entry(triangles, u, v) - scaling.shift[u] - scaling.shift[v]
                    )
                    for k in range(rank):
                        entry -= factor_columns[u, k] * factor_columns[v, k]
                schur_blocks[i, row, column] = entry


@jit
def _compute_weights(
    schur_blocks: Floats, inverse_pivots: Floats, rank: int, pattern: Ints, local_factor: Floats, weights: Floats
) -> None:
    """Write row i of G to `weights[i]`. It is the last row of L⁻¹, where LLᵀ is S restricted to `pattern[i]`.

    `local_factor` is square workspace for L, and stores the reciprocals of L's diagonal.
    """
    last = pattern.shape[1] - 1
    for i in range(rank, len(pattern)):
        for row in range(last + 1):
            for column in range(row):
                local_factor[row, column] = (
                    schur_blocks[i, row, column] * inverse_pivots[pattern[i, row]] * inverse_pivots[pattern[i, column]]
                )
            _factor_row(local_factor, row)

        # Back substitution. If the last pivot was not positive, the row of G is that of the identity matrix.
        row_weights = weights[i]
        row_weights[last] = local_factor[last, last] or 1.0
        for column in range(last - 1, -1, -1):
            total = 0.0
            for row in range(column + 1, last + 1):
                total += local_factor[row, column] * row_weights[row]
            if local_factor[last, last] and pattern[i, column] != i:
                row_weights[column] = -total * local_factor[column, column]
            else:
                row_weights[column] = 0.0


@jit_subroutine
def _factor_row(local_factor: Floats, row: int) -> None:
    """Overwrite one row of a matrix with a unit diagonal by that of its Cholesky factor, given the earlier rows.

    The diagonal stores reciprocals. A pivot that is not positive is stored as 0, which excludes its variable.
    """
    squared_pivot = 1.0
    for column in range(row):
        entry = local_factor[row, column]
        for k in range(column):
            entry -= local_factor[row, k] * local_factor[column, k]
        entry *= local_factor[column, column]
        local_factor[row, column] = entry
        squared_pivot -= entry * entry
    # A squared pivot of at most `SUMMATION_RTOL` is the round-off of the sum above, and counts as not positive.
    local_factor[row, row] = 1 / math.sqrt(squared_pivot) if squared_pivot > SUMMATION_RTOL else 0.0


@jit
def _multiply_in_place(pattern: Ints, weights: Floats, rank: int, transpose: bool, vector: Floats) -> None:
    """Multiply `vector[rank:]` by G, or by Gᵀ. G is lower triangular, so these orders read no overwritten entry."""
    if transpose:
        for i in range(rank, len(vector)):
            value = vector[i]
            vector[i] = 0
            for k in range(_ENTRIES_PER_ROW):
                vector[pattern[i, k]] += weights[i, k] * value
    else:
        for i in range(len(vector) - 1, rank - 1, -1):
            total = 0.0
            for k in range(_ENTRIES_PER_ROW):
                total += weights[i, k] * vector[pattern[i, k]]
            vector[i] = total
