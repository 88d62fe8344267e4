"""A presolve for the linear kernel with few features: the proximal-point method (Rockafellar, 1976).

The dual is to minimise ½‖Xᵀβ‖² − pᵀβ subject to lower ≤ β ≤ upper and one or two equality constraints, each of which
fixes the sum of its variables. w = Xᵀβ is the weight vector, g = p − Xw the negative gradient, and the intercepts b are
the Lagrange multipliers of the equality constraints.

Each proximal step minimises the dual plus ‖β − β₀‖²/2σ, where β₀ is the result of the previous step and σ the step
size. It leaves a KKT violation of about |β − β₀|/σ. The primal of a step is that of the SVM with a smoothed hinge loss,
which `semismooth_newton` minimises over (b, w). σ grows from step to step, and ever fewer rows are near enough to the
margin to take part. "Near the margin" always means that g is near b. It is unrelated to the size of the margin ρ.

Fields of the batch, its variables and its state records:

- `violation`: the KKT violation, in the units of g.
- `violation_scale`: the divisor that makes a KKT violation relative. It is a constant, or the margin ρ of a ν-SVC or a
  one-class SVM, which is computed from the intercepts.
- `problems.scale[0]`: that constant, or 0 if `violation_scale` is ρ.
- `presolve_tol`: the relative KKT violation at which the presolve stops.
- `l1_norm`: ‖β‖₁, which sets the round-off allowed in the sums.
- `is_smoothed`: whether this method ran. cvxopt's warm start then expects a long step in β.
- `kernel_scale`: a typical K(x, x), that is, a squared length in feature space.

Fields of the primal, with a row or an entry for each problem:

- `coefficients`: the two intercepts b, and then w.
- `dual_sums`: each constraint's Σβ minus its required value, and then Xᵀβ.
- `tolerance`: Newton's method stops once a step changes no entry of Xw + b by more than this.
- `is_exact`: whether Newton's method ended at the exact minimum.
"""

from typing import NamedTuple

import numpy as np

from ..._numba.jit import get_index_range, jit, jit_inline, jit_subroutine
from ..._utils.sparse_rows import SparseRows, add_row, dot_row
from ..._utils.typing import Floats, Ints, Mask
from ..optimality import update_kkt_violation
from ..state import Batch, DualVariables, States
from ..termination import is_unbounded
from .semismooth_newton import N_INTERCEPTS, NearMarginVariables, ProximalPrimal, minimize_primal

# The limit on the Newton steps in all the proximal steps together.
_MAX_NEWTON_STEPS = 600
# The upper bound on σ in the first step, in units of 1 / (a typical squared norm of a row). Without it, σ would be
# infinite for infinite bounds, and a large C would make the first Hessian, I + σXᵀX in w, ill-conditioned.
_MAX_INITIAL_SIGMA = 30
# The largest factor by which σ grows from one step to the next.
_MAX_SIGMA_GROWTH = 4
# An early proximal step is solved only to this fraction of the KKT violation.
_INEXACT_TOL_FACTOR = 0.1
# A proximal step includes at least this many rows for each entry of (b, w). Fewer would not determine w.
_MIN_ROWS_PER_COEFFICIENT = 4


class _ProximalPointState(NamedTuple):
    """The data and the mutable state of the method, for a batch of problems."""

    offsets: Ints  # (n_problems + 1,): problem k has the variables `offsets[k]:offsets[k + 1]`
    is_running: Mask  # (n_problems,): whether each problem needs another proximal step
    # The others have the shape (n_variables,).
    rows: Ints  # the row of X of each variable
    linear_term: Floats  # p
    initial_beta: Floats  # β before the first step, whose sums are the right-hand sides of the equality constraints
    unclipped_beta: Floats  # β₀ + σ(p − Xw − b) at the start of the next step
    is_near_margin: Mask  # whether each variable takes part in the next step


def run_proximal_point(batch: Batch, is_selected: Mask) -> tuple[Floats, Mask]:
    """Run the proximal-point method until each selected problem reaches its `presolve_tol` or proves unbounded.

    β is updated in place. A problem that does not converge within `_MAX_NEWTON_STEPS` is reset to its initial β, and
    the caller must recompute its `neg_gradient`.

    Parameters
    ----------
    batch : Batch
        Problems of a linear kernel, with `neg_gradient` up to date.
    is_selected : bool ndarray of shape (n_problems,)
        The problems to solve.

    Returns
    -------
    weights : ndarray of shape (n_problems, n_features)
        Each problem's w, from which its `neg_gradient` was computed.
    has_converged : bool ndarray of shape (n_problems,)
        Whether each problem was selected, and reached its tolerance or proved unbounded.
    """
    states = batch.states
    variables = batch.variables
    problems = batch.problems
    features = batch.matrix.kernel_operator.features
    assert features
    X = features.points

    primal = _initialize_primal(batch, is_selected)
    proximal = _ProximalPointState(
        offsets=batch.offsets,
        is_running=is_selected.copy(),
        rows=problems.rows,
        linear_term=problems.linear_term,
        initial_beta=variables.beta.copy(),
        unclipped_beta=variables.beta + primal.sigma.repeat(batch.sizes) * problems.linear_term,
        is_near_margin=is_selected.repeat(batch.sizes),
    )

    remaining_steps = _MAX_NEWTON_STEPS
    while remaining_steps > 0:
        _recompute_dual_sums(X.dense, X.sparse, variables, proximal, states, primal.dual_sums)
        indices = proximal.is_near_margin.nonzero()[0]
        near_margin = _gather_variables(variables, proximal, indices)
        # This updates `near_margin.beta` and `primal` in place, and clears the mask that it is given, hence the copy.
        remaining_steps -= minimize_primal(X, near_margin, primal, states, proximal.is_running.copy(), remaining_steps)
        variables.beta[indices] = near_margin.beta

        _compute_neg_gradient(X.dense, X.sparse, proximal, primal.coefficients, variables.neg_gradient)
        update_kkt_violation(batch, proximal.is_running)
        if _prepare_next_step(variables, proximal, states, primal, batch.kernel_scale) == 0:
            break

    # An unfinished step need not satisfy the equality constraints, so its β is discarded.
    np.copyto(variables.beta, proximal.initial_beta, where=proximal.is_running.repeat(batch.sizes))
    return primal.coefficients[:, N_INTERCEPTS:], is_selected & ~proximal.is_running


def _initialize_primal(batch: Batch, is_selected: Mask) -> ProximalPrimal:
    """Return the primal of the first proximal step, at b = 0 and w = 0, and mark the selected problems as smoothed.

    The hinge loss is smoothed over an interval of g of length (upper − lower)/σ. The first σ is small enough for that
    interval to be at least twice the scale of g: for a C-SVC, the range of scores from −1 to 1.
    """
    states = batch.states
    variables = batch.variables
    features = batch.matrix.kernel_operator.features
    assert features
    n_problems = len(states)
    update_kkt_violation(batch, is_selected)
    states["is_smoothed"] |= is_selected

    # A `violation_scale` that is computed from the intercepts can be near 0 at the start, which would make σ too large.
    # The KKT violation is then the scale of g, if it is larger.
    constant_scale = batch.problems.scale[0]
    gradient_scale = np.full(n_problems, constant_scale or np.maximum(states["violation"], states["violation_scale"]))
    mean_box_width = batch.sum_by_problem(variables.upper - variables.lower) / batch.sizes
    return ProximalPrimal(
        coefficients=np.zeros((n_problems, N_INTERCEPTS + features.n_features)),
        dual_sums=np.zeros((n_problems, N_INTERCEPTS + features.n_features)),
        sigma=np.minimum(mean_box_width / gradient_scale / 2, _MAX_INITIAL_SIGMA / features.typical_squared_norm),
        tolerance=_INEXACT_TOL_FACTOR * gradient_scale,
        is_exact=np.zeros(n_problems, dtype=bool),
    )


def _gather_variables(variables: DualVariables, proximal: _ProximalPointState, indices: Ints) -> NearMarginVariables:
    """Return a contiguous copy of the variables at the sorted `indices`, for Newton's method."""
    return NearMarginVariables(
        offsets=indices.searchsorted(proximal.offsets),
        rows=proximal.rows.take(indices),
        lower=variables.lower.take(indices),
        upper=variables.upper.take(indices),
        constraint_index=variables.constraint_index.take(indices),
        beta=variables.beta.take(indices),
        unclipped_beta=proximal.unclipped_beta.take(indices),
    )


@jit
def _recompute_dual_sums(
    dense: Floats,
    sparse: SparseRows | None,
    variables: DualVariables,
    proximal: _ProximalPointState,
    states: States,
    dual_sums: Floats,
) -> None:
    """Recompute from β each running problem's `l1_norm` and row of `dual_sums`: the two constraints' residuals and Xᵀβ.

    Newton's method updates them incrementally, so they can hold round-off from an earlier, much larger β. `dense` and
    `sparse` are the columns of X.
    """
    beta = variables.beta
    for problem in range(len(dual_sums)):
        if not proximal.is_running[problem]:
            continue
        sums = dual_sums[problem]
        Xt_beta = dual_sums[problem, N_INTERCEPTS:]
        for j in range(len(sums)):
            sums[j] = 0

        l1_norm = 0.0
        for k in get_index_range(proximal.offsets, problem):
            if beta[k] or proximal.initial_beta[k]:
                add_row(dense, sparse, proximal.rows[k], beta[k], Xt_beta)
                sums[np.int64(variables.constraint_index[k])] += beta[k] - proximal.initial_beta[k]
                l1_norm += abs(beta[k])
        states[problem].l1_norm = l1_norm


@jit
def _compute_neg_gradient(
    dense: Floats, sparse: SparseRows | None, proximal: _ProximalPointState, coefficients: Floats, neg_gradient: Floats
) -> None:
    """Write g = p − Xw to `neg_gradient` for each running problem, whose row of `coefficients` is (b, w)."""
    for problem in range(len(coefficients)):
        if not proximal.is_running[problem]:
            continue
        weights = coefficients[problem, N_INTERCEPTS:]
        for k in get_index_range(proximal.offsets, problem):
            neg_gradient[k] = proximal.linear_term[k] - dot_row(dense, sparse, proximal.rows[k], weights)


@jit
def _prepare_next_step(
    variables: DualVariables, proximal: _ProximalPointState, states: States, primal: ProximalPrimal, kernel_scale: float
) -> int:
    """Stop the problems that are finished, and set σ, the tolerance and the variables of the others' next step.

    A problem is finished once it is within its `presolve_tol` or is unbounded, and its last step was solved exactly,
    since only an exact step satisfies the equality constraints. Return the number of problems still running.
    """
    offsets, is_running, _, linear_term, _, unclipped_beta, is_near_margin = proximal
    lower, upper, beta, neg_gradient, _, constraint_index = variables
    n_running = 0
    for problem in range(len(states)):
        if not is_running[problem]:
            continue
        state = states[problem]
        intercepts = (primal.coefficients[problem, 0], primal.coefficients[problem, 1])
        absolute_tol = state.presolve_tol * state.violation_scale

        linear_objective = 0.0  # pᵀβ
        n_unfixed = 0
        for k in get_index_range(offsets, problem):
            linear_objective += beta[k] * linear_term[k]
            n_unfixed += lower[k] < upper[k]  # branch-free, so that the loop vectorises
        squared_norm = 0.0  # ‖Xᵀβ‖²
        for j in range(N_INTERCEPTS, primal.dual_sums.shape[1]):
            squared_norm += primal.dual_sums[problem, j] ** 2

        can_stop = state.violation <= absolute_tol or is_unbounded(state, linear_objective, squared_norm, kernel_scale)
        needs_step = not (can_stop and primal.is_exact[problem])
        is_running[problem] = needs_step

        # σ grows by the factor by which the violation must still fall, up to a limit. Below that limit, the next step
        # may be the last, so it is solved exactly.
        growth = 1.0 if can_stop else min(_MAX_SIGMA_GROWTH, state.violation / absolute_tol)
        sigma = growth * primal.sigma[problem]
        primal.sigma[problem] = sigma
        primal.tolerance[problem] = _INEXACT_TOL_FACTOR * state.violation if growth == _MAX_SIGMA_GROWTH else 0.0

        if needs_step:
            n_running += 1
            band_width = max(state.violation / 2, absolute_tol)
            min_count = min(_MIN_ROWS_PER_COEFFICIENT * primal.coefficients.shape[1], n_unfixed)
            _mark_near_margin(variables, proximal, problem, intercepts, band_width, min_count)

        for k in get_index_range(offsets, problem):
            intercept = intercepts[1] if constraint_index[k] else intercepts[0]
            unclipped_beta[k] = beta[k] + sigma * (neg_gradient[k] - intercept)
            is_near_margin[k] &= needs_step
    return n_running


@jit_subroutine
def _mark_near_margin(
    variables: DualVariables,
    proximal: _ProximalPointState,
    problem: int,
    intercepts: tuple[float, float],
    band_width: float,
    min_count: int,
) -> None:
    """Mark in `proximal.is_near_margin` the variables that would move if their g changed by less than `band_width`.

    The band is doubled until it holds at least `min_count` variables.
    """
    is_near_margin = proximal.is_near_margin
    while True:
        n_marked = 0
        for k in get_index_range(proximal.offsets, problem):
            is_near_margin[k] = _compute_kkt_slack(variables, k, intercepts) < band_width
            n_marked += is_near_margin[k]  # branch-free, so that the loop vectorises
        # Doubling cannot widen a band of 0, inf or NaN, so the loop would not end.
        if n_marked >= min_count or not 0 < band_width < np.inf:
            return
        band_width *= 2


@jit_inline
def _compute_kkt_slack(variables: DualVariables, k: int, intercepts: tuple[float, float]) -> float:
    """Return by how much g[k] must change before β[k] would move. It is at most 0 for a free or a violating variable.

    β[k] increases if g[k] is above its intercept and decreases if it is below, unless a bound prevents it.
    """
    deviation = variables.neg_gradient[k] - (intercepts[1] if variables.constraint_index[k] else intercepts[0])
    beta = variables.beta[k]
    slack_to_increase = -deviation if beta < variables.upper[k] else np.inf
    slack_to_decrease = deviation if beta > variables.lower[k] else np.inf
    return min(slack_to_increase, slack_to_decrease)
