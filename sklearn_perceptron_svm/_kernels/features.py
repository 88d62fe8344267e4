"""The explicit feature matrix X of a linear kernel K = XXᵀ, for solvers that work with the weight vector w = Xᵀβ.

β holds one dual coefficient per row. X is the user's matrix after centring, with its dense columns first and its sparse
columns after them.

`points.layout` relates X to the user's matrix. If its `used_columns` is not None, that matrix was first *compacted* to
those columns, plus a last one for all others. Its `dense_columns`, `sparse_columns` and `centre` index the compacted
matrix. `sparse_columns` omits sparse column 0, which collects the columns without a training entry.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from .._numba.jit import jit
from .._utils.sparse_rows import SparseRows, add_row, dot_row
from .._utils.typing import Floats, Ints, Matrix
from .block_ranges import BlockRanges
from .hybrid_matrix import MAX_LARGE_SCALE_COLUMNS, HybridMatrix, sample_rows

# A dense column has a large scale if one of its entries exceeds this multiple of the smallest column scale.
_LARGE_SCALE_RATIO = 100


@dataclass(frozen=True)
class Features:
    """The matrix X, of shape (n_samples, n_features), whose rows are the data `points`."""

    points: HybridMatrix

    @property
    def n_features(self) -> int:
        """The number of columns, dense and sparse."""
        n_sparse = 0 if self.points.sparse is None else self.points.layout.n_sparse
        return self.points.dense.shape[1] + n_sparse

    @property
    def size(self) -> int:
        """The number of stored entries."""
        return self.points.dense.size + len(self._sparse_values)

    @property
    def row_length(self) -> float:
        """The mean number of stored entries in a row."""
        return self.size / len(self.points)

    @property
    def _sparse_values(self) -> Floats:
        return np.empty(0) if self.points.sparse is None else self.points.sparse.values

    @cached_property
    def _sparse_matrix(self) -> csr_array:
        assert self.points.sparse is not None
        values, indices, indptr = self.points.sparse
        return csr_array((values, indices, indptr), shape=(len(self.points), self.points.layout.n_sparse))

    def take(self, rows: Ints) -> Features:
        """Return a copy of X[rows]."""
        sparse = None
        if self.points.sparse is not None:
            selected = self._sparse_matrix[rows]
            sparse = SparseRows(selected.data, selected.indices.astype(np.uint32), selected.indptr.astype(np.int64))
        dense = self.points.dense.take(rows, axis=0)
        squared_norms = self.points.squared_norms[rows]
        return Features(replace(self.points, dense=dense, sparse=sparse, squared_norms=squared_norms))

    def scale_columns(self, columns: Ints, factors: Floats | float) -> Features:
        """Return a copy in which the dense `columns` are multiplied by `factors`."""
        dense = self.points.dense.copy()
        dense[:, columns] *= factors
        squared_norms = np.einsum("ij,ij->i", dense, dense)
        if self.points.sparse is not None:
            squared_norms += (self._sparse_matrix**2).sum(axis=1)
        return Features(replace(self.points, dense=dense, squared_norms=squared_norms))

    def to_array(self) -> Floats:
        """Return X as a dense array, which is not a copy if X has no sparse columns."""
        if self.points.sparse is None:
            return self.points.dense
        return np.hstack([self.points.dense, self._sparse_matrix.toarray()])

    def to_original_columns(self, vectors: Floats) -> tuple[Ints, Floats]:
        """Map weight vectors, of shape (n_vectors, n_features), to the columns of the user's matrix.

        Return the user's columns that X represents, in ascending order, and each vector's entries for them.
        """
        layout = self.points.layout
        # −1 marks a column that only collects unused ones: sparse column 0, and the last column after compaction.
        columns = np.concatenate([layout.dense_columns, [-1], layout.sparse_columns])[: self.n_features]
        if layout.used_columns is not None:
            columns = np.append(layout.used_columns, -1)[columns]
        order = np.argsort(columns)[np.count_nonzero(columns < 0) :]
        return columns[order], np.asfortranarray(vectors[:, order])

    def get_centre(self, n_original_columns: int) -> Matrix:
        """Return the centre that was subtracted from the user's rows, with shape (1, n_original_columns)."""
        layout = self.points.layout
        if layout.used_columns is None:
            return layout.centre[None]
        indptr = [0, len(layout.used_columns)]
        return csr_array((layout.centre[:-1], layout.used_columns, indptr), shape=(1, n_original_columns))

    def rmatvec(self, beta: Floats) -> Floats:
        """Return Xᵀβ."""
        dense_weights = beta @ self.points.dense
        if self.points.sparse is None:
            return dense_weights
        return np.concatenate([dense_weights, beta @ self._sparse_matrix])

    def matvec(self, weights: Floats) -> Floats:
        """Return X @ weights."""
        n_dense = self.points.dense.shape[1]
        dense_scores = self.points.dense @ weights[:n_dense]
        if self.points.sparse is None:
            return dense_scores
        return dense_scores + self._sparse_matrix @ weights[n_dense:]

    def multiply_gram(self, blocks: BlockRanges, beta: Floats) -> Floats:
        """Return X[rows] @ (X[columns]ᵀ @ β) for the rows and columns of each block, in float64.

        `beta` is aligned with `blocks.columns`, and the result with `blocks.rows`.
        """
        sums = np.zeros(len(blocks.rows))
        workspace = np.zeros(self.n_features)
        _add_gram_products(self.points.dense, self.points.sparse, blocks, beta.astype(np.float64), sums, workspace)
        return sums

    def estimate_matvec_roundoff(self, weights: Floats) -> Floats:
        """Estimate the round-off in each element of X @ weights, from the magnitudes of the dense columns' terms.

        The centre's terms count too, since users compute their scores from rows that are not centred.
        """
        dense = self.points.dense
        layout = self.points.layout
        magnitudes = abs(weights[: dense.shape[1]])
        centre = layout.centre[layout.dense_columns]
        return 2 * math.ulp(1) * (1 + abs(dense) @ magnitudes + magnitudes @ abs(centre))

    @cached_property
    def column_scales(self) -> tuple[float, float]:
        """The smallest scale of any column, and the largest magnitude of any entry.

        A dense column's scale is the lower quartile of its nonzero magnitudes in a sample of the rows. The sparse
        columns share one scale, the median magnitude in a sample of their entries.
        """
        dense = self.points.dense
        sorted_sample = np.sort(abs(sample_rows(dense)), axis=0)
        nonzero_counts = np.count_nonzero(sorted_sample, axis=0)
        quartile_rows = -(nonzero_counts * 3 // 4) - 1  # counted from the end, since the zeros come first
        dense_scales = sorted_sample[quartile_rows, np.arange(dense.shape[1])][nonzero_counts > 0]

        sparse_magnitudes = abs(self._sparse_values)
        max_magnitude = float(max(dense.max(initial=0), -dense.min(initial=0), sparse_magnitudes.max(initial=0)))
        min_scale = float(dense_scales.min(initial=max_magnitude))
        if len(sparse_magnitudes):
            min_scale = min(min_scale, float(np.median(sample_rows(sparse_magnitudes))))
        return min_scale, max_magnitude

    @cached_property
    def typical_squared_norm(self) -> float:
        """The squared median magnitude of the nonzero entries, times their number per row, estimated from a sample.

        Unlike the mean of ‖x‖², it is not affected by a few large-scale columns.
        """
        dense_sample = abs(sample_rows(self.points.dense))
        n_sampled_rows = len(dense_sample)
        step = (len(self.points) + n_sampled_rows - 1) // n_sampled_rows
        magnitudes = np.concatenate([dense_sample[dense_sample > 0], abs(self._sparse_values[::step])])
        if not len(magnitudes):
            return 1.0
        return float(np.median(magnitudes) ** 2 * len(magnitudes) / n_sampled_rows)

    @cached_property
    def large_scale_columns(self) -> Ints:
        """The dense columns that dominate K, so that the others are lost to round-off. The largest comes first."""
        min_scale, _ = self.column_scales
        max_magnitudes = abs(self.points.dense).max(axis=0)
        # `MAX_LARGE_SCALE_COLUMNS` is the most columns that the linear solver treats separately.
        candidates = np.argsort(-max_magnitudes)[:MAX_LARGE_SCALE_COLUMNS]
        return candidates[max_magnitudes[candidates] > _LARGE_SCALE_RATIO * min_scale]


@jit
def _add_gram_products(
    dense: Floats, sparse: SparseRows | None, blocks: BlockRanges, beta: Floats, sums: Floats, w: Floats
) -> None:
    """For each block, compute w = X[columns]ᵀβ, and add X[rows] @ w to `sums`. `w` must be 0 on entry.

    `dense` and `sparse` are the two parts of X. A `BlockRanges` lists rectangular blocks: each row of its `limits` is
    (row_start, row_stop, column_start, column_stop), a range of i in its `rows` and of j in its `columns`.
    """
    n_blocks = len(blocks.limits)
    for block in range(n_blocks):
        row_start, row_stop, column_start, column_stop = blocks.limits[block]
        if row_start == row_stop or column_start == column_stop:
            continue
        for j in range(column_start, column_stop):
            # w += beta[j]·X[columns[j]]
            add_row(dense, sparse, blocks.columns[j], beta[j], w)
        for i in range(row_start, row_stop):
            sums[i] += dot_row(dense, sparse, blocks.rows[i], w)
        # Reset `w` for the next block.
        if block + 1 < n_blocks:
            for k in range(len(w)):
                w[k] = 0
