"""Solving a problem of the linear kernel in feature space, where K = XXᵀ would be slow or would lose digits.

The problem is to minimise ½‖w‖² − pᵀβ subject to w = Xᵀβ, lower ≤ β ≤ upper and equality constraints on sums of β.
Here the weight vector w is a variable: it is updated along with β, and defines the negative gradient g = p − Xw.
Recomputing w as Xᵀβ would suffer cancellation in large-scale columns, and lose digits that the updates preserve.

A column of X has a large scale if its entries are orders of magnitude larger than those of the smallest column.
`features.column_scales` is the typical magnitude in that smallest column, and the largest magnitude of any entry. The
certificate is the objective, the duality gap and `violation_upper_bound`, the KKT violation plus its round-off.

Fields of the batch, its variables and its state records:

- `stage`: NO_PRESOLVE means that cvxopt runs next. FEATURE_SPACE, DONE and UNBOUNDED end the outer loop, so the problem
  is no longer pending.
- `violation`: the KKT violation, in the units of g.
- `violation_scale`: the divisor that makes a KKT violation relative. It is a constant, or the margin ρ of a ν-SVC or a
  one-class SVM, which is computed from the intercepts.
- `problems.scale[0]`: that constant, or 0 if `violation_scale` is ρ.
- `min_violation_scale`: the lower bound that round-off sets on ρ, or 0 if `violation_scale` is constant.
- `coarse_tol`: if set, the caller needs only this relative KKT violation, and it replaces `tol`.
- `n_free`: the number of free variables, those with lower < β < upper.
- `n_stalls`: the number of consecutive outer iterations that stalled, usually because the presolve stopped above its
  tolerance.
- `n_iter_no_change`: the number of consecutive outer iterations that improved neither the KKT violation nor the
  objective.
- `kernel_scale`: a typical K(x, x), that is, a squared length in feature space.
- `float64_roundoff`: the error of each entry of the gradient when it is computed in float64.

In a state record, `intercept` has the Lagrange multipliers of the equality constraints, `objective` is pᵀβ − ½βᵀKβ, and
`squared_norm` is βᵀKβ = ‖w‖².
"""

from typing import Any

import numpy as np

from ..._kernels.features import Features
from ..._utils.tolerances import SCORE_RTOL, SUMMATION_RTOL, ZERO_RTOL
from ..._utils.typing import Floats
from ..cost_model import MAX_EXPLICIT_FEATURES, choose_subproblem_size, estimate_block_iteration_cost
from ..interior_point import step_qp
from ..optimality import update_certificate, update_kkt_violation
from ..presolve.working_set import select_candidates
from ..state import DONE, FEATURE_SPACE, NO_PRESOLVE, UNBOUNDED, Batch
from ..termination import end_outer_iteration
from ..tolerances import ZERO_WEIGHTS_RTOL
from . import coordinate_descent, proximal_point, strategy
from .feature_system import FeatureSystem

# If the scales of two columns differ by more than this ratio, K retains too few digits of the smaller one.
_MAX_COLUMN_SCALE_RATIO = 1e5
# `MAX_EXPLICIT_FEATURES` is the largest number of weights that cvxopt takes as variables.
# With more features, cvxopt needs a block of K, and takes all the variables only up to this many.
_MAX_BLOCK_SIZE = 3000
# The lower bound on a problem's `kernel_scale`, as a fraction of a typical K(x, x).
_MIN_KERNEL_SCALE_FRACTION = 1e-30
# `Batch` clips finite bounds to the |β| at which round-off dominates Kβ. The round-off in Xw does not grow with β, so
# that limit is multiplied by this factor here.
_BOUND_RELAXATION_FACTOR = 1e10
# w has drifted from Xᵀβ if βᵀXw and ‖w‖² differ by more than this fraction of Σ|βᵢ·xᵢᵀw|.
_MAX_DRIFT_IN_NORM = 1e-3
# The largest acceptable residual of an equality constraint, as a fraction of ‖β‖₁.
_MAX_DRIFT_IN_SUM = 1e-11


def select_feature_space(batch: Batch) -> None:
    """Set the stage FEATURE_SPACE on each pending problem for which that is more accurate or cheaper than using K."""
    features = batch.matrix.kernel_operator.features
    if features is None:
        return
    problems = batch.problems
    states = batch.states

    # A small-scale column matters only if the bounds on β let it change g by about `violation_scale`.
    # A column changes g by about its squared scale times the width of the box. `scale[0]` is the constant term of
    # `violation_scale`, which is the same for all problems.
    min_column_scale, max_column_scale = features.column_scales
    mean_box_width = batch.sum_by_problem(problems.upper - problems.lower) / batch.sizes
    min_relevant_scale = np.maximum(min_column_scale, np.sqrt(problems.scale[0] / mean_box_width))
    is_selected = max_column_scale > _MAX_COLUMN_SCALE_RATIO * min_relevant_scale

    if features.n_features <= MAX_EXPLICIT_FEATURES:
        # The alternative is cvxopt on a block of K, whose size is estimated as that after the presolve's first stall.
        subproblem_sizes = np.minimum(choose_subproblem_size(states["n_free"], n_stalls=1), batch.sizes)
        block_cost = estimate_block_iteration_cost(subproblem_sizes)
        is_cheaper = _estimate_feature_iteration_cost(batch.sizes, features.n_features) < block_cost

        # The solve in feature space restarts, so it would discard a solution that already meets `tol`.
        is_above_tol = states["violation"] > batch.options.tol * states["violation_scale"]
        has_stalled_repeatedly = (states["n_stalls"] > 1) & is_above_tol

        # A margin below the round-off of K either is 0 or lies in small-scale columns, and w shows which.
        min_violation_scale = states["min_violation_scale"]
        is_margin_below_roundoff = (min_violation_scale > 0) & (states["violation_scale"] == min_violation_scale)

        # At NO_PRESOLVE no presolve narrows the candidates, so cvxopt may need all the variables.
        is_selected |= (states["stage"] == NO_PRESOLVE) | is_cheaper | has_stalled_repeatedly | is_margin_below_roundoff
    states["stage"][batch.is_pending & is_selected] = FEATURE_SPACE


def _estimate_feature_iteration_cost(n_rows: Any, n_features: int) -> Any:
    """Return the estimated nanoseconds of one cvxopt iteration in feature space. `n_rows` may be an array.

    The first term is for factorising the normal equations, with three times the overhead of a block of K. The second is
    for forming them. The coefficients are empirical.
    """
    return 3 * estimate_block_iteration_cost(n_features) + n_rows * (n_features + 150) ** 2 / 80


def solve_in_feature_space(parent_batch: Batch, problem: int) -> Floats:
    """Solve one problem of a batch with w as a variable.

    A presolve provides a warm start for cvxopt. If it does not converge, or the result from it is unacceptable, cvxopt
    solves the problem again from a cold start.

    Parameters
    ----------
    parent_batch : Batch
        Problems of a linear kernel. The solution overwrites this problem's β, g and state record.
    problem : int
        The index of the problem in `parent_batch`.

    Returns
    -------
    ndarray of shape (n_features,)
        The weight vector w.
    """
    all_features = parent_batch.matrix.kernel_operator.features
    assert all_features
    problem_slice = slice(*parent_batch.offsets[problem : problem + 2])
    batch = _create_single_problem_batch(parent_batch, problem)
    features = all_features.take(batch.problems.rows)
    if _has_zero_optimum(batch, features.rmatvec(parent_batch.variables.beta[problem_slice])):
        return _finalize_zero_solution(parent_batch, problem, features.n_features)

    weights = _presolve_in_feature_space(batch, features) if parent_batch.options.presolve else None
    if weights is not None:
        if _has_zero_optimum(batch, weights):
            return _finalize_zero_solution(parent_batch, problem, features.n_features)
        _solve_with_cvxopt(batch, features, weights, is_warm_start=True)

    if weights is None or not _is_solution_acceptable(batch):
        batch = _create_single_problem_batch(parent_batch, problem)
        weights = features.rmatvec(batch.variables.beta)
        _solve_with_cvxopt(batch, features, weights, is_warm_start=False)

    parent_batch.states[problem] = batch.states[0]
    parent_batch.variables.beta[problem_slice] = batch.variables.beta
    parent_batch.variables.neg_gradient[problem_slice] = batch.variables.neg_gradient
    return weights


def _has_zero_optimum(batch: Batch, weights: Floats) -> bool:
    """Return whether the objective is ½‖w‖² alone and `weights` is 0 to within round-off, and therefore optimal."""
    # `ZERO_WEIGHTS_RTOL` is the fraction of `min_violation_scale` below which ‖w‖² counts as 0.
    max_squared_norm = ZERO_WEIGHTS_RTOL * batch.states["min_violation_scale"][0]
    return not batch.problems.linear_term.any() and bool(weights @ weights < max_squared_norm)


def _finalize_zero_solution(parent_batch: Batch, problem: int, n_features: int) -> Floats:
    """Mark as DONE a problem whose optimum is w = 0, set its intercepts to 0, and return that w."""
    parent_batch.states["stage"][problem] = DONE
    parent_batch.states["intercept"][problem] = 0
    return np.zeros(n_features)


def _create_single_problem_batch(parent_batch: Batch, problem: int) -> Batch:
    """Return a new batch of one problem, at β = 0 if that is feasible and otherwise at the problem's initial β."""
    kernel_operator = parent_batch.matrix.kernel_operator
    assert kernel_operator.features
    problems = parent_batch.problems.select_problem(problem)

    # The column of the smallest scale may be the one that separates the classes, so it sets the scale of the margin.
    min_column_scale, _ = kernel_operator.features.column_scales
    typical_diagonal = kernel_operator.typical_diagonal
    kernel_scale = np.clip(min_column_scale**2, _MIN_KERNEL_SCALE_FRACTION * typical_diagonal, typical_diagonal)
    batch = Batch(kernel_operator, problems, parent_batch.options, float(kernel_scale))
    states = batch.states
    variables = batch.variables

    # `max_l1_norm` limits ‖β‖₁ in the presolve. Finite bounds need no such limit, so it is then inf.
    has_finite_bounds = np.isinf(states["max_l1_norm"][0])
    if has_finite_bounds:
        np.maximum(problems.lower, _BOUND_RELAXATION_FACTOR * np.minimum(variables.lower, 0), out=variables.lower)
        np.minimum(problems.upper, _BOUND_RELAXATION_FACTOR * np.maximum(variables.upper, 0), out=variables.upper)

    # Large-scale columns add no round-off to g here, so a smaller margin can be resolved than with K.
    states["min_violation_scale"] = np.minimum(states["min_violation_scale"], ZERO_RTOL * kernel_scale)
    states["n_outer_iterations"] = parent_batch.states["n_outer_iterations"][problem]
    if batch.is_zero_feasible[0]:
        variables.beta[:] = 0
    return batch


def _presolve_in_feature_space(batch: Batch, features: Features) -> Floats | None:
    """Presolve a batch of one problem in place. Return its w, or None if no method converged.

    Coordinate descent runs first where it is the preferred or the only affordable method. The proximal-point method
    runs otherwise, or if coordinate descent does not converge.
    """
    beta = batch.variables.beta
    initial_beta = beta.copy()
    # Each step of the proximal point method is solved by Newton's method.
    can_use_newton = strategy.is_newton_affordable(len(beta), features.n_features)
    _, prefers_coordinate_descent = strategy.select_presolve_methods(batch.matrix.kernel_operator, batch.sizes)

    if prefers_coordinate_descent[0] or not can_use_newton:
        large_columns = coordinate_descent.LargeScaleColumns(features)
        weights, has_converged = coordinate_descent.run_coordinate_descent(
            batch, problem=0, large_columns=large_columns
        )
        if has_converged:
            return _recompute_weights(features, beta, weights)

    if can_use_newton:
        beta[:] = initial_beta
        _update_gradient_and_certificate(batch, features, features.rmatvec(initial_beta))
        (weights,), (has_converged,) = proximal_point.run_proximal_point(batch, np.ones(1, dtype=bool))
        if has_converged:
            return _recompute_weights(features, beta, weights)
    return None


def _solve_with_cvxopt(batch: Batch, features: Features, weights: Floats, is_warm_start: bool) -> None:
    """Run outer iterations of cvxopt on a batch of one problem, updating its β and `weights` in place.

    From a warm start, cvxopt receives only the candidate set, the free and nearly free variables, for as long as that
    makes progress. Otherwise it receives all the variables, if that is affordable.
    """
    states = batch.states
    variables = batch.variables
    is_pending = np.ones(1, dtype=bool)
    unfixed_indices = (variables.lower < variables.upper).nonzero()[0]
    can_solve_whole = features.n_features <= MAX_EXPLICIT_FEATURES or len(unfixed_indices) <= _MAX_BLOCK_SIZE

    _update_gradient_and_certificate(batch, features, weights)
    if is_warm_start and states["violation"][0] > states["violation_scale"][0]:
        # A presolve that stopped this far from the optimum may have found the problem unbounded.
        # This call applies the stopping rules, which set the stage UNBOUNDED in that case.
        end_outer_iteration(batch, is_pending, fallback_stage=DONE)
        is_warm_start = False

    while batch.is_pending[0]:
        states["stage"] = NO_PRESOLVE
        # The candidate set made no progress, so the warm start is not trusted any longer.
        if states["n_iter_no_change"][0] > 0:
            is_warm_start = False
        if not is_warm_start:
            # A stall enlarges the candidate set, and makes cvxopt start far from the bounds.
            states["n_stalls"] += 1

        if batch.options.presolve and (is_warm_start or not can_solve_whole):
            indices = select_candidates(variables, batch.offsets, states, is_pending, batch.n_constraints).nonzero()[0]
        else:
            indices = unfixed_indices
        if len(indices):
            subproblem = variables.take(indices)
            system = FeatureSystem(features.take(indices), subproblem, states, batch.n_constraints)
            new_beta, cvxopt_solution = step_qp.solve_step_qp(system, subproblem, states, batch.kernel_scale)
            variables.beta[indices] = new_beta
            weights += system.compute_weight_step(cvxopt_solution, new_beta - subproblem.beta)

        if _has_weight_drift(features, variables.beta, weights):
            weights[:] = _recompute_weights(features, variables.beta, weights)
        _update_gradient_and_certificate(batch, features, weights)
        end_outer_iteration(batch, is_pending, fallback_stage=DONE)


def _has_weight_drift(features: Features, beta: Floats, weights: Floats) -> bool:
    """Return whether `weights` has drifted so far from Xᵀβ that βᵀXw and ‖w‖², which should be equal, disagree.

    Crossover rounds β to its bounds without updating w, so w can drift from Xᵀβ for samples of large norm. That is
    harmless while such a sample lies on the margin, and the two expressions then agree.
    """
    terms = beta * features.matvec(weights)
    return bool(abs(terms.sum() - weights @ weights) > _MAX_DRIFT_IN_NORM * abs(terms).sum())


def _recompute_weights(features: Features, beta: Floats, weights: Floats) -> Floats:
    """Return Xᵀβ, but keep each dense column's entry of `weights` that equals it to within the round-off of Xᵀβ.

    Such an entry was accumulated without cancellation, so it is the more accurate of the two.
    """
    dense = features.points.dense
    n_dense = dense.shape[1]
    Xt_beta = features.rmatvec(beta)
    # The round-off of the sum Xᵀβ, plus a difference that is negligible beside ‖w‖.
    roundoff_bound = SUMMATION_RTOL * (abs(beta) @ abs(dense)) + SCORE_RTOL * np.linalg.norm(weights)
    is_within_roundoff = abs(Xt_beta - weights)[:n_dense] <= roundoff_bound
    np.copyto(Xt_beta[:n_dense], weights[:n_dense], where=is_within_roundoff)
    return Xt_beta


def _is_solution_acceptable(batch: Batch) -> bool:
    """Return whether the solution of a batch of one problem is final, so that no cold start is needed.

    It must meet the tolerance, be unbounded or have reached the iteration limit. It must also satisfy the equality
    constraints: a presolve's β can be far larger than the optimal one, and leave its round-off in the sums.
    """
    state = batch.states[0]
    options = batch.options
    beta = batch.variables.beta

    has_terminated = state["stage"] == UNBOUNDED or state["n_outer_iterations"] == options.max_outer_iterations
    is_within_tol = state["violation_upper_bound"] <= (options.coarse_tol or options.tol) * state["violation_scale"]

    total_step = beta if batch.is_zero_feasible[0] else beta - batch.problems.start
    sum_residuals = np.bincount(batch.variables.constraint_index, total_step)
    is_feasible = abs(sum_residuals).max() <= _MAX_DRIFT_IN_SUM * abs(beta).sum()
    return bool((has_terminated or is_within_tol) and is_feasible)


def _update_gradient_and_certificate(batch: Batch, features: Features, weights: Floats) -> None:
    """Recompute g = p − Xw, the KKT violation and the certificate of a batch of one problem from `weights`."""
    variables = batch.variables
    is_pending = np.ones(1, dtype=bool)
    variables.neg_gradient[:] = batch.problems.linear_term - features.matvec(weights)
    batch.float64_roundoff[:] = features.estimate_matvec_roundoff(weights)
    update_kkt_violation(batch, is_pending)
    update_certificate(batch, is_pending)

    # The objective is evaluated as βᵀg + ½‖w‖², whose error is only of second order in w − Xᵀβ.
    squared_norm = weights @ weights
    batch.states["squared_norm"] = squared_norm
    batch.states["objective"] = variables.beta @ variables.neg_gradient + squared_norm / 2
