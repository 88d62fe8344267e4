"""The proxy estimator that a scorer receives in place of a `KernelSVC` fitted on one fold."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags, get_tags
from sklearn.utils.metaestimators import available_if

from .._svm.classifier import check_probability_enabled, to_decision_values
from .._utils.typing import Data, Floats, Labels
from ..svm import KernelSVC
from .regularization_path import FoldSolution


class FoldEstimator(ClassifierMixin):
    """A proxy for the `KernelSVC` of one candidate on one fold.

    Predictions for `X_test` come from the search's approximate solution, which is accurate enough only for those
    samples. Any other input, and any fitted attribute except `classes_`, triggers an ordinary fit on the fold.

    Parameters
    ----------
    template : KernelSVC
        An unfitted estimator with the parameters that all candidates share.
    parameters : dict
        The candidate's C and gamma.
    X_test : array-like
        The fold's test samples. They are recognised by identity, so this must be the object that the scorer receives.
    solution : FoldSolution
        The approximate solution of the fold's dual problems.
    fit_estimator : callable
        Returns a `KernelSVC` fitted on the fold's training samples. It is called at most once, unless it raises.
    """

    def __init__(
        self,
        template: KernelSVC,
        parameters: dict[str, Any],
        X_test: Data,
        solution: FoldSolution,
        fit_estimator: Callable[[], KernelSVC],
    ) -> None:
        self._template = template
        self._X_test = X_test
        self._solution = solution
        self._fit_estimator = fit_estimator
        # Reading a hyperparameter or `classes_` must not reach `__getattr__`, which would fit the estimator.
        self.__dict__.update(vars(template), **parameters, classes_=solution.trainer.data.classes)

    @cached_property
    def estimator_(self) -> KernelSVC:
        """The `KernelSVC` that this proxy represents, fitted on first access."""
        return self._fit_estimator()

    def __getattr__(self, name: str) -> Any:
        # A name that this class defines gets here only if its descriptor raised AttributeError, as `available_if` does.
        if name.startswith("_") or hasattr(FoldEstimator, name):
            raise AttributeError(f"The estimator of a cross-validation fold has no attribute {name!r}.")
        return getattr(self.estimator_, name)

    def __sklearn_tags__(self) -> Tags:
        return get_tags(self._template)

    def predict(self, X: Data) -> Labels:
        if X is self._X_test:
            # `predictions` holds the class index of each test sample.
            return self.classes_[self._solution.predictions]
        return self.estimator_.predict(X)

    def decision_function(self, X: Data) -> Floats:
        if not self._request_decision_values(X):
            return self.estimator_.decision_function(X)
        solution = self._solution
        return solution.model.compute_scores(solution.X_test, lambda pair_scores: to_decision_values(self, pair_scores))

    @available_if(check_probability_enabled)
    def predict_proba(self, X: Data) -> Floats:
        return np.exp(self.predict_log_proba(X))

    @available_if(check_probability_enabled)
    def predict_log_proba(self, X: Data) -> Floats:
        if not self._request_decision_values(X):
            return self.estimator_.predict_log_proba(X)
        model = self._solution.calibrated_model
        return model.compute_scores(self._solution.X_test, model.compute_log_probabilities)

    def _request_decision_values(self, X: Data) -> bool:
        """Return whether the approximate solution has accurate decision values for `X`, and not only accurate labels.

        A request for the test samples is recorded, so that the next C of the path is solved accurately enough for them.
        """
        if X is not self._X_test:
            return False
        # `needs_decision_values` says whether this solution was already solved accurately enough for them.
        self._solution.are_decision_values_requested = True
        return self._solution.needs_decision_values
