"""The `SigmoidNeuron` estimator: logistic regression with an L2, L1 or elastic-net penalty."""

import warnings
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit, log_expit
from sklearn.exceptions import ConvergenceWarning

from ._compat import NEURON_FORMATS, migrate_state
from ._linear_model.base import ABSENT_CLASS_INTERCEPT, LinearClassifier
from ._linear_model.dataset import LinearDataset, validate_fit_dataset
from ._linear_model.rows import order_rows_by_length
from ._linear_model.smooth.centering import center_features
from ._linear_model.smooth.ftrl import StreamStatistics, run_ftrl_epoch
from ._linear_model.smooth.objective import Objective, Penalty
from ._linear_model.smooth.solver import TerminationReason, minimize_objective
from ._utils.atomic_fit import as_atomic_fit
from ._utils.parallel import limit_blas_threads
from ._utils.parameters import check_positive
from ._utils.progress import show_progress
from ._utils.sparse import drop_unused_columns, scatter_columns
from ._utils.typing import Data, Floats, Ints, Matrix
from ._utils.validation import ClassWeight

# `fit` drops the unused features of a sparse X that has at most this many stored entries per feature. Each iteration
# makes many passes over the coefficients, so that pays at a higher density than it does for prediction.
_MAX_ENTRIES_PER_FEATURE_TO_COMPACT = 8

_CONVERGENCE_WARNINGS = {
    TerminationReason.SEPARABLE: (
        "The classes are linearly separable, wholly or in part, so with C=inf the coefficients diverge and the "
        "objective has no minimum. Use a finite C."
    ),
    TerminationReason.MAX_ITER_REACHED: (
        "The fit did not reach tol={tol} in max_iter={max_iter} iterations. Increase max_iter, decrease C or scale X."
    ),
    TerminationReason.STALLED: (
        "Rounding in float64 stopped the fit before it reached tol={tol}. Increase tol, decrease C or scale X."
    ),
}


class SigmoidNeuron(LinearClassifier):
    """A linear classifier with the output σ(w·x + b), where σ is the sigmoid, or the softmax for more than two classes.

    `fit` minimises r·‖w‖₁ + (1 − r)·½‖w‖² + C·Σ sample_weight·cross-entropy, where r is `l1_ratio`, as
    `LogisticRegression` does. It reaches the optimum whatever the scale and the offset of the features.
    `partial_fit` takes a stochastic gradient step for each sample, and needs features of similar scale.

    Parameters
    ----------
    C : float, default=1.0
        The inverse of the regularisation strength. `float("inf")` removes the penalty.
    l1_ratio : float, default=0.0
        The fraction of the penalty that is L1, from ridge at 0 to lasso at 1. An L1 term sets some coefficients to
        exactly zero.
    fit_intercept : bool, default=True
        Whether to learn the intercept b, which is never penalised.
    tol : float, default=1e-6
        The tolerance on the objective's excess over its minimum, relative to that minimum.
    max_iter : int, default=5000
        The maximum number of iterations in `fit`.
    eta0 : float, default=1.0
        A factor on the learning rates of `partial_fit`, which adapt to the scale of the data. `fit` does not use it.
    class_weight : dict, "balanced" or None, default=None
        A factor on the weights of each class's samples. "balanced" gives each class the same total weight.
    warm_start : bool, default=False
        Whether `fit` starts from the previous model, if that has the same classes and number of features. The optimum
        is the same.
    verbose : int, default=0
        Whether `fit` shows a progress bar.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels, sorted.
    coef_ : ndarray of shape (1, n_features) or (n_classes, n_features)
        The coefficients w. They may be assigned or edited, as may `intercept_`.
    intercept_ : ndarray of shape (1,) or (n_classes,)
        The intercepts b.
    loss_curve_ : ndarray of shape (n_steps,)
        The objective after each iteration of `fit`, divided by C·Σ sample_weight. Each call of `partial_fit` appends
        the mean cross-entropy of its samples, each measured just before its step.
    n_iter_ : int
        The number of iterations that `fit` ran, or 1 after `partial_fit`.
    n_features_in_ : int
        The number of features.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The names of the features, if X had string column names.

    Examples
    --------
    >>> from sklearn_perceptron_svm import SigmoidNeuron
    >>> model = SigmoidNeuron().fit([[-2], [-1], [1], [2]], ["no", "no", "yes", "yes"])
    >>> model.predict([[0.5]]).tolist()
    ['yes']
    >>> model.predict_proba([[0.5]]).round(2)
    array([[0.38, 0.62]])
    """

    _CURVE_ATTRIBUTE = "loss_curve_"

    def __init__(
        self,
        *,
        C: float = 1.0,
        l1_ratio: float = 0.0,
        fit_intercept: bool = True,
        tol: float = 1e-6,
        max_iter: int = 5000,
        eta0: float = 1.0,
        class_weight: ClassWeight = None,
        warm_start: bool = False,
        verbose: int = 0,
    ) -> None:
        self.C = C
        self.l1_ratio = l1_ratio
        self.fit_intercept = fit_intercept
        self.tol = tol
        self.max_iter = max_iter
        self.eta0 = eta0
        self.class_weight = class_weight
        self.warm_start = warm_start
        self.verbose = verbose

    @as_atomic_fit
    def fit(self, X: Data, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Minimise the penalised cross-entropy on the training set.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            The training samples.
        y : array-like of shape (n_samples,)
            Their labels.
        sample_weight : array-like of shape (n_samples,), default=None
            A finite, non-negative weight for each sample.

        Returns
        -------
        self
            The fitted estimator.
        """
        self._check_parameters()
        dataset = validate_fit_dataset(self, X, y, sample_weight)
        weighted_classes = dataset.find_present_classes()
        X, labels, weights = _select_and_order_samples(dataset, weighted_classes)

        X, used_features = drop_unused_columns(X, _MAX_ENTRIES_PER_FEATURE_TO_COMPACT)
        feature_offsets = np.zeros(X.shape[1])
        if self.fit_intercept:
            X, feature_offsets = center_features(X)

        # Normalise the sample weights to a maximum of 1. The penalty is scaled with them, so the minimiser is the same.
        max_weight = float(weights.max())
        penalty = self._compute_penalty(weight_scale=max_weight)
        objective = Objective(X, labels, weights / max_weight, len(weighted_classes), penalty, self.fit_intercept)

        with limit_blas_threads(), show_progress(self, self.verbose, None, "step") as report_progress:
            initial_parameters = self._build_initial_parameters(
                dataset, weighted_classes, used_features, feature_offsets
            )
            result = minimize_objective(objective, initial_parameters, self.tol, self.max_iter, report_progress)
            coef = result.parameters[:-1].T
            intercept = result.parameters[-1] - feature_offsets @ result.parameters[:-1]  # for the uncentered X

        coef, intercept = _expand_to_all_classes(coef, intercept, weighted_classes, len(dataset.classes))
        self.intercept_ = intercept
        self.classes_ = dataset.classes
        self.coef_ = scatter_columns(coef, used_features, self.n_features_in_)
        self._optimizer_state = None
        self.n_iter_ = len(result.objective_values)
        self.loss_curve_ = np.array(result.objective_values) / objective.sample_weight.sum()

        # A later `partial_fit` takes the final objective as its estimate of the sum of (probability − label)² so far.
        # Both are of the same order, and a large sum makes the first steps small. The statistics are stored as a plain
        # tuple, so that a pickle names no private class.
        statistics = StreamStatistics(squared_error_sum=max_weight * max_weight * result.objective_values[-1])
        self._history: tuple[Any, ...] = tuple(statistics)

        if result.termination_reason in _CONVERGENCE_WARNINGS:
            message = _CONVERGENCE_WARNINGS[result.termination_reason].format(tol=self.tol, max_iter=self.max_iter)
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        return self

    @property
    def penalty(self) -> str:
        """The name of the penalty that `l1_ratio` selects.

        `SelectFromModel` reads it: for "l1", its default threshold keeps the features with non-zero coefficients.
        """
        if self.l1_ratio == 0:
            return "l2"
        if self.l1_ratio == 1:
            return "l1"
        return "elasticnet"

    def predict_proba(self, X: Data) -> Floats:
        """Return the probability of each class.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            The samples to classify.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            A column for each of `classes_`.
        """
        scores = self.decision_function(X)
        if scores.ndim == 1:
            return expit(np.column_stack([-scores, scores]))
        exp_scores = np.exp(_subtract_row_maxima(scores))
        return exp_scores / np.einsum("ij->i", exp_scores)[:, None]

    def predict_log_proba(self, X: Data) -> Floats:
        """Return the logarithm of each class's probability, which is finite even where that rounds to 0.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            The samples to classify.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            A column for each of `classes_`.
        """
        scores = self.decision_function(X)
        if scores.ndim == 1:
            return log_expit(np.column_stack([-scores, scores]))
        scores = _subtract_row_maxima(scores)
        return scores - np.log(np.einsum("ij->i", np.exp(scores)))[:, None]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migrate_state(state, NEURON_FORMATS))

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_positive("C", self.C, allow_inf=True)
        check_positive("tol", self.tol)

    def _compute_penalty(self, weight_scale: float) -> Penalty:
        """Return the penalty of the objective divided by C·weight_scale, for sample weights divided by that scale."""
        strength = 1 / float(self.C) / weight_scale
        return Penalty(l1=strength * float(self.l1_ratio), l2=strength * (1 - float(self.l1_ratio)))

    def _build_initial_parameters(
        self, dataset: LinearDataset, weighted_classes: Ints, used_features: Ints, feature_offsets: Floats
    ) -> Floats | None:
        """Return the previous model as the solver's warm start, or None if there is none or a class has no weight.

        The result has shape (len(used_features) + 1, n_outputs), with the intercepts in the last row. They are adjusted
        for X with `feature_offsets` subtracted.
        """
        coef = self._get_warm_start_coef(dataset)
        if coef is None or len(weighted_classes) < len(dataset.classes):
            return None

        parameters = self._gather_weights(coef, used_features).T.copy()
        if self.fit_intercept:
            parameters[-1] += feature_offsets @ parameters[:-1]
        else:
            parameters[-1] = 0
        return parameters

    # The hooks of `partial_fit`. A `feature_state`, which the base class calls records, has one column per feature, and
    # a last one for the intercept. Its rows are n_outputs of coefficients, n_outputs of L1 subgradients, and one of
    # AdaGrad's sums of squared gradients.

    def _train_on_batch(self, feature_state: Floats, batch: LinearDataset) -> float:
        """Run FTRL-Proximal over `batch`, in place on `feature_state`, and return the mean cross-entropy."""
        statistics = StreamStatistics(*self._history)
        penalty = self._compute_penalty(weight_scale=1)
        statistics, mean_loss = run_ftrl_epoch(feature_state, statistics, batch, self.eta0, penalty, self.fit_intercept)
        self._history = tuple(statistics)
        return mean_loss

    def _extract_weights(self, feature_state: Floats) -> Floats:
        """Return the rows of `feature_state` that hold the coefficients, with the intercepts in the last column."""
        n_outputs = len(feature_state) // 2
        return feature_state[:n_outputs]

    def _build_records(self, parameters: Floats, previous_state: Floats | None) -> Floats:
        """Return a feature state that continues from `parameters`, of shape (n_outputs, n_features + 1).

        The learning rates carry over from `previous_state`. Without one, the stream's statistics are reset.
        """
        n_outputs, n_inputs = parameters.shape
        feature_state = np.zeros((2 * n_outputs + 1, n_inputs))
        feature_state[:n_outputs] = parameters
        if previous_state is not None:
            feature_state[-1] = previous_state[-1]
        else:
            statistics = StreamStatistics(*getattr(self, "_history", ()))
            self._history = tuple(statistics.reset(parameters))
        return feature_state


def _select_and_order_samples(dataset: LinearDataset, weighted_classes: Ints) -> tuple[Matrix, Ints, Floats]:
    """Return X, the labels and the weights of the samples with positive weight, in the order that is fastest to read.

    The labels are indices into `weighted_classes`, the sorted classes that have any weight.
    """
    X = dataset.X
    labels = dataset.labels
    weights = dataset.weights
    if not weights.all():
        weighted_samples = np.flatnonzero(weights)
        X = X[weighted_samples]
        labels = weighted_classes.searchsorted(labels[weighted_samples])
        weights = weights[weighted_samples]

    order = order_rows_by_length(X)  # Grouping sparse rows by their number of non-zeros helps branch prediction.
    if order is None:
        return X, labels, weights
    return X[order], labels[order], weights[order]


def _expand_to_all_classes(
    coef: Floats, intercept: Floats, weighted_classes: Ints, n_classes: int
) -> tuple[Floats, Floats]:
    """Extend a model of `weighted_classes` to all `n_classes`. The others get a score that is never the highest."""
    if len(weighted_classes) == n_classes:
        return coef, intercept
    if len(weighted_classes) == 2:  # The sigmoid of z equals the softmax of (−z/2, z/2).
        coef = np.vstack([-coef, coef]) / 2
        intercept = np.hstack([-intercept, intercept]) / 2

    expanded_coef = np.zeros((n_classes, coef.shape[1]))
    expanded_coef[weighted_classes] = coef
    expanded_intercept = np.full(n_classes, ABSENT_CLASS_INTERCEPT)
    expanded_intercept[weighted_classes] = intercept
    return expanded_coef, expanded_intercept


def _subtract_row_maxima(scores: Floats) -> Floats:
    """Return `scores` minus the maximum of each row, so that exp cannot overflow."""
    row_maxima = np.take_along_axis(scores, scores.argmax(axis=1)[:, None], axis=1)  # faster than max(axis=1)
    return scores - row_maxima
