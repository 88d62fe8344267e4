"""Inner products between sparse rows, through an inverted index that lists the entries of each column.

`get_index_range(offsets, k)` is the range from offsets[k] to offsets[k + 1]. Indices are cast to `np.uint64`, which
removes numba's check for negative indices.
"""

from typing import NamedTuple

import numpy as np

from .._numba.jit import get_index_range, jit_subroutine
from .._utils.sparse_rows import SparseRows
from .._utils.typing import Floats, Ints


class InvertedIndex(NamedTuple):
    """The entries of selected sparse rows, grouped by column.

    Column k has the entries from stops[k] − lengths[k] to stops[k]. Unlike in CSC format, the columns are in no
    particular order, so filling and clearing the index need no pass over all columns. In an empty index, `stops` and
    `lengths` are 0.
    """

    values: Floats
    row_positions: Ints  # for each entry, the position of its row in the selection
    stops: Ints
    lengths: Ints

    @classmethod
    def allocate(cls, sparse: SparseRows, rows: Ints, n_columns: int) -> InvertedIndex:
        """Return an empty index that can hold the entries of `rows`, which may contain repeats."""
        n_entries = int((sparse.indptr[1:][rows] - sparse.indptr[rows]).sum())
        stops, lengths = np.zeros((2, n_columns), np.uint32)
        return cls(np.empty(n_entries, sparse.values.dtype), np.empty(n_entries, np.uint32), stops, lengths)


@jit_subroutine
def fill_index(sparse: SparseRows, rows: Ints, index: InvertedIndex) -> None:
    """Fill an empty `index` with the entries of `rows`, in time proportional to their number."""
    for row in rows:
        for entry in get_index_range(sparse.indptr, row):
            index.lengths[sparse.indices[entry]] += 1

    n_reserved = 0
    for row_position in range(len(rows)):
        for entry in get_index_range(sparse.indptr, rows[row_position]):
            column = sparse.indices[entry]
            slot = np.int64(index.stops[column])
            if not slot:  # This is the column's first entry, so reserve the slots for all of them.
                slot = np.int64(n_reserved)
                n_reserved = n_reserved + index.lengths[column]
            index.values[slot] = sparse.values[entry]
            index.row_positions[slot] = row_position
            index.stops[column] = slot + 1


@jit_subroutine
def clear_index(sparse: SparseRows, rows: Ints, index: InvertedIndex) -> None:
    """Empty an `index` that was filled with `rows`."""
    for row in rows:
        for entry in get_index_range(sparse.indptr, row):
            column = sparse.indices[entry]
            index.stops[column] = 0
            index.lengths[column] = 0


@jit_subroutine
def add_sparse_products(sparse: SparseRows, rows: Ints, index: InvertedIndex, tile: Floats, stride: int) -> None:
    """Add the inner product of sparse[rows[i]] with the j-th row in `index` to tile[i * stride + j], for all i, j."""
    for i in range(len(rows)):
        tile_row = tile[i * stride :]
        for entry in get_index_range(sparse.indptr, rows[i]):
            value = sparse.values[entry]
            column = sparse.indices[entry]
            stop = np.uint64(index.stops[column])
            for slot in range(stop - index.lengths[column], stop):
                tile_row[index.row_positions[slot]] += value * index.values[slot]
