"""Access to the final model inside a Pipeline or a fitted search."""

from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline

from .typing import Data


def unwrap_estimator(estimator: BaseEstimator) -> tuple[list[BaseEstimator], BaseEstimator]:
    """Return the transformers in order, and the final model. A fitted search stands for its best model."""
    if hasattr(estimator, "best_estimator_"):
        return unwrap_estimator(estimator.best_estimator_)
    if not isinstance(estimator, Pipeline):
        return [], estimator
    *steps, last = (step for _, step in estimator.steps)
    inner, model = unwrap_estimator(last)
    return [step for step in steps if step not in (None, "passthrough")] + inner, model


def apply_transformers(transformers: list[BaseEstimator], X: Data) -> Data:
    for transformer in transformers:
        X = transformer.transform(X)
    return X
