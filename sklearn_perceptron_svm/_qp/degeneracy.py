"""Detecting degenerate dual problems, and solving them through a low-rank factor of the kernel matrix K.

A problem is degenerate if far more samples lie near the margin than have free multipliers β. An example is a rare class
with little signal, where most samples of the other class score almost exactly −1. A small KKT violation then says
little about which multipliers are free at the optimum, so no small candidate set contains them all.

The usual cause is a smooth kernel on few features. K then often has a low numerical rank, and with K ≈ LLᵀ, cvxopt can
afford to optimise all the multipliers at once.

Fields of the batch, its variables and its state records:

- `stage`: how the next outer iteration begins. FLOAT32 and FLOAT64 mean the presolve in that precision, and NO_PRESOLVE
  means cvxopt. In any later stage, the problem is no longer pending: it has left the outer loop.
- `violation`: the KKT violation, in the units of the gradient. Divided by `violation_scale`, it is relative.
- `target_tol`: the relative KKT violation that the solver tries to reach, which is at most the caller's `tol`.
- `n_free`: the number of free variables, those with lower < β < upper.
- `n_stalls`: the number of consecutive outer iterations that stalled, usually because the presolve stopped above its
  tolerance.
- `rank_tried`: the highest rank limit at which a factorisation has been attempted.
- `is_exact`: whether each entry of the gradient is accurate to float64.
- `float64_roundoff`: the error of each entry of the gradient when it is computed in float64.
- `kernel_scale`: a typical K(x, x), that is, a squared length in feature space.
"""

import numpy as np

from .._kernels.features import Features
from .._kernels.low_rank import MAX_FACTOR_RANK, compute_low_rank_features
from .._utils.typing import Floats, Ints, Mask
from .cost_model import MAX_DEGENERATE_CANDIDATES, choose_subproblem_size
from .interior_point import step_qp
from .interior_point.initial_point import PRIMAL_STEP_FACTOR
from .interior_point.preconditioner import MAX_DIRECT_SOLVE_SIZE
from .linear.feature_system import FeatureSystem
from .state import NO_PRESOLVE, Batch, State
from .tolerances import EXACT_TARGET_TOL, MIN_TARGET_TOL

# A problem is degenerate if it has more candidates than this many per free multiplier, plus a constant allowance.
# `MAX_DEGENERATE_CANDIDATES` is how many bounded multipliers of such a problem cvxopt takes in one outer iteration.
_MAX_CANDIDATES_PER_FREE = 1.8
_CANDIDATE_ALLOWANCE = MAX_DEGENERATE_CANDIDATES / 2


def mark_degenerate_problems(batch: Batch, candidate_counts: Ints) -> bool:
    """Set `is_degenerate`, and count a stall, for each newly degenerate problem. Return whether there is any.

    `candidate_counts` is the number of multipliers that each problem would give to cvxopt. The next candidate
    selection admits about `MAX_DEGENERATE_CANDIDATES` bounded ones at most if `is_degenerate` is set, and a stall
    makes cvxopt start far inside the box.
    """
    states = batch.states
    max_candidate_counts = _MAX_CANDIDATES_PER_FREE * states["n_free"] + _CANDIDATE_ALLOWANCE
    # A stalled problem is exempt: its candidate set is widened on purpose, so its size is no evidence of degeneracy.
    is_degenerate = (candidate_counts > max_candidate_counts) & (states["n_stalls"] == 0)
    if not np.count_nonzero(is_degenerate):
        return False

    # At a tiny C or gamma every sample is near the margin too. But the step that cvxopt's usual warm start expects then
    # already spans the box, so such a problem needs no special treatment. That step changes a gradient entry by
    # `PRIMAL_STEP_FACTOR` KKT violations.
    is_degenerate &= _estimate_max_gradient_change(batch) > PRIMAL_STEP_FACTOR * states["violation"]
    states["is_degenerate"] |= is_degenerate
    states["n_stalls"] += is_degenerate
    return bool(is_degenerate.any())


def _estimate_max_gradient_change(batch: Batch) -> Floats:
    """Estimate, for each problem, how much a gradient entry could change if one multiplier went to 0.

    That is the largest |β| times the largest squared distance, in feature space, from the problem's first sample.
    """
    starts = batch.offsets[:-1]
    squared_distances = abs(batch.matrix.compute_distances_from_first())
    return np.maximum.reduceat(squared_distances, starts) * np.maximum.reduceat(abs(batch.variables.beta), starts)


def solve_low_rank_problems(batch: Batch, is_pending: Mask) -> Mask:
    """Optimise all the multipliers of each pending problem that is costly in blocks of K, if K has a low rank.

    A problem is costly if it has stalled repeatedly, or has too many free multipliers for a direct solve. `is_pending`
    has shape (n_problems,). Return a mask of that shape for the problems that were given to cvxopt here.
    """
    states = batch.states
    variables = batch.variables
    # `MAX_DIRECT_SOLVE_SIZE` is the largest block of K that gets a complete Cholesky factor from the start.
    is_costly = (states["n_stalls"] > 1) | (states["n_free"] > MAX_DIRECT_SOLVE_SIZE)
    is_solved = np.zeros_like(is_pending)

    for problem in (is_pending & is_costly).nonzero()[0].tolist():
        start, stop = batch.offsets[problem : problem + 2]
        is_movable = variables.lower[start:stop] < variables.upper[start:stop]
        indices = start + is_movable.nonzero()[0]
        features = _try_low_rank_factorization(batch, states[problem], indices)
        if features is not None:
            _solve_with_factor(batch, problem, indices, features)
            batch.is_exact[start:stop] = True
            is_solved[problem] = True
    return is_solved


def _solve_with_factor(batch: Batch, problem: int, indices: Ints, features: Features) -> None:
    """Optimise one problem's `beta[indices]` as for a linear kernel on `features`, the rows of L.

    The problem's gradient is recomputed from K in float64 before and after, so the error in LLᵀ affects only the step.
    """
    states = batch.states
    problem_mask = np.arange(len(states)) == problem
    batch.recompute_neg_gradient(problem_mask, np.float64)

    # This copy of the state requests the smallest KKT violation that the solver targets, `MIN_TARGET_TOL`, and,
    # through the stall, a start far inside the box.
    qp_states = states[problem_mask]
    qp_states["target_tol"] = MIN_TARGET_TOL
    qp_states["n_stalls"] = 1

    qp_variables = batch.variables.take(indices)
    system = FeatureSystem(features, qp_variables, qp_states, batch.n_constraints)
    # This leaves `qp_variables` unchanged, and records in `qp_states` whether cvxopt succeeded.
    new_beta, _ = step_qp.solve_step_qp(system, qp_variables, qp_states, batch.kernel_scale)

    batch.variables.beta[indices] = new_beta
    states["has_cvxopt_run"][problem] = True
    states["has_cvxopt_succeeded"][problem] = qp_states["has_cvxopt_succeeded"][0]
    batch.recompute_neg_gradient(problem_mask, np.float64)


def _try_low_rank_factorization(batch: Batch, state: State, indices: Ints) -> Features | None:
    """Return the rows of L, where LLᵀ approximates K on `indices`, or None if no affordable rank is accurate enough.

    The rank limit is recorded in `state`, and a problem is tried again only once that limit has more than doubled.
    """
    column_bytes = max(indices.nbytes, 1)  # A float64 column of L is as large as the int64 `indices`.
    max_rank = int(min(_choose_max_rank(state, len(indices)), batch.options.cache_bytes / column_bytes))
    # With a hard margin, the factor's error could decide whether the classes are separable at all.
    # `max_l1_norm` limits ‖β‖₁ in the presolve. A finite box needs no such limit, so it is then inf.
    has_infinite_box = state["max_l1_norm"] < np.inf
    # With a finite box, NO_PRESOLVE means `presolve=False`, where cvxopt already takes all the multipliers, on K.
    if state["stage"] == NO_PRESOLVE or has_infinite_box or max_rank <= 2 * state["rank_tried"]:
        return None
    state["rank_tried"] = max_rank

    # The error allowed in Kβ is the target violation, or the gradient's round-off if that is larger.
    # The target is capped at `EXACT_TARGET_TOL`, the violation at which an ordinary fit ends, because `target_tol` is
    # far looser if many multipliers are free.
    target_violation = min(state["target_tol"], EXACT_TARGET_TOL) * state["violation_scale"]
    max_error = max(target_violation, batch.float64_roundoff[indices].max())
    matrix = batch.matrix.select_submatrix(indices)
    return compute_low_rank_features(matrix, batch.variables.beta[indices], max_error, max_rank)


def _choose_max_rank(state: State, n_multipliers: int) -> float:
    """Return the highest rank at which cvxopt should take all `n_multipliers` of a problem, or 0 if it should not."""
    # So few multipliers fit in the candidate set of even a degenerate problem, so a block of K suffices.
    if n_multipliers <= MAX_DEGENERATE_CANDIDATES:
        return 0
    max_rank = min(MAX_FACTOR_RANK, n_multipliers / 2)
    # No small block contains a degenerate problem's free multipliers, so the cost of a block is no limit.
    if state["is_degenerate"]:
        return max_rank

    # An iteration costs n_multipliers · rank² with the factor, and block_size³ with a block of K.
    block_size = min(n_multipliers, choose_subproblem_size(state["n_free"], state["n_stalls"]))
    break_even_rank = block_size * (block_size / n_multipliers) ** 0.5
    return min(max_rank, break_even_rank)
