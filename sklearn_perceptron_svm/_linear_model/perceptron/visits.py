"""The order in which an epoch visits the samples, and the step size of each visit."""

import math
from typing import NamedTuple

import numpy as np

from ..._utils.deduplication import deduplicate_rows, hash_rows
from ..._utils.shuffling import draw_permutation
from ..._utils.typing import Floats, Ints
from ..dataset import LinearDataset
from ..rows import map_row_chunks


class VisitSequence(NamedTuple):
    """The visits of one epoch, in order. Each array has shape (n_visits,), and a row may be visited more than once."""

    row_indices: Ints  # the row of X
    labels: Ints  # its class index
    step_sizes: Floats  # the factor on the update if the visit is a mistake


def build_visits_by_position(labels: Ints, weights: Floats, seed: int | None) -> VisitSequence:
    """Visit each sample of positive weight once, with that weight as its step size. `seed=None` does not shuffle."""
    row_indices = np.arange(len(labels)) if seed is None else draw_permutation(len(labels), seed)
    if not weights.all():
        row_indices = row_indices[weights[row_indices] > 0]
    return VisitSequence(row_indices, labels[row_indices], weights[row_indices])


def build_visits_by_content(dataset: LinearDataset, seed: int) -> VisitSequence:
    """Return shuffled visits that are invariant to the order of the samples, and to replacing copies by a weight.

    Equal samples are merged into one with their total weight, and sorted by their hashes before the shuffle.
    """
    X = dataset.X
    labels = dataset.labels
    if isinstance(X, np.ndarray):
        hashes = np.concatenate(map_row_chunks(lambda chunk: hash_rows(X[chunk]), len(labels), X.size))
    else:  # Slicing a sparse matrix into chunks would copy it.
        hashes = hash_rows(X)

    # `distinct.rows` has one row of X for each group of equal samples, and `sum_weights` sums over each group.
    distinct = deduplicate_rows(hashes, labels, dataset.weights)
    total_weights = distinct.sum_weights(dataset.sample_weights)
    total_weights *= dataset.class_weights.take(labels.take(distinct.rows))
    row_indices, step_sizes = _split_large_steps(distinct.rows, total_weights)

    permutation = draw_permutation(len(row_indices), seed)
    row_indices = row_indices.take(permutation)
    return VisitSequence(row_indices, labels.take(row_indices), step_sizes.take(permutation))


def _split_large_steps(row_indices: Ints, step_sizes: Floats) -> tuple[Ints, Floats]:
    """Replace each visit that has a large step size by several visits of the same total. This modifies `step_sizes`.

    A single update far larger than the others would undo what they have learned.
    """
    # The largest power of two that does not exceed the mean step size. A power of two makes the subtraction below
    # exact, and a value above half of the mean limits the visits to three times the rows.
    _, exponent = math.frexp(step_sizes.sum() / len(step_sizes))
    base_step = 2.0 ** (exponent - 1)
    large_indices = np.flatnonzero(step_sizes >= 2 * base_step)
    if len(large_indices) == 0:
        return row_indices, step_sizes

    # The original visit keeps between one and two base steps, and each extra visit has one.
    extra_visit_counts = (step_sizes[large_indices] / base_step).astype(np.intp) - 1
    step_sizes[large_indices] -= extra_visit_counts * base_step
    extra_row_indices = row_indices[large_indices].repeat(extra_visit_counts)
    extra_step_sizes = np.full(len(extra_row_indices), base_step)
    return np.concatenate([row_indices, extra_row_indices]), np.concatenate([step_sizes, extra_step_sizes])
