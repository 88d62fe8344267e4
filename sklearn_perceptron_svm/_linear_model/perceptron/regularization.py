"""The perceptron's L2 and L1 penalties, applied lazily so that a visit costs O(non-zeros of its row).

Write s for `l2_step`, τ for `l1_step` and m for the magnitude of a weight. Each visit to a sample is one *decay step*
for every weight except the intercept: m ← max(0, (1 − s)·m − τ). A weight whose column is not in the row skips that
step, and takes all k pending steps at once when it is next needed:

    m ← max(0, (1 − s)ᵏ·m − τ·G(k)),    where G(k) = Σ (1 − s)ⁱ over 0 ≤ i < k

The L1 penalty that a weight cannot take because it has reached zero is carried over to its next update (the cumulative
penalty of Tsuruoka, Tsujii and Ananiadou, as in scikit-learn). `cumulative_penalty` is the L1 penalty applied to a
weight so far, in units of τ, and with the sign that the weight had. For a non-zero weight, its absolute value is also
the number of visits whose decay steps the weight has taken, even if τ = 0.

`visit_count` is the number of visits before the current one. A change Δ of a weight at that visit adds `visit_count`·Δ
to its `average_offset`, from which the averaged weights are computed.

An *output* is one binary perceptron. An `OutputState` holds its `weights`, `average_offset` and `cumulative_penalty`,
with the intercept last, and a `PerceptronState` holds these arrays with a row for each output.

Indices are cast to `np.uint64`, which removes numba's check for negative indices.
"""

import math
from typing import NamedTuple

import numpy as np

from ..._numba.jit import jit, jit_inline_strict
from ..._utils.typing import Floats, Ints
from ..rows import get_column_index
from .state import OutputState, PerceptronState

# At or below this value of k·s, the closed form of G(1) + … + G(k) suffers cancellation, so its limit at s = 0 is used.
_MIN_CLOSED_FORM_DECAY = 1e-7


class WeightDecay(NamedTuple):
    """The penalty of one visit."""

    l2_step: float  # s, the fraction by which a weight shrinks
    l1_step: float  # τ, the distance by which it then moves towards zero

    @property
    def is_active(self) -> bool:
        return self.l2_step != 0 or self.l1_step != 0


class DecayTable(NamedTuple):
    """A decay with its terms precomputed for k = 0, 1, …, up to the number of visits in an epoch."""

    decay: WeightDecay
    powers: Floats  # (1 − s)ᵏ
    geometric_sums: Floats  # G(k)


def build_decay_table(decay: WeightDecay, n_visits: int) -> DecayTable:
    """Return the table for epochs of `n_visits` visits."""
    powers = np.full(n_visits + 1, 1 - decay.l2_step) ** np.arange(n_visits + 1)
    geometric_sums = np.append(0, powers[:-1].cumsum())
    return DecayTable(decay, powers, geometric_sums)


def apply_pending_decay(state: PerceptronState, decay: WeightDecay, outputs: slice = slice(None)) -> None:
    """Take, in place, all the pending decay steps of these outputs' weights."""
    if decay.is_active:
        _decay_all_weights(
            state.weights[outputs],
            state.average_offset[outputs],
            state.cumulative_penalty[outputs],
            state.visit_counts[outputs],
            decay,
        )


@jit
def _decay_all_weights(
    weights: Floats, average_offset: Floats, cumulative_penalty: Floats, visit_counts: Ints, decay: WeightDecay
) -> None:
    """Bring each output's weights up to its visit count. The first three arrays have shape (n_outputs, n_columns)."""
    n_features = weights.shape[1] - 1  # The intercept does not decay.
    for output in range(len(weights)):
        output_weights = weights[output]
        output_penalty = cumulative_penalty[output]
        state = OutputState(output_weights, average_offset[output], output_penalty)
        visit_count = visit_counts[output]
        for column in range(n_features):
            if output_weights[column] and abs(output_penalty[column]) < visit_count:
                pending_steps = visit_count - abs(output_penalty[column])
                power, geometric_sum = _compute_decay_terms(decay, pending_steps)
                _decay_weight(state, column, visit_count, decay, power, geometric_sum)


@jit_inline_strict
def compute_decayed_score(
    values: Floats, columns: Ints | None, start: int, stop: int, state: OutputState, visit_count: int, table: DecayTable
) -> float:
    """Return w·x + b for the row `values[start:stop]`, as if w had taken its pending decay steps.

    The state is not modified, since writing the weights pays off only at the visits that are mistakes.
    """
    weights = state.weights
    cumulative_penalty = state.cumulative_penalty
    score = 0.0
    for entry in range(start, stop):
        column = get_column_index(columns, start, entry)
        pending_steps = int(visit_count - abs(cumulative_penalty[column]))
        # Only a zero weight can be more than an epoch behind, and it stays zero for any k.
        k = np.uint64(min(pending_steps, len(table.powers) - 1))
        magnitude = max(table.powers[k] * abs(weights[column]) - table.decay.l1_step * table.geometric_sums[k], 0.0)
        score += values[entry] * math.copysign(magnitude, weights[column])
    return score + weights[-1]


@jit_inline_strict
def update_weight_with_decay(
    state: OutputState, column: int, visit_count: int, table: DecayTable, update: float
) -> None:
    """Take one weight's pending decay steps, and then the current visit: shrink, add `update`, apply the L1 penalty."""
    weights, average_offset, cumulative_penalty = state
    l2_step, l1_step = table.decay
    if weights[column]:
        k = np.uint64(visit_count - abs(cumulative_penalty[column]))
        _decay_weight(state, column, visit_count, table.decay, table.powers[k], table.geometric_sums[k])

    updated = (1 - l2_step) * weights[column] + update
    sign = math.copysign(1.0, updated)
    outstanding_l1_steps = visit_count + 1 - sign * cumulative_penalty[column]
    magnitude = abs(updated) - l1_step * outstanding_l1_steps
    if magnitude > 0:
        new_weight = sign * magnitude
        cumulative_penalty[column] = sign * (visit_count + 1)
    else:  # Clipped at zero: the weight takes only |updated| of the outstanding penalty.
        new_weight = 0.0
        if updated:
            cumulative_penalty[column] += updated / l1_step

    average_offset[column] += visit_count * (new_weight - weights[column])
    weights[column] = new_weight


@jit_inline_strict
def _compute_decay_terms(decay: WeightDecay, k: float) -> tuple[float, float]:
    """Return (1 − s)ᵏ and G(k), accurately even for a tiny s."""
    if k == 0 or decay.l2_step == 0:
        return 1.0, k
    exponent = k * math.log1p(-decay.l2_step)
    return math.exp(exponent), -math.expm1(exponent) / decay.l2_step


@jit_inline_strict
def _decay_weight(
    state: OutputState, column: int, visit_count: int, decay: WeightDecay, power: float, geometric_sum: float
) -> None:
    """Take the k pending decay steps of one non-zero weight, given `power` = (1 − s)ᵏ and `geometric_sum` = G(k)."""
    weights, average_offset, cumulative_penalty = state
    l2_step, l1_step = decay
    sign = math.copysign(1.0, weights[column])
    magnitude = abs(weights[column])
    previous_visit_count = abs(cumulative_penalty[column])
    k = visit_count - previous_visit_count

    new_magnitude = power * magnitude - l1_step * geometric_sum
    applied_l1_steps = float(visit_count)
    if l1_step and new_magnitude <= 0:
        # The weight reaches zero during these steps. Solve (1 − s)ᵏ·m = τ·G(k) for k, and keep the steps before it.
        if l2_step:
            steps_to_zero = math.log1p(magnitude * l2_step / l1_step) / -math.log1p(-l2_step)
        else:
            steps_to_zero = magnitude / l1_step
        k = max(np.ceil(min(steps_to_zero, k)) - 1, 0.0)
        power, geometric_sum = _compute_decay_terms(decay, k)
        # The next step shrinks the remainder, which then takes this fraction of an L1 step.
        last_step_fraction = (1 - l2_step) * (power * magnitude / l1_step - geometric_sum)
        applied_l1_steps = previous_visit_count + k + last_step_fraction
        new_magnitude = 0.0

    # Sum the magnitudes after each of the k steps. Summation by parts turns that into Σ t·Δ over the visits t.
    if k * l2_step > _MIN_CLOSED_FORM_DECAY:
        sum_of_geometric_sums = (k - (1 - l2_step) * geometric_sum) / l2_step
    else:
        sum_of_geometric_sums = k * (k + 1) / 2
    magnitude_sum = (1 - l2_step) * geometric_sum * magnitude - l1_step * sum_of_geometric_sums
    average_offset[column] += sign * (visit_count * new_magnitude - previous_visit_count * magnitude - magnitude_sum)

    weights[column] = sign * new_magnitude if new_magnitude else 0.0  # never −0.0
    cumulative_penalty[column] = sign * applied_l1_steps
