"""The driver of cvxopt: warm start, interior-point iterations and crossover, with restarts after a failure.

Crossover rounds cvxopt's interior point to the bounds. Auxiliary variables are the steps in the weight vector w, which
a QP of a linear or low-rank kernel appends to cvxopt's variables x. For a multiplier, x is its step divided by the
problem's entry of `system.step_scales`, and `system.curvature` is about its diagonal entry of the scaled Hessian.
"""

from contextlib import suppress

import numpy as np

from ..._utils.typing import Floats
from ..state import DualVariables, States
from ..tolerances import PROGRESS_FACTOR
from .crossover import MAX_SUCCESSFUL_GAP, CrossoverOutput, run_crossover
from .cvxopt_adapter import InteriorPointSolver
from .initial_point import InitialPoint, fill_initial_point
from .kkt_system import KKTSystem, ScaledProblems

# For each attempt, the factor on the initial complementarity μ and on the target gap. A later attempt therefore starts
# further inside the box and stops earlier. It is needed if cvxopt cycles, or if round-off keeps it from the first
# target, as in a box that is 1e16 times as large as its multipliers.
_MU_FACTORS = (1.0, 1e4, 1e8)
# The largest number of cvxopt calls in one attempt. Each resumes from the last iterate of the one before.
_MAX_CALLS_PER_ATTEMPT = 8
# The overhead of one more outer iteration of the dual solver, in multipliers: it costs about as much as carrying this
# many multipliers of already accurate problems through further cvxopt iterations.
_OUTER_ITERATION_OVERHEAD = 2000


def solve_step_qp(
    system: KKTSystem, variables: DualVariables, states: States, kernel_scale: float
) -> tuple[Floats, Floats]:
    """Optimise some multipliers β of the SVM dual with cvxopt, while all the others stay fixed.

    With K their block of the kernel matrix and g the negative gradient at β, the QP for the step δ is

        minimise ½δᵀKδ − gᵀδ    subject to    lower − β ≤ δ ≤ upper − β,    Σδ = 0 in each equality constraint

    Several independent problems are solved together as one block-diagonal QP.

    Parameters
    ----------
    system : KKTSystem
        The scaling and the linear algebra of the QP. `system.offsets` divides the multipliers among the problems.
    variables : DualVariables of arrays of shape (n_multipliers,)
        β, g and the bounds. They are not modified.
    states : record array of shape (n_problems,)
        The tolerances and the current KKT violations. `has_cvxopt_run` and `has_cvxopt_succeeded` are updated.
    kernel_scale : float
        A typical diagonal entry of K, which sets the expected size of a multiplier.

    Returns
    -------
    beta : ndarray of shape (n_multipliers,)
        β + δ, exactly on each active bound. A problem on which cvxopt fails keeps its β.
    x : ndarray of shape (n_multipliers + system.n_auxiliary,)
        cvxopt's scaled variables, from which `beta` was rounded.
    """
    states["has_cvxopt_run"] |= system.offsets[:-1] < system.offsets[1:]

    n_multipliers = len(variables.beta)
    n_variables = n_multipliers + system.n_auxiliary
    problems = ScaledProblems(variables, system.offsets, states, system.step_scales, system.curvature)
    initial_point = InitialPoint.allocate(n_multipliers, n_variables)
    output = CrossoverOutput(
        beta=variables.beta.copy(),
        x=np.zeros(n_variables),
        bound_dual=np.empty(n_multipliers),  # the dual variable of each multiplier's more active bound
        workspace=np.empty(n_multipliers),
    )

    for mu_factor in _MU_FACTORS:
        # `fill_initial_point` overwrites `initial_point`, and returns the gap at which cvxopt should first stop.
        target_gap = mu_factor * fill_initial_point(problems, kernel_scale, mu_factor, initial_point)
        if _run_attempt(system, problems, initial_point, target_gap, output):
            break
    return output.beta, output.x


def _run_attempt(
    system: KKTSystem, problems: ScaledProblems, initial_point: InitialPoint, target_gap: float, output: CrossoverOutput
) -> bool:
    """Alternate cvxopt and crossover from `initial_point`, writing to `output`. Return whether that succeeded.

    A gap is the mean product of a bound's slack and its dual variable. `target_gap` is lowered while crossover is less
    accurate than the problems require. The attempt ends early if cvxopt stagnates or fails numerically.
    """
    solver = InteriorPointSolver(system, initial_point)
    # Further iterations also spend time on the problems that are already accurate. If those have too many multipliers,
    # it is cheaper to leave the inaccurate problems to the next outer iteration.
    max_inaccurate = max(len(output.beta) - _OUTER_ITERATION_OVERHEAD, 0)
    is_accepted = False

    with suppress(ArithmeticError):
        for _ in range(_MAX_CALLS_PER_ATTEMPT):
            previous_gap = solver.gap
            result = solver.run(target_gap)
            is_accepted, n_inaccurate = run_crossover(problems, initial_point.distance_to_bound, result, output)

            needs_smaller_gap = is_accepted and n_inaccurate > max_inaccurate
            # cvxopt stopped above `target_gap`, but the gap fell by `PROGRESS_FACTOR`, so another call is worthwhile.
            is_still_converging = target_gap < solver.gap < previous_gap / PROGRESS_FACTOR
            if solver.gap <= target_gap and needs_smaller_gap:
                target_gap = solver.gap / PROGRESS_FACTOR
            elif not is_still_converging:
                break
    # `MAX_SUCCESSFUL_GAP` is the gap above which cvxopt counts as having failed.
    return is_accepted and solver.gap < MAX_SUCCESSFUL_GAP
