"""The stopping rules of the outer loop: whether a problem needs another outer iteration, and how that begins.

The dual is to maximise pᵀβ − ½βᵀKβ, where K is the kernel matrix, p the linear term and β the signed multipliers. Each
outer iteration runs the presolve and then cvxopt. A problem is pending until its `stage` is set to FEATURE_SPACE, DONE,
UNBOUNDED or ABANDONED. Tolerances apply to the relative KKT violation, `violation / violation_scale`.

Fields of the batch, its variables and its state records:

- `violation_scale`: the divisor that makes a KKT violation relative. It is a constant, or the margin ρ of a ν-SVC or a
  one-class SVM, which is computed from the intercepts.
- `min_violation_scale`: the lower bound that round-off sets on ρ, or 0 if `violation_scale` is constant.
- `violation_upper_bound`: the KKT violation if the round-off in each gradient has its least favourable sign.
- `objective`, `squared_norm`: pᵀβ − ½βᵀKβ, and βᵀKβ = ‖w‖².
- `stage`: how the next outer iteration begins. FLOAT32 and FLOAT64 mean the presolve in that precision, and NO_PRESOLVE
  means cvxopt. In any later stage, the problem is no longer pending: it has left the outer loop.
- `target_tol`: the relative KKT violation that the solver tries to reach, which is at most the caller's `tol`.
- `presolve_tol`: the relative KKT violation at which the presolve stops.
- `coarse_tol`: if set, the caller needs only this relative KKT violation, and it replaces `tol`.
- `is_stalled`: whether the last presolve stopped above `presolve_tol`.
- `n_stalls`: the number of consecutive stalled outer iterations. cvxopt's subproblem grows with it.
- `is_degenerate`: whether far more variables are near the margin than are free.
- `cutoff`: the margin ρ below which the caller does not need the solution, or 0 if there is none.
- `kernel_scale`: a typical K(x, x), that is, a squared length in feature space.

`best_violation` is the relative KKT violation when it was last halved, and `best_objective` is the objective when it
last increased significantly.
"""

import numpy as np

from .._numba.jit import jit, jit_subroutine
from .._utils.typing import Mask
from .state import (
    ABANDONED,
    DONE,
    FEATURE_SPACE,
    FLOAT64,
    NO_PRESOLVE,
    UNBOUNDED,
    Batch,
    State,
    States,
    is_below_cutoff,
)
from .tolerances import PROGRESS_FACTOR, ZERO_WEIGHTS_RTOL

# An increase in the objective counts as progress if it exceeds this fraction of the objective.
_MIN_OBJECTIVE_INCREASE = 0.01
# The number of consecutive outer iterations without progress after which the solver stops.
_MAX_ITER_NO_CHANGE = 9
# The same limit where more iterations are of little use: `tol` is already met, or round-off alone exceeds it.
_REDUCED_MAX_ITER_NO_CHANGE = 3
# A dual with infinite bounds counts as unbounded once its objective times the squared radius R² of the data exceeds
# this. For a geometric margin γ, the optimum of that product is ½(R / γ)², and round-off would conceal so small a γ.
_MAX_SCALED_OBJECTIVE = 1e13
# The relative KKT violation of a classifier at β = 0. At any lower one, some intercept separates the classes.
_SEPARATION_VIOLATION = 2


def update_stall_counts(batch: Batch) -> None:
    """After the presolve, update each `n_stalls`, and finish the problems that have reached `coarse_tol`."""
    states = batch.states
    is_pending = batch.is_pending

    # A presolve that reached its tolerance also counts as stalled if cvxopt has repeatedly made no progress from it.
    # So does a problem that skips the presolve or is degenerate, since its β need not be near the optimum.
    is_stalled = (
        states["is_stalled"]
        | (states["n_iter_no_change"] > 1)
        | (states["stage"] == NO_PRESOLVE)
        | states["is_degenerate"]
    )
    states["n_stalls"][is_pending] += 1
    states["n_stalls"][~is_stalled] = 0
    states["is_stalled"] = False

    coarse_tol = batch.options.coarse_tol
    if coarse_tol:
        has_converged = states["violation"] <= coarse_tol * states["violation_scale"]
        states["stage"][is_pending & has_converged] = DONE


def apply_cutoff(batch: Batch) -> None:
    """Abandon each pending problem whose margin ρ is below its cutoff, unless the presolve has determined ρ.

    The margin is undetermined if the presolve has stalled, or if its estimate, `violation_scale`, is at the lower bound
    that round-off sets.
    """
    if batch.problems.cutoff is None:
        return
    states = batch.states
    is_undetermined = (states["n_stalls"] > 0) | (states["violation_scale"] == states["min_violation_scale"])
    states["stage"][batch.is_pending & is_undetermined & is_below_cutoff(states)] = ABANDONED


def end_outer_iteration(batch: Batch, is_pending: Mask, fallback_stage: int | None = None) -> None:
    """Count an outer iteration, set the next stage of each problem in `is_pending`, and report the progress.

    `fallback_stage` is given to a problem that cannot converge. By default it is FEATURE_SPACE for a linear kernel,
    which may be more accurate there, and otherwise DONE.
    """
    options = batch.options
    if fallback_stage is None:
        fallback_stage = FEATURE_SPACE if batch.matrix.kernel_operator.features else DONE

    max_violation = _update_stages(
        batch.states,
        is_pending,
        float(options.coarse_tol or options.tol),
        bool(options.coarse_tol),
        int(options.max_outer_iterations),
        batch.kernel_scale,
        fallback_stage,
    )
    # The first argument is the number of outer iterations completed since the last report.
    options.report(1, f"violation {max_violation:.2g}")


@jit
def _update_stages(
    states: States,
    is_pending: Mask,
    tol: float,
    is_approximate: bool,
    max_outer_iterations: int,
    kernel_scale: float,
    fallback_stage: int,
) -> float:
    """Apply the stopping rules to each pending problem, and return the largest relative `violation_upper_bound`.

    If `is_approximate`, reaching `tol` suffices. Otherwise a problem continues towards its stricter `target_tol` while
    it makes progress. A problem that cannot converge receives `fallback_stage`. Only if that is DONE, so that no other
    method is left, can a problem be declared UNBOUNDED.
    """
    is_last_method = fallback_stage == DONE
    max_violation = 0.0
    for problem in range(len(states)):
        if not is_pending[problem]:
            continue
        state = states[problem]

        # These three are relative to `violation_scale`.
        violation = state.violation / state.violation_scale
        violation_upper_bound = state.violation_upper_bound / state.violation_scale
        roundoff = violation_upper_bound - max(violation, 0.0)
        max_violation = max(max_violation, violation_upper_bound)

        state.n_outer_iterations += 1
        _record_progress(state, violation, roundoff <= tol)

        has_converged = violation_upper_bound <= tol and (
            is_approximate
            or violation_upper_bound <= state.target_tol
            or state.n_iter_no_change >= _REDUCED_MAX_ITER_NO_CHANGE
        )
        max_iter_no_change = _REDUCED_MAX_ITER_NO_CHANGE if roundoff > tol else _MAX_ITER_NO_CHANGE
        # `roundoff` has the errors of both g_max and g_min, so half of it is that of one gradient entry.
        is_at_roundoff_level = not violation > roundoff / 2  # also true of NaN
        linear_objective = state.objective + state.squared_norm / 2  # pᵀβ

        if is_unbounded(state, linear_objective, state.squared_norm, kernel_scale):
            state.stage = UNBOUNDED if is_last_method else fallback_stage
        elif has_converged or state.n_outer_iterations == max_outer_iterations:
            state.stage = DONE
        elif _has_zero_margin(state) or is_at_roundoff_level or state.n_iter_no_change >= max_iter_no_change:
            # Further iterations cannot help. A hard margin that has not separated the classes by now counts as none.
            is_inseparable = _has_infinite_bounds(state) and not violation_upper_bound < _SEPARATION_VIOLATION
            state.stage = UNBOUNDED if is_inseparable and is_last_method else fallback_stage
        elif state.n_iter_no_change > 0 or state.n_outer_iterations > 1:
            # One candidate set can miss a variable by chance. Repeated misses mean that cvxopt cannot finish alone, as
            # with an indefinite kernel or a degenerate problem, so the next presolve gets a stricter tolerance.
            # `PROGRESS_FACTOR` is the factor by which a KKT violation must fall to count as progress.
            state.presolve_tol = max(min(state.presolve_tol, violation), state.target_tol) / PROGRESS_FACTOR
            # If cvxopt alone made no progress, the presolve runs next, unless infinite bounds could make it diverge.
            if state.stage == NO_PRESOLVE and state.n_iter_no_change > 0 and not _has_infinite_bounds(state):
                state.stage = FLOAT64
    return max_violation


@jit_subroutine
def _record_progress(state: State, violation: float, is_objective_reliable: bool) -> None:
    """Reset `n_iter_no_change` if this outer iteration made progress, and otherwise increment it.

    Progress is halving the relative `violation`, or increasing the objective significantly. The latter counts only if
    `is_objective_reliable`, which means that round-off is within the tolerance.
    """
    state.n_iter_no_change += 1
    if violation < state.best_violation / 2:
        state.best_violation = violation
        state.n_iter_no_change = 0

    has_increased = state.objective > state.best_objective + _MIN_OBJECTIVE_INCREASE * abs(state.objective)
    if has_increased and is_objective_reliable:
        state.best_objective = state.objective
        state.n_iter_no_change = 0


@jit_subroutine
def _has_infinite_bounds(state: State) -> bool:
    """Return whether some bound on β is infinite, as for a hard margin.

    `max_l1_norm` is the limit on ‖β‖₁ that stops a diverging presolve. Finite bounds need no such limit, so it is inf
    for them, and a finite value indicates an infinite bound.
    """
    return state.max_l1_norm < np.inf


@jit_subroutine
def _has_zero_margin(state: State) -> bool:
    """Return whether the margin ρ, which is `violation_scale`, and ‖w‖² = βᵀKβ are both 0 to within round-off.

    `ZERO_WEIGHTS_RTOL` is the fraction of `min_violation_scale` below which ‖w‖² counts as 0.
    """
    return (
        state.violation_scale == state.min_violation_scale
        and abs(state.squared_norm) < ZERO_WEIGHTS_RTOL * state.violation_scale
    )


@jit_subroutine
def is_unbounded(state: State, linear_objective: float, squared_norm: float, kernel_scale: float) -> bool:
    """Return whether β shows that the dual is unbounded, to float64 precision.

    `linear_objective` is pᵀβ, `squared_norm` is βᵀKβ, and `kernel_scale` is a typical K(x, x): the squared radius R²
    of the data in feature space. With infinite bounds, every positive multiple of β is feasible, and the best of them
    has the objective (pᵀβ)² / (2βᵀKβ). The test is whether R² times that exceeds `_MAX_SCALED_OBJECTIVE`.

    A hard-margin classifier's optimal objective is ½‖w‖² = 1 / (2γ²), so a large objective bounds γ above. γ = 1 / ‖w‖
    is the geometric margin, the distance from the hyperplane to the nearest sample. It differs from the margin ρ, which
    is in the units of the decision function.
    """
    return (
        _has_infinite_bounds(state)
        and linear_objective > 0
        and linear_objective * linear_objective * kernel_scale > 2 * _MAX_SCALED_OBJECTIVE * squared_norm
    )
