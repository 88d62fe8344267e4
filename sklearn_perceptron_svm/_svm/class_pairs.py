"""The pairs of classes of a one-vs-one classifier: their array layout, sums over them, and voting.

The layout is that of scikit-learn's `SVC.dual_coef_`. Pairs are in the order (0, 1), (0, 2), …, (1, 2), … An array of
dual coefficients β has the shape (n_classes − 1, n_samples): a column for each sample, and a row for each class other
than that sample's. Pair (i, j), with i < j, stores class i's coefficients in row j − 1 and class j's in row i. The
columns are grouped by class, and `class_sizes` counts the columns of each class.

An array with one row describes a single model: a binary classifier, a regressor or a one-class SVM.
"""

import math
from functools import lru_cache
from itertools import accumulate, pairwise

import numpy as np

from .._kernels.functions import KernelFunction
from .._kernels.hybrid_matrix import HybridMatrix
from .._kernels.tiles import compute_kernel_block, compute_kernel_sums
from .._numba.jit import jit
from .._utils.cost_model import MIN_TASK_COST
from .._utils.parallel import get_thread_count, map_in_parallel
from .._utils.typing import Floats, Ints, Matrix

# The maximum number of query rows in one task of `compute_pair_kernel_sums`.
_MAX_QUERIES_PER_TASK = 256
# The maximum number of kernel values that such a task stores at a time.
_MAX_BLOCK_ENTRIES = 2**17


@lru_cache(maxsize=4)
def list_class_pairs(n_classes: int) -> tuple[Ints, Ints]:
    """Return the first class and the second class of each pair, as two read-only arrays of shape (n_pairs,)."""
    first, second = np.nonzero(~np.tri(n_classes, dtype=bool))
    first.flags.writeable = False
    second.flags.writeable = False
    return first, second


@lru_cache(maxsize=4)
def get_pair_indices(n_classes: int) -> Ints:
    """Return a read-only table of shape (n_classes − 1, n_classes).

    Entry [r, c] is the index of the pair that stores class c's coefficients in row r of `dual_coef_`.
    """
    first, second = list_class_pairs(n_classes)
    pair_indices = np.empty((n_classes - 1, n_classes), dtype=np.intp)
    pair_indices[second - 1, first] = np.arange(len(first))
    pair_indices[first, second] = np.arange(len(first))
    pair_indices.flags.writeable = False
    return pair_indices


def compute_pair_sums(beta: Floats, class_sizes: Ints, rows: Matrix) -> Floats:
    """Return Σᵢ βᵢ·rows[i] over the samples of each pair, of shape (n_pairs, rows.shape[1])."""
    if len(beta) == 1:
        return beta @ rows

    pair_indices = get_pair_indices(len(class_sizes))
    pair_count = pair_indices.size // 2
    sums = np.zeros((pair_count, rows.shape[1]))
    class_offsets = accumulate(class_sizes.tolist(), initial=0)
    for label, (start, stop) in enumerate(pairwise(class_offsets)):
        sums[pair_indices[:, label]] += beta[:, start:stop] @ rows[start:stop]
    return sums


def compute_pair_kernel_sums(
    kernel_function: KernelFunction, queries: HybridMatrix, support: HybridMatrix, beta: Floats, class_sizes: Ints
) -> Floats:
    """Return Σᵢ βᵢ·K(support[i], query) for each query and pair, of shape (n_queries, n_pairs).

    Each value of the kernel K is computed once, and serves all the pairs that contain the support vector's class.
    """
    if len(beta) == 1:
        return compute_kernel_sums(kernel_function, queries, support, beta[0])[:, None]

    first, second = list_class_pairs(len(class_sizes))
    class_stops = class_sizes.cumsum().tolist()
    pair_sums = np.empty((len(queries), len(first)))
    task_size = _MAX_QUERIES_PER_TASK
    # `layout.cost` is the estimated nanoseconds per kernel value. A task below `MIN_TASK_COST` is not worth a thread.
    if len(queries) * len(support) * support.layout.cost > MIN_TASK_COST:
        task_size = min(task_size, math.ceil(len(queries) / get_thread_count()))

    def fill_pair_sums(query_start: int) -> None:
        query_slice = slice(query_start, min(query_start + task_size, len(queries)))
        query_count = query_slice.stop - query_start
        class_sums = np.zeros((len(class_sizes), len(beta), query_count))  # indexed by class, row of β and query
        block_height = _MAX_BLOCK_ENTRIES // query_count
        label = 0
        for block_start in range(0, len(support), block_height):
            block_stop = min(block_start + block_height, len(support))
            block = compute_kernel_block(kernel_function, support, slice(block_start, block_stop), queries, query_slice)

            # A block can span several classes, and a class several blocks.
            start = block_start
            while start < block_stop:
                stop = min(class_stops[label], block_stop)
                class_sums[label] += beta[:, start:stop] @ block[start - block_start : stop - block_start]
                if stop == class_stops[label]:
                    label += 1
                start = stop
        pair_sums[query_slice] = (class_sums[first, second - 1] + class_sums[second, first]).T

    map_in_parallel(fill_pair_sums, range(0, len(queries), task_size))
    return pair_sums


def compute_class_scores(pair_scores: Floats, n_classes: int, break_ties: bool = True) -> Floats:
    """Return each class's votes, of shape (n_samples, n_classes), from scores of shape (n_samples, n_pairs).

    A positive score is a vote for the pair's first class, and any other for its second. With `break_ties`, the sum of
    the scores in a class's favor is mapped into (−⅓, ⅓) and added, as in scikit-learn's `SVC`.
    """
    votes, confidences = np.zeros((2, len(pair_scores), n_classes))
    _accumulate_votes(np.ascontiguousarray(pair_scores), votes, confidences)
    if not break_ties:
        return votes
    return votes + confidences / (3 * (abs(confidences) + 1))


@jit
def _accumulate_votes(pair_scores: Floats, votes: Floats, confidences: Floats) -> None:
    """Add each pair's vote to `votes`, and its signed score to the `confidences` of both its classes."""
    n_classes = votes.shape[1]
    for i in range(len(pair_scores)):
        pair = 0
        for first in range(n_classes):
            for second in range(first + 1, n_classes):
                # The counters are branch-free, since the sign of a score is unpredictable.
                votes[i, first] += pair_scores[i, pair] > 0
                votes[i, second] += pair_scores[i, pair] <= 0
                confidences[i, first] += pair_scores[i, pair]
                confidences[i, second] -= pair_scores[i, pair]
                pair += 1
