"""Search directions for an objective without an L1 term: L-BFGS, preconditioned by an approximate inverse Hessian.

The preconditioner is the initial inverse Hessian of L-BFGS. It is diagonal, block-diagonal or full, and the last two
are estimated from a subsample. It is rebuilt, or upgraded to a more accurate structure, once the iterations so far
have cost as much as the rebuild would. A small problem therefore gets the exact Hessian in every iteration, which is
Newton's method.

Costs are in the unit of `Objective.evaluation_cost`: the time to process one entry of a dense X.

`evaluation_cost` itself is the cost of one gradient. The *history* holds the correction pairs of L-BFGS: recent steps,
each with its change in the gradient. The *inputs* are the features and the intercept's constant. An iterate's `value`
is the objective, and its `probabilities` are the predicted p, which determine the Hessian.
"""

import math

import numpy as np

from ..._utils.typing import Floats
from .hessian import (
    HessianStructure,
    InverseHessian,
    Ridge,
    build_inverse_hessian,
    compute_directional_curvature,
    count_affordable_samples,
    estimate_inverse_cost,
    has_curvature_changed,
)
from .lbfgs import LBFGSHistory
from .objective import Iterate, Objective

# The limits on the number of correction pairs that L-BFGS stores.
_MIN_HISTORY_SIZE = 2
_MAX_HISTORY_SIZE = 20
# The cost of the two-loop recursion, per correction pair and parameter.
_RECURSION_COST = 4
# The cost of the Python interpreter in one iteration.
_ITERATION_OVERHEAD = 200_000
# The first subsample for a Hessian has this many samples per input, plus enough samples for this many entries.
_SUBSAMPLE_SIZE_PER_INPUT = 24
_MIN_SUBSAMPLE_ENTRIES = 20_000
# After this many iterations a preconditioner counts as old: a diagonal one, and a block-diagonal or full one.
_MAX_DIAGONAL_AGE = 20
_MAX_FACTORIZATION_AGE = 10
# The curvature that damping adds to each sample, as a fraction of the mean loss. Damping ends when the predicted
# relative decrease of the objective falls below the same fraction.
_DAMPING = 1e-4
# A predicted decrease is negligible if it is below `tol` by this factor, which allows for the preconditioner's error:
# with a full Hessian, and with a diagonal or block-diagonal one.
_FULL_SAFETY_FACTOR = 1e2
_PARTIAL_SAFETY_FACTOR = 1e6


class QuasiNewtonDirections:
    """Computes the search direction in each iteration of one fit, and maintains the preconditioner."""

    max_step_size = math.inf  # for the line search

    def __init__(self, objective: Objective, tol: float) -> None:
        self.objective = objective
        self.tol = tol
        self.iteration_cost = objective.evaluation_cost + _ITERATION_OVERHEAD

        # Limit the recursion to half the cost of an iteration, which matters if n_parameters far exceeds n_samples.
        history_size = int(self.iteration_cost) // (2 * _RECURSION_COST * objective.n_parameters)
        history_size = min(max(history_size, _MIN_HISTORY_SIZE), _MAX_HISTORY_SIZE)
        self.history = LBFGSHistory(history_size, objective.n_parameters)
        self.previous_iterate: Iterate | None = None  # None before the first iteration and after a restart

        self.structure = HessianStructure.DIAGONAL
        self.subsample_size = max(
            _SUBSAMPLE_SIZE_PER_INPUT * objective.n_inputs + _MIN_SUBSAMPLE_ENTRIES // objective.n_inputs,
            count_affordable_samples(objective, objective.evaluation_cost / 4),
        )
        self.rebuild_budget = 0.0  # the cost of the iterations so far, minus that of the preconditioners
        self.preconditioner: InverseHessian
        self.preconditioner_iterate: Iterate  # where it was built
        self.preconditioner_age = 0  # in iterations

        # Without a penalty, an approximate Hessian is nearly singular and gives far too long steps. So it is damped
        # until the predicted decrease is small, or the Hessian is exact.
        self.is_damped = not objective.penalty.l2

    def compute_direction(self, iterate: Iterate) -> Floats:
        """Return the search direction at `iterate`, in the shape of its parameters."""
        self._update_preconditioner(iterate)

        # A newly factorised Hessian supersedes the correction pairs. A new diagonal does not.
        is_newly_factorized = self.preconditioner_age == 0 and self.structure != HessianStructure.DIAGONAL
        if self.previous_iterate is None or is_newly_factorized:
            self.history.clear()
        else:
            self.history.add(self.previous_iterate, iterate)
        self.previous_iterate = iterate

        if self.has_history:
            direction = self.history.compute_direction(self.preconditioner, iterate.gradient)
        else:
            direction = self._compute_preconditioned_direction(iterate)

        if self.is_damped:
            slope = np.vdot(iterate.gradient, direction)  # The predicted decrease is −slope / 2.
            # Once the predicted decrease is small, end damping and recompute with a new preconditioner.
            if -slope <= 2 * max(self.tol, _DAMPING) * iterate.value:
                self.is_damped = False
                self.previous_iterate = None
                return self.compute_direction(iterate)
        return direction

    def restart(self, use_all_samples: bool = False) -> None:
        """Make the next iteration discard the history and build an undamped preconditioner of the best structure.

        Its subsample is twice as large as the current one, or the whole training set if `use_all_samples`.
        """
        self.structure = self._find_best_structure()
        self.previous_iterate = None
        self.is_damped = False
        if use_all_samples:
            self.subsample_size = self.objective.n_samples
        else:
            self.subsample_size = min(2 * self.subsample_size, self.objective.n_samples)

    def is_restart_redundant(self, use_all_samples: bool) -> bool:
        """Return whether the last direction already had a new preconditioner of the best structure, and no history.

        If `use_all_samples`, that preconditioner must also have been built from the whole training set.
        """
        if self.preconditioner_age > 0 or self.has_history or self.structure != self._find_best_structure():
            return False
        return self._uses_all_samples or not use_all_samples

    def is_decrease_negligible(self, predicted_decrease: float) -> bool:
        """Return whether a predicted relative decrease is below `tol` even allowing for the preconditioner's error."""
        safety_factor = _FULL_SAFETY_FACTOR if self.structure == HessianStructure.FULL else _PARTIAL_SAFETY_FACTOR
        return predicted_decrease * safety_factor <= self.tol

    @property
    def has_history(self) -> bool:
        """Whether L-BFGS holds any correction pairs."""
        return len(self.history) > 0

    @property
    def has_exact_hessian(self) -> bool:
        """Whether the preconditioner is the full Hessian of all samples."""
        return self.structure == HessianStructure.FULL and self._uses_all_samples

    @property
    def _uses_all_samples(self) -> bool:
        return self.subsample_size >= self.objective.n_samples

    def _estimate_rebuild_cost(self, structure: HessianStructure) -> float:
        """Return the cost of a new preconditioner, or inf if it would exceed the memory limit."""
        return estimate_inverse_cost(self.objective, structure, self.subsample_size)

    def _find_best_structure(self) -> HessianStructure:
        """Return the most accurate structure within the memory limit."""
        return max(structure for structure in HessianStructure if self._estimate_rebuild_cost(structure) < math.inf)

    def _find_affordable_structure(self) -> tuple[HessianStructure, float]:
        """Return the most accurate structure within `rebuild_budget`, but at least the current one, and its cost."""
        structure = HessianStructure.FULL
        cost = self._estimate_rebuild_cost(structure)
        while cost > self.rebuild_budget and structure > self.structure:
            structure = HessianStructure(structure - 1)
            cost = self._estimate_rebuild_cost(structure)
        return structure, cost

    def _compute_preconditioned_direction(self, iterate: Iterate) -> Floats:
        """Return the preconditioned negative gradient, which is the direction when there are no correction pairs."""
        direction = self.preconditioner(-iterate.gradient)
        if self.structure == HessianStructure.DIAGONAL:
            # A diagonal ignores correlations between features, so its step can be many times too long. Shorten it to
            # the minimum of the exact quadratic model along the direction.
            curvature = compute_directional_curvature(self.objective, iterate.probabilities, direction)
            if curvature > 0:
                direction *= min(-np.vdot(iterate.gradient, direction) / curvature, 1)
        return direction

    def _update_preconditioner(self, iterate: Iterate) -> None:
        """Add one iteration's cost to the budget, and rebuild the preconditioner at `iterate` if that is due.

        It is always due at a start or restart, and when a more accurate structure has become affordable. Otherwise the
        rebuild must be affordable and likely to help.
        """
        self.rebuild_budget += self.iteration_cost + _RECURSION_COST * len(self.history) * self.objective.n_parameters
        self.preconditioner_age += 1
        structure, cost = self._find_affordable_structure()

        if self.previous_iterate is None or structure != self.structure:
            self._rebuild_preconditioner(iterate, structure, cost)
        elif cost > self.rebuild_budget:
            return
        elif structure == HessianStructure.DIAGONAL:
            if self.preconditioner_age >= _MAX_DIAGONAL_AGE and self._is_preconditioner_outdated(iterate):
                self._rebuild_preconditioner(iterate, structure, cost)
        elif self.has_exact_hessian or self._is_preconditioner_outdated(iterate):
            self._rebuild_preconditioner(iterate, structure, cost)
        elif self.preconditioner_age >= _MAX_FACTORIZATION_AGE and not self._uses_all_samples:
            # Convergence is slow although the curvature is stable, so the subsample must be too small.
            self.subsample_size *= 2
            self._rebuild_preconditioner(iterate, structure, cost)

    def _is_preconditioner_outdated(self, iterate: Iterate) -> bool:
        """Return whether the samples' curvatures p·(1 − p) have changed much since the preconditioner was built."""
        return has_curvature_changed(self.preconditioner_iterate.probabilities, iterate.probabilities)

    def _rebuild_preconditioner(self, iterate: Iterate, structure: HessianStructure, cost: float) -> None:
        """Build a preconditioner of this `structure` at `iterate`, and subtract its `cost` from the budget."""
        self.structure = structure
        if self.has_exact_hessian:
            self.is_damped = False

        ridge: Ridge = self.objective.penalty.l2
        if self.is_damped:
            ridge = _DAMPING * iterate.value * self.objective.feature_mean_squares
        self.preconditioner = build_inverse_hessian(
            self.objective, iterate.probabilities, ridge, structure, self.subsample_size
        )
        self.preconditioner_iterate = iterate
        self.preconditioner_age = 0
        self.rebuild_budget = max(self.rebuild_budget - cost, 0)
