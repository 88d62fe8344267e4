"""One row layout for dense and sparse matrices, and the row operations of the linear solvers' compiled loops.

The compiled functions take the fields of `FlatRows` as separate arguments, because numba resolves `columns is None`
at compile time only for a direct argument. Each is thus compiled once for dense and once for sparse rows. A row is
given by the range `start:stop` of its entries, and `weights`, of shape (n_features + 1,), is w followed by the
intercept b. Indices are unsigned where possible, which removes numba's check for negative ones.

`PREFETCH_DISTANCE` is the number of rows by which a prefetch precedes the read.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._numba.jit import as_read_only, jit, jit_inline, jit_inline_strict
from .._utils.parallel import map_in_parallel
from .._utils.shuffling import PREFETCH_DISTANCE, prefetch_range
from .._utils.typing import Floats, Ints, Matrix

OVERFLOW_MESSAGE = "Training overflowed float64. Scale X or sample_weight down, for example X with StandardScaler."

# The number of matrix entries in one task of `map_row_chunks`.
_ENTRIES_PER_TASK = 1_000_000
# A matrix with at most this many entries fits in the CPU cache, where random access to its rows is fast.
_MAX_CACHED_ENTRIES = 250_000
# Up to this mean number of entries per row, the cache miss at the start of a row dominates the time to read it.
_MAX_SHORT_ROW_LENGTH = 100
# `order_rows_by_length` treats all rows with at least this many entries as equally long.
_MAX_SORTED_ROW_LENGTH = 63
# The number of consecutive chunks of rows that `order_rows_by_length` sorts separately.
_SORTED_CHUNK_COUNT = 16


class FlatRows(NamedTuple):
    """A dense or sparse matrix in CSR layout: row i is `values[indptr[i]:indptr[i + 1]]`."""

    values: Floats  # (n_entries,)
    columns: Ints | None  # (n_entries,): the column index of each entry, or None for a dense matrix
    indptr: Ints  # (n_rows + 1,)


def flatten_rows(X: Matrix) -> FlatRows:
    """Return X as `FlatRows`, with read-only views of its entries and unsigned indices."""
    if isinstance(X, np.ndarray):
        indptr = np.arange(0, X.size + 1, X.shape[1], dtype=np.uint64)
        return FlatRows(as_read_only(X.ravel()), None, indptr)

    unsigned_dtype = f"u{X.indices.itemsize}"
    columns = as_read_only(np.ascontiguousarray(X.indices)).view(unsigned_dtype)
    return FlatRows(as_read_only(np.ascontiguousarray(X.data)), columns, X.indptr.astype(np.uint64))


def map_row_chunks[Result](function: Callable[[slice], Result], n_rows: int, n_entries: int) -> list[Result]:
    """Call `function` on consecutive slices of the rows, in parallel if there are enough entries for several tasks."""
    task_count = 1 + n_entries // _ENTRIES_PER_TASK
    chunk_size = (n_rows + task_count - 1) // task_count
    chunks = [slice(start, start + chunk_size) for start in range(0, n_rows, chunk_size)]
    return map_in_parallel(function, chunks)


def order_rows_by_length(X: Matrix) -> Ints | None:
    """Return a permutation that groups short sparse rows of equal length, or None if the lengths hardly vary.

    The CPU's branch predictor then predicts the end of each row's loop. Each chunk of rows is sorted separately, so
    that threads which take equally many rows still get about equally many entries.
    """
    if isinstance(X, np.ndarray):
        return None
    lengths = np.diff(X.indptr).clip(max=_MAX_SORTED_ROW_LENGTH)
    if lengths.std() < 1:
        return None

    chunk_indices = np.arange(len(lengths)) * _SORTED_CHUNK_COUNT // len(lengths)
    sort_keys = (_MAX_SORTED_ROW_LENGTH + 1) * chunk_indices + lengths
    return sort_keys.astype(np.uint16).argsort(kind="stable")  # For 16-bit keys, NumPy uses a radix sort.


def reorder_short_rows(rows: FlatRows, order: Ints) -> tuple[FlatRows, Ints]:
    """Return a matrix and an order that yield the same sequence of rows as `rows` and `order`, but faster.

    Random access to many short rows is bound by memory latency, so those are copied into the given order, and the
    new order is sequential. For any other matrix the arguments are returned unchanged.
    """
    is_cached = len(rows.values) <= _MAX_CACHED_ENTRIES
    has_long_rows = len(rows.values) > _MAX_SHORT_ROW_LENGTH * len(rows.indptr)
    if is_cached or has_long_rows:
        return rows, order

    new_indptr = np.zeros(len(order) + 1, dtype=np.uint64)
    _accumulate_row_lengths(rows.indptr, order, new_indptr)
    new_values = np.empty(new_indptr[-1])
    new_columns = None if rows.columns is None else np.empty(new_indptr[-1], dtype=rows.columns.dtype)

    def copy_chunk(chunk: slice) -> None:
        _copy_rows(*rows, order[chunk], new_values, new_columns, new_indptr[chunk.start :])

    map_row_chunks(copy_chunk, len(order), len(new_values))
    read_only_columns = None if new_columns is None else as_read_only(new_columns)
    return FlatRows(as_read_only(new_values), read_only_columns, new_indptr), np.arange(len(order))


@jit
def _accumulate_row_lengths(indptr: Ints, order: Ints, new_indptr: Ints) -> None:
    """Fill `new_indptr[1:]` with the cumulative lengths of the rows in `order`."""
    entry_count = np.uint64(0)
    for position in range(len(order)):
        start, stop = get_row_range(indptr, order, position)
        entry_count += stop - start
        new_indptr[position + 1] = entry_count


@jit
def _copy_rows(
    values: Floats,
    columns: Ints | None,
    indptr: Ints,
    order: Ints,
    new_values: Floats,
    new_columns: Ints | None,
    new_indptr: Ints,
) -> None:
    """Copy each row `order[i]` into `new_values` and `new_columns`, at the offset `new_indptr[i]`."""
    for position in range(len(order)):
        prefetch_upcoming_row(values, columns, indptr, order, position)
        start, stop = get_row_range(indptr, order, position)
        new_start = new_indptr[position]
        for offset in range(stop - start):
            new_values[new_start + offset] = values[start + offset]
            if columns is not None and new_columns is not None:
                new_columns[new_start + offset] = columns[start + offset]


@jit_inline
def get_row_range(indptr: Ints, order: Ints, position: int) -> tuple[int, int]:
    """Return the `start` and `stop` of the entries of row `order[position]`."""
    row = np.uint64(order[np.uint64(position)])
    return indptr[row], indptr[row + np.uint64(1)]


@jit_inline
def prefetch_upcoming_row(values: Floats, columns: Ints | None, indptr: Ints, order: Ints, position: int) -> None:
    """Prefetch row `order[position + PREFETCH_DISTANCE]`. Sequential rows are left to the hardware prefetcher."""
    upcoming = position + PREFETCH_DISTANCE
    if upcoming < len(order) and order[np.uint64(upcoming)] != order[position] + PREFETCH_DISTANCE:
        start, stop = get_row_range(indptr, order, upcoming)
        prefetch_range(values, start, stop)
        if columns is not None:
            prefetch_range(columns, start, stop)


@jit_inline
def get_column_index(columns: Ints | None, start: int, entry: int) -> int:
    """Return the column of `values[entry]`, which is in the row that begins at `start`."""
    return entry - start if columns is None else columns[entry]


@jit_inline
def add_row_term(columns: Ints | None, total: float, term: float) -> float:
    """Return `total + term`, as one step of a sum over a row's entries.

    The compiler may reassociate and vectorise the sum for a dense row only. For a sparse row, the vectorised loop
    needs gather instructions, and can take three times as long as the scalar one.
    """
    return total + term if columns is None else _add_strictly(total, term)


@jit_inline_strict
def _add_strictly(total: float, term: float) -> float:
    """Return `total + term`, compiled without fastmath."""
    return total + term


@jit_inline
def compute_row_score(
    values: Floats, columns: Ints | None, start: int, stop: int, weights: Floats
) -> tuple[float, float]:
    """Return the score w·x + b of a row x, and the scale of the round-off that depends on the summation order.

    A dense row is summed in whatever order is fastest, and the scale is Σ|wⱼxⱼ|. A sparse row is summed sequentially,
    so it needs no such scale, and |w·x + b| is returned instead.
    """
    if columns is not None:
        score = compute_row_score_sequentially(values, columns, start, stop, weights)
        return score, abs(score)

    score = 0.0
    error_scale = 0.0
    for entry in range(start, stop):
        term = values[entry] * weights[entry - start]
        score += term
        error_scale += abs(term)
    return score + weights[-1], error_scale


@jit_inline_strict
def compute_row_score_sequentially(
    values: Floats, columns: Ints | None, start: int, stop: int, weights: Floats
) -> float:
    """Return w·x + b, summed from left to right: the result is the same on every CPU, and for dense and sparse x."""
    score = 0.0
    for entry in range(start, stop):
        score += values[entry] * weights[get_column_index(columns, start, entry)]
    return score + weights[-1]


@jit_inline_strict
def add_row_strictly(
    values: Floats, columns: Ints | None, start: int, stop: int, factor: float, weights: Floats
) -> None:
    """Add `factor` times the row to w in place, without fused multiply-adds. The intercept is unchanged."""
    for entry in range(start, stop):
        weights[get_column_index(columns, start, entry)] += factor * values[entry]
