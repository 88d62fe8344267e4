"""Rectangular blocks of a kernel matrix K to compute, and their division into tasks for the thread pool."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from .._utils.cost_model import MAX_TASK_COST, MIN_TASK_COST
from .._utils.parallel import add_in_order, get_thread_count, map_in_parallel
from .._utils.typing import Floats, Ints


class BlockRanges(NamedTuple):
    """Blocks of K, each a range of `rows` by a range of `columns`. Entry (i, j) means K[rows[i], columns[j]].

    `limits` has shape (n_blocks, 4). Each of its rows is (row_start, row_stop, column_start, column_stop), and selects
    the entries with row_start ≤ i < row_stop and column_start ≤ j < column_stop.
    """

    rows: Ints
    columns: Ints
    limits: Ints

    @classmethod
    def from_offsets(cls, rows: Ints, row_offsets: Ints, columns: Ints, column_offsets: Ints) -> Self:
        """Return the blocks whose k-th spans row_offsets[k:k + 2] and column_offsets[k:k + 2]."""
        limits = np.empty((len(row_offsets) - 1, 4), dtype=np.int64)
        limits[:, 0] = row_offsets[:-1]
        limits[:, 1] = row_offsets[1:]
        limits[:, 2] = column_offsets[:-1]
        limits[:, 3] = column_offsets[1:]
        return cls(rows, columns, limits)

    @classmethod
    def from_indices(cls, rows: Ints, columns: Ints) -> Self:
        """Return the single block K[rows][:, columns]."""
        return cls(rows, columns, np.array([[0, len(rows), 0, len(columns)]]))


class OutputBuffer(NamedTuple):
    """Column-major storage for blocks: entry (i, j) goes to values[column_starts[j] + i].

    A start can be negative, since a block need not begin at i = 0.
    """

    values: Floats
    column_starts: Ints


def split_into_tasks(
    blocks: BlockRanges, entry_cost: float, *, split_rows: bool = False, lower_only: bool = False
) -> list[BlockRanges]:
    """Divide `blocks` into tasks of about equal cost, at `entry_cost` nanoseconds per entry.

    Each task takes ranges of whole columns, or of whole rows if `split_rows` is set. `lower_only` says that the blocks
    start on the diagonal, and that only their entries with i ≥ j will be computed.
    """
    n_tasks = _choose_task_count(blocks, entry_cost, lower_only)
    if n_tasks == 1:
        return [blocks]
    task_limits = _partition_limits(blocks.limits, n_tasks, split_rows, lower_only)
    return [blocks._replace(limits=np.array(limits)) for limits in task_limits if limits]


def run_tasks(function: Callable[[BlockRanges], None], tasks: list[BlockRanges]) -> None:
    """Call `function` on each task, in parallel. No two tasks may write to the same element."""
    if len(tasks) == 1:
        function(tasks[0])
    else:
        map_in_parallel(function, tasks)


def sum_over_tasks(add_terms: Callable[[BlockRanges, Floats], None], tasks: list[BlockRanges], length: int) -> Floats:
    """Return the vector of `length` sums to which `add_terms(task, sums)` adds each task's terms.

    Tasks may add to the same elements. Each gets a separate vector, and these are added in the order of `tasks`, so the
    round-off does not depend on which thread finishes first.
    """

    def compute_partial_sums(task: BlockRanges) -> Floats:
        partial_sums = np.zeros(length)
        add_terms(task, partial_sums)
        return partial_sums

    if len(tasks) == 1:
        return compute_partial_sums(tasks[0])
    sums = np.zeros(length)
    add_in_order(sums, compute_partial_sums, tasks)
    return sums


def _choose_task_count(blocks: BlockRanges, entry_cost: float, lower_only: bool) -> int:
    """Return enough tasks that none exceeds `MAX_TASK_COST`, and that all threads are used if the cost justifies it.

    Costs are in nanoseconds. A task below `MIN_TASK_COST` does not repay waking a thread, and one above `MAX_TASK_COST`
    delays Ctrl-C.
    """
    # This upper bound is much cheaper than the exact count, and decides all small cases.
    if entry_cost * len(blocks.rows) * len(blocks.columns) <= MIN_TASK_COST:
        return 1

    row_starts, row_stops, column_starts, column_stops = blocks.limits.T
    total_cost = entry_cost * float((row_stops - row_starts) @ (column_stops - column_starts))
    if lower_only:
        total_cost /= 2
    if total_cost <= MIN_TASK_COST:
        return 1

    n_tasks = int(total_cost / MAX_TASK_COST) + 1
    n_threads = get_thread_count()
    if n_threads > 1:
        n_tasks = max(n_tasks, min(int(total_cost / MIN_TASK_COST) + 1, n_threads))
        # Round up to a multiple of the threads in use, so that they finish together.
        n_tasks += -n_tasks % min(n_threads, n_tasks)
    return n_tasks


def _partition_limits(
    limits: Ints, n_tasks: int, split_rows: bool, lower_only: bool
) -> list[list[tuple[int, int, int, int]]]:
    """Return the rows of `BlockRanges.limits` for each task. A task's list can be empty.

    The blocks are laid end to end, and cut wherever the cumulative area reaches a multiple of total area / n_tasks.
    """
    nonempty = limits[(limits[:, 0] < limits[:, 1]) & (limits[:, 2] < limits[:, 3])]
    areas = ((nonempty[:, 1] - nonempty[:, 0]) * (nonempty[:, 3] - nonempty[:, 2])).tolist()
    area_per_task = sum(areas) / n_tasks
    task_limits: list[list[tuple[int, int, int, int]]] = [[] for _ in range(n_tasks)]
    preceding_area = 0

    for (row_start, row_stop, column_start, column_stop), area in zip(nonempty.tolist(), areas, strict=True):
        axis_start, axis_stop = (row_start, row_stop) if split_rows else (column_start, column_stop)
        start = axis_start
        for task in range(int(preceding_area / area_per_task), n_tasks):
            # The fraction of this block that is done at the end of this task.
            fraction = 1.0
            if task < n_tasks - 1:
                fraction = min(((task + 1) * area_per_task - preceding_area) / area, 1)
            if lower_only:
                # The first fraction f of a lower triangle's columns holds 1 − (1 − f)² of its area. Solve for f.
                fraction = 1 - (1 - fraction) ** 0.5
            stop = axis_start + round((axis_stop - axis_start) * fraction)

            if start < stop:
                if split_rows:
                    task_limits[task].append((start, stop, column_start, column_stop))
                else:
                    task_limits[task].append((start if lower_only else row_start, row_stop, start, stop))
                start = stop
            if start == axis_stop:
                break
        preceding_area += area
    return task_limits
