"""The ν-classifier (Schölkopf, Smola, Williamson and Bartlett, 2000), and its fallback where ν leaves no margin.

Each class holds half of νW in the dual of `reduced_hulls`, where W is the total weight. Dividing the solution by its
margin ρ gives the C-classifier with C = 1/ρ. If ν is below the overlap of the classes, ρ tends to 0: the exact solution
is then w = 0, or fits the label noise at a very large C and cost. Such a pair of classes is fitted as the C-classifier
at a capped C, which is the ν-classifier for a larger ν.

K is the kernel, w the weight vector in feature space, b the intercept, and β = y·α the dual coefficients for y = ±1.

The dual of `reduced_hulls` is to minimize ½βᵀKβ subject to 0 ≤ α ≤ weight and a fixed Σα in each class. It is solved
for β/beta_scale, where `beta_scale` is a power of 2. A `TrainingRows` is (offsets, rows, targets, box): problem k has
the samples from offsets[k] to offsets[k + 1], and each sample has a row of K, a target and a box. Here the targets are
y and the box is the weight. In the solver's result, `objective` is the dual objective, `gap` the primal objective minus
that, and `squared_norm` is ‖w‖². A kernel operator's `typical_diagonal` is the geometric mean of K(x, x).

A pair *has a margin* if `check_margin` accepts it: ρ exceeds its round-off and twice the absolute KKT violation, and
the solver did not abandon the problem. The test of the violation is relaxed at `max_iter`. `EQUALITY_RTOL` is the
relative tolerance within which two sums count as equal. `ZERO_RTOL` is the fraction of its scale below which a quantity
counts as 0.
"""

import numpy as np

from .._kernels.matrix import KernelMatrix, compute_submatrix, select_evenly_spaced
from .._kernels.operators import KernelOperator
from .._qp.problem import SolverOptions
from .._qp.solver import solve_dual
from .._utils.tolerances import EQUALITY_RTOL, ZERO_RTOL
from .._utils.typing import Floats, Ints, Mask
from .c_svc import solve_c_svc
from .formulations import Certificate, DualSolution, TrainingRows, WarmStart, compute_relative_gap
from .reduced_hulls import add_feasible_start, build_problems, check_margin, compute_cutoff

# The fallback's C, for rows of weight 1 whose variance in feature space is 1.
_CAPPED_C = 30
# The minimum variance in feature space, as a fraction of K(x, x). It keeps C·K within what float64 can resolve.
_MIN_VARIANCE = 1e-8
# Classes count as separable if ‖w‖² is at least this fraction of Σα = ‖w‖² + C·Σslack in the fallback. On separable
# classes the fraction is about ½ if there is no gap between the classes, and larger if there is one. Label noise adds
# slack that no w removes, which reduces the fraction towards 0.
_SEPARABLE_FRACTION = 1 / 3
# They also count as separable if the nearest-neighbor rule has less than this fraction of the fallback's training error
# rate, on a sample of at most this size. Label noise makes that rule worse than the fallback.
_UNDERFIT_RATIO = 0.6
_NEIGHBOR_SAMPLE_SIZE = 1000
# The exact solution is cheap if the fallback misclassifies at most this many rows, which it must then fit.
_MAX_CHEAP_ERROR_COUNT = 50
# The solver's cutoff, which abandons an expensive problem with a small ρ, applies only
# where C = 1/ρ exceeds this, for rows of weight 1 with K(x, x) = 1.
_MIN_C_FOR_CUTOFF = 1000


def require_feasible_nu(nu: float, class_totals: Floats) -> None:
    """Raise ValueError unless each class of every pair weighs at least νW/2. `class_totals` is each class's weight."""
    min_total = class_totals[class_totals > 0].min()
    max_total = class_totals.max()
    max_nu = 2 * min_total / (min_total + max_total)
    if nu > max_nu * (1 + EQUALITY_RTOL):
        # The message rounds the limit down to four significant digits, so that the printed value is feasible.
        decimal_scale = 10.0 ** (3 - np.floor(np.log10(max_nu)))
        printed_max_nu = np.floor(max_nu * decimal_scale + 1e-9) / decimal_scale
        raise ValueError(
            f"The specified nu is infeasible: with classes of total weight {min_total:.4g} and {max_total:.4g}, it can "
            f"be at most {printed_max_nu:.4g}; got {nu}. Lower nu, or balance the classes "
            'with class_weight="balanced".'
        )


def solve_nu_svc(
    nu: float,
    kernel_operator: KernelOperator,
    samples: TrainingRows,
    warm_start: WarmStart | None,
    options: SolverOptions,
) -> DualSolution:
    """Solve each pair of classes for `nu`, or as the capped C-classifier if that leaves it no margin.

    `samples` holds the concatenated pairs, with their weights as `box`. The result is scaled to a margin of 1, and its
    certificate's `box_factor` is each pair's equivalent C.
    """
    solution, has_margin, is_abandoned = _solve_exactly(
        nu, kernel_operator, samples, warm_start, options, has_cutoff=True
    )
    if has_margin.all():
        return solution

    remaining = samples.select_problems(~has_margin)
    remaining_start = _select_warm_start(warm_start, samples.offsets, ~has_margin) if warm_start is not None else None
    fallback = _solve_capped(kernel_operator, remaining, remaining_start, options)

    # The cutoff also stops some problems that do have a margin. Their fallback identifies them.
    needs_retry = is_abandoned[~has_margin] & _should_retry(nu, kernel_operator, remaining, fallback)
    if needs_retry.any():
        fallback_start = WarmStart(fallback.beta, fallback.neg_gradient)
        retry_start = _select_warm_start(fallback_start, remaining.offsets, needs_retry)
        retried = remaining.select_problems(needs_retry)
        exact, is_solved, _ = _solve_exactly(nu, kernel_operator, retried, retry_start, options, has_cutoff=False)
        _overwrite_pairs(fallback, remaining.offsets, needs_retry, exact, is_solved)

    _overwrite_pairs(solution, samples.offsets, ~has_margin, fallback, is_valid=np.ones(len(needs_retry), dtype=bool))
    return solution


def _solve_exactly(
    nu: float,
    kernel_operator: KernelOperator,
    samples: TrainingRows,
    warm_start: WarmStart | None,
    options: SolverOptions,
    *,
    has_cutoff: bool,
) -> tuple[DualSolution, Mask, Mask]:
    """Return the ν-classifiers, which of them have a margin, and which the cutoff stopped before that was known.

    The entries of a pair without a margin are undefined.
    """
    offsets, _, signs, box = samples
    first_weight = np.add.reduceat(box * (signs > 0), offsets[:-1])
    second_weight = np.add.reduceat(box * (signs < 0), offsets[:-1])
    # In a cross-validation fold a class can weigh less than half of νW.
    totals = np.minimum(nu * (first_weight + second_weight) / 2, np.minimum(first_weight, second_weight))
    # Violations are relative to ρ, which is half the difference between the two classes' intercepts.
    # `scale` gives that divisor as coefficients of (1, first intercept, second intercept).
    problems, beta_scale = build_problems(samples, totals, constraint_index=signs < 0, scale=(0.0, -0.5, 0.5))
    if has_cutoff:
        max_rho = kernel_operator.typical_diagonal * _compute_mean_weights(samples) / _MIN_C_FOR_CUTOFF / beta_scale
        problems = problems._replace(cutoff=compute_cutoff(beta_scale, max_rho, options))
    problems = add_feasible_start(kernel_operator, problems, totals / beta_scale, signs, warm_start, options)
    result = solve_dual(kernel_operator, problems, options)

    # The two classes' intercepts are b − ρ and b + ρ.
    rho = result.intercepts @ [-0.5, 0.5]
    intercept = result.intercepts @ [0.5, 0.5]
    violation, has_margin = check_margin(rho, result, options)

    # Divide the solution by ρ.
    factor = np.where(has_margin, 1 / rho, 0)
    gap = compute_relative_gap(result.objective + result.gap, result.objective)
    certificate = Certificate.from_qp_result(result, factor * intercept, gap, beta_scale)._replace(
        violation=violation, box_factor=factor / beta_scale, squared_norm=factor**2 * result.squared_norm
    )
    weights = {problem: factor[problem] * vector for problem, vector in result.weights.items()}
    row_factor = factor.repeat(np.diff(offsets))
    beta = row_factor * result.beta
    neg_gradient = signs + row_factor * result.neg_gradient  # y − Kβ, as in a C-classifier
    solution = DualSolution(beta, neg_gradient, certificate, result.n_outer_iterations, weights)
    return solution, has_margin, result.is_abandoned


def _solve_capped(
    kernel_operator: KernelOperator, samples: TrainingRows, warm_start: WarmStart | None, options: SolverOptions
) -> DualSolution:
    """Return the C-classifiers at a C that does not depend on the units of the kernel or of the weights."""
    C = _CAPPED_C / _compute_variances(kernel_operator, samples) / _compute_mean_weights(samples)
    box = C.repeat(np.diff(samples.offsets)) * samples.box
    solution = solve_c_svc(kernel_operator, samples._replace(box=box), warm_start, options)
    return solution._replace(certificate=solution.certificate._replace(box_factor=C))


def _should_retry(nu: float, kernel_operator: KernelOperator, samples: TrainingRows, fallback: DualSolution) -> Mask:
    """For each pair, whether its fallback shows that the exact solution has a margin, or is cheap."""
    offsets, rows, signs, box = samples
    starts = offsets[:-1]
    certificate = fallback.certificate
    alpha_sums = np.add.reduceat(abs(fallback.beta), starts)
    slacks = signs * (fallback.neg_gradient - certificate.intercept.repeat(np.diff(offsets)))
    error_counts = np.add.reduceat((slacks > 1) & (box > 0), starts, dtype=np.intp)

    # The fallback's ν is Σα/(C·W), and falls as C grows. If it is at most `nu`, the exact C is within the cap.
    is_within_cap = alpha_sums <= nu * certificate.box_factor * np.add.reduceat(box, starts)
    is_separable = certificate.squared_norm >= _SEPARABLE_FRACTION * alpha_sums
    should_retry = is_within_cap | is_separable | (error_counts <= _MAX_CHEAP_ERROR_COUNT)

    # A radial kernel, whose diagonal is constant, can follow any boundary, but needs a large C for a complex one.
    if np.ptp(kernel_operator.diagonal) <= ZERO_RTOL * kernel_operator.typical_diagonal:
        for pair in np.flatnonzero(~should_retry):
            indices = offsets[pair] + np.flatnonzero(box[offsets[pair] : offsets[pair + 1]])
            neighbor_error_rate = _estimate_neighbor_error_rate(kernel_operator, rows[indices], signs[indices])
            should_retry[pair] = neighbor_error_rate < _UNDERFIT_RATIO * error_counts[pair] / len(indices)
    return should_retry


def _estimate_neighbor_error_rate(kernel_operator: KernelOperator, rows: Ints, signs: Floats) -> float:
    """Return the fraction of a sample of rows whose nearest neighbor by a radial kernel is of the other class."""
    sample = select_evenly_spaced(len(rows), _NEIGHBOR_SAMPLE_SIZE)
    similarities = compute_submatrix(kernel_operator, rows[sample])
    np.fill_diagonal(similarities, -np.inf)
    neighbors = sample[similarities.argmax(axis=1)]
    return float(np.mean(signs[neighbors] != signs[sample]))


def _compute_mean_weights(samples: TrainingRows) -> Floats:
    """Return each pair's mean weight over its distinct rows of positive weight."""
    starts = samples.offsets[:-1]
    return np.add.reduceat(samples.box, starts) / np.add.reduceat(samples.box > 0, starts, dtype=np.intp)


def _compute_variances(kernel_operator: KernelOperator, samples: TrainingRows) -> Floats:
    """Return each pair's weighted variance in feature space: the mean of K(x, x) less the mean of K(x, x′).

    It is limited to a typical K(x, x), so that a few rows of large norm do not dominate it.
    """
    offsets, rows, _, box = samples
    starts = offsets[:-1]
    fractions = box / np.add.reduceat(box, starts).repeat(np.diff(offsets))
    row_means = KernelMatrix(kernel_operator, rows, offsets).matvec(fractions, np.float64)
    variances = np.add.reduceat(fractions * (kernel_operator.diagonal[rows] - row_means), starts)
    return np.clip(abs(variances), _MIN_VARIANCE * kernel_operator.typical_diagonal, kernel_operator.typical_diagonal)


def _select_warm_start(warm_start: WarmStart, offsets: Ints, is_selected: Mask) -> WarmStart:
    """Return a copy of `warm_start` for the selected pairs."""
    row_mask = is_selected.repeat(np.diff(offsets))
    return WarmStart._make(array[row_mask] for array in warm_start.to_arrays())


def _overwrite_pairs(
    solution: DualSolution, offsets: Ints, is_selected: Mask, update: DualSolution, is_valid: Mask
) -> None:
    """Overwrite the selected pairs of `solution` in place with those of `update` for which `is_valid` is true.

    `update` and `is_valid` cover only the selected pairs.
    """
    sizes = np.diff(offsets)
    selected_pairs = np.flatnonzero(is_selected)
    is_valid_row = is_valid.repeat(sizes[selected_pairs])
    pairs = selected_pairs[is_valid]
    rows = np.flatnonzero(is_selected.repeat(sizes))[is_valid_row]

    solution.beta[rows] = update.beta[is_valid_row]
    solution.neg_gradient[rows] = update.neg_gradient[is_valid_row]
    solution.n_outer_iterations[pairs] = update.n_outer_iterations[is_valid]
    for field, updated_field in zip(solution.certificate, update.certificate, strict=True):
        field[pairs] = updated_field[is_valid]
    for index, pair in zip(np.flatnonzero(is_valid).tolist(), pairs.tolist(), strict=True):
        solution.weights.pop(pair, None)
        if index in update.weights:
            solution.weights[pair] = update.weights[index]
