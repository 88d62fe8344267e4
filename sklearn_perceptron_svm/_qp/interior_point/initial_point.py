"""The vectors of cvxopt's QP, and a warm start for its interior-point method.

The QP is for the scaled step x from the current multipliers β, so the method starts at x = 0. Each bound has a slack
s > 0 and a dual variable z > 0. At β, one of the two is usually 0, and an interior-point method cannot start from
there. They are therefore raised until s·z ≥ μ, as in Gondzio's warm start (1998). μ is half the product of the
distances that a multiplier and its gradient are expected to move.

x is the step in β divided by the problem's `step_scale`. `curvature[k]` is about the Hessian's diagonal entry: the
change in scaled gradient entry k per unit of x[k]. Auxiliary variables are the steps in the weight vector w, which a QP
of a linear or low-rank kernel appends to x.

Fields of the state records:

- `violation`: the KKT violation, in the units of the gradient.
- `violation_scale`: the divisor that makes it relative. The QP's gradients are divided by it too.
- `intercept`: the Lagrange multiplier of each equality constraint.
- `target_tol`: the relative KKT violation that the solver tries to reach, which is at most the caller's `tol`.
- `n_stalls`: the number of consecutive outer iterations that stalled, usually because the presolve stopped above its
  tolerance.
- `is_smoothed`: whether the presolve minimised a smoothed hinge loss, which leaves too many multipliers free.
"""

from typing import NamedTuple, Self

import numpy as np

from ..._numba.jit import get_index_range, jit, jit_subroutine
from ..._utils.typing import Floats
from .kkt_system import ScaledProblems

# A multiplier is expected to move far enough to change its own gradient by this multiple of the KKT violation.
PRIMAL_STEP_FACTOR = 5
# A gradient, and so a bound's dual variable, is expected to change by this multiple of the KKT violation.
_DUAL_STEP_FACTOR = 0.1
# The smallest KKT violation, relative to `violation_scale`, that the warm start assumes.
_MIN_VIOLATION = 1e-6


class InitialPoint(NamedTuple):
    """The vectors of "minimise ½xᵀPx + qᵀx subject to Ax = 0 and Gx + s = h", and the initial s and z.

    The last three have shape (2 · n_multipliers,): all the upper bounds, and then all the lower bounds.
    """

    linear_term: Floats  # q, which is 0 for auxiliary variables
    distance_to_bound: Floats  # h
    slack: Floats  # s
    bound_dual: Floats  # z

    @classmethod
    def allocate(cls, n_multipliers: int, n_variables: int) -> Self:
        """Return arrays for `fill_initial_point`. `n_variables` counts the multipliers and any auxiliary variables."""
        distance_to_bound, slack, bound_dual = np.empty((3, 2 * n_multipliers))
        return cls(np.zeros(n_variables), distance_to_bound, slack, bound_dual)


@jit
def fill_initial_point(problems: ScaledProblems, kernel_scale: float, mu_factor: float, out: InitialPoint) -> float:
    """Write the QP's vectors and its warm start to `out`, and return the mean s·z at which cvxopt should first stop.

    `kernel_scale` is a typical diagonal entry of the kernel matrix. `mu_factor` multiplies μ, so a larger one starts
    further from the bounds.
    """
    variables, offsets, states, step_scales, _ = problems
    lower, upper, beta, neg_gradient, _, constraint_index = variables
    n_multipliers = len(beta)
    violation = _find_max_violation(problems)

    target_gap = np.inf
    for problem in range(len(states)):
        start = offsets[problem]
        stop = offsets[problem + 1]
        if start == stop:
            continue
        state = states[problem]
        step_scale = step_scales[problem]
        target_gap = min(target_gap, _choose_target_gap(state.target_tol, stop - start, violation))
        max_primal_step, dual_step = _estimate_steps(problems, problem, kernel_scale, mu_factor, violation)

        for k in range(start, stop):
            intercept = state.intercept[np.int64(constraint_index[k])]
            # A positive value drives the multiplier towards its upper bound, and a negative one towards its lower.
            neg_reduced_gradient = (neg_gradient[k] - intercept) / state.violation_scale
            out.linear_term[k] = -neg_reduced_gradient

            lower_bound_index = n_multipliers + k
            out.distance_to_bound[k] = (upper[k] - beta[k]) / step_scale
            out.distance_to_bound[lower_bound_index] = (beta[k] - lower[k]) / step_scale

            half_width = (upper[k] - lower[k]) / step_scale / 2
            primal_step = min(max_primal_step, half_width)
            _initialize_bound(out, k, max(neg_reduced_gradient, 0.0), primal_step, dual_step)
            _initialize_bound(out, lower_bound_index, max(-neg_reduced_gradient, 0.0), primal_step, dual_step)
    return target_gap


@jit_subroutine
def _find_max_violation(problems: ScaledProblems) -> float:
    """Return the largest relative KKT violation of the problems that have multipliers in this QP.

    All of them use it for their μ. They share cvxopt's step length, which one poorly centred problem would shorten.
    """
    offsets = problems.offsets
    states = problems.states
    violation = _MIN_VIOLATION
    for problem in range(len(states)):
        if offsets[problem] < offsets[problem + 1]:
            violation = max(violation, states[problem].violation / states[problem].violation_scale)
    return violation


@jit_subroutine
def _choose_target_gap(target_tol: float, n_multipliers: int, violation: float) -> float:
    """Return the mean s·z at which cvxopt's result is first examined.

    The first term is an empirical fraction of `target_tol`. It falls with `n_multipliers`, since a larger problem has
    more bounds that are hard to classify as active or inactive. The second term lies well below the initial s·z, which
    grows with `violation`², so that cvxopt takes at least one step.
    """
    return min(target_tol * max(5 / n_multipliers**2, 1e-4), _DUAL_STEP_FACTOR * violation**2 / 100)


@jit_subroutine
def _estimate_steps(
    problems: ScaledProblems, problem: int, kernel_scale: float, mu_factor: float, violation: float
) -> tuple[float, float]:
    """Return how far one problem's x, and how far its dual variables, are expected to move, in the QP's units."""
    state = problems.states[problem]
    max_curvature = 0.0
    for k in get_index_range(problems.offsets, problem):
        max_curvature = max(max_curvature, problems.curvature[k])
    primal_step = PRIMAL_STEP_FACTOR * violation / max_curvature
    dual_step = mu_factor * _DUAL_STEP_FACTOR * violation

    # After a stall, or directly after a presolve on a smoothed loss, a small violation does not imply that β is near
    # the optimum. The expected step is then as large as the multipliers themselves.
    if state.n_stalls or (state.is_smoothed and not state.n_outer_iterations):
        # The lower limit is a multiplier that changes its own gradient by `violation_scale`.
        max_multiplier = state.violation_scale / kernel_scale
        for k in get_index_range(problems.offsets, problem):
            max_multiplier = max(max_multiplier, abs(problems.variables.beta[k]))
        primal_step = max_multiplier / problems.step_scales[problem]
        dual_step = mu_factor * violation
    return primal_step, dual_step


@jit_subroutine
def _initialize_bound(
    out: InitialPoint, bound_index: int, dual_estimate: float, primal_step: float, dual_step: float
) -> None:
    """Set one bound's s and z so that s·z ≥ μ, changing them little from their values at x = 0.

    Those are the distance to the bound for s. For z, they are `dual_estimate`, the component of the negative gradient
    towards the bound, if the bound is within `primal_step`, and otherwise 0.
    """
    mu = primal_step * dual_step / 2
    distance = out.distance_to_bound[bound_index]
    slack = max(distance, mu / max(dual_estimate, dual_step))
    out.slack[bound_index] = slack
    out.bound_dual[bound_index] = max(dual_estimate if distance < primal_step else 0.0, mu / slack)
