"""The kernel operator of support vector regression, whose dual has two adjacent variables for each training row."""

from typing import Any

import numpy as np

from .._utils.cost_model import MIN_TASK_COST
from .._utils.typing import Floats, Ints
from .block_ranges import BlockRanges, OutputBuffer
from .operators import KernelOperator


class SVRKernel(KernelOperator):
    """The same matrix as `kernel_operator`, with a `matvec` that computes adjacent equal rows or columns only once."""

    def __init__(self, kernel_operator: KernelOperator) -> None:
        self._operator = kernel_operator
        self.diagonal = kernel_operator.diagonal
        # The round-off in K[i, j] is about machine epsilon times √(error_scale[i]·error_scale[j]).
        self.error_scale = kernel_operator.error_scale
        self.cost = kernel_operator.cost  # estimated nanoseconds per entry
        self.features = kernel_operator.features  # X if K = XXᵀ and the solver may use it, or None
        self.supports_float32 = kernel_operator.supports_float32

    def get_stored_matrix(self, dtype: Any) -> Floats | None:
        return self._operator.get_stored_matrix(dtype)

    def matvec(self, blocks: BlockRanges, weights: Floats, *, symmetric: bool = False) -> Floats:
        """Multiply as `KernelOperator.matvec` does. `blocks` must be one block that covers all its rows and columns."""
        # `MIN_TASK_COST` is the fewest nanoseconds that justify a thread. A cheaper product is not deduplicated.
        is_cheap = self.cost * len(blocks.rows) * len(blocks.columns) < MIN_TASK_COST
        if is_cheap:
            return self._operator.matvec(blocks, weights, symmetric=symmetric)

        # Equal columns are merged by adding their weights. Equal rows have equal results.
        row_runs = _find_run_starts(blocks.rows)
        column_runs = _find_run_starts(blocks.columns)
        distinct = BlockRanges.from_indices(blocks.rows[row_runs], blocks.columns[column_runs])
        sums = self._operator.matvec(distinct, np.add.reduceat(weights, column_runs), symmetric=symmetric)
        run_lengths = np.diff(row_runs, append=len(blocks.rows))
        return sums.repeat(run_lengths)

    def fill_block(self, blocks: BlockRanges, out: OutputBuffer, *, symmetric: bool = False) -> None:
        self._operator.fill_block(blocks, out, symmetric=symmetric)

    def fill_triangle(self, blocks: BlockRanges, out: OutputBuffer) -> None:
        self._operator.fill_triangle(blocks, out)


def _find_run_starts(indices: Ints) -> Ints:
    """Return the position at which each run of equal, non-negative `indices` starts."""
    return np.flatnonzero(np.diff(indices, prepend=-1) != 0)
