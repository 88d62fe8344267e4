"""The perceptron's compiled inner loop: Rosenblatt's rule for one output, over one or more epochs.

An *output* is one binary perceptron, and a *visit* presents one sample to it. The penalty is applied lazily: a weight's
*pending decay* is the shrinkage of the visits since it was last written. The rows are CSR arrays (values, columns,
indptr), with `columns=None` if they are dense.
"""

import math
from typing import NamedTuple

from ..._numba.jit import jit
from ..._utils.typing import Ints, Mask
from ..rows import (
    FlatRows,
    add_row_strictly,
    compute_row_score,
    compute_row_score_sequentially,
    get_column_index,
    get_row_range,
    prefetch_upcoming_row,
)
from .regularization import DecayTable, compute_decayed_score, update_weight_with_decay
from .state import OutputState
from .visits import VisitSequence

# The sign of a score is at risk from round-off below this fraction of Σ|wⱼxⱼ|.
_NEAR_TIE_RTOL = 1e-12


class BinaryProblem(NamedTuple):
    """The classification of one class against the rest."""

    rows: FlatRows
    positive_label: int  # the class index for which y = +1
    intercept_input: float  # the constant feature that multiplies the step of b: 1.0, or 0.0 to keep b fixed


@jit
def run_epochs(
    problem: BinaryProblem,
    visits: VisitSequence,
    state: OutputState,
    previous_visit_count: int,
    decay_table: DecayTable | None,
    epoch_mistakes: Ints,
    is_mistake: Mask,
) -> int:
    """Train one output in place for up to `len(epoch_mistakes)` epochs. An epoch without a mistake is the last.

    A visit to a sample (x, y) is a mistake if y(w·x + b) ≤ 0. It adds step_size·y·x to w, and step_size·y to b.

    Parameters
    ----------
    problem, visits
        The samples, and the order in which every epoch visits them.
    state
        The weights, with b last. A change Δ of a weight after t visits adds t·Δ to its `average_offset`. If that array
        is empty, which requires `decay_table=None`, no average is kept.
    previous_visit_count
        The value of t at the first visit.
    decay_table
        The penalty, or None. The table covers one epoch, so the caller must apply the pending decay after each.
    epoch_mistakes : ndarray of shape (max_epochs,)
        Receives the number of mistakes in each epoch that is run.
    is_mistake : ndarray of shape (n_visits,)
        Set to True at each visit that is a mistake in any epoch.

    Returns
    -------
    int
        The number of epochs run, or 0 if a score overflowed.
    """
    values, columns, indptr = problem.rows
    row_indices, labels, step_sizes = visits
    weights = state.weights
    average_offset = state.average_offset

    for epoch in range(len(epoch_mistakes)):
        mistake_count = 0
        for visit in range(len(row_indices)):
            prefetch_upcoming_row(values, columns, indptr, row_indices, visit)
            start, stop = get_row_range(indptr, row_indices, visit)
            visit_count = previous_visit_count + visit
            y = 1.0 if labels[visit] == problem.positive_label else -1.0

            if decay_table is None:
                # For a dense row, `error_scale` is Σ|wⱼxⱼ|, to which the round-off in the score is proportional.
                score, error_scale = compute_row_score(values, columns, start, stop, weights)
                # Round-off decides a near tie, so sum a dense row in the same order as on any CPU and when sparse.
                if columns is None and abs(score) <= _NEAR_TIE_RTOL * error_scale:
                    score = compute_row_score_sequentially(values, columns, start, stop, weights)
            else:
                score = compute_decayed_score(values, columns, start, stop, state, visit_count, decay_table)
            if not abs(score) < math.inf:  # infinite or NaN
                return 0
            if y * score > 0:
                continue

            signed_step = y * step_sizes[visit]
            if decay_table is None:
                # "Strictly" means without fused multiply-adds, so that every CPU gives the same result.
                add_row_strictly(values, columns, start, stop, signed_step, weights)
                if len(average_offset):
                    add_row_strictly(values, columns, start, stop, signed_step * visit_count, average_offset)
            else:
                for entry in range(start, stop):
                    if values[entry]:  # Skipping zeros gives dense and sparse rows the same result.
                        column = get_column_index(columns, start, entry)
                        # Apply this weight's pending decay, the update and the penalty to `state` in place.
                        update_weight_with_decay(state, column, visit_count, decay_table, signed_step * values[entry])
            weights[-1] += signed_step * problem.intercept_input
            if len(average_offset):
                average_offset[-1] += signed_step * problem.intercept_input * visit_count

            is_mistake[visit] = True
            mistake_count += 1

        epoch_mistakes[epoch] = mistake_count
        previous_visit_count += len(row_indices)
        if mistake_count == 0:
            return epoch + 1
    return len(epoch_mistakes)
