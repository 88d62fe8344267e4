"""The loop of the presolve: SMO on working sets, with shrinking.

The presolve approximately minimises ½βᵀKβ − pᵀβ subject to lower ≤ β ≤ upper and equality constraints on sums of β.
K is the kernel matrix, p the linear term, and g = p − Kβ the negative gradient.

SMO optimises a working set of a few hundred variables of each problem, and one product with K then updates g outside
that set. Shrinking is implemented by recursion: once many variables are inactive, meaning that no SMO step would move
them, the loop calls itself on the active ones. On return, g is updated for the others from the net change in β. The
problems of a batch advance together, so that each compiled call serves all of them.

Fields of the batch, its variables and its state records:

- `stage`: FLOAT32 or FLOAT64 is the precision of the presolve. NO_PRESOLVE passes the problem to cvxopt, and ABANDONED
  ends its solve.
- `violation`: the KKT violation, in the units of g.
- `violation_scale`: the divisor that makes a KKT violation relative. It is a constant, or the margin ρ of a ν-SVC or a
  one-class SVM, which is computed from the intercepts.
- `problems.scale`: (c, a, b), which define `violation_scale` as |c + a·intercept[0] + b·intercept[1]|.
- `presolve_tol`: the relative KKT violation at which the presolve stops.
- `is_stalled`: whether the presolve has stopped above `presolve_tol`.
- `size`, `n_free`: the number of variables, and of those with lower < β < upper.
- `l1_norm`, `max_l1_norm`: ‖β‖₁, and its limit in the presolve. Finite bounds on β need no limit, so it is then inf.
- `cutoff`: the margin ρ below which the caller does not need the solution, or 0 if there is none.
- `n_iter_no_change`: the number of consecutive outer iterations that improved neither the KKT violation nor the
  objective.
- `is_exact`: whether each entry of the gradient is accurate to float64.
- `error_scale`: the round-off in K[i, j] is about machine epsilon times √(error_scale[i]·error_scale[j]).
- `roundoff_variance`: the estimated variance of the round-off accumulated in gradient entry i, divided by
  `error_scale[i]`.

`cost_since_progress` is the estimated time of SMO, in nanoseconds, since the presolve last made progress.
`last_progress_violation` and `last_progress_l1_norm` are the KKT violation and ‖β‖₁ at that point.
"""

from typing import Any

import numpy as np

from ..._kernels.matrix import KernelMatrix
from ..._numba.jit import jit, jit_subroutine
from ..._utils.parallel import raise_if_cancelled
from ..._utils.tolerances import ROUNDOFF_BOUND_FACTOR
from ..._utils.typing import Ints, Mask
from ..cost_model import choose_subproblem_size, estimate_block_iteration_cost
from ..optimality import compute_kkt_violation
from ..state import (
    ABANDONED,
    FLOAT32,
    FLOAT64,
    NO_PRESOLVE,
    Batch,
    DualVariables,
    State,
    States,
    estimate_gradient_roundoff,
    estimate_matvec_roundoff,
    is_below_cutoff,
)
from ..tolerances import MAX_FLOAT32_ROUNDOFF_RATIO, PROGRESS_FACTOR
from .smo import run_smo
from .working_set import MIN_SHRUNK_VARIABLES, mark_active_variables, select_working_sets

# Shrinking removes the inactive variables once they exceed this fraction of all the variables.
_MIN_SHRUNK_FRACTION = 0.4
# The number of SMO steps after which a problem whose margin is below its cutoff is abandoned.
# It is enough to solve a small problem exactly.
_MAX_STEPS_BELOW_CUTOFF = 20_000
# Growth of ‖β‖₁ by this factor counts as progress, even if the KKT violation has not fallen: with a large C, β can be
# far from its optimum, and grow for many steps at a constant violation.
_NORM_PROGRESS_FACTOR = 1.2
# The presolve has stalled once it has spent the cost of this many cvxopt iterations without progress.
_STALL_COST_IN_CVXOPT_ITERATIONS = 6


def run_presolve(batch: Batch, stage: int) -> None:
    """Run the presolve in place on the problems whose stage is `stage`, which is FLOAT32 or FLOAT64.

    A problem stops when its relative KKT violation reaches its `presolve_tol`, when it stalls, or when it moves to a
    later stage.
    """
    states = batch.states
    dtype = np.float32 if stage == FLOAT32 else np.float64
    is_in_stage = states["stage"] == stage
    if not np.count_nonzero(is_in_stage):
        return

    states["l1_norm"] = batch.sum_by_problem(abs(batch.variables.beta))
    states["last_progress_violation"] = np.inf
    states["last_progress_l1_norm"] = np.inf
    states["n_smo_steps"] = 0
    # Cache the kernel columns that are computed from here on, if that is worthwhile for this kernel.
    batch.matrix = batch.matrix.with_cache(dtype, batch.options.cache_bytes)
    _optimize_with_shrinking(batch, batch.matrix, batch.variables, is_in_stage.copy(), stage, dtype)

    has_changed_stage = is_in_stage & batch.is_pending & (states["stage"] != stage)
    has_changed_gradient = has_changed_stage | (states["n_smo_steps"] > 0)
    batch.is_exact &= ~has_changed_gradient.repeat(batch.sizes)
    # A problem that leaves the stage gets a gradient without the round-off that the presolve accumulated.
    if np.count_nonzero(has_changed_stage):
        # NO_PRESOLVE here means that a hard margin is narrow or does not exist. cvxopt determines which soonest if it
        # starts from β = 0, with a subproblem that grows from empty.
        should_restart = has_changed_stage & (states["stage"] == NO_PRESOLVE)
        batch.variables.beta[should_restart.repeat(batch.sizes)] = 0
        batch.recompute_neg_gradient(has_changed_stage, np.float64)


def _optimize_with_shrinking(
    batch: Batch, matrix: KernelMatrix, variables: DualVariables, is_running: Mask, stage: int, dtype: Any
) -> None:
    """Optimise `variables` in place, until every problem in `is_running` has stopped. It clears `is_running`.

    `variables` are those of the batch or, in a recursive call, the active ones, and `matrix` is K restricted to them.
    Products with it are computed in `dtype`.
    """
    states = batch.states
    options = batch.options
    while True:
        raise_if_cancelled()
        # This writes the KKT violation, the intercepts, `violation_scale` and `n_free` to the running states.
        compute_kkt_violation(variables, matrix.offsets, states, is_running, batch.n_constraints, batch.problems.scale)
        if _update_running_problems(states, is_running, stage) == 0:
            return

        # Select a subset of the variables: all the active ones if shrinking is worthwhile, and else a working set.
        is_active = np.zeros(len(matrix), dtype=bool)
        n_active, n_inactive = mark_active_variables(variables, matrix.offsets, states, is_running, is_active)
        # `MIN_SHRUNK_VARIABLES` is the number of variables that shrinking must remove to be worthwhile.
        min_inactive = max(_MIN_SHRUNK_FRACTION * (n_active + n_inactive), MIN_SHRUNK_VARIABLES)
        should_shrink = options.shrinking and n_inactive > min_inactive
        if should_shrink:
            is_selected = is_active
            indices: Ints = is_selected.nonzero()[0]
        else:
            is_selected = select_working_sets(variables, matrix.offsets, states, is_running, batch.n_constraints)
            # The submatrix reuses the cached kernel columns that lead each problem's block, and computes the rest.
            indices = matrix.sort_cached_first(is_selected.nonzero()[0])

        # Optimise a copy of the subset.
        subset = variables.take(indices)
        submatrix = matrix.select_submatrix(indices)
        if should_shrink:
            _optimize_with_shrinking(batch, submatrix, subset, is_running.copy(), stage, dtype)
        else:
            # This updates `subset` and `states` in place. The parent's `matrix.sizes` tell SMO whether a working set is
            # its whole problem, which it can solve to the final tolerance, and what updating g outside it costs.
            run_smo(submatrix, dtype, subset, states, matrix.sizes)
            # The first argument is the number of outer iterations completed since the last report.
            options.report(0, "presolve")

        # Copy it back, and update g for the other variables.
        subset_step = subset.beta - variables.beta[indices]
        variables.beta[indices] = subset.beta
        variables.neg_gradient[indices] = subset.neg_gradient
        if len(indices) < len(matrix):
            step = np.zeros(len(matrix))
            step[indices] = subset_step
            other_indices = (~is_selected).nonzero()[0]
            variables.neg_gradient[other_indices] -= matrix.matvec(step, dtype, other_indices)
            roundoff = estimate_matvec_roundoff(submatrix.offsets, subset.error_scale, subset_step, dtype)
            states["roundoff_variance"] += roundoff**2


@jit
def _update_running_problems(states: States, is_running: Mask, stage: int) -> int:
    """Clear `is_running` for each problem that has converged, has stalled or leaves `stage`. Return how many remain."""
    n_running = 0
    for problem in range(len(states)):
        if not is_running[problem]:
            continue
        state = states[problem]
        absolute_tol = state.presolve_tol * state.violation_scale
        is_above_tol = state.violation > absolute_tol
        roundoff = estimate_gradient_roundoff(state)
        # `MAX_FLOAT32_ROUNDOFF_RATIO` is the largest ratio of round-off to KKT violation at which float32 suffices.
        is_float32_inadequate = roundoff > MAX_FLOAT32_ROUNDOFF_RATIO * max(state.violation, absolute_tol)

        # Progress is a fall in the violation by `PROGRESS_FACTOR`, or growth of ‖β‖₁. It resets the stall budget.
        has_violation_fallen = state.violation < state.last_progress_violation / PROGRESS_FACTOR
        if has_violation_fallen or state.l1_norm > _NORM_PROGRESS_FACTOR * state.last_progress_l1_norm:
            state.last_progress_violation = state.violation
            state.last_progress_l1_norm = state.l1_norm
            state.cost_since_progress = 0.0

        if is_above_tol and state.n_smo_steps > _MAX_STEPS_BELOW_CUTOFF and is_below_cutoff(state):
            state.stage = ABANDONED
        elif state.l1_norm > state.max_l1_norm:
            # The bounds are infinite and β may be diverging.
            state.stage = NO_PRESOLVE
            state.is_stalled = True
        elif stage == FLOAT32 and is_float32_inadequate and (is_above_tol or state.n_outer_iterations == 0):
            # In the first outer iteration, even a violation within the tolerance may be due to round-off.
            state.stage = FLOAT64
        elif is_above_tol and _has_stalled(state, roundoff):
            state.is_stalled = True

        is_running[problem] = state.stage == stage and is_above_tol and not state.is_stalled
        if is_running[problem]:
            n_running += 1
    return n_running


@jit_subroutine
def _has_stalled(state: State, gradient_roundoff: float) -> bool:
    """Return whether SMO has cost more since its last progress than cvxopt would. Costs are estimated nanoseconds."""
    # Even an easy problem takes about two steps for each variable, so only the cost of further steps counts.
    excess_cost = state.cost_since_progress * (1 - 2 * state.size / max(state.n_smo_steps, 1))

    subproblem_size = min(state.size, choose_subproblem_size(state.n_free, 1))  # as after a first stall
    # The second term is for the product with K that updates g after cvxopt's step.
    cvxopt_cost = (
        _STALL_COST_IN_CVXOPT_ITERATIONS * estimate_block_iteration_cost(subproblem_size)
        + state.size * subproblem_size / 2
    )

    # Each outer iteration in which cvxopt made no progress extends the budget, unless the violation is at the level of
    # round-off, which more steps do not reduce. `ROUNDOFF_BOUND_FACTOR` turns a standard deviation into a bound.
    is_above_roundoff = state.violation > ROUNDOFF_BOUND_FACTOR * gradient_roundoff
    budget_factor = 1 + state.n_iter_no_change if is_above_roundoff else 1
    return excess_cost > cvxopt_cost * budget_factor
