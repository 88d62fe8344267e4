"""The outer loop that minimises the objective of penalised logistic regression:

    l1·‖w‖₁ + l2·½‖w‖² + Σ sample_weight·cross-entropy

Each iteration computes a search direction, runs a line search, and tests for termination. The direction is a proximal
Newton step if l1 > 0, and a preconditioned L-BFGS step otherwise.

A fit converges when the relative duality gap is within `tol`, or when a newly built Hessian predicts a negligible
decrease and no probability is still falling. An iteration is called flat if its predicted relative decrease of the
objective is at most `tol`.

An `Iterate` holds `parameters`, of shape (n_features + 1, n_outputs) with the intercepts in the last row, and the
objective's `value` there. Its `gradient` excludes the L1 term. Its `probabilities` has shape (n_outputs, n_samples). It
holds each class's predicted probability, or for two classes that of each sample's incorrect class. A *restart* discards
the L-BFGS correction pairs (the *history*) and builds a new Hessian. It is redundant if the last direction already came
from such a Hessian.
"""

import math
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from ..._utils.progress import ProgressCallback, discard_progress
from ..._utils.typing import Floats
from ..rows import OVERFLOW_MESSAGE
from .duality_gap import is_gap_within_tol
from .line_search import SLOPE_RTOL, search_step_size
from .objective import Iterate, Objective
from .proximal_newton import ProximalNewtonDirections
from .quasi_newton import QuasiNewtonDirections
from .separation import SeparationDetector

# Newton's method has stalled after this many consecutive flat iterations. Only round-off in the Hessian causes so many.
_MAX_FLAT_ITERATIONS = 200
# A probability is still falling if an iteration divides it by more than this.
_MAX_STABLE_PROBABILITY_RATIO = 1.3

# A large problem starts from a coarse fit to every 13th sample. The stride is prime, as datasets are often periodic.
_COARSE_STRIDE = 13
# The coarse fit needs an `Objective.evaluation_cost` above this, in units of one entry of a dense X, and more than
# this many samples per parameter.
_COARSE_MIN_COST = 1_000_000
_COARSE_MIN_SAMPLES_PER_PARAMETER = 15
# `tol` and `max_iter` of the coarse fit.
_COARSE_TOL = 1e-2
_COARSE_MAX_ITER = 10


class TerminationReason(Enum):
    CONVERGED = auto()
    SEPARABLE = auto()  # There is no penalty and the classes are separated, so no minimum exists.
    MAX_ITER_REACHED = auto()
    STALLED = auto()  # Round-off prevents further progress.


class MinimizationResult(NamedTuple):
    parameters: Floats  # of shape (n_features + 1, n_outputs), with the intercepts in the last row
    objective_values: list[float]  # after each iteration
    termination_reason: TerminationReason


@np.errstate(all="ignore")
def minimize_objective(
    objective: Objective,
    initial_parameters: Floats | None,
    tol: float,
    max_iter: int,
    report_progress: ProgressCallback,
) -> MinimizationResult:
    """Minimise `objective` to a relative accuracy of `tol`.

    Parameters
    ----------
    objective : Objective
        The training set and the penalty.
    initial_parameters : ndarray of shape (n_features + 1, n_outputs), or None
        A warm start, which may be modified in place. It is used only if it is better than the intercept-only model.
    tol : float
        The tolerance on (value − minimum) / minimum.
    max_iter : int
        The maximum number of iterations.
    report_progress : callable
        Called after each iteration, with the increment 1 and a status text.

    Returns
    -------
    MinimizationResult
    """
    iterate = _choose_initial_iterate(objective, initial_parameters)
    directions = (
        ProximalNewtonDirections(objective, tol) if objective.penalty.l1 else QuasiNewtonDirections(objective, tol)
    )
    is_penalized = any(objective.penalty)
    detector = None if is_penalized else SeparationDetector(objective, tol)

    objective_values = []
    n_flat_iterations = 0  # consecutive ones
    step_size = 1.0
    reason = TerminationReason.MAX_ITER_REACHED
    for _ in range(max_iter):
        previous = iterate
        direction = directions.compute_direction(previous)
        if directions.has_history:  # L-BFGS scales its direction itself.
            step_size = 1.0
        iterate, slope, step_size = search_step_size(
            objective, previous, direction, step_size, directions.max_step_size
        )
        objective_values.append(iterate.value)

        predicted_decrease = abs(slope) / 2 / previous.value  # by the quadratic model, relative to the objective
        report_progress(1, f"relative gap about {predicted_decrease:.0e}")
        is_flat = predicted_decrease <= tol
        n_flat_iterations = n_flat_iterations + 1 if is_flat else 0

        if detector and detector.detect_separation(iterate, n_flat_iterations, directions.has_exact_hessian):
            reason = TerminationReason.SEPARABLE
            break
        if is_flat and is_gap_within_tol(objective, iterate, tol):
            reason = TerminationReason.CONVERGED
            break
        if directions.has_exact_hessian and n_flat_iterations > _MAX_FLAT_ITERATIONS:
            reason = TerminationReason.STALLED
            break

        is_stationary = directions.is_decrease_negligible(predicted_decrease) and _are_probabilities_stable(
            previous, iterate
        )
        has_line_search_failed = iterate is previous
        if not (is_stationary or has_line_search_failed):
            # `SLOPE_RTOL` is the fraction of the objective below which a directional derivative may be round-off.
            if predicted_decrease < SLOPE_RTOL:  # The direction is dominated by round-off.
                directions.restart()
            continue

        # Progress has stopped. Confirm that with a new Hessian, from all samples unless the iterate is stationary.
        if not directions.is_restart_redundant(use_all_samples=not is_stationary):
            directions.restart(use_all_samples=not is_stationary)
            continue

        if detector and detector.is_stopped_by_roundoff(n_flat_iterations, directions.has_exact_hessian):
            reason = TerminationReason.SEPARABLE
        else:
            reason = TerminationReason.CONVERGED if is_flat else TerminationReason.STALLED
        break

    return MinimizationResult(iterate.parameters, objective_values, reason)


def _are_probabilities_stable(previous: Iterate, current: Iterate) -> bool:
    """Return whether no predicted probability fell substantially from `previous` to `current`.

    An extreme outlier, such as a sample with a sentinel value, dominates the Hessian until its error probability has
    vanished. Until then, the predicted decrease is small although the minimum may be far away.
    """
    return bool((previous.probabilities <= _MAX_STABLE_PROBABILITY_RATIO * current.probabilities).all())


def _choose_initial_iterate(objective: Objective, initial_parameters: Floats | None) -> Iterate:
    """Return the warm start, or else a coarse fit, if it is better than the null (intercept-only) model.

    Otherwise return the null model. Raise ValueError if the gradient overflows.
    """
    if initial_parameters is None:
        initial_parameters = _fit_coarse_model(objective)
    elif objective.n_outputs > 1:
        # The softmax is invariant to adding the same vector to every output, and centered coefficients have the least
        # L2 norm. With an L1 term only the intercepts are centered, which preserves the zeros.
        centered_rows = initial_parameters[-1:] if objective.penalty.l1 else initial_parameters
        centered_rows -= centered_rows.mean(axis=1, keepdims=True)

    iterate = None if initial_parameters is None else objective.evaluate(initial_parameters)
    if iterate is None or not iterate.value < objective.compute_null_value():  # The value may be NaN.
        iterate = objective.evaluate(objective.compute_null_parameters())
    if not math.isfinite(iterate.gradient.sum()):
        raise ValueError(OVERFLOW_MESSAGE)
    return iterate


def _fit_coarse_model(objective: Objective) -> Floats | None:
    """Return the parameters of an approximate fit to a subsample, or None if it would be too small or lack a class."""
    if objective.evaluation_cost <= _COARSE_MIN_COST:
        return None
    class_counts = np.bincount(objective.labels[::_COARSE_STRIDE], minlength=objective.n_classes)
    if not class_counts.all() or class_counts.sum() <= _COARSE_MIN_SAMPLES_PER_PARAMETER * objective.n_parameters:
        return None

    coarse_objective = objective.subsample(_COARSE_STRIDE)
    return minimize_objective(
        coarse_objective,
        initial_parameters=None,
        tol=_COARSE_TOL,
        max_iter=_COARSE_MAX_ITER,
        report_progress=discard_progress,
    ).parameters
