"""The inputs and the result of the dual solver.

Each problem is to minimise ½βᵀKβ − pᵀβ subject to lower ≤ β ≤ upper and one or two equality constraints, each of which
fixes the sum of its variables. K is the kernel matrix, p the linear term and β the signed dual multipliers. The
intercepts are the Lagrange multipliers of the equality constraints.
"""

from dataclasses import dataclass
from typing import NamedTuple

from .._utils.progress import ProgressCallback, discard_progress
from .._utils.typing import Floats, Ints, Mask


class DualProblems(NamedTuple):
    """Independent problems on one kernel matrix, with their variables concatenated.

    Attributes
    ----------
    offsets : ndarray of shape (n_problems + 1,)
        Problem k has the variables `offsets[k]:offsets[k + 1]`.
    rows : ndarray of shape (n_variables,)
        The row of K that each variable refers to.
    linear_term : ndarray of shape (n_variables,)
        p.
    lower, upper : ndarray of shape (n_variables,)
        The bounds on β. They may be infinite if β = 0 is feasible.
    start : ndarray of shape (n_variables,)
        The initial β, within the bounds. Its sums are the right-hand sides of the equality constraints.
    constraint_index : bool ndarray of shape (n_variables,), or None
        The equality constraint, 0 or 1, that each variable belongs to. None means that there is only one.
    scale : tuple of three floats
        Defines `violation_scale` = |scale[0] + scale[1]·intercept[0] + scale[2]·intercept[1]|. Tolerances apply to
        the KKT violation divided by it. C-SVC uses the constant 1, and ν-SVC and the one-class SVM their margin ρ.
    known_point : pair of ndarrays of shape (n_variables,), or None
        Any β near `start`, and its negative gradient p − Kβ. The initial gradient then needs only the columns of K at
        which the two points differ.
    cutoff : ndarray of shape (n_problems,), or None
        Only where `violation_scale` is the margin ρ: a problem is abandoned if ρ is below its cutoff and is expensive
        to determine.
    """

    offsets: Ints
    rows: Ints
    linear_term: Floats
    lower: Floats
    upper: Floats
    start: Floats
    constraint_index: Mask | None = None
    scale: tuple[float, float, float] = (1.0, 0.0, 0.0)
    known_point: tuple[Floats, Floats] | None = None
    cutoff: Floats | None = None

    def select_problem(self, problem: int) -> DualProblems:
        """Return the problem with this index alone, without `known_point` and `cutoff`. The arrays are views."""
        offsets = self.offsets[problem : problem + 2]
        problem_slice = slice(*offsets)
        return DualProblems(
            offsets=offsets - offsets[0],
            rows=self.rows[problem_slice],
            linear_term=self.linear_term[problem_slice],
            lower=self.lower[problem_slice],
            upper=self.upper[problem_slice],
            start=self.start[problem_slice],
            constraint_index=None if self.constraint_index is None else self.constraint_index[problem_slice],
            scale=self.scale,
        )


@dataclass(frozen=True)
class SolverOptions:
    """The options of the dual solver.

    Attributes
    ----------
    tol : float
        The largest acceptable KKT violation, relative to `violation_scale`. The solver usually ends far below it.
    max_outer_iterations : int
        The limit on outer iterations for each problem, or -1 for no limit.
    presolve : bool
        Whether to find an approximate solution first. If False, cvxopt receives all the variables.
    shrinking : bool
        Whether the presolve temporarily removes variables that are likely to stay at their bounds.
    cache_bytes : float
        The memory for stored kernel values, in bytes.
    coarse_tol : float or None
        If set, solve only to this relative KKT violation, and call cvxopt only if the presolve stalls. It is for
        models that are discarded after scoring, such as those of cross-validation folds.
    report : callable
        Receives the number of outer iterations completed since its last call, and a status message.
    """

    tol: float = 1e-3
    max_outer_iterations: int = -1
    presolve: bool = True
    shrinking: bool = True
    cache_bytes: float = 200e6
    coarse_tol: float | None = None
    report: ProgressCallback = discard_progress


class QPResult(NamedTuple):
    """The solutions of a `DualProblems`, with their optimality certificates.

    Attributes
    ----------
    beta : ndarray of shape (n_variables,)
        The signed multipliers.
    neg_gradient : ndarray of shape (n_variables,)
        p − Kβ. It is accurate to float64 where β ≠ 0 or where it is near the intercept, and approximate elsewhere.
    intercepts : ndarray of shape (n_problems, 2)
        The intercept of each equality constraint.
    violation_scale : ndarray of shape (n_problems,)
        The final value of the scale that `DualProblems.scale` defines.
    violation : ndarray of shape (n_problems,)
        The KKT violation plus an allowance for round-off, divided by `violation_scale`.
    objective : ndarray of shape (n_problems,)
        The dual objective in its maximisation form, pᵀβ − ½βᵀKβ.
    gap : ndarray of shape (n_problems,)
        The duality gap: the primal objective minus `objective`. Infinite bounds can make it infinite.
    squared_norm : ndarray of shape (n_problems,)
        βᵀKβ = ‖w‖².
    n_outer_iterations : ndarray of shape (n_problems,)
        The number of outer iterations run.
    is_unbounded : bool ndarray of shape (n_problems,)
        Whether the dual is unbounded to float64 precision, as for a hard margin on inseparable classes.
    is_abandoned : bool ndarray of shape (n_problems,)
        Whether the solve stopped because the margin is below `DualProblems.cutoff`. β is then feasible, but the
        certificate is undefined.
    has_cvxopt_failed : bool ndarray of shape (n_problems,)
        Whether cvxopt was called for the problem and failed every time.
    weights : dict of int to ndarray of shape (n_features,)
        The weight vector w of each problem of a linear kernel that was solved in feature space, by problem index.
        Computing it as Xᵀβ could lose digits to cancellation.
    """

    beta: Floats
    neg_gradient: Floats
    intercepts: Floats
    violation_scale: Floats
    violation: Floats
    objective: Floats
    gap: Floats
    squared_norm: Floats
    n_outer_iterations: Ints
    is_unbounded: Mask
    is_abandoned: Mask
    has_cvxopt_failed: Mask
    weights: dict[int, Floats]
