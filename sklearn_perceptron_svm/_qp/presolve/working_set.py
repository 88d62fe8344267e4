"""The selection of variables: the active set for shrinking, SMO's working set, and cvxopt's candidate set.

The dual has variables lower ≤ β ≤ upper, the negative gradient g, and one or two equality constraints, each of which
fixes the sum of its variables. The up set of a constraint holds its variables with β < upper, and the low set those
with β > lower. A variable in both is free. g_max is the largest g in the up set, g_min is the smallest in the low set,
and g_max − g_min is the KKT violation. The constraint's intercept lies between them.

Problem k has the variables `offsets[k]:offsets[k + 1]` and the record `states[k]`, with these current fields:

- `g_max`, `g_min`, `intercept`: one for each constraint. `violation` is the largest g_max − g_min.
- `violation_scale`: the typical size of g, by which a KKT violation is divided to make it relative.
- `target_tol`: the relative KKT violation that the solver tries to reach, which is at most the caller's `tol`.
- `n_free`: the number of free variables, those with lower < β < upper.
- `n_smo_steps`: the number of SMO steps in the current presolve. It seeds the quasirandom selection.
- `n_stalls`: the number of consecutive outer iterations that stalled, usually because the presolve stopped above its
  tolerance.
- `is_degenerate`: whether far more variables are near the margin than are free.
"""

from typing import NamedTuple

import numpy as np

from ..._numba.jit import get_index_range, jit, jit_subroutine
from ..._utils.tolerances import ZERO_RTOL
from ..._utils.typing import Floats, Ints, Mask
from ..cost_model import MAX_DEGENERATE_CANDIDATES, choose_subproblem_size
from ..state import DualVariables, State, States

# The limit on the variables in a working set. A working set that would cover half of its problem is extended to the
# whole problem, and can then have up to twice this many variables.
MAX_WORKING_SET_SIZE = 2400
# Shrinking is worthwhile only if it removes more variables than this.
MIN_SHRUNK_VARIABLES = 500
# A problem with at most this many variables is always its working set.
_SMALL_PROBLEM_SIZE = 600
# The limit on the variables that enter a working set in addition to the free ones.
_MAX_ENTERING = 600
# Their number is also limited to the size of the problem divided by this.
_ENTERING_DIVISOR = 8
# With fewer free variables than this, the entering variables are a subsample of the violators, not the largest ones.
_MIN_FREE_FOR_GREEDY_SELECTION = 400
# A variable at a bound can enter a working set if its g is within this many KKT violations of the intercept.
_WORKING_SET_VIOLATION_FACTOR = 0.5
# The same for cvxopt's candidate set.
_CANDIDATE_VIOLATION_FACTOR = 3.0
# The limit on the bisection steps in the search for a score threshold.
_MAX_BISECTIONS = 16


class _EnteringRule(NamedTuple):
    """Specifies which variables enter a set in addition to those already selected.

    A variable is eligible if it violates the KKT conditions, or if its g lies within
    `violation_factor * violation + band_offset` of the intercept.
    """

    n_constraints: int  # the number of equality constraints
    quota: int  # about how many variables enter from the up set of each constraint, and as many from its low set
    violation_factor: float
    band_offset: float  # in the units of g
    tie_fraction: float  # Scores above this fraction of the largest possible one are tied, and are subsampled.


@jit
def mark_active_variables(
    variables: DualVariables, offsets: Ints, states: States, is_running: Mask, is_active: Mask
) -> tuple[int, int]:
    """Mark in `is_active` the variables that an SMO step could move, which is libsvm's criterion for shrinking.

    Return the numbers of active and of inactive variables, summed over the problems in `is_running`.
    """
    lower, upper, beta, neg_gradient, _, constraint_index = variables
    n_active = 0
    n_inactive = 0
    for problem in range(len(states)):
        if not is_running[problem]:
            continue
        g_maxima = states[problem].g_max
        g_minima = states[problem].g_min

        # The loop is branch-free, and selects instead of indexing by constraint, so that it vectorises.
        for k in get_index_range(offsets, problem):
            g_max = g_maxima[1] if constraint_index[k] else g_maxima[0]
            g_min = g_minima[1] if constraint_index[k] else g_minima[0]
            in_up_set = beta[k] < upper[k]
            in_low_set = beta[k] > lower[k]
            can_move = (in_up_set & (neg_gradient[k] >= g_min)) | (in_low_set & (neg_gradient[k] <= g_max))
            is_active[k] = can_move
            n_active += can_move
            n_inactive += not can_move
    return n_active, n_inactive


def select_working_sets(
    variables: DualVariables, offsets: Ints, states: States, is_running: Mask, n_constraints: int
) -> Mask:
    """Return a mask of shape (n_variables,) that holds SMO's next working set for each problem in `is_running`.

    A working set has the free variables, as many as fit, and KKT violators from both the up set and the low set.
    """
    is_selected = np.zeros(len(variables.beta), dtype=bool)
    scores = np.empty(len(is_selected))
    _mark_working_sets(variables, offsets, states, is_running, n_constraints, scores, is_selected)
    return is_selected


def select_candidates(
    variables: DualVariables, offsets: Ints, states: States, is_pending: Mask, n_constraints: int
) -> Mask:
    """Return a mask of shape (n_variables,) that holds cvxopt's candidate set for each problem in `is_pending`.

    A candidate set has all the free variables, and those at a bound that violate or nearly violate the KKT conditions.
    """
    is_selected = np.zeros(len(variables.beta), dtype=bool)
    scores = np.empty(len(is_selected))
    _mark_candidates(variables, offsets, states, is_pending, n_constraints, scores, is_selected)
    return is_selected


@jit
def _mark_working_sets(
    variables: DualVariables,
    offsets: Ints,
    states: States,
    is_running: Mask,
    n_constraints: int,
    scores: Floats,
    is_selected: Mask,
) -> None:
    """Write the result of `select_working_sets` to `is_selected`. `scores` is a workspace of the same shape."""
    lower, upper, beta, neg_gradient, _, constraint_index = variables
    for problem in range(len(states)):
        if not is_running[problem]:
            continue
        state = states[problem]
        start = offsets[problem]
        stop = offsets[problem + 1]
        n_entering = min((stop - start) // _ENTERING_DIVISOR, _MAX_ENTERING)
        n_free_kept = min(state.n_free, MAX_WORKING_SET_SIZE - n_entering)

        # Select the whole problem if it is small, and otherwise begin with its free variables.
        is_whole_problem = stop - start <= max(2 * (n_free_kept + n_entering), _SMALL_PROBLEM_SIZE)
        for k in get_index_range(offsets, problem):
            is_selected[k] = is_whole_problem | ((lower[k] < beta[k]) & (beta[k] < upper[k]))
        if is_whole_problem:
            continue

        if n_free_kept < state.n_free:
            # Rank the free variables by |g − intercept| times a quasirandom factor. The largest deviations alone would
            # be those that the previous working set disturbed, and two working sets could alternate indefinitely.
            for k in range(start, stop):
                deviation = neg_gradient[k] - state.intercept[np.int64(constraint_index[k])]
                # The mask makes the score 0 for a variable that is not free.
                scores[k] = abs(deviation) * is_selected[k] * draw_quasirandom(k - start, state.n_smo_steps)
                is_selected[k] = False
            # The intercept is the midpoint of g_min and g_max, so no deviation exceeds half of the violation.
            max_score = state.violation / 2
            _mark_highest_scores(scores[start:stop], n_free_kept, max_score, max_score, is_selected[start:stop])

        # Early in the solve, the largest violators have similar rows of the kernel matrix, so moving a few of them
        # corrects the others. A subsample of the upper half of the score range makes more progress.
        tie_fraction = 0.5 if state.n_free < _MIN_FREE_FOR_GREEDY_SELECTION else 1.0
        rule = _EnteringRule(
            n_constraints=n_constraints,
            quota=n_entering // (2 * n_constraints),
            violation_factor=_WORKING_SET_VIOLATION_FACTOR,
            band_offset=0.0,
            tie_fraction=tie_fraction,
        )
        _mark_entering_variables(variables, start, stop, state, rule, scores, is_selected)


@jit
def _mark_candidates(
    variables: DualVariables,
    offsets: Ints,
    states: States,
    is_pending: Mask,
    n_constraints: int,
    scores: Floats,
    is_selected: Mask,
) -> None:
    """Write the result of `select_candidates` to `is_selected`. `scores` is a workspace of the same shape."""
    lower, upper, beta, _, _, _ = variables
    for problem in range(len(states)):
        if not is_pending[problem]:
            continue
        state = states[problem]
        for k in get_index_range(offsets, problem):
            is_selected[k] = (lower[k] < beta[k]) & (beta[k] < upper[k])

        # `choose_subproblem_size` counts the free variables too, and grows with `n_stalls`.
        n_entering = int(choose_subproblem_size(state.n_free, state.n_stalls)) - state.n_free
        if state.is_degenerate:
            # Too many bounded variables are near the margin to take them all, so only the worst violators enter.
            n_entering = min(n_entering, MAX_DEGENERATE_CANDIDATES)
        quota = n_entering // (2 * n_constraints)

        if state.n_stalls:
            # After a stall, the KKT violation no longer indicates which variables may leave their bounds. The band is
            # made wide, so that the quota decides.
            band_offset = state.violation_scale
        else:
            # The quota is made large, so that the band decides.
            quota += state.n_free
            band_offset = state.target_tol * state.violation_scale

        rule = _EnteringRule(
            n_constraints=n_constraints,
            quota=quota,
            violation_factor=_CANDIDATE_VIOLATION_FACTOR,
            band_offset=band_offset,
            tie_fraction=1.0,
        )
        _mark_entering_variables(variables, offsets[problem], offsets[problem + 1], state, rule, scores, is_selected)


@jit_subroutine
def _mark_entering_variables(
    variables: DualVariables,
    start: int,
    stop: int,
    state: State,
    rule: _EnteringRule,
    scores: Floats,
    is_selected: Mask,
) -> None:
    """Add to `is_selected` the variables of `start:stop` that `rule` admits, the largest KKT violators first.

    They are taken from both the up set and the low set of each constraint, because a step that preserves a sum must
    increase one variable and decrease another. `scores` is a workspace of shape (n_variables,).
    """
    lower, upper, beta, neg_gradient, _, constraint_index = variables
    for set_index in range(2 * rule.n_constraints):
        constraint = set_index // 2
        sign = 1 - 2 * (set_index % 2)  # 1 for the up set and −1 for the low set
        violation = state.g_max[constraint] - state.g_min[constraint]
        if violation == -np.inf:  # One of the sets is empty, so no step is feasible.
            continue

        # The score is sign·(g − intercept) + band_width, which is positive for an eligible variable.
        band_width = rule.violation_factor * abs(violation) + rule.band_offset
        score_offset = band_width - sign * state.intercept[constraint]
        max_score = band_width + violation / 2
        # An unsigned index removes numba's check for negative indices.
        for k in range(np.uint64(start), np.uint64(stop)):
            in_set = beta[k] < upper[k] if sign > 0 else beta[k] > lower[k]
            can_enter = in_set & (constraint_index[k] == constraint) & (not is_selected[k])
            scores[k] = sign * neg_gradient[k] + score_offset if can_enter else 0.0

        tie_score = rule.tie_fraction * max_score
        _mark_highest_scores(scores[start:stop], rule.quota, max_score, tie_score, is_selected[start:stop])


@jit_subroutine
def draw_quasirandom(index: int, seed: int) -> float:
    """Return element `index` of a low-discrepancy sequence in [0, 1), which differs for each `seed`.

    It is the fractional part of a multiple of an irrational number, built from (√5 − 1)/2 and √2 − 1. Such multiples
    are distributed more uniformly than random numbers.
    """
    multiple = (index + 1) * (0.618034 + seed * 0.414214)
    return float(multiple - np.floor(multiple))


@jit_subroutine
def _mark_highest_scores(scores: Floats, count: int, max_score: float, tie_score: float, is_selected: Mask) -> None:
    """Mark in `is_selected` about `count` of the highest positive `scores`, without sorting them.

    Scores above `tie_score` count as equal. If more than `count` scores exceed the threshold found, they are subsampled
    at regular intervals. The first score that reaches `max_score`, that of the maximal violator, is always marked.
    """
    threshold, n_above = _find_score_threshold(scores, count, tie_score)
    # `ZERO_RTOL` allows for round-off in the maximal violator's score.
    mandatory_score = max_score * (1 - ZERO_RTOL)

    # Systematic subsampling of `count` out of `n_above`: a score is marked each time the accumulator overflows.
    accumulator = 0
    for k in range(len(scores)):
        if scores[k] > threshold:
            accumulator += count
            if accumulator >= n_above:
                is_selected[k] = True
                accumulator -= n_above
            if scores[k] >= mandatory_score:
                is_selected[k] = True
                mandatory_score = np.inf


@jit_subroutine
def _find_score_threshold(scores: Floats, count: int, max_threshold: float) -> tuple[float, int]:
    """Bisect for the largest threshold in [0, `max_threshold`] that at least `count` of the `scores` exceed.

    Return it and the number of scores above it. It is 0 if at most `count` scores are positive.
    """
    low = 0.0
    high = max_threshold
    n_above_low = 0

    # The first two trials are the ends of the interval.
    trial = 0.0
    for iteration in range(_MAX_BISECTIONS):
        n_above_trial = 0
        for k in range(len(scores)):
            n_above_trial += scores[k] > trial  # branch-free, so that the loop vectorises

        if n_above_trial >= count or iteration == 0:
            low = trial
            n_above_low = n_above_trial
        else:
            high = trial
        if n_above_low <= count or low == high:
            break
        trial = high if iteration == 0 else (low + high) / 2
    return low, n_above_low
