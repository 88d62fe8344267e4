"""The base class of the kernel classifiers, with their decision values, labels and probabilities.

A *score* is the decision value of one pair of classes. `probA_` and `probB_` are each pair's parameters of Platt
scaling, and are empty after a fit without `probability`. `on_snapshot` runs a method on a shallow copy of the
estimator, so that a concurrent fit cannot change what it reads.
"""

from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils.metaestimators import available_if

from .._utils.atomic_fit import on_snapshot
from .._utils.parameters import check_choice, check_flags, check_parameter
from .._utils.typing import Data, Floats, Labels
from .attributes import ModelAttribute
from .base import BaseKernelSVM, score_snapshot
from .class_pairs import compute_class_scores
from .model import FittedModel


def is_probability_enabled(estimator: Any) -> bool:
    """Whether the parameter `probability` is true. Its default in scikit-learn's SVC, "deprecated", means False."""
    return bool(estimator.probability) and estimator.probability != "deprecated"


def check_probability_enabled(estimator: Any) -> bool:
    """Return True if `probability` is enabled, and otherwise raise AttributeError, as `available_if` expects."""
    if not is_probability_enabled(estimator):
        raise AttributeError("Probabilities are available only with probability=True.")
    return True


def to_decision_values(estimator: Any, scores: Floats) -> Floats:
    """Convert `scores` of shape (n_samples, n_pairs) to the output of `decision_function`."""
    if len(estimator.classes_) == 2:
        return scores[:, 0]
    if estimator.decision_function_shape == "ovo":
        return scores
    return compute_class_scores(scores, len(estimator.classes_))


class BaseKernelSVC(ClassifierMixin, BaseKernelSVM):
    """A one-vs-one classifier, which has a binary SVM for each pair of classes."""

    probA_ = ModelAttribute()
    probB_ = ModelAttribute()

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_choice("decision_function_shape", self.decision_function_shape, ("ovr", "ovo"))
        check_choice("probability", self.probability, (True, False, "deprecated"))
        check_flags(self, "break_ties")
        is_seed = isinstance(self.random_state, int | np.integer | np.random.RandomState | None)
        check_parameter(is_seed, "random_state", self.random_state, "None, an integer or a RandomState")

    @on_snapshot
    def decision_function(self, X: Data) -> Floats:
        """Return the decision values of the samples in X.

        Parameters
        ----------
        X : array, data frame or sparse matrix of shape (n_samples, n_features)
            The samples; for a precomputed kernel, their kernel values with every training sample.

        Returns
        -------
        scores : ndarray
            Of shape (n_samples,) for two classes. Otherwise (n_samples, n_classes), or with
            `decision_function_shape="ovo"` (n_samples, n_pairs).
        """
        return score_snapshot(self, X, lambda _, scores: to_decision_values(self, scores))

    @on_snapshot
    def predict(self, X: Data) -> Labels:
        """Return the predicted label of each sample. X is as in `decision_function`."""
        class_indices = score_snapshot(
            self, X, lambda model, scores: model.predict_class_indices(scores, self.break_ties)
        )
        return np.asarray(self.classes_).take(class_indices)

    @available_if(check_probability_enabled)
    def predict_proba(self, X: Data) -> Floats:
        """Return each sample's probability of each class, of shape (n_samples, n_classes)."""
        return np.exp(self.predict_log_proba(X))

    @available_if(check_probability_enabled)
    def predict_log_proba(self, X: Data) -> Floats:
        """Return the logarithm of `predict_proba`, computed so that it does not underflow."""

        def convert_scores(model: FittedModel, scores: Floats) -> Floats:
            if not len(model.probA):
                raise NotFittedError(
                    "This model was fitted with probability=False. Fit it again with probability=True."
                )
            return model.compute_log_probabilities(scores)

        return self._compute_scores(X, convert_scores)
