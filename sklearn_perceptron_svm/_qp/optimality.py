"""The KKT violation, and the optimality certificate, which is accurate to float64.

The problem is to minimise ½βᵀKβ − pᵀβ subject to lower ≤ β ≤ upper and one or two equality constraints, each of which
fixes the sum of its variables. g = p − Kβ is the negative gradient. As in libsvm, the up set of a constraint holds its
variables with β < upper, and the low set those with β > lower. A variable in both is free. With

    g_max = max{g : up set}    and    g_min = min{g : low set},

the KKT violation is the largest g_max − g_min over the constraints, and β is optimal if it is not positive. The
intercept of a constraint is its Lagrange multiplier, which equals the g of its free variables at the optimum.

Problem k has the variables `offsets[k]:offsets[k + 1]` and the record `states[k]`. Each function updates only the
problems in the mask `is_pending`.

Fields of the batch, its variables and its state records:

- `violation_scale`: the divisor that makes a KKT violation relative. It is a constant, or the margin ρ of a ν-SVC or a
  one-class SVM, which is computed from the intercepts.
- `min_violation_scale`: the lower bound that round-off sets on ρ, or 0 if `violation_scale` is constant.
- `error_scale`: the round-off in K[i, j] is about machine epsilon times √(error_scale[i]·error_scale[j]).
- `mean_error_scale`: the mean of `error_scale` over a problem's variables.
- `roundoff_variance`: the estimated variance of the round-off accumulated in gradient entry i, divided by
  `error_scale[i]`.
- `is_exact`: whether each entry of the gradient is accurate to float64.
"""

import math
from typing import Any

import numpy as np

from .._numba.jit import get_index_range, jit, jit_subroutine
from .._utils.tolerances import ROUNDOFF_BOUND_FACTOR, ROUNDOFF_ULPS, SCORE_RTOL, SUMMATION_RTOL, TINY
from .._utils.typing import Floats, Ints, Mask
from .state import EPSILON, Batch, DualVariables, States, estimate_matvec_roundoff
from .tolerances import DEFAULT_PRESOLVE_TOL, EXACT_TARGET_TOL, INNER_TOL_FACTOR, MIN_FLOAT32_TOL, MIN_TARGET_TOL

# All the bits of a float64 except its sign.
_MAGNITUDE_BITS = 2**63 - 1
_FLOAT64_EPSILON = EPSILON[np.float64]

# A problem with more free variables than this is solved only to an approximate target, which float32 can reach.
_MAX_FREE_FOR_EXACT_TARGET = 1100
# The approximate target is the relative KKT violation after the presolve, divided by this.
_APPROXIMATE_TARGET_REDUCTION = 5.5
# A smaller relative KKT violation after the presolve, as a warm start can leave, counts as this one.
_MIN_INITIAL_VIOLATION = 2e-4
# The duality gap that the approximate and the exact target may leave, as a fraction of the objective.
_APPROXIMATE_GAP_RTOL = 0.04
_EXACT_GAP_RTOL = 1e-4


@jit_subroutine
def to_sortable_int(value: float) -> Any:
    """Map a float64 to an int64 with the same ordering. LLVM vectorises a maximum of integers, but not of floats.

    The bits of a non-negative float already sort correctly. A negative float has its magnitude bits inverted.
    """
    bits = np.float64(value).view(np.int64)
    return bits ^ ((bits >> 63) & _MAGNITUDE_BITS)


@jit_subroutine
def from_sortable_int(key: int) -> float:
    """Invert `to_sortable_int`."""
    return np.int64(key ^ ((key >> 63) & _MAGNITUDE_BITS)).view(np.float64)


def update_kkt_violation(batch: Batch, is_pending: Mask) -> None:
    """Run `compute_kkt_violation` on all the variables of a batch."""
    compute_kkt_violation(
        batch.variables, batch.offsets, batch.states, is_pending, batch.n_constraints, batch.problems.scale
    )


@jit
def compute_kkt_violation(
    variables: DualVariables,
    offsets: Ints,
    states: States,
    is_pending: Mask,
    n_constraints: int,
    scale: tuple[float, float, float],
) -> None:
    """Write `g_max`, `g_min`, `intercept`, `violation`, `n_free` and `violation_scale` to each pending state.

    `violation_scale` is |scale[0] + scale[1]·intercept[0] + scale[2]·intercept[1]|, and at least
    `min_violation_scale`. For a C-SVC, `scale` is (1, 0, 0), so it is the constant 1.
    """
    for problem in range(len(states)):
        if not is_pending[problem]:
            continue
        state = states[problem]
        state.violation = -np.inf
        state.n_free = 0

        for constraint in range(n_constraints):
            g_max, g_min, n_free = _find_kkt_interval(variables, offsets, problem, constraint)
            state.g_max[constraint] = g_max
            state.g_min[constraint] = g_min
            state.violation = max(state.violation, g_max - g_min)
            state.n_free += n_free

            # The intercept is the midpoint, or the finite end if one set is empty. If both are, it keeps its value.
            if g_max > -np.inf or g_min < np.inf:
                if g_max == -np.inf:
                    state.intercept[constraint] = g_min
                elif g_min == np.inf:
                    state.intercept[constraint] = g_max
                else:
                    state.intercept[constraint] = (g_max + g_min) / 2

        violation_scale = scale[0] + scale[1] * state.intercept[0] + scale[2] * state.intercept[1]
        state.violation_scale = max(abs(violation_scale), state.min_violation_scale)


@jit_subroutine
def _find_kkt_interval(
    variables: DualVariables, offsets: Ints, problem: int, constraint: int
) -> tuple[float, float, int]:
    """Return g_max, g_min and the number of free variables of one constraint. An empty set gives −inf or inf."""
    lower, upper, beta, neg_gradient, _, constraint_index = variables
    g_max_key = to_sortable_int(-np.inf)
    negated_g_min_key = to_sortable_int(-np.inf)
    n_free = 0

    # The loop is branch-free so that it vectorises.
    for k in get_index_range(offsets, problem):
        in_constraint = constraint_index[k] == constraint
        g = neg_gradient[k]
        in_up_set = in_constraint & (beta[k] < upper[k])
        in_low_set = in_constraint & (beta[k] > lower[k])
        g_max_key = max(g_max_key, to_sortable_int(g if in_up_set else -np.inf))
        negated_g_min_key = max(negated_g_min_key, to_sortable_int(-g if in_low_set else -np.inf))
        n_free += in_up_set & in_low_set
    return from_sortable_int(g_max_key), -from_sortable_int(negated_g_min_key), n_free


def refine_gradients(batch: Batch, is_pending: Mask) -> None:
    """Recompute in float64 every entry of g that the certificate depends on, and update the KKT violation.

    These are the entries of the support vectors, and any other that its accumulated round-off could make a violator.
    Recomputing changes g_max, g_min and the round-off estimate, so it is repeated until no such entry is left.
    """
    variables = batch.variables
    offsets = batch.offsets
    states = batch.states
    matvec_roundoff = estimate_matvec_roundoff(offsets, variables.error_scale, variables.beta, np.float64)

    while True:
        update_kkt_violation(batch, is_pending)
        needs_refinement = np.zeros(len(batch.matrix), dtype=bool)
        n_marked = _mark_gradients_to_refine(
            variables,
            offsets,
            states,
            is_pending,
            matvec_roundoff,
            batch.is_exact,
            needs_refinement,
            batch.float64_roundoff,
        )
        if n_marked == 0:
            return
        indices = needs_refinement.nonzero()[0]
        exact_neg_gradient = batch.compute_exact_neg_gradient(indices)

        # Raise the round-off estimate until every observed error is within two of its standard deviations. The bound
        # on the other entries is then several times the largest error observed.
        problem_indices = offsets.searchsorted(indices, side="right") - 1
        error_scale = np.maximum(variables.error_scale[indices], states["mean_error_scale"][problem_indices])
        observed_errors = exact_neg_gradient - variables.neg_gradient[indices]
        np.fmax.at(states["roundoff_variance"], problem_indices, observed_errors**2 / (4 * error_scale))

        variables.neg_gradient[indices] = exact_neg_gradient
        batch.is_exact[indices] = True


@jit
def _mark_gradients_to_refine(
    variables: DualVariables,
    offsets: Ints,
    states: States,
    is_pending: Mask,
    matvec_roundoff: Floats,
    is_exact: Mask,
    needs_refinement: Mask,
    float64_roundoff: Floats,
) -> int:
    """Mark in `needs_refinement` the entries of g that must be recomputed in float64, and return their number.

    An entry is exempt if it `is_exact` already, or if β = 0 and it satisfies the KKT conditions whatever its round-off.
    Also write to `float64_roundoff` the error that each entry has even in float64. It is derived from
    `matvec_roundoff`, each problem's error in a float64 Kβ per unit of √error_scale.
    """
    lower, upper, beta, neg_gradient, error_scale, constraint_index = variables
    n_marked = 0
    for problem in range(len(states)):
        if not is_pending[problem]:
            continue
        state = states[problem]
        # `ROUNDOFF_BOUND_FACTOR` turns a standard deviation into a bound.
        accumulated_roundoff = ROUNDOFF_BOUND_FACTOR * math.sqrt(state.roundoff_variance)

        for k in get_index_range(offsets, problem):
            # The error of the product Kβ, plus that of rounding g itself, whose typical size is `violation_scale`.
            # `ROUNDOFF_ULPS` is the latter in machine epsilons.
            float64_roundoff[k] = (
                math.sqrt(error_scale[k]) * matvec_roundoff[problem]
                + ROUNDOFF_ULPS * _FLOAT64_EPSILON * state.violation_scale
            )
            # The accumulated error includes SMO's rounding of g after each step, which is the same for every entry and
            # is recorded relative to `mean_error_scale`. That is therefore a lower limit here. The error of a single
            # product, above, depends only on the entry's own row of K.
            roundoff_bound = (
                math.sqrt(max(error_scale[k], state.mean_error_scale)) * accumulated_roundoff + float64_roundoff[k]
            )
            g_max = state.g_max[np.int64(constraint_index[k])]
            g_min = state.g_min[np.int64(constraint_index[k])]

            # A variable in the up set must lie below both g_max and g_min, and one in the low set above both.
            is_certainly_optimal = (beta[k] == upper[k] or neg_gradient[k] + roundoff_bound < min(g_max, g_min)) and (
                beta[k] == lower[k] or neg_gradient[k] - roundoff_bound > max(g_max, g_min)
            )
            needs_refinement[k] = not (is_exact[k] or (is_certainly_optimal and beta[k] == 0))
            if needs_refinement[k]:
                n_marked += 1
    return n_marked


def update_certificate(batch: Batch, is_pending: Mask) -> None:
    """Compute the certificate of each pending problem. `update_kkt_violation` must have run on the current g."""
    problems = batch.problems
    # The batch may have clipped very large bounds, but the certificate refers to the original ones.
    variables = batch.variables._replace(lower=problems.lower, upper=problems.upper)
    _compute_certificate(
        variables,
        problems.linear_term,
        batch.float64_roundoff,
        batch.offsets,
        batch.states,
        is_pending,
        batch.options.tol,
    )


@jit
def _compute_certificate(
    variables: DualVariables,
    linear_term: Floats,
    float64_roundoff: Floats,
    offsets: Ints,
    states: States,
    is_pending: Mask,
    tol: float,
) -> None:
    """Write the certificate, the final intercepts and the solver's target to each pending state.

    The certificate is `violation_upper_bound` (the KKT violation under the least favourable round-off), `objective`
    (pᵀβ − ½βᵀKβ), `squared_norm` (βᵀKβ) and the duality `gap`. `target_tol` is the relative KKT violation to reach, and
    `initial_violation` is the relative one at the first call.

    `float64_roundoff` is the error of each entry of g. With the intercept b, the duality gap is

        Σ (upper − β)·max(g − b, 0) + (β − lower)·max(b − g, 0).
    """
    lower, upper, beta, neg_gradient, _, constraint_index = variables
    for problem in range(len(states)):
        if not is_pending[problem]:
            continue
        state = states[problem]

        # Bound the KKT violation, with each g moved by its round-off, and estimate the intercepts.
        state.violation_upper_bound = 0.0
        free_box_width = 0.0  # Σ(upper − lower) over the free variables with finite bounds
        for constraint in range(2):
            g_max = -np.inf
            g_min = np.inf
            free_gradient_sum = 0.0
            n_free = 0
            for k in get_index_range(offsets, problem):
                if constraint_index[k] == constraint:
                    in_up_set = beta[k] < upper[k]
                    in_low_set = beta[k] > lower[k]
                    g_max = max(g_max, neg_gradient[k] + float64_roundoff[k] if in_up_set else -np.inf)
                    g_min = min(g_min, neg_gradient[k] - float64_roundoff[k] if in_low_set else np.inf)
                    if in_up_set and in_low_set:
                        free_gradient_sum += neg_gradient[k]
                        n_free += 1
                        free_box_width += upper[k] - lower[k] if upper[k] - lower[k] < np.inf else 0.0
            state.violation_upper_bound = max(state.violation_upper_bound, g_max - g_min)
            if n_free:
                state.intercept[constraint] = _choose_intercept(
                    variables, offsets, problem, constraint, state.violation_scale, free_gradient_sum / n_free
                )

        # Compute the objective and the duality gap, using Kβ = p − g.
        linear_objective = 0.0  # pᵀβ
        squared_norm = 0.0
        gap = 0.0
        for k in get_index_range(offsets, problem):
            linear_objective += beta[k] * linear_term[k]
            squared_norm += beta[k] * (linear_term[k] - neg_gradient[k])
            deviation = neg_gradient[k] - state.intercept[np.int64(constraint_index[k])]
            # A deviation of 0 is skipped, since its product with an infinite bound would be NaN.
            gap += deviation * ((upper[k] if deviation > 0 else lower[k]) - beta[k]) if deviation else 0.0
        state.objective = linear_objective - squared_norm / 2
        state.squared_norm = squared_norm
        state.gap = gap

        if not state.initial_violation:
            state.initial_violation = state.violation / state.violation_scale
        # The gap is at most about the absolute violation times `free_box_width`.
        critical_violation = abs(state.objective) / (free_box_width * state.violation_scale + TINY)
        state.target_tol = _choose_target_tol(tol, state.n_free, state.initial_violation, critical_violation)


@jit_subroutine
def _choose_intercept(
    variables: DualVariables,
    offsets: Ints,
    problem: int,
    constraint: int,
    violation_scale: float,
    mean_free_gradient: float,
) -> float:
    """Return the intercept of a constraint that has free variables.

    As in libsvm, it is their mean g, `mean_free_gradient`. But a variable can be free only because it absorbed the
    round-off in Σβ. If every free variable is that close to a bound, they are treated as bounded, and the intercept is
    the midpoint of g_max and g_min, provided that both are finite.
    """
    lower, upper, beta, neg_gradient, error_scale, constraint_index = variables
    sum_roundoff = 0.0
    for k in get_index_range(offsets, problem):
        sum_roundoff += SUMMATION_RTOL * abs(beta[k])

    g_max = -np.inf
    g_min = np.inf
    for k in get_index_range(offsets, problem):
        if constraint_index[k] == constraint and lower[k] < upper[k]:
            # A distance to a bound is negligible if it is round-off, hardly changes g, and is small beside the box.
            # A third of the box keeps a variable from being near both bounds, so it stays in at least one set.
            # `SCORE_RTOL` is the relative change in g that is negligible.
            bound_tol = min(sum_roundoff, SCORE_RTOL * violation_scale / error_scale[k], (upper[k] - lower[k]) / 3)
            in_up_set = beta[k] < upper[k] - bound_tol
            in_low_set = beta[k] > lower[k] + bound_tol
            if in_up_set and in_low_set:
                return mean_free_gradient
            if in_up_set:
                g_max = max(g_max, neg_gradient[k])
            else:
                g_min = min(g_min, neg_gradient[k])
    return (g_max + g_min) / 2 if g_min - g_max < np.inf else mean_free_gradient


@jit_subroutine
def _choose_target_tol(tol: float, n_free: int, initial_violation: float, critical_violation: float) -> float:
    """Return the relative KKT violation that the solver should reach, which is at most `tol`.

    The target is normally the constant `EXACT_TARGET_TOL`. With many free variables that is expensive, so the target is
    a fraction of `initial_violation`, the one that the first presolve left, provided that float32 can reach it
    (`MIN_FLOAT32_TOL`). Both targets stay well below `critical_violation`, at which the duality gap could be as large
    as the objective, but that never lowers them below `MIN_TARGET_TOL`.
    """
    # The upper limit is the violation that the presolve's inner solvers target by default.
    presolve_violation = min(max(initial_violation, _MIN_INITIAL_VIOLATION), INNER_TOL_FACTOR * DEFAULT_PRESOLVE_TOL)
    approximate_tol = min(
        tol, presolve_violation / _APPROXIMATE_TARGET_REDUCTION, _APPROXIMATE_GAP_RTOL * critical_violation
    )
    if n_free > _MAX_FREE_FOR_EXACT_TARGET and approximate_tol >= MIN_FLOAT32_TOL:
        return approximate_tol
    return min(tol, EXACT_TARGET_TOL, max(_EXACT_GAP_RTOL * critical_violation, MIN_TARGET_TOL))
