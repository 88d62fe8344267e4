"""Operations on one row of a matrix, for compiled code.

The matrix is [dense, sparse]: the columns of the two-dimensional array `dense`, followed by those of `sparse`, which is
None if there are none. A vector of `weights` has one element for each of these columns. Indices are cast to unsigned,
since numba's handling of negative indices would prevent vectorisation.
"""

from typing import NamedTuple

import numpy as np

from .._numba.jit import get_index_range, jit_inline, jit_inline_strict, jit_subroutine
from .shuffling import prefetch_range
from .typing import Floats, Ints


class SparseRows(NamedTuple):
    """A matrix in CSR format: row i has the entries from indptr[i] to indptr[i + 1]."""

    values: Floats
    indices: Ints  # the column of each entry, as uint32
    indptr: Ints


@jit_subroutine
def prefetch_row(dense: Floats, sparse: SparseRows | None, row: int) -> None:
    """Start loading a row into the CPU cache."""
    prefetch_range(dense, row * dense.shape[1], (row + 1) * dense.shape[1])
    if sparse is not None:
        prefetch_range(sparse.values, sparse.indptr[row], sparse.indptr[row + 1])
        prefetch_range(sparse.indices, sparse.indptr[row], sparse.indptr[row + 1])


@jit_inline
def dot_row(dense: Floats, sparse: SparseRows | None, row: int, weights: Floats) -> float:
    """Return the inner product of a row with `weights`."""
    total = 0.0
    n_dense = np.uint64(dense.shape[1])
    for column in range(n_dense):
        total += dense[np.uint64(row), column] * weights[column]
    if sparse is not None:
        total += _dot_sparse_row(sparse, row, weights, n_dense)
    return total


@jit_inline_strict
def _dot_sparse_row(sparse: SparseRows, row: int, weights: Floats, n_dense: np.uint64) -> float:
    """Return the inner product of a sparse row with weights[n_dense:].

    It is compiled without reassociation, which keeps the loop scalar: SIMD gather instructions are slower here.
    """
    total = 0.0
    for entry in get_index_range(sparse.indptr, row):
        total += sparse.values[entry] * weights[n_dense + sparse.indices[entry]]
    return total


@jit_inline
def add_row(dense: Floats, sparse: SparseRows | None, row: int, factor: float, weights: Floats) -> None:
    """Add `factor` times a row to `weights`, like BLAS's axpy."""
    n_dense = np.uint64(dense.shape[1])
    for column in range(n_dense):
        weights[column] += factor * dense[np.uint64(row), column]
    if sparse is not None:
        for entry in get_index_range(sparse.indptr, row):
            weights[n_dense + sparse.indices[entry]] += factor * sparse.values[entry]
