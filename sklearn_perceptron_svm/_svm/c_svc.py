"""The C-classifier, whose primal problem for labels y = ±1 is

    minimize ½‖w‖² + Σᵢ boxᵢ·ξᵢ    subject to    yᵢ·f(xᵢ) ≥ 1 − ξᵢ,    ξ ≥ 0

where f(x) = w·φ(x) + b, the ξ are the slacks, and box = C·weight. An infinite box gives the hard margin.

A `TrainingRows` is (offsets, rows, targets, box): problem k has the samples from offsets[k] to offsets[k + 1], and each
sample has a row of K, a target and a box. The targets are the labels y. In the solver's result, `objective` is the dual
objective, `gap` the primal objective minus that, and `squared_norm` is ‖w‖².
"""

import numpy as np

from .._kernels.operators import KernelOperator
from .._qp.problem import DualProblems, QPResult, SolverOptions
from .._qp.solver import solve_dual
from .formulations import Certificate, DualSolution, TrainingRows, WarmStart, compute_relative_gap, require_separable
from .warm_start import project_warm_start


def solve_c_svc(
    kernel_operator: KernelOperator, samples: TrainingRows, warm_start: WarmStart | None, options: SolverOptions
) -> DualSolution:
    """Solve the dual of each binary problem in `samples`, in the variables β = y·α:

        maximize yᵀβ − ½βᵀKβ    subject to    Σβ = 0,    0 ≤ y·β ≤ box

    K is the kernel matrix of `kernel_operator`. The arrays of `warm_start` and of the result have an entry for each
    sample, and those of `warm_start` are overwritten. Raise NotSeparableError if a hard margin does not exist.
    """
    offsets, rows, signs, box = samples
    lower = np.minimum(signs * box, 0)
    upper = np.maximum(signs * box, 0)

    start = np.zeros(len(rows))
    known_point = None
    if warm_start is not None:
        beta, neg_gradient, C_ratios = warm_start.to_arrays()
        # Scale `beta` and `neg_gradient` to the new C in place, and write a feasible point near them to `start`.
        project_warm_start(offsets, signs, lower, upper, C_ratios, beta, neg_gradient, start)
        if not np.isnan(neg_gradient).any():
            # From a nearby point with a known gradient, the solver needs fewer columns of K for its initial gradient.
            known_point = (beta, neg_gradient)

    problems = DualProblems(offsets, rows, signs, lower, upper, start, known_point=known_point)
    result = solve_dual(kernel_operator, problems, options)
    require_separable(result.is_unbounded)
    certificate = _build_certificate(problems, result)
    return DualSolution(result.beta, result.neg_gradient, certificate, result.n_outer_iterations, result.weights)


def _build_certificate(problems: DualProblems, result: QPResult) -> Certificate:
    """Return the certificate, with the duality gap of the better of two feasible primal points."""
    offsets = problems.offsets
    signs = problems.linear_term  # The linear term of this dual is y.
    intercept = result.intercepts[:, 0]

    # `neg_gradient` is y − Kβ, so this is 1 − y·f(x).
    slacks = signs * (result.neg_gradient - intercept.repeat(offsets[1:] - offsets[:-1]))
    has_weight = problems.lower < problems.upper
    max_slack = np.maximum.reduceat(slacks * has_weight, offsets[:-1])

    # The first point is (w, b) with its slacks, whose round-off a large or infinite C magnifies. If the classes are
    # separated, the second is (w, b)/(1 − max_slack), which has no slack.
    rescaled_objective = result.squared_norm / 2 / np.maximum(1 - max_slack, 0) ** 2
    rescaled_objective = np.where(result.squared_norm > 0, rescaled_objective, np.inf)
    primal_objective = np.minimum(result.objective + result.gap, rescaled_objective)
    return Certificate.from_qp_result(result, intercept, compute_relative_gap(primal_objective, result.objective))
