"""The division of kernel blocks into tasks, and the order in which their results are added."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from sklearn_perceptron_svm._kernels import block_ranges
from sklearn_perceptron_svm._kernels.block_ranges import BlockRanges, split_into_tasks, sum_over_tasks
from sklearn_perceptron_svm._utils import parallel

N_THREADS = 4
N_ROWS = 1000
BLOCKS = BlockRanges.from_indices(np.arange(N_ROWS), np.arange(N_ROWS))


@pytest.fixture(autouse=True)
def four_threads(monkeypatch):
    """Run tasks in four threads, whatever the host's core count and BLAS thread limit."""
    with ThreadPoolExecutor(N_THREADS) as executor:
        monkeypatch.setattr(block_ranges, "get_thread_count", lambda: N_THREADS)
        monkeypatch.setattr(parallel, "get_thread_count", lambda: N_THREADS)
        monkeypatch.setattr(parallel, "map_in_parallel", lambda function, items: list(executor.map(function, items)))
        yield


@pytest.mark.parametrize("lower_only", [False, True])
def test_partial_sums_are_added_in_task_order(lower_only):
    terms = {}  # by the task's first column, in order of completion

    def add_terms(task, sums):
        first_column = task.limits[0, 2]
        if first_column == 0:
            time.sleep(0.2)  # Later tasks finish first.
        terms[first_column] = np.random.default_rng(first_column).normal(size=len(sums))
        sums += terms[first_column]

    tasks = split_into_tasks(BLOCKS, entry_cost=1000, lower_only=lower_only)
    sums = sum_over_tasks(add_terms, tasks, N_ROWS)

    assert len(terms) > N_THREADS
    assert list(terms) != sorted(terms)
    assert_array_equal(sums, sum(terms[column] for column in sorted(terms)))


@pytest.mark.parametrize("options", [{}, {"split_rows": True}, {"lower_only": True}])
def test_tasks_cover_each_entry_once(options):
    offsets = np.array([0, 300, 300, 301, N_ROWS])
    blocks = BlockRanges.from_offsets(BLOCKS.rows, offsets, BLOCKS.columns, offsets)

    def count_coverage(tasks):
        counts = np.zeros((N_ROWS, N_ROWS), dtype=int)
        for task in tasks:
            for row_start, row_stop, column_start, column_stop in task.limits:
                counts[row_start:row_stop, column_start:column_stop] += 1
        return np.tril(counts) if options.get("lower_only") else counts

    tasks = split_into_tasks(blocks, entry_cost=1000, **options)
    assert len(tasks) > N_THREADS
    assert_array_equal(count_coverage(tasks), count_coverage([blocks]))
