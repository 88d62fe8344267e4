"""Column operations on sparse matrices, at a cost that follows the number of stored entries.

SciPy's column indexing takes O(n_columns) time and memory. That dominates on hashed features, where a few thousand
entries lie in millions of columns. A column is *used* if it has at least one stored entry.
"""

from mmap import ACCESS_COPY, mmap

import numpy as np
from numpy.typing import DTypeLike
from scipy.sparse import csr_array

from .._numba.jit import jit
from .typing import Floats, Ints, Matrix

# With more columns per stored entry than this, an array indexed by column costs more than sorting the entries.
_MAX_COLUMNS_PER_ENTRY = 4
# The number of float64 values in a memory page of 4 KiB.
_VALUES_PER_PAGE = 512
# NumPy requests huge pages for an array above this size, in bytes.
_HUGE_PAGE_THRESHOLD_BYTES = 2**22
# The multiplier of Knuth's multiplicative hash: a prime near 2³² divided by the golden ratio.
_HASH_MULTIPLIER = 0x9E3779B1


def is_mostly_unused(X: csr_array) -> bool:
    """Whether X has so many more columns than stored entries that O(n_columns) work must be avoided."""
    return bool(X.shape[1] > _MAX_COLUMNS_PER_ENTRY * X.nnz)


def count_entries(X: csr_array) -> Ints:
    """Return the number of stored entries in each column, with shape (n_columns,)."""
    counts = np.zeros(X.shape[1], dtype=np.int64)
    _increment_counts(X.indices, counts)
    return counts


@jit
def _increment_counts(indices: Ints, counts: Ints) -> None:
    """Add 1 to `counts` at each of `indices`. `np.bincount` takes four times as long."""
    for column in indices:
        counts[np.uint64(column)] += 1


def find_used_columns(X: Matrix) -> Ints:
    """Return the indices of the columns that have a stored entry, in ascending order. A dense X stores them all."""
    if isinstance(X, np.ndarray):
        return np.arange(X.shape[1])
    if is_mostly_unused(X):
        return np.unique(X.indices)
    return (count_entries(X) > 0).nonzero()[0]


def find_nonzero_columns(X: Matrix) -> Ints:
    """As `find_used_columns`, but for a dense X return the column of each non-zero entry, so indices can repeat."""
    if isinstance(X, np.ndarray):
        return np.flatnonzero(X.T != 0) // len(X)
    return find_used_columns(X)


def compact_columns(X: Matrix, columns: Ints) -> csr_array:
    """Return `X[:, columns]` followed by one extra column, for `columns` in ascending order.

    The entries of all other columns move to the extra column, as duplicates that are not summed. No entry is removed,
    so the result shares `data` and `indptr` with a CSR X.
    """
    if not isinstance(X, csr_array):
        X = csr_array(X)
    extra_column = len(columns)

    if is_mostly_unused(X):
        new_indices = columns.searchsorted(X.indices)
        # An entry is in `columns` only if the search found its own column index. For an index above all of `columns`,
        # the search returns len(columns). The appended -1 makes that lookup valid, and equals no index.
        is_in_other_column = np.append(columns, -1)[new_indices] != X.indices
        new_indices[is_in_other_column] = extra_column
    else:
        new_index_by_column = np.full(X.shape[1], extra_column, dtype=X.indices.dtype)
        new_index_by_column[columns] = np.arange(len(columns))
        new_indices = new_index_by_column.take(X.indices)

    return csr_array((X.data, new_indices, X.indptr), shape=(X.shape[0], len(columns) + 1))


def drop_unused_columns(X: Matrix, max_entries_per_column: int = 2) -> tuple[Matrix, Ints]:
    """Return `X[:, columns]` and `columns`, which are the used columns in order of first occurrence.

    This takes one pass over the entries, where `find_used_columns` and `compact_columns` would sort them. X is returned
    unchanged if it is dense, or if its mean number of entries per column exceeds `max_entries_per_column`: O(n_columns)
    work then costs little. A matrix without entries keeps column 0.
    """
    n_rows, n_columns = X.shape
    if isinstance(X, np.ndarray) or X.nnz > max_entries_per_column * n_columns:
        return X, np.arange(n_columns)

    columns = np.empty(X.nnz + 1, dtype=np.int64)
    columns[0] = 0  # overwritten unless X has no entries
    new_indices = np.empty(X.nnz, dtype=X.indptr.dtype)
    # A power of two, such that the table is under half full or has a slot for every column.
    slot_count = 1 << min(2 * X.nnz, n_columns).bit_length()
    hash_table = np.zeros(slot_count, dtype=new_indices.dtype)

    used_count = _remap_by_first_occurrence(X.indices.astype(np.int64), hash_table, columns, new_indices)
    columns = columns[: max(used_count, 1)].copy()
    # The indices within a row are no longer sorted, and some SciPy operations sort them in place, so `data` is copied.
    return csr_array((X.data.copy(), new_indices, X.indptr), (n_rows, len(columns))), columns


@jit
def _remap_by_first_occurrence(indices: Ints, hash_table: Ints, columns: Ints, new_indices: Ints) -> int:
    """Number the distinct values of `indices` in order of first occurrence, and return their count.

    Fill `columns` and `new_indices` so that `columns[new_indices] == indices`. `hash_table` is zeroed workspace whose
    length is a power of two. A slot holds a new index plus 1, or 0 if empty. Collisions are resolved by double hashing.
    """
    used_count = 0
    slot_mask = len(hash_table) - 1
    for entry in range(len(new_indices)):
        column = indices[entry]
        slot = column & slot_mask
        while hash_table[slot] and columns[hash_table[slot] - 1] != column:
            # The high bits of the product are the best mixed, and an odd stride reaches every slot.
            stride = ((column * _HASH_MULTIPLIER) >> 24) | 1
            slot = (slot + stride) & slot_mask

        if not hash_table[slot]:
            columns[used_count] = column
            used_count += 1
            hash_table[slot] = used_count
        new_indices[entry] = hash_table[slot] - 1
    return used_count


def densify_columns(X: csr_array, columns: Ints) -> Floats:
    """Return `X[:, columns]` as a dense array, for `columns` in ascending order. This reads every entry of X once."""
    return compact_columns(X, columns).toarray()[:, :-1]


def gather_columns(X: Matrix, columns: Ints) -> Floats:
    """Return a dense `X[:, columns]`, for `columns` in any order. A sparse X must be CSR, with sorted indices.

    Unlike `densify_columns`, this makes a binary search in each row and reads no other entries. It suits a matrix with
    few, long rows, such as `coef_`.
    """
    if isinstance(X, np.ndarray):
        return X[:, columns]

    gathered = np.zeros((X.shape[0], len(columns)))
    nonempty_rows = np.flatnonzero(np.diff(X.indptr))
    for row in nonempty_rows:
        entries = slice(X.indptr[row], X.indptr[row + 1])
        row_indices = X.indices[entries]
        # Leaving out the last index keeps every position within the row.
        positions = row_indices[:-1].searchsorted(columns.astype(row_indices.dtype))
        is_stored = row_indices[positions] == columns
        gathered[row] = np.where(is_stored, X.data[entries][positions], 0)
    return gathered


def scatter_columns(values: Floats, columns: Ints, n_columns: int) -> Floats:
    """Return a dense array of shape (len(values), n_columns) that holds `values` in `columns` and zeros elsewhere.

    It is in Fortran order, so that SciPy computes `X @ result.T` for a sparse X without copying it.
    """
    size = n_columns * len(values)
    leaves_pages_unwritten = n_columns > _VALUES_PER_PAGE * len(columns)
    zeros = allocate_lazy_zeros(size, np.float64) if leaves_pages_unwritten else np.zeros(size)

    transposed = zeros.reshape(n_columns, -1)
    transposed[columns] = values.T
    return transposed.T


def allocate_lazy_zeros(size: int, dtype: DTypeLike) -> np.ndarray:
    """Return zeros of shape (size,) that occupy physical memory only in the pages that are written.

    `np.zeros` backs a large array with huge pages, so that a few scattered writes commit all of it.
    """
    byte_count = size * np.dtype(dtype).itemsize
    if byte_count <= _HUGE_PAGE_THRESHOLD_BYTES:
        return np.zeros(size, dtype)
    # The file descriptor -1 requests anonymous memory, which the operating system fills with zeros on first use.
    return np.frombuffer(mmap(-1, byte_count, access=ACCESS_COPY), dtype)
