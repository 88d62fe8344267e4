"""Providers of kernel values: computed from vectors, looked up in a stored matrix, or returned by a callable.

K is the symmetric kernel matrix of the training rows. A `BlockRanges` selects rectangular blocks of it, and its entry
(i, j) means K[blocks.rows[i], blocks.columns[j]].

Each row of `blocks.limits` is one block's (row_start, row_stop, column_start, column_stop), the ranges of i and j. An
`OutputBuffer` stores entry (i, j) at values[column_starts[j] + i].
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from .._numba.jit import as_read_only
from .._utils.cost_model import STORED_ENTRY_COST
from .._utils.typing import Floats, Ints
from .block_ranges import BlockRanges, OutputBuffer
from .distances import EUCLIDEAN, INNER_PRODUCT, MAX_CANCELLATION
from .features import Features
from .functions import POWER, TANH, KernelFunction
from .hybrid_matrix import HybridMatrix
from .lookup import copy_stored_block, copy_stored_triangle, multiply_stored
from .tiles import fill_kernel_block, fill_kernel_triangle, multiply_kernel

# The largest magnitude of a kernel value. The solver squares kernel values, which must not overflow float64.
_MAX_KERNEL_VALUE = 1e140
# float32 is used for magnitudes between this number and its inverse, so that a product of three of them still fits.
_FLOAT32_RANGE = 1e12
# Nanoseconds to read one entry of a user's precomputed matrix, in which the rows of a problem are scattered.
_SCATTERED_ENTRY_COST = 3.0
# Nanoseconds assumed for one entry from a user's callable.
_CALLABLE_ENTRY_COST = 100.0
# The approximate number of entries that are requested in one call of a user's callable.
_ENTRIES_PER_CALL = 2**21


class KernelOperator(ABC):
    """The kernel matrix K of `n_samples` rows, behind three operations, like libsvm's `QMatrix`.

    Attributes
    ----------
    diagonal : ndarray of shape (n_samples,)
    error_scale : ndarray of shape (n_samples,)
        The round-off in K[i, j] is about ε·√(error_scale[i]·error_scale[j]), for the machine epsilon ε in use.
    cost : float
        Estimated nanoseconds per entry in float32.
    n_features : int
        The number of features that the values are computed from, or 0 if they are not computed from vectors.
    features : Features or None
        X, if K = XXᵀ and the solver may work on X directly.
    has_linear_time_matvec : bool
        Whether `matvec` takes time proportional to rows + columns, and not to rows × columns.
    """

    diagonal: Floats
    error_scale: Floats
    cost: float
    n_features = 0
    features: Features | None = None
    has_linear_time_matvec = False

    @abstractmethod
    def matvec(self, blocks: BlockRanges, weights: Floats, *, symmetric: bool = False) -> Floats:
        """Return, for each row i of `blocks`, the sum of entry (i, j) · weights[j] over the columns of its block.

        The entries have at least the precision of `weights`, and the result is float64. `symmetric` declares that each
        block has the same rows as columns, so that an implementation may compute only one triangle.
        """

    @abstractmethod
    def fill_block(self, blocks: BlockRanges, out: OutputBuffer, *, symmetric: bool = False) -> None:
        """Write all entries of `blocks` to `out`, in at least its precision. `symmetric` is as in `matvec`."""

    @abstractmethod
    def fill_triangle(self, blocks: BlockRanges, out: OutputBuffer) -> None:
        """Write the entries with i ≥ j to `out`, in at least its precision.

        `blocks.rows` must equal `blocks.columns`, and each block must start on the diagonal.
        """

    def get_stored_matrix(self, dtype: Any) -> Floats | None:
        """Return K if it is in memory in at least the precision of `dtype`."""
        return None

    @cached_property
    def supports_float32(self) -> bool:
        """Whether the values can be computed in float32 without overflow or underflow."""
        return bool(1 / _FLOAT32_RANGE < self.error_scale.max() < _FLOAT32_RANGE)

    @cached_property
    def typical_diagonal(self) -> float:
        """The geometric mean of the nonzero |K[i, i]|, which is robust to outliers such as sentinel values.

        If the whole diagonal is 0, `error_scale` is used instead.
        """
        magnitudes = abs(self.diagonal) if self.diagonal.any() else self.error_scale
        logs = np.log(magnitudes[magnitudes > 0])
        return max(math.exp(logs.sum() / max(len(logs), 1)), 1 / _MAX_KERNEL_VALUE)

    def precompute(self, dtype: Any) -> KernelOperator:
        """Compute all of K in `dtype`, and return an operator that looks its values up."""
        values = self._compute_submatrix(np.arange(len(self.diagonal)), dtype)
        return PrecomputedKernel(values, self)

    def precompute_submatrix(self, rows: Ints) -> KernelOperator:
        """Compute K[rows][:, rows] in float64, and return an operator that looks its values up."""
        submatrix = PrecomputedKernel(self._compute_submatrix(rows, np.float64))
        submatrix.error_scale = self.error_scale[rows]
        return submatrix

    def _compute_submatrix(self, rows: Ints, dtype: Any) -> Floats:
        values = np.empty((len(rows), len(rows)), dtype)
        out = OutputBuffer(values.ravel(), column_starts=np.arange(len(rows)) * len(rows))
        self.fill_block(BlockRanges.from_indices(rows, rows), out, symmetric=True)
        return values


class ComputedKernel(KernelOperator):
    """A built-in kernel, whose values are computed from the rows of `points` on every request."""

    def __init__(self, kernel_function: KernelFunction, points: HybridMatrix) -> None:
        layout = points.layout
        self.kernel_function = kernel_function
        self.points = points
        self.cost = layout.cost
        self.n_features = len(layout.dense_columns) + len(layout.sparse_columns)
        self.diagonal, self.error_scale = _compute_diagonal_and_error_scale(kernel_function, points)

        max_squared_norm = points.squared_norms.max()
        norms_overflow = layout.metric == INNER_PRODUCT and not np.isfinite(max_squared_norm)
        if norms_overflow or not self.error_scale.max() < _MAX_KERNEL_VALUE:
            raise ValueError(
                f"The kernel's values overflow float64: the largest squared norm of a row is {max_squared_norm:.3g}. "
                "Scale the features, or lower gamma or degree."
            )

    @cached_property
    def supports_float32(self) -> bool:
        """Whether float32 can hold the values and the intermediate results, and no distance is lost to cancellation."""
        max_intermediate = max(float(self.points.squared_norms.max()), self.kernel_function.scale)
        return super().supports_float32 and max_intermediate < _FLOAT32_RANGE**2 and not self.points.has_cancellation

    def matvec(self, blocks: BlockRanges, weights: Floats, *, symmetric: bool = False) -> Floats:
        return multiply_kernel(self.kernel_function, self._get_points(weights.dtype), blocks, weights, symmetric)

    def fill_block(self, blocks: BlockRanges, out: OutputBuffer, *, symmetric: bool = False) -> None:
        fill_kernel_block(self.kernel_function, self._get_points(out.values.dtype), blocks, out, symmetric)

    def fill_triangle(self, blocks: BlockRanges, out: OutputBuffer) -> None:
        fill_kernel_triangle(self.kernel_function, self._get_points(out.values.dtype), blocks, out)

    def _get_points(self, dtype: Any) -> HybridMatrix:
        return self.points.float32_copy if dtype == np.float32 else self.points


def _compute_diagonal_and_error_scale(kernel_function: KernelFunction, points: HybridMatrix) -> tuple[Floats, Floats]:
    """Return `KernelOperator.diagonal` and `KernelOperator.error_scale` for a built-in kernel.

    The error scale has two terms: about 3 ulps of the value for evaluating the function, and the round-off in the
    function's argument, multiplied by its derivative.

    The argument is scale·x + offset, where x is an inner product or a negated distance.
    """
    kind, scale, offset, degree = kernel_function
    metric = points.layout.metric

    if metric != INNER_PRODUCT:
        # exp(−scale·distance) is at most 1. Only Euclidean distances suffer cancellation, and beyond
        # `MAX_CANCELLATION` they are recomputed without it.
        diagonal = np.ones(len(points))
        cancellation = np.minimum(2 * scale * points.squared_norms, MAX_CANCELLATION) if metric == EUCLIDEAN else 0
        return diagonal, 3 * diagonal + cancellation

    diagonal_argument = scale * points.squared_norms + offset
    # By Cauchy–Schwarz, the argument of entry (i, j) is at most the geometric mean of these bounds for i and j.
    argument_bound = scale * points.squared_norms + abs(offset)
    if kind == TANH:
        # tanh saturates, which caps both terms.
        return np.tanh(diagonal_argument), 3 * np.minimum(argument_bound, 1) + np.minimum(argument_bound, 100)
    exponent = degree if kind == POWER else 1
    return diagonal_argument**exponent, (3 + exponent) * argument_bound**exponent


class LinearKernel(ComputedKernel):
    """K = XXᵀ, whose product with a vector takes two passes over X. `has_features` exposes X to the solver."""

    has_linear_time_matvec = True

    def __init__(self, points: HybridMatrix, has_features: bool) -> None:
        super().__init__(KernelFunction(), points)
        self.features = Features(points) if has_features else None

    def matvec(self, blocks: BlockRanges, weights: Floats, *, symmetric: bool = False) -> Floats:
        return Features(self.points).multiply_gram(blocks, weights)


class PrecomputedKernel(KernelOperator):
    """A kernel matrix in memory, of shape (n_samples, n_samples).

    `values` is either the user's matrix, or was computed by the operator `source`. In that case, requests for a higher
    precision than that of `values` are delegated to `source`.
    """

    # The estimated nanoseconds to read one entry from memory.
    cost = STORED_ENTRY_COST

    def __init__(self, values: Floats, source: KernelOperator | None = None) -> None:
        self._values = as_read_only(values)
        self._source = source
        if source is None:
            self.diagonal = values.diagonal().copy()
            self.error_scale = _estimate_error_scale(self.diagonal, values[0])
            self._lookup_cost = _SCATTERED_ENTRY_COST
        else:
            self.diagonal = source.diagonal
            self.error_scale = source.error_scale
            self.features = source.features
            self._lookup_cost = STORED_ENTRY_COST

    def get_stored_matrix(self, dtype: Any) -> Floats | None:
        return self._values if self._values.itemsize >= dtype().itemsize else None

    def matvec(self, blocks: BlockRanges, weights: Floats, *, symmetric: bool = False) -> Floats:
        if self._source is not None and weights.itemsize > self._values.itemsize:
            return self._source.matvec(blocks, weights, symmetric=symmetric)
        return multiply_stored(self._values.ravel(), self._locate_columns(blocks), weights, self._lookup_cost)

    def fill_block(self, blocks: BlockRanges, out: OutputBuffer, *, symmetric: bool = False) -> None:
        if self._source is not None and out.values.itemsize > self._values.itemsize:
            self._source.fill_block(blocks, out, symmetric=symmetric)
        else:
            copy_stored_block(self._values.ravel(), self._locate_columns(blocks), out, self._lookup_cost)

    def fill_triangle(self, blocks: BlockRanges, out: OutputBuffer) -> None:
        if self._source is not None and out.values.itemsize > self._values.itemsize:
            self._source.fill_triangle(blocks, out)
        else:
            copy_stored_triangle(self._values.ravel(), self._locate_columns(blocks), out, self._lookup_cost)

    def _locate_columns(self, blocks: BlockRanges) -> BlockRanges:
        """Replace each column index by the column's start in the flattened matrix. By symmetry, that is a row's."""
        return BlockRanges(blocks.rows, blocks.columns * len(self._values), blocks.limits)


class CallableKernel(KernelOperator):
    """A kernel matrix that is too large to store, for which `compute_block(rows, columns)` is K[rows][:, columns]."""

    cost = _CALLABLE_ENTRY_COST

    def __init__(self, compute_block: Callable[[Ints, Ints], Floats], diagonal: Floats) -> None:
        self._compute_block = compute_block
        self.diagonal = diagonal
        first_row = compute_block(np.arange(1), np.arange(len(diagonal)))[0]
        self.error_scale = _estimate_error_scale(diagonal, first_row)

    def matvec(self, blocks: BlockRanges, weights: Floats, *, symmetric: bool = False) -> Floats:
        sums = np.zeros(len(blocks.rows))
        for rows, columns, transposed in self._iter_chunks(blocks):
            sums[rows] += weights[columns] @ transposed
        return sums

    def fill_block(self, blocks: BlockRanges, out: OutputBuffer, *, symmetric: bool = False) -> None:
        for rows, columns, transposed in self._iter_chunks(blocks):
            for start, column in zip(out.column_starts[columns], transposed, strict=True):
                out.values[start + rows.start : start + rows.stop] = column

    def fill_triangle(self, blocks: BlockRanges, out: OutputBuffer) -> None:
        for rows, columns, transposed in self._iter_chunks(blocks):
            for j, column in enumerate(transposed, columns.start):
                start = out.column_starts[j]
                out.values[start + j : start + rows.stop] = column[j - rows.start :]

    def _iter_chunks(self, blocks: BlockRanges) -> Iterator[tuple[slice, slice, Floats]]:
        """Compute the blocks in chunks of whole columns. Yield each one's ranges of i and j, and its transpose."""
        for row_start, row_stop, column_start, column_stop in blocks.limits.tolist():
            if row_start >= row_stop:
                continue
            rows = slice(row_start, row_stop)
            chunk_width = _ENTRIES_PER_CALL // (row_stop - row_start) + 1
            for start in range(column_start, column_stop, chunk_width):
                columns = slice(start, min(start + chunk_width, column_stop))
                yield rows, columns, self._compute_block(blocks.columns[columns], blocks.rows[rows])


def _estimate_error_scale(diagonal: Floats, sample_row: Floats) -> Floats:
    """Return `KernelOperator.error_scale` for a user's kernel, assuming a round-off of 4 ulps.

    The diagonal alone does not give the magnitude of the entries: that of a conditionally positive definite kernel,
    such as a negated distance, can be 0. So the median magnitude in one row of K is added.
    """
    magnitudes = abs(diagonal) + np.median(abs(sample_row))
    error_scale = 4 * magnitudes
    if not error_scale.max() < _MAX_KERNEL_VALUE:
        raise ValueError(
            f"The kernel's values overflow float64 in the solver: they reach about {magnitudes.max():.3g}, and must "
            f"be below {_MAX_KERNEL_VALUE / 4:.3g}. Scale them down."
        )
    return error_scale
