"""Crossover: from cvxopt's interior point, which never touches a bound, to multipliers β that lie exactly on theirs.

cvxopt's variables x are the step from the current β, divided by `step_scale`. Each bound has a slack s and a dual
variable z, in arrays that list all the upper bounds and then all the lower bounds. At the optimum s·z = 0. A bound
counts as active if z > curvature·s, which is the primal-dual indicator of El-Bakry, Tapia and Zhang (1994).
`curvature[k]` is about the Hessian's diagonal entry: the change in scaled gradient entry k per unit of x[k].

cvxopt ends with both s and z positive, so rounding leaves an error in the gradient. At an active bound, β moves by s
onto the bound, which changes its gradient by curvature·s. At an inactive one, z is dropped, and the gradient differs
from its optimal value by z. The indicator chooses the smaller of these two errors.

The gradients are divided by the problem's `violation_scale`, so the errors are comparable with its `target_tol`, the
relative KKT violation to reach. `has_cvxopt_succeeded` records that some call returned a usable point. Auxiliary
variables are the steps in the weight vector w, which a QP of a linear or low-rank kernel appends to x.
"""

import math
from typing import NamedTuple

from ..._numba.jit import jit, jit_subroutine
from ..._utils.tolerances import SUMMATION_RTOL, ZERO_RTOL
from ..._utils.typing import Floats
from ..state import DualVariables
from .cvxopt_adapter import InteriorPointResult, PrimalDualPoint
from .kkt_system import ScaledProblems

# The mean s·z above which cvxopt counts as having failed.
MAX_SUCCESSFUL_GAP = 1e-6
# The KKT violation that crossover is expected to leave, as a multiple of its largest error in a single gradient entry.
_VIOLATION_PER_ERROR = 3


class CrossoverOutput(NamedTuple):
    """The arrays that crossover writes. Each has an entry per multiplier, and `x` also one per auxiliary variable."""

    beta: Floats  # the new multipliers
    x: Floats  # the point from which they were rounded
    bound_dual: Floats  # z of the bound that is more likely to be active
    workspace: Floats


@jit
def run_crossover(
    problems: ScaledProblems, distance_to_bound: Floats, result: InteriorPointResult, output: CrossoverOutput
) -> tuple[bool, int]:
    """Round cvxopt's `result` to the bounds, write it to `output`, and update each `has_cvxopt_succeeded`.

    `distance_to_bound` is each bound's slack at x = 0. A problem's result is rejected, and its β kept, if it would
    increase the objective.

    Return whether every result was accepted, and the number of multipliers in those accepted problems that are not
    expected to meet their `target_tol`.
    """
    # Problem k has the multipliers `offsets[k]:offsets[k + 1]`. Their `objective_terms` sum to its objective.
    variables, offsets, states, step_scales, _ = problems
    beta = variables.beta
    slack = result.slack
    objective_terms = result.objective_terms
    new_beta = output.beta
    new_x = output.x
    n_auxiliary = len(new_x) - len(beta)  # It is 0 unless there is only one problem.

    is_all_accepted = True
    n_inaccurate = 0
    for problem in range(len(states)):
        step_scale = step_scales[problem]
        start = offsets[problem]
        stop = offsets[problem + 1]

        # The objective is 0 at x = 0, so its value is the increase. An allowance for round-off is deducted.
        objective_increase = 0.0
        for k in range(start, stop):
            objective_increase += objective_terms[k] - ZERO_RTOL * (abs(beta[k]) / step_scale + 1)
            new_beta[k] = beta[k]
        # If β was already optimal, cvxopt's point is worse by up to its duality gap, which is not a failure of cvxopt.
        if start < stop and objective_increase <= MAX_SUCCESSFUL_GAP * (stop - start):
            states[problem].has_cvxopt_succeeded = True
        if not objective_increase <= 0:  # This form also rejects NaN.
            is_all_accepted = False
            for k in range(start, stop + n_auxiliary):
                new_x[k] = 0
            continue

        # Use the undamped Newton step, unless it is inaccurate and the last iterate is at least as good.
        max_error = states[problem].target_tol / _VIOLATION_PER_ERROR
        point = result.full_step
        error = _round_to_bounds(problems, problem, point, slack, distance_to_bound, output)
        if error > max_error:
            iterate_error = _round_to_bounds(problems, problem, result.last_iterate, slack, distance_to_bound, output)
            if iterate_error <= error:
                point = result.last_iterate
            error = _round_to_bounds(problems, problem, point, slack, distance_to_bound, output)
        if error > max_error:
            n_inaccurate += stop - start

        for k in range(start, stop + n_auxiliary):
            new_x[k] = point.x[k]
        for constraint in range(2):
            restore_sum(variables, start, stop, constraint, output.bound_dual, output.workspace, new_beta)
    return is_all_accepted, n_inaccurate


@jit_subroutine
def _round_to_bounds(
    problems: ScaledProblems,
    problem: int,
    point: PrimalDualPoint,
    slack: Floats,
    distance_to_bound: Floats,
    output: CrossoverOutput,
) -> float:
    """Write one problem's `output.beta` and `output.bound_dual` at `point`, with each active bound met exactly.

    `slack` is s at cvxopt's last iterate, and `distance_to_bound` is s at x = 0. Return the largest error that the
    rounding leaves in a gradient entry, relative to the problem's `violation_scale`.
    """
    lower, upper, beta, _, _, _ = problems.variables
    x, bound_dual = point
    curvature = problems.curvature
    step_scale = problems.step_scales[problem]

    max_error = 0.0
    for k in range(problems.offsets[problem], problems.offsets[problem + 1]):
        # Only the bound with the smaller s/|z| can be active.
        lower_bound_index = k + len(beta)
        if slack[lower_bound_index] * abs(bound_dual[k]) < slack[k] * abs(bound_dual[lower_bound_index]):
            bound_index = lower_bound_index
            bound_value = lower[k]
            distance = distance_to_bound[bound_index] + x[k]
        else:
            bound_index = k
            bound_value = upper[k]
            distance = distance_to_bound[bound_index] - x[k]
        dual = bound_dual[bound_index]
        output.bound_dual[k] = dual

        # In a narrow box every s is small, so the indicator uses at least the reciprocal of the box's scaled width.
        indicator_scale = max(curvature[k], step_scale / (upper[k] - lower[k]))
        if dual > indicator_scale * min(slack[bound_index], distance):
            output.beta[k] = bound_value
            error = curvature[k] * abs(distance)
        else:
            output.beta[k] = min(max(beta[k] + step_scale * x[k], lower[k]), upper[k])
            error = dual
        max_error = max(max_error, error, -dual)  # An undamped step can make z negative, which is an error too.
    return max_error


@jit_subroutine
def restore_sum(
    variables: DualVariables,
    start: int,
    stop: int,
    constraint: int,
    bound_dual: Floats,
    weights: Floats,
    new_beta: Floats,
) -> None:
    """Adjust `new_beta[start:stop]` in place, so that one equality constraint has the same sum as in `variables.beta`.

    The multipliers concerned are those whose `constraint_index` is `constraint`. The surplus is taken from the free
    ones, roughly in proportion to their size. If none is free, the one with the smallest `bound_dual` leaves its bound.
    `weights` is workspace.
    """
    lower, upper, beta, _, _, constraint_index = variables
    surplus = 0.0
    l1_norm = 0.0
    for k in range(start, stop):
        if constraint_index[k] == constraint:
            surplus += new_beta[k] - beta[k]
            l1_norm += abs(new_beta[k])

    while surplus:
        # A multiplier's weight is the largest part of the surplus that it may absorb in this pass.
        total_weight = 0.0
        min_dual_index = -1  # among the multipliers that can move in the required direction
        for k in range(start, stop):
            distance_to_bound = 0.0
            if constraint_index[k] == constraint:
                distance_to_bound = new_beta[k] - lower[k] if surplus > 0 else upper[k] - new_beta[k]
            is_free = lower[k] < new_beta[k] < upper[k]
            weights[k] = min(distance_to_bound, abs(new_beta[k]) + abs(surplus)) if is_free else 0.0
            total_weight += weights[k]
            if distance_to_bound > 0 and (min_dual_index < 0 or bound_dual[k] < bound_dual[min_dual_index]):
                min_dual_index = k

        if not total_weight:
            # A surplus within the round-off of the sum does not justify moving a multiplier off its bound.
            if min_dual_index < 0 or not abs(surplus) > SUMMATION_RTOL * l1_norm:
                return
            total_weight = upper[min_dual_index] - lower[min_dual_index]
            weights[min_dual_index] = total_weight

        for k in range(start, stop):
            new_beta[k] = min(max(new_beta[k] - surplus * (weights[k] / total_weight), lower[k]), upper[k])
        surplus = math.copysign(max(abs(surplus) - total_weight, 0.0), surplus)
