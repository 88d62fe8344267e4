"""Kernels that users supply: precomputed Gram matrices, and callables on rows of any type.

Both are validated and converted to a `UserGram`. That is a symmetric float64 matrix K of shape (n_samples, n_samples),
or a `LazyGram` if a callable's matrix is too large to store. K must not be modified, since it may be the user's array.
"""

import math
import threading
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.utils import assert_all_finite

from .._numba.jit import jit
from .._utils.parallel import get_thread_count, map_in_parallel
from .._utils.sparse_validation import validate_sparse
from .._utils.typing import Data, Floats, Ints
from .operators import CallableKernel, KernelOperator, PrecomputedKernel

type KernelCallable = Callable[[Data, Data], Any]

# K[i, j] and K[j, i] count as equal if they differ by less than this fraction of K's scale.
_SYMMETRY_RTOL = 1e-14
# Two rows count as duplicates if their kernel values differ by less than this fraction of the diagonal.
_DUPLICATE_RTOL = 100 * _SYMMETRY_RTOL
# The largest number of rows on which a callable is validated if its Gram matrix is not stored.
_SAMPLE_SIZE = 128
# Rows per call when a callable's diagonal is computed. Each call also returns the unused entries off the diagonal.
_DIAGONAL_CHUNK_ROWS = 16
# The approximate number of entries of K that are processed at a time, which bounds the size of temporary arrays.
_CHUNK_ENTRIES = 2**18


def count_rows(rows: Data) -> int:
    """Return the number of rows in an array, a sparse matrix, a data frame or a sequence."""
    return rows.shape[0] if hasattr(rows, "shape") else len(rows)


def take_rows(rows: Data, index: Ints | slice) -> Data:
    """Return rows[index] for an array, a sparse matrix, a data frame or a sequence, in the same type of container."""
    if hasattr(rows, "iloc"):
        return rows.iloc[index]
    if sp.issparse(rows):
        return rows.tocsr()[index].asformat(rows.format)
    if hasattr(rows, "shape") or isinstance(index, slice):
        return rows[index]
    selected = [rows[i] for i in index.tolist()]
    return tuple(selected) if isinstance(rows, tuple) else selected


def evaluate_callable(function: KernelCallable, left: Data, right: Data) -> Floats:
    """Return function(left, right) as a dense float64 array, after checking its shape and that it is finite."""
    values = function(left, right)
    values = validate_sparse(values, "The result of the kernel callable")
    if sp.issparse(values):
        values = values.toarray()
    values = np.asarray(values, dtype=np.float64, order="C")

    expected_shape = (count_rows(left), count_rows(right))
    if values.shape != expected_shape:
        raise ValueError(f"kernel(A, B) must return shape {expected_shape}, (len(A), len(B)); got {values.shape}.")
    if not np.isfinite(values).all():
        n_invalid = np.count_nonzero(~np.isfinite(values))
        raise ValueError(f"The kernel callable returned NaN or infinity in {n_invalid} of {values.size} entries.")
    return values


class LazyGram:
    """The Gram matrix K of `function` on `rows`, computed block by block on demand.

    Unless `is_symmetric` is set, each block is averaged with its transposed counterpart. Any thread may request blocks,
    but a lock serialises the calls of `function`, which need not be thread-safe.
    """

    def __init__(self, function: KernelCallable, rows: Data, is_symmetric: bool) -> None:
        self._function = function
        self._rows = rows
        self._is_symmetric = is_symmetric
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """Omit the lock, which cannot be pickled. A parameter search sends this object to its worker processes."""
        return LazyGram, (self._function, self._rows, self._is_symmetric)

    def __len__(self) -> int:
        return count_rows(self._rows)

    def compute_block(self, rows: Ints, columns: Ints) -> Floats:
        """Return K[rows][:, columns]."""
        with self._lock:
            left = take_rows(self._rows, rows)
            right = take_rows(self._rows, columns)
            values = evaluate_callable(self._function, left, right)
            if self._is_symmetric:
                return values
            return (values + evaluate_callable(self._function, right, left).T) / 2

    @cached_property
    def diagonal(self) -> Floats:
        chunks = np.array_split(np.arange(len(self)), math.ceil(len(self) / _DIAGONAL_CHUNK_ROWS))
        return np.concatenate([self.compute_block(chunk, chunk).diagonal() for chunk in chunks])


type UserGram = Floats | LazyGram


def build_gram_operator(gram: UserGram) -> KernelOperator:
    """Return the operator through which the solver reads `gram`."""
    if isinstance(gram, np.ndarray):
        return PrecomputedKernel(gram)
    return CallableKernel(gram.compute_block, gram.diagonal)


def build_callable_gram(function: KernelCallable, rows: Data, cache_size: float) -> tuple[UserGram, bool]:
    """Return (gram, needs_all_rows) for a callable kernel. `gram` is stored if it fits in `cache_size` megabytes.

    `needs_all_rows` says that the callable's value for two rows depends on the other rows in the call. Prediction must
    then pass it all the training rows, and not only the support vectors.
    """
    n_rows = count_rows(rows)
    gram_megabytes = 8 * n_rows**2 / 2**20
    fits_in_cache = gram_megabytes <= cache_size

    sample = rows if fits_in_cache else take_rows(rows, _sample_indices(n_rows, _SAMPLE_SIZE))
    values = evaluate_callable(function, sample, sample)
    symmetric_values = symmetrize_gram(values)
    needs_all_rows = _is_batch_dependent(function, sample, values)
    if fits_in_cache:
        return symmetric_values, needs_all_rows

    if needs_all_rows:
        raise ValueError(
            "The kernel's value for two rows changes from call to call, as when it takes a width or a range from its "
            f"arguments, so its Gram matrix cannot be computed in blocks. Raise cache_size from {cache_size} to "
            f"{np.ceil(gram_megabytes):.0f} (megabytes), or compute such constants outside the kernel."
        )
    return LazyGram(function, rows, is_symmetric=symmetric_values is values), needs_all_rows


def _sample_indices(length: int, max_count: int) -> Ints:
    """Return at most `max_count` evenly spaced indices below `length`."""
    return np.arange(0, length, math.ceil(length / max_count))


def _is_batch_dependent(function: KernelCallable, rows: Data, K: Floats) -> bool:
    """Whether calling `function` on a few of `rows` gives other values than K = function(rows, rows).

    That happens if it derives a parameter, such as a bandwidth, from its arguments.
    """
    # Up to four rows are compared with their nearest neighbours, since a narrow kernel is 0 for distant rows whatever
    # its bandwidth, and with two rows from the end. A nearest neighbour has the largest value below the diagonal's.
    left = _sample_indices(len(K), max_count=4)
    left_rows = K[left]
    is_below_diagonal_value = left_rows < K[left, left, None]
    neighbours = np.where(is_below_diagonal_value, left_rows, -np.inf).argmax(axis=1)
    right = np.union1d(neighbours, len(K) - 1 - left[:2])[: max(1, len(K) // 2)]

    try:
        with np.errstate(all="ignore"):
            values = evaluate_callable(function, take_rows(rows, left), take_rows(rows, right))
    except Exception:  # It succeeded on all the rows, so it depends on them.
        return True

    # The tolerance allows for a callable that computes in float32.
    tolerance = 1e-4 * np.ptp(left_rows) + 1e-6 * abs(left_rows).max()
    return bool(abs(values - left_rows[:, right]).max() > tolerance)


def validate_precomputed_gram(matrix: Floats | sp.csr_array) -> Floats:
    """Return the precomputed kernel of the training rows as a dense, symmetric array.

    Raise ValueError if it is not finite, not square, or far from symmetric.
    """
    if matrix.shape[0] != matrix.shape[1]:
        assert_all_finite(matrix, input_name="X")
        raise ValueError(
            f"A precomputed kernel must be a square matrix of the training rows; got shape {matrix.shape}."
        )
    return symmetrize_gram(matrix if isinstance(matrix, np.ndarray) else matrix.toarray())


def symmetrize_gram(K: Floats) -> Floats:
    """Return K itself if it is symmetric up to float64 round-off, and otherwise (K + Kᵀ)/2.

    Raise ValueError if K is not finite, or if its asymmetry is too large to be noise.
    """
    chunk_rows = _CHUNK_ENTRIES // len(K) + 1
    chunks = [slice(start, start + chunk_rows) for start in range(0, len(K), chunk_rows)]

    skew_product = _multiply_skew_by_probe(K, chunks)
    if not np.isfinite(skew_product).all():
        assert_all_finite(K, input_name="X")
    scale = max(abs(K.diagonal()).max(), abs(K[0]).max())
    if abs(skew_product).max() <= _SYMMETRY_RTOL * len(K) * scale:
        return K
    return _average_with_transpose(K, chunks)


def _multiply_skew_by_probe(K: Floats, chunks: list[slice]) -> Floats:
    """Return (K − Kᵀ) @ probe for a fixed pseudorandom vector, in parallel over the `chunks` of rows.

    This is Freivalds's test of K = Kᵀ. It reads K sequentially, where comparing K[i, j] with K[j, i] would miss the CPU
    cache. Every element of the probe has a magnitude between 1 and 3, so no single asymmetric entry is missed.
    """
    probe: Floats = np.sin(np.arange(len(K)) ** 2.0 + 1) + 2 * (-1) ** np.arange(len(K))

    def compute_partial_product(task_chunks: list[slice]) -> Floats:
        partial_product = np.zeros(len(K))
        for chunk in task_chunks:
            _add_skew_product(K[chunk], chunk.start, probe, partial_product)
        return partial_product

    n_tasks = min(len(chunks), get_thread_count())
    tasks = [chunks[task::n_tasks] for task in range(n_tasks)]
    return np.sum(map_in_parallel(compute_partial_product, tasks), axis=0)


@jit
def _add_skew_product(rows: Floats, first_row: int, probe: Floats, out: Floats) -> None:
    """Add to `out` the terms of (K − Kᵀ) @ probe that involve `rows`, which are the rows of K from `first_row` on."""
    for i in range(len(rows)):
        row_weight = probe[first_row + i]
        row_product = 0.0
        for j in range(len(out)):
            row_product += rows[i, j] * probe[j]
            out[j] -= rows[i, j] * row_weight
        out[first_row + i] += row_product


def _average_with_transpose(K: Floats, chunks: list[slice]) -> Floats:
    """Return (K + Kᵀ)/2, in parallel over the `chunks` of rows. Raise ValueError if the skew (K − Kᵀ)/2 is large."""
    symmetric = np.empty_like(K)
    off_diagonal_mean = (K.sum() - K.trace()) / (K.size - len(K))

    def fill_chunk(chunk: slice) -> tuple[Any, ...]:
        """Return the sums of squares of the skew and of the off-diagonal deviations, and the largest skew."""
        symmetric[chunk] = K[chunk] / 2 + K[:, chunk].T / 2
        skew = K[chunk] - symmetric[chunk]
        deviations = symmetric[chunk] - off_diagonal_mean
        np.fill_diagonal(deviations[:, chunk], 0)
        return np.vdot(skew, skew), np.vdot(deviations, deviations), abs(skew).max()

    skew_squares, deviation_squares, max_skews = np.transpose(map_in_parallel(fill_chunk, chunks))
    # The skew is accepted as noise if its norm is at most a third of that of the deviations. Since the entries off the
    # diagonal may hardly vary, it is also accepted if each of its entries is small relative to the range of K.
    has_large_norm = 9 * skew_squares.sum() > deviation_squares.sum()
    if has_large_norm and max_skews.max() > 0.05 * np.ptp(K) + 1e-6 * abs(off_diagonal_mean):
        raise ValueError(
            "A kernel must be symmetric, and this one is far from it: K[i, j] and K[j, i] both compare training rows "
            f"i and j, but differ by up to {2 * max_skews.max():.3g}."
        )
    return symmetric


@jit
def find_first_duplicates(K: Floats, rows: Ints) -> Ints:
    """For each element of `rows`, return the position in `rows` of its first duplicate, which may be itself.

    Rows a and b are duplicates if K[a, a], K[a, b] and K[b, b] are equal up to round-off: their distance in feature
    space is then 0.
    """
    first_positions = np.empty_like(rows)
    for i in range(len(rows)):
        kernel_row = K[rows[i]]
        diagonal = K[rows[i], rows[i]]
        tolerance = _DUPLICATE_RTOL * abs(diagonal)
        j = 0  # The search ends at j = i at the latest.
        while abs(kernel_row[rows[j]] - diagonal) > tolerance or abs(K[rows[j], rows[j]] - diagonal) > tolerance:
            j += 1
        first_positions[i] = i if j == i else first_positions[j]
    return first_positions
