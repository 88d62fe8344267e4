"""The call to `cvxopt.solvers.qp`, with callbacks in place of its matrices and its KKT solver.

    minimise ½xᵀPx + qᵀx    subject to    Ax = 0,    Gx + s = h,    s ≥ 0

x holds a step for each multiplier of the SVM dual, followed by any auxiliary variables, which have no bounds. G stacks
I and −I over the multipliers, so its rows are all the upper bounds and then all the lower bounds. Each bound has a
slack s and a dual variable z. "Gap" means the mean of s·z. A `KKTSystem` provides P, A and the linear solves.

Auxiliary variables are the steps in the weight vector w, which a QP of a linear or low-rank kernel appends to x. A has
`n_sums` rows that fix sums of multipliers, and one row for each of the `n_auxiliary` auxiliary variables.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..._numba.jit import jit
from ..._utils.parallel import raise_if_cancelled
from ..._utils.tolerances import TINY
from ..._utils.typing import Floats
from .initial_point import InitialPoint
from .kkt_system import KKTSystem

# The iteration limit of one cvxopt call on a block of the kernel matrix. The caller then checks the gap for progress.
_MAX_ITER = 15
# The same limit for a QP with auxiliary variables, which may be a whole dual that starts far from its optimum.
_MAX_ITER_WITH_AUXILIARY = 150

# cvxopt reports these numerical failures as ValueError, which it also raises for invalid arguments.
_NUMERICAL_FAILURE_MESSAGES = (
    "Rank(A) < p",  # The first KKT system is singular.
    "domain error",  # A slack or a dual variable is NaN or negative.
    "expected a nonnegative input",  # Likewise, from `math.sqrt`.
    "initial s is not positive",
    "initial z is not positive",
)


class PrimalDualPoint(NamedTuple):
    x: Floats
    bound_dual: Floats  # z


class InteriorPointResult(NamedTuple):
    """Two candidate solutions. cvxopt damps each Newton step to keep s and z positive, but undamped is often better."""

    full_step: PrimalDualPoint  # where the last Newton step would have ended without damping
    last_iterate: PrimalDualPoint
    slack: Floats  # s at `last_iterate`
    # The QP can be block-diagonal, with a block for each of several independent problems.
    # The sum of these terms over a problem's multipliers is its objective at `last_iterate`. That decides whether the
    # result is accepted, because cvxopt's status can be wrong in either direction.
    objective_terms: Floats


class InteriorPointSolver:
    """cvxopt's method on one QP. Each call of `run` resumes from the last iterate.

    The operator callbacks rely on how cvxopt 1.3 calls them, since it offers no hook on its iterations. Their arguments
    are cvxopt matrices, and their contract is v ← alpha·Mu + beta·v. cvxopt always passes alpha = 1, and beta = 1 (but
    −1 for the untransposed A), so the callbacks ignore both. It evaluates Px and Gᵀz at the start of each
    iteration, which is how they capture the current x and z.
    """

    def __init__(self, system: KKTSystem, initial_point: InitialPoint) -> None:
        from cvxopt import blas, matrix  # Imported here, so that prediction does not load cvxopt.

        self._system = system
        self._linear_term = initial_point.linear_term
        self._n_multipliers = len(initial_point.slack) // 2
        self._axpy = blas.axpy
        # b, the right-hand side of Ax = 0, is a column of zeros.
        self._qp_vectors = {
            "q": matrix(initial_point.linear_term),
            "h": matrix(initial_point.distance_to_bound),
            "b": matrix(0.0, (system.n_sums + system.n_auxiliary, 1)),
        }
        self._iterate = {"s": matrix(initial_point.slack), "z": matrix(initial_point.bound_dual)}  # x defaults to 0.
        self._full_step_x = np.zeros(len(initial_point.linear_term))
        self._full_step_bound_dual = initial_point.bound_dual.copy()
        self.gap = np.inf  # at the end of the last `run`

    def run(self, target_gap: float) -> InteriorPointResult:
        """Iterate until the gap is at most `target_gap`, or up to the iteration limit, and update `self.gap`.

        Raise ArithmeticError if cvxopt fails numerically. Any other exception propagates unchanged.
        """
        from cvxopt import solvers

        options = {
            "show_progress": False,
            "maxiters": _MAX_ITER_WITH_AUXILIARY if self._system.n_auxiliary else _MAX_ITER,
            # cvxopt tests the sum of s·z over all bounds, and requires a positive tolerance.
            "abstol": max(target_gap * 2 * self._n_multipliers, TINY),
            "reltol": -1.0,  # This disables the test of the relative gap.
            # The infeasibility falls as fast as the gap until round-off stops it, and the dual solver tests the KKT
            # conditions itself, so this test is disabled too.
            "feastol": np.inf,
        }
        try:
            solution = solvers.qp(
                P=self._apply_hessian,
                G=self._apply_inequalities,
                A=self._apply_equalities,
                kktsolver=self._factor_kkt_system,
                **self._qp_vectors,
                initvals=self._iterate,
                options=options,
            )
        except ValueError as error:
            if str(error).startswith(_NUMERICAL_FAILURE_MESSAGES):
                raise ArithmeticError(str(error)) from error
            raise

        self._iterate = solution
        x = np.frombuffer(solution["x"])
        slack = np.frombuffer(solution["s"])
        self.gap = solution["gap"] / len(slack)

        # With the gradient Px + q, the objective ½xᵀPx + qᵀx is ½xᵀ(gradient + q).
        objective_terms = x * (np.frombuffer(self._gradient) + self._linear_term) / 2
        # With auxiliary variables, `aggregate_objective_terms` adds their terms to the first multiplier's, in place, or
        # adds infinity if x violates Ax = 0. Otherwise it changes nothing.
        return InteriorPointResult(
            full_step=PrimalDualPoint(self._full_step_x, self._full_step_bound_dual),
            last_iterate=PrimalDualPoint(x, np.frombuffer(solution["z"])),
            slack=slack,
            objective_terms=self._system.aggregate_objective_terms(x, objective_terms),
        )

    def _apply_hessian(self, u: Any, v: Any, beta: float) -> None:
        """Add Pu to `v`. cvxopt passes u = x and v = q, so this also records x and the gradient."""
        self._x = np.frombuffer(u)
        # The first iterate is x = 0, which needs no product.
        if np.count_nonzero(self._x):
            self._system.add_hessian_product(self._x, np.frombuffer(v))
        self._gradient = +v  # Unary plus copies a cvxopt matrix.

    def _apply_inequalities(self, u: Any, v: Any, beta: float, trans: str = "N") -> None:
        """Add Gu to `v`, or Gᵀu if `trans` is "T". In that case cvxopt passes u = z, which is recorded."""
        n = self._n_multipliers
        # The arguments of axpy are (x, y, alpha, n, incx, incy, offsetx, offsety).
        self._axpy(u, v, 1.0, n)  # v[:n] += u[:n]
        if trans == "N":
            self._axpy(u, v, -1.0, n, 1, 1, 0, n)  # v[n:] −= u[:n]
        else:
            self._axpy(u, v, -1.0, n, 1, 1, n, 0)  # v[:n] −= u[n:]
            self._bound_dual = np.frombuffer(u)

    def _apply_equalities(self, u: Any, v: Any, beta: float, alpha: float = 1.0, trans: str = "N") -> None:
        """Set `v` to Au − v, or add Aᵀu to it if `trans` is "T"."""
        out = np.frombuffer(v)
        if trans == "N":
            np.subtract(self._system.apply_constraints(np.frombuffer(u)), out, out=out)
        else:
            out += self._system.apply_constraints_transposed(np.frombuffer(u))

    def _factor_kkt_system(self, scaling: dict[str, Any]) -> Callable[..., None]:
        """Factor this iteration's KKT matrix, and return the function that solves with it.

        `scaling["di"]` is √(z/s). Eliminating z adds z/s of both its bounds to each multiplier's diagonal entry of P.
        """
        raise_if_cancelled()
        self._inverse_scaling = np.frombuffer(scaling["di"])
        dual_over_slack = self._inverse_scaling * self._inverse_scaling
        self._system.factor(dual_over_slack[: self._n_multipliers] + dual_over_slack[self._n_multipliers :])
        return self._solve_kkt_system

    def _solve_kkt_system(self, x_matrix: Any, y_matrix: Any, z_matrix: Any) -> None:
        """Overwrite the three right-hand sides with the Newton step, and record the point to which it leads.

        cvxopt calls this twice in each iteration, and the second call gives the step that it takes.
        """
        x = np.frombuffer(x_matrix)
        y = np.frombuffer(y_matrix)
        z = np.frombuffer(z_matrix)
        _eliminate_bound_duals(self._inverse_scaling, x, z)
        self._system.solve(x, y)
        _recover_bound_duals(self._inverse_scaling, x, z, self._bound_dual, self._full_step_bound_dual)
        self._full_step_x = self._x + x


@jit
def _eliminate_bound_duals(inverse_scaling: Floats, x_rhs: Floats, z_rhs: Floats) -> None:
    """Add Gᵀ·diag(inverse_scaling²)·z_rhs to `x_rhs`, which gives the right-hand side of the KKT system without z."""
    n_multipliers = len(z_rhs) // 2
    lower_inverse_scaling = inverse_scaling[n_multipliers:]
    lower_z_rhs = z_rhs[n_multipliers:]
    for k in range(n_multipliers):
        x_rhs[k] += inverse_scaling[k] ** 2 * z_rhs[k] - lower_inverse_scaling[k] ** 2 * lower_z_rhs[k]


@jit
def _recover_bound_duals(
    inverse_scaling: Floats, x_step: Floats, z: Floats, bound_dual: Floats, full_step_bound_dual: Floats
) -> None:
    """Back-substitute `x_step` to get the Newton step in the bounds' dual variables.

    `z` holds their right-hand side, and is overwritten with inverse_scaling · (G·x_step − z), the scaled step that
    cvxopt expects. `full_step_bound_dual` receives the current `bound_dual` plus the unscaled step.
    """
    n_multipliers = len(z) // 2
    for side in range(2):  # the upper bounds, and then the lower bounds
        sign = 1 - 2 * side  # of this half of G
        for k in range(n_multipliers):
            # An unsigned index removes numba's check for negative indices.
            bound = np.uint64(side * n_multipliers + k)
            z[bound] = inverse_scaling[bound] * (sign * x_step[k] - z[bound])
            full_step_bound_dual[bound] = bound_dual[bound] + inverse_scaling[bound] * z[bound]
