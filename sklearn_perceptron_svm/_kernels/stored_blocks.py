"""The blocks of a kernel matrix K, stored as packed triangles for the repeated products of an iterative solver.

K is block-diagonal, with one block for each dual problem. Problem k has the indices from offsets[k] to offsets[k + 1].
Costs are estimated nanoseconds, and a kernel operator's `cost` is that of computing one entry.

`STORED_ENTRY_COST` is the cost of reading one stored entry, and `MIN_TASK_COST` the least that justifies a thread.
Entries that cost at most `MAX_UNCACHED_ENTRY_COST` are faster to recompute than to cache. Indices are cast to
`np.uint64`, which removes numba's check for negative indices.
"""

from typing import Any, NamedTuple

import numpy as np

from .._numba.jit import jit, jit_subroutine
from .._utils.cost_model import MIN_TASK_COST, STORED_ENTRY_COST
from .._utils.parallel import get_thread_count, map_in_parallel
from .._utils.typing import Floats, Ints
from .matrix import MAX_UNCACHED_ENTRY_COST, KernelMatrix


class Triangles(NamedTuple):
    """The upper triangles of K's blocks, packed by row.

    Entry (i, j) with i ≤ j is values[row_starts[i] + j]. Only the rows i < len(row_starts) are stored.
    """

    values: Floats
    row_starts: Ints


@jit_subroutine
def get_entry(triangles: Triangles, i: int, j: int) -> float:
    """Return K[i, j]. Both indices must be in the same block, and the smaller must be a stored row."""
    return triangles.values[triangles.row_starts[min(i, j)] + max(i, j)]


class StoredBlocks:
    """The first `n_stored` rows of the upper triangles of `matrix`, as many as fit in `max_bytes` as `dtype`.

    The trailing submatrix K[n_stored:, n_stored:] is recomputed for each product. Only a matrix of a single problem may
    exceed `max_bytes`.
    """

    def __init__(self, matrix: KernelMatrix, dtype: Any, max_bytes: float) -> None:
        self.matrix = matrix
        self.dtype = dtype

        # Row i is stored from the diagonal to the end of its block.
        block_stops = matrix.offsets[1:].repeat(matrix.sizes)
        row_stops = (block_stops - np.arange(len(matrix))).cumsum()
        max_entries = max_bytes / dtype().itemsize
        if row_stops[-1] > max_entries and matrix.kernel_operator.cost <= MAX_UNCACHED_ENTRY_COST:
            # Storing cheap entries speeds up no product, only the preconditioner's Cholesky factor. So save memory.
            max_entries /= 4
        self.n_stored = min(int(row_stops.searchsorted(max_entries)) + 1, len(matrix))

        n_entries = row_stops[self.n_stored - 1]
        row_starts = (row_stops - block_stops)[: self.n_stored]
        self.triangles = Triangles(np.empty(n_entries, dtype), row_starts)
        # Compute the stored rows, and write them to `self.triangles.values`.
        matrix.fill_triangles(self.triangles.values, row_starts)
        self._n_tasks = get_thread_count() if n_entries * STORED_ENTRY_COST > 2 * MIN_TASK_COST else 1

    def matvec(self, vector: Floats) -> Floats:
        """Return K @ vector."""
        product = np.zeros(len(vector))
        self.add_product(vector, np.ones(len(self.matrix.sizes)), product)
        return product

    def add_product(self, vector: Floats, scales: Floats, out: Floats) -> None:
        """Add K @ vector to `out`, with the block of problem k multiplied by scales[k]."""
        if self.n_stored < len(vector):
            trailing = np.arange(self.n_stored, len(vector))
            scale = scales[self.matrix.sizes > 0]  # of the only problem that is not empty
            out[trailing] += scale * self.matrix.select_submatrix(trailing).matvec(vector[trailing], self.dtype)

        x = vector.astype(self.dtype, copy=False)
        n_tasks = self._n_tasks

        def run_task(task: int, task_out: Floats) -> None:
            workspace = np.zeros(len(out), self.dtype)
            _add_triangle_products(self.triangles, self.matrix.offsets, scales, x, task, n_tasks, workspace, task_out)

        if n_tasks == 1:
            run_task(task=0, task_out=out)
        else:
            partial_products = np.zeros((n_tasks, len(out)))
            map_in_parallel(lambda task: run_task(task, partial_products[task]), range(n_tasks))
            out += partial_products.sum(axis=0)


@jit
def _add_triangle_products(
    triangles: Triangles, offsets: Ints, scales: Floats, x: Floats, task: int, n_tasks: int, sums: Floats, out: Floats
) -> None:
    """Add one task's terms of the scaled product K @ x to `out`. `sums` is a workspace that must be 0 on entry.

    Each stored entry (i, j) is read once, and contributes to elements i and j. The stored rows are processed in groups
    of four, which are assigned to the `n_tasks` tasks in rotation.
    """
    values, row_starts = triangles
    for problem in range(len(scales)):
        start = offsets[problem]
        stop = offsets[problem + 1]
        stored_stop = min(stop, len(row_starts))

        for first in range(start + 4 * task, stored_stop, 4 * n_tasks):
            # The columns before `shared_start` are processed row by row. They are the group's 4 × 4 triangle on the
            # diagonal, or all columns if the group has fewer than four rows.
            shared_start = first + 4 if first + 4 <= stored_stop else stop
            for i in range(first, min(first + 4, stored_stop)):
                row = values[row_starts[i] :]
                sums[i] += row[i] * x[i]
                for j in range(np.uint64(i + 1), np.uint64(shared_start)):
                    row_term = row[j] * x[j]
                    column_term = row[j] * x[i]
                    sums[i] += row_term
                    sums[j] += column_term

            # The remaining columns are processed for all four rows in one pass.
            if shared_start < stop:
                row0 = values[row_starts[first] :]
                row1 = values[row_starts[first + 1] :]
                row2 = values[row_starts[first + 2] :]
                row3 = values[row_starts[first + 3] :]
                x0, x1, x2, x3 = x[first], x[first + 1], x[first + 2], x[first + 3]
                sum0, sum1, sum2, sum3 = sums[first], sums[first + 1], sums[first + 2], sums[first + 3]
                for j in range(np.uint64(shared_start), np.uint64(stop)):
                    sum0 = sum0 + row0[j] * x[j]
                    sum1 = sum1 + row1[j] * x[j]
                    sum2 = sum2 + row2[j] * x[j]
                    sum3 = sum3 + row3[j] * x[j]
                    sums[j] += row0[j] * x0 + row1[j] * x1 + row2[j] * x2 + row3[j] * x3
                sums[first], sums[first + 1], sums[first + 2], sums[first + 3] = sum0, sum1, sum2, sum3

        for j in range(np.uint64(start), np.uint64(stop)):
            out[j] += scales[problem] * sums[j]
