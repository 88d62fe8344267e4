"""The three operations of a kernel operator, on values that are already in memory.

In this module, `values` is a flat array of stored columns. `blocks.columns` holds the position at which each column
starts in it, so entry (i, j) is values[blocks.columns[j] + blocks.rows[i]]. `entry_cost` is the estimated time to read
one entry, in nanoseconds.

A `BlockRanges` lists rectangular blocks: each row of its `limits` is (row_start, row_stop, column_start, column_stop),
a range of i in its `rows` and of j in its `columns`. An `OutputBuffer` stores entry (i, j) at values[column_starts[j] +
i].

Indices are cast to `np.uint64`, which removes numba's check for negative indices.
"""

import numpy as np

from .._numba.jit import as_read_only, jit
from .._utils.cost_model import STORED_ENTRY_COST
from .._utils.typing import Floats
from .block_ranges import BlockRanges, OutputBuffer, run_tasks, split_into_tasks, sum_over_tasks


def multiply_stored(
    values: Floats, blocks: BlockRanges, weights: Floats, entry_cost: float = STORED_ENTRY_COST
) -> Floats:
    """Return, for each row i of `blocks`, the sum of entry (i, j) · weights[j] over the columns of its block."""
    values = as_read_only(values)
    tasks = split_into_tasks(blocks, entry_cost)
    return sum_over_tasks(lambda task, sums: _add_columns(values, task, weights, sums), tasks, len(blocks.rows))


def copy_stored_block(
    values: Floats, blocks: BlockRanges, out: OutputBuffer, entry_cost: float = STORED_ENTRY_COST
) -> None:
    """Copy all entries of `blocks` to `out`."""
    values = as_read_only(values)
    tasks = split_into_tasks(blocks, entry_cost)
    run_tasks(lambda task: _copy_columns(values, task, out, lower_only=False), tasks)


def copy_stored_triangle(
    values: Floats, blocks: BlockRanges, out: OutputBuffer, entry_cost: float = STORED_ENTRY_COST
) -> None:
    """Copy the entries of `blocks` with i ≥ j to `out`. Each block must start on the diagonal."""
    values = as_read_only(values)
    tasks = split_into_tasks(blocks, entry_cost, lower_only=True)
    run_tasks(lambda task: _copy_columns(values, task, out, lower_only=True), tasks)


@jit
def _copy_columns(values: Floats, blocks: BlockRanges, out: OutputBuffer, lower_only: bool) -> None:
    rows, columns, limits = blocks
    for block in range(len(limits)):
        row_start, row_stop, column_start, column_stop = limits[block]
        for j in range(column_start, column_stop):
            first_row = j if lower_only else row_start
            row_indices = rows[first_row:row_stop]
            source = values[columns[j] :]
            destination = out.values[out.column_starts[j] + first_row :]
            for i in range(len(row_indices)):
                destination[i] = source[np.uint64(row_indices[i])]


@jit
def _add_columns(values: Floats, blocks: BlockRanges, weights: Floats, sums: Floats) -> None:
    """Add entry (i, j) · weights[j] to sums[i], for all entries of `blocks`.

    Four columns are read per pass, since memory serves four sequential streams about as fast as one.
    """
    rows, columns, limits = blocks
    zero = weights.dtype.type(0)
    for block in range(len(limits)):
        row_start, row_stop, column_start, column_stop = limits[block]
        last = column_stop - 1
        for j in range(column_start, column_stop, 4):
            # An incomplete group is padded with the block's last column, at weight 0.
            column0 = values[columns[j] :]
            column1 = values[columns[min(j + 1, last)] :]
            column2 = values[columns[min(j + 2, last)] :]
            column3 = values[columns[min(j + 3, last)] :]
            w0 = weights[j]
            w1 = weights[j + 1] if j + 1 <= last else zero
            w2 = weights[j + 2] if j + 2 <= last else zero
            w3 = weights[j + 3] if j + 3 <= last else zero

            for i in range(np.uint64(row_start), np.uint64(row_stop)):
                row = np.uint64(rows[i])
                sums[i] += (w0 * column0[row] + w1 * column1[row]) + (w2 * column2[row] + w3 * column3[row])
