"""Merging equal rows into one, in an order that depends only on their content.

A weight of k is then exactly the same problem as k copies, however the caller ordered or stored the rows. Rows are
compared by a 64-bit hash alone. Among a million distinct rows, the probability of any collision is 3e-8.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._numba.jit import get_index_range, jit
from .typing import Floats, Ints, Mask, Matrix

Hashes = NDArray[np.uint64]


class DistinctRows(NamedTuple):
    """The mapping between the caller's rows and the distinct rows among them."""

    rows: Ints  # for each distinct row, the index of one of its copies among the caller's rows
    group: Ints  # for each of the caller's rows, the index of its distinct row; -1 if its weight is 0

    def sum_weights(self, weights: Floats) -> Floats:
        """Return each distinct row's sum of `weights` over its copies."""
        # Adding 1 sends the rows of weight 0 to bin 0, which is dropped.
        return np.bincount(self.group + 1, weights, len(self.rows) + 1)[1:].astype(np.float64, copy=False)


def deduplicate_rows(hashes: Hashes, labels: Ints, weights: Floats) -> DistinctRows:
    """Merge the rows of nonzero weight that have the same hash and label, and sort the result by hash plus label."""
    keys = hashes + labels.astype(np.uint64)
    rows = np.empty(len(keys), dtype=np.intp)
    inverse = np.full(len(keys), -1)
    bucket_offsets = np.zeros(len(keys) + 2, dtype=np.uint32)
    distinct_count = _sort_distinct_keys(keys, weights != 0, bucket_offsets, np.empty_like(keys), rows, inverse)
    return DistinctRows(rows[:distinct_count], inverse)


@jit
def _sort_distinct_keys(
    keys: Hashes, is_kept: Mask, bucket_offsets: Ints, sorted_keys: Hashes, rows: Ints, inverse: Ints
) -> int:
    """Fill `rows` and `inverse` as in `DistinctRows`, for the rows with `is_kept`. Return the number of distinct keys.

    `bucket_offsets`, which must be zeros, and `sorted_keys` are workspace. The keys are uniformly distributed, so a
    counting sort by their high bits leaves little for an insertion sort to do.
    """
    row_count = np.uint64(len(keys))
    one = np.uint64(1)
    half_width = np.uint64(32)

    # The counting sort has `row_count` buckets. A key's bucket is its high 32 bits, scaled to that range.
    for row in range(row_count):
        bucket = (keys[row] >> half_width) * row_count >> half_width
        bucket_offsets[bucket + one] += is_kept[row]
    kept_count = 0
    for k in range(len(bucket_offsets)):
        kept_count += bucket_offsets[k]
        bucket_offsets[k] = kept_count
    for row in range(row_count):
        if is_kept[row]:
            bucket = (keys[row] >> half_width) * row_count >> half_width
            sorted_keys[bucket_offsets[bucket]] = keys[row]
            rows[bucket_offsets[bucket]] = row
            bucket_offsets[bucket] += 1

    # The insertion sort drops each duplicate at once. Otherwise many copies of one row would make it quadratic.
    distinct_count = 0
    for k in range(kept_count):
        key = sorted_keys[k]
        new_row = rows[k]
        index = distinct_count
        while index and sorted_keys[index - 1] > key:
            index -= 1
        if index and sorted_keys[index - 1] == key:
            # The first copy's final index is not known yet, so its row is recorded, as a value below -1.
            inverse[new_row] = -2 - rows[index - 1]
            continue
        for later in range(distinct_count, index, -1):
            sorted_keys[later] = sorted_keys[later - 1]
            rows[later] = rows[later - 1]
        sorted_keys[index] = key
        rows[index] = new_row
        distinct_count += 1

    for index in range(distinct_count):
        inverse[rows[index]] = index
    for row in range(row_count):
        if inverse[row] < -1:
            first_copy = -2 - inverse[row]
            inverse[row] = inverse[first_copy]
    return distinct_count


def hash_rows(X: Matrix) -> Hashes:
    """Return a 64-bit hash of each row. It is the sum of its entries' hashes, so dense and sparse storage agree."""
    hashes = np.empty(X.shape[0], dtype=np.uint64)
    if isinstance(X, np.ndarray):
        _hash_dense(X.view(np.uint64), hashes)
    else:
        _hash_sparse(np.ascontiguousarray(X.data).view(np.uint64), X.indices, X.indptr, hashes)
    return hashes


@jit
def _hash_entry(bits: np.uint64, column: int) -> np.uint64:
    """Hash the bit pattern of a float by SplitMix64's finaliser, salted with its column. +0 and −0 hash to 0."""
    mixed = bits ^ (bits >> np.uint64(32))
    mixed += np.uint64(column + 1) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    magnitude_bits = bits << np.uint64(1)  # without the sign bit
    return mixed ^ (mixed >> np.uint64(31)) if magnitude_bits else np.uint64(0)


@jit
def _hash_dense(bits: Hashes, hashes: Hashes) -> None:
    """Fill `hashes` from a dense matrix, viewed as integers."""
    for row in range(len(hashes)):
        total = np.uint64(0)
        for column in range(bits.shape[1]):
            total += _hash_entry(bits[row, column], column)
        hashes[row] = total


@jit
def _hash_sparse(bits: Hashes, indices: Ints, indptr: Ints, hashes: Hashes) -> None:
    """Fill `hashes` from a CSR matrix whose data is viewed as integers."""
    for row in range(len(hashes)):
        total = np.uint64(0)
        for entry in get_index_range(indptr, row):
            total += _hash_entry(bits[entry], indices[entry])
        hashes[row] = total
