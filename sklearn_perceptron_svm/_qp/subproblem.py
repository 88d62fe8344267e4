"""The cvxopt stage of an outer iteration: optimise the candidate multipliers, and update the gradient.

The dual is "minimise ½βᵀKβ − pᵀβ" over a box, with constant sums of the multipliers β. K is the kernel matrix, p is
`linear_term`, and `neg_gradient` is p − Kβ. A problem's candidates are its free multipliers, and those at a bound that
violate or nearly violate the KKT conditions. Its subproblem is the dual over the candidates, with the rest of β fixed.

Fields of the batch, its variables and its state records:

- `stage`: how the next outer iteration begins. FLOAT32 and FLOAT64 mean the presolve in that precision, and NO_PRESOLVE
  means cvxopt. In any later stage, the problem is no longer pending: it has left the outer loop.
- `violation_scale`: the divisor that makes a KKT violation relative.
- `target_tol`: the relative KKT violation that the solver tries to reach, which is at most the caller's `tol`.
- `n_stalls`: the number of consecutive outer iterations that stalled, usually because the presolve stopped above its
  tolerance.
- `n_iter_no_change`: the number of consecutive outer iterations that improved neither the KKT violation nor the
  objective.
- `has_short_rows`: whether products through the sparse rows of a linear kernel's X are cheaper than a block of K.
- `is_exact`: whether each entry of the gradient is accurate to float64.
- `error_scale`: the round-off in K[i, j] is about machine epsilon times √(error_scale[i]·error_scale[j]).
- `roundoff_variance`: the estimated variance of the round-off accumulated in gradient entry i, divided by
  `error_scale[i]`.
- `kernel_scale`: a typical K(x, x), that is, a squared length in feature space.
"""

from typing import Any

import numpy as np

from .._kernels.stored_blocks import StoredBlocks
from .._utils.typing import Floats, Ints, Mask
from . import degeneracy
from .interior_point import step_qp
from .interior_point.block_system import BlockSystem
from .linear.sparse_system import SparseSystem
from .presolve.working_set import select_candidates
from .state import FLOAT32, NO_PRESOLVE, Batch, estimate_gradient_roundoff, estimate_matvec_roundoff
from .tolerances import MAX_FLOAT32_ROUNDOFF_RATIO, MIN_FLOAT32_TOL

# Problems share a cvxopt call until their blocks of K have about this many entries, which fit in the processor's cache.
# A problem with a larger block gets a separate call.
_SHARED_CALL_ENTRY_COUNT = 400_000
# The memory that blocks may take whatever `cache_bytes` is. A shared call must be stored entirely, and it has up to
# twice `_SHARED_CALL_ENTRY_COUNT` entries of 8 bytes.
_MIN_BLOCK_BYTES = 16 * _SHARED_CALL_ENTRY_COUNT
# The number of free multipliers above which sorting the candidates pays, by letting rows of the factor be reused.
_MAX_UNSORTED_FREE_COUNT = 64


def solve_subproblems(batch: Batch, is_pending: Mask) -> None:
    """Solve the subproblem of each problem in `is_pending`, a mask of shape (n_problems,), with cvxopt.

    This updates `beta` and `neg_gradient` in `batch.variables`, and the record of the gradient's round-off. Small
    problems share a call, since most of their cost is Python's overhead.
    """
    states = batch.states
    # A problem that is solved in place through a low-rank factor of K needs no subproblem.
    is_pending = is_pending & ~degeneracy.solve_low_rank_problems(batch, is_pending)

    is_candidate, candidate_counts = _select_subproblem_variables(batch, is_pending)
    # A degenerate problem has far more candidates than free multipliers. Marking it limits them, so select again.
    if degeneracy.mark_degenerate_problems(batch, candidate_counts):
        is_candidate, candidate_counts = _select_subproblem_variables(batch, is_pending)

    # A stalled problem takes a long step, so updating its gradient incrementally leaves significant round-off.
    has_stalled = is_pending & (states["n_stalls"] > 0)
    batch.is_exact &= ~has_stalled.repeat(batch.sizes)
    # `MIN_FLOAT32_TOL` is the smallest relative KKT violation that float32 can reach.
    can_use_float32 = (states["stage"] == FLOAT32) & (states["target_tol"] >= MIN_FLOAT32_TOL) & ~has_stalled
    # Short sparse rows of a linear kernel need no block of K, for as long as the problem makes progress without one.
    uses_sparse_rows = states["has_short_rows"] & (states["n_iter_no_change"] + states["n_stalls"] == 0)

    entry_counts = candidate_counts * candidate_counts
    has_candidates = candidate_counts > 0
    needs_separate_call = (entry_counts > _SHARED_CALL_ENTRY_COUNT) | uses_sparse_rows
    shares_call = has_candidates & ~needs_separate_call
    call_indices = (entry_counts.cumsum() - entry_counts) // _SHARED_CALL_ENTRY_COUNT
    step = np.zeros(len(is_candidate))

    for call_index in sorted(set(call_indices[shares_call].tolist())):
        is_in_call = shares_call & (call_indices == call_index)
        indices = (is_candidate & is_in_call.repeat(batch.sizes)).nonzero()[0]
        _solve_with_blocks(batch, indices, np.float64, step)

    for problem in (has_candidates & needs_separate_call).nonzero()[0].tolist():
        start, stop = batch.offsets[problem : problem + 2]
        indices = start + is_candidate[start:stop].nonzero()[0]
        if uses_sparse_rows[problem]:
            _solve_with_sparse_rows(batch, problem, indices, step)
        elif can_use_float32[problem]:
            _recompute_inaccurate_gradients(batch, problem, indices)
            _solve_with_blocks(batch, indices, np.float32, step)
        else:
            _solve_with_blocks(batch, indices, np.float64, step)

    _update_other_gradients(batch, is_pending, is_candidate, step)


def _select_subproblem_variables(batch: Batch, is_pending: Mask) -> tuple[Mask, Ints]:
    """Return a mask of the candidates, and their number in each problem.

    With `presolve=False`, every multiplier that its bounds do not fix is a candidate.
    """
    states = batch.states
    variables = batch.variables
    is_candidate = select_candidates(variables, batch.offsets, states, is_pending, batch.n_constraints)
    if not batch.options.presolve:
        is_candidate |= (states["stage"] == NO_PRESOLVE).repeat(batch.sizes) & (variables.lower < variables.upper)
    return is_candidate, np.add.reduceat(is_candidate, batch.offsets[:-1], dtype=np.int64)


def _recompute_inaccurate_gradients(batch: Batch, problem: int, indices: Ints) -> None:
    """Recompute one problem's `neg_gradient[indices]` in float64, if its round-off is too large for `target_tol`.

    float32 suffices for the step itself, but the result cannot be more accurate than the gradient that it starts from.
    """
    state = batch.states[problem]
    # float32 tolerates an estimated round-off of `MAX_FLOAT32_ROUNDOFF_RATIO` KKT violations. Half is allowed here.
    max_roundoff = MAX_FLOAT32_ROUNDOFF_RATIO / 2 * state["target_tol"] * state["violation_scale"]
    if estimate_gradient_roundoff(state) > max_roundoff:
        inexact_indices = indices[~batch.is_exact[indices]]
        batch.variables.neg_gradient[inexact_indices] = batch.compute_exact_neg_gradient(inexact_indices)


def _solve_with_sparse_rows(batch: Batch, problem: int, indices: Ints, step: Floats) -> None:
    """Optimise one linear-kernel problem's `beta[indices]` through products with its rows, without a block of K.

    Update `neg_gradient[indices]`, and write the change in β to `step[indices]`.
    """
    variables = batch.variables
    problem_states = batch.states[problem : problem + 1]
    features = batch.matrix.kernel_operator.features
    assert features

    candidates = variables.take(indices)
    candidate_features = features.take(batch.problems.rows[indices])
    system = SparseSystem(candidate_features, candidates, problem_states, batch.n_constraints)
    new_beta, _ = step_qp.solve_step_qp(system, candidates, problem_states, batch.kernel_scale)

    variables.beta[indices] = new_beta
    step[indices] = new_beta - candidates.beta
    variables.neg_gradient[indices] -= batch.matrix.select_submatrix(indices).matvec(step[indices], np.float64)
    batch.is_exact[indices] = False


def _solve_with_blocks(batch: Batch, indices: Ints, dtype: Any, step: Floats) -> None:
    """Optimise `beta[indices]`, of one or more problems, in one cvxopt call on blocks of K that are stored as `dtype`.

    Update `neg_gradient[indices]`, and write the change in β to `step[indices]`. In float64, the gradient is computed
    from scratch before and after the solve. In float32, it is updated incrementally.
    """
    variables = batch.variables
    states = batch.states
    indices = _sort_candidates(batch, indices, dtype)
    candidates = variables.take(indices)

    # `presolve=False` asks for the whole dual in one QP, so no memory limit applies.
    max_bytes = max(batch.options.cache_bytes, _MIN_BLOCK_BYTES) if batch.options.presolve else np.inf
    blocks = StoredBlocks(batch.matrix.select_submatrix(indices), dtype, max_bytes)
    system = BlockSystem(blocks, candidates, states, batch.n_constraints, max_bytes)

    # For any values of the candidates, their negative gradient is base_neg_gradient − blocks @ (values − base_beta).
    if dtype is np.float32:
        base_beta = candidates.beta
        base_neg_gradient = candidates.neg_gradient
    else:
        fixed_beta = variables.beta.copy()
        fixed_beta[indices] = 0
        base_beta = np.zeros(len(indices))
        base_neg_gradient = batch.problems.linear_term[indices] - batch.matrix.matvec(fixed_beta, dtype, indices)
        candidates.neg_gradient[:] = base_neg_gradient - blocks.matvec(candidates.beta)

    new_beta, _ = step_qp.solve_step_qp(system, candidates, states, batch.kernel_scale)

    variables.beta[indices] = new_beta
    step[indices] = new_beta - candidates.beta
    variables.neg_gradient[indices] = base_neg_gradient - blocks.matvec(new_beta - base_beta)
    batch.is_exact[indices] = dtype is np.float64


def _sort_candidates(batch: Batch, indices: Ints, dtype: Any) -> Ints:
    """Return `indices`, reordered within each problem so that its block of K is fast to form and to factor.

    Multipliers far from their bounds come first, as `BlockSystem` prefers. In float32, having a cached kernel column
    takes precedence over that.
    """
    variables = batch.variables
    if batch.states["n_free"].max() > _MAX_UNSORTED_FREE_COUNT:
        distance_to_bound = np.minimum(variables.upper - variables.beta, variables.beta - variables.lower)[indices]
        problem_numbers = batch.offsets.searchsorted(indices, side="right")
        indices = indices[np.lexsort((-distance_to_bound, problem_numbers))]
    if dtype is np.float32:
        indices = batch.matrix.sort_cached_first(indices)
    return indices


def _update_other_gradients(batch: Batch, is_pending: Mask, is_candidate: Mask, step: Floats) -> None:
    """Subtract K·step from `neg_gradient` outside the candidates, and add the product's round-off to its variance.

    Entries that are exact to float64 stay so. The others use float32 if every pending problem is at that stage.
    """
    states = batch.states
    variables = batch.variables
    inexact_dtype = np.float32 if (states["stage"][is_pending] == FLOAT32).all() else np.float64

    for mask, dtype in ((batch.is_exact, np.float64), (~batch.is_exact, inexact_dtype)):
        indices = (mask & ~is_candidate).nonzero()[0]
        if len(indices):
            variables.neg_gradient[indices] -= batch.matrix.matvec(step, dtype, indices)
    states["roundoff_variance"] += (
        estimate_matvec_roundoff(batch.offsets, variables.error_scale, step, inexact_dtype) ** 2
    )
