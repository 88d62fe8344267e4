"""The dual that the ν-classifier and the one-class SVM share.

    minimize ½βᵀKβ    subject to    0 ≤ sign·β ≤ weight,    Σ|β| = a given total in each group

K is the kernel matrix, β holds the signed dual coefficients, and w = Σβ·φ(x) is the weight vector in feature space.

With two groups it finds the nearest points of two classes' reduced convex hulls (Crisp and Burges, 2000), and with one
the point of a hull that is nearest the origin. The scale of the solution is arbitrary, so KKT violations are relative
to the margin ρ that it finds. Where the hulls intersect, w and ρ are 0.

A `TrainingRows` is (offsets, rows, targets, box): problem k has the samples from offsets[k] to offsets[k + 1], and each
sample has a row of K, a target and a box. Here the targets are the signs and the box is the weight. The solver reports
each KKT violation divided by a `violation_scale`, which is its estimate of ρ unless `scale` makes it a constant. It
sets `is_abandoned` for a problem that it stopped because ρ is below the cutoff.

A group's *intercept* is the Lagrange multiplier of its equality constraint. `ZERO_RTOL` is the fraction of its scale
below which a quantity counts as 0.
"""

import numpy as np

from .._kernels.matrix import KernelMatrix
from .._kernels.operators import KernelOperator
from .._qp.problem import DualProblems, QPResult, SolverOptions
from .._utils.tolerances import ZERO_RTOL
from .._utils.typing import Floats, Mask
from .feasible_start import adjust_start_to_totals, start_from_subsample
from .formulations import TrainingRows, WarmStart, round_down_to_power_of_two

# libsvm's default `tol`. It is absolute, so libsvm's solution is noise wherever ρ is smaller.
_LIBSVM_TOL = 1e-3
# ρ counts as round-off below this fraction of the solver's `violation_scale`.
_MIN_RHO_FRACTION = 1e-5


def build_problems(
    samples: TrainingRows, totals: Floats, constraint_index: Mask | None, scale: tuple[float, float, float]
) -> tuple[DualProblems, Floats]:
    """Return the problems in the variables β/beta_scale, without a feasible start, and each problem's `beta_scale`.

    `totals` is each problem's Σ|β| in one group, which the scaling brings into [1, 2). `constraint_index` marks the
    second group, if there is one. `scale` weights (1, first intercept, second intercept) to give the violation's unit.
    """
    offsets, rows, signs, box = samples
    beta_scale = round_down_to_power_of_two(totals)
    # No multiplier can reach 4, and a wider box would loosen the duality gap.
    nonzero_bounds = signs * np.minimum(box / beta_scale.repeat(np.diff(offsets)), 4)
    zeros = np.zeros(len(rows))
    lower = np.minimum(nonzero_bounds, 0)
    upper = np.maximum(nonzero_bounds, 0)
    problems = DualProblems(
        offsets,
        rows,
        linear_term=zeros,
        lower=lower,
        upper=upper,
        start=zeros,
        constraint_index=constraint_index,
        scale=scale,
    )
    return problems, beta_scale


def compute_cutoff(beta_scale: Floats, max_rho: Floats | float, options: SolverOptions) -> Floats:
    """Return the margin ρ below which the solver may abandon a problem that is expensive to solve.

    It is `max_rho`, or the smallest ρ that libsvm would resolve if that is smaller. Both `max_rho` and the result are
    for β in units of `beta_scale`.
    """
    libsvm_resolution = min(options.tol, _LIBSVM_TOL) / beta_scale
    return np.minimum(libsvm_resolution, max_rho)


def add_feasible_start(
    kernel_operator: KernelOperator,
    problems: DualProblems,
    totals: Floats,
    signs: Floats,
    warm_start: WarmStart | None,
    options: SolverOptions,
) -> DualProblems:
    """Return the problems with a start whose groups sum to `totals`: near `warm_start`, or else from a subsample."""
    if warm_start is None:
        return start_from_subsample(kernel_operator, problems, totals, options)

    old_beta, old_neg_gradient, _ = warm_start.to_arrays()
    factor = _compute_warm_start_factor(abs(old_beta), problems, totals).repeat(np.diff(problems.offsets))
    beta: Floats = factor * old_beta
    # The warm start holds signs − Kβ, and this dual has no linear term.
    neg_gradient: Floats = factor * (old_neg_gradient - signs)
    if np.isnan(neg_gradient).any():
        neg_gradient = -KernelMatrix(kernel_operator, problems.rows, problems.offsets).matvec(beta, np.float64)
    # From a `known_point`, a β with its gradient, the solver needs only the columns of K at which the start differs.
    problems = problems._replace(start=beta, known_point=(beta, neg_gradient))
    return adjust_start_to_totals(problems, totals, neg_gradient)


def check_margin(rho: Floats, result: QPResult, options: SolverOptions) -> tuple[Floats, Mask]:
    """Return each problem's KKT violation relative to its margin `rho`, and whether it has a margin.

    It has one if `rho` is well above both its round-off and the violation, or if `max_iter` stopped the solver while
    `rho` was positive.
    """
    # `result.violation_scale` is ρ, but at least a few million times the round-off in ρ.
    violation = result.violation * result.violation_scale / rho
    exceeds_roundoff = rho > _MIN_RHO_FRACTION * result.violation_scale
    has_reached_max_iter = result.n_outer_iterations == options.max_outer_iterations
    is_provisionally_positive = has_reached_max_iter & (rho > result.violation_scale / 2)
    has_margin = exceeds_roundoff & ((violation < 0.5) | is_provisionally_positive) & ~result.is_abandoned
    return violation, has_margin


def _compute_warm_start_factor(magnitudes: Floats, problems: DualProblems, totals: Floats) -> Floats:
    """Return for each problem the factor that scales an earlier solution, with these `magnitudes` |β|, to it.

    If more than two multipliers share the largest ratio to their bound, they were bounded, and the factor puts them on
    the new bounds. Otherwise it makes the mean sum of the groups equal to `totals`.
    """
    starts = problems.offsets[:-1]
    box = problems.upper - problems.lower
    box_fractions = np.divide(magnitudes, box, out=np.zeros(len(box)), where=box > 0)
    max_fraction = np.maximum.reduceat(box_fractions, starts)
    is_bounded = box_fractions > (1 - ZERO_RTOL) * max_fraction.repeat(np.diff(problems.offsets))
    bounded_count = np.add.reduceat(is_bounded, starts, dtype=np.intp)
    group_count = 1 if problems.constraint_index is None else 2
    sum_ratio = np.add.reduceat(magnitudes, starts) / totals / group_count
    return np.where(max_fraction > 0, 1 / np.where(bounded_count > 2, max_fraction, sum_ratio), 0)
