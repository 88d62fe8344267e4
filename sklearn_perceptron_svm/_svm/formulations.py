"""The interface of an SVM formulation, and the helpers that the formulations share.

A formulation is a function that states one kind of SVM in the solver's general form,

    maximize pᵀβ − ½βᵀKβ    subject to    lower ≤ β ≤ upper,    a fixed Σβ in each of one or two groups,

solves it, and converts the result to models f(x) = Σᵢ βᵢ·K(xᵢ, x) + intercept. K is the kernel matrix, β holds the
signed dual coefficients (multipliers), and w is the weight vector in feature space, with ‖w‖² = βᵀKβ. The formulations
are in the modules `c_svc`, `nu_svc`, `one_class` and `svr`.

One call solves a batch of independent problems, such as a classifier's pairs of classes. Their per-sample arrays are
concatenated, and problem k has the entries from offsets[k] to offsets[k + 1].
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from .._kernels.operators import KernelOperator
from .._qp.problem import QPResult, SolverOptions
from .._utils.tolerances import TINY
from .._utils.typing import Floats, Ints, Mask


class TrainingRows(NamedTuple):
    """The concatenated training samples of a batch of problems."""

    offsets: Ints  # of shape (n_problems + 1,)
    rows: Ints  # each sample's row of the kernel matrix
    targets: Floats  # ±1 for a classifier, and 1 for a one-class SVM
    box: Floats  # C·weight, with C = 1 for an SVM without C. A sample with 0 is scored, but not trained on.

    def select_problems(self, is_selected: Mask) -> TrainingRows:
        """Return the samples of the problems for which `is_selected` is true."""
        sizes = np.diff(self.offsets)
        row_mask = is_selected.repeat(sizes)
        offsets = np.cumulative_sum(sizes[is_selected], include_initial=True)
        return TrainingRows(offsets, self.rows[row_mask], self.targets[row_mask], self.box[row_mask])


class WarmStart(NamedTuple):
    """An earlier solution to start from. Its arrays have the same layout as those of the `DualSolution` to be found."""

    beta: Floats
    neg_gradient: Floats | None = None  # targets − Kβ; None or NaN if it is unknown for these samples and this kernel
    C_ratio: Floats | float = 1.0  # the new C divided by the earlier one, for all samples or for each

    def to_arrays(self) -> tuple[Floats, Floats, Floats]:
        """Return the three fields as arrays of the shape of `beta`, with NaN for an unknown `neg_gradient`."""
        neg_gradient = np.full(self.beta.shape, np.nan) if self.neg_gradient is None else self.neg_gradient
        return self.beta, neg_gradient, np.full(self.beta.shape, self.C_ratio, dtype=np.float64)


class Certificate(NamedTuple):
    """The intercept and the measures of optimality of each problem, as arrays of shape (n_problems,)."""

    intercept: Floats
    violation: Floats  # of the KKT conditions, in the unit of `tol`
    objective: Floats  # of the dual
    relative_gap: Floats  # between the primal and the dual objective
    box_factor: Floats  # |β| ≤ box_factor·box. It is the equivalent C for a ν-classifier, and otherwise 1.
    squared_norm: Floats  # ‖w‖², or ∞ for a one-class SVM without a margin
    has_cvxopt_failed: Floats  # 1 if every call to cvxopt failed numerically, and otherwise 0

    @classmethod
    def from_qp_result(cls, result: QPResult, intercept: Floats, relative_gap: Floats, beta_scale: Any = 1.0) -> Self:
        """Return the certificate of the models whose dual coefficients are `beta_scale` times `result.beta`.

        A formulation may solve for β/beta_scale. The objective and ‖w‖² are quadratic in that scale.
        """
        return cls(
            intercept=intercept,
            violation=result.violation,
            objective=result.objective * beta_scale * beta_scale,
            relative_gap=relative_gap,
            box_factor=np.ones(len(intercept)),
            squared_norm=result.squared_norm * beta_scale * beta_scale,
            has_cvxopt_failed=result.has_cvxopt_failed.astype(np.float64),
        )


class DualSolution(NamedTuple):
    """The solutions of several problems, in the units of the fitted attributes.

    From a formulation, `beta` and `neg_gradient` are concatenated like `TrainingRows`. From a trainer or the one-vs-one
    solver they have the layout of `dual_coef_`, (n_classes − 1, n_samples), and there is a problem for each pair of
    classes, whose first class is the positive one.
    """

    beta: Floats
    neg_gradient: Floats  # targets − Kβ, also for samples of weight 0; NaN for a regressor or a pair that lacks a class
    certificate: Certificate
    n_outer_iterations: Ints  # of shape (n_problems,)
    weights: dict[int, Floats]  # w of a linear kernel, by problem index, where computing it from β would lose accuracy
    epsilon: float = 0.0  # the half-width of a regressor's tube


type Formulation = Callable[[KernelOperator, TrainingRows, WarmStart | None, SolverOptions], DualSolution]


class NotSeparableError(ValueError):
    """No hard margin exists at float64 precision."""


def require_separable(is_inseparable: Mask | bool) -> None:
    """Raise NotSeparableError if any entry of `is_inseparable` is true."""
    if np.count_nonzero(is_inseparable):
        raise NotSeparableError(
            "The classes are not separable with this kernel at float64 precision, so C=inf has no solution. "
            "Use a finite C, or scale the features."
        )


def build_constant_solution(intercept: float, targets: Floats, squared_norm: float = 0.0) -> DualSolution:
    """Return the solution β = 0 of one problem whose optimum is the constant model f(x) = `intercept`."""
    certificate = Certificate(
        intercept=np.array([intercept], dtype=np.float64),
        violation=np.zeros(1),
        objective=np.zeros(1),
        relative_gap=np.zeros(1),
        box_factor=np.ones(1),
        squared_norm=np.array([squared_norm], dtype=np.float64),
        has_cvxopt_failed=np.zeros(1),
    )
    return DualSolution(
        np.zeros(len(targets)), targets, certificate, n_outer_iterations=np.ones(1, dtype=np.int64), weights={}
    )


def round_down_to_power_of_two(values: Any) -> Any:
    """Round positive values down to powers of 2. Scaling by those is exact, so multipliers stay on their bounds."""
    return np.ldexp(1.0, np.frexp(values)[1] - 1)


def compute_relative_gap(primal_objective: Floats, dual_objective: Floats) -> Floats:
    """Return (primal − dual)/max(|primal|, |dual|), clipped to [0, 1]. An infinite primal objective gives 1."""
    # `TINY` is 1e-300, which prevents division by 0.
    magnitude = np.maximum(np.maximum(abs(primal_objective), abs(dual_objective)), TINY)
    return np.maximum(np.fmin((primal_objective - dual_objective) / magnitude, 1), 0)
