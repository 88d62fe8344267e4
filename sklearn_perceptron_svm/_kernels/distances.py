"""The metrics by which kernels compare rows, and distances that are summed feature by feature.

Such a sum is slower than a matrix product. It is used for `MANHATTAN` and `CHI2`, which cannot be computed from inner
products, and for the Euclidean distances that would lose their digits to cancellation if they were.

Indices are cast to `np.uint64`, which removes numba's check for negative indices.
"""

from typing import Any

import numpy as np

from .._numba.jit import jit_subroutine
from .._utils.sparse_rows import SparseRows
from .._utils.typing import Floats, Ints

INNER_PRODUCT = 0  # x·x′
EUCLIDEAN = 1  # ½‖x − x′‖²
MANHATTAN = 2  # Σ |xₖ − x′ₖ|
CHI2 = 3  # Σ (xₖ − x′ₖ)² / (xₖ + x′ₖ)

# ‖x‖² + ‖x′‖² − 2x·x′ is recomputed by feature if it is this many times smaller than ‖x‖² + ‖x′‖². It has then lost
# four digits to cancellation.
MAX_CANCELLATION = 1e4

# Larger than every uint32 column index.
_END_OF_ROW = 2**32

# A set of samples: a 2-D array of their dense features, and the CSR arrays of their sparse features or None.
type RowArrays = tuple[Floats, Any]


@jit_subroutine
def fill_distances(
    metric: int, left: RowArrays, rows: Ints, right: RowArrays, columns: Ints, stride: int, tile: Floats
) -> None:
    """Set tile[i * stride + j] to the negated distance of left[rows[i]] from right[columns[j]], and the padding to 0.

    `tile` is a row-major block of the kernel matrix, whose rows are padded to `stride` entries. `rows` and `columns`
    are its rows and columns, so both index samples, not features.

    For `EUCLIDEAN`, each dense row of `left` and `right` ends in two extra entries, −½‖x‖² and 1. The caller has filled
    the tile by a matrix product in which these two are swapped in the right operand, which gives x·x′ − ½‖x‖² − ½‖x′‖²
    = −½‖x − x′‖². Only the values that suffered cancellation are replaced.
    """
    left_dense, left_sparse = left
    right_dense, right_sparse = right
    n_features = left_dense.shape[1] - 2 if metric == EUCLIDEAN else left_dense.shape[1]
    for i in range(len(rows)):
        row = rows[i]
        tile_row = tile[i * stride :]
        for j in range(len(columns)):
            column = columns[j]
            if metric == EUCLIDEAN:
                # Both sides are negative: an entry is accurate if its magnitude is large enough.
                norm_terms = left_dense[row, n_features] + right_dense[column, n_features]
                if tile_row[j] * MAX_CANCELLATION < norm_terms:
                    continue

            distance = np.float32(0)
            for feature in range(np.uint64(n_features)):
                distance += _compute_term(metric, left_dense[row, feature], right_dense[column, feature])
            distance += _compute_sparse_distance(metric, left_sparse, row, right_sparse, column)
            tile_row[j] = -distance

        for j in range(len(columns), stride):
            tile_row[j] = 0


@jit_subroutine
def _compute_term(metric: int, a: Any, b: Any) -> Any:
    """Return one feature's term of the distance. The constants are float32, so the result has the type of `a`."""
    if metric == EUCLIDEAN:
        return np.float32(0.5) * (a - b) * (a - b)
    if metric == MANHATTAN:
        return abs(a - b)
    return (a - b) * (a - b) / (a + b) if a + b > 0 else np.float32(0)


@jit_subroutine
def _compute_sparse_distance(metric: int, left: SparseRows | None, i: int, right: SparseRows, j: int) -> Any:
    """Return the sparse columns' terms of the distance of left[i] from right[j], by merging their sorted entries."""
    zero = np.float32(0)
    if left is None:
        return zero

    left_entry = left.indptr[i]
    left_stop = left.indptr[i + 1]
    right_entry = right.indptr[j]
    right_stop = right.indptr[j + 1]
    distance = zero
    while left_entry < left_stop or right_entry < right_stop:
        left_column = left.indices[left_entry] if left_entry < left_stop else _END_OF_ROW
        right_column = right.indices[right_entry] if right_entry < right_stop else _END_OF_ROW
        takes_left = left_column <= right_column
        takes_right = right_column <= left_column
        left_value = left.values[left_entry] if takes_left else zero
        right_value = right.values[right_entry] if takes_right else zero
        distance += _compute_term(metric, left_value, right_value)
        # Branch-free, since the order of the columns is unpredictable.
        left_entry = left_entry + takes_left
        right_entry = right_entry + takes_right
    return distance
