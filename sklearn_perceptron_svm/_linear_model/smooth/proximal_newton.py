"""Search directions for an objective with an L1 term: proximal Newton steps on a working set.

Let w be the coefficients, and g and H the gradient and the Hessian of the smooth part of the objective. The direction d
solves the lasso subproblem

    min  gᵀd + ½·dᵀHd + l1·‖w + d‖₁

over the intercepts and a working set: the non-zero coefficients, and the zero ones with the largest gradients (Lee, Sun
and Saunders; Johnson and Guestrin). Coordinate descent solves the subproblem, and produces exact zeros. A sweep is one
pass of it over the working set. It computes products with H from X, unless forming H costs less than the sweeps of the
previous subproblem did.

An `Iterate` holds `parameters`, of shape (n_features + 1, n_outputs) with the intercepts in the last row, and the
objective's `value` there. Its `gradient` excludes the L1 term. A variable is one coefficient, identified by its feature
(`inputs`) and its column (`outputs`). H is *explicit* if it is formed, and otherwise *implicit*. An *acceleration step*
updates all non-zero coefficients jointly: by Newton's method if H is explicit, and otherwise by Anderson extrapolation.
"""

import math
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from ..._utils.parallel import raise_if_cancelled
from ..._utils.tolerances import TINY
from ..._utils.typing import Floats, Ints
from ..rows import FlatRows, flatten_rows
from .gram import ParameterIndices, has_low_density
from .implicit_lasso import ImplicitLasso
from .lasso import ExplicitLasso, LassoSubproblem
from .objective import Iterate, Objective

# The working set may gain this many variables in an iteration, or double if that is more.
_MIN_ENTERING_LIMIT = 100
# A zero coefficient is a candidate if |gradient| exceeds this fraction of l1. It may move once the others have.
_CANDIDATE_THRESHOLD = 0.95

# The lower bound on the number of sweeps that an implicit subproblem is expected to need.
_MIN_EXPECTED_SWEEPS = 10
# From this many sweeps on, an acceleration step follows each sweep.
_SWEEPS_BEFORE_ACCELERATION = 4
# The limits on the sweeps of a subproblem with implicit H.
_MIN_IMPLICIT_SWEEPS = 2
_MAX_IMPLICIT_SWEEPS = 1000
# The limits with explicit H: at least one acceleration step, each of which is a Cholesky factorisation.
_MIN_EXPLICIT_SWEEPS = _SWEEPS_BEFORE_ACCELERATION + 1
_MAX_EXPLICIT_SWEEPS = 30
# The maximum number of variables for which H is formed: 128 MB.
_MAX_EXPLICIT_VARIABLES = 4_000

# A predicted decrease below this fraction of the objective has no effect in float64.
_NEGLIGIBLE_DECREASE = 1e-20
# A subproblem is solved when its KKT violation adds at most this fraction of `tol` to the relative duality gap,
_GAP_FRACTION = 0.3
# and is at most this fraction of l1.
_MAX_RELATIVE_VIOLATION = 1e-3
# It is also solved when a sweep's decrease, relative to the first sweep's, is below a forcing term of at most this.
_MAX_FORCING_TERM = 0.01

# A dense X is transposed this many samples at a time, which stay in the CPU cache.
_TRANSPOSE_CHUNK_SIZE = 256
# The non-zeros of each feature are counted on every 7th stored entry of X.
_NNZ_SAMPLING_STRIDE = 7


class ProximalNewtonDirections:
    """Computes the search direction in each iteration of one fit. It has the interface of `QuasiNewtonDirections`."""

    max_step_size = 1.0  # A longer step would move the coefficients that the subproblem set to zero past zero.
    has_exact_hessian = True  # Every iteration uses a new Hessian from all samples.
    has_history = False  # No L-BFGS correction pairs are kept.

    def __init__(self, objective: Objective, tol: float) -> None:
        self.objective = objective
        self.tol = tol
        self.n_expected_sweeps = _MIN_EXPECTED_SWEEPS  # for the next subproblem with implicit H

    def compute_direction(self, iterate: Iterate) -> Floats:
        """Return the proximal Newton step at `iterate`, in the shape of its parameters."""
        working_set = self._select_working_set(iterate)
        hessian_cost_in_sweeps = self._estimate_hessian_cost(working_set) / self._estimate_sweep_cost(working_set)

        subproblem: LassoSubproblem
        if hessian_cost_in_sweeps > self.n_expected_sweeps:
            subproblem = ImplicitLasso(self.objective, iterate, working_set, self._X_columns)
            # If the sweeps cost more than forming H would have, the next iteration is likely to form it.
            max_sweeps = min(2 * hessian_cost_in_sweeps, _MAX_IMPLICIT_SWEEPS)
            n_sweeps = self._solve_subproblem(subproblem, iterate.value, _MIN_IMPLICIT_SWEEPS, max_sweeps)
            self.n_expected_sweeps = max(n_sweeps, _MIN_EXPECTED_SWEEPS)
        else:
            subproblem = ExplicitLasso(self.objective, iterate, working_set)
            self._solve_subproblem(subproblem, iterate.value, _MIN_EXPLICIT_SWEEPS, _MAX_EXPLICIT_SWEEPS)
        return subproblem.compute_step()

    def restart(self, use_all_samples: bool = False) -> None:
        """Do nothing, since no Hessian is kept between iterations."""

    def is_restart_redundant(self, use_all_samples: bool) -> bool:
        """Return True, since every direction comes from a new Hessian of all samples."""
        return True

    def is_decrease_negligible(self, predicted_decrease: float) -> bool:
        """Return whether a predicted relative decrease is below round-off.

        The threshold does not depend on `tol`: the duality gap ends these fits, unless round-off keeps it open.
        """
        return predicted_decrease <= _NEGLIGIBLE_DECREASE

    def _select_working_set(self, iterate: Iterate) -> ParameterIndices:
        """Return the non-zero coefficients, and the zero ones that violate or nearly violate |gradient| ≤ l1."""
        abs_gradient = np.abs(iterate.gradient[:-1].ravel())
        is_selected = iterate.parameters[:-1].ravel() != 0
        is_selected[abs_gradient.argmax()] = True  # so that the set is never empty

        entering = np.flatnonzero((abs_gradient > _CANDIDATE_THRESHOLD * self.objective.penalty.l1) & ~is_selected)
        max_entering = max(int(np.count_nonzero(is_selected)), _MIN_ENTERING_LIMIT)
        if len(entering) > max_entering:  # Keep those with the largest gradients.
            entering = entering[np.argpartition(abs_gradient[entering], -max_entering)[-max_entering:]]
        is_selected[entering] = True

        inputs, outputs = np.divmod(np.flatnonzero(is_selected), self.objective.n_outputs)
        return ParameterIndices(inputs, outputs)

    def _solve_subproblem(
        self, subproblem: LassoSubproblem, objective_value: float, min_sweeps: int, max_sweeps: float
    ) -> int:
        """Run accelerated coordinate descent on `subproblem`, and return the number of sweeps.

        The solve is inexact. It becomes more accurate near the optimum, which preserves superlinear convergence.
        """
        # A gradient that exceeds l1 by some violation adds about violation·‖w‖₁ to the duality gap.
        l1_norm = np.abs(subproblem.initial_coef).sum()
        # `TINY` is 1e-300, which prevents division by 0.
        violation_tol = min(
            _GAP_FRACTION * self.tol * objective_value / (l1_norm + TINY),
            _MAX_RELATIVE_VIOLATION * subproblem.penalty.l1,
        )
        decrease_tol = None
        n_sweeps = 0

        while True:
            raise_if_cancelled()
            previous_coef = subproblem.coef.copy()
            subproblem.run_sweep()
            n_sweeps += 1

            # A coordinate's change times its curvature estimates the KKT violation that the sweep removed.
            coef_changes = subproblem.coef - previous_coef
            violations = coef_changes * subproblem.diagonal
            relative_decrease = float(violations @ coef_changes) / objective_value
            if decrease_tol is None:  # The first sweep sets the scale.
                forcing_term = min(relative_decrease**0.5, _MAX_FORCING_TERM)
                decrease_tol = max(relative_decrease * forcing_term, _NEGLIGIBLE_DECREASE**1.5)

            if n_sweeps >= max_sweeps:
                return n_sweeps
            is_progressing = relative_decrease > decrease_tol  # False for NaN
            if n_sweeps >= min_sweeps and (not is_progressing or abs(violations).max() <= violation_tol):
                return n_sweeps
            if n_sweeps >= _SWEEPS_BEFORE_ACCELERATION and subproblem.coef.any():
                n_sweeps += subproblem.run_acceleration_step()

    @cached_property
    def _X_columns(self) -> FlatRows:
        """A transposed copy of X for compiled loops, in which each feature is contiguous."""
        X = self.objective.X
        if not isinstance(X, np.ndarray):
            return flatten_rows(X.T.tocsr())

        transposed = np.empty(X.shape[::-1])
        for start in range(0, len(X), _TRANSPOSE_CHUNK_SIZE):
            chunk = slice(start, start + _TRANSPOSE_CHUNK_SIZE)
            transposed[:, chunk] = X[chunk].T
        return flatten_rows(transposed)

    def _estimate_sweep_cost(self, working_set: ParameterIndices) -> float:
        """Return the duration of one sweep with implicit H, in nanoseconds. The coefficients are empirical."""
        n_samples = self.objective.n_samples
        n_outputs = self.objective.n_outputs
        if isinstance(self.objective.X, np.ndarray):
            column_cost = 0.6 * n_samples * len(working_set.inputs)
        else:
            column_cost = 2.2 * self._feature_nnz[working_set.inputs].sum()

        call_overhead = 20_000
        score_cost = 2 * n_samples * n_outputs
        return call_overhead + (1 + n_outputs // 6) * column_cost + score_cost

    def _estimate_hessian_cost(self, working_set: ParameterIndices) -> float:
        """Return the duration of forming and factorising H, in nanoseconds, or inf if H would be too large.

        The coefficients are empirical.
        """
        X = self.objective.X
        n_samples = self.objective.n_samples
        n_variables = len(working_set.inputs)
        if n_variables > _MAX_EXPLICIT_VARIABLES:
            return math.inf

        cost_per_sample: float
        if self.objective.n_outputs == 1 and has_low_density(X):  # sparse outer products
            entries_per_sample = self._feature_nnz[working_set.inputs].sum() / n_samples
            cost_per_sample = 10 + entries_per_sample**2
        else:  # a dense matrix product
            cost_per_sample = n_variables * (1 + n_variables / 80)
        gram_cost = n_samples * cost_per_sample
        if not isinstance(X, np.ndarray):
            gram_cost += X.size  # Every stored entry is read, in the working set or not.

        factorization_cost = n_variables**2 * (10 + n_variables / 40)
        return gram_cost + factorization_cost

    @cached_property
    def _feature_nnz(self) -> Ints:
        """An estimate of the number of stored entries in each column of a sparse X."""
        X: csr_array = self.objective.X
        return _NNZ_SAMPLING_STRIDE * np.bincount(X.indices[::_NNZ_SAMPLING_STRIDE], minlength=X.shape[1])
