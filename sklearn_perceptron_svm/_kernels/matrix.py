"""The kernel matrix K of a batch of dual problems, as the solver uses it, with or without a cache of columns.

A `BlockRanges` lists rectangular blocks: each row of its `limits` is (row_start, row_stop, column_start, column_stop),
a range of i in its `rows` and of j in its `columns`. An `OutputBuffer` stores entry (i, j) at values[column_starts[j] +
i]. A kernel operator's `cost` is its estimated nanoseconds per entry, and `has_linear_time_matvec` means that it
multiplies by K without computing entries, as a linear kernel does.

`MIN_TASK_COST` is the fewest nanoseconds of work that justify a thread.
"""

import math
from typing import Any, Self

import numpy as np

from .._numba.jit import as_read_only
from .._utils.cost_model import MIN_TASK_COST
from .._utils.typing import Floats, Ints
from .block_ranges import BlockRanges, OutputBuffer
from .column_cache import ColumnCache
from .lazy_rows import LazyRows
from .lookup import copy_stored_block, copy_stored_triangle, multiply_stored
from .operators import KernelOperator

# Entries that take at most this many nanoseconds are not cached: recomputing them is faster than writing to new memory.
MAX_UNCACHED_ENTRY_COST = 1.5

_NO_STORED_MATRIX = as_read_only(np.empty((0, 0)))


class KernelMatrix:
    """A block-diagonal matrix K, with one square block for each of several dual problems.

    Problem k has the variables from offsets[k] to offsets[k + 1], and variable i corresponds to row rows[i] of
    `kernel_operator`. In all methods, `index` is an array of variables that is grouped by problem, in the order of the
    problems, and `dtype` is the lowest precision in which kernel values may be computed.
    """

    def __init__(self, kernel_operator: KernelOperator, rows: Ints, offsets: Ints) -> None:
        self.kernel_operator = kernel_operator
        self.rows = rows
        self.offsets = offsets
        self.sizes = offsets[1:] - offsets[:-1]

    def __len__(self) -> int:
        return len(self.rows)

    def select_submatrix(self, index: Ints) -> KernelMatrix:
        """Return K[index][:, index], without computing it. Problems may become empty."""
        return KernelMatrix(self.kernel_operator, self.rows[index], index.searchsorted(self.offsets))

    def with_cache(self, dtype: Any, max_bytes: float) -> KernelMatrix:
        """Return the same matrix, with a cache for the columns that `matvec` uses if they are expensive to compute."""
        if self.kernel_operator.has_linear_time_matvec or self.kernel_operator.cost <= MAX_UNCACHED_ENTRY_COST:
            return self
        cache = ColumnCache(self.kernel_operator, self.rows, self.offsets, dtype, max_bytes)
        return _CachedKernelMatrix(cache, np.arange(len(self)))

    def sort_cached_first(self, index: Ints) -> Ints:
        """Reorder each problem's variables so that those with a cached column come first.

        In that order, the blocks of `select_submatrix(index)` reuse the most cached values.
        """
        return index

    def compute_blocks(self, dtype: Any) -> Floats:
        """Return the square blocks, flattened and concatenated."""
        column_lengths = self.sizes.repeat(self.sizes)
        # A column ends at its cumulative length, and its last entry is in the last row of its problem.
        column_starts = column_lengths.cumsum() - self.offsets[1:].repeat(self.sizes)
        values = np.empty(column_lengths.sum(), dtype)
        self._fill_blocks(OutputBuffer(values, column_starts))
        return values

    def _fill_blocks(self, out: OutputBuffer) -> None:
        blocks = BlockRanges.from_offsets(self.rows, self.offsets, self.rows, self.offsets)
        self.kernel_operator.fill_block(blocks, out, symmetric=True)

    def fill_triangles(self, values: Floats, row_starts: Ints) -> None:
        """Write each block's entries (i, j) with i ≤ j and i < len(row_starts) to values[row_starts[i] + j].

        By symmetry, these rows of the upper triangle are the columns of the lower triangle that the operator fills.
        """
        column_offsets = np.minimum(self.offsets, len(row_starts))
        blocks = BlockRanges.from_offsets(self.rows, self.offsets, self.rows, column_offsets)
        self.kernel_operator.fill_triangle(blocks, OutputBuffer(values, row_starts))

    def to_lazy_rows(self, dtype: Any) -> LazyRows:
        """Return the blocks for access by row. They must be read one after another, since they may share a buffer."""
        stored_matrix = self.kernel_operator.get_stored_matrix(dtype)
        # Where each row ends in `values`, or 0 until it is gathered. The last element counts the gathered entries.
        row_stops = np.zeros(len(self) + 1, dtype=np.int64)
        if stored_matrix is not None:
            values = np.empty(self.sizes.max() ** 2, dtype)
        else:
            stored_matrix = _NO_STORED_MATRIX
            values = self.compute_blocks(dtype)
            row_stops[:-1] = self.sizes.repeat(self.sizes).cumsum()
        shift = 0.0  # the constant that is subtracted from every gathered entry
        return LazyRows(stored_matrix, shift, values, self.rows, self.kernel_operator.diagonal[self.rows], row_stops)

    def matvec(self, weights: Floats, dtype: Any, index: Ints | None = None) -> Floats:
        """Return (K @ weights)[index] as float64, from only the columns with nonzero weights. None selects all rows."""
        if index is None:
            index = np.arange(len(self))
        columns = (weights != 0).nonzero()[0]

        # The variables that are both rows and columns form a symmetric block, of which only half need be computed.
        # That takes three products, which is worthwhile only if the block is large.
        max_symmetric_cost = self.kernel_operator.cost * min(len(index), len(columns)) ** 2
        is_cheap = max_symmetric_cost < MIN_TASK_COST * len(self.sizes) ** 0.5
        if is_cheap or self.kernel_operator.has_linear_time_matvec:
            return self._multiply(index, columns, weights, dtype)
        is_shared = weights[index] != 0
        shared = index[is_shared]
        # Use one product if the symmetric block has fewer than a quarter of the columns, and so saves little.
        if 4 * len(shared) < len(columns):
            return self._multiply(index, columns, weights, dtype)

        other_columns = np.setdiff1d(columns, shared, assume_unique=True)
        product = np.empty(len(index))
        product[~is_shared] = self._multiply(index[~is_shared], columns, weights, dtype)
        product[is_shared] = self._multiply(shared, shared, weights, dtype, symmetric=True)
        product[is_shared] += self._multiply(shared, other_columns, weights, dtype)
        return product

    def _multiply(self, index: Ints, columns: Ints, weights: Floats, dtype: Any, symmetric: bool = False) -> Floats:
        """Return K[index][:, columns] @ weights[columns]. `symmetric` declares that `index` equals `columns`."""
        if not len(index) or not len(columns):
            return np.zeros(len(index))
        blocks = BlockRanges.from_offsets(
            self.rows[index], index.searchsorted(self.offsets), self.rows[columns], columns.searchsorted(self.offsets)
        )
        return self.kernel_operator.matvec(blocks, weights[columns].astype(dtype, copy=False), symmetric=symmetric)

    def compute_distances_from_first(self) -> Floats:
        """Return each variable's squared distance in feature space from the first variable f of its problem.

        For variable i, that is K[i, i] + K[f, f] − 2·K[i, f].
        """
        first_variables = self.offsets[:-1]
        indicator = np.zeros(len(self))
        indicator[first_variables] = 1
        diagonal = self.kernel_operator.diagonal[self.rows]
        return diagonal + diagonal[first_variables].repeat(self.sizes) - 2 * self.matvec(indicator, np.float64)


class _CachedKernelMatrix(KernelMatrix):
    """A submatrix of the matrix whose columns `cache` holds. Its variable i is variable cache_indices[i] there.

    Only `matvec` adds columns to the cache. The cache is bypassed for any dtype other than `cache.dtype`.

    The cache stores its column j in `segments[segment_indices[j]]`, from position `starts[j]` on. The segment index is
    -1 if the column is not cached. Row i is at the offset `indices_in_block[i]` within a column.
    """

    def __init__(self, cache: ColumnCache, cache_indices: Ints) -> None:
        super().__init__(cache.kernel_operator, cache.rows[cache_indices], cache_indices.searchsorted(cache.offsets))
        self._cache = cache
        self._cache_indices = cache_indices

    def select_submatrix(self, index: Ints) -> Self:
        return type(self)(self._cache, self._cache_indices[index])

    def with_cache(self, dtype: Any, max_bytes: float) -> KernelMatrix:
        return self if dtype is self._cache.dtype else super().with_cache(dtype, max_bytes)

    def sort_cached_first(self, index: Ints) -> Ints:
        is_missing = self._cache.segment_indices[self._cache_indices[index]] < 0
        problem_numbers = self.offsets.searchsorted(index, side="right")
        return index[np.lexsort((is_missing, problem_numbers))]

    def _fill_blocks(self, out: OutputBuffer) -> None:
        """Fill each block [[A, Bᵀ], [B, C]], where the columns [A; B] are cached, by computing only C."""
        starts = self.offsets[:-1]
        stops = self.offsets[1:]
        splits = self._copy_leading_columns(stops, out, lower_only=False)

        # Bᵀ is copied from B in `out`, where its entries are much closer together than in the cache. Exchanging the
        # roles of the row indices and the column starts transposes the lookup.
        transposed = BlockRanges(out.column_starts, np.arange(len(self)), np.c_[starts, splits, splits, stops])
        copy_stored_block(out.values, transposed, out)

        uncached = BlockRanges(self.rows, self.rows, np.c_[splits, stops, splits, stops])
        self.kernel_operator.fill_block(uncached, out, symmetric=True)

    def fill_triangles(self, values: Floats, row_starts: Ints) -> None:
        out = OutputBuffer(values, row_starts)
        stops = self.offsets[1:]
        column_stops = np.minimum(stops, len(row_starts))
        splits = self._copy_leading_columns(column_stops, out, lower_only=True)
        uncached = BlockRanges(self.rows, self.rows, np.c_[splits, stops, splits, column_stops])
        self.kernel_operator.fill_triangle(uncached, out)

    def _copy_leading_columns(self, column_stops: Ints, out: OutputBuffer, lower_only: bool) -> Ints:
        """Copy each problem's leading columns from the cache to `out`, and return its first column that was not copied.

        Copying ends at the problem's first uncached column, or at its element of `column_stops`. With `lower_only`,
        only the entries on and below the diagonal are copied.
        """
        cache = self._cache
        starts = self.offsets[:-1]
        stops = self.offsets[1:]
        if out.values.dtype != cache.dtype:
            # The cache holds another precision, so no column is copied.
            return starts
        segment_indices = cache.segment_indices[self._cache_indices]
        missing = np.append((segment_indices < 0).nonzero()[0], len(self))
        splits = np.minimum(missing[missing.searchsorted(starts)], column_stops)

        # Each run of adjacent columns in the same problem and the same cache segment is copied as one block.
        segment_changes = np.flatnonzero(np.diff(segment_indices)) + 1
        run_offsets = np.unique(np.concatenate([self.offsets, splits, segment_changes]))
        run_starts = run_offsets[:-1]
        problems = self.offsets.searchsorted(run_starts, side="right") - 1
        first_rows = run_starts if lower_only else starts[problems]
        limits = np.column_stack([first_rows, stops[problems], run_starts, run_offsets[1:]])
        run_segments = np.where(run_starts < splits[problems], segment_indices[run_starts], -1)

        row_indices = cache.indices_in_block[self._cache_indices]
        column_starts = cache.starts[self._cache_indices]
        copy_stored = copy_stored_triangle if lower_only else copy_stored_block
        for segment_index, segment in enumerate(cache.segments):
            copy_stored(segment, BlockRanges(row_indices, column_starts, limits[run_segments == segment_index]), out)
        return splits

    def matvec(self, weights: Floats, dtype: Any, index: Ints | None = None) -> Floats:
        cache = self._cache
        if index is None:
            index = np.arange(len(self))
        if dtype is not cache.dtype or not len(index):
            return super().matvec(weights, dtype, index)

        columns = (weights != 0).nonzero()[0]
        # Compute and store the missing columns, as far as the cache has capacity.
        cache.fetch(self._cache_indices[columns])
        segment_indices = cache.segment_indices[self._cache_indices[columns]]

        # The columns that did not fit in the cache are computed, and the others are read segment by segment.
        product = self._multiply(index, columns[segment_indices < 0], weights, dtype)
        row_indices = cache.indices_in_block[self._cache_indices[index]]
        row_offsets = index.searchsorted(self.offsets)
        for segment_index, segment in enumerate(cache.segments):
            hits = columns[segment_indices == segment_index]
            if len(hits):
                hit_starts = cache.starts[self._cache_indices[hits]]
                blocks = BlockRanges.from_offsets(row_indices, row_offsets, hit_starts, hits.searchsorted(self.offsets))
                product += multiply_stored(segment, blocks, weights[hits].astype(dtype, copy=False))
        return product


def compute_submatrix(kernel_operator: KernelOperator, rows: Ints, dtype: Any = np.float64) -> Floats:
    """Return the square matrix K[rows][:, rows]."""
    single_block_offsets = np.array([0, len(rows)])
    matrix = KernelMatrix(kernel_operator, rows, single_block_offsets)
    return matrix.compute_blocks(dtype).reshape(len(rows), len(rows))


def select_evenly_spaced(size: int, max_count: int) -> Ints:
    """Return at most `max_count` evenly spaced indices below `size`, starting at 0."""
    return np.arange(0, size, math.ceil(size / max_count))
