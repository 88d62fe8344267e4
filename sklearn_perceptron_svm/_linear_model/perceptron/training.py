"""The perceptron's outer loop: how many epochs each output runs, and on which samples.

An *output* is a binary perceptron that learns one class (y = +1) against the rest (y = −1). A *visit* presents one
sample to it. By Rosenblatt's rule, a visit with y(w·x + b) ≤ 0 is a *mistake*, which adds step_size·y·x to w and
step_size·y to b. An output trains until an epoch has no mistake, or until the mistakes have stopped decreasing and,
without a penalty, the updates show that any margin between the classes is negligible.

An output's state has three arrays, each with the intercept last. `weights` is w and b. `average_offset` gives the mean
of the weights over all visits as `weights - average_offset / visit_count`, where `visit_count` counts the visits so far
(`n_visits` is the number in one epoch). `cumulative_penalty` records how much of the penalty each weight has taken: the
penalty, or *decay*, is applied lazily, and a `DecayTable` holds its factors for each number of skipped visits.
"""

import math
from functools import cached_property
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from ..._numba.jit import get_index_range, jit
from ..._utils.parallel import map_in_parallel, raise_if_cancelled
from ..._utils.progress import ProgressCallback
from ..._utils.typing import Floats, Ints, Mask, Matrix
from ..rows import OVERFLOW_MESSAGE, FlatRows, flatten_rows, reorder_short_rows
from .epochs import BinaryProblem, run_epochs
from .margin_bound import MarginBound
from .regularization import DecayTable, WeightDecay, apply_pending_decay, build_decay_table
from .state import OutputState, PerceptronState
from .visits import VisitSequence

# An epoch is progress if its mistakes are below this fraction of those in the last epoch that was progress.
_PROGRESS_RATIO = 0.75
# Once the mistakes are down to this fraction of the visits, fewer no longer count as progress, because epochs on the
# active set remove the rest faster.
_MIN_PROGRESS_MISTAKE_FRACTION = 0.02
# The smallest margin that training tries to find, as a fraction of the root-mean-square norm of a row.
_MIN_RELATIVE_MARGIN = 1e-3
# The number of rows from which the mean number of non-zeros and that norm are estimated.
_STATISTICS_SAMPLE_SIZE = 64
# The budget of one output's epochs on the active set, in matrix entries read.
_ACTIVE_SET_BUDGET_ENTRIES = 5_000_000
# The fixed cost of a visit, in matrix entries read.
_VISIT_OVERHEAD_ENTRIES = 8
# Multiples of this number, the golden ratio minus 1, are evenly distributed modulo 1.
_GOLDEN_RATIO_CONJUGATE = 0.618034

# A call of the compiled loop makes about this many visits or more, which amortises the overhead of the call.
_MIN_VISITS_PER_CALL = 4_000
# A call reads about this many matrix entries at most, because Ctrl-C is handled only between calls.
_MAX_ENTRIES_PER_CALL = 50_000_000
# The outputs train in parallel if each is expected to read at least this many matrix entries.
_MIN_PARALLEL_ENTRIES = 200_000
# The number of epochs that this expectation assumes, if `max_epochs` allows them.
_TYPICAL_EPOCH_COUNT = 10


class PerceptronOptions(NamedTuple):
    """The estimator's parameters, as the solver takes them."""

    fit_intercept: bool
    decay: WeightDecay
    max_epochs: int
    max_iter_no_change: float  # the epochs without progress after which an output may stop; infinite for never
    can_reorder: bool  # whether an epoch may visit a subset or a rotation of the given sequence


def train_perceptron(
    state: PerceptronState,
    X: Matrix,
    visits: VisitSequence,
    options: PerceptronOptions,
    report_progress: ProgressCallback,
) -> list[int]:
    """Train every output by Rosenblatt's rule, one class against the rest.

    Parameters
    ----------
    state
        The weights and counters, modified in place. `state.weights` has shape (n_outputs, n_columns), with the
        intercept last and n_columns > n_features. Output k learns class k, but a single output learns class 1.
    X : ndarray or CSR matrix of shape (n_samples, n_features)
        The samples.
    visits
        The row index, class index and step size of each visit in an epoch.
    options
        The penalty and the stopping rule.
    report_progress
        Called with each number of epochs that an output has just completed.

    Returns
    -------
    list of int
        The mistakes in each epoch, summed over the outputs that ran that epoch.

    Raises
    ------
    ValueError
        If a score or the averaged weights overflow.
    """
    # Random access to short rows is bound by memory latency, so those are copied into the order of the visits.
    rows, row_indices = reorder_short_rows(flatten_rows(X), visits.row_indices)
    context = _TrainingContext(rows, visits._replace(row_indices=row_indices), options, report_progress)

    def train_output_copy(output: int) -> list[int]:
        with state.copy_output(output) as single_output_state:
            return _OutputTrainer(context, single_output_state, output=0, positive_label=output).train()

    outputs = range(state.n_outputs)
    expected_entry_count = X.size * min(options.max_epochs, _TYPICAL_EPOCH_COUNT)
    if state.n_outputs == 1:
        curves = [_OutputTrainer(context, state, output=0, positive_label=1).train()]
    elif expected_entry_count < _MIN_PARALLEL_ENTRIES:
        curves = [_OutputTrainer(context, state, output, positive_label=output).train() for output in outputs]
    else:
        curves = map_in_parallel(train_output_copy, outputs)

    if not math.isfinite(state.average_offset.sum()):
        raise ValueError(OVERFLOW_MESSAGE)
    return [sum(mistakes_by_output) for mistakes_by_output in zip_longest(*curves, fillvalue=0)]


class _RowStatistics(NamedTuple):
    nonzero_count: int  # the mean for a row, rounded down
    norm: float  # the root mean square, including the intercept's constant feature


class _TrainingContext:
    """The data and options that all outputs share, with the quantities that are derived from them once."""

    def __init__(
        self, rows: FlatRows, visits: VisitSequence, options: PerceptronOptions, report_progress: ProgressCallback
    ) -> None:
        self.rows = rows
        self.visits = visits
        self.options = options
        self.report_progress = report_progress
        self.n_visits = len(visits.row_indices)
        self.intercept_input = 1.0 if options.fit_intercept else 0.0
        self.decay_table = build_decay_table(options.decay, self.n_visits) if options.decay.is_active else None

    @cached_property
    def row_statistics(self) -> _RowStatistics:
        """The size of a typical row, estimated from the first rows that an epoch visits."""
        row_indices = self.visits.row_indices[:_STATISTICS_SAMPLE_SIZE]
        nonzero_count, sum_of_squares = _measure_rows(self.rows.values, self.rows.indptr, row_indices)
        mean_squared_norm = sum_of_squares / len(row_indices) + self.intercept_input**2
        return _RowStatistics(nonzero_count // len(row_indices), math.sqrt(mean_squared_norm))

    @cached_property
    def margin_threshold(self) -> float:
        """The smallest margin to search for, times the mean step size.

        It is compared with the result of `MarginBound.tighten`, which is an upper bound on margin·step_size that
        follows from the mean update per mistake.
        """
        return _MIN_RELATIVE_MARGIN * self.row_statistics.norm * float(self.visits.step_sizes.mean())


@jit
def _measure_rows(values: Floats, indptr: Ints, row_indices: Ints) -> tuple[int, float]:
    """Return the number of non-zero entries in these rows, and the sum of their squares."""
    nonzero_count = 0
    sum_of_squares = 0.0
    for row in row_indices:
        for entry in get_index_range(indptr, row):
            nonzero_count += values[entry] != 0  # branch-free, so that the loop vectorises
            sum_of_squares += values[entry] ** 2
    return nonzero_count, sum_of_squares


class _OutputTrainer:
    """Trains one output of `state`, in place, to separate the class `positive_label` from the rest."""

    def __init__(self, context: _TrainingContext, state: PerceptronState, output: int, positive_label: int) -> None:
        self._context = context
        self._options = context.options
        self._problem = BinaryProblem(context.rows, positive_label, context.intercept_input)
        self._state = state
        self._output = output
        self._output_state = state.get_output(output)
        self._curve: list[int] = []  # the mistakes in each full epoch so far

    def train(self) -> list[int]:
        """Train until the stopping rule is met, update the output's counters, and return the mistakes of each epoch."""
        has_penalty = self._options.decay.is_active
        is_separated = self._train_with_penalty() if has_penalty else self._train_without_penalty()

        if any(self._curve):
            # `mistake_free_visit_counts` counts the visits in the mistake-free epochs since the last mistake.
            self._state.mistake_counts[self._output] += sum(self._curve)
            self._state.mistake_free_visit_counts[self._output] = 0
        if is_separated:
            self._state.mistake_free_visit_counts[self._output] += self._context.n_visits
        return self._curve

    @property
    def _remaining_epochs(self) -> int:
        return self._options.max_epochs - len(self._curve)

    def _train_without_penalty(self) -> bool:
        """Run epochs until one has no mistake or progress stalls. Return whether the weights separate the classes.

        After a stall, training ends if the margin is provably negligible. Otherwise it switches to the active set or,
        if the visits cannot be reordered, continues with full epochs.
        """
        context = self._context
        min_epochs_per_call = max(1, _MIN_VISITS_PER_CALL // context.n_visits)
        max_epochs_per_call = max(1, _MAX_ENTRIES_PER_CALL // (len(context.rows.values) + context.n_visits))

        epoch_mistakes = self._run_full_epochs(context.visits, min_epochs_per_call)
        if epoch_mistakes[-1] == 0 or self._remaining_epochs == 0:
            return epoch_mistakes[-1] == 0

        # `margin_bound` measures the changes of this array, in place, between calls of `tighten`.
        margin_bound = MarginBound(self._output_state.weights)
        # A small dataset, whose epochs are cheap, is allowed more of them.
        max_iter_no_change = self._options.max_iter_no_change + min_epochs_per_call - 1
        n_iter_no_change = 0
        mistakes_at_last_progress = min(epoch_mistakes)
        while True:
            # Threads contend for the GIL between calls, so one call runs all the epochs that must precede a stall.
            epoch_count = int(min(max(max_iter_no_change - n_iter_no_change, min_epochs_per_call), max_epochs_per_call))
            epoch_mistakes = self._run_full_epochs(context.visits, epoch_count)
            if epoch_mistakes[-1] == 0 or self._remaining_epochs == 0:
                return epoch_mistakes[-1] == 0

            for mistake_count in epoch_mistakes:
                can_progress = mistakes_at_last_progress > _MIN_PROGRESS_MISTAKE_FRACTION * context.n_visits
                if can_progress and mistake_count < _PROGRESS_RATIO * mistakes_at_last_progress:
                    mistakes_at_last_progress = mistake_count
                    n_iter_no_change = 0
                else:
                    n_iter_no_change += 1

            is_margin_negligible = margin_bound.tighten(sum(epoch_mistakes)) <= context.margin_threshold
            if n_iter_no_change >= max_iter_no_change:
                if is_margin_negligible:
                    return False
                if self._options.can_reorder:
                    return self._try_active_set_from_average(margin_bound)

    def _train_with_penalty(self) -> bool:
        """Run epochs with weight decay until progress stalls. Return whether the final weights separate the classes.

        A penalty keeps the weights bounded, so their changes give no bound on the margin.

        With an L1 penalty, the model is the last iterate, which oscillates widely if the classes overlap. So a stalled
        output continues until an epoch ends on a low training error: the lowest so far in the first stalled epoch, one
        of the two lowest in the next, and so on.
        """
        options = self._options
        can_stop_early = options.max_iter_no_change < math.inf
        should_select_iterate = options.decay.l1_step > 0 and can_stop_early
        n_iter_no_change = 0
        mistakes_at_last_progress = math.inf
        errors: list[float] = []  # the training error after each epoch; infinite where it was not computed
        while True:
            visits = self._rotate_visits() if should_select_iterate and options.can_reorder else self._context.visits
            (mistake_count,) = self._run_full_epochs(visits, max_epochs=1)
            # Apply, in place, the decay steps that this output's weights skipped during the epoch.
            apply_pending_decay(self._state, options.decay, slice(self._output, self._output + 1))
            is_last_epoch = self._remaining_epochs == 0

            if mistake_count < _PROGRESS_RATIO * mistakes_at_last_progress:
                mistakes_at_last_progress = mistake_count
                n_iter_no_change = 0
            else:
                n_iter_no_change += 1

            # The weights decay during an epoch, so one without mistakes does not show that its final weights separate.
            needs_error = mistake_count == 0 or (should_select_iterate and not is_last_epoch)
            error = self._compute_training_error() if needs_error else math.inf
            errors.append(error)
            is_separated = mistake_count == 0 and error == 0
            if is_last_epoch or (is_separated and can_stop_early):
                return is_separated

            epochs_since_stall = n_iter_no_change - options.max_iter_no_change  # negative before a stall
            error_rank = sum(other < error for other in errors) if should_select_iterate else 0
            if error_rank <= epochs_since_stall:
                return is_separated

    def _rotate_visits(self) -> VisitSequence:
        """Return the visits, cyclically shifted by an offset that is different in each epoch.

        Otherwise every epoch could end on the same mistake, whose update would dominate each iterate that is compared.
        """
        visits = self._context.visits
        shift = int(len(self._curve) * _GOLDEN_RATIO_CONJUGATE * self._context.n_visits)
        if shift == 0:
            return visits
        return VisitSequence._make(np.roll(array, shift) for array in visits)

    def _compute_training_error(self) -> float:
        """Return the total step size of the visits that the current weights misclassify, without changing them."""
        visits = self._context.visits
        zero_step_visits = visits._replace(step_sizes=np.zeros(self._context.n_visits))
        _, is_mistake = self._run_plain_epochs(zero_step_visits, max_epochs=1, weights=self._output_state.weights)
        return float(visits.step_sizes[is_mistake].sum())

    def _try_active_set_from_average(self, margin_bound: MarginBound) -> bool:
        """Train a copy of the averaged weights on the active set. If it separates the classes, keep it and return True.

        The average is the starting point because it generalises better than the last iterate.
        """
        weights = self._output_state.weights
        average_offset = self._output_state.average_offset
        visit_count = self._state.visit_counts[self._output]
        trial_weights = weights - average_offset / visit_count

        # Measure further changes on the copy, and keep the bound found so far.
        margin_bound.track_weights(trial_weights)
        is_separated = self._run_active_set_epochs(trial_weights, margin_bound)
        if is_separated:
            # The average is `weights - average_offset / visit_count`, and this leaves it unchanged.
            average_offset += (trial_weights - weights) * visit_count
            weights[:] = trial_weights
        return is_separated

    def _run_active_set_epochs(self, weights: Floats, margin_bound: MarginBound) -> bool:
        """Train `weights` in place, mostly on the active set. Return whether they separate the classes.

        The *active set* holds every visit that has been a mistake in one of this method's full epochs. After each full
        epoch, it is repeated until it has no mistake. That finds a small margin far sooner than full epochs do, but
        would bias the average, so none is kept. Training fails if the budget is spent or the margin is negligible.
        """
        context = self._context
        is_active = np.zeros(context.n_visits, dtype=bool)
        max_visits_per_call = _ACTIVE_SET_BUDGET_ENTRIES // (
            context.row_statistics.nonzero_count + _VISIT_OVERHEAD_ENTRIES
        )
        # The budget in visits: the fixed one, or half of the visits so far if that is more.
        remaining_visits = max(max_visits_per_call, len(self._curve) * context.n_visits // 2)

        while self._remaining_epochs > 0:
            epoch_mistakes, is_mistake = self._run_plain_epochs(context.visits, max_epochs=1, weights=weights)
            self._record_epochs(epoch_mistakes)
            if epoch_mistakes[-1] == 0:
                return True

            is_active |= is_mistake
            active_visits = VisitSequence._make(array[is_active] for array in context.visits)
            active_count = len(active_visits.row_indices)
            visits_per_call = min(_MIN_VISITS_PER_CALL, max_visits_per_call)
            while True:
                margin_bound.track_weights(weights)
                epoch_mistakes, _ = self._run_plain_epochs(active_visits, visits_per_call // active_count + 1, weights)
                remaining_visits -= len(epoch_mistakes) * active_count
                if epoch_mistakes[-1] == 0:
                    break
                if remaining_visits < 0 or margin_bound.tighten(sum(epoch_mistakes)) <= context.margin_threshold:
                    return False
                # The mean update over a longer run gives a tighter bound on the margin.
                visits_per_call = min(visits_per_call * 3 // 2, max_visits_per_call)
        return False

    def _run_full_epochs(self, visits: VisitSequence, max_epochs: int) -> list[int]:
        """Train the output for up to `max_epochs` epochs, with averaging and decay. Return the mistakes of each."""
        epoch_count = min(max_epochs, self._remaining_epochs)
        visit_count = int(self._state.visit_counts[self._output])
        epoch_mistakes, _ = self._train_epochs(
            visits, epoch_count, self._output_state, visit_count, self._context.decay_table
        )
        self._state.visit_counts[self._output] += len(epoch_mistakes) * self._context.n_visits
        self._record_epochs(epoch_mistakes)
        return epoch_mistakes

    def _run_plain_epochs(self, visits: VisitSequence, max_epochs: int, weights: Floats) -> tuple[list[int], Mask]:
        """As `_train_epochs`, on `weights` alone: no averaging, no decay, and no change to any counter."""
        # An empty `average_offset` disables averaging, and `cumulative_penalty` is read only with a `decay_table`.
        empty = weights[:0]
        state = OutputState(weights, average_offset=empty, cumulative_penalty=empty)
        return self._train_epochs(visits, max_epochs, state, previous_visit_count=0, decay_table=None)

    def _train_epochs(
        self,
        visits: VisitSequence,
        max_epochs: int,
        state: OutputState,
        previous_visit_count: int,
        decay_table: DecayTable | None,
    ) -> tuple[list[int], Mask]:
        """Run up to `max_epochs` epochs. Return the mistakes of each, and which visits were a mistake in any.

        It updates `state` in place, and stops after an epoch without a mistake. `previous_visit_count` is the number of
        visits that `state` has had in earlier epochs, which the average and the decay depend on. `decay_table` is None
        for no penalty. Raise ValueError if a score overflows.
        """
        raise_if_cancelled()
        epoch_mistakes = np.empty(max_epochs, dtype=np.int64)
        is_mistake = np.zeros(len(visits.row_indices), dtype=bool)
        epoch_count = run_epochs(
            self._problem, visits, state, previous_visit_count, decay_table, epoch_mistakes, is_mistake
        )
        if epoch_count == 0:  # Compiled code returns 0 epochs to signal an infinite or NaN score.
            raise ValueError(OVERFLOW_MESSAGE)
        return epoch_mistakes[:epoch_count].tolist(), is_mistake

    def _record_epochs(self, epoch_mistakes: list[int]) -> None:
        """Append full epochs to the learning curve, and report them."""
        self._curve += epoch_mistakes
        self._context.report_progress(len(epoch_mistakes), f"{epoch_mistakes[-1]} mistakes")
