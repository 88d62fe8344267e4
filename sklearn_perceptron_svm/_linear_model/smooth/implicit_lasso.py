"""The lasso subproblem of a proximal Newton step, solved without forming the Hessian H.

With w the current coefficients in the working set and g the gradient, the subproblem for the new coefficients z is

    min  gᵀ(z − w) + ½·(z − w)ᵀH(z − w) + l1·‖z‖₁

with the intercepts eliminated. A variable is one coefficient in the working set, identified by its feature and its
output. Coordinate descent maintains the score changes X·(z − w) of every output and sample. An entry of H(z − w) is
then a weighted dot product with one column of X, so a sweep over the variables costs in proportion to the non-zeros of
their columns.

Let p be a sample's predicted probabilities. The Hessian of its loss in its scores is the curvature
sample_weight·p·(1 − p) for the sigmoid, and sample_weight·(diag(p) − ppᵀ) for the softmax. For the ppᵀ term, the score
changes have one extra row, which holds their mean under p.

In the compiled loops, `X_columns` is the arrays (data, indices, indptr) of X in the CSC format, with `indices=None` if
it is dense. `probabilities` has shape (n_outputs, n_samples) for the softmax, and is None for the sigmoid.

`get_column_index(indices, start, entry)` is then the sample of an entry, since X is transposed. `add_row_term(indices,
total, term)` is total + term, and takes `indices` so that only a dense sum is vectorised.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dposv

from ..._numba.jit import jit, jit_inline
from ..._utils.typing import Floats, Ints
from ..rows import FlatRows, add_row_term, get_column_index
from .gram import ParameterIndices
from .hessian import compute_curvatures
from .lasso import LassoSubproblem, minimize_coordinate
from .objective import Iterate, Objective

# The number of sweeps that one Anderson extrapolation combines.
_ANDERSON_DEPTH = 5
# This fraction of the diagonal is added to its linear system, which is singular if the sweeps' steps are collinear.
_ANDERSON_JITTER = 1e-10


class _QuadraticModel(NamedTuple):
    """The constant data of the subproblem, for the compiled loops. Shapes are (n_variables,) unless stated."""

    inputs: Ints  # each variable's feature
    outputs: Ints  # each variable's output
    score_weights: Floats  # (n_outputs, n_samples): the curvature for the sigmoid, sample_weight·p for the softmax
    coupling: Floats  # (n_variables, n_outputs): the loss's Hessian between the variables and the intercepts
    feature_means: Floats  # (n_variables, n_outputs): the intercepts' decrease per unit increase of a variable
    initial_coef: Floats  # w
    initial_gradient: Floats  # g
    diagonal: Floats  # of H
    ridge: Floats  # the part of `diagonal` that does not come from the loss: the L2 penalty, jitter and damping
    l1: float


class ImplicitLasso(LassoSubproblem):
    """The subproblem with H represented by X. Its acceleration step is Anderson extrapolation.

    `coef` is z. The base class initialises it, and the per-variable arrays that `_QuadraticModel` describes.
    """

    def __init__(
        self, objective: Objective, iterate: Iterate, variables: ParameterIndices, X_columns: FlatRows
    ) -> None:
        n_outputs = objective.n_outputs
        n_variables = len(variables.inputs)
        variables = ParameterIndices(np.ascontiguousarray(variables.inputs), np.ascontiguousarray(variables.outputs))
        self.X_columns = X_columns
        self.sample_weight = objective.sample_weight

        curvatures = compute_curvatures(objective, iterate.probabilities)
        self.probabilities: Floats | None
        if n_outputs == 1:
            self.probabilities = None
            score_weights = curvatures
            self.score_changes = np.zeros((1, objective.n_samples))
        else:
            self.probabilities = iterate.probabilities
            score_weights = iterate.probabilities * objective.sample_weight
            self.score_changes = np.zeros((n_outputs + 1, objective.n_samples))
        self.intercept_changes = np.zeros(n_outputs)  # caused by z − w, and not included in `score_changes`

        moments = np.empty((2, n_variables))
        coupling = np.zeros((n_variables, n_outputs))
        _fill_moments_and_coupling(
            X_columns, self.probabilities, variables, curvatures, score_weights, moments, coupling
        )
        abs_moments, loss_diagonal = moments
        super().__init__(objective, iterate, variables, loss_diagonal, coupling)
        # Increase `diagonal` and `ridge` where a coordinate step would change the scores too much.
        self.add_damping(abs_moments)

        self.model = _QuadraticModel(
            variables.inputs,
            variables.outputs,
            score_weights,
            coupling,
            self.feature_means,
            self.initial_coef,
            self.initial_gradient,
            self.diagonal,
            self.ridge,
            self.penalty.l1,
        )

    def run_sweep(self) -> None:
        self._run_sweep_over(np.arange(len(self.coef)))

    def run_acceleration_step(self) -> int:
        """Run `_ANDERSON_DEPTH` sweeps over the non-zero coefficients, and try an extrapolation of their results.

        Return the cost in sweeps.
        """
        support = np.flatnonzero(self.coef)
        coef_history = np.empty((_ANDERSON_DEPTH + 1, len(self.coef)))
        coef_history[0] = self.coef
        for sweep in range(1, _ANDERSON_DEPTH + 1):
            self._run_sweep_over(support)
            coef_history[sweep] = self.coef

        # Find the affine combination of the sweeps' steps that has the least norm, weighted by the diagonal of H.
        sweep_steps = coef_history[1:] - coef_history[:-1]
        step_products = (sweep_steps * self.diagonal) @ sweep_steps.T
        step_products.flat[:: _ANDERSON_DEPTH + 1] *= 1 + _ANDERSON_JITTER
        _, mixing_weights, info = dposv(step_products, np.ones(_ANDERSON_DEPTH))

        if info == 0:
            # Combine the sweeps' results with those weights. A coefficient that would change sign stops at zero.
            step = (mixing_weights / mixing_weights.sum()) @ (coef_history[1:] - self.coef)
            keeps_sign = (self.coef + step) * self.coef > 0
            self._try_step(np.where(keeps_sign, step, -self.coef))
        return _ANDERSON_DEPTH + 1  # Trying the step costs about one sweep.

    def _run_sweep_over(self, variable_indices: Ints) -> None:
        _run_implicit_sweep(
            self.X_columns,
            self.probabilities,
            self.model,
            variable_indices,
            self.coef,
            self.score_changes,
            self.intercept_changes,
        )

    def _try_step(self, step: Floats) -> None:
        """Add `step` to `coef` if that lowers the subproblem's objective. It must not change any sign."""
        score_step = np.zeros_like(self.score_changes)
        _add_score_changes(self.X_columns, self.probabilities, self.model, step, score_step)
        intercept_step = -step @ self.feature_means
        n_outputs = len(intercept_step)

        # The change of a quadratic is the step times the gradient at its midpoint. First the terms in the coefficients:
        midpoint_gradient = (
            self.initial_gradient
            + self.ridge * (self.coef - self.initial_coef + step / 2)
            + self.penalty.l1 * np.sign(self.coef)
            + self.model.coupling @ (self.intercept_changes + intercept_step / 2)
        )
        # Then the terms in the scores, from the change in ½·score_changes². The sigmoid has no row of means.
        square_changes = score_step * (self.score_changes + score_step / 2)
        score_term = np.vdot(self.model.score_weights, square_changes[:n_outputs])
        mean_score_term = np.sum(square_changes[n_outputs:] @ self.sample_weight)

        # The objective changes by the left side minus the right side.
        if step @ midpoint_gradient + score_term < mean_score_term:
            self.coef += step
            self.score_changes += score_step
            self.intercept_changes += intercept_step


@jit
def _fill_moments_and_coupling(
    X_columns: FlatRows,
    probabilities: Floats | None,
    variables: ParameterIndices,
    curvatures: Floats,
    score_weights: Floats,
    moments: Floats,
    coupling: Floats,
) -> None:
    """Compute the sums over the samples that each variable i needs, with x its feature and a its output.

    `moments[0, i]` is Σ curvature·|x|, and `moments[1, i]` is Σ curvature·x², the diagonal of the loss's Hessian.
    `coupling[i, b]` is the Hessian entry with the intercept of output b: Σ curvature·x if b = a, and otherwise
    −Σ sample_weight·p[a]·p[b]·x.
    """
    data, indices, indptr = X_columns
    inputs, outputs = variables
    for i in range(len(inputs)):
        start = indptr[inputs[i]]
        stop = indptr[inputs[i] + 1]
        output = outputs[i]

        first_moment = 0.0
        abs_moment = 0.0
        second_moment = 0.0
        for entry in range(start, stop):
            term = data[entry] * curvatures[output, get_column_index(indices, start, entry)]
            first_moment = add_row_term(indices, first_moment, term)
            abs_moment += abs(term)
            second_moment += term * data[entry]
        moments[0, i] = abs_moment
        moments[1, i] = second_moment

        if probabilities is not None:
            for other_output in range(len(probabilities)):
                cross_moment = 0.0
                for entry in range(start, stop):
                    sample = get_column_index(indices, start, entry)
                    cross_term = data[entry] * score_weights[output, sample] * probabilities[other_output, sample]
                    cross_moment = add_row_term(indices, cross_moment, cross_term)
                coupling[i, other_output] = -cross_moment
        coupling[i, output] = first_moment


@jit
def _run_implicit_sweep(
    X_columns: FlatRows,
    probabilities: Floats | None,
    model: _QuadraticModel,
    variable_indices: Ints,
    coef: Floats,
    score_changes: Floats,
    intercept_changes: Floats,
) -> None:
    """Minimise over each of `variable_indices` in turn, updating the last three arguments in place."""
    data, indices, indptr = X_columns
    inputs, outputs, score_weights, coupling, feature_means, initial_coef, initial_gradient, diagonal, ridge, l1 = model
    n_outputs = len(intercept_changes)

    for i in variable_indices:
        start = indptr[inputs[i]]
        stop = indptr[inputs[i] + 1]
        output = outputs[i]

        # Entry i of g + H(z − w): the terms of the scores, of the intercepts, and of the ridge.
        gradient = 0.0
        for entry in range(start, stop):
            sample = get_column_index(indices, start, entry)
            if probabilities is None:
                score_change = score_changes[output, sample]
            else:
                score_change = score_changes[output, sample] - score_changes[n_outputs, sample]
            gradient = add_row_term(indices, gradient, data[entry] * score_weights[output, sample] * score_change)
        for other_output in range(n_outputs):
            gradient += coupling[i, other_output] * intercept_changes[other_output]
        gradient += initial_gradient[i] + ridge[i] * (coef[i] - initial_coef[i])

        # Soft thresholding gives the exact minimiser over this variable.
        new_coef = minimize_coordinate(coef[i], gradient, diagonal[i], l1)
        change = new_coef - coef[i]
        coef[i] = new_coef
        if change:
            _add_scaled_column(X_columns, start, stop, probabilities, output, change, score_changes)
            for other_output in range(n_outputs):
                intercept_changes[other_output] -= change * feature_means[i, other_output]


@jit
def _add_score_changes(
    X_columns: FlatRows, probabilities: Floats | None, model: _QuadraticModel, step: Floats, score_changes: Floats
) -> None:
    """Add the effect of changing the variables by `step` to `score_changes`."""
    _, _, indptr = X_columns
    inputs = model.inputs
    outputs = model.outputs
    for i in range(len(step)):
        if step[i]:
            start = indptr[inputs[i]]
            stop = indptr[inputs[i] + 1]
            _add_scaled_column(X_columns, start, stop, probabilities, outputs[i], step[i], score_changes)


@jit_inline
def _add_scaled_column(
    X_columns: FlatRows,
    start: int,
    stop: int,
    probabilities: Floats | None,
    output: int,
    scale: float,
    score_changes: Floats,
) -> None:
    """Add `scale` times the column stored in entries `start:stop` to `score_changes[output]`, and update the means."""
    data, indices, _ = X_columns
    for entry in range(start, stop):
        score_changes[output, get_column_index(indices, start, entry)] += scale * data[entry]

    if probabilities is not None:
        for entry in range(start, stop):
            sample = get_column_index(indices, start, entry)
            score_changes[len(probabilities), sample] += scale * data[entry] * probabilities[output, sample]
