"""A bracketing line search for a step size that satisfies the Wolfe conditions, on a convex objective.

An `Iterate` holds `parameters`, the objective's `value` there, and the `gradient` of all but its L1 term.
"""

import math
from typing import NamedTuple

import numpy as np

from ..._utils.typing import Floats
from .objective import Iterate, Objective

# A directional derivative below this fraction of the objective may be round-off.
SLOPE_RTOL = 1e-18
# An increase of the objective below this fraction of its value may be round-off.
_VALUE_RTOL = 1e-10
# The constants c₁ (sufficient decrease) and c₂ (curvature) of the Wolfe conditions.
_WOLFE_C1 = 1e-4
_WOLFE_C2 = 0.9
# The maximum number of evaluations of the objective in one search.
_MAX_TRIALS = 60
# A step size that is too short grows by at most this factor.
_EXPANSION_FACTOR = 4
# A step size that is too long is replaced by one at least this fraction into the bracket.
_MIN_BRACKET_FRACTION = 1e-3
# The upper bound on the step size that is suggested for the next search.
_MAX_INITIAL_STEP_SIZE = 1.5


class LineSearchResult(NamedTuple):
    iterate: Iterate  # the accepted iterate, or else the best one found; the very object `start` if there is none
    initial_slope: float  # the directional derivative at `start`
    next_step_size: float  # the suggested first trial for the next search


def search_step_size(
    objective: Objective, start: Iterate, direction: Floats, step_size: float, max_step_size: float
) -> LineSearchResult:
    """Search along `start.parameters + step_size * direction`, beginning with the given `step_size`.

    A trial at exactly `max_step_size` needs only sufficient decrease. In the directional derivatives, the L1 term is
    replaced by its secant from step size 0 to 1, which is an upper bound on it there.
    """
    l1_slope = objective.penalty.compute_l1_change(start.parameters, direction)
    initial_slope = float(np.vdot(start.gradient, direction)) + l1_slope
    if not initial_slope < 0:  # not a descent direction, or NaN
        return LineSearchResult(start, initial_slope, next_step_size=1.0)

    best = start
    lower = 0.0  # the longest step size known to be too short
    upper = math.inf  # the shortest step size known to be too long
    for _ in range(_MAX_TRIALS):
        step = direction if step_size == 1 else step_size * direction
        trial = objective.evaluate(start.parameters + step)
        # The ratio is 1 at the start, 0 at the minimum along the direction, and negative beyond it.
        slope_ratio = (np.vdot(trial.gradient, direction) + l1_slope) / initial_slope
        value_change = trial.value - start.value

        is_nonincreasing = value_change <= _VALUE_RTOL * start.value
        if is_nonincreasing and -initial_slope < SLOPE_RTOL * start.value:
            # The slopes are too small to guide the search.
            return LineSearchResult(trial, initial_slope, next_step_size=1.0)

        # Where round-off hides the decrease in the values, the slope is evidence of it, by convexity.
        has_decreased = (
            value_change <= _WOLFE_C1 * step_size * initial_slope
            or slope_ratio >= 0
            or (is_nonincreasing and slope_ratio > -_WOLFE_C2)
        )
        if has_decreased and (slope_ratio <= _WOLFE_C2 or step_size == max_step_size):
            next_step_size = min(_estimate_next_step_size(step_size, slope_ratio), max_step_size)
            return LineSearchResult(trial, initial_slope, next_step_size)

        if has_decreased:
            best = trial
            lower = step_size
            step_size = min(_EXPANSION_FACTOR * step_size, (lower + upper) / 2)
        else:
            upper = step_size
            step_size = _interpolate_step_size(lower, upper, slope_ratio)
    return LineSearchResult(best, initial_slope, next_step_size=1.0)


def _estimate_next_step_size(step_size: float, slope_ratio: float) -> float:
    """Return the secant estimate of the optimal step size in this search, clipped to [1, `_MAX_INITIAL_STEP_SIZE`].

    `slope_ratio` is the slope at `step_size` divided by the slope at 0. Far from the optimum, Newton steps are too
    short by a similar factor in consecutive iterations, so this is a good first trial for the next search.
    """
    optimal_step_size = step_size / max(1 - slope_ratio, 0.1)
    return min(max(optimal_step_size, 1.0), _MAX_INITIAL_STEP_SIZE)


def _interpolate_step_size(lower: float, upper: float, slope_ratio: float) -> float:
    """Return the next trial in the first half of the bracket (lower, upper).

    If `lower` is 0, it is the secant estimate of where the slope vanishes, from `slope_ratio`: the slope at `upper`
    divided by the slope at 0. Otherwise it is the midpoint.
    """
    fraction = 0.5 if lower > 0 else 1 / (1 - slope_ratio)
    # The comparison is false for NaN, which follows an overflow.
    fraction = min(fraction, 0.5) if fraction > _MIN_BRACKET_FRACTION else _MIN_BRACKET_FRACTION
    return lower + (upper - lower) * fraction
