"""The choice of the first presolve for a linear kernel, K = XXᵀ.

The proximal-point method suits many rows with few features, and dual coordinate descent suits sparse rows with many
features. SMO continues afterwards where these do not converge, and runs alone where neither is suitable.

Fields of the batch, its variables and its state records:

- `stage`: FLOAT32 and FLOAT64, which are less than NO_PRESOLVE, mean that SMO runs next in that precision.
  FEATURE_SPACE means that the problem is solved alone, with the weight vector w as a variable.
- `violation`: the KKT violation, in the units of the gradient. Divided by `violation_scale`, it is relative.
- `presolve_tol`: the relative KKT violation at which the presolve stops.
- `coarse_tol`: if set, the caller needs only this relative KKT violation, and it replaces `tol`.
- `n_free`: the number of free variables, those with lower < β < upper.
- `has_short_rows`: whether products through the sparse rows of X are cheaper than a block of K on the free variables.
"""

import numpy as np

from ..._kernels.operators import KernelOperator
from ..._utils.tolerances import ZERO_RTOL
from ..._utils.typing import Ints, Mask
from ..cost_model import MAX_EXPLICIT_FEATURES
from ..optimality import update_kkt_violation
from ..state import FEATURE_SPACE, FLOAT64, NO_PRESOLVE, Batch
from . import coordinate_descent, proximal_point

# The proximal-point method is the first choice only with more rows than this for each feature.
_MIN_ROWS_PER_FEATURE = 10
# It also requires that n_features³, the cost of factorising its Hessian, is below this multiple of X's stored entries.
_MAX_FACTORIZATION_COST_RATIO = 100
# As a fallback, it accepts a Hessian with up to this many features,
_MAX_HESSIAN_FEATURES = 5000
# provided that the features outnumber the rows by no more than this.
_MAX_EXCESS_FEATURES = 100
# Up to this many variables, SMO on one block of K is faster than coordinate descent.
_MAX_SMO_SIZE = 500


def select_presolve_methods(kernel_operator: KernelOperator, sizes: Ints) -> tuple[Mask, Mask]:
    """Return two masks over problems with `sizes` variables: which use proximal point, and which coordinate descent.

    A problem uses at most one of them, and neither unless the kernel is linear.
    """
    features = kernel_operator.features
    no_problems = np.zeros(len(sizes), dtype=bool)
    if not features:
        return no_problems, no_problems

    n_features = features.n_features
    # `MAX_EXPLICIT_FEATURES` is the largest number of weights that cvxopt takes as variables.
    uses_proximal_point = (
        (sizes > _MIN_ROWS_PER_FEATURE * n_features)
        & (n_features**3 < _MAX_FACTORIZATION_COST_RATIO * features.row_length * sizes)
        & (n_features <= MAX_EXPLICIT_FEATURES)
    )
    if not features.points.sparse:
        return uses_proximal_point, no_problems
    return uses_proximal_point, ~uses_proximal_point & (sizes > _MAX_SMO_SIZE)


def is_newton_affordable(n_rows: int, n_features: int) -> bool:
    """Return whether the Hessian of the proximal-point method is small enough to use it as a fallback."""
    return n_features <= min(n_rows + _MAX_EXCESS_FEATURES, _MAX_HESSIAN_FEATURES)


def run_linear_presolve(batch: Batch) -> None:
    """Run the linear kernel's first presolve on each problem that has one, and recompute its negative gradient.

    It does nothing for other kernels. If coordinate descent does not converge, the problem moves to the stage
    FEATURE_SPACE, provided that Newton's method is affordable there.
    """
    kernel_operator = batch.matrix.kernel_operator
    features = kernel_operator.features
    if not features:
        return
    stages = batch.states["stage"]
    prefers_proximal_point, prefers_coordinate_descent = select_presolve_methods(kernel_operator, batch.sizes)
    needs_presolve = stages < NO_PRESOLVE
    uses_proximal_point = prefers_proximal_point & needs_presolve
    uses_coordinate_descent = prefers_coordinate_descent & needs_presolve

    if uses_proximal_point.any():
        proximal_point.run_proximal_point(batch, uses_proximal_point)
        # Any SMO that follows continues from a float64 gradient, in that precision.
        stages[uses_proximal_point] = FLOAT64

    has_descent_converged = np.zeros(len(stages), dtype=bool)
    for problem in uses_coordinate_descent.nonzero()[0].tolist():
        _, has_descent_converged[problem] = coordinate_descent.run_coordinate_descent(batch, problem)
        if not has_descent_converged[problem] and is_newton_affordable(batch.sizes[problem], features.n_features):
            stages[problem] = FEATURE_SPACE

    is_presolved = uses_proximal_point | uses_coordinate_descent
    if is_presolved.any():
        batch.recompute_neg_gradient(is_presolved, np.float64)
    if has_descent_converged.any():
        _accept_descent_solutions(batch, has_descent_converged, features.row_length)


def _accept_descent_solutions(batch: Batch, has_converged: Mask, mean_row_length: float) -> None:
    """Let the problems on which coordinate descent `has_converged` proceed to cvxopt without forming a block of K.

    `mean_row_length` is the mean number of stored entries in a row of X.
    """
    states = batch.states
    update_kkt_violation(batch, has_converged)

    # Coordinate descent only estimates the KKT violation, so it can end slightly above `presolve_tol`. That tolerance
    # is raised to match, or SMO would form a block of K for the last few steps. A caller's `coarse_tol` must be met.
    if not batch.options.coarse_tol:
        violations = np.where(has_converged, states["violation"] / states["violation_scale"], 0)
        # `ZERO_RTOL` keeps round-off from leaving the violation just above the new tolerance.
        states["presolve_tol"] = np.maximum(states["presolve_tol"], (1 + ZERO_RTOL) * violations)

    states["has_short_rows"] = has_converged & (states["n_free"] > mean_row_length)
