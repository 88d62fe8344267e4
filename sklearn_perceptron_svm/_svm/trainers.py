"""Trainers, which solve an estimator's dual problems and convert the solution to its fitted state.

`ClassifierTrainer` has a problem for each pair of classes, and `SingleProblemTrainer` one problem, for a regressor or a
one-class SVM. Both solve on a training set's distinct rows. Their solutions hold the dual coefficients β in the layout
of `dual_coef_`, (n_classes − 1, n_distinct_rows), with the first class of each pair as the positive one.

The *distinct rows* are the input rows after duplicates are merged and rows of weight 0 are dropped, and
`data.merged.rows` has an input row for each. A row's *box* is the upper bound C·weight on its |β|: a `Weighting` has it
for the input rows as `box`, and for the distinct rows as `distinct_box`. A *formulation* is the function that solves
one kind of SVM's dual. A solution's `certificate` has each problem's intercept, ‖w‖² (`squared_norm`), KKT violation,
and `box_factor`, which multiplies the boxes.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, OutlierMixin, is_regressor
from sklearn.utils import check_random_state

from .._kernels.kernel import Kernel
from .._kernels.mercer import is_conditionally_positive
from .._kernels.operators import KernelOperator
from .._kernels.precomputed import count_rows, take_rows
from .._qp.problem import SolverOptions
from .._qp.solver import check_available_memory, store_matrix_if_cheaper
from .._utils.memory import limit_cache_size
from .._utils.progress import ProgressCallback
from .._utils.typing import Floats, Mask
from .c_svc import solve_c_svc
from .class_pairs import get_pair_indices
from .classifier import is_probability_enabled
from .dataset import TrainingSet, Weighting
from .formulations import DualSolution, Formulation, TrainingRows, WarmStart
from .linear_weights import LinearWeights
from .model import FittedModel
from .one_vs_one import OneVsOneSolver
from .platt_scaling import find_duplicates, fit_pair_sigmoids
from .warm_start import map_classifier_coefficients, map_single_model_coefficients

# The cost of a fit with `probability=True`, in plain fits. Its five warm-started folds cost about three.
_PROBABILITY_COST_FACTOR = 4


def build_kernel(estimator: BaseEstimator, gamma: float) -> Kernel:
    """Return the kernel of an estimator's parameters, with `gamma` as a number."""
    # Centering the data reduces a linear kernel's round-off. It needs Σβ = 0, which a one-class SVM does not satisfy.
    can_center = estimator.kernel == "linear" and not isinstance(estimator, OutlierMixin)
    return Kernel(estimator.kernel, gamma, int(estimator.degree), float(estimator.coef0), can_center)


def _build_solver_options(estimator: BaseEstimator, report_progress: ProgressCallback) -> SolverOptions:
    return SolverOptions(
        tol=float(estimator.tol),
        max_outer_iterations=estimator.max_iter,
        presolve=estimator.presolve,
        shrinking=estimator.shrinking,
        cache_bytes=limit_cache_size(estimator.cache_size) * 2**20,
        report=report_progress,
    )


class ClassifierTrainer:
    """Trains a classifier with one kernel on one training set.

    `n_fits` is the expected number of fits, which decides whether the kernel matrix is precomputed.
    """

    def __init__(
        self,
        estimator: BaseEstimator,
        data: TrainingSet,
        kernel: Kernel,
        n_fits: int,
        report: ProgressCallback,
        formulation: Formulation = solve_c_svc,
    ) -> None:
        self.estimator = estimator
        self.data = data
        self.kernel = kernel
        if is_probability_enabled(estimator):
            n_fits *= _PROBABILITY_COST_FACTOR
        options = _build_solver_options(estimator, report)
        kernel_operator, rows = data.build_operator(kernel)
        labels = data.distinct_labels
        self.solver = OneVsOneSolver(kernel_operator, rows, labels, len(data.classes), options, n_fits, formulation)

    def solve(self, weighting: Weighting, previous_model: FittedModel | None, C_ratio: float) -> DualSolution:
        """Solve every pair's dual, starting from any `previous_model`. `C_ratio` is the new C over that model's."""
        warm_starts = None
        if previous_model is not None:
            beta = map_classifier_coefficients(previous_model, self.estimator.classes_, self.data)
            warm_starts = [WarmStart(beta, C_ratio=C_ratio)]
        return self.solver.fit(weighting.distinct_box[None], warm_starts)[0]

    def build_fitted_state(self, weighting: Weighting, solution: DualSolution) -> tuple[FittedModel, dict[str, Any]]:
        """Return the model, calibrated if `probability=True`, and the estimator's other fitted attributes by name."""
        model = build_model(self.data, self.kernel, self.solver.kernel_operator, weighting, solution)
        if is_probability_enabled(self.estimator):
            model.probA, model.probB = self._calibrate_probabilities(weighting, solution)

        attributes = _build_common_attributes(self.data, solution, self.estimator.tol)
        attributes["classes_"] = self.data.classes
        attributes["class_weight_"] = weighting.class_weights
        attributes["margin_"] = self._compute_margins(solution)
        return model, attributes

    def _compute_margins(self, solution: DualSolution) -> Floats:
        """Return each pair's margin 2/‖w‖, or NaN if the kernel is indefinite and so defines no norm."""
        squared_norms = solution.certificate.squared_norm
        if self.kernel.takes_vectors:
            has_norm = not self.kernel.is_indefinite
        else:
            has_norm = is_conditionally_positive(self.solver.kernel_operator, self.solver.rows)
        return 2 / np.sqrt(np.maximum(squared_norms, 0)) if has_norm else np.full(len(squared_norms), np.nan)

    def _calibrate_probabilities(self, weighting: Weighting, solution: DualSolution) -> tuple[Floats, Floats]:
        """Return `probA_` and `probB_`, by Platt scaling of cross-validated scores."""
        duplicates = find_duplicates(self.data, np.where(weighting.distinct_box > 0, weighting.distinct_weights, 0))
        score_folds = partial(self._score_folds, weighting.distinct_box, solution)
        random_state = check_random_state(self.estimator.random_state)
        training_scores = self._recover_scores(solution)
        return fit_pair_sigmoids(training_scores, score_folds, self.solver.labels, duplicates, random_state)

    def _score_folds(self, box: Floats, solution: DualSolution, is_held_out: Mask, tol: float) -> Iterator[Floats]:
        """Solve each fold to a KKT violation of `tol`, starting from `solution`, and yield its scores of all samples.

        `is_held_out` has the shape (n_folds, n_distinct_rows).
        """
        warm_starts = [WarmStart(solution.beta, np.nan_to_num(solution.neg_gradient))] * len(is_held_out)
        fold_solutions = self.solver.fit(np.where(is_held_out, 0, box), warm_starts, tol)
        return map(self._recover_scores, fold_solutions)

    def _recover_scores(self, solution: DualSolution) -> Floats:
        """Return each sample's scores Kβ + b by the pairs that contain its class, from `neg_gradient` = y − Kβ."""
        labels = self.solver.labels
        class_count = self.solver.n_classes
        # A sample of class c is in the first class of the pairs in the rows of index c or greater.
        y = np.where(np.arange(class_count - 1)[:, None] >= labels, 1, -1)
        intercepts = solution.certificate.intercept[get_pair_indices(class_count)[:, labels]]
        return y - solution.neg_gradient + intercepts


class SingleProblemTrainer:
    """Trains a regressor or a one-class SVM. Its methods correspond to those of `ClassifierTrainer`."""

    def __init__(
        self,
        estimator: BaseEstimator,
        data: TrainingSet,
        kernel: Kernel,
        report: ProgressCallback,
        formulation: Formulation,
    ) -> None:
        self._estimator = estimator
        self._data = data
        self._kernel = kernel
        self._formulation = formulation

        kernel_operator, self._rows = data.build_operator(kernel)
        options = _build_solver_options(estimator, report)
        sizes = np.array([len(self._rows)])
        variables_per_sample = 2 if is_regressor(estimator) else 1
        # With `presolve=False`, raise ValueError if the problem exceeds the available memory.
        check_available_memory(kernel_operator, variables_per_sample * sizes, options)
        n_fits = variables_per_sample  # Each side of a regressor's tube costs about as much as one fit.
        self._kernel_operator, self._options = store_matrix_if_cheaper(kernel_operator, sizes, n_fits, options)

    def solve(self, weighting: Weighting, previous_model: FittedModel | None, C_ratio: float) -> DualSolution:
        """Solve the dual, starting from any `previous_model`. The result's β has the shape (1, n_distinct_rows)."""
        data = self._data
        warm_start = None
        if previous_model is not None:
            warm_start = WarmStart(map_single_model_coefficients(previous_model, data), C_ratio=C_ratio)

        assert data.targets is not None  # A one-class SVM's targets are all 1.
        offsets = np.array([0, len(self._rows)])  # a single problem that has all the rows
        samples = TrainingRows(offsets, self._rows, data.targets[data.merged.rows], weighting.distinct_box)
        solution = self._formulation(self._kernel_operator, samples, warm_start, self._options)
        return solution._replace(beta=solution.beta[None], neg_gradient=solution.neg_gradient[None])

    def build_fitted_state(self, weighting: Weighting, solution: DualSolution) -> tuple[FittedModel, dict[str, Any]]:
        """Return the model, and the estimator's other fitted attributes by name."""
        model = build_model(self._data, self._kernel, self._kernel_operator, weighting, solution)
        attributes = _build_common_attributes(self._data, solution, self._estimator.tol)
        attributes["n_iter_"] = int(solution.n_outer_iterations[0])
        return model, attributes


def build_model(
    data: TrainingSet, kernel: Kernel, kernel_operator: KernelOperator, weighting: Weighting, solution: DualSolution
) -> FittedModel:
    """Convert a solution on the distinct rows to a model on the input rows, with scikit-learn's signs."""
    certificate = solution.certificate
    class_count = len(data.classes)
    box_factors = certificate.box_factor[get_pair_indices(max(class_count, 2))]  # A single problem counts as one pair.
    support, beta = data.expand_to_input_rows(solution.beta, weighting, box_factors)
    support_labels = data.labels[support]
    box = weighting.box[support]
    if certificate.box_factor.max() != 1:  # A ν-classifier's bounds depend on the pair.
        box = box * box_factors[:, support_labels]

    sign = -1 if class_count == 2 else 1  # In scikit-learn's binary classifiers, the second class is the positive one.
    model = FittedModel(
        kernel=replace(kernel, centred=False) if kernel.centred else kernel,
        support=support.astype(np.int32),
        support_vectors=np.empty((0, 0)) if kernel.name == "precomputed" else take_rows(data.X, support),
        n_support=np.bincount(support_labels, minlength=class_count).astype(np.int32),
        dual_coef=sign * beta,
        intercept=sign * certificate.intercept,
        box=box,
    )
    if data.needs_all_rows:  # A callable kernel's value for two rows depends on the other rows in the call.
        model.training_rows = take_rows(data.X, np.arange(count_rows(data.X)))  # Indexing makes a copy.

    # Only a linear kernel has explicit features. The solver may have reordered their columns and centered them.
    features = kernel_operator.features
    if features is None:
        return model
    if solution.weights:
        pairs = sorted(solution.weights)
        vectors = sign * np.array([solution.weights[pair] for pair in pairs])
        columns, values = features.to_original_columns(vectors)
        model.weights = LinearWeights(np.array(pairs), columns, values)
    return model.undo_centering(features.get_centre(data.X.shape[1]))


def _build_common_attributes(data: TrainingSet, solution: DualSolution, tol: float) -> dict[str, Any]:
    """Return the fitted attributes that every kernel SVM has in addition to those of its model."""
    certificate = solution.certificate
    has_converged = certificate.violation.max() <= tol
    return {
        "shape_fit_": getattr(data.X, "shape", (count_rows(data.X),)),
        "kkt_violation_": certificate.violation,
        "relative_gap_": certificate.relative_gap,
        "dual_objective_": certificate.objective,
        "n_iter_": solution.n_outer_iterations,
        "fit_status_": 0 if has_converged else 1,
    }
