"""X in the layout from which kernel values are computed: frequently nonzero columns dense, and the others sparse.

A `ColumnLayout` is chosen on the training rows. It converts them, and any rows that are compared with them, to a
`HybridMatrix`. `metric` says how rows are compared: by `INNER_PRODUCT`, by `EUCLIDEAN` (½‖x − x′‖²), or by another
distance that is summed feature by feature. `gamma` is the largest gamma for which an RBF kernel
exp(−gamma·‖x − x′‖²) of the rows must be accurate.

`get_index_range(offsets, k)` is the range from offsets[k] to offsets[k + 1]. Indices are cast to `np.uint64`, which
removes numba's check for negative indices.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from .._numba.jit import get_index_range, jit
from .._utils.cost_model import MULTIPLY_ADD_COST
from .._utils.sparse import compact_columns, count_entries, densify_columns, find_used_columns, is_mostly_unused
from .._utils.sparse_rows import SparseRows
from .._utils.typing import Floats, Ints, Matrix
from .distances import EUCLIDEAN, INNER_PRODUCT, MAX_CANCELLATION

# The largest number of rows from which medians are estimated.
_MEDIAN_SAMPLE_SIZE = 63
# A column is dense from this fraction of nonzeros, at which the inverted index costs as much as the dense product.
_MIN_DENSE_FRACTION = 0.1
# With fewer sparse columns, all are made dense: they would not justify a second pass over each tile.
_MIN_SPARSE_COLUMNS = 32
# A sparse column has a large scale if one of its entries exceeds this multiple of the median magnitude.
_LARGE_SCALE_RATIO = 1e3
# The largest number of large-scale columns that the linear kernel's solver treats separately.
MAX_LARGE_SCALE_COLUMNS = 100


@dataclass(frozen=True)
class ColumnLayout:
    """The assignment of X's columns to dense or sparse storage, and the centre that is subtracted from each row.

    Attributes
    ----------
    metric : int
    used_columns : ndarray or None
        If X has far more columns than entries, the columns that have any. X is then first compacted to these, plus one
        last column for all others, and the attributes below refer to the compacted columns.
    centre : ndarray of shape (n_columns,)
    column_map : ndarray of shape (n_columns,)
        A value k < 0 means dense column ~k, and k ≥ 0 means sparse column k. Sparse column 0 collects all columns that
        have no entry in the training rows.
    dense_columns, sparse_columns : ndarray
        The columns of X that become dense columns 0, 1, … and sparse columns 1, 2, …
    cost : float
        Estimated nanoseconds per kernel value in float32.
    """

    metric: int
    used_columns: Ints | None
    centre: Floats
    column_map: Ints
    dense_columns: Ints
    sparse_columns: Ints
    cost: float

    @classmethod
    def choose(cls, X: Matrix, metric: int, centred: bool, gamma: float) -> Self:
        """Return the layout for the training rows X. Unless `centred` is set, the centre is 0."""
        is_sparse = not isinstance(X, np.ndarray)
        used_columns = None
        if is_sparse and is_mostly_unused(X):
            used_columns = find_used_columns(X)
            X = compact_columns(X, used_columns)

        # A dense X is centred first, since that can make columns sparse. Of a sparse X, only dense columns are centred.
        centre: Floats = np.zeros(X.shape[1])
        if centred and not is_sparse:
            centre = _choose_centre(X, metric, gamma)
        dense_columns, sparse_columns, densities = _partition_columns(
            X, centre, densify_large_scale=centred and metric == INNER_PRODUCT
        )
        if centred and is_sparse and len(dense_columns):
            rows = X if metric == EUCLIDEAN else sample_rows(X)
            centre[dense_columns] = _choose_centre(densify_columns(rows, dense_columns), metric, gamma)

        column_map = np.zeros(X.shape[1], dtype=np.int32)
        column_map[dense_columns] = ~np.arange(len(dense_columns))
        column_map[sparse_columns] = np.arange(1, len(sparse_columns) + 1)
        cost = _estimate_entry_cost(metric, len(dense_columns), densities)
        return cls(metric, used_columns, centre, column_map, dense_columns, sparse_columns, cost)

    @property
    def n_sparse(self) -> int:
        """The number of sparse columns, including column 0."""
        return len(self.sparse_columns) + 1

    def transform(self, X: Matrix, gamma: float) -> HybridMatrix:
        """Return the rows of X − centre in this layout."""
        if self.used_columns is not None:
            X = compact_columns(X, self.used_columns)
        n_dense = len(self.dense_columns)
        n_norm_columns = 2 if self.metric == EUCLIDEAN else 0
        dense = np.empty((X.shape[0], n_dense + n_norm_columns))
        dense_features = dense[:, :n_dense]

        sparse = None
        if n_dense == X.shape[1]:
            np.subtract(X if isinstance(X, np.ndarray) else X.toarray(), self.centre, out=dense_features)
        else:
            dense_features[:] = -self.centre[self.dense_columns]
            sparse = self._split_columns(X, dense)

        squared_norms = np.einsum("ij,ij->i", dense_features, dense_features)
        if sparse is not None:
            _add_squared_norms(sparse, squared_norms)

        has_cancellation = False
        if self.metric == EUCLIDEAN:
            dense[:, n_dense] = -0.5 * squared_norms
            dense[:, n_dense + 1] = 1.0
            has_cancellation = not squared_norms.max(initial=0) < _compute_max_squared_norm(gamma)
        return HybridMatrix(self, dense, sparse, squared_norms, has_cancellation)

    def _split_columns(self, X: Matrix, dense: Floats) -> SparseRows:
        """Add X's dense columns to `dense`, and return its centred sparse columns."""
        if not isinstance(X, np.ndarray) and self._has_centred_sparse_columns:
            X = X.toarray()  # Its implicit zeros become nonzero.

        if isinstance(X, np.ndarray):
            dense[:, : len(self.dense_columns)] += X.take(self.dense_columns, axis=1)
            is_sparse_entry = (self.centre != X) & (self.column_map >= 0)
            rows, indices = np.divmod(np.flatnonzero(is_sparse_entry), X.shape[1])
            values = X[rows, indices] - self.centre[indices]
            indptr = rows.searchsorted(np.arange(len(X) + 1))
        else:
            values = X.data
            indices = X.indices
            indptr = X.indptr.astype(np.int64)

        sparse = SparseRows(np.empty(len(values)), np.empty(len(values), dtype=np.uint32), np.zeros_like(indptr))
        workspace = np.empty(len(values), dtype=np.uint64)
        n_entries = _split_entries(values, indices, indptr, self.column_map, workspace, dense, sparse)
        return SparseRows(sparse.values[:n_entries], sparse.indices[:n_entries], sparse.indptr)

    @cached_property
    def _has_centred_sparse_columns(self) -> bool:
        return bool(self.centre[self.column_map >= 0].any())


@dataclass(frozen=True)
class HybridMatrix:
    """Centred rows, split into dense and sparse columns as `layout` says.

    Attributes
    ----------
    layout : ColumnLayout
    dense : ndarray of shape (n_rows, n_dense) or (n_rows, n_dense + 2)
        For the `EUCLIDEAN` metric, each row ends in −½‖x‖² and 1, so that a matrix product yields −½‖x − x′‖² if
        these two columns are swapped in one operand.
    sparse : SparseRows or None
    squared_norms : ndarray of shape (n_rows,)
    has_cancellation : bool
        Whether a row is so far from the centre that a matrix product loses its Euclidean distances to cancellation.
    """

    layout: ColumnLayout
    dense: Floats
    sparse: SparseRows | None
    squared_norms: Floats
    has_cancellation: bool

    def __len__(self) -> int:
        return len(self.dense)

    @cached_property
    def float32_copy(self) -> HybridMatrix:
        sparse = self.sparse
        if sparse is not None:
            sparse = sparse._replace(values=sparse.values.astype(np.float32))
        return replace(self, dense=self.dense.astype(np.float32), sparse=sparse)


def sample_rows(X: Matrix) -> Matrix:
    """Return at most `_MEDIAN_SAMPLE_SIZE` evenly spaced rows."""
    step = (X.shape[0] + _MEDIAN_SAMPLE_SIZE - 1) // _MEDIAN_SAMPLE_SIZE
    return X[::step]


def estimate_column_medians(X: Floats) -> Floats:
    """Return each column's upper median in a sample of the rows. It is an element of the column, never an average."""
    sample = sample_rows(X)
    return np.sort(sample, axis=0)[len(sample) // 2]


def _compute_max_squared_norm(gamma: float) -> float:
    """Return the ‖x‖² up to which an RBF kernel is accurate with distances from a matrix product. `gamma` can be 0.

    The round-off in the kernel's exponent is about gamma·‖x‖² machine epsilons, and `MAX_CANCELLATION` limits that
    factor.
    """
    return MAX_CANCELLATION / max(gamma, 1e-290)


def _choose_centre(X: Floats, metric: int, gamma: float) -> Floats:
    """Return the column medians. They are robust to outliers, and make standardised indicator columns sparse again."""
    centre = estimate_column_medians(X)
    if metric == EUCLIDEAN:
        # Subtracting a very large median, such as a frequent sentinel value, would round away the column's ordinary
        # values. So such a column is centred only if all its values are near the median.
        for column in np.flatnonzero(abs(centre) > _compute_max_squared_norm(gamma) ** 0.5):
            if abs(X[:, column] - centre[column]).max() > abs(centre[column]) / 2:
                centre[column] = 0
    return centre


def _partition_columns(X: Matrix, centre: Floats, densify_large_scale: bool) -> tuple[Ints, Ints, Floats]:
    """Return the dense columns of X − centre, its sparse columns, and the fraction of nonzeros in each sparse one.

    Columns without nonzeros are in neither set, unless all columns are made dense. `densify_large_scale` is for the
    linear kernel, whose solver can treat a large-scale column separately only if it is dense.
    """
    n_rows, n_columns = X.shape
    if n_columns < _MIN_SPARSE_COLUMNS:
        return np.arange(n_columns), np.arange(0), np.zeros(0)

    nonzero_counts = (centre != X).sum(axis=0) if isinstance(X, np.ndarray) else count_entries(X)
    is_dense = nonzero_counts >= _MIN_DENSE_FRACTION * n_rows
    n_sparse = n_columns - np.count_nonzero(is_dense)
    if n_sparse < max(_MIN_SPARSE_COLUMNS, n_columns / 4):
        is_dense[:] = True
    elif densify_large_scale and isinstance(X, np.ndarray):
        candidates = np.flatnonzero(~is_dense)
        centred_candidates = csr_array(X[:, candidates] - centre[candidates])
        is_dense[candidates[_find_large_scale_columns(centred_candidates)]] = True
    elif densify_large_scale:
        is_dense[_find_large_scale_columns(X)] = True

    sparse_columns = np.flatnonzero(~is_dense & (nonzero_counts > 0))
    return np.flatnonzero(is_dense), sparse_columns, nonzero_counts[sparse_columns] / n_rows


def _find_large_scale_columns(X: csr_array) -> Ints:
    """Return up to `MAX_LARGE_SCALE_COLUMNS` columns with an entry far above the median magnitude, largest first."""
    magnitudes = abs(X.data)
    if not len(magnitudes):
        return np.arange(0)
    large_entries = np.flatnonzero(magnitudes > _LARGE_SCALE_RATIO * estimate_column_medians(magnitudes))
    descending_entries = large_entries[np.argsort(-magnitudes[large_entries])]
    columns, first_positions = np.unique(X.indices[descending_entries], return_index=True)
    return columns[np.argsort(first_positions)[:MAX_LARGE_SCALE_COLUMNS]]


def _estimate_entry_cost(metric: int, n_dense: int, densities: Floats) -> float:
    """Return the nanoseconds per kernel value in float32: a constant, a term for dense columns, and one for sparse.

    `densities` holds each sparse column's fraction of nonzeros. The coefficients are empirical.
    """
    if metric in (INNER_PRODUCT, EUCLIDEAN):
        # The inverted index does a multiply-add only where both rows are nonzero, so with probability density².
        # `MULTIPLY_ADD_COST` is the nanoseconds per multiply-add of a dense matrix product.
        return 0.15 + MULTIPLY_ADD_COST * n_dense + float(densities @ densities + 0.02 * densities.sum())
    return 3 + 0.05 * n_dense + 4 * float(densities.sum())


@jit
def _split_entries(
    values: Floats, indices: Ints, indptr: Ints, column_map: Ints, workspace: Ints, dense: Floats, sparse: SparseRows
) -> int:
    """Distribute the entries of the CSR matrix (values, indices, indptr) as `ColumnLayout.column_map` says.

    Entries of dense columns are added to `dense`. The others are written to `sparse`, and their number is returned.
    `workspace` lists the current row's entries in dense columns.
    """
    n_sparse = np.uint64(0)
    for row in range(len(dense)):
        n_dense = np.uint64(0)
        for entry in get_index_range(indptr, row):
            # Branch-free, since the kind of a column is unpredictable: the entry is written to the end of both lists,
            # and only one of them grows.
            mapped_column = column_map[np.uint64(indices[entry])]
            sparse.values[n_sparse] = values[entry]
            sparse.indices[n_sparse] = mapped_column
            workspace[n_dense] = entry
            n_sparse = n_sparse + np.uint64(mapped_column >= 0)
            n_dense = n_dense + np.uint64(mapped_column < 0)

        for k in range(n_dense):
            dense_entry = workspace[k]
            dense[row, ~column_map[indices[dense_entry]]] += values[dense_entry]
        sparse.indptr[row + 1] = n_sparse
    return sparse.indptr[-1]


@jit
def _add_squared_norms(sparse: SparseRows, out: Floats) -> None:
    """Add the squared norm of each row of `sparse` to `out`."""
    for row in range(len(out)):
        for entry in get_index_range(sparse.indptr, row):
            out[row] += sparse.values[entry] * sparse.values[entry]
